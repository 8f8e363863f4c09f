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
_functions: dict[tuple[Kernel, int], Any] = {}
_loading = threading.Lock()


class DeviceRunner(Runner):
    """Each call of the driver costs the thread its turn at the interpreter, so it makes few, and holds no lock."""

    def __init__(self) -> None:
        self._thread = threading.local()

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        with current_stream().stream:
            try:
                yield
            finally:
                self.wait()

    def wait(self) -> None:
        """Asleep, since other threads need the core."""
        (event := current_stream().finished).record()
        event.synchronize()
        self._thread.is_uploading = False

    def empty(self, shape: Shape | int, dtype: DTypeLike = np.uint8) -> Array:
        return cupy.empty(shape, dtype)

    def host_bytes(self, size: int) -> NDArray[np.uint8]:
        if getattr(self._thread, "is_uploading", False):
            self.wait()
        # With some to spare: sizes vary from tile to tile, and pinning is slow.
        return current_stream().room((size,), np.dtype(np.uint8), spare=size // 4)

    def upload(self, array: NDArray[Any]) -> Array:
        array, uploaded = np.ascontiguousarray(array), cupy.empty(array.shape, array.dtype)
        # From memory that is not pinned, this returns once the driver has taken a copy.
        uploaded.data.copy_from_host_async(array.ctypes.data, array.nbytes, cupy.cuda.get_current_stream())
        self._thread.is_uploading = True
        return uploaded

    def download(self, array: Array, out: NDArray[Any] | None = None) -> NDArray[Any]:
        if out is None:
            self.wait()  # the copy would wait too, but spinning
            return np.asarray(array.get())
        array.data.copy_to_host_async(out.ctypes.data, array.nbytes, cupy.cuda.get_current_stream())
        self.wait()
        return out

    def launch(self, kernel: Kernel, teams: int, *arguments: Array | int | Shape) -> None:
        if (key := (kernel, cupy.cuda.runtime.getDevice())) not in _functions:
            with _loading:
                _functions[key] = _module(kernel._replace(name=""), key[1]).get_function(kernel.name)
        _functions[key]((max(1, min(teams, _MOST_TEAMS)),), (kernel.team,), tuple(map(_argument, arguments)))


def _argument(value: Array | int | Shape) -> Any:
    if isinstance(value, tuple):
        return np.array(value, np.int64).view(_AXES)
    return np.uint64(value.data.ptr) if isinstance(value, cupy.ndarray) else np.int64(value)


@cache
def _module(kernel: Kernel, ordinal: int) -> Any:
    cupy.cuda.runtime.free(0)  # makes the device's context current in this thread
    module = cupy.cuda.Module()
    module.load(cached_cubin(kernel.file, codec_sources(), current_device().architecture, kernel.definitions))
    return module
