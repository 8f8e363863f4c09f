"""From one type to another: NumPy's casts, saturation, and integer keys."""

from collections.abc import Sequence

import numpy as np

from tilepipe.expressions.graph import DType, Node
from tilepipe.expressions.operations import (
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    UINT16,
    UINT32,
    UINT64,
    add,
    apply,
    both,
    constant,
    convert,
    either,
    equal,
    is_nan,
    less,
    less_equal,
    limits,
    maximum,
    minimum,
    multiply,
    reinterpret,
    subtract,
    where,
)


def working_float(dtype: DType) -> DType:
    return FLOAT32 if dtype == FLOAT32 or dtype.itemsize <= 2 else FLOAT64


def real_type(stored: DType, scalings: Sequence[tuple[float, float]]) -> DType:
    """The working float, unless an offset is so large that neighbouring integers would merge in it."""
    dtype = working_float(stored)
    if stored.kind == "f":
        return dtype
    most, eps = 256.0**stored.itemsize, float(np.finfo(dtype).eps)
    is_fine = all(2 * eps * (most * abs(scale) + abs(offset)) <= abs(scale) < 1e30 for scale, offset in scalings)
    return dtype if is_fine else np.dtype(np.float64)


def cast(node: Node, dtype: DType) -> Node:
    """As `astype`. NumPy leaves open what NaN and too large a float become as integers; here they are clamped."""
    if node.dtype == dtype:
        return node
    if node.dtype == FLOAT16:
        return cast(_from_half(node), dtype)
    if dtype == FLOAT16:
        return _to_half(convert(node, FLOAT64))
    if node.dtype.kind == "f" and dtype.kind in "iu":
        wide = UINT64 if dtype == UINT64 else INT64 if dtype.itemsize == 8 or dtype == UINT32 else INT32
        low, high = _floats_within(wide, node.dtype)
        return convert(convert(apply("fmin", apply("fmax", node, low), high), wide), dtype)
    return convert(node, dtype)


def computable(node: Node) -> Node:
    """The same values, in a type that has arithmetic."""
    return cast(node, {BOOL: INT32, FLOAT16: FLOAT32}.get(node.dtype, node.dtype))


def saturate(node: Node, dtype: DType) -> Node:
    """The nearest value that `dtype` holds; halves go to the even side."""
    if node.dtype == dtype:
        return node
    node = computable(node)
    if dtype.kind == "f":
        wide, most = convert(node, FLOAT64), float(np.finfo(dtype).max)
        return cast(where(equal(apply("fabs", wide), np.inf), wide, minimum(maximum(wide, -most), most)), dtype)
    least, greatest = limits(dtype)
    if node.dtype.kind == "f":
        whole = apply("rint", node)
        low, high = _floats_within(dtype, node.dtype)
        return where(less(high, whole), greatest, convert(apply("fmin", apply("fmax", whole, low), high), dtype))
    held = np.iinfo(node.dtype)
    return convert(minimum(maximum(node, max(held.min, int(least.values))), min(held.max, int(greatest.values))), dtype)


def key_of(node: Node) -> Node:
    """Integers that order as the values do, with -0 below +0."""
    if node.dtype.kind != "f":
        return computable(node)
    return _flip_negative(reinterpret(node, np.dtype(f"i{node.dtype.itemsize}")))


def value_of(key: Node, dtype: DType) -> Node:
    return reinterpret(_flip_negative(key), dtype) if dtype.kind == "f" else convert(key, dtype)


def distance(first: Node, second: Node) -> Node:
    """|first - second| without overflow: unsigned for integers, float64 for floats."""
    first, second = computable(first), computable(second)
    if first.dtype.kind == "f":
        return apply("fabs", subtract(convert(first, FLOAT64), convert(second, FLOAT64)))
    return reinterpret(subtract(maximum(first, second), minimum(first, second)), np.dtype(f"u{first.dtype.itemsize}"))


def _flip_negative(bits: Node) -> Node:
    sign = apply("right_shift", bits, 8 * bits.dtype.itemsize - 1)
    return apply("xor", bits, both(sign, limits(bits.dtype)[1]))


def _floats_within(integer: DType, floating: DType) -> tuple[Node, Node]:
    low, high = (int(limit.values) for limit in limits(integer))
    top = floating.type(high)
    return constant(low, floating), constant(np.nextafter(top, floating.type(0)) if int(top) > high else top, floating)


# Not every CPU converts float16, so both directions are spelt out. Its bits, moved to where a float32 has them, are
# the same number but for a factor that makes up for the exponent's bias; that holds for denormals too.
_BIAS_FACTOR = 2.0**112


def _from_half(node: Node) -> Node:
    bits = convert(reinterpret(node, UINT16), UINT32)
    moved = apply("left_shift", both(bits, 0x7FFF), 13)
    finite = reinterpret(multiply(reinterpret(moved, FLOAT32), _BIAS_FACTOR), UINT32)
    magnitude = where(less(moved, 0x7C00 << 13), finite, either(moved, 0x7F800000))
    return reinterpret(either(magnitude, apply("left_shift", both(bits, 0x8000), 16)), FLOAT32)


def _to_half(double: Node) -> Node:
    bits, magnitude = reinterpret(double, UINT64), apply("fabs", double)
    # Adding a number whose last place is worth float16's last place does the rounding.
    rounder = multiply(maximum(reinterpret(both(bits, 0x7FF << 52), FLOAT64), 2.0**-14), 2.0**42)
    rounded = convert(subtract(add(magnitude, rounder), rounder), FLOAT32)
    finite = apply("right_shift", reinterpret(multiply(rounded, 1 / _BIAS_FACTOR), UINT32), 13)
    unsigned = where(is_nan(double), 0x7E00, where(less_equal(65520.0, magnitude), 0x7C00, convert(finite, UINT16)))
    return reinterpret(either(unsigned, both(convert(apply("right_shift", bits, 48), UINT16), 0x8000)), FLOAT16)


# What a cast to an integer type does to a value, in rising order.
KEPT, FRACTION_LOST, ROUNDED, SATURATED = range(4)


def cast_verdict(node: Node, dtype: DType, is_missing: Node) -> Node:
    """`FRACTION_LOST` is for a value between -1 and 1, and `ROUNDED` for any beyond them that the type holds."""
    value = cast(node, node.dtype if node.dtype == FLOAT32 else FLOAT64)
    (low, high), whole = _floats_within(dtype, value.dtype), apply("rint", value)
    verdict = where(equal(value, whole), constant(KEPT, np.dtype("u1")), FRACTION_LOST)
    verdict = where(less(1, apply("fabs", value)), ROUNDED, verdict)
    is_over = less(high, whole) if node.dtype.kind == "f" or dtype.itemsize < 8 else less(2.0**64, whole)
    return where(is_missing, KEPT, where(either(less(whole, low), is_over), SATURATED, verdict))
