"""Calls a user's function on a traced window, and says where in their code anything went wrong."""

import inspect
import operator
import threading
import traceback
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from tilepipe.errors import RequestError, first_line
from tilepipe.expressions.conversions import cast
from tilepipe.expressions.graph import Node
from tilepipe.expressions.operations import where
from tilepipe.geometry.regions import Shape
from tilepipe.tracing.array import Traced, as_traced
from tilepipe.tracing.copies import is_library, with_stand_ins
from tilepipe.tracing.joins import joined_type
from tilepipe.tracing.namespace import XP
from tilepipe.tracing.paths import on_every_path
from tilepipe.tracing.refusals import HandlesErrors, Untraceable, recording_refusals

Spacing = tuple[float | None, ...] | None
# Threads gain nothing in Python, and a user's function need not be safe in two at once.
calling = threading.RLock()


class NotTracedError(Exception):
    """It says why, and at which line. Its cause is what stopped the function before any branch on a pixel was taken."""


@dataclass(frozen=True, eq=False)
class WindowFunction:
    """A user's function with its arguments."""

    function: Callable[..., Any]
    name: str
    arguments: Mapping[str, Any]
    surroundings: Callable[[], AbstractContextManager[None]] = nullcontext

    def __call__(self, window: Any, center: Any, spacing: Spacing) -> Any:
        """On a real window, by NumPy."""
        with calling, self.surroundings():
            return self.function(window, **self.keywords(xp=np, center=center, spacing=spacing))

    def keywords(self, **offered: Any) -> dict[str, Any]:
        # Copies, since the function is called several times and may work in place.
        arguments = {name: each.copy() if type(each) is np.ndarray else each for name, each in self.arguments.items()}
        return arguments | {name: offered[name] for name in self.wanted if name in offered}

    def trace(self, pixels: Node, shape: Shape, center: Node, spacing: Spacing) -> Node:
        """The function's result, for a window of `shape` whose values are `pixels`. Raises a `NotTracedError`."""

        def call(function: Any) -> Traced:
            keywords = self.keywords(xp=XP, center=Traced.of(center), spacing=spacing)
            returned = function(Traced.of(pixels, shape), **keywords)
            if returned is None or isinstance(returned, str):
                raise Untraceable(f"it returns {returned!r} for some windows")
            if (result := as_traced(returned)).is_selection or result.size != 1:
                raise Untraceable("it returns several values")
            return result

        def attempt(trace: Callable[[Callable[[], Traced]], Traced], *, rewrites: bool) -> Node:
            with np.errstate(all="ignore"), self.surroundings(), recording_refusals() as refusals:
                function = with_stand_ins(self.function, rewrites=rewrites, may_handle_errors=trace is operator.call)
                value, again = (trace(partial(call, function)).node for _ in range(2))
            for hidden in filter(_users_frames, refusals):
                raise hidden
            if value != again:
                raise Untraceable("it computes something else each time that it is called")
            return value

        self.wanted  # noqa: B018  # which raises if the arguments do not fit
        errors: list[BaseException] = []
        every_path = partial(on_every_path, join=_joined)
        # As it stands first, since rewriting must not change a trace: that is part of a job's identity.
        for trace, rewrites in (operator.call, False), (every_path, True), (every_path, False):
            try:
                return attempt(trace, rewrites=rewrites)  # type: ignore[arg-type]
            except (Untraceable, Exception) as error:
                errors.append(error)
                if isinstance(error, HandlesErrors):
                    break
        raise NotTracedError(explain(errors[1], self.name)) from errors[0]

    @cached_property
    def wanted(self) -> tuple[str, ...]:
        """Which of `xp`, `center` and `spacing` it is to be given."""
        try:
            signature = inspect.signature(self.function)
        except (TypeError, ValueError):
            return ()
        unfilled = [
            each.name
            for each in list(signature.parameters.values())[1:]
            if each.default is each.empty and each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
            if each.name in ("center", "spacing") and each.name not in self.arguments
        ]
        wanted = ("xp", *unfilled) if "xp" in signature.parameters else tuple(unfilled)
        try:
            signature.bind(None, **self.arguments, **dict.fromkeys(wanted))
        except TypeError as error:
            raise RequestError(
                f"{self.name}{signature} cannot be called with a window and the arguments given: {error}; "
                "each parameter but the window, xp, center and spacing comes from --arg NAME=VALUE"
            ) from None
        return wanted


def _joined(condition: Node, one: Traced, other: Traced) -> Traced:
    dtype = joined_type(one, other)
    return Traced.of(where(condition, cast(one.node, dtype), cast(other.node, dtype)), weak=one.weak and other.weak)


def _users_frames(error: BaseException) -> list[traceback.FrameSummary]:
    return [frame for frame in traceback.extract_tb(error.__traceback__) if not is_library(frame.filename)]


def explain(error: BaseException, name: str) -> str:
    """The cause, and the last line of the user's own code on the way to it."""
    # NumPy wraps what goes wrong while it converts a value.
    cause = error.__cause__ if isinstance(error.__cause__, Untraceable) else error
    message = str(cause) if isinstance(cause, Untraceable) else f"{type(cause).__name__}: {first_line(cause)}"
    frames = _users_frames(error)
    if not frames:
        return f"{name}: {message}"
    frame = frames[-1]
    return f"{frame.filename}, line {frame.lineno}: {message}" + (f"\n    {frame.line}" if frame.line else "")
