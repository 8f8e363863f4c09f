"""Tells the user how far the opening of many files has come."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from time import monotonic
from typing import TypeVar

_QUIET_SECONDS = 2
_File = TypeVar("_File")


def with_progress(path: Path, files: Sequence[_File]) -> Iterator[_File]:
    last = monotonic()
    for done, file in enumerate(files):
        if monotonic() - last >= _QUIET_SECONDS:
            logging.getLogger("tilepipe").info("opening %s: %s of %s files", path, f"{done:,}", f"{len(files):,}")
            last = monotonic()
        yield file
