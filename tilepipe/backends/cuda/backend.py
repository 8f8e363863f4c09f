"""Hands a block to the right CUDA kernels."""

from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from tilepipe.backends.base import Backend
from tilepipe.backends.cuda.device import Device, current_device
from tilepipe.backends.cuda.lanes import current_lane
from tilepipe.backends.cuda.launch import Redo, Selection, launch, tile_counts
from tilepipe.backends.cuda.variants import Pixels, average_variant, choose_general_variant, choose_variant
from tilepipe.backends.keys import bits_of, bits_type, can_be_missing
from tilepipe.filters.chain import Pass
from tilepipe.filters.missing import MissingPolicy
from tilepipe.filters.rank import UPPER_MIDDLE, RankFilter, RankRule
from tilepipe.geometry.regions import Shape
from tilepipe.geometry.windows import Window

_NO_STEP = RankFilter("median", Window((1, 1, 1), (0, 0, 0)))


class CudaBackend(Backend):
    """Works on the current device. Given a `device`, it picks the kernels that it would pick for that one."""

    name = "cuda"

    def __init__(self, device: Device | None = None) -> None:
        self._pretended = device

    def filter_block(self, block: NDArray[Any], passes: Sequence[Pass], missing: MissingPolicy) -> NDArray[Any]:
        lane = current_lane()
        with lane.stream:
            return lane.download(self.run_passes(lane.upload(block), passes, missing))

    def _empty(self, shape: Shape, dtype: np.dtype[Any]) -> Any:
        return cupy.empty(shape, dtype)

    def _fill(self, array: Any, value: float) -> None:
        array.view(bits_type(array.dtype)).fill(bits_of(value, array.dtype))

    def _select(
        self, source: Any, out: Any, step: RankFilter, rule: RankRule, offset: Shape, missing: MissingPolicy
    ) -> None:
        device = current_device()
        target = self._pretended or device
        selection = Selection(source, out, step, rule, offset, missing)
        pixels = Pixels(source.dtype, missing.nodata is not None)
        variant = choose_variant(step.window, rule.among(step.window.count), pixels, target)
        if variant.kernel != "network" or not can_be_missing(source.dtype, missing):
            launch(variant, selection, device)
            return
        # The second kernel returns at once unless the network met a missing pixel, so the host need not wait to know.
        general = choose_general_variant(step.window, pixels, target)
        size = 1 + tile_counts(out, general)[3]
        redo = Redo(general, cupy.cuda.alloc(size))
        redo.flags.memset_async(0, size)
        launch(variant, selection, device, redo)
        launch(general, selection, device, redo)

    def _average(self, lower: Any, upper: Any, missing: MissingPolicy) -> None:
        variant = average_variant(Pixels(upper.dtype, missing.nodata is not None))
        launch(variant, Selection(lower, upper, _NO_STEP, UPPER_MIDDLE, (0, 0, 0), missing), current_device())
