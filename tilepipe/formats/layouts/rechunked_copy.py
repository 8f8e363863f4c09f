"""What a run stores for its own use, in small chunks.

That is a copy of an image whose own chunks are so large that many tiles would decode each, or a reduction's result.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import xxhash
from numpy.typing import NDArray

from tilepipe.checkpoint.journal import RECHUNKED_LEVEL, TileRecord
from tilepipe.formats.layouts.levels import Level
from tilepipe.formats.layouts.read_back import read_back
from tilepipe.formats.layouts.stored_array import StoredArray
from tilepipe.formats.source import Source
from tilepipe.geometry.edges import read_extended
from tilepipe.geometry.regions import Grid, Region, Shape
from tilepipe.storage.retries import retried
from tilepipe.storage.urls import Location

RECHUNKED_FOLDER = "staged"


@dataclass(frozen=True)
class Rechunking:
    """Each tile of `array` is made of whole chunks of the input, and is copied by one task.

    It holds the part of the `image` from `start` on, which may run round the image's edge as `wrap` does.
    """

    array: StoredArray
    start: Shape
    image: Shape
    at_once: int
    number: int = RECHUNKED_LEVEL  # in the journal, where all of these are below 0
    owner: int = 0  # the output in whose run folder it lies

    @property
    def tiles(self) -> Grid:
        return self.array.tiles

    @property
    def level(self) -> Level:
        return Level(self.number, (self.array,))

    def renamed(self, key: str, owner: int) -> "Rechunking":
        """With a place of its own, which no other part or grid of the operation `key` has, in this run or a later."""
        name = xxhash.xxh3_64_hexdigest(
            repr((key, self.start, self.array.shape, self.array.tile_shape, self.array.chunk)).encode()
        )
        array = replace(self.array, path=f"{RECHUNKED_FOLDER}/{name}")
        return replace(self, array=array, number=RECHUNKED_LEVEL - 1 - int(name[:14], 16), owner=owner)

    def copy(self, source: Source, folder: Location, tile: Region) -> TileRecord:
        read = partial(read_extended, source.read, self.image, tile.shifted(self.start), "wrap", source.dtype.type(0))
        return self.level.write(folder, tile, [retried(read)])

    def read(self, folder: Location, region: Region) -> NDArray[Any]:
        """`region` lies inside the image."""
        start = [each % length for each, length in zip(region.relative_to(self.start).start, self.image, strict=True)]
        part = Region.at(start, region.shape)
        assert part.intersect(Region.whole(self.array.shape)) == part, f"{region} was not stored"
        return read_back(folder, self.array, part)
