"""A copy of the input in small chunks, for when its own blocks are so large that many tiles would decode each."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from tilepipe.geometry.regions import Grid, Region
from tilepipe.io.layouts.storage import StoredArray
from tilepipe.io.source import Source

STAGING_FOLDER = "staged"


@dataclass(frozen=True)
class Staging:
    """Each cell of `array` is made of whole blocks of the input, and is copied by one task."""

    array: StoredArray
    at_once: int

    @property
    def cells(self) -> Grid:
        return Grid(self.array.shape, self.array.cell)

    def copy(self, source: Source, folder: Path, cell: Region) -> None:
        self.array.write(folder, cell, source.read(cell))

    def read(self, folder: Path, region: Region) -> NDArray[Any]:
        return self.array.read(folder, region)
