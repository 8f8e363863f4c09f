"""Nodes that make numbers of vectors. They say what is wanted; the back ends choose how (backends/programs).

reduce      the operands are each element's state, which a reducer combines
order       the value of some rank among the selected elements
nth         the selected element that has so many selected ones before it
ranked      a rank filter's result for the pixels at `data`
separable   the sum over the window's box, with the product of one weight from each axis
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.expressions import reducers
from tilepipe.expressions.conversions import cast, computable
from tilepipe.expressions.graph import DType, Node
from tilepipe.expressions.operations import (
    BOOL,
    FLOAT64,
    INT32,
    TRUE,
    add,
    both,
    constant,
    convert,
    divide,
    equal,
    gather,
    is_nan,
    maximum,
    multiply,
    negate,
    part,
    subtract,
    where,
)
from tilepipe.expressions.reducers import MOMENTS, Reducer, State

# Among n values, the rank `min(n - 1, int((n * times - minus) / over))`.
Rule = tuple[float, float, float]


def reduce(reducer: Reducer, state: State, length: int) -> State:
    dtypes = [each.dtype for each in state]
    if length <= 1:
        return state if length else reducers.identity(reducer, dtypes)
    node = Node("reduce", dtypes[0], state, (reducer, length))
    return tuple(part(node, number, dtype) for number, dtype in enumerate(dtypes))


def count_true(condition: Node, length: int) -> Node:
    if condition.op == "constant":
        return constant(np.count_nonzero(np.broadcast_to(condition.values, length)), INT32)
    # How many equal their own extreme: a second pass as written, but one reducer can find both.
    for vector, other in [condition.operands, condition.operands[::-1]] if condition.op == "equal" else []:
        found = other.operands[0] if other.op == "part" and other.detail == (0,) else other
        if found.op == "reduce" and found.operands == (vector,) and found.detail[1] == length:
            op = found.detail[0][0]
            if op in ("minimum", "maximum", "fmin", "fmax"):
                return reduce((op, "ties"), (vector, constant(1, INT32)), length)[1]
    return reduce(("add", ""), (convert(condition, INT32),), length)[0]


def ranked(positions: NDArray[Any], dtype: DType, rule: Rule) -> Node:
    """Among the source's own pixels at `positions`, all different, that are present. Missing if none is."""
    return Node("ranked", dtype, (), tuple(rule), np.sort(positions, axis=None).astype(np.int32))


def separable_sum(term: Node, weights: Sequence[NDArray[np.float64]]) -> Node:
    """`term` has a float64 for each pixel of the window's box, and `weights` a vector for each of z, y and x."""
    if term.op == "constant":
        return multiply(term, float(np.prod([each.sum() for each in weights])))
    return Node("separable", FLOAT64, [term], tuple(map(len, weights)), np.concatenate(weights))


@dataclass(frozen=True)
class Elements:
    """The elements of a vector of `length` values for which `selected` is true."""

    values: Node
    length: int
    selected: Node = TRUE

    def without_nan(self) -> "Elements":
        return replace(self, selected=both(self.selected, negate(is_nan(self.values))))

    def at(self, indices: NDArray[Any]) -> "Elements":
        return Elements(gather(self.values, indices), indices.size, gather(self.selected, indices))

    def count(self) -> Node:
        return count_true(self.selected, self.length)

    def count_where(self, condition: Node) -> Node:
        return count_true(both(self.selected, condition), self.length)

    def is_empty(self) -> Node:
        return equal(self.count(), 0)

    def total(self, op: str = "add") -> Node:
        """The sum or product, in float64 or in 64-bit integers."""
        values = self.values
        wide = np.dtype(f"{'i' if values.dtype == BOOL else values.dtype.kind}8")
        truth = values.operands[0] if values.op == "cast" else values
        if op == "add" and truth.dtype == BOOL:
            return convert(self.count_where(truth), wide)
        return reduce((op, ""), (where(self.selected, cast(values, wide), int(op == "multiply")),), self.length)[0]

    def mean(self) -> Node:
        floats = self if self.values.dtype == BOOL else replace(self, values=cast(self.values, FLOAT64))
        return divide(convert(floats.total(), FLOAT64), convert(self.count(), FLOAT64))

    def variance(self, ddof: float = 0) -> Node:
        values = computable(self.values)
        origin = where(self.selected, values if values.dtype.kind == "f" else convert(values, FLOAT64), 0)
        zero = convert(subtract(origin, origin), FLOAT64)  # NaN for an infinity, whose spread is undefined
        count, _, total, squares = reduce(MOMENTS, (convert(self.selected, INT32), origin, zero, zero), self.length)
        count = convert(count, FLOAT64)
        spread = maximum(subtract(squares, multiply(total, divide(total, count))), 0)
        return divide(spread, maximum(subtract(count, ddof), 0))

    def extreme(self, op: str, tracked: str = "") -> State:
        """By the operation `op`; with the count of its ties or its first place, if `tracked` names one."""
        values = computable(self.values)
        (neutral,) = reducers.identity((op, ""), [values.dtype])
        beside = [convert(self.selected, INT32)] if tracked == "ties" else []
        if tracked == "place":
            beside = [where(self.selected, constant(np.arange(self.length), INT32), self.length)]
        return reduce((op, tracked), (where(self.selected, values, neutral), *beside), self.length)

    def order(self, rule: Rule, above: int = 0) -> Node:
        """The value of the rank that `rule` gives, or of the next. Undefined if none is selected, or a NaN is."""
        return Node("order", self.values.dtype, [self.values, self.selected], (self.length, rule, above))

    def nth(self, index: Node) -> Node:
        """NaN or 0 if fewer are selected."""
        return Node("nth", self.values.dtype, [self.values, self.selected, index], (self.length,))

    def weighted_total(self, weights: NDArray[Any]) -> Node:
        return replace(self, values=multiply(cast(self.values, FLOAT64), constant(weights, FLOAT64))).total()


def in_two_passes(node: Node) -> Node:
    """A part of a reduction with several, in a form that takes loops half the work. Any other node stays as it is."""
    if node.op != "part" or node.operands[0].op != "reduce":
        return node
    (reduction,), (number,) = node.operands, node.detail
    if reduction.detail[0] == MOMENTS:
        return convert(_moments_around_mean(reduction)[number], node.dtype)
    return _extreme_and_ties(reduction)[number] if reduction.detail[0][1] == "ties" else node


def _extreme_and_ties(reduction: Node) -> State:
    (values, weight), ((op, _), length) = reduction.operands, reduction.detail
    (extreme,) = reduce((op, ""), (values,), length)
    is_tie = both(_selected_by(weight), equal(values, extreme))
    return extreme, reduce(("add", ""), (convert(is_tie, INT32),), length)[0]


def _selected_by(weight: Node) -> Node:
    return weight.operands[0] if weight.op == "cast" else convert(weight, BOOL)


def _moments_around_mean(moments: Node) -> State:
    (weight, values, *_), length = moments.operands, moments.detail[1]
    selected = _selected_by(weight)
    count, values = count_true(selected, length), convert(values, FLOAT64)
    mean = divide(Elements(values, length).total(), convert(count, FLOAT64))
    distances = where(selected, subtract(values, mean), 0)
    totals = (Elements(each, length).total() for each in (distances, multiply(distances, distances)))
    return count, mean, *totals


def rank_position(rule: Rule, count: Node) -> Node:
    """The rank before it is rounded down, in the arithmetic of the rank filters' kernels."""
    times, minus, over = rule
    return divide(add(multiply(convert(count, FLOAT64), times), -minus), over)
