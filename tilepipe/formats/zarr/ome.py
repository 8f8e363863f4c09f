"""What OME-Zarr 0.4, 0.5 and 0.6 say of an image."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tilepipe.formats.metadata import MICROSCOPY, Channel, Metadata, make_spacing, make_window
from tilepipe.formats.tiff.ome import ome_metadata
from tilepipe.formats.zarr.archive import read_file
from tilepipe.formats.zarr.nodes import Node, is_node
from tilepipe.geometry.units import unit_name

_NAMES_BY_TYPE = {"time": "t", "channel": "c"}


def ome_attributes(node: Node) -> Mapping[str, Any]:
    attributes: Any = {} if node.is_array else node.attributes
    return attributes["ome"] if isinstance(attributes.get("ome"), dict) else attributes  # type: ignore[no-any-return]


def pyramids_of(node: Node) -> list[Any]:
    """An OME-Zarr image's descriptions; readers take the first. GeoZarr has a mapping under the same key."""
    pyramids = ome_attributes(node).get("multiscales")
    return pyramids if isinstance(pyramids, list) else []


def axis_names(pyramid: Mapping[str, Any]) -> list[str]:
    return [_NAMES_BY_TYPE.get(axis.get("type", ""), axis["name"]) for axis in _axes(pyramid)]


def image_metadata(group: Node, level: int) -> Metadata:
    pyramid = pyramids_of(group)[0]
    axes = _axes(pyramid)
    steps, origins = np.ones(len(axes)), np.zeros(len(axes))
    # From 0.6, those of the whole pyramid lead to other coordinate systems, and do not belong to the levels' own.
    common = [] if "coordinateSystems" in pyramid else pyramid.get("coordinateTransformations") or []
    for each in _flattened([*pyramid["datasets"][level].get("coordinateTransformations", ()), *common]):
        if each["type"] == "scale":
            steps, origins = steps * each["scale"], origins * each["scale"]
        elif each["type"] == "translation":
            origins = origins + each["translation"]
        elif each["type"] != "identity":
            raise ValueError(f"it has a transformation of the type {each['type']}")
    spacings = {
        number: spacing
        for number, axis in enumerate(axes)
        if axis.get("type") != "channel"
        and (spacing := make_spacing(steps[number], unit_name(axis.get("unit")), origins[number]))
        and spacing != (1, None, 0)
    }
    channels = tuple(map(_channel, (ome_attributes(group).get("omero") or {}).get("channels", ())))
    folder = group.folder
    if not channels and folder.name.isdecimal() and (described := read_file(folder.parent / "OME", "METADATA.ome.xml")):
        channels = ome_metadata(described.decode("utf-8-sig"), int(folder.name), "").channels
    return Metadata(MICROSCOPY, pyramid.get("name") or None, spacings, channels)


def label_description(array: Node, image: Node | None) -> Mapping[str, Any] | None:
    """What `Metadata.labels` holds, for a label image."""
    described = ome_attributes(image).get("image-label") if image else None
    if isinstance(described, dict):
        # The path to the image that was labelled leads nowhere from another store.
        return {key: value for key, value in described.items() if key not in ("version", "source")}
    holder = (image or array).folder.parent
    return {} if holder.name == "labels" and is_node(holder) else None


def _axes(pyramid: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    axes = pyramid.get("axes", "tczyx")  # which versions before 0.3 leave unsaid
    if systems := pyramid.get("coordinateSystems"):
        output = pyramid["datasets"][0]["coordinateTransformations"][0].get("output")
        name = output.get("name") if isinstance(output, dict) else output
        axes = next((system for system in systems if system["name"] == name), systems[0])["axes"]
    return [axis if isinstance(axis, dict) else {"name": axis} for axis in axes]


def _flattened(transformations: list[Any]) -> Iterator[Any]:
    for each in transformations:
        yield from _flattened(each["transformations"]) if each["type"] == "sequence" else [each]


def _channel(described: Mapping[str, Any]) -> Channel:
    window, color = described.get("window") or {}, str(described.get("color", "")).removeprefix("#").upper()
    is_color = len(color) == 6 and set(color) <= set("0123456789ABCDEF")
    label = described.get("label")
    return Channel(
        str(label) if label else None, color if is_color else None, make_window(window.get("start"), window.get("end"))
    )
