"""Names one image of a TIFF file, so that any process can open it again."""

import threading
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from tilepipe.errors import InputChangedError
from tilepipe.formats.tiff.pages import PageReader
from tilepipe.formats.tiff.series import levels_of, opened
from tilepipe.geometry.buffers import empty_block
from tilepipe.geometry.regions import Region
from tilepipe.storage.failures import reading_input
from tilepipe.storage.paths import Stamp, stamp_of
from tilepipe.storage.snapshots import snapshot
from tilepipe.storage.urls import Location, Url
from tilepipe.values import Number

opening = threading.Lock()


@dataclass(frozen=True)
class Pick:
    """One level of one image of a file, as the file was when it was opened."""

    path: Location
    stamp: Stamp | None  # None for as it is now
    series: int | None  # None for all of them as one stack
    level: int
    nodata: Number | None = None  # what a tile that was never written holds
    companions: int = 0  # a hash of the other files' stamps, so that no reader is kept from before they changed

    def reader(self) -> PageReader:
        if isinstance(self.path, Url):
            return _remote_reader(self, self.stamp or (None if self.companions else stamp_of(self.path)))
        with opening:
            return _reader(self, self.stamp or stamp_of(self.path))

    def of_file(self, path: Location) -> "Pick":
        """The same image of another file, as that is now."""
        return replace(self, path=path, stamp=None)

    def read(self, region: Region, out: NDArray[Any] | None = None) -> NDArray[Any]:
        reader = self.reader()
        reader.read_into(region, out := empty_block(region.shape, reader.dtype) if out is None else out)
        self.check_unchanged()
        return out

    def check_unchanged(self) -> None:
        """Pixels from another version must not reach a tile, which would count again if this one came back."""
        with reading_input(self.path):
            # Every reply of a server has been checked.
            if isinstance(self.path, Path) and self.stamp not in (None, stamp_of(self.path)):
                raise changed(self.path)


def changed(path: Location) -> InputChangedError:
    return InputChangedError(f"{path} has changed since it was opened; start again once it is whole")


@lru_cache(maxsize=1024)
def _remote_reader(pick: Pick, stamp: Stamp | None) -> PageReader:
    """With no `stamp`, of the version that this process meets first. Other threads need not wait for the server."""
    with snapshot(is_fresh=True, lists=False), reading_input(pick.path):
        now = stamp_of(pick.path)
        with opening:
            return _reader(pick, stamp or now)


@lru_cache(maxsize=256)
def _reader(pick: Pick, stamp: Stamp) -> PageReader:
    path = pick.path
    with reading_input(path):
        if stamp_of(path) != stamp:
            raise changed(path)
        with opened(path, as_stack=pick.series is None) as file:
            levels = levels_of(file, pick.series or 0)
            return PageReader(path, levels[pick.level], pick.nodata)
