"""Order statistics of values that a function computes itself, in no more memory than a thread's registers."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tilepipe.expressions.conversions import key_of, value_of
from tilepipe.expressions.graph import DType, Node
from tilepipe.expressions.loops import repeat
from tilepipe.expressions.operations import (
    INT32,
    INT64,
    TRUE,
    add,
    apply,
    both,
    constant,
    convert,
    equal,
    gather,
    less,
    less_equal,
    limits,
    maximum,
    minimum,
    subtract,
    where,
)
from tilepipe.expressions.reducers import State
from tilepipe.expressions.reductions import Elements, Rule, rank_position

# Beyond this a sorting network spills its registers, and takes seconds to compile.
MOST_SORTED = 81
# A function that sorts mostly uses many ranks, so a network pays for longer than it does for one rank.
MOST_IN_A_NETWORK = 256


def sorted_values(elements: Elements) -> list[Node]:
    """The selected values in order. What follows them is undefined."""
    padded = _keys(elements)
    keys = [gather(padded, np.array(index)) for index in range(elements.length)]
    for low, high in _exchanges(len(keys)):
        keys[low], keys[high] = minimum(keys[low], keys[high]), maximum(keys[low], keys[high])
    return [value_of(key, elements.values.dtype) for key in keys]


def sorted_with_nan(elements: Elements) -> list[Node]:
    """With NaN last. Each rank of a long vector costs a selection, but only those that the function goes on to use."""
    numbers = elements.without_nan()
    if elements.length <= MOST_IN_A_NETWORK:
        values = sorted_values(numbers)
    else:
        values = [numbers.order((0.0, -float(rank), 1.0)) for rank in range(elements.length)]
    if numbers.selected == TRUE or elements.values.dtype.kind != "f":
        return values
    count = numbers.count()
    return [where(less(rank, count), value, np.nan) for rank, value in enumerate(values)]


def select(elements: Elements, rule: Rule, above: int) -> Node:
    """What `Elements.order` stands for."""
    last = subtract(elements.count(), 1)
    lower = minimum(last, convert(rank_position(rule, elements.count()), INT32))
    rank = minimum(last, add(lower, above))
    if elements.length <= MOST_SORTED:
        result, *others = sorted_values(elements)
        for place, value in enumerate(others[: _highest_rank(elements.length, rule) + above], 1):
            result = where(equal(rank, place), value, result)
        return result
    keys = Elements(_keys(elements), elements.length)
    found = _narrow(keys, lower)
    if above:
        count, _, successor = _split(keys, found)
        found = where(less(rank, count), found, successor)
    return value_of(found, elements.values.dtype)


def nth_start(dtype: DType) -> State:
    """What has been found, and how many elements were selected so far."""
    return constant(np.nan if dtype.kind == "f" else 0, dtype), constant(0, INT64)


def nth_step(wanted: Node, state: State, element: State) -> State:
    (found, before), (value, is_selected) = state, element
    return where(both(is_selected, equal(before, wanted)), value, found), add(before, convert(is_selected, INT64))


def nth_written_out(node: Node) -> Node:
    *vectors, wanted = node.operands
    state = nth_start(node.dtype)
    for place in range(node.detail[0]):
        state = nth_step(wanted, state, tuple(gather(each, np.array(place)) for each in vectors))
    return state[0]


def commonest(keys: Elements) -> Node:
    """The least of the commonest integers. One pass for each different value, until none that is left could win."""

    def step(state: State) -> State:
        current, best, most, left = state
        count = keys.count_where(equal(keys.values, current))
        (following,) = replace(keys, selected=both(keys.selected, less(current, keys.values))).extreme("minimum")
        return following, where(less(most, count), current, best), maximum(most, count), subtract(left, count)

    (least,) = keys.extreme("minimum")
    first = least, least, constant(0, INT32), keys.count()
    return repeat(first, step, lambda state: less(state[2], state[3]), keys.length, [keys.values])[1]


def _keys(elements: Elements) -> Node:
    keys = key_of(elements.values)
    return where(elements.selected, keys, limits(keys.dtype)[1])


def _highest_rank(length: int, rule: Rule) -> int:
    return int(rank_position(rule, constant(length, INT32)).values)


def _narrow(keys: Elements, rank: Node) -> Node:
    """Torben Mogensen's method: halve the range that holds the answer, and shrink it to the keys that occur."""

    def step(bounds: State) -> State:
        low, high = bounds
        middle = add(both(low, high), apply("right_shift", apply("xor", low, high), 1))
        count, below, beyond = _split(keys, middle)
        is_low = less(rank, count)
        return where(is_low, low, beyond), where(is_low, below, high)

    first = *keys.extreme("minimum"), *keys.extreme("maximum")
    return repeat(first, step, lambda bounds: less(*bounds), 8 * keys.values.dtype.itemsize, [keys.values, rank])[0]


def _split(keys: Elements, pivot: Node) -> State:
    """How many keys are at most `pivot`, the greatest of those, and the least of the others."""
    low = replace(keys, selected=less_equal(keys.values, pivot))
    high = replace(keys, selected=less(pivot, keys.values))
    return low.count(), *low.extreme("maximum"), *high.extreme("minimum")


def _exchanges(count: int) -> Iterator[tuple[int, int]]:
    """Batcher's merge exchange (Knuth, The Art of Computer Programming, algorithm 5.2.2M)."""
    top = 1 << max(0, (count - 1).bit_length() - 1)
    bit = top
    while bit:
        span, wanted, gap = top, 0, bit
        while gap:
            yield from ((index, index + gap) for index in range(count - gap) if index & bit == wanted)
            span, wanted, gap = span // 2, bit, span - bit
        bit //= 2
