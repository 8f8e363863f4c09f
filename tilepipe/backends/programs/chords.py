"""Finds the reductions over a footprint that are quicker by its chords, the runs of pixels along its rows.

After Urbach and Wilkinson 2008 ("Efficient 2-D grayscale morphological transformations with arbitrary flat structuring
elements"): with the results for all runs of 1, 2, 4, ... pixels at hand, a chord takes a few of those.
"""

import numpy as np
from numpy.typing import NDArray

from tilepipe.backends.programs.planes import lone_leaf, window_at
from tilepipe.backends.programs.stages import Chords
from tilepipe.expressions import reducers
from tilepipe.expressions.graph import Node, substitute
from tilepipe.expressions.operations import outside_input
from tilepipe.geometry.windows import Window
from tilepipe.ops.program import Program

_EXTREMES = ("minimum", "maximum", "fmin", "fmax")
# In steps of a plain loop: for each run that a window takes, for each doubling of the runs, and in all.
_RUN_COST, _DOUBLING_COST, _FIXED_COST = 1.5, 10, 30


def chords_for(reduction: Node, program: Program, cost: float) -> Chords | None:
    """Only of integers, whose result does not depend on the order."""
    (op, tracked), length = reduction.detail
    if tracked or op not in (*_EXTREMES, "add") or reduction.dtype.kind not in "iu":
        return None
    leaf = lone_leaf(reduction.operands)
    if leaf is None or leaf.length is None or len(np.unique(leaf.values)) != length:
        return None
    start, window = window_at(leaf.values, program.shape)
    runs = runs_covering(window, op in _EXTREMES)
    if cost * (_RUN_COST * len(runs) + _DOUBLING_COST * runs[-1, 0] + _FIXED_COST) > length:
        return None
    (element,) = substitute(reduction.operands, {leaf: program.seen})
    first, second = ((outside_input(number, element.dtype),) for number in (0, 1))
    (identity,), (combined,) = reducers.identity((op, ""), [element.dtype]), reducers.combine((op, ""), first, second)
    return Chords(start, window, element, identity, combined, op in _EXTREMES)


def runs_covering(window: Window, may_overlap: bool) -> NDArray[np.int64]:
    """Sorted rows of (n, z, y, x), each for the 2**n pixels from there."""
    edges = np.argwhere(np.diff(window.footprint, prepend=False, append=False)).tolist()
    runs = set()
    for (z, y, x), (*_, stop) in zip(edges[::2], edges[1::2], strict=True):
        length = stop - x
        top = length.bit_length() - 1
        if may_overlap:
            runs |= {(top, z, y, x), (top, z, y, stop - 2**top)}
        else:
            runs |= {(n, z, y, x + length % 2**n) for n in range(top + 1) if length >> n & 1}
    return np.array(sorted(runs), np.int64)
