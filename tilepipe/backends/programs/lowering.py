"""Hands the parts of a program that have a fast algorithm to it, and leaves the rest to loops over the window."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilepipe.backends.programs.chords import chords_for
from tilepipe.backends.programs.folds import Merged, counted_in_floats, with_folds
from tilepipe.backends.programs.lists import Lists, classes_for, up_to_the_end
from tilepipe.backends.programs.majorities import commonest_for
from tilepipe.backends.programs.planes import bounding_box, lone_leaf, make_stencil, window_at
from tilepipe.backends.programs.stages import Field, Ranking, RuledRank, Scan, Separable, Stages, Stencil, Sweep
from tilepipe.errors import RequestError
from tilepipe.expressions.classes import classes_by_sorting
from tilepipe.expressions.conversions import key_of
from tilepipe.expressions.graph import LOOPS, DType, Node, rewrite, substitute, walk
from tilepipe.expressions.operations import FLOAT64, TRUE, gather, is_nan, negate, outside_input, part, pixels
from tilepipe.expressions.reductions import Elements, Rule, in_two_passes, ranked
from tilepipe.expressions.selection import MOST_IN_A_NETWORK, nth_written_out, select
from tilepipe.geometry.regions import Region
from tilepipe.ops.program import Program
from tilepipe.ops.rank import RankRule


class _Tuning(NamedTuple):
    # Up to these counts of pixels, a loop inside the last kernel beats a sweep.
    looped: int
    looped_with_several_parts: int
    looped_beside_more_work: int  # for which the sweep would add a kernel, not replace one
    least_with_runs: int
    counts_in_floats: bool
    chords_cost: float  # beside a loop, in times the CPU's


_TUNINGS = {
    "cpu": _Tuning(36, 25, 0, 37, False, 1),
    "cuda": _Tuning(9, 8, 64, 0, True, 3),
}
# Up to this count, a sorting network inside the last kernel beats a rank filter.
_MOST_SORTED = 25
_MOST_INDEXED = 1024
# Each field is an array in memory, and a scan's state must fit in registers.
_MOST_RANKINGS = 8
_MOST_SWEEPS = 8
_MOST_STATE_BYTES = 48
# Compiling takes about a second for each 2,500.
MOST_OPERATIONS = 40_000
_LOOP_OPERATIONS = 100


@lru_cache(maxsize=64)
def stages_of(program: Program, backend: str) -> Stages:
    return _Lowering(program, backend).stages()


class _Lowering:
    def __init__(self, program: Program, backend: str) -> None:
        self._program, self._backend, self._tuning = program, backend, _TUNINGS[backend]
        self._fields: list[Field] = []
        self._inputs: list[DType] = [program.source_type]
        self._rankings: dict[Node, Node] = {}
        self._classes: dict[Node, Lists | dict[str, Node]] = {}
        self._ends: dict[int, Node] = {}
        self._takes_values = any(node.op == "entry" and node.detail == ("value",) for node in walk(program.results))

    def stages(self) -> Stages:
        program = self._program
        results = rewrite(program.results, self._lowered)
        if self._ends:
            results = rewrite(results, lambda node: up_to_the_end(node, self._ends))
        results = self._with_sweeps(results)
        if len(self._fields) == 1 and isinstance(sweep := self._fields[0], Sweep):  # noqa: SIM102
            if not any(node.op in ("pixel", "reduce") for node in walk(results)):
                last = replace(sweep.scans[-1], inputs=(program.source_type,), results=results)
                return Stages((), Sweep(sweep.box, (*sweep.scans[:-1], last)))
        results = rewrite(self._with_chords(results), in_two_passes)
        if self._tuning.counts_in_floats:
            results = rewrite(results, counted_in_floats)
        stencil = make_stencil(program.source_type, program.seen, program.shape, self._inputs, results)
        stencil = replace(stencil, results=with_folds(stencil.results, stencil.shape, self._tuning.least_with_runs))
        operations = sum(_LOOP_OPERATIONS if node.op in LOOPS else 1 for node in walk(stencil.results))
        if operations > MOST_OPERATIONS:
            raise RequestError(
                f"the function takes {operations:,} operations written out, and the limit is {MOST_OPERATIONS:,}; "
                "use reductions such as xp.sum in place of Python loops and sorts, or a smaller window"
            )
        return Stages(tuple(self._fields), stencil)

    def _add(self, field: Field, dtypes: Sequence[DType]) -> list[Node]:
        self._fields.append(field)
        self._inputs += dtypes
        return _inputs(dtypes, len(self._inputs) - len(dtypes))

    def _lowered(self, node: Node) -> Node:
        if node.op == "order":
            return self._order(node)
        if node.op == "ranked":
            return self._ranking(node)
        if node.op == "nth":
            return self._nth(node)
        if node.op == "entry":
            return self._entry(node)
        if field := commonest_for(node, self._program, self._backend):
            return key_of(self._add(field, [field.dtype])[0])
        return self._separable(node) if node.op == "separable" else node

    def _order(self, node: Node) -> Node:
        (values, selected), (length, rule, above) = node.operands, node.detail
        is_plain = values.op == "pixel" and selected in (TRUE, negate(is_nan(values)))
        if is_plain and length > _MOST_SORTED and len(self._rankings) < _MOST_RANKINGS:
            shifted = _shifted(rule, above, length)
            if shifted is not None and len(np.unique(values.values)) == length:
                source_type = self._program.source_type
                found = self._ranking(ranked(values.values, source_type, shifted))
                return substitute([self._program.seen], {outside_input(0, source_type): found})[0]
        return select(Elements(values, length, selected), rule, above)

    def _nth(self, node: Node) -> Node:
        if (looped := up_to_the_end(node, self._ends)) != node:
            return looped
        if node.detail[0] > _MOST_INDEXED:
            raise RequestError(f"what a mask selects can be indexed among up to {_MOST_INDEXED} values")
        return nth_written_out(node)

    def _entry(self, node: Node) -> Node:
        (distinct, index), (kind,) = node.operands, node.detail
        if distinct not in self._classes:
            self._classes[distinct] = self._listed(distinct) or classes_by_sorting(distinct)
        classes = self._classes[distinct]
        return classes.entry(kind, index) if isinstance(classes, Lists) else gather(classes[kind], index.values)

    def _listed(self, distinct: Node) -> Lists | None:
        (length,) = distinct.detail
        wants_lists = length > _MOST_SORTED and len(self._ends) < _MOST_RANKINGS
        if wants_lists and (field := classes_for(distinct, self._program, self._takes_values)):
            lists = Lists(distinct, field.room, self._add(field, field.dtypes))
            self._ends |= {each.detail[0]: lists.end for each in lists.inputs}
            return lists
        if length > MOST_IN_A_NETWORK:
            raise RequestError(
                f"among more than {MOST_IN_A_NETWORK} values, unique and bincount are traced where each value follows "
                "from one pixel, in windows of up to 68 x 68, 12 x 12 x 12 or 63 x 3 x 3"
            )
        return None

    def _ranking(self, node: Node) -> Node:
        if node not in self._rankings:
            start, window = window_at(node.values, self._program.shape)
            step = RuledRank("rank", window, fixed_rule=RankRule(*node.detail))
            (self._rankings[node],) = self._add(Ranking(start, step), [node.dtype])
        return self._rankings[node]

    def _separable(self, node: Node) -> Node:
        leaf = lone_leaf(node.operands)
        assert leaf is not None
        (seen,) = substitute(node.operands, {leaf: self._program.seen})
        weights = np.split(node.values, np.cumsum(node.detail[:2]))
        lines, source_type = [], self._program.source_type
        for axis in [axis for axis in range(3) if len(weights[axis]) > 1] or [2]:
            length = len(weights[axis])
            total = Elements(pixels(np.arange(length), FLOAT64, True), length).weighted_total(weights[axis])
            shape = tuple(length if each == axis else 1 for each in range(3))
            lines.append(Stencil(source_type, (seen,), shape, Region.whole(shape), (), with_folds([total], shape)))
            source_type, seen = FLOAT64, outside_input(0, FLOAT64)
        return self._add(Separable(tuple(lines)), [FLOAT64])[0]

    def _with_sweeps(self, results: Sequence[Node]) -> tuple[Node, ...]:
        """Reductions over the same box share a sweep."""
        groups: list[tuple[Region, list[Node]]] = []
        boxes = {node: self._swept_box(node) for node in walk(results) if node.op == "reduce"}
        outside = walk(results, lambda node: () if node.op == "reduce" else node.operands)
        is_alone = len(set(boxes.values())) == 1 and not any(node.op == "pixel" for node in outside)
        least = 0 if is_alone else self._tuning.looped_beside_more_work
        for node, box in boxes.items():
            if box is None or box.size <= least:
                continue
            fitting = (nodes for its, nodes in groups if its == box and _size([*nodes, node]) <= _MOST_STATE_BYTES)
            if (nodes := next(fitting, None)) is not None:
                nodes.append(node)
            else:
                groups.append((box, [node]))
        found: dict[Node, Node] = {}
        for box, nodes in sorted(groups, key=lambda group: -group[0].size)[:_MOST_SWEEPS]:
            merged = Merged(nodes)
            state = self._add(self._sweep(box, merged), merged.dtypes)
            for node, parts in zip(nodes, merged.split(state), strict=True):
                found.update({part(node, number, each.dtype): each for number, each in enumerate(parts)})
        return substitute(results, found)

    def _with_chords(self, results: tuple[Node, ...]) -> tuple[Node, ...]:
        """For all reductions or none: one that left a shared loop would change the order of the others' sums."""
        nodes = [node for node in walk(results) if node.op == "reduce"]
        if len(nodes) > _MOST_SWEEPS:
            return results
        fields = {node: field for node in nodes if (field := chords_for(node, self._program, self._tuning.chords_cost))}
        if len(fields) < len(nodes):
            return results
        found = {part(node, 0, node.dtype): self._add(field, [field.dtype])[0] for node, field in fields.items()}
        return substitute(results, found)

    def _swept_box(self, node: Node) -> Region | None:
        length = node.detail[1]
        most = self._tuning.looped if len(node.operands) == 1 else self._tuning.looped_with_several_parts
        leaf = lone_leaf(node.operands) if length > most else None
        if leaf is None or leaf.length is None:
            return None
        box = bounding_box(leaf.values, self._program.shape)
        return box if box.size == length == len(np.unique(leaf.values)) else None

    def _sweep(self, box: Region, merged: Merged) -> Sweep:
        leaves = [node for node in walk(merged.elements) if node.op == "pixel"]
        element = substitute(merged.elements, dict.fromkeys(leaves, self._program.seen))
        state = tuple(_inputs(merged.dtypes))
        combined = merged.combine(state, _inputs(merged.dtypes, len(state)))
        scans, sources = [], (self._program.source_type,)
        for axis in range(box.shape[0] == 1, 3):
            scans.append(Scan(sources, element, merged.identity, combined, box.shape[axis], axis > 0, (), state))
            sources, element = merged.dtypes, state  # type: ignore[assignment]
        return Sweep(box, tuple(scans))


def _inputs(dtypes: Sequence[DType], first: int = 0) -> list[Node]:
    return [outside_input(number, dtype) for number, dtype in enumerate(dtypes, first)]


def _size(reductions: Sequence[Node]) -> int:
    return sum(operand.dtype.itemsize for node in reductions for operand in node.operands)


def _shifted(rule: Rule, above: int, length: int) -> Rule | None:
    """A rule that picks the rank `above` that of `rule`, for every count of values; rounding could spoil that."""
    counts = np.arange(1, length + 1)

    def ranks(times: float, minus: float, over: float) -> NDArray[Any]:
        return np.asarray(((counts * times - minus) / over).astype(int))

    times, minus, over = rule
    candidates = ((times, minus - above * over + nudge * over, over) for nudge in (0, 1e-9, -1e-9))
    wanted = np.minimum(counts - 1, ranks(*rule) + above)
    return next((each for each in candidates if (np.minimum(counts - 1, ranks(*each)) == wanted).all()), None)
