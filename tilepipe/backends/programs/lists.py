"""Has a kernel list each window's classes, and ends the loops over a list where the list does.

listed   the entry at the index that is its operand, of the input that the detail names beside the list's room
"""

from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from tilepipe.backends.algorithms import can_count
from tilepipe.backends.programs.planes import lone_leaf, window_at
from tilepipe.backends.programs.stages import Classes, Stencil
from tilepipe.expressions import reducers
from tilepipe.expressions.graph import Node, substitute, vectors_under
from tilepipe.expressions.loops import repeat
from tilepipe.expressions.operations import (
    INT32,
    INT64,
    add,
    constant,
    convert,
    equal,
    is_nan,
    less,
    limits,
    maximum,
    pixels,
    where,
)
from tilepipe.expressions.reducers import State
from tilepipe.expressions.reductions import Elements
from tilepipe.expressions.selection import nth_start, nth_step
from tilepipe.geometry.regions import Region
from tilepipe.ops.missing import MissingPolicy
from tilepipe.ops.program import Program

_POINT = (1, 1, 1)


def classes_for(distinct: Node, program: Program, has_values: bool) -> Classes | None:
    """If each value, and whether it is selected, follows from one pixel of a window."""
    (values, selected), (length,) = distinct.operands, distinct.detail
    leaf = lone_leaf(distinct.operands)
    if leaf is None or leaf.length != length or len(np.unique(leaf.values)) != length:
        return None
    start, window = window_at(leaf.values, program.shape)
    # A function must be of one tier wherever it runs.
    if not (can_count(window, "cpu") and can_count(window, "cuda")):
        return None
    last = _last_value(values)
    (plane,) = substitute([where(selected, values, last)], {leaf: program.seen})
    keys = Stencil(program.source_type, (plane,), _POINT, Region.whole(_POINT), (), (pixels(0, plane.dtype, True),))
    missing = MissingPolicy(None if values.dtype.kind == "f" else last.values.item())
    return Classes(start, window, keys, missing, min(length, 256**program.source_type.itemsize), has_values)


def _last_value(values: Node) -> Node:
    """It sorts last, and stands in for the values that are not selected. So its own count is taken apart."""
    return constant(np.nan, values.dtype) if values.dtype.kind == "f" else limits(values.dtype)[1]


class Lists(NamedTuple):
    """A `Classes` field as the last kernel sees it."""

    distinct: Node
    room: int
    inputs: Sequence[Node]

    @property
    def end(self) -> Node:
        """No entry from here on has a count."""
        return add(convert(self.inputs[0], INT32), convert(less(0, self._last_count), INT32))

    def entry(self, kind: str, index: Node) -> Node:
        length, given = convert(self.inputs[0], INT32), self.inputs[kind == "value"]
        listed = Node("listed", given.dtype, [index], (given.detail[0], self.room))
        if kind == "value":
            return where(less(index, length), listed, _last_value(self.distinct))
        rest = where(equal(index, length), self._last_count, 0)
        return convert(where(less(index, length), convert(listed, INT32), rest), INT64)

    @property
    def _last_count(self) -> Node:
        (values, selected), (length,) = self.distinct.operands, self.distinct.detail
        is_last = is_nan(values) if values.dtype.kind == "f" else equal(values, _last_value(values))
        return Elements(values, length, selected).count_where(is_last)


def up_to_the_end(node: Node, ends: Mapping[int, Node]) -> Node:
    """A reduction or an `nth` over whole lists as a loop that stops early. `ends` are by the numbers of their inputs.

    Entries past the end are never selected, so they would change nothing. Any other node stays as it is.
    """
    if node.op not in ("reduce", "nth"):
        return node
    length, vectors = node.detail[-1], vectors_under(node.operands)
    own = dict.fromkeys(ends[each.detail[0]] for each in vectors if each.op == "listed")
    leaves = [each for each in vectors if each.op in ("constant", "pixel", "stack")]
    if not own or leaves != [constant(np.arange(length), INT32)]:
        return node
    if node.op == "nth":
        elements, first, combine = node.operands[:2], nth_start(node.dtype), partial(nth_step, node.operands[2])
    else:
        elements, combine = node.operands, partial(reducers.combine, node.detail[0])
        first = reducers.identity(node.detail[0], [each.dtype for each in elements])

    def step(state: State) -> State:
        done = {leaves[0]: state[-1]}
        for vector in (each for each in vectors if each not in done):
            done[vector] = vector.with_operands([done.get(each, each) for each in vector.operands])
        return *combine(state[:-1], tuple(done.get(each, each) for each in elements)), add(state[-1], 1)

    end = reduce(maximum, own)
    result = repeat((*first, constant(0, INT32)), step, lambda state: less(state[-1], end), length, [node])[0]
    return result if node.op == "nth" else result.operands[0]  # whose parts its users take
