"""Host memory that the copy engines can reach."""

import contextlib
import mmap
import weakref
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from tilepipe.geometry.regions import round_up

_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation
_PORTABLE = 1  # cudaHostRegisterPortable
_HUGE_PAGE_BYTES = 2**21


def is_pinned(array: NDArray[Any]) -> bool:
    """Whether they can reach it as it is."""
    runtime, ends = cupy.cuda.runtime, (array.ctypes.data, array.ctypes.data + array.nbytes - 1)
    return array.flags.c_contiguous and all(
        runtime.pointerGetAttributes(end).type == runtime.memoryTypeHost for end in ends
    )


def pinned_bytes(size: int) -> NDArray[np.uint8]:
    """Of about that size: CuPy's pinned pool would round it up to a power of two.

    The driver clears and pins small pages under one lock. Here each thread clears its own, and they are huge ones.
    """
    pages = mmap.mmap(-1, round_up(size, _HUGE_PAGE_BYTES), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    pages.madvise(mmap.MADV_DONTFORK)
    array, runtime = np.frombuffer(pages, np.uint8), cupy.cuda.runtime
    array[:: mmap.PAGESIZE] = 0
    try:
        runtime.hostRegister(array.ctypes.data, len(pages), _PORTABLE)
    except runtime.CUDARuntimeError as error:
        if error.status != _OUT_OF_MEMORY:
            raise
        raise MemoryError(f"{size:,} bytes of pinned memory cannot be had") from error
    # It holds `pages`, which so outlive their pinning.
    weakref.finalize(array, lambda address, _: runtime.hostUnregister(address), array.ctypes.data, pages).atexit = False
    return array[:size]
