"""Loops with state, which is all that the code generators know beyond plain operations.

fold       operands: the first state, then the next state, from the present one and one element of its vectors
repeat     operands: the first state, the next state, and whether to go on; the detail holds the most steps
argument   a part of a loop's present state
"""

import hashlib
from collections.abc import Callable, Iterable

from tilepipe.expressions.graph import Node
from tilepipe.expressions.operations import part
from tilepipe.expressions.reducers import State


def fold(first: State, step: Callable[[State], State], length: int, inputs: Iterable[Node]) -> State:
    """`inputs` are what `step` uses; they tell this loop from any other."""
    scope = _scope("fold", [*first, *inputs])
    return _results(Node("fold", first[0].dtype, [*first, *step(arguments(scope, first))], (scope, length)), first)


def repeat(
    first: State, step: Callable[[State], State], goes_on: Callable[[State], Node], most: int, inputs: Iterable[Node]
) -> State:
    """Steps while `goes_on` holds, but `most` times at most.

    Neighbouring windows step together, so a step too many must not change the answer.
    """
    scope = _scope("repeat", [*first, *inputs])
    state = arguments(scope, first)
    return _results(Node("repeat", first[0].dtype, [*first, *step(state), goes_on(state)], (scope, most)), first)


def arguments(scope: str, like: Iterable[Node]) -> State:
    return tuple(Node("argument", each.dtype, (), (scope, number)) for number, each in enumerate(like))


def _scope(kind: str, nodes: Iterable[Node]) -> str:
    return hashlib.blake2b(kind.encode() + b"".join(node.key for node in nodes), digest_size=16).hexdigest()


def _results(loop: Node, like: State) -> State:
    return tuple(part(loop, number, each.dtype) for number, each in enumerate(like))
