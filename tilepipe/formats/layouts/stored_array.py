"""One Zarr array of an output. Its chunks are written without its metadata, which comes last.

A TIFF's tiles wait in such an array too, as the chunks of its shards.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilepipe.checkpoint.folders import Documents, joined
from tilepipe.compression import LITTLE_ENDIAN, Codec
from tilepipe.geometry.axis_names import role_of
from tilepipe.geometry.pixels import json_number
from tilepipe.geometry.regions import Grid, Region, Shape
from tilepipe.values import Number

# The start and the length, in a shard's index, of a chunk that is not stored.
LEFT_OUT = 2**64 - 1


@dataclass(frozen=True)
class StoredArray:
    path: str  # in the store
    shape: Shape
    tile_shape: Shape  # what one task writes: a shard, or else whole chunks
    chunk: Shape
    dtype: np.dtype[Any]
    axis_names: tuple[str, ...]
    fill: Number | None  # None only in v2 and TIFF, where every chunk is then stored
    zarr_format: int | None  # None for TIFF
    is_sharded: bool
    codec: Codec
    # TIFF's predictor 2: each integer less the one before it along x in its chunk, which wraps around.
    is_differenced: bool = False
    is_packed: bool = False  # as TIFF's masks are: a bit for each pixel, the first in a byte's highest

    @property
    def is_tiff(self) -> bool:
        return self.zarr_format is None

    @property
    def x_axis(self) -> int:
        return list(map(role_of, self.axis_names)).index("x")

    @property
    def tiles(self) -> Grid:
        return Grid(self.shape, self.tile_shape)

    def keys(self, region: Region) -> list[str]:
        """The paths in the store of the files that hold `region`."""
        return [joined(self._key_prefix, *map(str, index)) for index in self.files.touched_by(region)]

    def tile_of(self, key: str) -> int | None:
        """The number of the tile that a file belongs to, if it is this array's."""
        parts, count = key.split("/"), len(self.shape)
        if len(parts) < count or "/".join(parts[:-count]) != self._key_prefix:
            return None
        if not all(part.isdecimal() for part in parts[-count:]):
            return None
        return self.tiles.number_at(self.files.region(list(map(int, parts[-count:]))).start)

    def documents(self, attributes: Mapping[str, Any]) -> Documents:
        if self.zarr_format == 3:
            return {joined(self.path, "zarr.json"): {**self._metadata(), "attributes": attributes}}
        attributes = {"_ARRAY_DIMENSIONS": self.axis_names, **attributes}
        return {joined(self.path, ".zarray"): self._metadata(), joined(self.path, ".zattrs"): attributes}

    @property
    def files(self) -> Grid:
        return Grid(self.shape, self.tile_shape if self.is_sharded else self.chunk)

    @property
    def _key_prefix(self) -> str:
        return joined(self.path, "c" * (self.zarr_format == 3))

    def _metadata(self) -> dict[str, Any]:
        fill = None if self.fill is None else json_number(self.dtype.type(self.fill).item())
        if self.zarr_format == 2:
            return {
                "zarr_format": 2,
                "shape": list(self.shape),
                "chunks": list(self.chunk),
                "dtype": self.dtype.newbyteorder("<").str,
                "compressor": self.codec.in_v2(),
                "filters": None,
                "fill_value": fill,
                "order": "C",
                "dimension_separator": "/",
            }
        codecs, grid = self.codec.in_v3(self.dtype.itemsize), self.chunk
        if self.is_sharded:
            index = [LITTLE_ENDIAN, {"name": "crc32c"}]
            sharding = {"chunk_shape": list(self.chunk), "codecs": codecs, "index_codecs": index}
            codecs, grid = [{"name": "sharding_indexed", "configuration": sharding}], self.tile_shape
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": list(self.shape),
            "data_type": self.dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(grid)}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
            "fill_value": fill,
            "codecs": codecs,
            "dimension_names": list(self.axis_names),
        }


def group_documents(path: str, zarr_format: int | None, attributes: Mapping[str, Any]) -> Documents:
    if zarr_format == 3:
        return {joined(path, "zarr.json"): {"zarr_format": 3, "node_type": "group", "attributes": attributes}}
    return {joined(path, ".zgroup"): {"zarr_format": 2}, joined(path, ".zattrs"): dict(attributes)}
