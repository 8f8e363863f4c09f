"""The size of an image's pixels, as the lengths that a slope or a distance needs."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilepipe.errors import RequestError
from tilepipe.formats.metadata import Affine, Georeference, Metadata
from tilepipe.geometry.axis_names import role_of
from tilepipe.geometry.regions import Shape
from tilepipe.geometry.units import METERS
from tilepipe.graph.scene import Ground

Sizes = tuple[float | None, ...]

_WGS84 = 6378137.0, 298.257223563
# How far one size in metres may be off, anywhere in an image whose pixels are angles.
_TOLERANCE = 0.01
# With no CRS, a grid that fits the globe and is finer than this may well be in degrees.
_LIKELY_DEGREES = 0.02
# Every job asks, so the WKT is not worth loading GDAL for.
_NUMBER = r"\s*([\d.eE+-]+)"
_ELLIPSOID = re.compile(rf'(?:ELLIPSOID|SPHEROID)\["[^"]*",{_NUMBER},{_NUMBER}')
_ANGLE_UNIT = re.compile(rf'(?:AXIS\[.*?ANGLE|\b)UNIT\["[^"]*",{_NUMBER}', re.DOTALL)
# The last one before any vertical CRS is that of x and y.
_LENGTH_UNIT = re.compile(rf'UNIT\["[^"]*",{_NUMBER}')


def pixel_sizes(metadata: Metadata, shape: Shape, axis_names: Sequence[str]) -> Sizes:
    """Along z, y and x, in the unit of x, or in metres for a geographic CRS. None for what is unknown.

    `axis_names` are the final ones, and `metadata` has been fitted to them.
    """
    if any(abs(scaling.scale) != 1 for scaling in metadata.scalings):
        return None, None, None  # a function sees the stored values, and would take them for lengths in the same unit
    roles = list(map(role_of, axis_names))
    y, x = roles.index("y"), roles.index("x")
    georeference = metadata.georeference
    if georeference is not None and georeference.transform is not None:
        says_degrees = not georeference.wkt and _is_latitude(metadata, axis_names[y])
        return None, *ground_sizes(georeference, shape[y], shape[x], says_degrees=says_degrees)
    z = roles.index("z") if "z" in roles else roles.index(None) if roles.count(None) == 1 else None
    spacings = (None if axis is None else metadata.spacings.get(axis) for axis in (z, y, x))
    return in_one_unit([spacing and (spacing.step, spacing.unit) for spacing in spacings])


def _is_latitude(metadata: Metadata, name: str) -> bool:
    """By the name of the y axis, or by what CF's attributes say of its coordinate."""
    words = [name]
    for coordinate in metadata.coordinates:
        if role_of(coordinate.name) == "y":
            words += [coordinate.name, *(coordinate.attributes.get(key, "") for key in ("units", "standard_name"))]
    return any(str(word).lower().startswith(("lat", "grid_lat", "degree")) for word in words)


def in_one_unit(steps: Sequence[tuple[float, str | None] | None]) -> Sizes:
    """In the unit of the last that is known. None for those that cannot be given in it."""
    wanted = next((step[1] for step in reversed(steps) if step), None)

    def converted(step: float, unit: str | None) -> float | None:
        if unit == wanted:
            return abs(step)
        if unit in METERS and wanted in METERS:
            return float(f"{abs(step) * METERS[unit] / METERS[wanted]:.15g}")
        return None

    return tuple(converted(*step) if step else None for step in steps)


def ground_sizes(georeference: Georeference, rows: int, columns: int, *, says_degrees: bool = False) -> Sizes:
    """A pixel's height and width under the transform of `georeference`. `says_degrees` stands in for a CRS."""
    assert georeference.transform is not None
    a, b, c, d, e, f = georeference.transform
    corners = [(c + a * column + b * row, f + d * column + e * row) for row in (0, rows) for column in (0, columns)]
    sizes, wkt = (math.hypot(b, e), math.hypot(a, d)), (georeference.wkt or "").upper()
    if not all(0 < size < math.inf for size in sizes):
        return None, None
    if is_geographic(georeference) or (says_degrees and not wkt):
        return _in_meters(georeference.transform, [y for _, y in corners], wkt)
    fits_the_globe = all(abs(x) <= 361 and abs(y) <= 91 for x, y in corners)
    return (None, None) if not wkt and fits_the_globe and max(sizes) < _LIKELY_DEGREES else sizes


def is_geographic(georeference: Georeference) -> bool:
    if wkt := (georeference.wkt or "").upper():
        return not re.search(r"PROJCR?S\[", wkt) and bool(_ELLIPSOID.search(wkt))
    return str((georeference.grid_mapping or {}).get("grid_mapping_name")).endswith("latitude_longitude")


def _meters_a_unit(wkt: str, latitudes: Any) -> tuple[Any, Any]:
    """Of the CRS's angles, towards the east and the north."""
    ellipsoid, radians = _ELLIPSOID.search(wkt), _radians(wkt)
    radius, inverse_flattening = map(float, ellipsoid.groups()) if ellipsoid else _WGS84
    squared_eccentricity = (2 - 1 / inverse_flattening) / inverse_flattening if inverse_flattening else 0
    factor = 1 - squared_eccentricity * np.sin(latitudes * radians) ** 2
    east = radians * radius * np.abs(np.cos(latitudes * radians)) / np.sqrt(factor)
    return east, radians * radius * (1 - squared_eccentricity) / factor**1.5


def _radians(wkt: str) -> float:
    return float(unit[1]) if (unit := _ANGLE_UNIT.search(wkt)) else math.radians(1)


def _in_meters(transform: Affine, latitudes: Sequence[float], wkt: str) -> Sizes:
    """At the middle latitude, if that serves for all of them."""
    a, b, _, d, e, _ = transform

    def at(latitude: float) -> tuple[float, float]:
        east, north = _meters_a_unit(wkt, latitude)
        return math.hypot(b * east, e * north), math.hypot(a * east, d * north)

    south, north = min(latitudes), max(latitudes)
    if max(-south, north) * _radians(wkt) > math.pi / 2:
        return None, None
    middle, nearest_equator = at((south + north) / 2), min(max(south, 0), north)
    for latitude in south, north, nearest_equator:
        if any(abs(size - true) > _TOLERANCE * true for size, true in zip(middle, at(latitude), strict=True)):
            return None, None
    # Rounded, since a job's identity must not follow the last place of one machine's cosine.
    return tuple(float(f"{size:.6g}") for size in middle)


def axis_lengths(metadata: Metadata, shape: Shape, axis_names: Sequence[str]) -> dict[int, tuple[float, str | None]]:
    """A pixel's size along each axis that has just one, with its unit."""
    lengths = {axis: (abs(each.step), each.unit) for axis, each in metadata.spacings.items()}
    y, x = map(list(map(role_of, axis_names)).index, "yx")
    if (georeference := metadata.georeference) is None or georeference.transform is None:
        return lengths
    says_degrees = not georeference.wkt and _is_latitude(metadata, axis_names[y])
    units = _LENGTH_UNIT.findall(re.split(r"VERT_?CR?S\[|TARGETCRS\[", (georeference.wkt or "").upper())[0])
    meters = 1.0 if says_degrees or is_geographic(georeference) else float(units[-1]) if units else None
    for axis, size in zip(
        (y, x), ground_sizes(georeference, shape[y], shape[x], says_degrees=says_degrees), strict=True
    ):
        lengths.pop(axis, None)
        lengths |= {axis: (size * meters, "meter")} if size and meters else {}
    return lengths


def ground_steps(metadata: Metadata, shape: Shape, axis_names: Sequence[str]) -> Ground:
    """In the unit of the CRS, or row by row in metres for a geographic one. Without a map, north is up."""
    y, x = map(list(map(role_of, axis_names)).index, "yx")
    if (georeference := metadata.georeference) is None or georeference.transform is None:
        height, width = in_one_unit([(each := metadata.spacings.get(axis)) and each[:2] for axis in (y, x)])
        if height is None or width is None or _is_latitude(metadata, axis_names[y]):
            raise RequestError("the size of a cell is unknown; give it with --spacing, as in --spacing y=30m,x=30m")
        return width, 0.0, 0.0, -height
    a, b, _, d, e, f = georeference.transform
    if not is_geographic(georeference) and not (not georeference.wkt and _is_latitude(metadata, axis_names[y])):
        if None in ground_sizes(georeference, shape[y], shape[x]) or not a * e - b * d:
            raise RequestError("the image has no CRS, and its cells may be in degrees or have no size; give it a CRS")
        return a, b, d, e
    if d or not a * e:
        raise RequestError("the rows of this grid in degrees do not follow the parallels; project it first")
    east, north = _meters_a_unit((georeference.wkt or "").upper(), f + e * (np.arange(shape[y]) + 0.5))
    return a * east, b * east, 0.0, e * north
