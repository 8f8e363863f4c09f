"""Writes a graph out as code, through a target that knows one language."""

from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilepipe.backends.programs.stages import Stencil
from tilepipe.expressions.graph import LOOPS, DType, Node, vectors_under, walk
from tilepipe.expressions.loops import arguments
from tilepipe.expressions.operations import INT32, add, minimum, outside_input
from tilepipe.geometry.regions import Shape


class Index(NamedTuple):
    """`start`, plus each counter times its step. It is the same for all windows."""

    start: int
    terms: tuple[tuple[Any, int], ...] = ()


class Target(ABC):
    """Its values are whatever it likes: each stands for one number of each window that is under way."""

    @abstractmethod
    def constant(self, value: NDArray[Any]) -> Any: ...

    @abstractmethod
    def looked_up(self, table: NDArray[Any], index: Index) -> Any: ...

    @abstractmethod
    def counter_from(self, table: NDArray[np.int32], counter: Any) -> Any: ...

    @abstractmethod
    def operation(self, node: Node, operands: Sequence[Any]) -> Any: ...

    @abstractmethod
    def variable(self, dtype: DType, first: Any) -> Any: ...

    @abstractmethod
    def read(self, variable: Any, dtype: DType) -> Any: ...

    @abstractmethod
    def write(self, variable: Any, value: Any) -> None: ...

    @abstractmethod
    def counting(self, count: int) -> AbstractContextManager[Any]:
        """A loop; it gives its counter."""

    @abstractmethod
    def repeating(self, most: int) -> AbstractContextManager[Callable[[Any], None]]:
        """A loop of up to `most` steps; it gives a function that leaves it unless a condition holds for some window.

        Windows past the results' edge have no say: their inputs do not fit their pixels, so they might never be done.
        """


class Staged(NamedTuple):
    """A stencil's planes, each an array of `span`. `load` takes a plane's number, and an index from a window's box.

    `listed` takes an input's number, the row to read in each of its lists, and the rows of a list.
    """

    stencil: Stencil
    span: Shape
    load: Callable[[int, Index], Any]
    listed: Callable[[int, Any, int], Any]

    def offsets(self, positions: NDArray[Any]) -> NDArray[Any]:
        places = zip(np.unravel_index(positions, self.stencil.shape), self.stencil.box.start, strict=True)
        return np.asarray(np.ravel_multi_index([place - start for place, start in places], self.span))


def emit(
    target: Target, roots: Sequence[Node], inputs: Callable[[int], Any], staged: Staged | None = None
) -> list[Any]:
    return _Emitter(target, inputs, staged).values(roots)


class _Emitter:
    def __init__(self, target: Target, inputs: Callable[[int], Any], staged: Staged | None) -> None:
        self._target, self._inputs, self._staged = target, inputs, staged
        self._known: ChainMap[Node, Any] = ChainMap()
        self._scopes: frozenset[str] = frozenset()

    def values(self, roots: Sequence[Node]) -> list[Any]:
        for node in walk(roots, self._needed_before):
            if node not in self._known:
                self._known[node] = self._value(node)
        return [self._known[root] for root in roots]

    def _needed_before(self, node: Node) -> Sequence[Node]:
        if node in self._known or node.op == "call":
            return ()
        if node.op not in LOOPS:
            return node.operands

        def is_invariant(each: Node) -> bool:
            return each.length is None and each.scopes <= self._scopes

        inside = walk(node.operands, lambda each: () if is_invariant(each) else each.operands)
        return [each for each in inside if is_invariant(each)]

    def _value(self, node: Node) -> Any:
        if node.op == "constant":
            return self._target.constant(node.values)
        if node.op == "pixel":
            assert self._staged is not None
            return self._staged.load(node.detail[1], Index(int(self._staged.offsets(node.values))))
        if node.op == "input":
            return self._inputs(node.detail[0])
        if node.op == "listed":
            assert self._staged is not None
            (number, room), index = node.detail, self._known[node.operands[0]]
            (row,) = emit(self._target, [minimum(add(outside_input(0, INT32), 1), room)], lambda _: index)
            return self._staged.listed(number, row, room + 1)
        if node.op == "part":
            return self._known[node.operands[0]][node.detail[0]]
        if node.op in LOOPS:
            return self._loop(node)
        return self._target.operation(node, [] if node.op == "call" else [self._known[each] for each in node.operands])

    def _loop(self, node: Node) -> list[Any]:
        target, (scope, steps), count = self._target, node.detail, len(node.operands) // 2
        first, following = node.operands[:count], node.operands[count : 2 * count]
        variables = [target.variable(each.dtype, self._known[each]) for each in first]

        def state() -> list[Any]:
            return [target.read(variable, each.dtype) for variable, each in zip(variables, first, strict=True)]

        outer = self._known, self._scopes
        self._known, self._scopes = self._known.new_child(), self._scopes | {scope}
        with self._elements(following, steps) if node.op == "fold" else target.repeating(steps) as stop_unless:
            self._known.update(zip(arguments(scope, first), state(), strict=True))
            if stop_unless is not None:
                stop_unless(*self.values(node.operands[-1:]))
            for variable, value in zip(variables, self.values(following), strict=True):
                target.write(variable, value)
        self._known, self._scopes = outer
        return state()

    @contextmanager
    def _elements(self, roots: Sequence[Node], length: int) -> Iterator[None]:
        """Loops over the vectors under `roots`, and makes the present element of each of their leaves known."""
        target, leaves = self._target, [node for node in vectors_under(roots) if node.data is not None]
        read = [leaf for leaf in leaves if leaf.op == "pixel"]
        offsets = [self._staged.offsets(leaf.values) for leaf in read] if self._staged else []
        starts, levels = _loop_nest(np.array(offsets, np.int32).reshape(len(read), length))
        with ExitStack() as loops:
            indices, flat = [Index(int(start[0])) for start in starts], Index(0)
            if (count := starts.shape[1]) > 1:
                counter = loops.enter_context(target.counting(count))
                # Leaves that move alike share a table, so the compiler can see that they are neighbours.
                moves = [(table - table.min()).tobytes() for table in starts]
                moved = {
                    key: target.counter_from(np.frombuffer(key, np.int32), counter) for key in dict.fromkeys(moves)
                }
                indices = [
                    Index(int(table.min()), ((moved[key], 1),)) for table, key in zip(starts, moves, strict=True)
                ]
                flat = Index(0, ((counter, length := length // count),))
            for count, steps in levels:
                counter = loops.enter_context(target.counting(count))
                indices = [_plus(index, counter, step) for index, step in zip(indices, steps, strict=True)]
                flat = _plus(flat, counter, length := length // count)
            for leaf, index in zip(read, indices, strict=True):
                assert self._staged is not None
                self._known[leaf] = self._staged.load(leaf.detail[1], index)
            self._known.update({leaf: target.looked_up(leaf.values, flat) for leaf in leaves if leaf.op == "constant"})
            yield


def _plus(index: Index, counter: Any, step: int) -> Index:
    return Index(index.start, (*index.terms, (counter, step)))


def _loop_nest(offsets: NDArray[np.int32]) -> tuple[NDArray[np.int32], list[tuple[int, list[int]]]]:
    """Each row as a table of starts and nested loops of even steps: their counts and steps, from the outermost."""
    levels: list[tuple[int, list[int]]] = []
    while (length := offsets.shape[1]) > 1:
        steps = offsets[:, 1:2] - offsets[:, :1]
        breaks = np.flatnonzero((np.diff(offsets) != steps).any(axis=0))
        run = int(breaks[0]) + 1 if len(breaks) else length
        if length % run or (np.diff(offsets.reshape(len(offsets), length // run, run)) != steps[..., None]).any():
            break
        levels.insert(0, (run, steps.ravel().tolist()))
        offsets = offsets[:, ::run]
    return offsets, levels
