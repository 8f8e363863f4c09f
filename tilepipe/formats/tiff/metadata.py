"""Gathers what a TIFF says of its image, whichever program wrote it."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from tilepipe.formats.metadata import GEOSPATIAL, MICROSCOPY, Metadata, Spacing, with_spacings
from tilepipe.formats.source import noting_failure
from tilepipe.formats.tiff import gdal
from tilepipe.formats.tiff.instruments import instrument_spacings
from tilepipe.formats.tiff.microscopy import imagej_calibration, is_sized_anew, microscopy_metadata
from tilepipe.formats.tiff.ome import ome_metadata, plane_size
from tilepipe.geometry.regions import Shape
from tilepipe.storage.urls import Location

_COLORS = {0: "min-is-white", 2: "rgb", 3: "palette", 6: "rgb"}  # by photometric interpretation
NOTES = {
    "min-is-white": "a min-is-white image: its stored values are filtered, so the least is the brightest",
    "palette": "a palette image: its indices are filtered, not their colours",
    "tiff_orientation": "rows and columns are taken as they are stored; the attribute tiff_orientation keeps the tag",
    "imagej_calibration": "as in ImageJ, stored values are filtered; the attribute imagej_calibration has their curve",
}


class Description(NamedTuple):
    metadata: Metadata
    notes: list[str]
    reading: int = 1


def describe_image(path: Location, file: Any, series: int, shape: Shape) -> Description:
    """For the level that has `shape`."""
    base = file.series[series]
    page, metadata = base.keyframe, Metadata()
    notes: list[str] = []
    # The whole part of an image that stopped early is listed after all images.
    number = next((number for number, each in enumerate(file.series) if each.whole_part is base), series)
    is_new = False
    with noting_failure("pixel size and channels", notes):
        metadata = ome_metadata(file.ome_metadata, number, base.axes) if base.kind == "ome" else metadata
        if base.axes.rfind("X") not in metadata.spacings:
            tagged, is_new = microscopy_metadata(file, base), is_sized_anew(file, base)
            spacings = {**tagged.spacings, **metadata.spacings}
            metadata = replace(metadata, spacings=spacings) if base.kind == "ome" else tagged
            sized = _with_instrument_sizes(file, base, metadata)
            metadata, is_new = sized, is_new or sized != metadata
    if base.kind == "row":  # its first axis runs through all others, so it has no step and no channels
        spacings = {axis: each for axis, each in metadata.spacings.items() if axis}
        metadata = replace(metadata, spacings=spacings, channels=(), plane_step=None)
    if gdal.has_geo_tags(page) or gdal.sidecars(path):
        with noting_failure("georeference", notes):
            geo = gdal.geo_metadata(path, page)
            metadata = replace(
                geo,
                domain=geo.domain or metadata.domain,
                name=metadata.name,
                ome_xml=metadata.ome_xml,
                spacings={} if geo.domain else metadata.spacings,
                channels=geo.channels or metadata.channels,
                scalings=geo.scalings or metadata.scalings,
            )
    # GDAL may add a colour map and leave the photometric tag as it was.
    is_mapped = page.photometric == 1 and page.colormap is not None and gdal.has_geo_tags(page)
    colors = "palette" if is_mapped else _COLORS.get(page.photometric)
    colors = "rgba" if colors == "rgb" and tuple(page.extrasamples) in ((1,), (2,)) else colors
    has_palette = colors == "palette" and page.colormap is not None
    metadata = replace(
        metadata, colors=colors, palette=tuple(map(tuple, page.colormap.T.tolist())) if has_palette else ()
    )
    notes += [NOTES[colors]] if colors in NOTES else []
    # Like GDAL and tifffile, we take rows, columns and values as they are stored. These say how to show them.
    orientation = page.tags.valueof("Orientation", 1)
    carried = {"tiff_orientation": int(orientation) if orientation in range(2, 9) else None}
    for name, value in (carried | {"imagej_calibration": imagej_calibration(file)}).items():
        if value is not None:
            metadata = replace(metadata, attributes={**metadata.attributes, name: value})
            notes.append(NOTES[name])
    if shape != base.shape:
        sides = zip(base.shape, shape, strict=True)
        factors = [_factor(whole, part, is_exact=metadata.georeference is not None) for whole, part in sides]
        metadata = metadata.coarser(factors, base.axes.rfind("Y"), base.axes.rfind("X"))
    return Description(metadata, notes, 1 + (is_new and metadata.domain != GEOSPATIAL))


def _with_instrument_sizes(file: Any, series: Any, metadata: Metadata) -> Metadata:
    """What an instrument says overrules the resolution tags, and OME-XML overrules that while it fits the planes."""
    size, first = (series.keyframe.imagelength, series.keyframe.imagewidth), file.pages.first
    found = instrument_spacings(file) if size == (first.imagelength, first.imagewidth) else {}
    if series.kind != "ome" and file.ome_metadata and plane_size(file.ome_metadata) == size:
        axes = "TZYX" if series.kind == "mmstack" else "YX"
        found |= {axes[axis]: each for axis, each in ome_metadata(file.ome_metadata, 0, axes).spacings.items()}
    known = {"Z": metadata.plane_step, **{series.axes[axis]: each for axis, each in metadata.spacings.items()}}
    if series.kind == "ome":
        found = {axis: each for axis, each in found.items() if axis in "YX" or not known.get(axis)}
    if all(_is_same(each, known.get(axis)) for axis, each in found.items()):
        return metadata
    return replace(with_spacings(metadata, known | found, series.axes), domain=MICROSCOPY)


def _is_same(one: Spacing | None, other: Spacing | None) -> bool:
    return one == other or bool(one and other and one.unit == other.unit and math.isclose(one.step, other.step))


def describe_storage(file: Any, page: Any) -> str:
    pieces = (
        f"tiles of {page.tilelength} x {page.tilewidth}" if page.is_tiled else f"strips of {page.rowsperstrip} rows"
    )
    codec = "uncompressed" if page.compression == 1 else getattr(page.compression, "name", "unknown codec").lower()
    order = ", big-endian" if file.byteorder == ">" else ""
    return f"{'BigTIFF' if file.is_bigtiff else 'TIFF'}, {pieces}, {codec}{order}"


def _factor(whole: int, part: int, *, is_exact: bool) -> float:
    """GDAL stretches an overview over the image. Microscopy's writers bin whole pixels, and round the level's size."""
    nearest = max(1, round(whole / part))
    return whole / part if is_exact or abs(whole / nearest - part) >= 1 else nearest
