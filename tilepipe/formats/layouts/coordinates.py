"""The arrays that go with a georeferenced image: its coordinates and its grid mapping, as CF and xarray have them."""

import base64
import contextlib
import json
import math
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from tilepipe.formats.crs import cf_attributes
from tilepipe.formats.layouts.layout import Layout
from tilepipe.formats.metadata import Coordinate, Georeference, Metadata
from tilepipe.formats.zarr.chunks import zarr_array
from tilepipe.formats.zarr.georeference import needs_conversion, real_values
from tilepipe.formats.zarr.missing import missing_values
from tilepipe.formats.zarr.nodes import open_node
from tilepipe.geometry.regions import Grid, Region, Shape
from tilepipe.geometry.silence import silenced
from tilepipe.storage.atomic_files import sync_tree
from tilepipe.values import Number

MAPPING = "spatial_ref"
# Of a coordinate's stored values, and not of those in another unit.
_OF_THE_STORED = ("scale_factor", "add_offset", "_Unsigned", "actual_range", "valid_range", "valid_min", "valid_max")


def missing_in_v3(nodata: Number | None) -> dict[str, Any]:
    """xarray does not take v3's fill value for nodata."""
    if nodata is None or math.isnan(nodata):
        return {}
    if math.isinf(nodata):
        return {"_FillValue": base64.b64encode(struct.pack("<d", nodata)).decode()}
    return {"missing_value": nodata}


def write_coordinates(layout: Layout, level: int, metadata: Metadata, folder: Path) -> list[str]:
    """Returns the arrays' names."""
    array, georeference = layout.levels[level], metadata.georeference or Georeference()
    y, x = array.axis_names[-2:]
    written, cf = [], cf_attributes(georeference.wkt)
    of_axes = {x: {"axis": "X", **cf.get("X", {})}, y: {"axis": "Y", **cf.get("Y", {})}}

    def create(name: str, dimensions: tuple[str, ...], attributes: Mapping[str, Any], **options: Any) -> Any:
        written.append(name)
        attributes = {**(of_axes.get(name, {}) if cf else {}), **attributes}
        if array.zarr_format == 2:
            options["attributes"] = {**attributes, "_ARRAY_DIMENSIONS": dimensions}
        else:
            options.update(attributes=attributes, dimension_names=dimensions)
        options.setdefault("fill_value", None)
        options.update(zarr_format=array.zarr_format, config={"write_empty_chunks": True})
        return zarr.create_array(folder / name, **options)

    with silenced():  # that the specification lacks a type for text
        for each in metadata.coordinates:
            if each.name in ("data", MAPPING):
                continue
            if not (level and {y, x} & set(each.dimensions)) and not (each.name in (y, x) and needs_conversion(each)):
                _copy(each, array.zarr_format, create)
            elif each.name in (y, x) and not (level and georeference.transform):
                _average(each, 2**level, create)
        for name, axis in (x, "X"), (y, "Y"):
            if name not in written and georeference.transform is not None and not georeference.is_rotated:
                step, edge = georeference.transform[0:3:2] if axis == "X" else georeference.transform[4:6]
                middles = edge + step * (np.arange(array.shape[array.axis_names.index(name)]) + 0.5)
                create(name, (name,), {"axis": axis}, data=middles)
        if any(georeference):
            create(MAPPING, (), _grid_mapping(georeference), data=np.zeros((), np.int32))
    for name in written:
        sync_tree(folder / name)
    return written


def _attributes_of(coordinate: Coordinate, *skipped: str) -> dict[str, Any]:
    skipped += ("_ARRAY_DIMENSIONS", "_FillValue", "missing_value", "bounds")
    return {key: value for key, value in coordinate.attributes.items() if key not in skipped}


def _stored(coordinate: Coordinate) -> Any:
    return zarr.array(np.array(coordinate.values)) if coordinate.values else zarr_array(open_node(coordinate.path))


def _average(coordinate: Coordinate, count: int, create: Any) -> None:
    """Each `count` values become one, in the unit of the CRS."""
    source = _stored(coordinate)
    if source.dtype.kind in "iuf":
        values = real_values(coordinate, source[_part(coordinate, source.shape).slices])
        starts = np.arange(0, len(values), count)
        means = np.add.reduceat(values, starts) / np.diff(starts, append=len(values))
        skipped: tuple[str, ...] = _OF_THE_STORED if needs_conversion(coordinate) else ()
        skipped += () if coordinate.factor == 1 else ("units", "standard_name", "long_name")
        create(coordinate.name, coordinate.dimensions, _attributes_of(coordinate, *skipped), data=means)


def _copy(coordinate: Coordinate, zarr_format: int | None, create: Any) -> None:
    source, node = _stored(coordinate), None if coordinate.values else open_node(coordinate.path)
    values: list[Number] = []
    with contextlib.suppress(ValueError, struct.error):
        values = missing_values(node, source, is_ome=False) if node and source.dtype.kind in "iuf" else []
    nodata = next(iter(sorted(values, key=math.isnan)), None)
    attributes = {**_attributes_of(coordinate), **(missing_in_v3(nodata) if zarr_format == 3 else {})}
    part = _part(coordinate, source.shape)
    chunks = tuple(map(min, source.chunks, part.shape)) if coordinate.part else source.chunks
    layout = {"shape": part.shape, "chunks": chunks, "dtype": source.metadata.dtype, "fill_value": nodata}
    copy = create(coordinate.name, coordinate.dimensions, attributes, **layout)
    for rows in Grid(part.shape, (*chunks[:1], *part.shape[1:])):
        copy[rows.slices] = source[rows.shifted(part.start).slices]


def _part(coordinate: Coordinate, shape: Shape) -> Region:
    ends = [
        span.indices(length) for span, length in zip(coordinate.part or [slice(None)] * len(shape), shape, strict=True)
    ]
    return Region(tuple(end[0] for end in ends), tuple(end[1] for end in ends))


def _grid_mapping(georeference: Georeference) -> dict[str, Any]:
    attributes = {**cf_attributes(georeference.wkt).get("mapping", {}), **(georeference.grid_mapping or {})}
    if georeference.wkt:
        attributes["crs_wkt"] = attributes["spatial_ref"] = georeference.wkt
    if georeference.transform:
        a, b, c, d, e, f = georeference.transform
        attributes["GeoTransform"] = " ".join(map(repr, (c, a, b, f, d, e)))
    if georeference.control_points:
        features = [
            {
                "type": "Feature",
                "properties": {"id": str(number), "info": "", "row": point.row, "col": point.column},
                "geometry": {"type": "Point", "coordinates": [point.x, point.y, point.z]},
            }
            for number, point in enumerate(georeference.control_points, 1)
        ]
        attributes["gcps"] = json.dumps({"type": "FeatureCollection", "features": features})
    if georeference.rpcs:
        attributes["rpcs"] = json.dumps(georeference.rpcs)
    return attributes
