"""A copy of the input in small chunks, for when its own chunks are so large that many tiles would decode each."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from tilepipe.checkpoint.journal import RECHUNKED_LEVEL, TileRecord
from tilepipe.formats.layouts.levels import Level
from tilepipe.formats.layouts.read_back import read_back
from tilepipe.formats.layouts.stored_array import StoredArray
from tilepipe.formats.source import Source
from tilepipe.geometry.regions import Grid, Region
from tilepipe.storage.retries import retried

RECHUNKED_FOLDER = "staged"


@dataclass(frozen=True)
class Rechunking:
    """Each tile of `array` is made of whole chunks of the input, and is copied by one task."""

    array: StoredArray
    at_once: int

    @property
    def tiles(self) -> Grid:
        return self.array.tiles

    @property
    def level(self) -> Level:
        return Level(RECHUNKED_LEVEL, (self.array,))

    def copy(self, source: Source, folder: Path, tile: Region) -> TileRecord:
        return self.level.write(folder, tile, [retried(partial(source.read, tile))])

    def read(self, folder: Path, region: Region) -> NDArray[Any]:
        return read_back(folder, self.array, region)
