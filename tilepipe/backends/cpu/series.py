"""Exponentials and logarithms in plain arithmetic, good to about two last places. The C library has no vectors."""

import math
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import reduce

import numpy as np

from tilepipe.expressions.graph import Node
from tilepipe.expressions.operations import (
    add,
    apply,
    both,
    constant,
    convert,
    divide,
    equal,
    less,
    multiply,
    reinterpret,
    subtract,
    where,
)

_LN2 = Decimal(2).ln()
# Few enough bits that its product with any exponent is exact.
_LN2_HIGH = {4: int(_LN2 * 2**15) / 2**15, 8: int(_LN2 * 2**40) / 2**40}


def _exp(x: Node) -> Node:
    """2^n times Taylor's series of what is left."""
    info, size = np.finfo(x.dtype), x.dtype.itemsize
    is_in_range = both(less((info.minexp - info.nmant - 1) * math.log(2), x), less(x, (info.maxexp + 1) * math.log(2)))
    safe = where(is_in_range, x, 0)
    whole = apply("rint", multiply(safe, 1 / math.log(2)))
    high = _LN2_HIGH[size]
    rest = subtract(subtract(safe, multiply(whole, high)), multiply(whole, float(_LN2 - Decimal(high))))
    result = _polynomial(rest, [1 / math.factorial(power) for power in range(8 if size == 4 else 14)])
    # In two factors, since 2^n itself may be out of range.
    exponent = convert(whole, np.dtype("i4"))
    half = apply("right_shift", exponent, 1)
    for share in half, subtract(exponent, half):
        biased = convert(add(share, info.maxexp - 1), np.dtype(f"i{size}"))
        result = multiply(result, reinterpret(apply("left_shift", biased, info.nmant), x.dtype))
    return where(is_in_range, result, where(less(x, 0), 0, multiply(x, np.inf)))


def _logarithm(x: Node, of_two: float, of_e: float) -> Node:
    """x is 2^n (1 + f), with 1 + f near 1. Its logarithm is then a series in s = f / (2 + f)."""
    info, integer = np.finfo(x.dtype), np.dtype(f"i{x.dtype.itemsize}")
    is_denormal = less(x, float(info.smallest_normal))
    bits = reinterpret(where(is_denormal, multiply(x, 2.0**info.nmant), x), integer)
    power = apply("right_shift", subtract(bits, reinterpret(constant(math.sqrt(0.5), x.dtype), integer)), info.nmant)
    f = subtract(reinterpret(subtract(bits, apply("left_shift", power, info.nmant)), x.dtype), 1)
    s = divide(f, add(f, 2))
    series = _polynomial(multiply(s, s), [0, *(2 / odd for odd in range(3, 11 if integer.itemsize == 4 else 23, 2))])
    near_one = subtract(f, multiply(s, subtract(f, series)))
    whole = subtract(
        convert(convert(power, np.dtype("i4")), x.dtype), multiply(convert(is_denormal, x.dtype), info.nmant)
    )
    result = add(multiply(whole, of_two), multiply(near_one, of_e))
    special = where(equal(x, 0), -np.inf, where(less(x, 0), np.nan, x))
    return where(both(less(0, x), less(x, np.inf)), result, special)


def _polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    *lower, highest = coefficients
    return reduce(lambda total, each: add(multiply(total, x), each), reversed(lower), constant(highest, x.dtype))


SERIES: dict[str, Callable[[Node], Node]] = {
    "exp": _exp,
    "log": lambda x: _logarithm(x, math.log(2), 1),
    "log2": lambda x: _logarithm(x, 1, 1 / math.log(2)),
}
