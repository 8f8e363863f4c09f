"""The images that tifffile finds in OME-TIFF and in instruments' formats, checked against the pages."""

import math
from typing import Any

import tifffile

from tilepipe.errors import TilepipeError
from tilepipe.formats.tiff.directories import Directories, is_extra
from tilepipe.formats.tiff.images import Series, fitted, plain_series, shortfall
from tilepipe.formats.tiff.parser import MisfitError
from tilepipe.geometry.regions import format_shape

# These are told by text, which other programs copy. The last four are known only to a newer tifffile.
SLIDE_KINDS = ("svs", "ndpi", "scn", "qpi", "bif", "philips", "huron", "mikroscan", "motic", "trestle")
OTHER_KINDS = (*SLIDE_KINDS, "ndtiff", "fluoview", "stk", "sis", "avs", "eer", "flimage", "mdgel")
_SLIDE_EXTRAS = ("thumbnail", "label", "macro", "overview", "map")


def format_series(directories: Directories, file: Any) -> list[Series]:
    """`file` is that of the directories, or the same one opened with another description."""
    try:
        found = list(file.series)
    except TilepipeError:
        raise
    except Exception as error:
        has_more = file.is_ome and any(map(is_extra, directories.chain))
        if has_more or any(getattr(file, f"is_{kind}", False) for kind in SLIDE_KINDS):
            raise MisfitError("it names pages that the file does not have") from error
        raise
    if any(each.kind in ("generic", "geotiff") for each in found):
        if file.is_ome:
            raise MisfitError("it names no image that the file has")
        return plain_series(directories, directories.chain)
    by_offset = {page.offset: page for page in directories.chain}
    series = []
    for image in found:
        first, *levels = (_checked(file, by_offset, level) for level in image.levels)
        first.levels += levels
        first.is_extra |= image.kind in SLIDE_KINDS and str(image.name).lower() in _SLIDE_EXTRAS
        series.append(first)
    if series[0].kind == "mmstack":
        _check_acquisition(file, series[0])
    return series


def _checked(file: Any, by_offset: dict[int, Any], image: Any) -> Series:
    key, shape, kind = image.keyframe, tuple(image.shape), image.kind
    if image.is_truncated or len(image) == 1 == math.prod(shape) // key.size:
        series = Series([image[0]], shape, image.axes, key, kind, image.name, image.transform)
        return series.amend(is_new=image.transform is not None)
    pages, is_moved = [], False
    for page in image:
        actual: Any = page
        # A frame takes all but its offsets from another page, and Micro-Manager's guess those too. LSM's are mended.
        if isinstance(page, tifffile.TiffFrame) and kind not in ("lsm", "ndtiff"):
            actual = by_offset.get(page.offset, page) if page.parent is file else page
            actual = _reread(page) if kind == "mmstack" and actual is page else actual
            if actual is not None and actual.keyframe.hash != key.hash and is_extra(actual):
                actual = None
            is_moved |= actual is not None and actual.dataoffsets[0] != page.dataoffsets[0]
        pages.append(actual)
    if len(pages) * key.size > math.prod(shape):
        raise MisfitError(f"it gives the shape {format_shape(shape)} to {len(pages):,} pages")
    return fitted(pages, shape, image.axes, key, kind, image.name).amend(is_new=is_moved)


def _reread(frame: Any) -> Any:
    """From another file of the acquisition."""
    if not frame.offset:
        return None
    handle = frame.parent.filehandle
    was_closed = handle.closed
    handle.open()
    try:
        return tifffile.TiffFrame(frame.parent, frame.index, offset=frame.offset, keyframe=frame.keyframe)
    finally:
        if was_closed:
            handle.close()


def _check_acquisition(file: Any, series: Series) -> None:
    """tifffile looks for Micro-Manager's other files by name, and lets their planes replace this one's."""
    described = file.micromanager_metadata
    inside = {page.offset for page in series if page.parent is file}
    indexed = {tuple(row[:4]): row[4] for row in described["IndexMap"].tolist() if row[4]}
    if len(inside) < len(series) and len(inside) < len(indexed):
        raise MisfitError("another file beside it claims the same planes; keep each acquisition apart")
    if len(series) < (claimed := claimed_planes(described)) and not series.notes:
        series.amend(shortfall(len(series), claimed))


def claimed_planes(described: Any) -> int:
    """By Micro-Manager's metadata."""
    return math.prod(int(described["Summary"].get(key, 1)) for key in ("Channels", "Slices", "Frames", "Positions"))
