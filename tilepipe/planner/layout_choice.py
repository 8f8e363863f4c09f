"""From the user's storage options and the input's kind to a layout."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tilepipe.checkpoint.folders import level_path
from tilepipe.checkpoint.run_folder import TileGrid
from tilepipe.compression import TIFF_CODECS, ZARR_CODECS, Codec, parse_codec
from tilepipe.errors import RequestError
from tilepipe.formats.arrangement import Arrangement, as_given, for_geo, for_ome, for_tiff
from tilepipe.formats.layouts.layout import Layout
from tilepipe.formats.layouts.stored_array import StoredArray
from tilepipe.formats.metadata import GEOSPATIAL, MICROSCOPY, Metadata
from tilepipe.geometry.axis_names import Names, role_of
from tilepipe.geometry.regions import Grid, Shape, ceil_div, round_up
from tilepipe.ops.missing import MissingPolicy
from tilepipe.options import JobOptions
from tilepipe.planner import tiff_choice
from tilepipe.values import Number

DEFAULT_CODEC, DEFAULT_TIFF_CODEC = "blosc-zstd", "zstd"
# Past this side an OME-Zarr image gets a pyramid unasked, and its last level is no longer than the other.
_LARGE_SIDE, _LAST_SIDE = 2048, 256
_COG_SIDE = 512  # past which validators ask for overviews
# To be written with its tile, a level this near the top may have smaller chunks, down to this side. Under three such
# levels lies less than 1% of the pixels.
_SHRUNK_LEVELS, _LEAST_CHUNK_SIDE = 3, 128
_BANDS_WITH_ALPHA = {"rgba": 4, "gray-alpha": 2}


@dataclass(frozen=True)
class LayoutChoice:
    """All that is settled before the tiles are."""

    name: str
    arrangement: Arrangement
    zarr_format: int | None  # None for a TIFF
    codec: Codec
    level_count: int
    notes: tuple[str, ...]
    seeks_fill: bool = False  # see fill.py
    tiff_tile: Shape | None = None  # along y and x, and the same in every level

    def tile_grid(self, tiles: Grid, chunk: Shape, *, is_chunk_asked: bool) -> TileGrid:
        """With the lower levels for which a tile, halved so many times, is still made of whole chunks."""
        shape, tile, inner = (list(self.arrangement.shape(each)) for each in (tiles.shape, tiles.tile_shape, chunk))
        lower = list[tuple[Shape, Shape]]()
        for level in range(1, 1 if self.seeks_fill else self.level_count):
            may_shrink = level <= _SHRUNK_LEVELS and not is_chunk_asked and not self.tiff_tile
            for axis in self.arrangement.yx:
                is_spanned, shape[axis] = tile[axis] >= shape[axis], ceil_div(shape[axis], 2)
                if is_spanned:
                    inner[axis] = inner[axis] if self.tiff_tile else min(inner[axis], shape[axis])
                    tile[axis] = round_up(shape[axis], inner[axis])
                    continue
                if tile[axis] % (2 * inner[axis]):
                    if not may_shrink or inner[axis] % 2 or inner[axis] < 2 * _LEAST_CHUNK_SIDE:
                        return TileGrid(tiles.tile_shape, chunk, tuple(lower))
                    inner[axis] //= 2
                tile[axis] //= 2
            lower.append((tuple(tile), tuple(inner)))
        return TileGrid(tiles.tile_shape, chunk, tuple(lower))

    def layout(
        self, tiles: Grid, grid: TileGrid, dtype: np.dtype[Any], missing: MissingPolicy, is_categorical: bool
    ) -> Layout:
        """`tiles` are along the input's axes."""
        arrangement, stored_type = self.arrangement, missing.true_type(dtype)
        shape, tile_shape, chunk = map(arrangement.shape, (tiles.shape, tiles.tile_shape, grid.chunk))
        fill = self.fill_value(stored_type, missing.nodata if stored_type == dtype else None)
        # GDAL reads shards only from 3.13.
        is_sharded = self.zarr_format == 3 and self.name != "geo"
        stored = partial(StoredArray, dtype=stored_type, axis_names=arrangement.names, fill=fill, codec=self.codec)
        if self.tiff_tile:
            is_sharded, is_differenced = True, tiff_choice.is_differenced(stored_type, self.codec)
            stored = partial(stored, fill=None, is_differenced=is_differenced)
        levels = []
        for level in range(self.level_count):
            levels.append(
                stored(
                    str(level) if self.tiff_tile else level_path(self.name, level),
                    shape,
                    tile_shape,
                    chunk,
                    zarr_format=self.zarr_format,
                    is_sharded=is_sharded,
                )
            )
            is_halved = [role_of(name) in ("y", "x") for name in arrangement.names]
            shape = tuple(ceil_div(length, 1 + halves) for length, halves in zip(shape, is_halved, strict=True))
            chunk = chunk if self.tiff_tile else tuple(map(min, chunk, shape))
            tile_shape = tuple(map(round_up, map(min, tile_shape, shape), chunk))
        layout = Layout(self.name, tiles, arrangement, tuple(levels), dtype, missing.nodata, is_categorical)
        return replace(layout.on_grids(grid.lower), levels_at_hand=len(grid.lower))

    def fill_value(self, dtype: np.dtype[Any], nodata: Number | None) -> Number | None:
        """GDAL takes it for nodata, and in v2 so does xarray. v3 must have one."""
        if nodata is not None:
            return nodata
        if self.zarr_format == 2 and self.name != "ome":
            return None
        if self.name != "geo" or dtype.kind == "b":
            return 0
        return math.nan if dtype.kind == "f" else int(np.iinfo(dtype).max if dtype.kind == "u" else np.iinfo(dtype).min)


def choose_layout(
    options: JobOptions,
    metadata: Metadata,
    shape: Shape,
    names: Names,
    *,
    is_named_ome: bool = False,
    is_tiff: bool = False,
) -> LayoutChoice:
    name, pyramid, domain = options.layout, options.pyramid, metadata.domain
    name = "ome" if name == "auto" and is_named_ome else name
    if name == "array" and pyramid:
        raise RequestError("a bare array has no place for a pyramid; use --layout ome or geo with --pyramid")
    is_asked = name != "auto" or pyramid
    if name == "auto":
        name = "geo" if domain == GEOSPATIAL else "ome" if domain == MICROSCOPY or pyramid else "array"
    arrangement, notes = for_geo(names) if name == "geo" else as_given(names), list[str]()
    if name == "ome":
        try:
            arrangement, notes = for_ome(names)
        except RequestError:
            if is_asked:
                raise
            name, notes = "array", [f"the axes {', '.join(names)} do not fit OME-Zarr, so the output is a bare array"]
    side = max(length for length, axis in zip(shape, names, strict=True) if role_of(axis) in ("y", "x"))
    count, large_side = 1, _LARGE_SIDE if name == "ome" else _COG_SIDE if name == "geo" and is_tiff else math.inf
    if pyramid or (pyramid is None and side > large_side):
        count += max(side > 1, (ceil_div(side, _LAST_SIDE) - 1).bit_length())
    codec = parse_codec(options.codec or (DEFAULT_TIFF_CODEC if is_tiff else DEFAULT_CODEC))
    kind, codecs = ("a TIFF", TIFF_CODECS) if is_tiff else ("a Zarr store", ZARR_CODECS)
    if codec.name not in codecs:
        raise RequestError(f"{kind} cannot have the codec {codec.name}; use one of: {', '.join(codecs)}")
    if not is_tiff:
        version = options.zarr_format or (2 if name == "geo" else 3)
        return LayoutChoice(name, arrangement, version, codec, count, tuple(notes))
    if options.zarr_format is not None:
        raise RequestError("--zarr-format is for a Zarr store, but the output is a TIFF; leave it out")
    arrangement = for_tiff(arrangement, tiff_choice.samples_axis(name, metadata, shape, names))
    tile = tiff_choice.tile_sides(
        options.chunk, [arrangement.shape(shape)[axis] for axis in arrangement.yx], is_cog=name == "geo"
    )
    return LayoutChoice(name, arrangement, None, codec, count, tuple(notes), tiff_tile=tile)


def needs_fill(
    choice: LayoutChoice, shape: Shape, metadata: Metadata, dtype: np.dtype[Any], missing: MissingPolicy
) -> bool:
    """The arguments describe the result."""
    if choice.name != "geo" or choice.tiff_tile or dtype.kind == "f":
        return False
    if missing.masked_type is None or choice.zarr_format == 3:
        return choice.zarr_format == 3 and (missing.nodata is None or missing.masked_type is not None)
    # Holes are stored as 0, so GDAL sees them through an alpha band.
    has_alpha = shape[:-2] == (_BANDS_WITH_ALPHA.get(metadata.colors or ""),)
    return not (has_alpha and missing.masked_type.name in ("uint8", "uint16"))
