"""Keeps glibc from handing the codecs' freed buffers back to the system, only to ask for them again."""

import contextlib
import ctypes
import os
from functools import cache

import numpy as np

TRIM_VARIABLE = "MALLOC_TRIM_THRESHOLD_"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# glibc takes no larger allocation as a hint.
_MOST_BYTES = 31 * 2**20


@cache
def keep_freed_memory(tile_bytes: int) -> None:
    """Once glibc has freed a block, it keeps twice as much for each thread. But it never sees ours, if they are large;
    and Dask's nanny turns that off on a user's cluster, which makes a job several times slower."""
    size = min(max(2 * tile_bytes, 2**22), _MOST_BYTES)
    if os.environ.get(TRIM_VARIABLE) != "65536":
        np.empty(size, np.uint8)
        return
    with contextlib.suppress(OSError, AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, size)
        mallopt(_M_TRIM_THRESHOLD, 2 * size)
