"""NumPy's reductions on traced arrays. NumPy itself, on a stand-in array, says what type and shape they give."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import NDArray

from tilepipe.expressions.conversions import cast, computable
from tilepipe.expressions.graph import Node
from tilepipe.expressions.operations import (
    BOOL,
    FLOAT64,
    INT32,
    TRUE,
    add,
    apply,
    both,
    constant,
    divide,
    either,
    equal,
    gather,
    is_nan,
    less,
    multiply,
    negate,
    stack,
    subtract,
    where,
)
from tilepipe.expressions.reductions import Elements, Rule, rank_position
from tilepipe.expressions.selection import MOST_IN_A_NETWORK, sorted_with_nan
from tilepipe.geometry.silence import silenced
from tilepipe.tracing.array import HANDLERS, Traced, as_traced, handles, known, traceable_type
from tilepipe.tracing.paths import require_no_handlers
from tilepipe.tracing.refusals import Untraceable

# How each method rounds a percentile's position, and which way to lean so that the right rank is among the two taken.
_ROUNDINGS = {"lower": ("floor", -1e-7), "higher": ("ceil", 1e-7), "nearest": ("rint", 0.0)}
_METHODS = ("linear", "midpoint", *_ROUNDINGS)


def _extreme(op: str, elements: Elements) -> Node:
    value = elements.extreme(op)[0]
    # Where NumPy would raise, the result is missing.
    return where(elements.is_empty(), np.nan, value) if value.dtype.kind == "f" else value


def _place(op: str, elements: Elements) -> Node:
    place = elements.extreme(op, "place")[1]
    if elements.selected == TRUE:
        return place
    return elements.count_where(less(constant(np.arange(elements.length), INT32), place))


def _nan_place(op: str, elements: Elements) -> Node:
    values = computable(elements.values)
    if values.dtype.kind == "f":
        values = where(is_nan(values), -np.inf if op == "maximum" else np.inf, values)
    return _place(op, replace(elements, values=values))


def _count_nonzero(elements: Elements) -> Node:
    return elements.count_where(cast(elements.values, BOOL))


def _quantile(elements: Elements, share: float, whole: float, method: str, *, skips_nan: bool) -> Node:
    if method not in _METHODS:
        raise Untraceable(f"the method {method!r} cannot be traced; use one of: {', '.join(_METHODS)}")
    if method == "midpoint":
        ends = (_quantile(elements, share, whole, each, skips_nan=skips_nan) for each in ("lower", "higher"))
        return add(*(divide(end, 2) for end in ends))
    elements = elements.without_nan() if skips_nan else elements
    rounding, lean = _ROUNDINGS.get(method, ("", 0.0))
    rule: Rule = (share, share - lean * whole, whole)
    position = rank_position(rule, elements.count())
    rank = apply("trunc", position)
    if rounding:
        # In NumPy's arithmetic, whose last place decides where the position is a whole number.
        position = apply(rounding, multiply(subtract(cast(elements.count(), FLOAT64), 1), share / whole))
    weight = subtract(position, rank)
    lower, upper = (cast(elements.order(rule, above), FLOAT64) for above in (0, 1))
    between = add(multiply(lower, subtract(1, weight)), multiply(upper, weight))
    value = where(equal(weight, 0), lower, where(either(equal(weight, 1), equal(lower, upper)), upper, between))
    has_nan = negate(TRUE) if skips_nan else less(0, elements.count_where(is_nan(elements.values)))
    return where(either(elements.is_empty(), has_nan), np.nan, value)


def _mean(elements: Elements) -> Node:
    """Exact where all values are equal, as their spread is. Only a sum of true float64 values can miss that."""
    values = elements.values
    if values.dtype != FLOAT64 or values.op == "cast":
        return elements.mean()
    (least,), (greatest,) = elements.extreme("minimum"), elements.extreme("maximum")
    return where(equal(least, greatest), least, elements.mean())


def _from_initial(op: str, initial: Node, compute: Callable[..., Node], elements: Elements) -> Node:
    value = computable(cast(compute(elements), initial.dtype))
    return where(elements.is_empty(), computable(initial), apply(op, value, computable(initial)))


def _without_nan(compute: Callable[..., Node]) -> Callable[..., Node]:
    return lambda elements, **options: compute(elements.without_nan(), **options)


def _deviation(elements: Elements, ddof: float = 0) -> Node:
    return apply("sqrt", elements.variance(ddof))


_WITH_NAN_FORMS: dict[str, Callable[..., Node]] = {
    "sum": Elements.total,
    "prod": lambda elements: elements.total("multiply"),
    "mean": _mean,
    "var": Elements.variance,
    "std": _deviation,
}
_WITH_INITIAL = {
    **{"sum": "add", "nansum": "add", "prod": "multiply", "nanprod": "multiply"},
    **{"min": "minimum", "amin": "minimum", "nanmin": "fmin", "max": "maximum", "amax": "maximum", "nanmax": "fmax"},
}
_REDUCTIONS: dict[Any, Callable[..., Node]] = {
    **{getattr(np, name): compute for name, compute in _WITH_NAN_FORMS.items()},
    **{getattr(np, f"nan{name}"): _without_nan(compute) for name, compute in _WITH_NAN_FORMS.items()},
    **dict.fromkeys((np.min, np.amin), partial(_extreme, "minimum")),
    **dict.fromkeys((np.max, np.amax), partial(_extreme, "maximum")),
    np.nanmin: partial(_extreme, "fmin"),
    np.nanmax: partial(_extreme, "fmax"),
    np.ptp: lambda elements: subtract(_extreme("maximum", elements), _extreme("minimum", elements)),
    np.argmin: partial(_place, "minimum"),
    np.argmax: partial(_place, "maximum"),
    np.nanargmin: partial(_nan_place, "minimum"),
    np.nanargmax: partial(_nan_place, "maximum"),
    np.count_nonzero: _count_nonzero,
    np.any: lambda elements: less(0, _count_nonzero(elements)),
    np.all: lambda elements: equal(_count_nonzero(elements), elements.count()),
    np.median: partial(_quantile, share=1.0, whole=2.0, method="linear", skips_nan=False),
    np.nanmedian: partial(_quantile, share=1.0, whole=2.0, method="linear", skips_nan=True),
}


def _reduce(function: Any, compute: Callable[..., Node], *arguments: Any, **options: Any) -> Traced:
    given = inspect.signature(function).bind(*arguments, **options).arguments
    array = as_traced(given.pop("a"))
    mask = given.pop("where", True)
    given = {name: known(value, f"{function.__name__}'s {name}") for name, value in given.items()}
    if "correction" in given:
        given["ddof"] = given.pop("correction")
    for name in given.keys() - {"axis", "keepdims", "dtype", "ddof", "q", "method", "initial", "overwrite_input"}:
        if given[name] is not None:
            raise Untraceable(f"{function.__name__} with {name}= cannot be traced; write it out with xp's functions")
    with silenced():
        like = np.asarray(function(np.zeros(array.places.shape, array.dtype), **given))

    elements = array.elements
    if mask is not True:
        allowed = cast(as_traced(mask).spread_to(array.shape), BOOL)
        elements = replace(elements, selected=both(elements.selected, allowed))
    if given.get("dtype") is not None:
        elements = replace(elements, values=cast(elements.values, traceable_type(given["dtype"])))
    compute = partial(compute, **{name: given[name] for name in ("ddof", "method") if name in given})
    if given.get("initial") is not None:
        initial = constant(given["initial"], traceable_type(like.dtype))
        compute = partial(_from_initial, _WITH_INITIAL[function.__name__], initial, compute)
    results = [cast(compute(elements.at(row)), traceable_type(like.dtype)) for row in _rows(array, given.get("axis"))]
    return Traced.of(stack(results) if results else constant(0, like.dtype), like.shape)


def _rows(array: Traced, axis: Any) -> NDArray[Any]:
    """The indices of the elements that each result takes."""
    shape = array.places.shape
    axes = normalize_axis_tuple(range(len(shape)) if axis is None else axis, len(shape))
    moved = np.moveaxis(np.arange(array.places.size).reshape(shape), sorted(axes), range(-len(axes), 0))
    kept = len(shape) - len(axes)
    return moved.reshape(int(np.prod(moved.shape[:kept])), int(np.prod(moved.shape[kept:])))


def _percentile(function: Any, whole: float, a: Any, q: Any, *arguments: Any, **options: Any) -> Any:
    q = known(q, "a percentile")
    if np.ndim(q):
        like = function(np.zeros(1, as_traced(a).dtype), q, method=options.get("method", "linear"))
        each = [_percentile(function, whole, a, share, *arguments, **options) for share in np.ravel(q)]
        return np.stack(each).reshape(*like.shape, *each[0].shape).astype(like.dtype)
    skips_nan = function.__name__.startswith("nan")
    compute = partial(_quantile, share=float(q), whole=float(whole), method="linear", skips_nan=skips_nan)
    return _reduce(function, compute, a, q, *arguments, **options)


def _ufunc_reduction(function: Any, array: Any, axis: Any = 0, **options: Any) -> Any:
    return HANDLERS[function](array, axis=axis, **options)


HANDLERS.update({function: partial(_reduce, function, compute) for function, compute in _REDUCTIONS.items()})
HANDLERS.update({function: partial(_percentile, function, 100) for function in (np.percentile, np.nanpercentile)})
HANDLERS.update({function: partial(_percentile, function, 1) for function in (np.quantile, np.nanquantile)})
HANDLERS.update(
    {
        getattr(np, ufunc).reduce: partial(_ufunc_reduction, getattr(np, function))
        for ufunc, function in {"add": "sum", "multiply": "prod", "minimum": "min", "maximum": "max"}.items()
    }
)


@handles(np.sort)
def _sort(a: Traced, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Traced:
    if a.is_selection:
        return _sorted_selection(a)
    array = a.reshape(-1) if axis is None else a
    rows = _rows(array, axis)
    numbers = [number for row in rows for number in sorted_with_nan(array.elements.at(row))]
    return Traced.of(gather(stack(numbers), np.argsort(rows, axis=None)), array.shape)


def _sorted_selection(array: Traced) -> Traced:
    """Flat, with the selected values first."""
    require_no_handlers()
    if (elements := array.elements).length > MOST_IN_A_NETWORK:
        raise Untraceable(f"a selection is sorted among up to {MOST_IN_A_NETWORK} values")
    selected = stack([less(rank, elements.count()) for rank in range(elements.length)])
    return Traced.of(stack(sorted_with_nan(elements)), (elements.length,), selected)


@handles(np.partition)
def _partition(a: Traced, kth: Any, axis: int | None = -1) -> Any:
    return _sort(a, axis)


@handles(np.cumsum)
def _running_sum(a: Any, axis: int | None = None, dtype: Any = None) -> Any:
    array = np.moveaxis(a.reshape(-1) if axis is None else a, axis or 0, 0)
    array = array.astype(np.cumsum(np.zeros(1, a.dtype), dtype=dtype).dtype)
    sums = [array[0].astype(float if array.dtype.kind == "f" else array.dtype)]
    for item in array[1:]:
        sums.append(sums[-1] + item)
    return np.moveaxis(np.stack(sums), 0, axis or 0).astype(array.dtype)


@handles(np.average)
def _average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: Any = False) -> Any:
    values: Any = as_traced(a)
    if weights is None:
        return np.mean(values, axis, keepdims=keepdims)
    factors: Any = as_traced(weights)
    if factors.places.shape != values.places.shape:
        if axis is None or factors.shape != (values.shape[axis],):
            raise TypeError("the weights of an average must have the array's shape, or lie along its axis")
        factors = np.moveaxis(np.broadcast_to(factors, np.moveaxis(values, axis, -1).shape), -1, axis)
    dtype = np.result_type(values.dtype, factors.dtype, *([] if values.dtype.kind == "f" else [float]))
    wide = factors.astype(float)
    return (np.sum(values * wide, axis, keepdims=keepdims) / np.sum(wide, axis, keepdims=keepdims)).astype(dtype)


@handles(np.dot, np.matmul)
def _product(a: Any, b: Any) -> Any:
    first, second = as_traced(a), as_traced(b)
    if not first.ndim or not second.ndim:
        return first * second
    if max(first.ndim, second.ndim) > 2:
        raise Untraceable("a product of arrays with over two axes cannot be traced; multiply and sum instead")
    dtype = np.matmul(np.zeros(first.places.shape, first.dtype), np.zeros(second.places.shape, second.dtype)).dtype
    if dtype.kind == "f":
        first = first.astype(float)
    products = first * second if second.ndim == 1 else first[..., np.newaxis, :] * second.T
    return np.sum(products, axis=-1).astype(dtype)


@handles(np.vdot)
def _flat_product(a: Any, b: Any) -> Any:
    return _product(np.ravel(a), np.ravel(b))


@handles(np.trace)
def _trace(a: Traced, offset: int = 0) -> Any:
    return np.sum(np.diagonal(a, offset), axis=-1)


@handles(np.linalg.norm)
def _norm(x: Traced, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:
    is_vector = x.ndim == 1 or isinstance(axis, int)
    sizes = abs(x.astype(float))
    if ord is None or ord == (2 if is_vector else "fro"):
        norm = np.sqrt(np.sum(sizes * sizes, axis, keepdims=keepdims))
    elif is_vector and ord in (1, np.inf):
        norm = np.sum(sizes, axis, keepdims=keepdims) if ord == 1 else np.max(sizes, axis, keepdims=keepdims)
    else:
        raise Untraceable(f"the norm of order {ord!r} cannot be traced; write it out with xp.abs and xp.sum")
    return norm.astype(x.dtype if x.dtype.kind == "f" else float)
