"""Each thread's stream and pinned buffer. With several, one tile's copies overlap another's kernels."""

import math
import threading
import time
import weakref
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from tilepipe.backends.cuda.pinned_memory import is_pinned, pinned_bytes
from tilepipe.backends.timeline import add_span, is_recording, timed
from tilepipe.geometry.regions import Shape

_threads = threading.local()


class PinnedStream:
    """Device memory comes from CuPy's pool, which keeps a list for each stream: the steady state allocates nothing."""

    def __init__(self) -> None:
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self._begun, self._uploaded, self._computed = (cupy.cuda.Event() for _ in range(3))
        # A blocking event lets a waiting thread sleep; its core is needed for decoding and encoding.
        self.finished = cupy.cuda.Event(block=True)
        self._begun_at = 0.0
        self._pinned = np.empty(0, np.uint8)
        weakref.finalize(self, cupy.get_default_memory_pool().free_all_blocks, self.stream).atexit = False

    def room(self, shape: Shape, dtype: np.dtype[Any], spare: int = 0) -> NDArray[Any]:
        """One pinned buffer serves both ways, since the stream uploads a block before it downloads the result."""
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._pinned):
            self.stream.synchronize()  # an upload may still be reading the old one
            self._pinned = np.empty(0, np.uint8)  # which goes first
            self._pinned = pinned_bytes(size + spare)
        return self._pinned[:size].view(dtype).reshape(shape)

    def upload(self, block: NDArray[Any]) -> Any:
        uploaded, staged = cupy.empty(block.shape, block.dtype), block
        if not is_pinned(block):
            with timed("copy"):
                staged = self.room(block.shape, block.dtype)
                staged[...] = block
        self._begun_at = time.time()  # the stream is idle, so the event passes at once
        self._begun.record(self.stream)
        uploaded.data.copy_from_host_async(staged.ctypes.data, staged.nbytes, self.stream)
        self._uploaded.record(self.stream)
        return uploaded

    def download(self, result: Any, out: NDArray[Any] | None = None) -> NDArray[Any]:
        """Waits for the stream. Without `out`, the array is the thread's own until its next block."""
        staged = out if out is not None and is_pinned(out) else self.room(result.shape, result.dtype)
        self._computed.record(self.stream)
        result.data.copy_to_host_async(staged.ctypes.data, staged.nbytes, self.stream)
        self.finished.record(self.stream)
        self.finished.synchronize()
        if is_recording() and self._begun_at:
            self._add_spans()
        self._begun_at = 0.0  # a result need not come from an upload
        if out is None or staged is out:
            return staged
        out[...] = staged
        return out

    def _add_spans(self) -> None:
        start = self._begun_at
        for stage, event in ("upload", self._uploaded), ("kernel", self._computed), ("download", self.finished):
            stop = self._begun_at + cupy.cuda.get_elapsed_time(self._begun, event) / 1000
            add_span(stage, start, stop)
            start = stop


def use_device(ordinal: int) -> None:
    """For this thread."""
    cupy.cuda.runtime.setDevice(ordinal)


def current_stream() -> PinnedStream:
    streams: dict[int, PinnedStream] = vars(_threads).setdefault("streams", {})
    device = cupy.cuda.runtime.getDevice()
    if device not in streams:
        streams[device] = PinnedStream()
    return streams[device]
