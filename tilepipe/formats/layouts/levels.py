"""A cell is what one task stores: a tile, or a piece of a pyramid's level or of the staged input."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from tilepipe.checkpoint.journal import CellRecord
from tilepipe.errors import RunError
from tilepipe.formats.layouts.stored_array import StoredArray
from tilepipe.geometry.regions import Grid, Region
from tilepipe.storage.retries import retried


def checksum_of(parts: Iterable[NDArray[Any]]) -> str:
    """XXH3-64 of the little-endian pixels, followed by their mask's if there is one."""
    digest = xxhash.xxh3_64()
    for part in parts:
        digest.update(np.ascontiguousarray(part, part.dtype.newbyteorder("<")).data)
    return digest.hexdigest()


@dataclass(frozen=True)
class Level:
    """The arrays that share a grid of cells: pixels, and perhaps their mask."""

    number: int
    arrays: tuple[StoredArray, ...]

    @property
    def cells(self) -> Grid:
        return self.arrays[0].cells

    def write(self, folder: Path, cell: Region, parts: Sequence[NDArray[Any]]) -> CellRecord:
        """Returns once the cell is on disk."""
        stored = [np.ascontiguousarray(part, array.dtype) for array, part in zip(self.arrays, parts, strict=True)]
        for array, part in zip(self.arrays, stored, strict=True):
            array.write(folder, cell, part)
        return CellRecord(self.number, self.cells.number_at(cell.start), checksum_of(stored), self.stamp(folder, cell))

    def manifest_entry(self, records: Mapping[int, CellRecord]) -> dict[str, Any]:
        pixels, checksums = self.arrays[0], [records[number].checksum for number in range(len(self.cells))]
        described = {"shape": pixels.shape, "dtype": pixels.dtype.name, "cell": pixels.cell}
        return {"arrays": [array.path for array in self.arrays], **described, "checksums": checksums}

    def keys(self, cell: Region) -> list[str]:
        """The files that the cell may have. A chunk of nothing but the fill value has none."""
        return [key for array in self.arrays for key in array.keys(cell)]

    def stamp(self, folder: Path, cell: Region) -> str:
        digest = xxhash.xxh3_64(repr((self.arrays[0].cell, self.arrays[0].chunk)).encode())
        for key in self.keys(cell):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                status = retried((folder / key).stat)
                digest.update(f"{key} {status.st_size} {status.st_mtime_ns}\n".encode())
        return digest.hexdigest()

    def check(self, folder: Path, record: CellRecord) -> tuple[CellRecord, bool]:
        """Reads a cell back. Gives its record with a new stamp, and whether it still has its checksum."""
        cell = self.cells.numbered(record.number)
        renewed = record._replace(stamp=self.stamp(folder, cell))
        try:
            return renewed, checksum_of(array.read(folder, cell) for array in self.arrays) == record.checksum
        except RunError:
            return renewed, False
