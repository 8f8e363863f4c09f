"""Selection networks: straight-line min and max operations that give one rank of every window in a small block.

The method is that of Adams 2021 ("Fast median filters using separable sorting networks") and Sugy 2025 ("A Fast
Parallel Median Filtering Algorithm Using Hierarchical Tiling"). Pixels are grouped by which of the block's windows
hold them, and each group is sorted once. The group that all windows share becomes the list of candidates. Then the
block is halved again and again: each half merges in the groups that all of its windows now share, and drops the
candidates that the pixels still unseen cannot bring to the wanted rank.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from tilepipe.geometry.regions import Shape
from tilepipe.geometry.windows import Window

Position = tuple[int, ...]
# ("load", z, y, x) from the first window's corner, ("min" or "max", node, node), or ("store", node, z, y, x).
Operation = tuple[Any, ...]
_Sorted = tuple[int, ...]
_Groups = dict[frozenset[Position], _Sorted]


@dataclass(frozen=True)
class Network:
    """Operations in an order in which they can run; a node is known by its place in that order."""

    operations: tuple[Operation, ...]

    @property
    def comparisons(self) -> int:
        return sum(operation[0] in ("min", "max") for operation in self.operations)


@lru_cache(maxsize=64)
def build_network(window: Window, rank: int, block: Shape, lower: int = 0) -> Network:
    """With `lower`, each output is stored once for each of that many ranks below `rank` too, from the lowest up."""
    outputs = list(itertools.product(*map(range, block)))
    holders: dict[Position, set[Position]] = defaultdict(set)
    for offset in np.argwhere(window.footprint).tolist():
        for output in outputs:
            holders[tuple(a + b for a, b in zip(output, offset, strict=True))].add(output)
    pixels: dict[frozenset[Position], list[Position]] = defaultdict(list)
    for pixel, windows in sorted(holders.items()):
        pixels[frozenset(windows)].append(pixel)
    builder = _Builder(lower)
    groups = {windows: builder.sort(members) for windows, members in pixels.items()}
    builder.select(outputs, (), groups, rank, window.count)
    return Network(builder.live_operations())


def _halves(points: list[Position]) -> tuple[list[Position], list[Position]]:
    """Split across the longest axis."""
    values = [sorted(set(column)) for column in zip(*points, strict=True)]
    axis = max(reversed(range(len(values))), key=lambda axis: len(values[axis]))
    middle = values[axis][len(values[axis]) // 2]
    return [point for point in points if point[axis] < middle], [point for point in points if point[axis] >= middle]


class _Builder:
    """A graph in which equal operations are one node."""

    def __init__(self, lower: int) -> None:
        self._lower = lower
        self._nodes: dict[Operation, int] = {}

    def sort(self, pixels: list[Position]) -> _Sorted:
        if len(pixels) == 1:
            return (self._node(("load", *pixels[0])),)
        middle = len(pixels) // 2
        return self._merge(self.sort(pixels[:middle]), self.sort(pixels[middle:]))

    def select(self, outputs: list[Position], candidates: _Sorted, groups: _Groups, rank: int, unseen: int) -> None:
        """Finish `outputs`, whose answer has `rank` among `candidates` and the `unseen` pixels of `groups`."""
        everyone = frozenset(outputs)
        parts: dict[frozenset[Position], list[_Sorted]] = defaultdict(list)
        for windows, group in groups.items():
            if windows & everyone:
                parts[windows & everyone].append(group)
        shared = self._merge_all(parts.pop(everyone, []))
        if len(outputs) == 1:
            if self._lower:
                picked = self._merge(candidates, shared)[rank - self._lower : rank + 1]
            else:
                picked = (self._pick(candidates, shared, rank),)
            for node in picked:
                self._node(("store", node, *outputs[0]))
            return
        unseen -= len(shared)
        too_low = max(0, rank - self._lower - unseen)
        candidates = self._merge(candidates, shared)[too_low : rank + 1]
        groups = {windows: self._merge_all(members) for windows, members in parts.items()}
        for half in _halves(outputs):
            self.select(half, candidates, groups, rank - too_low, unseen)

    def live_operations(self) -> tuple[Operation, ...]:
        """What the stores depend on, each as late as possible so that few values wait in registers."""
        operations = list(self._nodes)
        places: dict[int, int] = {}
        ordered: list[Operation] = []
        for store in (node for node, operation in enumerate(operations) if operation[0] == "store"):
            for node in self._ancestors(store, operations, places):
                operation, operands = operations[node], [places[each] for each in _operands(operations[node])]
                places[node] = len(ordered)
                ordered.append((operation[0], *operands, *operation[1 + len(operands) :]))
        return tuple(ordered)

    @staticmethod
    def _ancestors(node: int, operations: list[Operation], placed: dict[int, int]) -> list[int]:
        found, waiting = {node}, [node]
        while waiting:
            fresh = {operand for operand in _operands(operations[waiting.pop()]) if operand not in placed} - found
            found |= fresh
            waiting.extend(fresh)
        return sorted(found)

    def _node(self, operation: Operation) -> int:
        return self._nodes.setdefault(operation, len(self._nodes))

    def _compare(self, kind: str, first: int, second: int) -> int:
        return self._node((kind, min(first, second), max(first, second)))

    def _merge(self, first: _Sorted, second: _Sorted) -> _Sorted:
        """Batcher's odd-even merge, for lists of any length."""
        if not first or not second:
            return first or second
        if len(first) == len(second) == 1:
            return self._compare("min", first[0], second[0]), self._compare("max", first[0], second[0])
        evens, odds = self._merge(first[::2], second[::2]), self._merge(first[1::2], second[1::2])
        merged = [evens[0]]
        for odd, even in zip(odds, evens[1:], strict=False):
            merged += self._merge((odd,), (even,))
        paired = min(len(odds), len(evens) - 1)
        return (*merged, *odds[paired:], *evens[paired + 1 :])

    def _merge_all(self, lists: Iterable[_Sorted]) -> _Sorted:
        waiting = list(lists)
        while len(waiting) > 1:
            waiting.sort(key=len)
            waiting = [*waiting[2:], self._merge(waiting[0], waiting[1])]
        return waiting[0] if waiting else ()

    def _pick(self, first: _Sorted, second: _Sorted, rank: int) -> int:
        """One rank of two sorted lists: the least, over all ways to take rank + 1 values, of the greatest taken."""
        best = None
        for taken in range(max(0, rank + 1 - len(second)), min(len(first), rank + 1) + 1):
            tops = [*first[:taken][-1:], *second[: rank + 1 - taken][-1:]]
            top = tops[0] if len(tops) == 1 else self._compare("max", *tops)
            best = top if best is None else self._compare("min", best, top)
        assert best is not None
        return best


def _operands(operation: Operation) -> tuple[int, ...]:
    return operation[1 : {"load": 1, "store": 2}.get(operation[0], 3)]
