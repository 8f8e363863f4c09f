"""A copy of the input in small chunks, for when its own blocks are so large that many tiles would decode each."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from tilepipe.checkpoint.journal import STAGED_LEVEL, CellRecord
from tilepipe.formats.layouts.levels import Level
from tilepipe.formats.layouts.stored_array import StoredArray
from tilepipe.formats.source import Source
from tilepipe.geometry.regions import Grid, Region
from tilepipe.storage.retries import retried

STAGING_FOLDER = "staged"


@dataclass(frozen=True)
class Staging:
    """Each cell of `array` is made of whole blocks of the input, and is copied by one task."""

    array: StoredArray
    at_once: int

    @property
    def cells(self) -> Grid:
        return self.array.cells

    @property
    def level(self) -> Level:
        return Level(STAGED_LEVEL, (self.array,))

    def copy(self, source: Source, folder: Path, cell: Region) -> CellRecord:
        return self.level.write(folder, cell, [retried(partial(source.read, cell))])

    def read(self, folder: Path, region: Region) -> NDArray[Any]:
        return self.array.read(folder, region)
