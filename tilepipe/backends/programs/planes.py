"""What a stencil stages: work that needs only one pixel is done once for it, not once for each window over it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.backends.programs.stages import Stencil
from tilepipe.expressions.graph import DType, Node, substitute, walk
from tilepipe.expressions.operations import ELEMENTWISE, MATH_FUNCTIONS, pixels
from tilepipe.geometry.regions import Region, Shape
from tilepipe.geometry.windows import Window, make_window

# Each plane costs a load in the loops, and room in fast memory.
_MOST_PLANES = 3
COSTLY = frozenset({*MATH_FUNCTIONS, "divide", "quotient"}) - {"fabs", "copysign"}
# What one of those counts as, in code to compile.
COSTLY_OPERATIONS = 32


def make_stencil(
    source_type: DType, seen: Node, shape: Shape, inputs: Sequence[DType], results: Sequence[Node]
) -> Stencil:
    nodes, leaves = walk(results), _leaves_under(results)
    users = [node for node in nodes if node not in leaves]
    used = [node for node in (*results, *(each for user in users for each in user.operands)) if node in leaves]
    forms = {node: substitute([node], {leaves[node]: seen})[0] for node in dict.fromkeys(used)}
    planes = list(dict.fromkeys(forms.values()))
    is_costly = any(node.op in COSTLY for node in leaves)
    if len(planes) <= (_MOST_PLANES if is_costly else 1):
        staged = {node: pixels(leaves[node].values, node.dtype, True, planes.index(forms[node])) for node in forms}
        results = substitute(results, staged)
    else:
        planes = [seen]
    positions = [node.values.ravel() for node in nodes if node.op == "pixel"]
    box = bounding_box(np.concatenate(positions or [np.zeros(1, int)]), shape)
    return Stencil(source_type, tuple(planes), shape, box, tuple(inputs), tuple(results))


def lone_leaf(nodes: Sequence[Node]) -> Node | None:
    """The pixel leaf from which, with plain numbers, all `nodes` are computed element by element."""
    leaves = _leaves_under(nodes, only_elementwise=True)
    found = {leaves.get(node) for node in nodes if not _is_number(node)}
    return found.pop() if len(found) == 1 else None


def bounding_box(positions: NDArray[Any], shape: Shape) -> Region:
    places = np.unravel_index(positions, shape)
    return Region(tuple(int(axis.min()) for axis in places), tuple(int(axis.max()) + 1 for axis in places))


def window_at(positions: NDArray[Any], shape: Shape) -> tuple[Shape, Window]:
    """Where the least window that holds `positions` begins in `shape`, and that window."""
    box, selected = bounding_box(positions, shape), np.zeros(shape, bool)
    selected.flat[positions] = True
    return box.start, make_window(3, None, selected[box.slices], anchor="corner")


def _leaves_under(roots: Sequence[Node], *, only_elementwise: bool = False) -> dict[Node, Node]:
    """The nodes that have a lone leaf, each with it."""
    leaves: dict[Node, Node] = {}
    for node in walk(roots, lambda node: node.operands if node.op in ELEMENTWISE or not only_elementwise else ()):
        if node.op == "pixel":
            leaves[node] = node
        elif node.op in ELEMENTWISE:
            found = {leaves.get(operand) for operand in node.operands if not _is_number(operand)}
            if len(found) == 1 and (leaf := found.pop()) is not None:
                leaves[node] = leaf
    return leaves


def _is_number(node: Node) -> bool:
    return node.op == "constant" and node.length is None
