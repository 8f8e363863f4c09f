"""Turns reductions into loops. Those that read the same pixels, and need not wait for each other, share one."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.expressions import reducers
from tilepipe.expressions.graph import Node, vectors_under, walk
from tilepipe.expressions.loops import fold
from tilepipe.expressions.operations import gather, part
from tilepipe.expressions.reducers import State

_SHORTEST_LOOP = 4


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


def with_folds(roots: Sequence[Node]) -> tuple[Node, ...]:
    levels: dict[Node, int] = {}
    by_level: dict[int, list[Node]] = defaultdict(list)
    for node in walk(roots):
        levels[node] = max((levels[operand] for operand in node.operands), default=0) + (node.op == "reduce")
        by_level[levels[node]].append(node)

    done: dict[Node, Node] = {}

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
            for node, state in zip(group, merged.split(_folded(merged, group[0].detail[1])), strict=True):
                done.update({part(node, number, each.dtype): each for number, each in enumerate(state)})
        for node in nodes:
            if node.op != "reduce" and node not in done:
                done[node] = rebuilt(node)
    return tuple(done[root] for root in roots)


def _folded(merged: Merged, length: int) -> State:
    total = merged.identity
    for indices in _alike(merged.elements, length):
        if len(indices) >= _SHORTEST_LOOP:
            elements = [gather(each, indices) for each in merged.elements]
            total = fold(total, partial(merged.combine, second=elements), len(indices), elements)
            continue
        for index in indices:
            total = merged.combine(total, [gather(each, index) for each in merged.elements])
    return total


def _alike(elements: Sequence[Node], length: int) -> list[NDArray[Any]]:
    """The indices, in sets within which no stack varies: a loop cannot index values that are held in registers."""
    stacks = [node.operands for node in vectors_under(elements) if node.op == "stack"]
    groups: dict[tuple[Node, ...], list[int]] = defaultdict(list)
    for index, numbers in enumerate(zip(*stacks, strict=True)):
        groups[numbers].append(index)
    return [np.array(indices) for indices in groups.values()] or [np.arange(length)]
