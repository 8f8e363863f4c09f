"""What is raised for code that cannot be traced. A function that catches it would go on to a wrong result."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

_raised: ContextVar[list["Untraceable"]] = ContextVar("raised")


class Untraceable(BaseException):
    """No Exception, so that it passes a function's `except Exception`."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        _raised.get([]).append(self)


class HandlesErrors(Untraceable):
    """The function expects an error for some windows, where a kernel would go on."""


@contextlib.contextmanager
def recording_refusals() -> Iterator[list[Untraceable]]:
    """For those that a bare `except` hides."""
    token = _raised.set([])
    try:
        yield _raised.get()
    finally:
        _raised.reset(token)
