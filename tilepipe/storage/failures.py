"""Turns the errors of the system and of libraries into ours, with the cause kept for `retried`."""

import contextlib
from collections.abc import Iterator

from tilepipe.errors import InputError, TilepipeError, first_line
from tilepipe.storage.urls import Location


@contextlib.contextmanager
def failing_as(kind: type[TilepipeError], what: str, caught: type[Exception] = OSError) -> Iterator[None]:
    try:
        yield
    except TilepipeError:
        raise
    except caught as error:
        raise kind(f"{what}: {first_line(error)}") from error


@contextlib.contextmanager
def reading_input(path: Location | str) -> Iterator[None]:
    """Blames `path`, unless the error names a file."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {first_line(error)}") from error
