"""Finds a mosaic's tiles, makes sure that they fit together, and gives each its place."""

import math
from dataclasses import replace

import numpy as np

from tilepipe.errors import InputError, RequestError
from tilepipe.formats.crs import is_same_crs
from tilepipe.formats.file_patterns import FilePattern
from tilepipe.formats.members import (
    Choice,
    Opening,
    require_alike,
    require_same_bands,
    require_same_coordinates,
    require_same_units,
    scales_of,
    shared_items,
)
from tilepipe.formats.metadata import Affine, Georeference, Metadata
from tilepipe.formats.mosaic.index import has_gaps, packed_boxes
from tilepipe.formats.mosaic.source import MosaicSource, nodata_of, yx_of
from tilepipe.formats.source import InPlaceSource, require_level
from tilepipe.formats.tiff.file_order import natural_key
from tilepipe.formats.tiff.nodata import has_tolerance
from tilepipe.geometry.regions import Shape, format_shape
from tilepipe.storage.paths import is_zarr
from tilepipe.storage.urls import Location
from tilepipe.values import Number

# In pixels. Headers round their numbers, some to few digits.
_TOLERANCE = 0.01
_WHOLE = "the tiles of a mosaic"


def tiles_pattern(path: Location) -> FilePattern:
    if path.is_dir():
        return FilePattern(path, "*")
    if path.exists():
        raise RequestError(f"--mosaic takes a folder or a quoted pattern of tiles, but {path} is one file")
    pattern = FilePattern.of(path)
    if not pattern.text:
        path.stat()
    if pattern.axes:
        raise RequestError(f"--mosaic lays tiles side by side, so {path} cannot also name axes; use * in their place")
    return pattern


def open_mosaic(path: Location, choice: Choice, user_nodata: Number | str) -> MosaicSource:
    require_level(path, choice.level, 1)
    if is_zarr(path):
        raise RequestError(f"--mosaic takes a folder or a quoted pattern of tiles, but {path} is a Zarr store")
    pattern = tiles_pattern(path)
    if not (names := sorted(pattern.image_names(), key=lambda name: (natural_key(name), name))):
        raise InputError(f"{path} {'holds' if path.is_dir() else 'matches'} no tiles; check the path")
    opening = Opening(path, pattern, names, choice)
    tiles = iter(opening)
    first = next(tiles)
    mosaic = _Assembly(first)
    for tile in tiles:
        mosaic.add(tile)
    boxes, yx = np.array(mosaic.boxes), yx_of(first)
    boxes -= np.tile(boxes[:, :2].min(0), 2)
    size, is_gapped = tuple(boxes[:, 2:].max(0).tolist()), has_gaps(boxes)
    nodata = nodata_of(first) if len(mosaic.nodata_values) == 1 else None

    def with_sides(shape: Shape, sides: Shape) -> Shape:
        return tuple(dict(zip(yx, sides, strict=True)).get(axis, length) for axis, length in enumerate(shape))

    count, share = f"{len(names):,} tile{'s' * (len(names) > 1)}", mosaic.area / math.prod(size)
    notes = [f"taking {count}, from {names[0]} to {names[-1]}, as one image" + "; its gaps are missing" * is_gapped]
    notes += [f"its tiles lie far apart, and cover {share:.2%} of it at most"] * (share < 0.1)
    notes += ["its tiles' class tables differ, so the output will not carry them"] * mosaic.has_lost_tables
    described = first.description(
        path=path,
        shape=(shape := with_sides(first.shape, size)),
        chunk_shape=with_sides(first.chunk_shape, mosaic.chunk),
        decoded_chunk_shape=(mosaic.chunk_bytes // first.dtype.itemsize,),
        storage=f"mosaic of {count}, the first {first.storage}",
        nodata=None if nodata is None else first.nodata,
        choice={**first.choice, "mosaic": True},
        levels=(shape,),
        encoding=None,
        is_raw=not mosaic.chunk_bytes,
        has_mask=is_gapped or mosaic.has_mask or len(mosaic.nodata_values) > 1,
        has_near_nodata=nodata is not None and has_tolerance(nodata),
        unread_missing=mosaic.unread_missing,
        reading=1,
        metadata=mosaic.metadata(pattern.folder.name),
        notes=(*notes, *first.notes),
    )
    members = opening.members()
    return MosaicSource(**described, members=members, packed_boxes=packed_boxes(boxes), yx=yx, user_nodata=user_nodata)


class _Assembly:
    """What the tiles so far have in common. Their boxes are on the first one's grid."""

    def __init__(self, first: InPlaceSource) -> None:
        self._first, self._common = first, first.metadata
        self._transform, self._traits = _transform_of(first), _traits(first)
        self._left = self._top = (0, self._transform)
        self._with_units = first  # or the first tile that states any
        self.boxes: list[tuple[int, int, int, int]] = []
        self.nodata_values: set[str] = set()
        self.chunk: Shape = (1, 1)
        self.area = self.chunk_bytes = 0
        self.has_mask = False
        self.unread_missing: str | None = None
        self.add(first)

    def add(self, tile: InPlaceSource) -> None:
        transform, yx = _transform_of(tile), yx_of(tile)
        self._check_crs(tile)
        for what, value in _traits(tile).items():
            require_alike(self._first, tile, what, (self._traits[what], value), _WHOLE)
        self._check_bands(tile)
        require_same_coordinates(self._first, tile, _WHOLE)
        height, width = (tile.shape[axis] for axis in yx)
        top, left = self._place_of(tile, transform, height, width)
        self.boxes.append((top, left, top + height, left + width))
        self._top, self._left = min(self._top, (top, transform)), min(self._left, (left, transform))
        self.nodata_values.add(repr(nodata_of(tile)))
        self.chunk = max(self.chunk, tuple(tile.chunk_shape[axis] for axis in yx), key=math.prod)
        self.area, self.chunk_bytes = self.area + height * width, max(self.chunk_bytes, tile.decoded_chunk_bytes)
        self.has_mask |= tile.has_mask
        if tile.unread_missing and not self.unread_missing:
            self.unread_missing = f"{tile.unread_missing} in {tile.path.name}"
        common, its = self._common, tile.metadata
        self._common = replace(
            common,
            channels=common.channels if common.channels == its.channels else (),
            class_tables=common.class_tables if common.class_tables == its.class_tables else (),
            attributes=shared_items(common.attributes, its.attributes),
            group_attributes=shared_items(common.group_attributes, its.group_attributes),
        )

    @property
    def has_lost_tables(self) -> bool:
        return self._common.class_tables != self._first.metadata.class_tables

    def metadata(self, name: str) -> Metadata:
        (a, b, c, d, e, f), (top, topmost), (left, leftmost) = self._transform, self._top, self._left
        # The outermost tiles have the corner with all its digits.
        c, f = (a * left + b * top + c, d * left + e * top + f) if b or d else (leftmost[2], topmost[5])
        stated = self._common.georeference or Georeference()
        georeference = stated._replace(transform=(a, b, c, d, e, f), control_points=(), rpcs=None)
        return replace(self._common, name=self._common.name and name, spacings={}, georeference=georeference)

    def _check_crs(self, tile: InPlaceSource) -> None:
        wanted, found = (each.metadata.georeference or Georeference() for each in (self._first, tile))
        if wanted.wkt != found.wkt and not is_same_crs(wanted.wkt, found.wkt):
            names = [each.code or (each.wkt.split('"')[1] if each.wkt else "none") for each in (wanted, found)]
            shown = (wanted.wkt, found.wkt) if names[0] == names[1] else (names[0], names[1])
            require_alike(self._first, tile, "CRS", shown, _WHOLE)

    def _check_bands(self, tile: InPlaceSource) -> None:
        require_same_bands(self._first, tile, _WHOLE)
        if tile.metadata.palette != self._first.metadata.palette:
            raise InputError(f"{tile.path} has another colour map than {self._first.path}; {_WHOLE} must be alike")
        if not any(self._with_units.metadata.units):
            self._with_units = tile
        require_same_units(self._with_units, tile, _WHOLE)

    def _place_of(self, tile: InPlaceSource, transform: Affine, height: int, width: int) -> tuple[int, int]:
        """The row and column of its first pixel."""
        (a, b, c, d, e, f), area = self._transform, _pixel_area(self._transform)

        def in_pixels(x: float, y: float) -> tuple[float, float]:
            return (a * y - d * x) / area, (e * x - b * y) / area

        down = in_pixels(transform[1] * height, transform[4] * height)
        across = in_pixels(transform[0] * width, transform[3] * width)
        if max(math.dist(down, (height, 0)), math.dist(across, (0, width))) > _TOLERANCE:
            require_alike(self._first, tile, "pixel size", (_sizes(self._transform), _sizes(transform)), _WHOLE)
        row, column = in_pixels(transform[2] - c, transform[5] - f)
        if (error := max(abs(row - round(row)), abs(column - round(column)))) > _TOLERANCE:
            raise InputError(
                f"{tile.path} begins at ({transform[2]!r}, {transform[5]!r}), which is {error:.2f} pixels off the grid "
                f"of {self._first.path}, which begins at ({c!r}, {f!r}); "
                "resample them to one grid, as gdalwarp -tap does"
            )
        if max(abs(row), abs(column)) > 2**31:
            raise InputError(f"{tile.path} lies {max(abs(row), abs(column)):.3g} pixels away from {self._first.path}")
        return round(row), round(column)


def _transform_of(tile: InPlaceSource) -> Affine:
    transform = (tile.metadata.georeference or Georeference()).transform
    if transform is None or not all(map(math.isfinite, transform)) or not _pixel_area(transform):
        raise InputError(f"{tile.path} has no transform to say where it lies, so it is no tile of a mosaic")
    return transform


def _pixel_area(transform: Affine) -> float:
    return transform[0] * transform[4] - transform[1] * transform[3]


def _sizes(transform: Affine) -> str:
    a, b, _, d, e, _ = transform
    return f"{a!r} x {e!r}" + f", turned by {b!r} and {d!r}" * bool(b or d)


def _traits(tile: InPlaceSource) -> dict[str, object]:
    """In which all tiles must agree, as it is to be shown."""
    yx = yx_of(tile)
    return {
        "type": tile.dtype.name,
        "band count": format_shape([length for axis, length in enumerate(tile.shape) if axis not in yx]) or "1",
        "number of axes": len(tile.shape),
        "scale and offset": scales_of(tile),
        "array": tile.choice.get("array"),
    }
