"""What the general CPU kernels share: keys, ranks, and the result at a missing pixel."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numba
import numpy as np

from tilepipe.backends.cpu.compiler import planes_type
from tilepipe.backends.keys import key_format, missing_bits
from tilepipe.geometry.regions import Shape
from tilepipe.geometry.windows import Window
from tilepipe.ops.missing import MissingPolicy
from tilepipe.ops.rank import RankRule


class Selection(NamedTuple):
    """Run-time values, so that one compiled kernel serves every type of a width, every window and every rank."""

    flip: np.uint64
    negative_flip: np.uint64
    infinity: np.uint64
    nodata_mask: np.uint64
    nodata_value: np.uint64
    marker: np.uint64
    keep_holes: bool
    rule: RankRule
    pixels: int
    shape: Shape
    before: Shape


def make_selection(window: Window, rule: RankRule, dtype: np.dtype[Any], missing: MissingPolicy) -> Selection:
    bits = map(np.uint64, (*key_format(dtype), *missing_bits(dtype, missing)))
    return Selection._make((*bits, missing.holes == "keep", rule, window.count, window.shape, window.before))


def leading_signature(bits: np.dtype[Any]) -> tuple[Any, ...]:
    """Numba's types for the arguments `source, out, selection`."""
    example = make_selection(Window((1, 1, 1), (0, 0, 0)), RankRule(1.0, 0.0, 1.0), bits, MissingPolicy())
    return planes_type(bits, readonly=True), planes_type(bits, readonly=False), numba.typeof(example)


def helper(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function for kernels to call. It keeps no reference counts, so it must not allocate or return an array."""
    options = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return cast(Callable[..., Any], numba.njit(error_model="numpy", **options)(function))


@helper
def key_of(bits: Any, selection: Selection) -> Any:
    wide = np.uint64(bits)
    return wide ^ selection.flip ^ (selection.negative_flip if wide & selection.flip else np.uint64(0))


@helper
def is_missing(bits: Any, selection: Selection) -> Any:
    wide = np.uint64(bits)
    is_nan = wide & selection.negative_flip > selection.infinity
    return is_nan | (wide & selection.nodata_mask == selection.nodata_value)


@helper
def rank_among(present: int, selection: Selection) -> int:
    rule = selection.rule
    return min(present - 1, int((present * rule.times - rule.minus) / rule.over))


@helper
def address_of(array: Any, plane: int, z: int, y: int, x: int) -> int:
    steps = array.strides
    return int(np.int64(array.ctypes.data) + plane * steps[0] + z * steps[1] + y * steps[2] + x * array.itemsize)
