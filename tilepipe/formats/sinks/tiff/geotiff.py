"""The tags of GeoTIFF and of GDAL. GDAL writes them for an image of one pixel, and they are taken from that."""

import io
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tifffile

from tilepipe.formats.layouts.layout import Layout
from tilepipe.formats.metadata import Georeference, Metadata
from tilepipe.formats.sinks.tiff.join import Tag
from tilepipe.formats.sinks.tiff.tags import ORIENTATION_ATTRIBUTE, sample_count
from tilepipe.geometry.axis_names import role_of
from tilepipe.geometry.silence import silenced
from tilepipe.storage.atomic_files import without_nan

# Pixel scale, tie points, transformation, geo keys with their numbers and texts, GDAL's metadata, and RPCs.
_TAGS = (33550, 33922, 34264, 34735, 34736, 34737, 42112, 50844)


class GeoTags(NamedTuple):
    tags: dict[int, Tag]
    lost_crs: str | None = None  # one that GeoTIFF's keys cannot express


def channel_of_each_band(layout: Layout) -> list[int] | None:
    """None where the channels are pages, and GDAL sees only the first."""
    array = layout.levels[0]
    others = [axis for axis in range(len(array.shape)) if axis not in layout.arrangement.yx]
    lengths = [array.shape[axis] if role_of(array.axis_names[axis]) == "c" else 1 for axis in others]
    channels = np.arange(np.prod(lengths, dtype=int)).reshape(lengths)
    if layout.name == "geo":
        channels = np.broadcast_to(channels, [array.shape[axis] for axis in others])
    return channels.ravel().tolist() if channels.size == sample_count(layout) else None


def geo_tags(layout: Layout, metadata: Metadata) -> GeoTags:
    count, channels, place = sample_count(layout), channel_of_each_band(layout), metadata.georeference or Georeference()
    items = {key: each for key, each in metadata.attributes.items() if key != ORIENTATION_ATTRIBUTE}
    if place.control_points:
        items.pop("AREA_OR_POINT", None)  # under which GDAL 3.10 moves them by a pixel
    names = [metadata.channels[each].name for each in channels or () if metadata.channels and layout.name != "ome"]
    scalings = list(metadata.scalings * count)
    if len(metadata.scalings) > 1:
        scalings = [metadata.scalings[each] for each in channels or ()]
    units = list(metadata.units * count if len(metadata.units) == 1 else metadata.units)
    if len(units) != count:  # a channel is several bands, as at several times, or GDAL sees only the first
        units = [units[each] for each in channels] if channels and len(units) == max(channels) + 1 else []
    # Units have a place of their own.
    if any(units) and isinstance(items.get("units"), str):
        del items["units"]
    if len(set(units)) > 1:
        items["band_metadata"] = [{key: its[key] for key in its if key != "units"} for its in metadata.band_items]
    if not (any(place) or items or any(names) or scalings or any(units)):
        return GeoTags({})  # and GDAL, which is slow to load, is spared

    import rasterio

    crs = rasterio.CRS.from_user_input(place.code or place.wkt) if place.code or place.wkt else None
    profile = {"width": 1, "height": 1, "count": count, "dtype": "uint8", "photometric": "MINISBLACK"}
    with silenced(), rasterio.Env(GDAL_PAM_ENABLED="NO"), rasterio.MemoryFile() as memory:
        with memory.open(driver="GTiff", endianness="LITTLE", **profile) as image:
            _place(image, place, crs)
            _describe(image, items)
            for band, name in enumerate(names, 1):
                image.set_band_description(band, _printable(name or ""))
            if len(metadata.band_roles) == count and not (metadata.is_rgb or metadata.has_alpha):
                image.colorinterp = [rasterio.enums.ColorInterp[each] for each in metadata.band_roles]
            if any(units):
                image.units = list(map(_printable, units))
            if scalings:
                image.scales, image.offsets = zip(*scalings, strict=True)
        content = memory.read()
        with memory.open() as image:
            is_kept = crs is None or (image.crs or image.gcps[1]) == crs
    with tifffile.TiffFile(io.BytesIO(content)) as file:
        found = [tag for tag in file.pages.first.tags if tag.code in _TAGS]
        tags = {tag.code: Tag(tag.dtype, tag.count, content[tag.valueoffset :][: tag.valuebytecount]) for tag in found}
    return GeoTags(tags, None if is_kept or crs is None else crs.to_wkt(version="WKT2_2019"))


def _place(image: Any, place: Georeference, crs: Any) -> None:
    import rasterio
    from rasterio.control import GroundControlPoint
    from rasterio.rpc import RPC

    if place.control_points and place.transform is None:
        image.gcps = [GroundControlPoint(*point) for point in place.control_points], crs or rasterio.CRS()
    else:
        if crs is not None:
            image.crs = crs
        if place.transform is not None:
            image.transform = rasterio.Affine(*place.transform)
    if place.rpcs:
        image.rpcs = RPC(**place.rpcs)


def _describe(image: Any, attributes: Mapping[str, Any]) -> None:
    items = dict(attributes)
    of_bands = items.get("band_metadata")
    if isinstance(of_bands, list) and len(of_bands) == image.count and all(isinstance(each, dict) for each in of_bands):
        for band, its_items in enumerate(items.pop("band_metadata"), 1):
            image.update_tags(band, **_as_text(its_items))
    image.update_tags(**_as_text(items))


def _as_text(items: Mapping[str, Any]) -> dict[str, str]:
    texts = {key: each if isinstance(each, str) else json.dumps(without_nan(each)) for key, each in items.items()}
    # GDAL ends a key at either sign, and rasterio takes two names for its own arguments.
    keys = (_printable(key).replace("=", "_").replace(":", "_") + "_" * (key in ("bidx", "ns")) for key in texts)
    return dict(zip(keys, map(_printable, texts.values()), strict=True))


def _printable(text: str) -> str:
    return "".join(each for each in text if each.isprintable() or each in "\n\t")
