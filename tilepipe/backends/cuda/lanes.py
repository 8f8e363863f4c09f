"""A lane is one thread's stream and buffers. With several, one tile's copies overlap another's kernels."""

import math
import threading
import weakref
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from tilepipe.geometry.regions import Shape

_threads = threading.local()


class Lane:
    """Device memory comes from CuPy's pool, which keeps a list for each stream: the steady state allocates nothing."""

    def __init__(self) -> None:
        self.stream = cupy.cuda.Stream(non_blocking=True)
        # A blocking event lets a waiting thread sleep; its core is needed for decoding and encoding.
        self._finished = cupy.cuda.Event(block=True, disable_timing=True)
        self._inbound, self._outbound = _PinnedBuffer(), _PinnedBuffer()
        weakref.finalize(self, cupy.get_default_memory_pool().free_all_blocks, self.stream).atexit = False

    def upload(self, block: NDArray[Any]) -> Any:
        staged = self._inbound.array(block.shape, block.dtype)
        staged[...] = block
        uploaded = cupy.empty(block.shape, block.dtype)
        uploaded.data.copy_from_host_async(staged.ctypes.data, staged.nbytes, self.stream)
        return uploaded

    def download(self, result: Any) -> NDArray[Any]:
        """Waits for the stream. The array is the lane's own, until its next download."""
        staged = self._outbound.array(result.shape, result.dtype)
        result.data.copy_to_host_async(staged.ctypes.data, staged.nbytes, self.stream)
        self._finished.record(self.stream)
        self._finished.synchronize()
        return staged


def current_lane() -> Lane:
    lanes: dict[int, Lane] = vars(_threads).setdefault("lanes", {})
    device = cupy.cuda.runtime.getDevice()
    if device not in lanes:
        lanes[device] = Lane()
    return lanes[device]


class _PinnedBuffer:
    """Grows to the largest block that it has held. CuPy's pinned pool would round that up to a power of two."""

    def __init__(self) -> None:
        self._bytes = np.empty(0, np.uint8)

    def array(self, shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._bytes):
            memory = cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(size), 0)
            self._bytes = np.frombuffer(memory, np.uint8, size)
        return self._bytes[:size].view(dtype).reshape(shape)
