"""Follows a function down each way that its conditions on pixels can go, by calling it once for each."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TypeVar

from tilepipe.expressions.graph import Node
from tilepipe.expressions.operations import TRUE, negate
from tilepipe.tracing.refusals import Untraceable

_Result = TypeVar("_Result")
# A kernel computes all the ways for every window.
_MOST_PATHS, _MOST_DECISIONS = 128, 40
# On a way that no pixels take, a loop may ask the same question for ever.
_MOST_QUESTIONS = 1000
_TOO_MANY = "there are too many ways through the `if`, `while`, `and` and `or` that depend on pixels"


@dataclass
class _Path:
    """`answers` are those for its first conditions. Any further one is taken to hold."""

    answers: tuple[bool, ...]
    room: int  # for further paths
    decided: dict[Node, bool] = field(default_factory=dict)
    questions: int = 0


_path: ContextVar[_Path] = ContextVar("path")
# Where the statements that are running take effect: see joins.py.
predicate: ContextVar[Node] = ContextVar("predicate", default=TRUE)


def require_no_handlers() -> None:
    """For what raises in some windows. Paths are followed only through functions that have no `except`."""
    if _path.get(None) is None:
        raise Untraceable("NumPy may raise here for some windows")


def decide(condition: Node) -> bool:
    if (path := _path.get(None)) is None:
        raise Untraceable("an `if`, `while`, `and`, `or` or `not` depends on pixels")
    path.questions += 1
    if path.questions > _MOST_QUESTIONS:
        raise Untraceable(_TOO_MANY)
    if negate(condition) in path.decided:
        return not path.decided[negate(condition)]
    if condition not in path.decided:
        if (count := len(path.decided)) >= min(_MOST_DECISIONS, len(path.answers) + path.room):
            raise Untraceable(_TOO_MANY)
        path.decided[condition] = count >= len(path.answers) or path.answers[count]
    return path.decided[condition]


def on_every_path(call: Callable[[], _Result], join: Callable[[Node, _Result, _Result], _Result]) -> _Result:
    """`join` makes one result of those for which a condition holds and does not."""
    paths = 1

    def from_here(answers: tuple[bool, ...]) -> _Result:
        nonlocal paths
        tokens = _path.set(path := _Path(answers, _MOST_PATHS - paths)), predicate.set(TRUE)
        try:
            result = call()
        finally:
            _path.reset(tokens[0])
            predicate.reset(tokens[1])
        conditions, taken = list(path.decided), tuple(path.decided.values())
        paths += len(conditions) - len(answers)
        for number in reversed(range(len(answers), len(conditions))):
            result = join(conditions[number], result, from_here((*taken[:number], False)))
        return result

    return from_here(())
