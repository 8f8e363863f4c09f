"""Tells the user how far the opening of many files has come."""

import logging
from collections.abc import Iterator, Sequence
from time import monotonic
from typing import TypeVar

from tilepipe.storage.urls import Location, with_heads

_QUIET_SECONDS = 2
_File = TypeVar("_File")


def with_progress(path: Location, files: Sequence[_File]) -> Iterator[_File]:
    last = monotonic()
    for done, file in enumerate(with_heads(files)):
        if monotonic() - last >= _QUIET_SECONDS:
            logging.getLogger("tilepipe").info("opening %s: %s of %s files", path, f"{done:,}", f"{len(files):,}")
            last = monotonic()
        yield file
