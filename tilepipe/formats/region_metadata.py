"""The metadata of a part of an image: its own origin, and its own channels."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from tilepipe.formats.display import channel_colors
from tilepipe.formats.metadata import Channel, Coordinate, Georeference, Metadata, Spacing, make_scalings
from tilepipe.geometry.axis_names import Names, channel_axes, channel_count, role_of
from tilepipe.geometry.regions import Region, Shape

_Item = TypeVar("_Item")

# Attributes that tell where the whole image lies, by the role of the axes that they are about.
_ON_THE_MAP = r"(geo_?)?transform|bbox|bounds|extent|geospatial_(bounds|(lat|lon)_(min|max))|\w+ernmost_\w+"
_EXTENTS = {
    "x": _ON_THE_MAP,
    "y": _ON_THE_MAP,
    "z": r"geospatial_vertical_(min|max)",
    "t": r"time_coverage_(start|end|duration)",
}


def cropped(metadata: Metadata, region: Region, shape: Shape, stated: Sequence[str | None], names: Names) -> Metadata:
    """Along the input's axes, whose own names are `stated`."""
    if region.shape == shape:
        return metadata
    roles = list(map(role_of, names))
    spacings = {
        axis: each._replace(origin=each.origin + region.start[axis] * each.step)
        for axis, each in metadata.spacings.items()
    }
    row, column = (region.start[roles.index(role)] for role in "yx")
    cut = [axis for axis, length in enumerate(shape) if region.shape[axis] < length]
    spans = {stated[axis]: region.slices[axis] for axis in cut}
    outdated = re.compile("|".join(_EXTENTS.get(roles[axis] or "", "") for axis in cut), re.IGNORECASE)
    metadata = replace(
        metadata,
        spacings=spacings,
        georeference=metadata.georeference and _shifted(metadata.georeference, row, column),
        coordinates=tuple(_part_of(each, spans) for each in metadata.coordinates),
        attributes=_without(metadata.attributes, outdated),
        group_attributes=_without(metadata.group_attributes, outdated),
    )
    # Bands keep their scales even where --axes has given them another role.
    axes = channel_axes(names) or channel_axes(stated)
    numbers = np.arange(count := math.prod(shape[axis] for axis in axes)).reshape([shape[axis] for axis in axes])
    kept = np.ravel(numbers[tuple(region.slices[axis] for axis in axes)]).tolist()
    if len(kept) == count:
        return metadata
    if metadata.ome_xml is not None:
        own = tuple(range(region.start[axes[0]], region.stop[axes[0]])) if names[axes[0]] != "s" else None
        metadata = replace(metadata, ome_xml=metadata.ome_xml._replace(channels=own))
    return _of_bands(_of_channels(metadata, kept, count) if channel_count(shape, names) > 1 else metadata, kept, count)


def with_pixel_origins(metadata: Metadata, region: Region, names: Names) -> Metadata:
    """OME-Zarr gives every axis a translation. Where the step is unknown, that counts pixels."""
    starts = ((axis, start) for axis, start in enumerate(region.start) if start and role_of(names[axis]) != "c")
    counted = {axis: Spacing(1.0, None, float(start)) for axis, start in starts}
    return replace(metadata, spacings={**counted, **metadata.spacings})


def _shifted(georeference: Georeference, row: int, column: int) -> Georeference:
    transform, rpcs = georeference.transform, georeference.rpcs
    if transform is not None:
        a, b, c, d, e, f = transform
        transform = a, b, a * column + b * row + c, d, e, d * column + e * row + f
    if rpcs is not None:
        rpcs = {**rpcs, "line_off": rpcs["line_off"] - row, "samp_off": rpcs["samp_off"] - column}
    points = (each._replace(row=each.row - row, column=each.column - column) for each in georeference.control_points)
    return georeference._replace(transform=transform, rpcs=rpcs, control_points=tuple(points))


def _part_of(coordinate: Coordinate, spans: Mapping[str | None, slice]) -> Coordinate:
    if spans.keys().isdisjoint(coordinate.dimensions):
        return coordinate
    attributes = {key: value for key, value in coordinate.attributes.items() if key != "actual_range"}
    part = tuple(spans.get(name, slice(None)) for name in coordinate.dimensions)
    return coordinate._replace(attributes=attributes, part=part)


def _without(attributes: Mapping[str, Any], outdated: re.Pattern[str]) -> dict[str, Any]:
    return {key: value for key, value in attributes.items() if not outdated.fullmatch(key.rpartition("#")[2])}


def _of_channels(metadata: Metadata, kept: list[int], count: int) -> Metadata:
    colors, channels = metadata.colors, metadata.channels
    if metadata.is_rgb:
        samples = 4 if metadata.has_alpha or count % 3 else 3
        kinds = [number % samples for number in kept]
        is_whole = kinds == list(range(samples)) * (len(kept) // samples)
        colors = colors if is_whole else "rgb" if kinds == [0, 1, 2] * (len(kept) // 3) else None
        if colors is None:  # red stays red
            named = zip(channels or [Channel()] * count, channel_colors(metadata, count), strict=True)
            channels = tuple(channel._replace(color=color) for channel, color in named)
    elif metadata.has_alpha or (colors == "palette" and 0 not in kept):
        colors = None
    palette = metadata.palette if colors == metadata.colors else ()
    return replace(metadata, colors=colors, palette=palette, channels=_picked(channels, kept, count))


def _of_bands(metadata: Metadata, kept: list[int], count: int) -> Metadata:
    attributes, scalings = dict(metadata.attributes), metadata.scalings
    if isinstance(bands := attributes.get("band_metadata"), list):
        attributes["band_metadata"] = list(_picked(bands, kept, count))
    if len(scalings) == count:
        scalings = make_scalings(*zip(*_picked(scalings, kept, count), strict=True))
    tables = _picked(metadata.class_tables, kept, count)
    return replace(
        metadata,
        attributes=attributes,
        scalings=scalings,
        class_tables=tables,
        band_roles=_picked(metadata.band_roles, kept, count),
    )


def _picked(items: Sequence[_Item], kept: list[int], count: int) -> tuple[_Item, ...]:
    """What is not listed for each channel is about all of them."""
    return tuple(items[number] for number in kept) if len(items) == count else tuple(items)
