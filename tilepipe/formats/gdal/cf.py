"""What the CF conventions make of an array's attributes and coordinates."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilepipe.formats import crs
from tilepipe.formats.gdal.arrays import Array, read_array
from tilepipe.formats.metadata import (
    CLASS_ATTRIBUTES,
    GEOSPATIAL,
    RANGE_ATTRIBUTES,
    Coordinate,
    Georeference,
    Metadata,
    make_scalings,
)
from tilepipe.formats.source import Source
from tilepipe.formats.zarr.missing import MissingPixels, missing_pixels
from tilepipe.formats.zarr.nodes import Node
from tilepipe.geometry.axis_names import AxisName, cf_role, role_of
from tilepipe.geometry.pixels import as_pixel
from tilepipe.geometry.regions import Region

_HELPERS = ("coordinates", "bounds", "climatology", "grid_mapping")
# They have another place in the output, or belong to the file's own machinery.
_NOT_CARRIED = re.compile(
    r"_.*|missing_value|scale_factor|add_offset|coordinates|grid_mapping|CLASS|NAME|(DIMENSION|REFERENCE)_LIST"
    r"|DIMENSION_LABELS"
)
_OF_THE_RANGE = (*RANGE_ATTRIBUTES, "scale_factor", "add_offset")
_SAMPLE_SIDE = 512
_UNNAMED = re.compile(r"(phony_dim_|dim)\d+")

Names = tuple[str | None, ...]


class Axis(NamedTuple):
    """A dimension's coordinate variable."""

    values: NDArray[Any]  # as stored
    attributes: dict[str, Any]

    @property
    def real_values(self) -> NDArray[Any]:
        scale, offset = self.attributes.get("scale_factor", 1), self.attributes.get("add_offset", 0)
        return self.values if (scale, offset) == (1, 0) else np.asarray(self.values.astype(float) * scale + offset)


def helper_names(array: Array) -> list[str]:
    """Of the arrays that only describe this one."""
    names = (name for key in _HELPERS for name in str(array.attributes.get(key, "")).split())
    return [name[1:] if name.startswith("/") else array.name[: array.name.rfind("/") + 1] + name for name in names]


def axis_of(dataset: int, arrays: Mapping[str, Array], array: Array, axis: int) -> Axis | None:
    """From the array's own group, or the nearest above it."""
    groups, shape = array.name.split("/")[:-1], array.shape[axis : axis + 1]
    for depth in reversed(range(len(groups) + 1)):
        found = arrays.get("/".join([*groups[:depth], array.dimensions[axis]]))
        if found and found.shape == shape and found.dtype is not None and found.dtype.kind in "iuf" and shape[0]:
            read_array(dataset, found.name, Region.whole(shape), values := np.empty(shape, found.dtype))
            return Axis(values, found.attributes)
    return None


def axis_names(array: Array, axes: Sequence[Axis | None]) -> Names:
    """A dimension that is x or y under another name is given that one. Others keep theirs, with their role."""
    names = [
        None if _UNNAMED.fullmatch(name) or array.dimensions.count(name) > 1 else name for name in array.dimensions
    ]
    told = [cf_role(axis.attributes) if axis else None for axis in axes]
    for place, (name, role) in enumerate(zip(names, told, strict=True)):
        others = [role_of(each or "") for each in (*names[:place], *names[place + 1 :])]
        if name is None or role is None or role in others:
            continue
        if role in "yx" and role_of(name) is None:
            names[place] = role
        # Beside a latitude, "height" is no y. In a vertical section, it is all that there is for y.
        elif role in "zt" and role_of(name) != role and place < len(names) - 2:
            names[place] = AxisName.playing(name, role)
    return tuple(names)


def pixel_type(stored: np.dtype[Any], attributes: Mapping[str, Any]) -> np.dtype[Any]:
    kind = {"true": "u", "false": "i"}.get(str(attributes.get("_Unsigned")).lower())
    return np.dtype(f"{kind}{stored.itemsize}") if kind and stored.kind in "iu" else stored


def missing_values(array: Array, source: Source, default: float | None) -> MissingPixels:
    """`default` is the fill value of a variable that names none."""
    dtype, stated = source.dtype, (array.attributes.get(key, []) for key in ("_FillValue", "missing_value"))
    numbers = [_number(each) for value in stated for each in (value if isinstance(value, list) else [value])]
    # Under _Unsigned, the attributes are signed too.
    span = 256**dtype.itemsize if dtype.kind == "u" and "_Unsigned" in array.attributes else 0
    pixels = [as_pixel(each + span if each < 0 else each, dtype) for each in numbers if each is not None]
    if all(each is None for each in pixels) and default is not None:
        pixels = [as_pixel(default, dtype)]
    attributes = {key: array.attributes[key] for key in _OF_THE_RANGE if key in array.attributes}
    attributes["missing_value"] = [each.item() for each in pixels if each is not None]

    def sample() -> NDArray[Any]:
        sides = [*(1 for _ in source.shape[2:]), *(min(length, _SAMPLE_SIDE) for length in source.shape[-2:])]
        start = [(length - side) // 2 for length, side in zip(source.shape, sides, strict=True)]
        region = Region(tuple(start), tuple(map(sum, zip(start, sides, strict=True))))
        return source.read(region) if all(source.shape) else np.empty(0, dtype)

    # xarray writes the same attributes to both formats, and leaves the same ranges stale.
    as_zarr = Node(source.path, {"zarr_format": 2}, attributes)
    return missing_pixels(as_zarr, source, sample, is_ome=False, has_range=True)


def placed(
    path: Path, stated: Georeference | None, names: Names, axes: Sequence[Axis | None], *, is_bottom_up: bool
) -> tuple[Metadata, bool]:
    """With whether the rows must be turned over to fit. `is_bottom_up` is for a file that has no y coordinate.

    `stated` is by GDAL, which takes the last two axes for y and x, and the first row for the northernmost.
    """
    roles, georeference, is_flipped = [role_of(name or "") for name in names], stated or Georeference(), False
    y, x = (axes[roles.index(role)] if role in roles else None for role in "yx")
    if (transform := georeference.transform) and roles[-2:] == ["y", "x"]:
        down, across = (axis and _in_units_of(georeference.wkt, axis) for axis in (y, x))
        is_flipped = is_bottom_up if down is None or len(down) < 2 else bool((down[-1] - down[0]) * transform[4] < 0)
        down = down[::-1] if is_flipped and down is not None else down
        # xarray leaves a stated transform as it was when it cuts an array.
        fits = _lie_on(down, *transform[4:6]) and _lie_on(across, *transform[0:3:2])
        transform = transform if fits or georeference.is_rotated else None
    if transform is None or roles[-2:] != ["y", "x"]:
        rows, columns = (axis and _line(axis, georeference.wkt) for axis in (y, x))
        transform, is_flipped = (columns[0], 0.0, columns[1], 0.0, *rows) if rows and columns else None, False
    georeference = georeference._replace(transform=transform)
    coordinates = tuple(
        Coordinate(str(name), (str(name),), path, _carried(axis.attributes), tuple(axis.real_values.tolist()))
        for name, role, axis in zip(names, roles, axes, strict=True)
        if name and axis and not (georeference.transform and role in ("y", "x"))
    )
    domain = GEOSPATIAL if any(georeference) or (y and x) else None
    return Metadata(
        domain, georeference=georeference if any(georeference) else None, coordinates=coordinates
    ), is_flipped


def described(metadata: Metadata, array: Array, of_file: Mapping[str, Any]) -> Metadata:
    attributes = array.attributes
    return replace(
        metadata,
        scalings=make_scalings([attributes.get("scale_factor", 1)], [attributes.get("add_offset", 0)]),
        attributes=_carried(attributes),
        group_attributes=_carried(of_file),
        labels=None if attributes.keys().isdisjoint(CLASS_ATTRIBUTES) else {},
    )


def _in_units_of(wkt: str | None, axis: Axis) -> NDArray[np.float64]:
    factor = crs.factor_into(wkt, axis.attributes.get("units")) if wkt else 1
    return np.asarray(axis.real_values.astype(float) * factor)


def _lie_on(values: NDArray[np.float64] | None, step: float, edge: float) -> bool:
    """Each within its pixel. GDAL moves longitudes beyond 180 by a whole turn."""
    if values is None:
        return True
    errors = values - (edge + step * (np.arange(len(values)) + 0.5))
    return any(np.abs(errors - turn).max() < abs(step) / 2 for turn in (0, 360))


def _line(axis: Axis, wkt: str | None) -> tuple[float, float] | None:
    """The step and the first edge of evenly spaced values, in the unit of the CRS."""
    stored = axis.real_values
    if len(stored) < 2 or not (step := (float(stored[-1]) - float(stored[0])) / (len(stored) - 1)):
        return None
    rounding = 2 * np.spacing(np.abs(stored).max()) if stored.dtype.kind == "f" else 0
    if not np.abs(float(stored[0]) + step * np.arange(len(stored)) - stored).max() <= 1e-3 * abs(step) + rounding:
        return None
    first, *_, last = _in_units_of(wkt, axis).tolist()
    step = (last - first) / (len(stored) - 1)
    return step, first - step / 2


def _number(value: Any) -> Any:
    """Some writers give theirs as text."""
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return None


def _carried(attributes: Mapping[str, Any]) -> dict[str, Any]:
    def fits_json(value: Any) -> bool:
        return all(map(fits_json, value)) if isinstance(value, list) else isinstance(value, str) or math.isfinite(value)

    return {key: value for key, value in attributes.items() if not _NOT_CARRIED.fullmatch(key) and fits_json(value)}
