"""NumPy's functions that move, join or make arrays, on traced ones."""

from functools import partial
from typing import Any

import numpy as np

from tilepipe.expressions.conversions import cast
from tilepipe.expressions.operations import BOOL, constant, gather, stack, where
from tilepipe.tracing.array import HANDLERS, Traced, as_traced, handles, known, traceable_type
from tilepipe.tracing.refusals import Untraceable

_REARRANGING = (
    *("reshape", "transpose", "swapaxes", "moveaxis", "squeeze", "expand_dims", "atleast_1d", "atleast_2d"),
    *("flip", "fliplr", "flipud", "rot90", "roll", "diagonal", "take", "delete", "tile", "repeat", "broadcast_to"),
)
_JOINING = ("concatenate", "stack", "hstack", "vstack", "dstack", "column_stack")


def _rearrange(function: Any, array: Any, *arguments: Any, **options: Any) -> Traced:
    options = {name: known(value) for name, value in options.items()}
    return as_traced(array).rearranged(lambda places: function(places, *known(arguments), **options))


def _join(function: Any, arrays: Any, *arguments: Any, dtype: Any = None, **options: Any) -> Traced:
    parts = [as_traced(each) for each in arrays]
    dtype = traceable_type(dtype or np.result_type(*(part.dtype for part in parts)))
    nodes = [cast(part.node, dtype) for part in parts]
    owners = function([np.full(part.shape, number) for number, part in enumerate(parts)], *arguments, **options)
    if owners.size and all(node.length is None for node in nodes):
        return Traced.of(stack([nodes[owner] for owner in owners.ravel().tolist()]), owners.shape)
    places = function([np.arange(part.size).reshape(part.shape) for part in parts], *arguments, **options)
    pieces = [(owners == number, node) for number, node in enumerate(nodes) if parts[number].size]
    joined = gather(pieces[0][1], places * pieces[0][0]) if pieces else constant(0, dtype)
    for is_owner, node in pieces[1:]:
        joined = where(constant(is_owner, BOOL), gather(node, places * is_owner), joined)
    return Traced.of(joined, owners.shape)


HANDLERS.update({getattr(np, name): partial(_rearrange, getattr(np, name)) for name in _REARRANGING})
HANDLERS.update({getattr(np, name): partial(_join, getattr(np, name)) for name in _JOINING})
HANDLERS.update(
    {
        np.shape: lambda a: a.shape,
        np.ndim: lambda a: a.ndim,
        np.size: lambda a, axis=None: a.size if axis is None else a.shape[axis],
        np.copy: lambda a, order="K": a.astype(a.dtype),
        np.astype: Traced.astype,
        np.real: lambda val: val,
        np.result_type: lambda *given: np.result_type(*(getattr(each, "dtype", each) for each in given)),
        np.outer: lambda a, b: np.ravel(a)[:, np.newaxis] * np.ravel(b),
    }
)


@handles(np.ravel)
def _ravel(a: Traced, order: Any = "C") -> Traced:
    if order not in ("C", "F"):
        raise Untraceable(f"the order {order!r} depends on a layout in memory, which a traced array lacks; use 'C'")
    return a if a.is_selection else a.rearranged(lambda places: places.ravel(order))


@handles(np.diag)
def _diagonal(v: Traced, k: int = 0) -> Any:
    if v.ndim == 2:
        return np.diagonal(v, k)
    return np.append(v, v.dtype.type(0))[np.diag(np.arange(1, len(v) + 1), k) - 1]


@handles(np.fill_diagonal)
def _fill_diagonal(a: Traced, val: Any) -> None:
    a[(np.arange(min(a.shape)),) * a.ndim] = val


@handles(np.unravel_index)
def _unravel_index(indices: Any, shape: Any) -> tuple[Any, ...]:
    places: tuple[Any, ...] = ()
    for length in reversed(np.atleast_1d(known(shape)).tolist()):
        indices, place = np.divmod(as_traced(indices).astype(int), length)
        places = place, *places
    return places


@handles(np.append)
def _append(arr: Any, values: Any, axis: int | None = None) -> Traced:
    return _join(np.concatenate, [arr, values], axis=axis)


@handles(np.full_like)
def _full_like(a: Traced, fill_value: Any, dtype: Any = None, *, order: Any = "K", shape: Any = None) -> Traced:
    sides = a.places.shape if shape is None else np.empty(shape, bool).shape
    node = cast(as_traced(fill_value).spread_to(sides), traceable_type(dtype or a.dtype))
    return Traced.of(node, sides, a.selected) if shape is None else Traced.of(node, sides)


@handles(np.zeros_like, np.empty_like)
def _zeros_like(a: Traced, dtype: Any = None, **options: Any) -> Any:
    return _full_like(a, 0, dtype, **options)


@handles(np.ones_like)
def _ones_like(a: Traced, dtype: Any = None, **options: Any) -> Any:
    return _full_like(a, 1, dtype, **options)


@handles(np.diff)
def _differences(a: Any, n: int = 1, axis: int = -1) -> Any:
    array = np.moveaxis(a, axis, -1)
    for _ in range(n):
        array = (np.not_equal if a.dtype == BOOL else np.subtract)(array[..., 1:], array[..., :-1])
    return np.moveaxis(array, -1, axis)


@handles(np.gradient)
def _gradient(f: Any, *spacing: Any, axis: Any = None) -> Any:
    axes = range(f.ndim) if axis is None else np.atleast_1d(axis).tolist()
    steps = known(spacing or (1.0,))
    if any(map(np.ndim, steps)):
        raise Untraceable("a gradient over uneven coordinates cannot be traced; give one spacing for each axis")
    array = f if f.dtype.kind == "f" else f.astype(float)
    slopes = []
    for each, step in zip(axes, steps * len(axes) if len(steps) == 1 else steps, strict=True):
        line = np.moveaxis(array, each, -1)
        if line.shape[-1] < 2:
            raise ValueError("a gradient needs at least two values along each axis")
        index = np.arange(line.shape[-1])
        before, after = np.maximum(index - 1, 0), np.minimum(index + 1, index[-1])
        slope = (line[..., after] - line[..., before]) / ((after - before) * step).astype(array.dtype)
        slopes.append(np.moveaxis(slope, -1, each))
    return slopes[0] if len(slopes) == 1 else tuple(slopes)
