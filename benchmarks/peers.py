"""The other tools that the benchmark runs. Each filters with the edge mode `nearest`, which all of them have."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Shape = tuple[int, ...]


class Peer(NamedTuple):
    name: str
    module: str
    backend: str
    median: Callable[[Any, Shape], Any]
    offers: Callable[[str, Shape], bool]


def _cupy(image: Any, size: Shape) -> Any:
    from cupyx.scipy import ndimage

    return ndimage.median_filter(image, size, mode="nearest")


def _cucim(image: Any, size: Shape) -> Any:
    from cucim.skimage import filters

    return filters.median(image, footprint=size, mode="nearest")


def _opencv(image: Any, size: Shape) -> Any:
    import cv2

    cv2.setNumThreads(1)
    return cv2.medianBlur(image, size[0])


def _scipy(image: Any, size: Shape) -> Any:
    from scipy import ndimage

    return ndimage.median_filter(image, size, mode="nearest")


def _diplib(image: Any, size: Shape) -> Any:
    import diplib

    diplib.SetNumberOfThreads(1)
    kernel = diplib.Kernel(list(size[::-1]), "rectangular")
    return np.asarray(diplib.MedianFilter(diplib.Image(image, None), kernel, ["zero order"]))


def _up_to(side: int) -> Callable[[str, Shape], bool]:
    return lambda dtype, size: math.prod(size) <= side**2


# Past 51, CuPy, cuCIM and SciPy take minutes or gigabytes. OpenCV has larger windows for uint8 only, and past
# 255 falls to a few Mpixel/s.
PEERS = [
    Peer("CuPy", "cupy", "cuda", _cupy, _up_to(51)),
    Peer("cuCIM", "cucim", "cuda", _cucim, _up_to(51)),
    Peer(
        "OpenCV",
        "cv2",
        "cpu",
        _opencv,
        lambda dtype, size: len(size) == 2 and size[0] <= (255 if dtype == "uint8" else 5),
    ),
    Peer("SciPy", "scipy", "cpu", _scipy, _up_to(51)),
    Peer("DIPlib", "diplib", "cpu", _diplib, lambda dtype, size: max(size) <= (255 if len(size) == 2 else 15)),
]
