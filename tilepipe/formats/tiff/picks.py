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
from tilepipe.values import Number

opening = threading.Lock()


@dataclass(frozen=True)
class Pick:
    """One level of one image of a file, as the file was when it was opened."""

    path: Path
    stamp: tuple[int, int] | None  # None for as it is now
    series: int | None  # None for all of them as one stack
    level: int
    nodata: Number | None = None  # what a tile that was never written holds
    companions: int = 0  # a hash of the other files' stamps, so that no reader is kept from before they changed

    def reader(self) -> PageReader:
        with opening:
            return _reader(self, self.stamp or stamp_of(self.path))

    def of_file(self, path: Path) -> "Pick":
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
            if self.stamp not in (None, stamp_of(self.path)):
                raise changed(self.path)


def stamp_of(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def changed(path: Path) -> InputChangedError:
    return InputChangedError(f"{path} has changed since it was opened; start again once it is whole")


@lru_cache(maxsize=256)
def _reader(pick: Pick, stamp: tuple[int, int]) -> PageReader:
    path = pick.path
    with reading_input(path):
        if stamp_of(path) != stamp:
            raise changed(path)
        with opened(path, as_stack=pick.series is None) as file:
            levels = levels_of(file, pick.series or 0)
            return PageReader(path, levels[pick.level], pick.nodata)
