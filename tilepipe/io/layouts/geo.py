"""A georeferenced group, in the conventions of GDAL, of xarray and CF, and of GeoZarr at once.

GDAL opens a store as an image only if it finds one array of two or more axes. So each lower level is a whole group of
its own, which the consolidated metadata of the root does not list.
"""

import base64
import itertools
import json
import math
import struct
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from tilepipe.geometry.pixels import Number
from tilepipe.io.durable import sync_tree
from tilepipe.io.layouts.gdal_sidecar import band_count, write_sidecar
from tilepipe.io.layouts.layout import Layout
from tilepipe.io.layouts.storage import Documents, group_documents, joined
from tilepipe.io.metadata import Coordinate, Georeference, Metadata
from tilepipe.io.zarr.conventions import declared_nodata
from tilepipe.io.zarr.nodes import open_node

_MAPPING = "spatial_ref"
_COLOR_ROLES = {"rgb": ("Red", "Green", "Blue"), "rgba": ("Red", "Green", "Blue", "Alpha"), "palette": ("Palette",)}
# rioxarray knows them only by these names.
_CONVENTIONS = {
    "proj:": "f17cb550-5864-4468-aeb7-f3180cfb622f",
    "spatial:": "689b58e2-cf7b-45e0-9fff-9cfc0883d6b4",
    "multiscales": "d35379db-88df-4056-af3a-620245f8e347",
}


def level_documents(
    layout: Layout, level: int, metadata: Metadata, attributes: dict[str, Any], root: dict[str, Any], folder: Path
) -> Documents:
    """`attributes` are the array's so far, and `root` the group's."""
    array, place = layout.levels[level], metadata.georeference or Georeference()
    path = array.path.rpartition("/")[0]
    helpers = _write_coordinates(layout, level, metadata, folder / path)
    write_sidecar(array, metadata, folder)
    conventions = _geozarr(place, array.axis_names[-2:])
    attributes = {**attributes, **conventions, **_listed(conventions)}
    if any(place):
        attributes["grid_mapping"] = _MAPPING
    if others := [name for name in helpers if name not in array.axis_names]:
        attributes["coordinates"] = " ".join(others)
    if place.wkt and place.transform:
        attributes["_CRS"] = {"wkt": place.wkt}
    if any(channel.name for channel in metadata.channels):
        names = [channel.name or "" for channel in metadata.channels]
        attributes["long_name"] = names if len(names) > 1 else names[0]
    if (roles := _COLOR_ROLES.get(metadata.colors or "")) and len(roles) <= band_count(array):
        listed = [*roles, *["Undefined"] * (band_count(array) - len(roles))]
        attributes["COLOR_INTERPRETATION"] = listed[0] if len(array.shape) == 2 else listed
    if array.zarr_format == 3:
        attributes.update(_missing_in_v3(layout.nodata))
    group = {**conventions, **({"multiscales": _multiscales(layout)} if not level and len(layout.levels) > 1 else {})}
    documents = array.documents(attributes) | group_documents(
        path, array.zarr_format, {**group, **_listed(group), **root}
    )
    if array.zarr_format == 2:
        stored = {name.removeprefix(f"{path}/"): content for name, content in documents.items()}
        for name in (f"{helper}/{file}" for helper in helpers for file in (".zarray", ".zattrs")):
            stored[name] = json.loads((folder / path / name).read_bytes())
        documents[joined(path, ".zmetadata")] = {"zarr_consolidated_format": 1, "metadata": stored}
    return documents


def _missing_in_v3(nodata: Number | None) -> dict[str, Any]:
    """xarray does not take v3's fill value for nodata."""
    if nodata is None or math.isnan(nodata):
        return {}
    if math.isinf(nodata):
        return {"_FillValue": base64.b64encode(struct.pack("<d", nodata)).decode()}
    return {"missing_value": nodata}


def _geozarr(place: Georeference, dimensions: tuple[str, ...]) -> dict[str, Any]:
    if place.transform is None:
        return {}
    crs = {"proj:code": place.code} if place.code else {"proj:wkt2": place.wkt} if place.wkt else {}
    return {**crs, "spatial:dimensions": dimensions, "spatial:transform": place.transform}


def _listed(attributes: Mapping[str, Any]) -> dict[str, Any]:
    used = [
        {"name": name, "uuid": uuid}
        for name, uuid in _CONVENTIONS.items()
        if any(key.startswith(name) for key in attributes)
    ]
    return {"zarr_conventions": used} if used else {}


def _multiscales(layout: Layout) -> dict[str, Any]:
    paths, halving = [array.path for array in layout.levels], {"scale": [2.0, 2.0], "translation": [0.0, 0.0]}
    lower = [{"asset": path, "derived_from": above, "transform": halving} for above, path in itertools.pairwise(paths)]
    return {
        "layout": [{"asset": paths[0]}, *lower],
        "resampling_method": "mode" if layout.is_categorical else "average",
    }


def _write_coordinates(layout: Layout, level: int, metadata: Metadata, folder: Path) -> list[str]:
    """Returns the arrays' names."""
    array, place = layout.levels[level], metadata.georeference or Georeference()
    y, x = array.axis_names[-2:]
    written = []

    def create(name: str, dimensions: tuple[str, ...], attributes: Mapping[str, Any], **options: Any) -> Any:
        written.append(name)
        if array.zarr_format == 2:
            options["attributes"] = {**attributes, "_ARRAY_DIMENSIONS": dimensions}
        else:
            options.update(attributes=attributes, dimension_names=dimensions)
        options.setdefault("fill_value", None)
        options.update(zarr_format=array.zarr_format, config={"write_empty_chunks": True})
        return zarr.create_array(folder / name, **options)

    with warnings.catch_warnings(action="ignore"):  # that the specification lacks a type for text
        for each in metadata.coordinates:
            if each.name in ("data", _MAPPING):
                continue
            if not (level and {y, x} & set(each.dimensions)):
                _copy(each, array.zarr_format, create)
            elif place.transform is None and each.name in (y, x):
                _average(each, 2**level, create)
        for name, axis in (x, "X"), (y, "Y"):
            if name not in written and place.transform is not None and not place.is_rotated:
                step, edge = place.transform[0:3:2] if axis == "X" else place.transform[4:6]
                middles = edge + step * (np.arange(array.shape[array.axis_names.index(name)]) + 0.5)
                create(name, (name,), {"axis": axis}, data=middles)
        if any(place):
            create(_MAPPING, (), _grid_mapping(place), data=np.zeros((), np.int32))
    for name in written:
        sync_tree(folder / name)
    return written


def _attributes_of(source: Any) -> dict[str, Any]:
    skipped = ("_ARRAY_DIMENSIONS", "_FillValue", "missing_value", "bounds")
    return {key: value for key, value in source.attrs.asdict().items() if key not in skipped}


def _average(coordinate: Coordinate, factor: int, create: Any) -> None:
    source = open_node(coordinate.path)
    if source.dtype.kind in "iuf":
        starts = np.arange(0, source.shape[0], factor)
        means = np.add.reduceat(source[...].astype(float), starts) / np.diff(starts, append=source.shape[0])
        create(coordinate.name, coordinate.dimensions, _attributes_of(source), data=means)


def _copy(coordinate: Coordinate, zarr_format: int, create: Any) -> None:
    source = open_node(coordinate.path)
    is_number = source.dtype.kind in "iuf"
    nodata = declared_nodata(coordinate.path, source, is_ome=False)[0] if is_number else None
    attributes = {**_attributes_of(source), **(_missing_in_v3(nodata) if zarr_format == 3 else {})}
    layout = {"shape": source.shape, "chunks": source.chunks, "dtype": source.metadata.dtype, "fill_value": nodata}
    copy = create(coordinate.name, coordinate.dimensions, attributes, **layout)
    for index in np.ndindex(source.cdata_shape[:1]):
        rows = tuple(
            slice(number * side, (number + 1) * side) for number, side in zip(index, source.chunks, strict=False)
        )
        copy[rows] = source[rows]


def _grid_mapping(place: Georeference) -> dict[str, Any]:
    attributes = dict(place.grid_mapping or {})
    if place.wkt:
        attributes["crs_wkt"] = attributes["spatial_ref"] = place.wkt
    if place.transform:
        a, b, c, d, e, f = place.transform
        attributes["GeoTransform"] = " ".join(map(repr, (c, a, b, f, d, e)))
    if place.control_points:
        features = [
            {
                "type": "Feature",
                "properties": {"id": str(number), "info": "", "row": point.row, "col": point.column},
                "geometry": {"type": "Point", "coordinates": [point.x, point.y, point.z]},
            }
            for number, point in enumerate(place.control_points, 1)
        ]
        attributes["gcps"] = json.dumps({"type": "FeatureCollection", "features": features})
    if place.rpcs:
        attributes["rpcs"] = json.dumps(place.rpcs)
    return attributes
