"""NumPy's element-by-element functions on traced arrays. NumPy itself says which types they work in."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tilepipe.expressions.conversions import cast, computable, key_of
from tilepipe.expressions.graph import DType, Node
from tilepipe.expressions.operations import (
    BOOL,
    COMPARISONS,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    MATH_FUNCTIONS,
    TRUE,
    add,
    apply,
    both,
    constant,
    convert,
    divide,
    either,
    equal,
    is_nan,
    less,
    less_equal,
    maximum,
    multiply,
    negate,
    not_equal,
    subtract,
    where,
)
from tilepipe.tracing.array import HANDLERS, Traced, as_traced, handles, known, traceable_type
from tilepipe.tracing.refusals import Untraceable

_COMPARING = {*COMPARISONS, "greater", "greater_equal"}


def elementwise(compute: Callable[..., Node], arrays: Sequence[Traced]) -> Traced:
    """Broadcast `arrays`, and hand their nodes to `compute`."""
    selected = next((array.selected for array in arrays if array.is_selection), TRUE)
    if selected != TRUE and any(array.selected != selected and array.places.size != 1 for array in arrays):
        raise Untraceable("a selection combines only with numbers and with selections by the same mask")
    shape = np.broadcast_shapes(*(array.places.shape for array in arrays))
    return Traced.of(compute(*(array.spread_to(shape) for array in arrays)), shape, selected)


def common_type(*arrays: Traced) -> DType:
    return traceable_type(np.result_type(*(_python_type(each)(0) if each.weak else each.dtype for each in arrays)))


def _python_type(array: Traced) -> type:
    return {"f": float, "b": np.bool_}.get(array.dtype.kind, int)


def _call(ufunc: np.ufunc, compute: Callable[..., Node], *inputs: Any, dtype: Any = None, **others: Any) -> Traced:
    if others:
        raise Untraceable(f"{ufunc.__name__} with {next(iter(others))}= cannot be traced; use xp.where or .astype")
    arrays = [as_traced(each) for each in inputs]
    is_weak = all(array.weak for array in arrays)
    given = tuple(
        _python_type(array) if array.weak and not is_weak and array.dtype != BOOL else array.dtype for array in arrays
    )
    wanted = (None,) * ufunc.nin + (None if dtype is None else np.dtype(dtype),)
    *types, result_type = map(traceable_type, ufunc.resolve_dtypes((*given, None), signature=wanted))
    if ufunc.__name__ in _COMPARING and types[0].kind in "iu" and (types[0] != types[1] or any(a.weak for a in arrays)):
        # NumPy compares integers by value, whatever their types.
        wide = np.result_type(*(array.dtype for array in arrays))
        types = [wide, wide]
    elif not is_weak:
        for array, each_type in zip(arrays, types, strict=True):
            if array.weak and array.is_constant and each_type.kind in "iu":
                each_type.type(known(array))  # raises, as NumPy does, if it does not fit

    def in_types(*nodes: Node) -> Node:
        typed = [cast(node, each_type) for node, each_type in zip(nodes, types, strict=True)]
        return cast(compute(*(cast(each, FLOAT32) if each.dtype == FLOAT16 else each for each in typed)), result_type)

    return elementwise(in_types, arrays)


def _numeric(compute: Callable[..., Node]) -> Callable[..., Node]:
    return lambda *nodes: compute(*map(computable, nodes))


def _logical(op: str) -> Callable[..., Node]:
    return lambda *nodes: apply(op, *(cast(node, BOOL) for node in nodes))


def _on_floats(op: str) -> Callable[[Node], Node]:
    return lambda node: apply(op, node) if node.dtype.kind == "f" else node


def _absolute(node: Node) -> Node:
    if node.dtype.kind == "i":
        return maximum(node, apply("negative", node))
    return _on_floats("fabs")(node)


def _sign(node: Node) -> Node:
    signs = subtract(convert(less(0, node), node.dtype), convert(less(node, 0), node.dtype))
    return where(is_nan(node), node, signs)


def _truncated(first: Node, second: Node) -> tuple[Node, Node]:
    """The quotient and remainder of integers. As in NumPy, both are 0 for a divisor of 0."""
    is_minus_one = equal(second, -1) if second.dtype.kind == "i" else negate(TRUE)
    quotient = apply("quotient", first, where(either(equal(second, 0), is_minus_one), 1, second))
    quotient = where(is_minus_one, apply("negative", first), quotient)
    is_zero = equal(second, 0)
    return where(is_zero, 0, quotient), where(is_zero, 0, subtract(first, multiply(quotient, second)))


def _floored(first: Node, second: Node) -> tuple[Node, Node]:
    """The quotient rounded down, and the remainder, which has the divisor's sign."""
    is_float = first.dtype.kind == "f"
    if is_float:
        rest = apply("fmod", first, second)
        quotient = apply("rint", divide(subtract(first, rest), second))
    else:
        quotient, rest = _truncated(first, second)
    is_off = both(not_equal(rest, 0), apply("xor", less(rest, 0), less(second, 0)))
    quotient, rest = where(is_off, subtract(quotient, 1), quotient), where(is_off, add(rest, second), rest)
    if is_float:
        return where(equal(second, 0), divide(first, second), quotient), apply("copysign", rest, second)
    return quotient, rest


def _power(base: Node, exponent: Node) -> Node:
    fixed = exponent.values.item() if exponent.op == "constant" and exponent.length is None else None
    if base.dtype.kind == "f":
        if fixed in (0.5, -1):
            return apply("sqrt", base) if fixed > 0 else divide(1, base)
        if fixed is None or fixed not in range(9):
            return apply("pow", base, exponent)
        exponent = constant(fixed, np.dtype("u1"))
    elif fixed is not None and fixed < 0:
        raise ValueError("integers to negative integer powers are not allowed")
    result = one = constant(1, base.dtype)
    for bit in range(8 * exponent.dtype.itemsize - (exponent.dtype.kind == "i")):
        result = where(
            convert(both(exponent, 1 << bit), BOOL), base if result == one else multiply(result, base), result
        )
        base = multiply(base, base)
    return result


def _shift(op: str, node: Node, count: Node) -> Node:
    width = 8 * node.dtype.itemsize
    fits = both(less_equal(0, count), less(count, width))
    all_out = apply(op, apply(op, node, width - 1), 1)
    return where(fits, apply(op, node, both(count, width - 1)), all_out)


def _log_add_exp(first: Node, second: Node) -> Node:
    rest = apply("log1p", apply("exp", apply("negative", apply("fabs", subtract(first, second)))))
    return add(maximum(first, second), where(equal(first, second), math.log(2), rest))


def _magnitude_test(compare: Callable[..., Node]) -> Callable[[Node], Node]:
    def test(node: Node) -> Node:
        return compare(apply("fabs", node if node.dtype.kind == "f" else cast(node, FLOAT64)), np.inf)

    return test


UFUNCS: dict[Any, Callable[..., Node]] = {
    **{function: partial(apply, name) for name, function in MATH_FUNCTIONS.items()},
    **{getattr(np, op): _on_floats(op) for op in ("floor", "ceil", "trunc", "rint")},
    **{getattr(np, op): _numeric(partial(apply, op)) for op in (*COMPARISONS, "add", "subtract", "multiply")},
    **{getattr(np, op): _numeric(partial(apply, op)) for op in ("negative", "minimum", "maximum", "fmin", "fmax")},
    **{getattr(np, f"bitwise_{op}"): partial(apply, op) for op in ("and", "or", "xor")},
    **{getattr(np, f"logical_{op}"): _logical(op) for op in ("and", "or", "xor")},
    **{getattr(np, op): partial(_shift, op) for op in ("left_shift", "right_shift")},
    **dict.fromkeys((np.deg2rad, np.radians), lambda node: multiply(node, math.pi / 180)),
    **dict.fromkeys((np.rad2deg, np.degrees), lambda node: multiply(node, 180 / math.pi)),
    **dict.fromkeys((np.positive, np.conjugate), lambda node: node),
    **dict.fromkeys((np.power, np.float_power), _power),
    np.greater: _numeric(lambda first, second: less(second, first)),
    np.greater_equal: _numeric(lambda first, second: less_equal(second, first)),
    np.logical_not: lambda node: negate(cast(node, BOOL)),
    np.invert: lambda node: apply("xor", node, constant(~np.zeros((), node.dtype), node.dtype)),
    np.divide: divide,
    np.floor_divide: lambda *nodes: _floored(*nodes)[0],
    np.remainder: lambda *nodes: _floored(*nodes)[1],
    np.fmod: lambda *nodes: apply("fmod", *nodes) if nodes[0].dtype.kind == "f" else _truncated(*nodes)[1],
    np.reciprocal: lambda node: (
        divide(1, node) if node.dtype.kind == "f" else _truncated(constant(1, node.dtype), node)[0]
    ),
    np.square: lambda node: multiply(node, node),
    np.absolute: _absolute,
    np.sign: _sign,
    np.signbit: lambda node: less(key_of(node), 0),
    np.heaviside: lambda node, middle: where(equal(node, 0), middle, maximum(_sign(node), 0)),
    np.logaddexp: _log_add_exp,
    np.isnan: is_nan,
    np.isinf: _magnitude_test(equal),
    np.isfinite: _magnitude_test(less),
}
HANDLERS.update({ufunc: partial(_call, ufunc, compute) for ufunc, compute in UFUNCS.items()})


@handles(np.divmod)
def _divmod(first: Any, second: Any) -> tuple[Any, Any]:
    return np.floor_divide(first, second), np.remainder(first, second)


@handles(np.where)
def _where(condition: Any, *choices: Any) -> Any:
    if not choices:
        complaint = (
            "the places where a mask is true cannot be traced; select with window[mask], or give where 3 arguments"
        )
        return np.nonzero(as_traced(condition).known_values(complaint))
    arrays = [as_traced(each) for each in choices]
    dtype = common_type(*arrays)
    return elementwise(
        lambda test, *nodes: where(cast(test, BOOL), *(cast(node, dtype) for node in nodes)),
        [as_traced(condition), *arrays],
    )


@handles(np.select)
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    dtype = common_type(*map(as_traced, [*choicelist, default]))
    result = as_traced(default).astype(dtype)
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        result = _where(condition, choice, result)
    return result


@handles(np.clip)
def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    result = as_traced(a)
    for ufunc, bounds in (np.maximum, (a_min, min)), (np.minimum, (a_max, max)):
        for bound in bounds:
            if type(bound) is int and result.dtype.kind in "iu":
                # NumPy lets such a bound lie beyond the type, on the side where it changes nothing.
                limits = np.iinfo(result.dtype)
                bound = None if (bound <= limits.min if ufunc is np.maximum else bound >= limits.max) else bound
            result = result if bound is None else ufunc(result, bound)
    return result.astype(result.dtype)


@handles(np.round, np.around)
def _round(a: Traced, decimals: int = 0) -> Any:
    if a.dtype.kind != "f" and decimals >= 0:
        return a.astype(a.dtype)
    scale = 10.0 ** abs(decimals)
    return (np.rint(a * scale) / scale if decimals > 0 else np.rint(a / scale) * scale).astype(a.dtype)


@handles(np.nan_to_num)
def _nan_to_num(x: Traced, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    result = x
    if x.dtype.kind == "f":
        most = np.finfo(x.dtype).max
        tests = [np.isnan(x), x == np.inf, x == -np.inf]
        result = _select(tests, [nan, most if posinf is None else posinf, -most if neginf is None else neginf], x)
    if not copy and x.ndim:
        x[...] = result
        return x
    return result.astype(x.dtype)


@handles(np.isclose)
def _is_close(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    first, second = as_traced(a), as_traced(b) * 1.0
    is_close = ((abs(first - second) <= atol + rtol * abs(second)) & np.isfinite(second)) | (first == second)
    return is_close | (np.isnan(first) & np.isnan(second) & equal_nan)


@handles(np.isin)
def _is_in(element: Any, test_elements: Any, *, invert: bool = False) -> Any:
    array = as_traced(element)
    found = elementwise(lambda node: negate(TRUE), [array])
    for value in as_traced(test_elements).reshape(-1):
        found = found | (array == value)
    return found != invert
