"""A level of an output, or the rechunked input, as tiles with their checksums. A tile is what one task stores."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import xxhash

from tilepipe.checkpoint.journal import TileRecord
from tilepipe.errors import RunError
from tilepipe.formats.layouts.chunk_files import write_chunks
from tilepipe.formats.layouts.encoding import HOST_ENCODER, Pixels, TileEncoder, checksum_of
from tilepipe.formats.layouts.read_back import read_back
from tilepipe.formats.layouts.stored_array import StoredArray
from tilepipe.geometry.regions import Grid, Region
from tilepipe.storage.paths import Stamp, stamp_of
from tilepipe.storage.retries import retried
from tilepipe.storage.snapshots import snapshot
from tilepipe.storage.urls import Location, Url


@dataclass(frozen=True)
class Level:
    """The arrays that share a grid of tiles: pixels, and perhaps their mask."""

    number: int
    arrays: tuple[StoredArray, ...]

    @property
    def tiles(self) -> Grid:
        return self.arrays[0].tiles

    def write(
        self, folder: Location, tile: Region, parts: Sequence[Pixels], encoder: TileEncoder = HOST_ENCODER
    ) -> TileRecord:
        """Returns once the tile is on disk."""
        stored = [encoder.contiguous(part, array.dtype) for array, part in zip(self.arrays, parts, strict=True)]
        checksum = encoder.checksum(stored)
        told = dict[str, Stamp]()
        for array, part in zip(self.arrays, stored, strict=True):
            told |= write_chunks(folder, array, tile, encoder.encode(array, part))
        stamp = self._hashed(told) if isinstance(folder, Url) else self.stamp(folder, tile)
        return TileRecord(self.number, self.tiles.number_at(tile.start), checksum, stamp)

    def manifest_entry(self, records: Mapping[int, TileRecord]) -> dict[str, Any]:
        pixels, checksums = self.arrays[0], [records[number].checksum for number in range(len(self.tiles))]
        described: dict[str, Any] = {"shape": pixels.shape, "dtype": pixels.dtype.name, "cell": pixels.tile_shape}
        described |= {"chunk": pixels.chunk, "y_axis": pixels.x_axis - 1} if pixels.is_tiff else {}
        return {"arrays": [array.path for array in self.arrays], **described, "checksums": checksums}

    def keys(self, tile: Region) -> list[str]:
        """The files that the tile may have. A chunk of nothing but the fill value has none."""
        return [key for array in self.arrays for key in array.keys(tile)]

    def stamp(self, folder: Location, tile: Region) -> str:
        stamps = {}
        for key in self.keys(tile):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                stamps[key] = retried(partial(stamp_of, folder / key))
        return self._hashed(stamps)

    def _hashed(self, stamps: Mapping[str, Stamp]) -> str:
        digest = xxhash.xxh3_64(repr((self.arrays[0].tile_shape, self.arrays[0].chunk)).encode())
        digest.update("".join(f"{key} {size} {version}\n" for key, (size, version) in stamps.items()).encode())
        return digest.hexdigest()

    @snapshot()
    def check(self, folder: Location, record: TileRecord) -> tuple[TileRecord, bool]:
        """Reads a tile back. Gives its record with a new stamp, and whether it still has its checksum."""
        tile = self.tiles.numbered(record.number)
        renewed = record._replace(stamp=self.stamp(folder, tile))
        try:
            return renewed, checksum_of(read_back(folder, array, tile) for array in self.arrays) == record.checksum
        except RunError:
            return renewed, False
