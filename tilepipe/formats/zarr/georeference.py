"""An array's georeference, by the conventions of CF and rioxarray, of GDAL, of GeoZarr or of STAC."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilepipe.formats import crs
from tilepipe.formats.metadata import Affine, ControlPoint, Coordinate, Georeference
from tilepipe.formats.source import noting_failure
from tilepipe.formats.zarr import gdal
from tilepipe.formats.zarr.chunks import zarr_array
from tilepipe.formats.zarr.conventions import mapping_name
from tilepipe.formats.zarr.geozarr import first_of, inherited, stated_transform
from tilepipe.formats.zarr.nodes import Node, open_node
from tilepipe.geometry.axis_names import role_of

_MAPPING_KEYS = ("crs_wkt", "spatial_ref", "GeoTransform", "gcps", "rpcs", "_ARRAY_DIMENSIONS", "coordinates")
# Each overrules those after it. The first four hold WKT.
_CRS_KEYS = (
    "crs_wkt",
    "spatial_ref",
    "proj:wkt2",
    "_CRS",
    "proj:code",
    "proj:projjson",
    "crs",
    "proj:epsg",
    "epsg_code",
)
_FALSE_ORIGIN = {"x": "false_easting", "y": "false_northing"}


class _Line(NamedTuple):
    """Evenly spaced pixels along one axis."""

    step: float
    edge: float


def georeference_of(
    array: Node, names: tuple[str | None, ...], coordinates: tuple[Coordinate, ...], notes: list[str]
) -> tuple[Georeference | None, tuple[Coordinate, ...]]:
    """With the coordinates, each with its factor. `names` are those of the array's axes."""
    mapping, layers = array.sibling(mapping_name(array)), inherited(array)
    described = dict(mapping.attributes) if mapping else {}
    axes = {role_of(each.name): each for each in coordinates if each.dimensions == (each.name,)}
    axes = {role: each for role, each in axes.items() if role in ("x", "y")}
    units = {role: each.attributes.get("units") for role, each in axes.items()}
    wkt = code = None
    with noting_failure("CRS", notes):
        # A grid mapping that the array does not name is its group's.
        is_named = "grid_mapping" in array.attributes
        wkt, code = _crs([described, *layers] if is_named else [layers[0], described, *layers[1:]])
        if wkt is None and "grid_mapping_name" in described:
            for role, key in _FALSE_ORIGIN.items():
                if key in described:  # which is in the coordinate's unit
                    described[key] = float(described[key]) * (crs.meters_in(units.get(role)) or 1)
            wkt = crs.wkt_of_parameters(_parameters(described))
    stated = geotransform(described) or stated_transform(array, names)
    points = tuple(map(_control_point, (_json(described.get("gcps")) or {}).get("features", ())))
    with noting_failure("sidecar", notes):
        if wkt is None:
            sidecar = gdal.sidecar_georeference(array)
            wkt, points = sidecar.wkt, points or (() if stated else sidecar.control_points)
    with noting_failure("CRS", notes):
        if wkt:
            axes = {role: each._replace(factor=crs.factor_into(wkt, units[role])) for role, each in axes.items()}
    georeference = Georeference(
        wkt=wkt,
        code=code,
        transform=_transform(stated, axes["x"], axes["y"]) if len(axes) == 2 else _refitted(stated, coordinates),
        control_points=points,
        rpcs=_json(described.get("rpcs")),
        grid_mapping=_parameters(described),
    )
    converted = {each.name: each for each in axes.values()}
    return georeference if any(georeference) else None, tuple(converted.get(each.name, each) for each in coordinates)


def needs_conversion(coordinate: Coordinate) -> bool:
    """Whether GDAL, which takes the stored values of x and y to be in the CRS's unit, would misplace the image."""
    attributes = coordinate.attributes
    is_packed = (attributes.get("scale_factor", 1), attributes.get("add_offset", 0)) != (1, 0)
    is_axis = coordinate.dimensions == (coordinate.name,) and role_of(coordinate.name) in ("x", "y")
    return coordinate.factor != 1 or (is_packed and is_axis)


def real_values(coordinate: Coordinate, stored: NDArray[Any]) -> NDArray[np.float64]:
    attributes = coordinate.attributes
    values = stored.astype(float) * attributes.get("scale_factor", 1) + attributes.get("add_offset", 0)
    return np.asarray(values * coordinate.factor)


def _crs(layers: list[Mapping[str, Any]]) -> tuple[str | None, str | None]:
    """From the first of them that has one: its WKT, and its code if that is stated too."""
    found = ((key, layer[key]) for layer in layers for key in _CRS_KEYS if layer.get(key))
    if (first := next(found, None)) is None:
        return None, None
    key, given = first
    if key == "_CRS":
        key, given = ("crs_wkt", given["wkt"]) if given.get("wkt") else ("crs", given.get("projjson") or given["url"])
    if key == "proj:epsg":
        key, given = "proj:code", f"EPSG:{int(given)}"
    wkt = str(given) if key in _CRS_KEYS[:3] else crs.wkt_of(given)
    if key == "proj:code":
        return wkt, given
    # Reprojecting leaves the old code behind.
    code = first_of(layers, "proj:code")
    return wkt, code if code and crs.is_same(wkt, code) else None


def _parameters(mapping: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if key not in _MAPPING_KEYS}


def geotransform(mapping: Mapping[str, Any]) -> Affine | None:
    if "GeoTransform" not in mapping:
        return None
    stated = mapping["GeoTransform"]
    c, a, b, f, d, e = map(float, stated.split() if isinstance(stated, str) else stated)
    return a, b, c, d, e, f


def _transform(stated: Affine | None, x: Coordinate, y: Coordinate) -> Affine | None:
    """Coordinates overrule a stated transform, which xarray leaves as it was when it cuts an array."""
    across = _line(x, stated and _Line(stated[0], stated[2]))
    down = _line(y, stated and _Line(stated[4], stated[5]))
    return (across.step, 0.0, across.edge, 0.0, down.step, down.edge) if across and down else None


def _refitted(stated: Affine | None, coordinates: tuple[Coordinate, ...]) -> Affine | None:
    """The same for a rotated raster, whose coordinates rioxarray keeps in the 2-D arrays xc and yc."""
    grids = [each for name in ("xc", "yc") for each in coordinates if each.name == name and len(each.dimensions) == 2]
    if len(grids) < 2 or stated is None or not (stated[1] or stated[3]):
        return stated
    arrays = [zarr_array(open_node(each.path)) for each in grids]
    picks = tuple(np.unique([0, length // 2, length - 1]) for length in arrays[0].shape)
    values = np.column_stack([array.oindex[picks].ravel() for array in arrays])
    rows, columns = np.meshgrid(*picks, indexing="ij")[:: -1 if role_of(grids[0].dimensions[0]) == "x" else 1]
    middles = np.column_stack([columns.ravel() + 0.5, rows.ravel() + 0.5, np.ones(len(values))])
    matrix = np.reshape(stated, (2, 3)).T
    for fit in matrix, matrix + np.linalg.lstsq(middles, values - middles @ matrix, rcond=None)[0]:
        if abs(middles @ fit - values).max() <= 1e-3 * abs(fit[:2]).max() + 2 * np.spacing(abs(values).max()):
            return tuple(fit.T.ravel().tolist())
    return None


def _line(coordinate: Coordinate, stated: _Line | None) -> _Line | None:
    """The stated one, which has all its digits, if the values lie on it."""
    stored = zarr_array(open_node(coordinate.path))[...]
    if stored.dtype.kind not in "iuf":
        return stated
    values = real_values(coordinate, stored)
    step = float(values[-1] - values[0]) / (len(values) - 1) if len(values) > 1 else stated.step if stated else 0
    rounding = 2 * np.spacing(np.abs(stored).max()) * coordinate.factor if stored.dtype.kind == "f" else 0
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
