"""How much freed memory glibc keeps. Too little costs page faults, and too much passes the memory limit."""

import contextlib
import ctypes
import multiprocessing
import os
import sys
from functools import cache
from pathlib import Path

import numpy as np

TRIM_VARIABLE = "MALLOC_TRIM_THRESHOLD_"
FEW_HEAPS = 2
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
# glibc takes no larger allocation as a hint.
_MOST_BYTES = 31 * 2**20
_NANNYS_BYTES = 2**16


@cache
def keep_freed_memory(tile_bytes: int) -> None:
    """Once glibc has freed a block, it keeps twice as much for each thread. But it never sees ours, if they are large;
    and Dask's nanny turns that off on a user's cluster, which makes a job several times slower."""
    size = min(max(tile_bytes + tile_bytes // 4, 2**22), _MOST_BYTES)
    if not _started_with_nannys_threshold():
        np.empty(size, np.uint8)
        return
    _set(_M_MMAP_THRESHOLD, size)
    _set(_M_TRIM_THRESHOLD, 2 * size)


def restore_trimming() -> None:
    """For a user's worker, after our job."""
    if keep_freed_memory.cache_info().currsize and _started_with_nannys_threshold():
        _set(_M_MMAP_THRESHOLD, 2 * _NANNYS_BYTES)  # glibc's default
        _set(_M_TRIM_THRESHOLD, _NANNYS_BYTES)
        keep_freed_memory.cache_clear()


def share_heaps() -> None:
    """With a heap for each thread, each keeps the most that it ever needed: on 16 cores, twice the memory in all."""
    _set(_M_ARENA_MAX, FEW_HEAPS)


def _started_with_nannys_threshold() -> bool:
    """A nanny also sets the variable in its own process, which may be a user's program. glibc reads it only once."""
    if os.environ.get(TRIM_VARIABLE) != str(_NANNYS_BYTES):
        return False
    with contextlib.suppress(OSError):
        # With that library, Dask overwrites a worker's first environment with a title.
        is_titled = "setproctitle" in sys.modules and multiprocessing.parent_process() is not None
        return is_titled or TRIM_VARIABLE.encode() in Path("/proc/self/environ").read_bytes()
    return False


def _set(option: int, value: int) -> None:
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).mallopt(option, value)
