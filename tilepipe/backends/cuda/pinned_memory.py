"""Host memory that the copy engines can reach."""

from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation


def is_pinned(array: NDArray[Any]) -> bool:
    """Whether they can reach it as it is."""
    runtime, ends = cupy.cuda.runtime, (array.ctypes.data, array.ctypes.data + array.nbytes - 1)
    return array.flags.c_contiguous and all(
        runtime.pointerGetAttributes(end).type == runtime.memoryTypeHost for end in ends
    )


def pinned_bytes(size: int) -> NDArray[np.uint8]:
    """Of just that size: CuPy's pinned pool would round it up to a power of two."""
    try:
        return np.frombuffer(cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(size), 0), np.uint8, size)
    except cupy.cuda.runtime.CUDARuntimeError as error:
        if error.status != _OUT_OF_MEMORY:
            raise
        raise MemoryError(f"{size:,} bytes of pinned memory cannot be had") from error
