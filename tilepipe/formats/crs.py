"""What PROJ is asked about a CRS. pyproj is imported only then."""

import math
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from tilepipe.geometry.silence import silenced
from tilepipe.geometry.units import METERS, unit_name

# With those that only maps have.
_METERS = {**METERS, "feet": METERS["foot"], "us_survey_foot": 1200 / 3937, "us_survey_feet": 1200 / 3937}
_RADIANS = {"rad": 1, "radian": 1, "radians": 1, "microradian": 1e-6, "microradians": 1e-6}
# PROJ would take any other words for the CRS whose name is most like them.
_DEFINITION = re.compile(r".*[:=\[{].*|[0-9]+|WGS ?(84|72)|NAD(27|83)", re.DOTALL | re.IGNORECASE)


def wkt_of(given: Any) -> str:
    """Of a code, PROJJSON or a PROJ string."""
    import pyproj

    if isinstance(given, str) and not _DEFINITION.fullmatch(given):
        raise ValueError(f"{given!r} is no CRS")
    with silenced():
        return pyproj.CRS.from_user_input(given).to_wkt()


def wkt_of_parameters(grid_mapping: Mapping[str, Any]) -> str:
    import pyproj

    return pyproj.CRS.from_cf(dict(grid_mapping)).to_wkt()


def is_same(wkt: str, given: Any) -> bool:
    import pyproj

    try:
        return pyproj.CRS.from_wkt(wkt).equals(wkt_of(given), ignore_axis_order=True)
    except (pyproj.exceptions.CRSError, ValueError):
        return False


@lru_cache(maxsize=8)
def cf_attributes(wkt: str | None) -> dict[str, dict[str, Any]]:
    """Those of the grid mapping, under "mapping", and of the axes "X" and "Y"; as far as CF has any for this CRS."""
    if not wkt:
        return {}
    import pyproj

    try:
        with silenced():  # of parameters that only the WKT can hold
            crs = pyproj.CRS.from_wkt(wkt)
            return {"mapping": crs.to_cf(), **{each["axis"]: each for each in crs.cs_to_cf() if "axis" in each}}
    except (pyproj.exceptions.CRSError, KeyError):
        return {}


def meters_in(units: object) -> float | None:
    """Of a length as CF writes it, such as "km" or "0.3048 metre"."""
    count, _, name = str(units).strip().rpartition(" ")
    meters = _METERS.get((unit_name(name) or "").lower())
    return meters * float(count or 1) if meters and re.fullmatch(r"([0-9]+\.?[0-9]*)?", count) else None


def factor_into(wkt: str, units: object) -> float:
    """What turns coordinates in `units` into those of the CRS."""
    meters, radians = meters_in(units), _RADIANS.get(str(units).lower())
    if not (meters or radians):
        return 1
    import pyproj

    crs = pyproj.CRS.from_wkt(wkt)
    if radians and not crs.is_geographic:
        # A geostationary satellite's coordinates are the angles of its scan.
        meters = radians * cf_attributes(wkt).get("mapping", {}).get("perspective_point_height", 0)
    size = radians if crs.is_geographic else meters
    factor: float = size / crs.axis_info[0].unit_conversion_factor if size else 1
    return 1 if math.isclose(factor, 1) else factor


@lru_cache(maxsize=64)
def is_same_crs(one: str | None, other: str | None) -> bool:
    """A .prj spells a CRS in other words than a GeoTIFF, and with its axes in the other order."""
    from rasterio.crs import CRS

    if not (one and other):
        return False
    return bool(CRS.from_wkt(one) == CRS.from_wkt(other) or _in_esris_words(one) == _in_esris_words(other) != "")


def _in_esris_words(wkt: str) -> str:
    from rasterio.crs import CRS
    from rasterio.errors import CRSError

    try:
        return str(CRS.from_wkt(wkt).to_wkt(version="WKT1_ESRI"))
    except CRSError:
        return ""
