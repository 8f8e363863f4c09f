"""One level of a pyramid from the level above it, with the same bits as on the host."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from tilepipe.backends.cuda.codecs.runner import MOST_AXES, Array, Kernel, Runner, padded
from tilepipe.backends.cuda.codecs.walk import bits_of, contiguous_strides, item_kernel, launch_walk
from tilepipe.values import Number

_NO_KEYS = 1, 0
_WIDEST_GAP = 2**11  # between the doubles below 2**64


def pyramid_kernel(dtype: np.dtype[Any], nodata: Number | None, *, is_categorical: bool) -> Kernel:
    rule = "commonest_of" if is_categorical or dtype.kind == "b" else "mean_of"
    kinds = {"IS_SIGNED": int(dtype.kind == "i"), "IS_FLOAT": int(dtype.kind == "f")}
    return item_kernel("pyramid.cu", "halve", dtype.itemsize, RULE=rule, **kinds)


def halved(runner: Runner, pixels: Array, axes: Sequence[int], nodata: Number | None, *, is_categorical: bool) -> Array:
    """The mean, or else the commonest, of the present pixels of each 2 x 2 block along the y and x in `axes`."""
    dtype, shape, strides = pixels.dtype, list(pixels.shape), list(pixels.strides)
    y, x = (range(len(shape))[axis] for axis in axes)
    for axis in y, x:
        shape[axis], strides[axis] = -(-shape[axis] // 2), 2 * strides[axis]
    result = runner.empty(tuple(shape), dtype)
    if 0 in shape:
        return result
    walked = [axis for axis, size in enumerate(shape) if size > 1] or [x]
    places = {axis: place for place, axis in enumerate(walked, MOST_AXES - len(walked))}
    sizes, steps, result_steps = (
        tuple(values[axis] for axis in walked)
        for values in (shape, strides, contiguous_strides(tuple(shape), dtype.itemsize))
    )
    pairs = (each for axis in (y, x) for each in (places.get(axis, -1), pixels.shape[axis] // 2, pixels.strides[axis]))
    arguments = pixels, padded(steps, 0), result, padded(result_steps, 0), *pairs, *_keys_equal_to(nodata, dtype)
    kernel = pyramid_kernel(dtype, nodata, is_categorical=is_categorical)
    launch_walk(runner, kernel, sizes, *arguments, _invalid_sum(dtype))
    return result


def _keys_equal_to(nodata: Number | None, dtype: np.dtype[Any]) -> tuple[int, int]:
    """The first and the last `key_of` the pixels that NumPy calls equal to `nodata`."""
    if nodata is None:
        return _NO_KEYS
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            pixel = dtype.type(nodata)
            key = bits_of(pixel, dtype) if pixel else 0
            return (key, key) if pixel == nodata else _NO_KEYS
    if not math.isfinite(nodata):
        return _NO_KEYS
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    start = min(most, max(least, int(nodata) - _WIDEST_GAP))
    near = range(start, min(most, start + 2 * _WIDEST_GAP) + 1)
    compared = float if isinstance(nodata, float) else int
    equal = near[bisect_left(near, nodata, key=compared) : bisect_right(near, nodata, key=compared)]
    return (bits_of(equal[0] - least, np.uint64), bits_of(equal[-1] - least, np.uint64)) if equal else _NO_KEYS


@cache
def _invalid_sum(dtype: np.dtype[Any]) -> int:
    """The bits of the NaN that opposite infinities make, whose sign depends on the processor."""
    with np.errstate(invalid="ignore"):
        return bits_of(np.add(math.inf, -math.inf), dtype) if dtype.kind == "f" else 0
