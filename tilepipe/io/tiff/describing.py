"""Gathers what a TIFF says of its image, whichever program wrote it."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from tilepipe.geometry.regions import Shape
from tilepipe.io.metadata import Metadata
from tilepipe.io.source import noting_failure
from tilepipe.io.tiff import gdal
from tilepipe.io.tiff.microscopy import microscopy_metadata
from tilepipe.io.tiff.ome import ome_metadata

_COLORS = {0: "min-is-white", 2: "rgb", 3: "palette", 6: "rgb"}  # by photometric interpretation
_NOTES = {
    "min-is-white": "a min-is-white image: its stored values are filtered, so the least is the brightest",
    "palette": "a palette image: its indices are filtered, not their colours",
}


class Description(NamedTuple):
    metadata: Metadata
    notes: list[str]
    reading: int = 1


def describe_image(path: Path, file: Any, series: int, shape: Shape) -> Description:
    """For the level that has `shape`."""
    base = file.series[series]
    page, metadata = base.keyframe, Metadata()
    notes: list[str] = []
    with noting_failure("pixel size and channels", notes):
        metadata = _ome(file, series) if base.kind == "ome" else microscopy_metadata(file, base)
    if gdal.has_geo_tags(page) or gdal.sidecars(path):
        with noting_failure("georeference", notes):
            geo, _ = gdal.geo_metadata(path, page)
            metadata = replace(
                geo,
                domain=geo.domain or metadata.domain,
                name=metadata.name,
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
    notes += [_NOTES[colors]] if colors in _NOTES else []
    if page.tags.valueof("Orientation", 1) != 1:
        notes.append("the file's orientation tag is ignored: rows and columns are taken as they are stored")
    if shape != base.shape:
        sides = zip(base.shape, shape, strict=True)
        factors = [_factor(whole, part, is_exact=metadata.georeference is not None) for whole, part in sides]
        metadata = metadata.coarser(factors, base.axes.rfind("Y"), base.axes.rfind("X"))
    return Description(metadata, notes)


def _ome(file: Any, series: int) -> Metadata:
    image = file.series[series]
    metadata = ome_metadata(file.ome_metadata, series, image.axes)
    if image.axes.index("X") in metadata.spacings:
        return metadata
    return replace(metadata, spacings={**microscopy_metadata(file, image).spacings, **metadata.spacings})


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
