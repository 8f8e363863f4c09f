"""Gathers what a store says of an array, whichever program wrote it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from tilepipe.errors import InputError
from tilepipe.formats.metadata import CLASS_ATTRIBUTES, GEOSPATIAL, IMAGE_ATTRIBUTE, IMAGE_FORMAT, Metadata
from tilepipe.formats.result_metadata import keeps_intensities, picks_pixels, without_alpha
from tilepipe.formats.source import noting_failure
from tilepipe.formats.zarr import conventions, gdal, ome
from tilepipe.formats.zarr.axes import axis_names
from tilepipe.formats.zarr.chunks import is_misnamed, zarr_array
from tilepipe.formats.zarr.first_release import first_release_steps, has_new_axes, has_new_georeference
from tilepipe.formats.zarr.georeference import georeference_of
from tilepipe.formats.zarr.nodes import Node, open_node
from tilepipe.geometry.axis_names import role_of


class Description(NamedTuple):
    axis_names: tuple[str | None, ...]
    metadata: Metadata
    notes: list[str]
    reading: int


def image_attribute(array: Node) -> Mapping[str, Any]:
    described = array.attributes.get(IMAGE_ATTRIBUTE)
    if not isinstance(described, dict):
        return {}
    if isinstance(found := described.get("format"), int) and found > IMAGE_FORMAT:
        raise InputError(
            f"{array.folder} was written by a newer tilepipe: its {IMAGE_ATTRIBUTE} has format {found}, "
            f"and this one knows up to {IMAGE_FORMAT}; upgrade it"
        )
    # A program that cut the array may have copied its attributes.
    return described if described.get("shape") == list(array.shape) else {}


def describe_array(array: Node, image: tuple[Node, int] | None) -> Description:
    """The conventions that other programs know overrule our own attribute, since those may have edited them.

    `image` is the OME-Zarr image that it belongs to, with the number of its level.
    """
    ours, metadata, notes = image_attribute(array), Metadata(), list[str]()
    with noting_failure(f"attribute {IMAGE_ATTRIBUTE}", notes):
        metadata = Metadata.from_json(ours) if ours else metadata
    with noting_failure("scale and other attributes", notes):
        stated = conventions.attribute_metadata(array)
        channels = metadata.channels or stated.channels
        metadata = replace(metadata, channels=channels, scalings=stated.scalings, attributes=stated.attributes)
        metadata = replace(metadata, group_attributes=stated.group_attributes)
    with noting_failure("sidecar", notes):
        metadata = metadata if ours else gdal.with_bands(metadata, array)
    if not keeps_intensities(steps := first_release_steps(array)):
        metadata = without_alpha(metadata)
    has_flags = not array.attributes.keys().isdisjoint(CLASS_ATTRIBUTES)
    labels = ome.label_description(array, image and image[0]) if picks_pixels(steps) else None
    if labels is None and array.attributes.get("LAYER_TYPE") == "thematic":  # from a GeoTIFF, through rioxarray
        labels = {}
    has_new_classes = (labels is not None and not has_flags) or (metadata.colors == "palette" and not ours)
    if labels is None:
        labels = {} if has_flags and metadata.labels is None else metadata.labels
    metadata = replace(metadata, labels=labels)
    described = _in_an_image(array, *image, metadata, notes) if image else _on_a_map(array, metadata, notes)
    return described._replace(reading=2) if has_new_classes else described


def _in_an_image(array: Node, image: Node, level: int, metadata: Metadata, notes: list[str]) -> Description:
    pyramids = ome.pyramids_of(image)
    if len(pyramids) > 1:
        notes.append("the image has several pyramids, of which the first is taken; --array picks any array")
    names = tuple(ome.axis_names(pyramids[0]))
    with noting_failure("pixel size and channels", notes):
        if len(names) != len(array.shape):
            raise ValueError(f"it names {len(names)} axes for an array of {len(array.shape)}")
        stated = ome.image_metadata(image, level)
        domain = metadata.domain or stated.domain
        metadata = replace(
            metadata, domain=domain, name=stated.name, spacings=stated.spacings, channels=stated.channels
        )
    return Description(names if len(names) == len(array.shape) else axis_names(array), metadata, notes, 1)


def _on_a_map(array: Node, metadata: Metadata, notes: list[str]) -> Description:
    names = axis_names(array)
    coordinates, stated = conventions.coordinates_of(array, names), None
    helpers = [open_node(each.path) for each in coordinates]
    for helper in helpers:
        zarr_array(helper)  # so that one that cannot be copied is refused now, and not after the last tile
    with noting_failure("georeference", notes):
        stated, coordinates = georeference_of(array, names, coordinates, notes)
    roles = {role_of(name) for each in coordinates for name in each.dimensions}
    georeference = stated or metadata.georeference
    domain = metadata.domain or (GEOSPATIAL if georeference is not None or roles >= {"y", "x"} else None)
    metadata = replace(metadata, domain=domain, georeference=georeference, coordinates=coordinates)
    is_new = has_new_axes(array, names) or has_new_georeference(array, stated, metadata)
    return Description(names, metadata, notes, 1 + (is_new or any(map(is_misnamed, helpers))))
