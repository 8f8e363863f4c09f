"""Joins arithmetic to the kernel before it, where nothing else needs that kernel's result."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from tilepipe.expressions.graph import Node, substitute
from tilepipe.expressions.operations import outside_input
from tilepipe.geometry.edges import axis_modes
from tilepipe.graph.builder import MOST_OPERANDS
from tilepipe.graph.graph import Graph
from tilepipe.graph.ops import Arithmetic, Filter, Op
from tilepipe.ops.program import Program, ProgramFilter


def fused(graph: Graph, kept: Collection[str]) -> Graph:
    """With the same results under the `kept` keys. A joined operation's record and tree tell only of its last part."""
    ops = dict(graph.ops)
    for key in graph.of_kind(Arithmetic):
        # A filter comes last, since it is a window afterwards.
        for kind in Arithmetic, Filter:
            for operand in ops[key].operands:
                before, after = ops[operand], ops[key]
                is_free = operand not in kept and graph.users[operand] == [key] and before.shape == after.shape
                if is_free and isinstance(before, kind) and isinstance(after, Arithmetic):
                    ops[key] = _joined(operand, before, after, ops) or after
    return Graph(ops).under(kept)


def _joined(key: str, before: Op, after: Arithmetic, ops: dict[str, Op]) -> Op | None:
    operands = list(dict.fromkeys([*before.operands, *(each for each in after.operands if each != key)]))
    if isinstance(before, Arithmetic):
        program, counting, fits = before.program, before.counting, len(operands) <= MOST_OPERANDS
    elif isinstance(before, Filter) and isinstance(step := before.step, ProgramFilter):
        program, counting = step.program, step.counting if before.counts else None
        # The only other pixel that its kernel has at hand is the window's own.
        fits = len(operands) == 1 and "interior" not in axis_modes(step.mode) and not before.is_for_holes
    else:
        return None
    if not fits or len(program.results) > 1 or (counting and after.counting):
        return None

    def renumbered(results: Sequence[Node], keys: Sequence[str], known: dict[str, Node]) -> tuple[Node, ...]:
        inputs = {each: outside_input(number, ops[each].pixels.dtype) for number, each in enumerate(operands)} | known
        return substitute(
            results, {outside_input(n, ops[each].pixels.dtype): inputs[each] for n, each in enumerate(keys)}
        )

    value, *verdict = renumbered((counting or program).results, before.operands, {})
    results = (*renumbered((after.counting or after.program).results, after.operands, {key: value}), *verdict)
    counting = replace(program, results=results) if counting or after.counting else None
    whole: Program = replace(program, results=results[: len(after.program.results)])
    if isinstance(before, Filter) and isinstance(step := before.step, ProgramFilter):
        missing = after.pixels.missing
        step = replace(step, program=whole, counting=counting, nodata=missing.nodata, masked_type=missing.masked_type)
        return replace(before, step=step, pixels=after.pixels, counts=counting is not None)
    return replace(after, operands=tuple(operands), program=whole, counting=counting)
