"""The different values of a vector, and how often each occurs.

distinct   lists them in order, with one NaN last for all. A list is as long as the vector; its unused entries, which
           may lie anywhere, have a count of 0.
entry      the "value" or the "count" at the index that is its second operand
"""

import itertools

import numpy as np

from tilepipe.expressions.conversions import computable
from tilepipe.expressions.graph import Node
from tilepipe.expressions.operations import (
    INT32,
    INT64,
    TRUE,
    add,
    both,
    constant,
    either,
    equal,
    is_nan,
    less,
    negate,
    stack,
    where,
)
from tilepipe.expressions.reductions import Elements
from tilepipe.expressions.selection import sorted_with_nan


def classes_of(elements: Elements) -> tuple[Node, Node]:
    """The values, in a type that has arithmetic, and their counts."""
    values, index = computable(elements.values), constant(np.arange(elements.length), INT32)
    listed = Node("distinct", values.dtype, [values, elements.selected], (elements.length,))
    return Node("entry", values.dtype, [listed, index], ("value",)), Node("entry", INT64, [listed, index], ("count",))


def classes_by_sorting(distinct: Node) -> dict[str, Node]:
    """The runs of the sorted values, each with its length at its first."""
    values, selected = distinct.operands
    elements = Elements(values, distinct.detail[0], selected)
    ordered, held = sorted_with_nan(elements), [less(rank, elements.count()) for rank in range(elements.length)]
    repeats = [
        both(is_held, either(equal(one, other), is_nan(one)))
        for (one, other), is_held in zip(itertools.pairwise(ordered), held[1:], strict=True)
    ]
    lengths = [constant(1, INT64)]
    for is_repeated in reversed(repeats):
        lengths.append(where(is_repeated, add(lengths[-1], 1), 1))
    firsts = map(both, held, [TRUE, *map(negate, repeats)])
    counts = [where(is_first, length, 0) for is_first, length in zip(firsts, reversed(lengths), strict=True)]
    return {"value": stack(ordered), "count": stack(counts)}
