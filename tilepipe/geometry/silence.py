"""Silences a library's warnings, from any thread."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from typing import Any

# It matches every message, and equals no filter of the program's.
_IGNORE_ALL = "ignore", re.compile("(?#tilepipe)"), Warning, None, 0


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """`catch_warnings` puts back the filters that it found, so threads that overlap would leave warnings off."""
    filters: Any = warnings.filters
    filters.insert(0, _IGNORE_ALL)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # after `resetwarnings`
            filters.remove(_IGNORE_ALL)
