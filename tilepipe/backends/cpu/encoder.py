"""The host's encoder, with a kernel for the commonest pyramids. NumPy takes as long to halve as blosc to encode."""

from collections.abc import Sequence

import numpy as np

from tilepipe.formats.layouts.encoding import HostEncoder, Pixels
from tilepipe.values import Number


class CpuEncoder(HostEncoder):
    def halved(self, pixels: Pixels, axes: Sequence[int], nodata: Number | None, *, is_categorical: bool) -> Pixels:
        *planes, height, width = pixels.shape
        is_plain = nodata is None and not is_categorical and pixels.dtype.kind in "iu" and pixels.itemsize <= 4
        if not is_plain or height % 2 or width % 2 or tuple(axes) != (len(planes), len(planes) + 1):
            return super().halved(pixels, axes, nodata, is_categorical=is_categorical)
        from tilepipe.backends.cpu.loader import run_kernel  # and llvmlite, which a job on a GPU is spared

        result = np.empty((*planes, height // 2, width // 2), pixels.dtype)
        run_kernel(".halving", (), np.ascontiguousarray(pixels).reshape(-1, width), result.reshape(-1, width // 2))
        return result
