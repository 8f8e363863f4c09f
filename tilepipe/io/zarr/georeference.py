"""An array's place on the map, by the conventions of CF and rioxarray, of GDAL, or of GeoZarr."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tilepipe.geometry.axis_names import role_of
from tilepipe.io.metadata import Affine, ControlPoint, Coordinate, Georeference
from tilepipe.io.source import noting_failure
from tilepipe.io.zarr.conventions import mapping_name
from tilepipe.io.zarr.nodes import group_attributes, open_node, sibling

_MAPPING_KEYS = ("crs_wkt", "spatial_ref", "GeoTransform", "gcps", "rpcs", "_ARRAY_DIMENSIONS", "coordinates")


class _Line(NamedTuple):
    """Evenly spaced pixels along one axis."""

    step: float
    edge: float


def georeference_of(
    folder: Path, array: Any, coordinates: tuple[Coordinate, ...], notes: list[str]
) -> Georeference | None:
    attributes: dict[str, Any] = {**group_attributes(folder), **array.attrs.asdict()}
    mapping = sibling(folder, mapping_name(array))
    described: dict[str, Any] = {} if mapping is None else mapping.attrs.asdict()
    wkt = None
    with noting_failure("CRS", notes):
        wkt = _wkt(attributes, described)
    points, rpcs = (_json(described.get(key)) for key in ("gcps", "rpcs"))
    place = Georeference(
        wkt=wkt,
        code=attributes.get("proj:code"),
        transform=_transform(_stated_transform(attributes, described), coordinates),
        control_points=tuple(map(_control_point, points["features"] if points else ())),
        rpcs=rpcs,
        grid_mapping={key: value for key, value in described.items() if key not in _MAPPING_KEYS},
    )
    return place if any(place) else None


def _wkt(attributes: Mapping[str, Any], mapping: Mapping[str, Any]) -> str | None:
    wkt = mapping.get("crs_wkt") or mapping.get("spatial_ref") or attributes.get("proj:wkt2")
    wkt = wkt or attributes.get("_CRS", {}).get("wkt")
    if wkt is None and (
        given := attributes.get("proj:code") or attributes.get("proj:projjson") or attributes.get("crs")
    ):
        import rasterio

        with rasterio.Env():  # which keeps GDAL from printing its errors
            wkt = rasterio.CRS.from_user_input(given).to_wkt(version="WKT2_2019")
    return None if wkt is None else str(wkt)


def _stated_transform(attributes: Mapping[str, Any], mapping: Mapping[str, Any]) -> Affine | None:
    if "GeoTransform" in mapping:
        c, a, b, f, d, e = map(float, mapping["GeoTransform"].split())
        return a, b, c, d, e, f
    if not attributes.get("spatial:transform"):
        return None
    a, b, c, d, e, f = map(float, attributes["spatial:transform"][:6])
    shift = 0.5 if attributes.get("spatial:registration") == "node" else 0
    return a, b, c - shift * (a + b), d, e, f - shift * (d + e)


def _transform(stated: Affine | None, coordinates: tuple[Coordinate, ...]) -> Affine | None:
    """Coordinates overrule a stated transform, which xarray leaves as it was when it cuts an array."""
    paths = {role_of(each.name): each.path for each in coordinates if each.dimensions == (each.name,)}
    if not paths.keys() >= {"x", "y"}:
        return stated
    across = _line(open_node(paths["x"]), stated and _Line(stated[0], stated[2]))
    down = _line(open_node(paths["y"]), stated and _Line(stated[4], stated[5]))
    return (across.step, 0.0, across.edge, 0.0, down.step, down.edge) if across and down else None


def _line(coordinate: Any, stated: _Line | None) -> _Line | None:
    """The stated one, which has all its digits, if the values lie on it."""
    stored = coordinate[...]
    if stored.dtype.kind not in "iuf":
        return stated
    values = stored.astype(float) * coordinate.attrs.get("scale_factor", 1) + coordinate.attrs.get("add_offset", 0)
    step = float(values[-1] - values[0]) / (len(values) - 1) if len(values) > 1 else stated.step if stated else 0
    rounding = 2 * np.spacing(np.abs(stored).max()) if stored.dtype.kind == "f" else 0
    for line in stated, _Line(step, float(values[0]) - step / 2):
        if line and line.step:
            middles = line.edge + line.step * (np.arange(len(values)) + 0.5)
            if np.abs(middles - values).max() <= 1e-3 * abs(line.step) + rounding:
                return line
    return None


def _json(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def _control_point(feature: Mapping[str, Any]) -> ControlPoint:
    x, y, z = (*feature["geometry"]["coordinates"], 0)[:3]
    return ControlPoint(feature["properties"]["row"], feature["properties"]["col"], x, y, z or 0)
