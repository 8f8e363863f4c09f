"""Ways to combine partial results. Each is associative and commutative, so a kernel may take elements in any order."""

from collections.abc import Sequence

import numpy as np

from tilepipe.expressions.graph import DType, Node
from tilepipe.expressions.operations import (
    FLOAT64,
    add,
    apply,
    both,
    constant,
    convert,
    either,
    equal,
    is_nan,
    less,
    limits,
    multiply,
    negate,
    subtract,
    where,
)

State = tuple[Node, ...]
# An operation, and what is tracked beside its result: "" for nothing, "ties" for how often the extreme occurs, or
# "place" for its first index. The operation "moments" stands alone.
Reducer = tuple[str, str]

MOMENTS = ("moments", "")


def identity(reducer: Reducer, dtypes: Sequence[DType]) -> State:
    op, tracked = reducer
    if op in ("add", "multiply", "moments"):
        return tuple(constant(op == "multiply", dtype) for dtype in dtypes)
    ignores_nan = op in ("fmin", "fmax") and dtypes[0].kind == "f"
    extreme = constant(np.nan, dtypes[0]) if ignores_nan else limits(dtypes[0])[op in ("minimum", "fmin")]
    return extreme, *(constant(0, dtype) if tracked == "ties" else limits(dtype)[1] for dtype in dtypes[1:])


def combine(reducer: Reducer, first: State, second: State) -> State:
    op, tracked = reducer
    if reducer == MOMENTS:
        return _combine_moments(first, second)
    result = apply(op, first[0], second[0])
    if tracked == "ties":
        return result, add(*(where(equal(value, result), count, 0) for value, count in (first, second)))
    if tracked == "place":
        wins = [either(equal(value, result), is_nan(value)) for value, _ in (first, second)]
        takes_first = both(wins[0], either(negate(wins[1]), less(first[1], second[1])))
        return result, where(takes_first, first[1], second[1])
    return (result,)


def _combine_moments(first: State, second: State) -> State:
    """The count, one of the values, and the sums of the distances from that value and of their squares.

    Measuring from a value of the window keeps the digits of a small spread around a large mean, and needs no division.
    """
    (count, origin, total, squares), (more, other_origin, other_total, other_squares) = first, second
    origin = where(equal(count, 0), other_origin, origin)
    shift = subtract(convert(other_origin, FLOAT64), convert(origin, FLOAT64))
    shifted = add(other_total, multiply(convert(more, FLOAT64), shift))
    shifted_squares = add(other_squares, multiply(shift, add(other_total, shifted)))
    return add(count, more), origin, add(total, shifted), add(squares, shifted_squares)
