"""What the conventions of xarray, CF, GDAL and GeoZarr say of an array."""

import base64
import json
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from tilepipe.geometry.axis_names import role_of
from tilepipe.geometry.pixels import Number, as_number
from tilepipe.io.metadata import (
    OWN_ATTRIBUTE,
    Affine,
    Channel,
    ControlPoint,
    Coordinate,
    Georeference,
    Metadata,
    make_scalings,
)
from tilepipe.io.opening import is_zarr

NODATA_KEYS = ("nodata", "missing_value", "_FillValue")
# They are written anew, or describe the old pixels.
_NOT_COPIED = {
    *NODATA_KEYS,
    *("_ARRAY_DIMENSIONS", "_CRS", "coordinates", "grid_mapping", "zarr_conventions", "tilepipe", OWN_ATTRIBUTE),
    *("scale_factor", "add_offset", "scales", "offsets", "actual_range", "COLOR_INTERPRETATION"),
}
_MAPPING_KEYS = ("crs_wkt", "spatial_ref", "GeoTransform", "gcps", "rpcs", "_ARRAY_DIMENSIONS", "coordinates")


def dimension_names(array: Any) -> tuple[str | None, ...]:
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    is_whole = isinstance(names, list | tuple) and len(names) == array.ndim
    return tuple(name if isinstance(name, str) else None for name in names) if is_whole else (None,) * array.ndim  # type: ignore[union-attr]


def helper_names(array: Any) -> list[str]:
    """The arrays beside it that it names as its coordinates or their bounds."""
    return [name for key in ("coordinates", "bounds") for name in str(array.attrs.get(key, "")).split()]


def declared_nodata(array: Any, is_ome: bool) -> tuple[Number | None, str | None]:
    """The declared value, or what is wrong with it.

    Zarr's own fill value stands for unwritten chunks. Only xarray's v2 convention makes it mean "missing"; OME-Zarr
    borrows xarray's attribute for axis names, but its zeros are real.
    """
    attributes = array.attrs.asdict()
    declared = next((attributes[key] for key in NODATA_KEYS if key in attributes), None)
    if declared is None and array.metadata.zarr_format == 2 and "_ARRAY_DIMENSIONS" in attributes and not is_ome:
        declared = array.fill_value
    if isinstance(declared, list) and len(declared) == 1:
        (declared,) = declared
    try:
        if isinstance(declared, str) and declared.endswith("="):
            (declared,) = struct.unpack("<d", base64.b64decode(declared))  # how xarray writes a float in v3
        return None if declared is None else as_number("nodata", declared), None
    except (ValueError, struct.error):
        return None, f"the nodata value {declared!r}"


def attribute_metadata(array: Any) -> Metadata:
    attributes = {
        key: value for key, value in array.attrs.asdict().items() if not key.startswith(("proj:", "spatial:"))
    }
    scales = np.ravel(attributes.get("scales", attributes.get("scale_factor", 1)))
    offsets = np.ravel(attributes.get("offsets", attributes.get("add_offset", 0)))
    # rioxarray lists the bands' names there.
    names = attributes.pop("long_name") if isinstance(attributes.get("long_name"), list) else ()
    return Metadata(
        channels=tuple(Channel(name or None) for name in names),
        scalings=make_scalings(*(each.tolist() for each in np.broadcast_arrays(scales, offsets))),
        attributes={key: value for key, value in attributes.items() if key not in _NOT_COPIED},
    )


def coordinates_of(folder: Path, array: Any) -> tuple[Coordinate, ...]:
    own, found = dict(zip(dimension_names(array), array.shape, strict=True)), []
    for name in dict.fromkeys([*filter(None, own), *helper_names(array)]):
        other = _sibling(folder, name)
        if other is None or name in (folder.name, _mapping_name(array)):
            continue
        dimensions = dimension_names(other)
        if all(each and own.get(each) == length for each, length in zip(dimensions, other.shape, strict=True)):
            found.append(Coordinate(name, tuple(map(str, dimensions)), folder.parent / name))
    return tuple(found)


def mapping_folders(folder: Path, array: Any) -> list[Path]:
    """That of its grid mapping, if it has one."""
    return [folder.parent / name] if _is_beside(folder, name := _mapping_name(array)) else []


def georeference_of(folder: Path, array: Any) -> Georeference | None:
    group = zarr.open(folder.parent, mode="r").attrs.asdict() if is_zarr(folder.parent) else {}
    attributes: dict[str, Any] = {**group, **array.attrs.asdict()}
    mapping = _sibling(folder, _mapping_name(array))
    described: dict[str, Any] = {} if mapping is None else mapping.attrs.asdict()
    wkt = described.get("crs_wkt") or described.get("spatial_ref") or attributes.get("proj:wkt2")
    wkt, code = wkt or attributes.get("_CRS", {}).get("wkt"), attributes.get("proj:code")
    if wkt is None and (given := code or attributes.get("proj:projjson") or attributes.get("crs")):
        from rasterio.crs import CRS

        wkt = CRS.from_user_input(given).to_wkt(version="WKT2_2019")
    points, rpcs = (_json(described.get(key)) for key in ("gcps", "rpcs"))
    place = Georeference(
        wkt=wkt,
        code=code,
        transform=_transform(folder, array, attributes, described),
        control_points=tuple(map(_control_point, points["features"] if points else ())),
        rpcs=rpcs,
        grid_mapping={key: value for key, value in described.items() if key not in _MAPPING_KEYS},
    )
    return place if any(place) else None


def _transform(folder: Path, array: Any, attributes: Mapping[str, Any], mapping: Mapping[str, Any]) -> Affine | None:
    """Coordinates overrule a stated transform, which xarray leaves as it was when it cuts an array."""
    stated: Any = attributes.get("spatial:transform")
    if "GeoTransform" in mapping:
        c, a, b, f, d, e = map(float, mapping["GeoTransform"].split())
        stated = a, b, c, d, e, f
    elif stated and attributes.get("spatial:registration") == "node":
        a, b, c, d, e, f = stated[:6]
        stated = a, b, c - (a + b) / 2, d, e, f - (d + e) / 2
    names = {role_of(name): name for name in dimension_names(array) if name}
    arrays = [_sibling(folder, names.get(role)) for role in "xy"]
    if any(each is None or each.ndim != 1 or each.dtype.kind not in "iuf" for each in arrays):
        return stated and tuple(map(float, stated[:6]))  # type: ignore[no-any-return]
    lines = []
    for each, known in zip(arrays, [stated[0:3:2], stated[4:6]] if stated else [None, None], strict=True):
        values = each[...]
        step = (float(values[-1]) - float(values[0])) / (len(values) - 1) if len(values) > 1 else known and known[0]
        fitted = (step, float(values[0]) - step / 2) if step else None
        lines.append(next((line for line in (known, fitted) if line and _lies_on(values, *line)), None))
    across, down = lines
    return (across[0], 0.0, across[1], 0.0, down[0], down[1]) if across and down else None


def _lies_on(values: Any, step: float, edge: float) -> bool:
    rounding = 2 * np.spacing(np.abs(values).max()) if values.dtype.kind == "f" else 0
    return bool(np.abs(edge + step * (np.arange(len(values)) + 0.5) - values).max() <= 1e-3 * abs(step) + rounding)


def _mapping_name(array: Any) -> str:
    return str(array.attrs.get("grid_mapping", "spatial_ref"))


def _is_beside(folder: Path, name: str) -> bool:
    return "/" not in name and not name.startswith(".") and is_zarr(folder.parent) and is_zarr(folder.parent / name)


def _sibling(folder: Path, name: str | None) -> Any:
    if not name or not _is_beside(folder, name):
        return None
    node = zarr.open(folder.parent / name, mode="r")
    return node if isinstance(node, zarr.Array) else None


def _json(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def _control_point(feature: Mapping[str, Any]) -> ControlPoint:
    x, y, z = (*feature["geometry"]["coordinates"], 0)[:3]
    return ControlPoint(feature["properties"]["row"], feature["properties"]["col"], x, y, z or 0)
