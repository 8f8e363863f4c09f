"""The `array` layout: a bare, sharded Zarr v3 array in which each tile is one shard."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorstore
import xxhash
from numpy.typing import NDArray

from tilepipe.errors import RunError, first_line
from tilepipe.geometry.pixels import Number, json_number
from tilepipe.geometry.regions import Grid, Shape

_LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}


class TileRecord(NamedTuple):
    """A stored tile: its number in the grid, and the XXH3-64 of its little-endian pixels in row-major order."""

    number: int
    checksum: str
    pixels: int


@dataclass(frozen=True)
class ArrayLayout:
    tiles: Grid
    chunk: Shape
    dtype: np.dtype[Any]
    axis_names: tuple[str, ...]
    nodata: Number | None

    def metadata(self, attributes: dict[str, Any]) -> dict[str, Any]:
        """The content of zarr.json."""
        blosc = {"cname": "zstd", "clevel": 1, "shuffle": "shuffle", "typesize": self.dtype.itemsize, "blocksize": 0}
        sharding = {
            "chunk_shape": list(self.chunk),
            "codecs": [_LITTLE_ENDIAN, {"name": "blosc", "configuration": blosc}],
            "index_codecs": [_LITTLE_ENDIAN, {"name": "crc32c"}],
        }
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": list(self.tiles.shape),
            "data_type": self.dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(self.tiles.cell)}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
            "fill_value": json_number(self.dtype.type(self.nodata or 0).item()),
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
            "dimension_names": list(self.axis_names),
            "attributes": {**({} if self.nodata is None else {"nodata": json_number(self.nodata)}), **attributes},
        }

    def write_tile(self, folder: Path, index: Shape, pixels: NDArray[Any]) -> TileRecord:
        """Store one shard, atomically and durably. No metadata is written: that comes last, and means "finished"."""
        if not folder.is_dir():
            raise RunError(f"{folder} is not there; every worker must see the output under that path")
        pixels = np.ascontiguousarray(pixels, self.dtype.newbyteorder("<"))
        spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": f"{folder}/"}, "metadata": self.metadata({})}
        try:
            store = tensorstore.open(spec, open=True, assume_metadata=True).result()
            shard = store[self.tiles.region(index).slices]
            shard.write(pixels, can_reference_source_data_indefinitely=True).result()
        except (ValueError, OSError) as error:
            raise RunError(f"cannot write to {folder}: {first_line(error)}") from error
        return TileRecord(self.tiles.number(index), xxhash.xxh3_64_hexdigest(pixels.data), pixels.size)
