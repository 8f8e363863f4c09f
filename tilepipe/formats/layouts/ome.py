"""The attributes of an OME-Zarr image: 0.5 in Zarr v3, and 0.4 in v2."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tilepipe.formats.display import channel_colors, display_range
from tilepipe.formats.layouts.layout import Layout
from tilepipe.formats.metadata import Channel, Metadata, Spacing
from tilepipe.geometry.pixels import missing_among
from tilepipe.geometry.regions import Region
from tilepipe.storage.urls import Location

_AXIS_TYPES = {"t": "time", "c": "channel", **dict.fromkeys("zyx", "space")}
# Of the patch from which a channel's display range is taken. Channels past the count share the last one's.
_PATCH_SIDE, _MOST_SAMPLED_CHANNELS = 2048, 64
_MOST_SHOWN_CHANNELS = 6


def image_attributes(layout: Layout, metadata: Metadata, folder: Location, keeps_intensities: bool) -> dict[str, Any]:
    names = layout.arrangement.names
    spacings = [metadata.spacings.get(axis, Spacing(1.0)) for axis in range(len(names))]
    axes = [
        {"name": name, "type": _AXIS_TYPES[name], **({"unit": spacing.unit} if spacing.unit else {})}
        for name, spacing in zip(names, spacings, strict=True)
    ]
    datasets = []
    for level, array in enumerate(layout.levels):
        coarser = [each.coarser(2**level if name in "yx" else 1) for name, each in zip(names, spacings, strict=True)]
        scale = {"type": "scale", "scale": [each.step for each in coarser]}
        translation = {"type": "translation", "translation": [each.origin for each in coarser]}
        datasets.append({"path": array.path, "coordinateTransformations": [scale, translation]})
    pyramid = {"name": metadata.name or "", "axes": axes, "datasets": datasets}
    if len(datasets) > 1:
        pyramid["type"] = "mode" if layout.is_categorical else "mean"
    rendering = _rendering(layout, metadata, folder, keeps_intensities)
    parts = {"omero": rendering}
    if metadata.labels is not None and layout.levels[0].dtype.kind in "iu":
        parts["image-label"] = dict(metadata.labels)
    if layout.levels[0].zarr_format == 2:
        versioned = {key: {"version": "0.4", **part} for key, part in parts.items()}
        return {"multiscales": [{"version": "0.4", **pyramid}], **versioned}
    return {"ome": {"version": "0.5", "multiscales": [pyramid], **parts}}


def ome_group(described: Mapping[str, Any], zarr_format: int) -> dict[str, Any]:
    """The attributes of a group above images."""
    parts = dict(described)
    for key in parts.keys() & {"plate", "well"}:
        parts[key] = {**parts[key], "version": f"0.{zarr_format + 2}"}
    return parts if zarr_format == 2 or not parts else {"ome": {"version": "0.5", **parts}}


def _rendering(layout: Layout, metadata: Metadata, folder: Location, keeps_intensities: bool) -> dict[str, Any]:
    array = layout.levels[0]
    lengths = dict(zip(array.axis_names, array.shape, strict=True))
    count, channels = lengths.get("c", 1), []
    shown = 0.0, 1.0
    for number, color in enumerate(channel_colors(metadata, count)):
        channel = metadata.channels[number] if metadata.channels else Channel()
        if metadata.is_rgb and array.dtype == np.uint8 and keeps_intensities:
            shown = channel.window or (0.0, 255.0)
        elif channel.window is not None or number < _MOST_SAMPLED_CHANNELS:
            shown = channel.window or _sampled_range(layout, number, folder)
        limits = (np.iinfo(array.dtype).min, np.iinfo(array.dtype).max) if array.dtype.kind in "iu" else shown
        start, end = (float(min(max(value, limits[0]), limits[1])) for value in shown)
        is_alpha = number == count - 1 and (count == 4 if metadata.is_rgb else metadata.has_alpha)
        channels.append(
            {
                **({"label": channel.name} if channel.name else {}),
                "color": color,
                "window": {"min": float(limits[0]), "max": float(limits[1]), "start": start, "end": end},
                "active": number < _MOST_SHOWN_CHANNELS and not is_alpha,
                "inverted": metadata.colors == "min-is-white",
            }
        )
    model = "greyscale" if count == 1 and channels[0]["color"] == "FFFFFF" else "color"
    return {"channels": channels, "rdefs": {"model": model, "defaultT": 0, "defaultZ": lengths.get("z", 1) // 2}}


def _sampled_range(layout: Layout, channel: int, folder: Location) -> tuple[float, float]:
    """From the middle of the plane that viewers show first, in the finest level that the patch covers."""
    fitting = (level for level, array in enumerate(layout.levels) if max(array.shape[-2:]) <= _PATCH_SIDE)
    level = next(fitting, len(layout.levels) - 1)
    array = layout.levels[level]
    sides = [
        min(length, _PATCH_SIDE) if name in "yx" else 1
        for name, length in zip(array.axis_names, array.shape, strict=True)
    ]
    start = [
        {"t": 0, "c": channel}.get(name, (length + 1 - side) // 2)
        for name, length, side in zip(array.axis_names, array.shape, sides, strict=True)
    ]
    pixels = layout.read(folder, level, Region.at(start, sides))
    return display_range(pixels[~missing_among(pixels, layout.sentinel)])
