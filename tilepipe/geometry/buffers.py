"""Uses the memory of a block again, once nothing refers to the block.

glibc maps a large array afresh each time. The system then clears every page, and on its release interrupts every core.
"""

import collections
import contextlib
import math
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.geometry.regions import Shape

_LEAST_BYTES = 2**24

# No lock: the garbage collector may give a buffer back in the middle of anything.
_idle = collections.deque[NDArray[np.uint8]]()
_lent: set[int] = set()


def empty_block(shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Like `np.empty`. No more buffers are kept than are in use, and none once the last block is gone."""
    size = math.prod(shape) * dtype.itemsize
    if size < _LEAST_BYTES:
        return np.empty(shape, dtype)
    buffer = None
    with contextlib.suppress(IndexError):
        buffer = _idle.pop()
    if buffer is None or not size <= len(buffer) <= 2 * size:
        buffer = np.empty(size + size // 16, np.uint8)  # the next block may have more of a halo
    # Through a memoryview, so that views of the block keep the block alive, and not only its buffer.
    block = np.frombuffer(buffer.data[:size], np.uint8)
    _lent.add(id(buffer))
    weakref.finalize(block, _take_back, buffer).atexit = False
    return block.view(dtype).reshape(shape)


def _take_back(buffer: NDArray[np.uint8]) -> None:
    _lent.discard(id(buffer))
    _idle.append(buffer)
    with contextlib.suppress(IndexError):
        while len(_idle) > len(_lent):
            _idle.popleft()
