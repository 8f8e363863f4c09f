"""The other tools that the benchmarks run. Each filters with the edge mode `nearest`, which all of them have."""

import inspect
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Shape = tuple[int, ...]


class Peer(NamedTuple):
    module: str
    backend: str
    median: Callable[[Any, Shape], Any]
    offers: Callable[[str, Shape], bool]
    script: Callable[[str, str, int], None] | None = None  # from a TIFF to a file, as a user would write it
    script_suffix: str = ".zarr"

    def command(self, source: Path, out: Path, side: int) -> list[str]:
        """Runs the script's text alone, so that it pays for no import but its own."""
        assert self.script is not None
        call = f"{self.script.__name__}({str(source)!r}, {str(out)!r}, {side})"
        return [sys.executable, "-c", inspect.getsource(self.script) + call]


def _cupy(image: Any, size: Shape) -> Any:
    from cupyx.scipy import ndimage

    return ndimage.median_filter(image, size, mode="nearest")


def _cucim(image: Any, size: Shape) -> Any:
    from cucim.skimage import filters

    return filters.median(image, footprint=size, mode="nearest")


def _cucim_script(source: str, out: str, side: int) -> None:
    """With Dask, as the libraries' own examples have it. Prints the seconds that the computation took."""
    import time

    import cupy
    import dask.array
    import numpy as np
    import tifffile
    import zarr
    from cucim.skimage.filters import median
    from dask_cuda import LocalCUDACluster
    from distributed import Client

    def read(block_info):
        # An open TIFF cannot be sent to a worker.
        with tifffile.imread(source, aszarr=True) as store:
            return zarr.open(store, mode="r")[tuple(slice(*span) for span in block_info[None]["array-location"])]

    with tifffile.TiffFile(source) as tiff:
        shape = tiff.pages[0].shape
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with LocalCUDACluster(**loopback) as cluster, Client(cluster):
        image = dask.array.map_blocks(
            read, chunks=dask.array.core.normalize_chunks(4096, shape), meta=np.empty((0, 0), "u2")
        )
        result = image.map_overlap(
            lambda block: median(cupy.asarray(block), footprint=(side, side), mode="nearest").get(),
            depth=side // 2,
            boundary="reflect",
            meta=np.empty((0, 0), "u2"),
        )
        result.blocks[0, 0].compute()  # compiles the kernel
        started = time.perf_counter()
        result.to_zarr(out)
        print(time.perf_counter() - started)


def _opencv(image: Any, size: Shape) -> Any:
    import cv2

    cv2.setNumThreads(1)
    return cv2.medianBlur(image, size[0])


def _opencv_script(source: str, out: str, side: int) -> None:
    import cv2

    cv2.imwrite(out, cv2.medianBlur(cv2.imread(source, cv2.IMREAD_UNCHANGED), side))


def _scipy(image: Any, size: Shape) -> Any:
    from scipy import ndimage

    return ndimage.median_filter(image, size, mode="nearest")


def _scipy_script(source: str, out: str, side: int) -> None:
    import tifffile
    import zarr
    from scipy import ndimage

    zarr.save_array(out, ndimage.median_filter(tifffile.imread(source), side, mode="nearest"))


def _diplib(image: Any, size: Shape) -> Any:
    import diplib

    diplib.SetNumberOfThreads(1)
    kernel = diplib.Kernel(list(size[::-1]), "rectangular")
    return np.asarray(diplib.MedianFilter(diplib.Image(image, None), kernel, ["zero order"]))


def _up_to(side: int) -> Callable[[str, Shape], bool]:
    return lambda dtype, size: math.prod(size) <= side**2


# Past 51, CuPy, cuCIM and SciPy take minutes or gigabytes. OpenCV has larger windows for uint8 only, and past
# 255 falls to a few Mpixel/s.
PEERS = {
    "CuPy": Peer("cupy", "cuda", _cupy, _up_to(51)),
    "cuCIM": Peer("cucim", "cuda", _cucim, _up_to(51), _cucim_script),
    "OpenCV": Peer(
        "cv2",
        "cpu",
        _opencv,
        lambda dtype, size: len(size) == 2 and size[0] <= (255 if dtype == "uint8" else 5),
        _opencv_script,
        ".tif",
    ),
    "SciPy": Peer("scipy", "cpu", _scipy, _up_to(51), _scipy_script),
    "DIPlib": Peer("diplib", "cpu", _diplib, lambda dtype, size: max(size) <= (255 if len(size) == 2 else 15)),
}
