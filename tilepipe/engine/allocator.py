"""Undoes a setting of Dask's that makes tile-sized allocations several times slower."""

import contextlib
import ctypes
import os
from functools import cache

TRIM_VARIABLE = "MALLOC_TRIM_THRESHOLD_"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@cache
def keep_freed_memory() -> None:
    """Dask's nanny has glibc hand every freed buffer back to the kernel. Our own clusters start without that; on a
    user's, set the thresholds at which glibc would have arrived by itself."""
    if os.environ.get(TRIM_VARIABLE) == "65536":
        with contextlib.suppress(OSError, AttributeError):
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
            mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)
