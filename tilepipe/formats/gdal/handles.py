"""Keeps a dataset open between reads, since a large VRT takes longer to open than to read a tile of."""

import collections
import contextlib
import uuid
import weakref
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from tilepipe.formats.gdal.guard import hdf5_lock
from tilepipe.formats.gdal.library import call, open_dataset

# GDAL's cache of blocks may take a twentieth of the machine's memory, which no plan allows for.
_MOST_CACHED_BYTES = 2**27


class Dataset(NamedTuple):
    """How to open it."""

    name: str
    kind: int
    driver: str
    options: tuple[str, ...] = ()
    uses_hdf5: bool = False


class Handles:
    """A handle serves one thread at a time. They are closed along with their source."""

    def __init__(self, dataset: Dataset, token: str | None = None) -> None:
        self.dataset, self._token, self._idle = dataset, token or uuid.uuid4().hex, collections.deque[int]()
        weakref.finalize(self, _close, self._idle, dataset.uses_hdf5).atexit = False
        if dataset.uses_hdf5:
            close_hdf5_files()
            with hdf5_lock:
                _of_hdf5_files.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _on_worker, (self.dataset, self._token)

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[int]:
        """While `guarded`. One that has failed is not used again."""
        try:
            handle = self._idle.pop()
        except IndexError:
            name, kind, driver, options, _ = self.dataset
            handle = open_dataset(name, kind, [driver], options)
        is_kept = False
        try:
            yield handle
            call("GDALFlushCache", handle)
            # That does not reach the sources of a warped VRT.
            is_kept = call("GDALGetCacheUsed64") <= _MOST_CACHED_BYTES
        finally:
            self._idle.append(handle) if is_kept else call("GDALClose", handle)

    def close(self) -> None:
        """Until the next read."""
        _close(self._idle, self.dataset.uses_hdf5)


_of_hdf5_files = weakref.WeakSet[Handles]()


def close_hdf5_files() -> None:
    """While a file is open, netCDF and HDF5 answer for any later version of it from the old one."""
    with hdf5_lock:
        for handles in list(_of_hdf5_files):
            handles.close()


@lru_cache(maxsize=4)
def _on_worker(dataset: Dataset, token: str) -> Handles:
    """Each task brings a copy of the source."""
    return Handles(dataset, token)


def _close(idle: collections.deque[int], uses_hdf5: bool) -> None:
    with hdf5_lock if uses_hdf5 else contextlib.nullcontext(), contextlib.suppress(IndexError):
        while True:
            call("GDALClose", idle.pop())
