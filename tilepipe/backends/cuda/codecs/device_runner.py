"""Runs the codecs' kernels on the current device and stream."""

import contextlib
import threading
from collections.abc import Iterator
from functools import cache
from typing import Any

import cupy
import numpy as np
from numpy.typing import DTypeLike, NDArray

from tilepipe.backends.cuda.codecs.runner import MOST_AXES, Array, Kernel, Runner, codec_sources
from tilepipe.backends.cuda.compiler import cached_cubin
from tilepipe.backends.cuda.device import current_device
from tilepipe.backends.cuda.streams import current_stream
from tilepipe.geometry.regions import Shape

_AXES = np.dtype([("at", np.int64, MOST_AXES)])
_MOST_TEAMS = 2**20
_loading = threading.Lock()


class DeviceRunner(Runner):
    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        with current_stream().stream:
            try:
                yield
            finally:
                self.wait()

    def wait(self) -> None:
        """Asleep, since other threads need the core."""
        event = cupy.cuda.Event(block=True, disable_timing=True)
        event.record()
        event.synchronize()

    def empty(self, shape: Shape | int, dtype: DTypeLike = np.uint8) -> Array:
        return cupy.empty(shape, dtype)

    def host_bytes(self, size: int) -> NDArray[np.uint8]:
        self.wait()  # an upload may still be reading it
        # With some to spare: sizes vary from tile to tile, and pinning is slow.
        return current_stream().room((size,), np.dtype(np.uint8), spare=size // 4)

    def upload(self, array: NDArray[Any]) -> Array:
        array, uploaded = np.ascontiguousarray(array), cupy.empty(array.shape, array.dtype)
        # From memory that is not pinned, this returns once the driver has taken a copy.
        uploaded.data.copy_from_host_async(array.ctypes.data, array.nbytes, cupy.cuda.get_current_stream())
        return uploaded

    def download(self, array: Array, out: NDArray[Any] | None = None) -> NDArray[Any]:
        if out is None:
            out = np.empty(array.shape, array.dtype)
            self.wait()  # the copy would wait too, but spinning
        array.data.copy_to_host_async(out.ctypes.data, array.nbytes, cupy.cuda.get_current_stream())
        self.wait()
        return out

    def launch(self, kernel: Kernel, teams: int, *arguments: Array | int | Shape) -> None:
        with _loading:
            function = _module(kernel._replace(name=""), cupy.cuda.runtime.getDevice()).get_function(kernel.name)
        function((max(1, min(teams, _MOST_TEAMS)),), (kernel.team,), tuple(map(_argument, arguments)))


def _argument(value: Array | int | Shape) -> Any:
    if isinstance(value, tuple):
        return np.array([(value,)], _AXES)
    return np.uint64(value.data.ptr) if isinstance(value, cupy.ndarray) else np.int64(value)


@cache
def _module(kernel: Kernel, ordinal: int) -> Any:
    cupy.cuda.runtime.free(0)  # makes the device's context current in this thread
    module = cupy.cuda.Module()
    module.load(cached_cubin(kernel.file, codec_sources(), current_device().architecture, kernel.definitions))
    return module
