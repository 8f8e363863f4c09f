"""Lets one step of a loop take a run of pixels down a column.

The windows above and below read nearly the same run, so a kernel that works on several of them loads it once.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.backends.programs.planes import COSTLY, COSTLY_OPERATIONS
from tilepipe.expressions.graph import Node, vectors_under
from tilepipe.geometry.regions import Shape, ceil_div

LONGEST_RUN = 16
# In one step, so that it stays quick to compile.
_MOST_OPERATIONS = 128


def runs_of(elements: Sequence[Node], indices: NDArray[Any], shape: Shape) -> list[NDArray[Any]]:
    """The `indices` of `elements`, as tables in which each row is a run."""
    vectors = vectors_under(elements)
    read = [node.values[indices] for node in vectors if node.op == "pixel"]
    cost = len(elements) + sum(COSTLY_OPERATIONS if node.op in COSTLY else 1 for node in vectors)
    longest = min(LONGEST_RUN, _MOST_OPERATIONS // cost)
    if len(indices) <= longest:
        return [indices[None]]
    if longest < 2 or not read or any(np.ptp(other - read[0]) for other in read):
        return [indices[:, None]]
    positions = read[0]
    if len(np.unique(positions)) < len(positions):
        return [indices[:, None]]
    z, y, x = np.unravel_index(positions, shape)
    order = np.lexsort((y, x, z))
    continues = (np.diff(z[order]) == 0) & (np.diff(x[order]) == 0) & (np.diff(y[order]) == 1)
    starts = np.flatnonzero(np.r_[True, ~continues])
    left, tables = np.diff(starts, append=len(order)), []
    for length in _run_lengths(left, longest):
        counts = left // length
        within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        firsts = np.repeat(starts, counts) + within * length
        # Row by row, the runs of a box lie at even steps.
        firsts = firsts[np.argsort(positions[order[firsts]])]
        tables.append(indices[order[firsts[:, None] + np.arange(length)]])
        starts, left = starts + counts * length, left % length
    return [table for table in tables if len(table)]


def _run_lengths(columns: NDArray[Any], longest: int) -> list[int]:
    """Few, for each takes a loop of its own."""
    if np.ptp(columns):
        return [length for length in (8, 4, 2, 1) if length <= longest]
    height = int(columns[0])
    length = ceil_div(height, ceil_div(height, longest))
    return [length, height % length or 1]
