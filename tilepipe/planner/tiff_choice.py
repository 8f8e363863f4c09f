"""What is particular to a TIFF among the choices of a layout, and what a TIFF cannot hold."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilepipe.compression import Codec
from tilepipe.errors import RequestError
from tilepipe.formats.layouts.layout import Layout
from tilepipe.formats.metadata import Metadata
from tilepipe.formats.ome_xml import PIXEL_TYPES
from tilepipe.geometry.axis_names import Names, role_of
from tilepipe.geometry.regions import Grid, Shape, ceil_div, format_shape, round_up
from tilepipe.values import whole_numbers

_TILE_SIDE, _TILE_MULTIPLE = 512, 16
# More would make a tile too large for reading one band.
_MOST_INTERLEAVED = 16
_MOST_BANDS, _MOST_SIDE = 2**16 - 1, 2**31 - 1
# The join holds the place of every tile.
_MOST_TILES = 2**24


def samples_axis(layout: str, metadata: Metadata, shape: Shape, names: Names) -> int | None:
    """Colours stay together, as viewers expect. So do a few bands that the input keeps together."""
    channels = [axis for axis, name in enumerate(names) if role_of(name) == "c"]
    if not channels or (layout == "geo" and len(shape) > 3):
        return None
    axis = max(channels, key=lambda axis: (names[axis] == "s", axis))
    if layout == "ome":
        return axis if metadata.is_rgb and shape[axis] in (3, 4) else None
    is_together = metadata.is_rgb or metadata.has_alpha or axis == len(shape) - 1
    return axis if is_together and 1 < shape[axis] <= _MOST_INTERLEAVED else None


def tile_sides(asked: object, plane: Sequence[int], *, is_cog: bool) -> Shape:
    if asked is None and is_cog:
        # Validators take a tall level that is just as wide as its tiles for one in strips.
        height, width = plane
        tall = {ceil_div(width, 2**level) for level in range(32) if ceil_div(height, 2**level) > _TILE_SIDE}
        side = next(each for each in (_TILE_SIDE, 256, 384) if each not in tall)
        return (min(side, round_up(max(plane), _TILE_MULTIPLE)),) * 2
    if asked is None:
        return tuple(min(_TILE_SIDE, round_up(length, _TILE_MULTIPLE)) for length in plane)
    sides = whole_numbers("chunk", asked)
    if len(sides) > 2 or any(side % _TILE_MULTIPLE for side in sides):
        raise RequestError(
            f"a TIFF's tiles are flat, with sides that are multiples of {_TILE_MULTIPLE}, "
            f"so --chunk cannot be {format_shape(sides)}"
        )
    return (sides[0], sides[-1])


def is_differenced(dtype: np.dtype[Any], codec: Codec) -> bool:
    """Bio-Formats refuses the predictor for floats, and older libtiff that for 64 bits."""
    return dtype.kind in "iu" and dtype.itemsize <= 4 and codec.name != "none"


def check_fits(layout: Layout) -> None:
    array, y = layout.levels[0], layout.arrangement.yx[0]
    planes, tiles = math.prod(array.shape[:y]), len(Grid(array.shape, array.chunk))
    if layout.name == "ome" and array.dtype.name not in PIXEL_TYPES:
        other = "float32" if array.dtype.kind == "f" else "float64 or a narrower integer"
        raise RequestError(
            f"OME-TIFF and its readers have no {array.dtype}; give --dtype {other}, or write a Zarr store"
        )
    if layout.has_mask and layout.name != "geo" and (layout.name == "ome" or planes > 1):
        kind = "an OME-TIFF" if layout.name == "ome" else "a TIFF of several pages"
        raise RequestError(
            f"{kind} has no place for the input's mask; "
            "mark its pixels with --out-nodata VALUE, filter them too with --nodata none, or use --layout geo"
        )
    if layout.name == "geo" and planes > _MOST_BANDS:
        raise RequestError(f"a GeoTIFF has up to {_MOST_BANDS:,} bands, not {planes:,}; write a Zarr store")
    if max(array.shape) > _MOST_SIDE or tiles > _MOST_TILES:
        raise RequestError(
            f"a TIFF has sides of up to {_MOST_SIDE:,} and up to {_MOST_TILES:,} tiles, but this would be "
            f"{format_shape(array.shape)} in {tiles:,}; write a Zarr store"
        )
