"""The arrays of an output, and the writing of their tiles. Workers carry this, so it holds no metadata."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.checkpoint.folders import MASK_FOLDER, joined
from tilepipe.checkpoint.journal import TileRecord
from tilepipe.compression import parse_codec
from tilepipe.formats.arrangement import Arrangement
from tilepipe.formats.layouts.encoding import HOST_ENCODER, Pixels, TileEncoder
from tilepipe.formats.layouts.levels import Level
from tilepipe.formats.layouts.pyramid import halved
from tilepipe.formats.layouts.read_back import read_back
from tilepipe.formats.layouts.stored_array import StoredArray
from tilepipe.geometry.regions import Grid, Region, Shape, ceil_div
from tilepipe.storage.lanes import in_lanes
from tilepipe.storage.urls import Location, Url
from tilepipe.values import Number

_PRESENT = 255  # as in GDAL's masks
# The quarters of such a tile take less time to read than to ask a server for, so they are fetched together.
_SMALL_TILE_BYTES = 2**23


@dataclass(frozen=True)
class Layout:
    """Pixels come and go as the filters hold them: of `held_type`, with `sentinel` for the missing ones."""

    name: str
    tiles: Grid  # along the input's axes
    arrangement: Arrangement
    levels: tuple[StoredArray, ...]
    held_type: np.dtype[Any]
    sentinel: Number | None
    is_categorical: bool = False
    is_sentinel_nodata: bool = True  # or else a fill value that no pixel may have
    levels_at_hand: int = 0  # the lower levels whose tiles are the finest ones halved, and are written with them

    @property
    def has_mask(self) -> bool:
        return self.held_type != self.levels[0].dtype

    @property
    def nodata(self) -> Number | None:
        return self.sentinel if self.is_sentinel_nodata and not self.has_mask else None

    def mask_of(self, level: int) -> StoredArray:
        array = self.levels[level]
        mask = replace(array, path=joined(array.path, MASK_FOLDER), dtype=np.dtype("u1"), fill=_PRESENT)
        if not array.is_tiff:
            return mask
        # As GDAL writes it. Each band has its own, until the join finds them all alike.
        chunk = tuple(side if axis <= array.x_axis else 1 for axis, side in enumerate(array.chunk))
        return replace(mask, chunk=chunk, fill=None, codec=parse_codec("deflate"), is_differenced=False, is_packed=True)

    def level(self, number: int) -> Level:
        return Level(number, (self.levels[number], *[self.mask_of(number)] * self.has_mask))

    def on_grids(self, lower: Sequence[tuple[Shape, Shape]]) -> "Layout":
        """With this tile and chunk for each of the first levels under the finest."""
        levels = list(self.levels)
        for level, (tile_shape, chunk) in enumerate(lower, 1):
            levels[level] = replace(levels[level], tile_shape=tile_shape, chunk=chunk)
        return replace(self, levels=tuple(levels))

    def tile_number(self, index: Shape) -> int:
        """Of the tile at `index`, among the tiles of the finest level."""
        return self.levels[0].tiles.number_at(self.arrangement.region(self.tiles.region(index)).start)

    def write_tile(
        self, folder: Location, index: Shape, pixels: Pixels, encoder: TileEncoder = HOST_ENCODER
    ) -> TileRecord:
        """Atomically and durably. No metadata is written: that comes last, and means "finished".

        The pixels stay where they are, for `encoder`: only what NumPy's and CuPy's arrays both have is used on them.
        """
        tile = self.arrangement.region(self.tiles.region(index))
        pixels = encoder.contiguous(self.arrangement.pixels(pixels), self.held_type)
        record, lower = self.write(folder, 0, tile, pixels, encoder), []
        for level in range(1, 1 + self.levels_at_hand):
            pixels = encoder.halved(pixels, self.arrangement.yx, self.sentinel, is_categorical=self.is_categorical)
            lower.append(self.write(folder, level, self.levels[level].tiles.numbered(record.number), pixels, encoder))
        return record._replace(lower=tuple(lower))

    def write_lower_tile(self, folder: Location, into: Location, level: int, tile: Region) -> TileRecord:
        """From the level above in `folder`, a quarter at a time, so as to hold no more of that than a tile."""
        axes = self.arrangement.yx
        factors = [2 if axis in axes else 1 for axis in range(len(tile.shape))]
        pixels, above = np.empty(tile.shape, self.held_type), Region.whole(self.levels[level - 1].shape)

        def fill(part: Region) -> None:
            start, shape = np.add(tile.start, part.start) * factors, np.multiply(part.shape, factors)
            covered = Region.at(start.tolist(), shape.tolist())
            source = self.read(folder, level - 1, covered.intersect(above))
            pixels[part.slices] = halved(source, axes, self.sentinel, is_categorical=self.is_categorical)

        parts = Grid(tile.shape, tuple(map(ceil_div, self.levels[level].tile_shape, factors)))
        in_lanes(fill, parts, 4 if isinstance(folder, Url) and pixels.nbytes <= _SMALL_TILE_BYTES else 1)
        return self.write(into, level, tile, pixels)

    def write(
        self, folder: Location, level: int, tile: Region, pixels: Pixels, encoder: TileEncoder = HOST_ENCODER
    ) -> TileRecord:
        if not self.has_mask:
            return self.level(level).write(folder, tile, [pixels], encoder)
        is_present = pixels != self.sentinel
        return self.level(level).write(folder, tile, [pixels * is_present, is_present * np.uint8(_PRESENT)], encoder)

    def read(self, folder: Location, level: int, region: Region) -> NDArray[Any]:
        pixels = read_back(folder, self.levels[level], region).astype(self.held_type, copy=False)
        if self.has_mask:
            pixels[read_back(folder, self.mask_of(level), region) == 0] = self.sentinel
        return pixels
