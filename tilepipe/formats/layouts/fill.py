"""The fill value of a `geo` output of integers that have no nodata value.

GDAL knows the missing pixels of a Zarr only by its fill value, and hides every pixel that has it. They need one, and so
does any array of v3. Only the whole result shows which value is free, so its tiles go into a draft first.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilepipe.checkpoint.folders import DRAFT_FOLDER
from tilepipe.checkpoint.journal import TileRecord
from tilepipe.compression import parse_codec
from tilepipe.errors import RunError
from tilepipe.formats.layouts.layout import Layout
from tilepipe.geometry.regions import Region
from tilepipe.storage.urls import Location

# The values that are considered, from the type's end that is furthest from 0.
_MOST_CANDIDATES = 2**16


class Fill(NamedTuple):
    value: int | None
    dtype: str  # as stored, which is wider than the result's if that leaves no value free
    is_nodata: bool

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> "Fill | None":
        return cls(**record["fill"]) if "fill" in record else None


class Usage(NamedTuple):
    taken: NDArray[np.bool_]  # for each candidate
    has_missing: bool

    def __or__(self, other: "Usage") -> "Usage":
        return Usage(self.taken | other.taken, self.has_missing or other.has_missing)


class Draft(NamedTuple):
    """`layout` holds the tiles as the filters give them, and `true_type` is that of the result."""

    layout: Layout
    true_type: np.dtype[Any]

    @classmethod
    def of(cls, final: Layout) -> "Draft":
        quick: dict[str, Any] = {"codec": parse_codec("lz4"), "zarr_format": 3, "is_sharded": True}
        array = replace(final.levels[0], path=DRAFT_FOLDER, dtype=final.held_type, fill=final.sentinel or 0, **quick)
        return cls(replace(final, levels=(array,)), final.levels[0].dtype)

    @property
    def unused(self) -> Usage:
        """Bool is taken to use both of its values."""
        count = min(_MOST_CANDIDATES, 256**self.true_type.itemsize)
        return Usage(np.full(count, self.true_type.kind == "b"), False)

    def usage_in(self, folder: Location, tile: Region) -> Usage:
        pixels, dtype, taken = self.layout.read(folder, 0, tile).ravel(), self.true_type, self.unused.taken
        present = pixels if self.layout.sentinel is None else pixels[pixels != self.layout.sentinel]
        if dtype.kind != "b":
            bits = f"u{dtype.itemsize}"
            # The far end's bits turn the values into their distances from it.
            distances = present.astype(dtype, copy=False).view(bits) ^ np.array(_far_end(dtype), dtype).view(bits)
            taken[distances if dtype.itemsize <= 2 else distances[distances < len(taken)]] = True
        return Usage(taken, present.size < pixels.size)

    def fill_for(self, usage: Usage, zarr_format: int | None) -> Fill:
        dtype, free = self.true_type, np.flatnonzero(~usage.taken)
        if zarr_format == 2 and not usage.has_missing:
            return Fill(None, dtype.name, False)
        if not free.size and dtype.itemsize == 8:
            raise RunError(f"the result leaves no value of {dtype} free as a fill value; use --zarr-format 2")
        if not free.size:
            wider = np.dtype("u1" if dtype.kind == "b" else f"{dtype.kind}{2 * dtype.itemsize}")
            return Fill(_far_end(wider), wider.name, usage.has_missing)
        # Either end of the type is what people expect, and no mean in a pyramid can fall on it.
        distance = int(free[-1] if free[0] and free[-1] + 1 == 256**dtype.itemsize else free[0])
        return Fill(_far_end(dtype) + (distance if dtype.kind == "i" else -distance), dtype.name, usage.has_missing)

    def copy(self, final: Layout, folder: Location, tile: Region) -> TileRecord:
        held = self.layout.read(folder, 0, tile)
        pixels = held.astype(final.held_type)
        if (
            final.sentinel is not None and (held == final.sentinel).any() and final.sentinel != self.layout.sentinel
        ) or (final.nodata is None and self.layout.sentinel is not None and (held == self.layout.sentinel).any()):
            raise RunError("a tile no longer suits the output's fill value; run its command again with --overwrite")
        if final.nodata is not None:
            pixels[held == self.layout.sentinel] = final.nodata
        return final.write(folder, 0, tile, pixels)


def with_fill(layout: Layout, fill: Fill) -> Layout:
    dtype = np.dtype(fill.dtype)
    levels = tuple(replace(array, dtype=dtype, fill=fill.value) for array in layout.levels)
    return replace(layout, levels=levels, held_type=dtype, sentinel=fill.value, is_sentinel_nodata=fill.is_nodata)


def _far_end(dtype: np.dtype[Any]) -> int:
    return int(np.iinfo(dtype).max if dtype.kind == "u" else np.iinfo(dtype).min)
