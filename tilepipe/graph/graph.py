"""Operations by their keys, each after its operands. Equal operations have equal keys, and so are computed once."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from tilepipe.geometry.regions import Region, Shape
from tilepipe.graph.ops import Filter, Op, Read, Reduction
from tilepipe.ops.passes import calls_of

if TYPE_CHECKING:
    from tilepipe.ops.calls import WindowCalls

INPUT = "input"
_Kind = TypeVar("_Kind", bound=Op)
# Of each axis, in a trial.
_TRIED_PIXELS = 8


def key_of(op: Op) -> str:
    told = [
        op.record,
        op.operands,
        op.shape,
        repr(op.pixels),
        isinstance(op, Filter) and (op.axes.zyx, op.is_for_holes),
    ]
    return hashlib.sha256(json.dumps(told, sort_keys=True).encode()).hexdigest()[:24]


@dataclass(frozen=True, eq=False)
class Graph:
    ops: Mapping[str, Op]

    @classmethod
    def joined(cls, graphs: Iterable["Graph"]) -> "Graph":
        return cls({key: op for graph in graphs for key, op in graph.ops.items()})

    def of_kind(self, kind: type[_Kind]) -> dict[str, _Kind]:
        return {key: op for key, op in self.ops.items() if isinstance(op, kind)}

    @cached_property
    def users(self) -> Mapping[str, list[str]]:
        users: dict[str, list[str]] = {key: [] for key in self.ops}
        for key, op in self.ops.items():
            for operand in dict.fromkeys(op.operands):
                users[operand].append(key)
        return users

    @property
    def calls(self) -> list["WindowCalls"]:
        return [calls for op in self.of_kind(Filter).values() if (calls := calls_of(op.step)) is not None]

    def under(self, keys: Iterable[str]) -> "Graph":
        """Only what these need."""
        kept = set(keys)
        for key, op in reversed(list(self.ops.items())):
            kept.update(op.operands if key in kept else ())
        return Graph({key: op for key, op in self.ops.items() if key in kept})

    def changed(self, change: Callable[[str, Op], Op]) -> "Graph":
        return Graph({key: change(key, op) for key, op in self.ops.items()})

    def for_trials(self) -> "Graph":
        """With reductions of just a few pixels, which give plausible values at once."""
        return self.changed(
            lambda _, op: (
                replace(op, lengths=tuple(min(length, _TRIED_PIXELS) for length in op.lengths))
                if isinstance(op, Reduction)
                else op
            )
        )

    def needs(self, wanted: Mapping[str, Region]) -> dict[str, Region]:
        """For each operation that the `wanted` regions take, the box around all that is taken of it."""
        needs = dict(wanted)
        for key, op in reversed(list(self.ops.items())):
            for number, operand in enumerate(op.operands if key in needs else ()):
                if (need := op.need(number, needs[key], self.ops[operand])) is not None:
                    needs[operand] = need.around(needs.get(operand, need))
        return needs

    def peak_bytes(self, wanted: Mapping[str, Region]) -> int:
        """Of the results that are held at once, while they are computed in order."""
        sizes = {key: need.size * self.ops[key].pixels.dtype.itemsize for key, need in self.needs(wanted).items()}
        uses, held, peak = Counter([*wanted, *(each for key in sizes for each in self.ops[key].operands)]), 0, 0
        for key, op in ((key, op) for key, op in self.ops.items() if key in sizes):
            held += sizes[key]
            # What is repeated, sorted or handed to a function is copied.
            copies = (
                0 if isinstance(op, Read | Filter) else sum(max(sizes[key], sizes.get(each, 0)) for each in op.operands)
            )
            peak = max(peak, held + copies)
            uses.subtract(op.operands)
            held -= sum(sizes.get(each, 0) for each in set(op.operands) if not uses[each])
        return peak

    @cached_property
    def halos(self) -> Mapping[str, Shape]:
        """How far past a tile each result is needed: the reaches, added up along the longest path from it."""
        halos = {key: (0,) * len(op.shape) for key, op in self.ops.items()}
        for key, op in reversed(list(self.ops.items())):
            further = [halo + reach for halo, reach in zip(halos[key], op.reach, strict=True)]
            for operand in op.operands:
                halos[operand] = tuple(map(max, halos[operand], further))
        return halos

    def reading(self, key: str) -> tuple[tuple[str, ...], Any]:
        """The modes and the constant that extend an image's blocks: its first filter's, unless some filter wraps."""
        shape, filters = self.ops[key].shape, self.of_kind(Filter).values()
        first = next((op for op in filters if op.operands == (key,)), None)
        modes = ["nearest"] * len(shape) if first is None else list(first.modes)
        for axis in range(len(shape)):
            if any(op.modes[axis] == "wrap" and op.reach[axis] for op in filters):
                modes[axis] = "wrap"
        return tuple(modes), 0 if first is None else first.step.cval

    def steps(self) -> list[dict[str, Any]]:
        """As a record has them. One that reads only the step before it, as all in a chain do, has no `from`."""
        steps: list[dict[str, Any]] = []
        names: dict[str, int | str] = {}
        for key, op in self.ops.items():
            if isinstance(op, Read):
                names[key] = op.image
                continue
            sources, before = [names[each] for each in op.operands], len(steps) - 1 if steps else INPUT
            names[key] = len(steps)
            steps.append({**op.record, **({} if sources == [before] else {"from": sources})})
        return steps
