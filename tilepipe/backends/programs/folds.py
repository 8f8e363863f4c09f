"""Turns reductions into loops. Those that read the same pixels, and need not wait for each other, share one."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from tilepipe.backends.programs.planes import lone_leaf
from tilepipe.backends.programs.runs import LONGEST_RUN, runs_of
from tilepipe.expressions import reducers
from tilepipe.expressions.graph import DType, Node, vectors_under, walk
from tilepipe.expressions.loops import fold
from tilepipe.expressions.operations import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    add,
    constant,
    convert,
    gather,
    multiply,
    part,
    where,
)
from tilepipe.expressions.reducers import State
from tilepipe.expressions.reductions import reduce
from tilepipe.geometry.regions import Shape

T = TypeVar("T")

_SHORTEST_LOOP = 4
# More reductions than this would take long to compile with runs.
_MOST_WITH_RUNS = 16


class Merged:
    """Several `reduce` nodes as one, whose state is all of theirs in a row."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._reducers = [node.detail[0] for node in nodes]
        self._ends = list(itertools.accumulate((len(node.operands) for node in nodes), initial=0))
        self.elements = tuple(operand for node in nodes for operand in node.operands)
        self.dtypes = tuple(element.dtype for element in self.elements)
        self.identity = tuple(itertools.chain(*map(reducers.identity, self._reducers, self.split(self.dtypes))))

    def split(self, state: Sequence[Any]) -> list[tuple[Any, ...]]:
        return [tuple(state[start:stop]) for start, stop in itertools.pairwise(self._ends)]

    def combine(self, first: Sequence[Node], second: Sequence[Node]) -> State:
        return tuple(itertools.chain(*map(reducers.combine, self._reducers, self.split(first), self.split(second))))

    def total_of(self, members: NDArray[Any]) -> State:
        """Combines the elements at each of `members`, which are indices or vectors of them."""
        state: list[Node] = []
        for reducer, parts in zip(self._reducers, self.split(self.elements), strict=True):
            if reducer == ("add", "") and len(members) > 1 and (term := _narrow_term(parts[0])) is not None:
                state.append(_narrow_sum([gather(term, member) for member in members]))
            else:
                states = [tuple(gather(each, member) for each in parts) for member in members]
                state += _in_pairs(partial(reducers.combine, reducer), states)
        return tuple(state)


def counted_in_floats(node: Node) -> Node:
    """A count as a float32 sum, which is exact and twice as fast on a GPU. Any other node stays as it is."""
    if node.op == "cast":
        inner = node.operands[0]
        while inner.op == "cast" and inner.dtype in (INT32, INT64):
            inner = inner.operands[0]
        is_count = inner.op == "part" and _is_count(inner.operands[0], FLOAT32)
        return convert(inner, node.dtype) if is_count and node.dtype in (FLOAT32, FLOAT64) else node
    if node.op == "part" and _is_count(count := node.operands[0], INT32):
        return convert(reduce(count.detail[0], (convert(count.operands[0], FLOAT32),), count.detail[1])[0], INT32)
    return node


def _is_count(node: Node, dtype: DType) -> bool:
    if node.op != "reduce" or node.detail[0] != ("add", "") or node.dtype != dtype or node.detail[1] > 2**24:
        return False
    return node.operands[0].op == "cast" and node.operands[0].operands[0].dtype == BOOL


def with_folds(roots: Sequence[Node], shape: Shape, least_with_runs: int = 0) -> tuple[Node, ...]:
    levels: dict[Node, int] = {}
    by_level: dict[int, list[Node]] = defaultdict(list)
    for node in walk(roots):
        levels[node] = max((levels[operand] for operand in node.operands), default=0) + (node.op == "reduce")
        by_level[levels[node]].append(node)

    done: dict[Node, Node] = {}
    has_runs = sum(node.op == "reduce" for node in levels) <= _MOST_WITH_RUNS

    def rebuilt(node: Node) -> Node:
        return node.with_operands([done[operand] for operand in node.operands])

    for _, nodes in sorted(by_level.items()):
        groups: dict[object, list[Node]] = defaultdict(list)
        for node in nodes:
            if node.op == "reduce":
                read = frozenset(each for each in vectors_under(node.operands) if each.op in ("pixel", "stack"))
                groups[node.detail[1], node.scopes, read].append(node)
        for group in groups.values():
            merged = Merged([rebuilt(node) for node in group])
            length = group[0].detail[1]
            total = _folded(merged, length, shape if has_runs and length >= least_with_runs else None)
            for node, state in zip(group, merged.split(total), strict=True):
                done.update({part(node, number, each.dtype): each for number, each in enumerate(state)})
        for node in nodes:
            if node.op != "reduce" and node not in done:
                done[node] = rebuilt(node)
    return tuple(done[root] for root in roots)


def _folded(merged: Merged, length: int, shape: Shape | None) -> State:
    total = merged.identity
    for indices in _alike(merged.elements, length):
        for runs in [indices[:, None]] if shape is None else runs_of(merged.elements, indices, shape):
            if len(runs) >= _SHORTEST_LOOP:
                state = merged.total_of(runs.T)
                total = fold(total, partial(merged.combine, second=state), len(runs), state)
                continue
            for run in runs:
                total = merged.combine(total, merged.total_of(run))
    return total


def _in_pairs(combine: Callable[[T, T], T], items: Sequence[T]) -> T:
    half = len(items) // 2
    return combine(_in_pairs(combine, items[:half]), _in_pairs(combine, items[half:])) if half else items[0]


def _narrow_term(element: Node) -> Node | None:
    """The float32 behind a sum's element, if it is never negative, and is computed anew for each window."""
    if element.op == "where" and element.operands[2] == constant(0, FLOAT64):
        chosen = _narrow_term(element.operands[1])
        return None if chosen is None else where(element.operands[0], chosen, 0)
    if element.op != "cast" or element.dtype != FLOAT64 or (term := element.operands[0]).dtype != FLOAT32:
        return None
    is_square = term.op == "multiply" and term.operands[0] == term.operands[1]
    return term if (term.op == "fabs" or is_square) and lone_leaf([term]) is None else None


def _narrow_sum(terms: Sequence[Node]) -> Node:
    """Widening costs a GPU four times what the rest of a term does, so a run is widened once.

    Nothing cancels, so the sum is off by at most 5e-7 of itself. Distances are scaled down, since an undeclared nodata
    value would make their sum overflow. Squares are not: those of real data, such as fluxes, lie near underflow.
    """
    inner = terms[0].operands[1] if terms[0].op == "where" else terms[0]
    scale = LONGEST_RUN if inner.op == "fabs" else 1
    scaled = [multiply(term, 1 / scale) for term in terms]
    chains = [functools.reduce(add, scaled[first : first + 8]) for first in range(0, len(scaled), 8)]
    return multiply(convert(_in_pairs(add, chains), FLOAT64), scale)


def _alike(elements: Sequence[Node], length: int) -> list[NDArray[Any]]:
    """The indices, in sets within which no stack varies: a loop cannot index values that are held in registers."""
    stacks = [node.operands for node in vectors_under(elements) if node.op == "stack"]
    groups: dict[tuple[Node, ...], list[int]] = defaultdict(list)
    for index, numbers in enumerate(zip(*stacks, strict=True)):
        groups[numbers].append(index)
    return [np.array(indices) for indices in groups.values()] or [np.arange(length)]
