"""Lets many threads write their own stretches of one file."""

import contextlib
import ctypes
import fcntl
import mmap
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

# Linux's F_GET_SEALS and MADV_POPULATE_WRITE, which a Python that was built on old headers does not name.
_GET_SEALS, _POPULATE_WRITE = 1034, 23


@contextlib.contextmanager
def stretch_of(path: Path, start: int, stop: int) -> Iterator[memoryview]:
    """Room whose bytes end up in the file, which must be as long already."""
    with path.open("r+b") as file:
        if (mapped := _mapped(file.fileno(), start, stop)) is not None:
            yield mapped
        else:
            yield (room := np.empty(stop - start, np.uint8).data)
            file.seek(start)
            file.write(room)


def _mapped(file: int, start: int, stop: int) -> memoryview | None:
    """Of a file in RAM, where writes would take turns at its lock. Elsewhere the disk sets the pace."""
    if sys.platform != "linux":
        return None
    try:
        fcntl.fcntl(file, _GET_SEALS)  # which only tmpfs answers
    except OSError:
        return None
    skipped = start % mmap.PAGESIZE
    pages = memoryview(mmap.mmap(file, stop - start + skipped, offset=start - skipped))
    # Taking the pages at once is quicker, and a lack of room raises no signal. `mmap.madvise` holds the GIL.
    address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(pages)))
    if not ctypes.CDLL(None).madvise(address, ctypes.c_size_t(len(pages)), _POPULATE_WRITE):
        return pages[skipped:]
    return None
