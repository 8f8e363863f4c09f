"""Calls a user's function on a traced window, and says where in their code anything went wrong."""

import inspect
import traceback
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tilepipe.errors import RequestError, first_line
from tilepipe.expressions.graph import Node
from tilepipe.geometry.regions import Shape
from tilepipe.tracing.array import Traced, as_traced
from tilepipe.tracing.copies import is_library, with_stand_ins
from tilepipe.tracing.namespace import XP
from tilepipe.tracing.refusals import Untraceable, recording_refusals

Spacing = tuple[float | None, ...] | None


@dataclass(frozen=True, eq=False)
class WindowFunction:
    """A user's function with its arguments."""

    function: Callable[..., Any]
    name: str
    arguments: Mapping[str, Any]
    surroundings: Callable[[], AbstractContextManager[None]] = nullcontext

    def __call__(self, window: Any, center: Any, spacing: Spacing) -> Any:
        """On a real window, by NumPy."""
        return self._call(self.function, window, xp=np, center=center, spacing=spacing)

    def trace(self, pixels: Node, shape: Shape, center: Node, spacing: Spacing) -> Node:
        """The function's result, for a window of `shape` whose values are `pixels`."""
        window, traced_center = Traced.of(pixels, shape), Traced.of(center)
        try:
            with np.errstate(all="ignore"), recording_refusals() as refusals:
                returned = self._call(self._copy, window, xp=XP, center=traced_center, spacing=spacing)
                result = None if returned is None or isinstance(returned, str) else as_traced(returned)
            for hidden in filter(_users_frames, refusals):
                raise hidden
        except RequestError:
            raise
        except (Untraceable, Exception) as error:
            raise RequestError(explain(error, self.name)) from error
        if result is None or result.is_selection or result.size != 1:
            given = repr(returned) if result is None else "several values"
            raise RequestError(f"{self.name} returns {given}; it must return one number, such as window.mean()")
        return result.node

    def _call(self, function: Callable[..., Any], window: Any, **offered: Any) -> Any:
        # Copies, since the function is called several times and may work in place.
        arguments = {name: each.copy() if type(each) is np.ndarray else each for name, each in self.arguments.items()}
        with self.surroundings():
            return function(window, **arguments, **{name: offered[name] for name in self.wanted})

    @cached_property
    def _copy(self) -> Any:
        """One for all traces, so that any state that the function keeps will show."""
        return with_stand_ins(self.function)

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
