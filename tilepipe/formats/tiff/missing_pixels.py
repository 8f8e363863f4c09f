"""Which pixels of a TIFF are missing.

As in GDAL, only the first of these that a file has counts: a mask, a nodata colour, nodata values, alpha.
"""

import contextlib
import re
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple
from xml.etree.ElementTree import ParseError

import numpy as np

from tilepipe.errors import InputError, RequestError
from tilepipe.formats.tiff import gdal, pam
from tilepipe.formats.tiff.mask_kinds import BandMask, ColorMask, NearMask, StoredMask
from tilepipe.formats.tiff.nodata import has_tolerance, may_be_rounded, normal_spelling, parse_nodata
from tilepipe.formats.tiff.picks import Pick
from tilepipe.formats.tiff.series import levels_of, opened
from tilepipe.geometry.pixels import as_pixel
from tilepipe.storage.paths import Stamp, is_a_file, stamp_of, suffixed
from tilepipe.storage.urls import Location
from tilepipe.values import Number, as_number

Mask = StoredMask | ColorMask | BandMask | NearMask

_GDAL_NODATA = 42113
_SHARED_BY_BANDS = 2  # among GDAL's flags of a mask
_RGB, _PALETTE = 2, 3
_ALPHA = (1, 2)  # as an extra sample


class MissingPixels(NamedTuple):
    nodata: Number | None
    unwritten: Number | None  # what a tile that was never written holds
    mask: Mask | None
    unread: str | None
    notes: tuple[str, ...] = ()
    reading: int = 1
    colors: str | None = None  # where they tell whether the last band is alpha


class _UnreadError(InputError):
    """Says what the file has, as `Source.unread_missing` does."""


class _Declared(NamedTuple):
    """The nodata values of the bands."""

    values: Sequence[Number | None] = (None,)
    unwritten: Number | None = None
    unread: str | None = None
    is_new: bool = False  # they are not what the tag, or else a sidecar's first band, literally says


def missing_pixels(path: Location, stamp: Stamp, file: Any, chosen: Any, image: Any) -> MissingPixels:
    """`image` is a level of the series `chosen`."""
    page = chosen.keyframe
    if page.dtype is None:
        return MissingPixels(None, None, None, None)
    # GDAL applies them to a file's first image only.
    sidecars = gdal.sidecars(path) if page.offset == file.pages.first.offset else []
    declared = _declared(path, page, sidecars)
    number = next(number for number, each in enumerate(file.series) if each is chosen)
    level = [each.shape for each in levels_of(file, number)].index(image.shape)
    pick = Pick(path, stamp, number, level, declared.unwritten)
    try:
        found = (
            _by_stored_mask(pick, file, page, image, declared)
            or _by_color(pick, page, image, sidecars)
            or _by_values(image, declared)
            or _by_alpha(pick, file, page, image, sidecars)
            or MissingPixels(declared.values[0], None, None, None)
        )
    except _UnreadError as error:
        found = MissingPixels(declared.values[0], None, None, str(error))
    is_passed_over = not (isinstance(found.mask, StoredMask) or found.unread) and _mask_suffix(path) == ".msk"
    is_new = declared.is_new or is_passed_over or gdal.is_described_anew(path, page, sidecars)
    return found._replace(unwritten=declared.unwritten, reading=max(found.reading, 1 + is_new))


def _masked(mask: Mask, *notes: str, is_new: bool = True) -> MissingPixels:
    return MissingPixels(None, None, mask, None, notes, 1 + is_new)


def _by_stored_mask(pick: Pick, file: Any, page: Any, image: Any, declared: _Declared) -> MissingPixels | None:
    if page.is_mask:
        return None
    masks = [(number, series) for number, series in enumerate(file.series) if series.keyframe.is_mask]
    path, stamp, suffix = pick.path, pick.stamp, "" if masks else _mask_suffix(pick.path)
    with contextlib.ExitStack() as stack:
        if suffix:
            path = suffixed(path, suffix)
            stamp, sidecar = stamp_of(path), stack.enter_context(opened(path))
            masks = list(enumerate(sidecar.series)) if _is_gdals(sidecar.pages.first, page) else []
        fitting = [
            StoredMask(Pick(path, stamp, number, level), axes, suffix)
            for number, series in masks
            for level, each in enumerate(series.levels)
            if (axes := _axes_in(each, image))
        ]
    if not masks:
        return None
    if len(fitting) != 1:
        raise _UnreadError("a mask that cannot be matched to this image")
    overrules = declared.unread is not None or any(value is not None for value in declared.values)
    notes = ["as in GDAL, its mask overrules its nodata value; give that with --nodata to apply both"] * overrules
    return _masked(fitting[0], *notes, is_new=overrules or suffix.isupper() or len(fitting[0].axes) > 2)


def _by_color(pick: Pick, page: Any, image: Any, sidecars: list[Location]) -> MissingPixels | None:
    stated, dtype = _nodata_color(page, sidecars), _type_of(page)
    if len(stated) < 2:
        return None
    values = (_value(text, dtype) for text in stated)
    color = tuple(pixel for value in values if value is not None and (pixel := as_pixel(value, dtype)) is not None)
    if len(color) != page.samplesperpixel or len(image) > 1:
        raise _UnreadError(f"the nodata colour {' '.join(stated)!r}")
    return _masked(ColorMask(pick, _band_axis(image), 0, color))


def _by_values(image: Any, declared: _Declared) -> MissingPixels | None:
    if declared.unread:
        raise _UnreadError(declared.unread)
    pixels = [None if value is None else as_pixel(value, _type_of(image.keyframe)) for value in declared.values]
    if len(set(map(repr, pixels))) > 1:  # NaN equals nothing
        if not all(image.keyframe.databytecounts):
            raise _UnreadError("a nodata value for each band, over tiles that were never written")
        return _masked(BandMask(_band_axis(image), tuple(pixels)))
    if (nodata := pixels[0]) is None:
        return None
    mask = NearMask(nodata) if has_tolerance(nodata) else None
    return MissingPixels(declared.values[0], None, mask, None, reading=1 + may_be_rounded(nodata))


def _by_alpha(pick: Pick, file: Any, page: Any, image: Any, sidecars: list[Location]) -> MissingPixels | None:
    """GDAL's rule, for maps and pictures. Scientists' programs call any fourth channel alpha, and hide nothing."""
    if page.samplesperpixel not in (2, 4) or page.dtype not in ("u1", "u2"):
        return None
    if page.photometric > _PALETTE and page.bitspersample == 8:
        return None  # GDAL turns CMYK, Lab and YCbCr into RGBA, whose alpha is none of the stored bands
    is_tagged = bool(page.extrasamples) and page.extrasamples[-1] in _ALPHA
    is_overruled = re.search(r'<ColorInterp>|role="colorinterp"', gdal.items_text(page, sidecars))
    is_alpha = gdal.ends_in_alpha(pick.path, page) if is_overruled else is_tagged
    if not (is_alpha or is_tagged):
        return None
    first = file.pages.first
    is_described = first.is_shaped or first.is_ome or first.is_imagej or first.is_lsm or first.is_micromanager
    is_array = is_described or first.software.startswith("tifffile")
    if not is_alpha or (is_array and (len(image) > 1 or not gdal.is_georeferenced(pick.path, page, sidecars))):
        # An output that called the band alpha would hide pixels that the input shows.
        return MissingPixels(None, None, None, None, colors="rgb" if page.photometric == _RGB else None)
    mask = ColorMask(pick, _band_axis(image), page.samplesperpixel - 1, (_type_of(page).type(0),))
    found = _masked(mask, "its alpha band is a mask: where that is 0, all bands are missing")
    colors = "rgba" if page.samplesperpixel == 4 else "gray-alpha"
    return found._replace(colors=None if page.photometric in (0, _PALETTE) else colors)


def _type_of(page: Any) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(page.dtype).newbyteorder("=")
    return dtype


def _declared(path: Location, page: Any, sidecars: list[Location]) -> _Declared:
    # Read as text: tifffile's reading turns some values near the float32 minimum into 0.
    tag, dtype = str(page.tags.valueof(_GDAL_NODATA) or "").strip(" \0"), _type_of(page)
    try:
        texts, color = [each or tag for each in _nodata_beside(path, page, sidecars)], _nodata_color(page, sidecars)
        values = [_value(text, dtype) for text in (color if len(color) == 1 else texts)]
        return _Declared(values, _value(texts[0], dtype), is_new=_is_read_anew(tag or texts[0], values, dtype))
    except _UnreadError as error:
        return _Declared(unread=str(error))


def _nodata_beside(path: Location, page: Any, sidecars: list[Location]) -> list[str]:
    """For each band, or an empty text."""
    texts: dict[int, str] = {}
    if (sidecar := suffixed(path, pam.SUFFIX)) in sidecars:
        try:
            texts = pam.nodata_texts(sidecar)
        except (ParseError, ValueError, struct.error) as error:
            if b"NoDataValue" in sidecar.read_bytes():
                raise _UnreadError(f"a nodata value in the damaged file {sidecar.name}") from error
    elif any(map(gdal.is_erdas, sidecars)):
        texts = {band: repr(value) for band, value in enumerate(gdal.nodata_values(path)) if value is not None}
    return [texts.get(band, "") for band in range(page.samplesperpixel)]


def _value(text: str, dtype: np.dtype[Any]) -> Number | None:
    try:
        return parse_nodata(text, dtype) if text else None
    except RequestError:
        raise _UnreadError(f"the nodata value {text!r}") from None


def _is_read_anew(text: str, values: list[Number | None], dtype: np.dtype[Any]) -> bool:
    """Whether `values` hide other pixels than `text` does, taken literally for all bands."""
    try:
        literal = as_pixel(as_number("nodata", normal_spelling(text)), dtype) if text else None
    except RequestError:
        return True
    return any(repr(None if value is None else as_pixel(value, dtype)) != repr(literal) for value in values)


def _mask_suffix(path: Location) -> str:
    suffixes = (".msk",) if gdal.is_probed_briefly(path) else (".msk", ".MSK")
    return next((suffix for suffix in suffixes if is_a_file(suffixed(path, suffix))), "")


def _is_gdals(mask: Any, page: Any) -> bool:
    """GDAL passes over a .msk that does not say which bands it is for."""
    flags = re.findall(r'"INTERNAL_MASK_FLAGS_\d+">\s*(\d+)', gdal.items_text(mask))
    is_each_bands = [not int(each) & _SHARED_BY_BANDS for each in flags]
    wanted = page.samplesperpixel if any(is_each_bands) else 1
    if flags and (len(flags) < page.samplesperpixel or len(set(is_each_bands)) > 1 or mask.samplesperpixel != wanted):
        raise _UnreadError("a mask for only some of its bands")
    return bool(flags)


def _axes_in(mask: Any, image: Any) -> tuple[int, ...]:
    """The image's axis for each of the mask's; none if they do not fit."""
    if mask.shape == image.shape and mask.axes.find("S") == image.axes.find("S"):
        return tuple(range(len(image.shape)))
    if len(image) > 1 or not set(mask.axes) <= set(image.axes):
        return ()
    axes = tuple(map(image.axes.rindex, mask.axes))
    return axes if tuple(image.shape[axis] for axis in axes) == mask.shape else ()


def _nodata_color(page: Any, sidecars: list[Location]) -> list[str]:
    stated = re.findall(r'"NODATA_VALUES">([^<]*)', gdal.items_text(page, sidecars))
    texts: list[str] = stated[-1].split() if stated else []
    return texts if len(texts) == page.samplesperpixel else []


def _band_axis(image: Any) -> int:
    page = image.keyframe
    following = page.shape[1:] if page.planarconfig == 2 else ()
    # tifffile's description may add axes of length 1, and name none.
    long_axes = [axis for axis, length in enumerate(image.shape) if length > 1]
    return long_axes[-1 - sum(length > 1 for length in following)]
