"""Keeps a dataset open between reads, since a large VRT takes longer to open than to read a tile of."""

import contextlib
import threading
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


class _Key(NamedTuple):
    token: str
    thread: int
    uses_hdf5: bool


_idle: dict[_Key, int] = {}


class Handles:
    """One for each thread, since GDAL shares the files under them by thread. They are closed with their source."""

    def __init__(self, dataset: Dataset, token: str | None = None) -> None:
        self.dataset, self._token = dataset, token or uuid.uuid4().hex
        # The garbage collector may run while its thread holds any lock.
        weakref.finalize(self, close_idle, self._token, waits=False).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _on_worker, (self.dataset, self._token)

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[int]:
        """While `guarded`. One that has failed is not used again."""
        name, kind, driver, options, uses_hdf5 = self.dataset
        # HDF5 is read by one thread at a time.
        key, is_kept = _Key(self._token, 0 if uses_hdf5 else threading.get_ident(), uses_hdf5), False
        handle = _idle.pop(key, None) or open_dataset(name, kind, [driver], options)
        try:
            yield handle
            call("GDALFlushCache", handle)
            # That does not reach the sources of a warped VRT.
            is_kept = call("GDALGetCacheUsed64") <= _MOST_CACHED_BYTES
        finally:
            if is_kept:
                _idle[key] = handle
            else:
                call("GDALClose", handle)

    def close(self) -> None:
        """Until the next read."""
        close_idle(self._token)


def close_idle(token: str | None = None, *, waits: bool = True) -> None:
    """All must be closed before an image is opened anew: GDAL would answer for a changed file from the open one."""
    for key in _idle.copy():
        if token in (None, key.token) and (not key.uses_hdf5 or hdf5_lock.acquire(waits)):
            try:
                if handle := _idle.pop(key, None):
                    call("GDALClose", handle)
            finally:
                if key.uses_hdf5:
                    hdf5_lock.release()


@lru_cache(maxsize=4)
def _on_worker(dataset: Dataset, token: str) -> Handles:
    """Each task brings a copy of the source."""
    close_idle()
    return Handles(dataset, token)
