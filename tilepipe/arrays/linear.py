"""Weighted sums, one after the other, each cast to the result's type as in SciPy."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from tilepipe.arrays.calls import Call
from tilepipe.arrays.casts import holds, narrowed, widened
from tilepipe.arrays.eager import as_array, filter_cupy, filter_numpy, is_cupy, is_lazy
from tilepipe.arrays.request import Arguments, ArrayRequest, make_request
from tilepipe.expressions.graph import DType
from tilepipe.expressions.operations import FLOAT64
from tilepipe.geometry.pixels import native_type
from tilepipe.geometry.regions import Shape
from tilepipe.ops.formula import Neighbourhood
from tilepipe.ops.weighted import OrderedSum, Weights

# A rescaled sum this near to a whole number is taken for it, so that a flat image stays flat around its holes.
_ROUNDING = 1e-13


class Sum(NamedTuple):
    """One pass. `weights`, `origin` and `modes` go along `axes`, which rise."""

    weights: Weights
    axes: Shape
    origin: Shape
    modes: tuple[str, ...]


def summed(call: Call, sums: Sequence[Sum]) -> Any:
    array = call.array
    # Which also checks the windows, before anything is lazy.
    requests = [_request(array.shape, FLOAT64, each, "0", FLOAT64, FLOAT64) for each in sums]
    # Blocks take the call along, but not its whole array.
    of_block = partial(_of_block, call=call._replace(array=np.empty(0, array.dtype)), sums=sums)
    if not is_lazy(array):
        return of_block(array, threads=0)
    if not array.size:
        return array.astype(call.dtype)
    reaches = [each.axes.spread(each.step.window.reach, 0) for each in requests]
    reach = tuple(max((each[axis] for each in reaches), default=0) for axis in range(array.ndim))
    wrapped = {axis for axis, mode in zip(call.axes, call.modes, strict=True) if mode == "wrap"}
    # Missing results in a halo must not fail the cast, so that comes after the halo is trimmed.
    held = _held_type(call)
    return narrowed(
        _overlapped(partial(of_block, threads=1, is_final=False), array, reach, wrapped, held), call.dtype, call.nodata
    )


def _overlapped(function: Any, array: Any, reach: Shape, wrapped: set[int], dtype: DType) -> Any:
    from tilepipe.arrays.lazy import overlapped  # which loads `dask.array`

    wraps = [axis in wrapped for axis in range(array.ndim)]
    return overlapped(function, array, reach, wraps, dtype, "weighted-filter")


def _held_type(call: Call) -> DType:
    """That of the arrays between the passes, which must hold the constant beyond the edge, and NaN if any may come."""
    has_nan = call.nodata is not None or call.source_type.kind == "f"
    return call.dtype if holds(call.dtype, call.wide_cval) and (call.dtype.kind == "f" or not has_nan) else FLOAT64


def _of_block(block: Any, call: Call, sums: Sequence[Sum], threads: int, *, is_final: bool = True) -> Any:
    def through(values: Any, cval: float, rounded: DType, held: DType) -> Any:
        for each in sums:
            request = _request(values.shape, native_type(values.dtype), each, repr(cval), rounded, held)
            on_host = partial(filter_numpy, threads=threads)
            values = (filter_cupy if is_cupy(values) else on_host)(values, request, call.backend)
        return values

    values, cval, held = as_array(block), call.wide_cval, _held_type(call)
    if call.nodata is not None or not holds(call.source_type, cval):
        values = widened(values, call.nodata)
    # NaN spreads to every window that holds one, and the others have SciPy's result.
    result = through(values, cval, call.dtype, held)
    if sums and values.dtype.kind == "f" and ((holes := np.isnan(values)).any() or math.isnan(cval)):
        if not any(each.weights.has_negatives for each in sums):
            beyond = (0.0, 0.0) if math.isnan(cval) else (cval, 1.0)
            parts = np.where(holes, 0, values).astype(FLOAT64, copy=False), (~holes).astype(FLOAT64)
            total, covered = (through(*each, FLOAT64, FLOAT64) for each in zip(parts, beyond, strict=True))
            whole = math.prod(each.weights.total for each in sums)
            result = np.where(np.isnan(result), _rescaled(total, covered, whole, call.dtype), result)
        if call.holes == "keep":
            result = np.where(holes, np.nan, result)
    return narrowed(result, *((call.dtype, call.nodata) if is_final else (held, None)))


def _rescaled(total: Any, covered: Any, whole: float, dtype: DType) -> Any:
    with np.errstate(all="ignore"):
        value = total / covered * whole
        if dtype.kind == "f":
            return value
        return np.where(np.abs(value - np.rint(value)) <= _ROUNDING * np.abs(value), np.rint(value), value)


@lru_cache(maxsize=256)
def _request(shape: Shape, dtype: DType, each: Sum, cval: str, rounded: DType, held: DType) -> ArrayRequest:
    """`cval` is text, in which NaN equals itself and -0.0 differs from 0.0."""
    # A rank filter's request costs next to nothing, and places the window in the same way.
    footprint = None if each.weights.selected.all() else each.weights.selected
    size = each.weights.shape if footprint is None else None
    arguments = Arguments("median", (), size, footprint, each.origin, axes=each.axes, holes="fill")
    placed = make_request(shape, dtype, arguments._replace(mode=each.modes))
    around = Neighbourhood(placed.step.window, (0, 1, 2), dtype, placed.missing)
    (step,) = OrderedSum(each.weights, rounded, held).steps(around, placed.step.mode, cval, "upper", None)
    return replace(placed, step=step)
