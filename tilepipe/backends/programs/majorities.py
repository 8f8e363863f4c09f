"""Finds the loops for the commonest pixel that are quicker with the counts of a sorted tile."""

import numpy as np

from tilepipe.backends.algorithms import can_count
from tilepipe.backends.programs.planes import lone_leaf, window_at
from tilepipe.backends.programs.stages import Commonest
from tilepipe.expressions.conversions import computable
from tilepipe.expressions.graph import Node, walk
from tilepipe.expressions.operations import BOOL, FALSE, either, equal, is_nan, negate, outside_input
from tilepipe.expressions.reductions import Elements
from tilepipe.expressions.selection import commonest
from tilepipe.ops.program import Program
from tilepipe.ops.statistics import class_keys

# In a smaller window the loop is quicker on maps of labels, where most windows hold one or two.
_LEAST_PIXELS = {"cpu": 81, "cuda": 169}


def commonest_for(node: Node, program: Program, backend: str) -> Commonest | None:
    """If `node` is the key of the commonest source pixel. A graph has only the loop, so one is built to compare."""
    if node.op != "part" or (loop := node.operands[0]).op != "repeat" or loop.detail[1] < _LEAST_PIXELS[backend]:
        return None
    dtype, least = program.source_type, loop.operands[0]
    if dtype == BOOL or program.seen != outside_input(0, dtype) or least.op != "part":
        return None
    elements, length = least.operands[0].operands, loop.detail[1]
    leaf = lone_leaf(elements)
    if leaf is None or leaf.length != length or len(np.unique(leaf.values)) != length:
        return None
    start, window = window_at(leaf.values, program.shape)
    moved = np.count_nonzero(np.diff(window.footprint, axis=1, prepend=False, append=False))
    if not can_count(window, backend) or 2 * moved > length:
        return None
    values = computable(leaf)
    numbers = [each.values.item() for each in walk(elements) if each.op == "constant" and each.dtype == values.dtype]
    for nodata in None, *numbers:
        is_missing = either(is_nan(leaf), FALSE if nodata is None else equal(values, nodata))
        if node == commonest(Elements(class_keys(leaf), length, negate(is_missing))):
            return Commonest(start, window, dtype, nodata)
    return None
