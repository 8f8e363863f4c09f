"""The metadata of a finished output, in each layout."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from tilepipe.checkpoint.folders import Documents
from tilepipe.formats.layouts import ome
from tilepipe.formats.layouts.layout import Layout
from tilepipe.formats.layouts.stored_array import group_documents
from tilepipe.formats.metadata import IMAGE_ATTRIBUTE, Metadata
from tilepipe.formats.result_metadata import keeps_intensities, without_alpha
from tilepipe.geometry.pixels import json_number
from tilepipe.storage.urls import Location


def describe_output(
    layout: Layout, metadata: Metadata, record: dict[str, Any], folder: Location, into: Path
) -> Documents:
    """`folder` holds all the pixels. Coordinate arrays and GDAL's sidecars are written under `into`."""
    y, x = layout.arrangement.yx
    if layout.levels[0].dtype.name != record["dtype"]:
        metadata = without_alpha(metadata)  # in the wider type, its values would be all but transparent
    documents: Documents = {}
    root: dict[str, Any] = {**metadata.group_attributes, "tilepipe": record}
    for level, array in enumerate(layout.levels):
        described = metadata.coarser([2**level if axis in (y, x) else 1 for axis in range(len(array.shape))], y, x)
        attributes = _array_attributes(layout, level, described)
        if layout.name == "geo":
            from tilepipe.formats.layouts import geo  # and zarr-python, which is slow to load

            documents |= geo.level_documents(layout, level, described, attributes, {} if level else root, into)
        else:
            documents |= array.documents({**root, **attributes} if layout.name == "array" else attributes)
        if layout.has_mask:
            documents |= layout.mask_of(level).documents({})
    if layout.name == "ome":
        image = ome.image_attributes(layout, metadata, folder, keeps_intensities(record["steps"]))
        documents |= group_documents("", layout.levels[0].zarr_format, image | root)
    return documents


def losses(layout: Layout, metadata: Metadata) -> list[str]:
    """Notes on what other programs will not find in the output."""
    array, georeference, notes = layout.levels[0], metadata.georeference, []
    if layout.has_mask and not (layout.name == "geo" and metadata.has_alpha):
        notes.append(f"the mask goes to {layout.mask_of(0).path} in the output; other programs see its pixels as 0")
    if layout.name != "geo":
        if georeference is not None:
            notes.append("only tilepipe reads a georeference from this layout; --layout geo is for other programs")
        if metadata.coordinates:
            notes.append(
                f"only --layout geo carries the coordinates {', '.join(each.name for each in metadata.coordinates)}"
            )
        return notes
    if georeference is None and not metadata.coordinates:
        notes.append("the input has no georeference, so the output has none")
    elif georeference is not None and georeference.is_rotated:
        notes.append("the transform is rotated, so GDAL up to 3.12 finds it as four control points")
    if georeference is not None and georeference.rpcs:
        notes.append("the RPCs are kept in the output's spatial_ref, where GDAL does not look for them")
    if len(metadata.scalings) > 1:
        notes.append("the bands differ in scale or offset; GDAL and xarray do not apply the attributes that say so")
    if layout.nodata is None and array.fill is not None and array.dtype.kind != "f":
        notes.append(f"GDAL will take {array.fill} for nodata, as Zarr v3 needs a fill value; --zarr-format 2 does not")
    return notes


def _array_attributes(layout: Layout, level: int, metadata: Metadata) -> dict[str, Any]:
    attributes = dict(metadata.attributes)
    if layout.nodata is not None:
        attributes["nodata"] = json_number(layout.nodata)
    if len(metadata.scalings) == 1:
        attributes["scale_factor"], attributes["add_offset"] = metadata.scalings[0]
    elif metadata.scalings:
        attributes["scales"], attributes["offsets"] = zip(*metadata.scalings, strict=True)
    placed: dict[str, dict[str, Any]] = {
        "ome": {"spacings": {}, "channels": (), "name": None},
        "geo": {"georeference": None},
    }
    described = replace(metadata, **placed.get(layout.name, {})).to_json(layout.levels[level].shape)
    if layout.has_mask:
        described["mask"] = True
    return attributes if described.keys() == {"format", "shape"} else {**attributes, IMAGE_ATTRIBUTE: described}
