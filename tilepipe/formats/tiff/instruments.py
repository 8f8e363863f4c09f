"""Pixel sizes that microscopes and their programs keep in private tags."""

from collections.abc import Callable
from typing import Any

from tilepipe.formats.metadata import Spacing, make_spacing
from tilepipe.geometry.units import LENGTHS, unit_name

Spacings = dict[str, Spacing | None]  # by axis; None where the instrument says that it knows none


def instrument_spacings(file: Any) -> Spacings:
    return next((read for kind, read in _READERS.items() if getattr(file, f"is_{kind}")), _gatan)(file)


def _micromanager(file: Any) -> Spacings:
    summary = file.micromanager_metadata.get("Summary", {})
    described = {**summary, **file.pages.first.tags.valueof("MicroManagerMetadata")}
    sizes = [described[key] for key in ("PixelSizeUm", "PixelSize_um") if key in described]
    size = make_spacing(next(filter(None, sizes), None), "micrometer")
    depth = make_spacing(abs(float(summary.get("z-step_um") or 0)), "micrometer")
    interval = None if summary.get("CustomIntervals_ms") else make_spacing(summary.get("Interval_ms"), "millisecond")
    return {**(dict.fromkeys("YX", size) if sizes else {}), **_known({"Z": depth, "T": interval})}


def _metaseries(file: Any) -> Spacings:
    plane = file.metaseries_metadata.get("PlaneInfo", {})
    if not plane.get("spatial-calibration-state") or not (unit := unit_name(plane.get("spatial-calibration-units"))):
        return {}
    return _known({axis: make_spacing(plane.get(f"spatial-calibration-{axis.lower()}"), unit) for axis in "YX"})


def _fei(file: Any) -> Spacings:
    sections = (file.fei_metadata.get(name, {}) for name in ("Scan", "EScan", "IScan"))
    scan: dict[str, Any] = next((each for each in sections if each.get("PixelWidth")), {})
    return _from_meters(scan.get("PixelHeight") or scan.get("PixelWidth"), scan.get("PixelWidth"))


def _zeiss(file: Any) -> Spacings:
    described = file.sem_metadata
    named, unnamed = described.get("ap_image_pixel_size"), described.get("", ())
    if named is None and len(unnamed) > 3 and isinstance(unnamed[3], float):
        # This one, like `ap_pixel_size`, is for a screen of 1,024 columns.
        size = unnamed[3] * 1024 / file.pages.first.imagewidth
        return _from_meters(size, size)
    _, size, unit = named or described.get("ap_pixel_size") or (None, None, None)
    return _known(dict.fromkeys("YX", make_spacing(size, unit_name(unit))))


def _tvips(file: Any) -> Spacings:
    return _known({axis: make_spacing(file.tvips_metadata.get(f"PixelSize{axis}"), "nanometer") for axis in "YX"})


def _sis(file: Any) -> Spacings:
    sizes = [(file.sis_metadata or {}).get(f"pixelsize{axis}") for axis in "yx"]
    return {} if sizes == [1, 1] else _from_meters(*sizes)  # a meter a pixel is what it has before any calibration


def _eer(file: Any) -> Spacings:
    return _from_meters(*(file.eer_metadata.get(f"sensorPixelSize.{side}") for side in ("height", "width")))


def _gatan(file: Any) -> Spacings:
    """DigitalMicrograph's tags are ones that any program may use, so only a length with its unit counts."""
    value, codes = file.pages.first.tags.valueof, {"X": (65009, 65003), "Y": (65010, 65004)}
    stated = {axis: (value(step), unit_name(value(unit))) for axis, (step, unit) in codes.items()}
    is_sized = all(isinstance(step, float) and unit in LENGTHS for step, unit in stated.values())
    return _known({axis: make_spacing(*each) for axis, each in stated.items()}) if is_sized else {}


def _from_meters(height: Any, width: Any) -> Spacings:
    sizes = {"Y": float(height or 0), "X": float(width or 0)}
    return _known({axis: make_spacing(f"{size * 1e6:.12g}", "micrometer") for axis, size in sizes.items()})


def _known(spacings: Spacings) -> Spacings:
    return {axis: spacing for axis, spacing in spacings.items() if spacing}


_READERS: dict[str, Callable[[Any], Spacings]] = {
    "micromanager": _micromanager,
    "metaseries": _metaseries,
    "fei": _fei,
    "sem": _zeiss,
    "tvips": _tvips,
    "sis": _sis,
    "eer": _eer,
}
