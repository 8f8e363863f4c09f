"""Pixel sizes and channels of the TIFFs that microscopes and their programs write, other than OME-TIFF."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tilepipe.formats.metadata import (
    MICROSCOPY,
    Channel,
    Metadata,
    make_scalings,
    make_spacing,
    make_window,
    with_spacings,
)
from tilepipe.formats.tiff.descriptions import shaped_metadata
from tilepipe.geometry.units import unit_name

_KINDS = ("svs", "ndpi", "scn", "qpi", "bif", "philips", "lsm", "stk", "metaseries", "micromanager", "scanimage")
_INCH = 25_400
_MICROMETERS = {2: _INCH, 3: 10_000, 4: 1000, 5: 1}  # in each ResolutionUnit
# Programs that know no size write up to this many dots an inch.
_SCREEN_DOTS = 96
_MOST_PRINT_DOTS = 2400
_USUAL_DOTS = (72, 96, 100, 120, 144, 150, 180, 200, 240, 300, 350, 360, 400, 600, 720, 1200, 1440, 2400, 4800, 9600)


def microscopy_metadata(file: Any, series: Any) -> Metadata:
    """A file of no microscopy format still gets the pixel size of its resolution tags."""
    page, axes = series.keyframe, series.axes
    if file.is_imagej and file.imagej_metadata:
        return _imagej(file.imagej_metadata, page, axes, series.shape)
    if "unit" in (shaped := shaped_metadata(page)):
        return replace(_imagej(shaped, page, axes, series.shape), domain=None)  # ImageJ's keys, in tifffile's form
    sizes, channels = _tagged_sizes(page), tuple[Channel, ...]()
    if page.is_svs and (found := re.search(r"\|\s*MPP\s*=\s*([\d.,]+)", page.description)):
        sizes = dict.fromkeys("YX", float(found[1].replace(",", ".")))
    elif file.is_lsm:
        sizes = {axis: 1e6 * file.lsm_metadata[f"VoxelSize{axis}"] for axis in "ZYX"}
        channels = tuple(map(Channel, (file.lsm_metadata.get("ChannelColors") or {}).get("ColorNames", ())))
    is_microscopy = any(getattr(page, f"is_{kind}", False) or getattr(file, f"is_{kind}", False) for kind in _KINDS)
    spacings = {axis: make_spacing(size, "micrometer") for axis, size in sizes.items()}
    return with_spacings(Metadata(MICROSCOPY if is_microscopy else None, channels=channels), spacings, axes)


def is_sized_anew(file: Any, series: Any) -> bool:
    """Whether the first release took another pixel size from the same tags."""
    page, first = series.keyframe, file.pages.first
    if file.is_imagej and (described := file.imagej_metadata):
        is_unknown = "ResolutionUnit" in page.tags and not unit_name(described.get("unit")) and _is_for_print(page)
        return is_unknown or _is_in_centimeters(described, page)
    if "unit" in {**shaped_metadata(first), **shaped_metadata(page)}:
        return bool(page.offset != first.offset or file.is_stack or _is_in_centimeters(shaped_metadata(page), page))
    is_overruled = file.is_lsm or (page.is_svs and "MPP" in page.description)
    return (
        _is_for_print(page) and not is_overruled and (page.resolutionunit != 2 or min(page.resolution) > _SCREEN_DOTS)
    )


def imagej_calibration(file: Any) -> dict[str, Any] | None:
    """A curve from the stored values to measured ones. ImageJ's filters work on the stored values too."""
    described = file.imagej_metadata or {}
    coefficients = [described[key] for number in range(10) if (key := f"c{number}") in described]
    if not described.get("cf"):
        return None
    return {"function": described["cf"], "coefficients": coefficients, "unit": described.get("vunit")}


def _is_for_print(page: Any) -> bool:
    """Whether the resolution is one that people choose for paper or a screen."""
    if "XResolution" not in page.tags:
        return False
    dots = min(page.resolution)
    if page.resolutionunit == 3:
        in_centimeters = (each / 2.54 for each in _USUAL_DOTS)
        return any(abs(dots - each) < 0.02 or dots in (int(each), round(each)) for each in in_centimeters)
    # 127 dots an inch are 5 a millimeter, so their multiples come from a scanner that was set to a pixel size.
    is_round = abs(dots - round(dots)) < 0.02 and round(dots) % 127 != 0
    is_chosen = is_round and (dots <= _MOST_PRINT_DOTS or round(dots) in _USUAL_DOTS)
    return bool(page.resolutionunit == 2 and (dots <= _SCREEN_DOTS or is_chosen))


def _is_in_centimeters(described: Mapping[str, Any], page: Any) -> bool:
    """Micro-Manager gives dots a centimeter beside the unit `um`, and ImageJ converts them."""
    return bool(page.resolutionunit == 3 and described.get("unit") == "um")


def _tagged_sizes(page: Any) -> dict[str, float]:
    """In micrometers."""
    unit = _MICROMETERS.get(page.resolutionunit)
    if unit is None or "XResolution" not in page.tags or min(page.resolution) <= 0 or _is_for_print(page):
        return {}
    return {axis: unit / dots for axis, dots in zip("XY", page.resolution, strict=True)}


def _imagej(described: Mapping[str, Any], page: Any, axes: str, shape: tuple[int, ...]) -> Metadata:
    tagged = {2: "inch", 3: "centimeter"}.get(page.resolutionunit) if "ResolutionUnit" in page.tags else None
    is_unknown = tagged and not unit_name(described.get("unit")) and _is_for_print(page)
    unit, spacings = unit_name(described.get("unit")) or (None if is_unknown else tagged), {}
    length = _MICROMETERS[3] if _is_in_centimeters(described, page) else 1
    steps = [length / dots if dots and not is_unknown else None for dots in page.resolution]
    for axis, step in zip("XYZ", (*steps, described.get("spacing", 1 if unit and "Z" in axes else None)), strict=True):
        if step is not None and (unit or step != 1):
            its_unit = unit_name(described.get(f"{axis.lower()}unit")) or unit
            spacings[axis] = make_spacing(step, its_unit, 0 - step * described.get(f"{axis.lower()}origin", 0))
    spacings["T"] = make_spacing(described.get("finterval"), unit_name(described.get("tunit", "s")))
    # Calibration function 0 is a straight line, by which ImageJ stores signed pixels.
    scalings = make_scalings([described["c1"]], [described["c0"]]) if described.get("cf") == 0 else ()
    channels = _imagej_channels(described, shape[axes.index("C")] if "C" in axes else 1) if "S" not in axes else ()
    return with_spacings(Metadata(MICROSCOPY, channels=channels, scalings=scalings), spacings, axes)


def _imagej_channels(described: Mapping[str, Any], count: int) -> tuple[Channel, ...]:
    # There is a label for each plane, and channels vary fastest.
    labels, tables = described.get("Labels", []), described.get("LUTs", [])
    labels = [labels] if isinstance(labels, str) else labels if count > 1 else []
    tables = np.reshape(tables, (-1, 3, 256))
    ranges = described.get("Ranges") or (described.get("min"), described.get("max"))
    return tuple(
        Channel(
            (labels[number].split("\n")[0] or None) if number < len(labels) else None,
            bytes(tables[number, :, -1].tolist()).hex().upper() if number < len(tables) else None,
            make_window(*ranges[2 * number : 2 * number + 2]) if 2 * number + 1 < len(ranges) else None,
        )
        for number in range(count)
    )
