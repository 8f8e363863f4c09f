"""The nodata values of a TIFF's bands, and the pixels that GDAL takes for them."""

import math
import re
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.geometry.pixels import as_pixel
from tilepipe.values import Number, as_number

# GDAL's tolerance is in units of this for both float widths.
_EPSILON = float(np.finfo("f4").eps)
_CACHED_PIXELS = 2**17


def normal_spelling(text: str) -> str:
    """Without decimal commas, and the words that old C libraries on Windows print."""
    return re.sub(r"1\.#INF.*", "inf", re.sub(r".*1\.#(QNAN|SNAN|IND).*", "nan", text.strip().replace(",", ".")))


def parse_nodata(text: str, dtype: np.dtype[Any]) -> Number:
    """As GDAL applies it to `dtype`. It may still be one that the type cannot hold."""
    text = normal_spelling(text)
    value = as_number("nodata", text)
    if dtype.kind in "iu" and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
        return value if value == int(value) else int(value)
    if dtype.kind != "f" or value != value or _is_finite_in(value, dtype):
        return value
    # Printing the type's limit in fewer digits may round it to beyond the type. GDAL then hides nothing.
    limit, stated = float(np.finfo(dtype).max), Decimal(text)
    return math.copysign(limit if abs(stated) < Decimal(limit) * Decimal("1.001") else math.inf, stated)


def _is_finite_in(value: Number, dtype: np.dtype[Any]) -> bool:
    pixel = as_pixel(value, dtype)
    return pixel is not None and bool(np.isfinite(pixel))


def has_tolerance(nodata: np.generic) -> bool:
    return nodata.dtype in ("f4", "f8") and bool(np.isfinite(nodata) and nodata != 0)


def may_be_rounded(nodata: np.generic) -> bool:
    """Whether writers are known to store missing pixels as a value a little off this. None does for -9999, say."""
    size = abs(nodata.item())
    return has_tolerance(nodata) and (size > 2**24 or float(np.float32(size)) != size)


def near_nodata(pixels: NDArray[Any], nodata: np.generic) -> NDArray[np.bool_]:
    """True for the floats that GDAL takes for `nodata` though they are not it; a lone False if there is none."""
    if not has_tolerance(nodata):
        return np.zeros((), bool)
    size, limit = abs(nodata.item()), float(np.finfo(pixels.dtype).max)
    least, most = size * (1 - 8 * _EPSILON), size * (1 + 8 * _EPSILON)
    if size > limit * 2**-59:
        # GDAL scales its tolerance by the sum of the two, so it also takes whatever makes that overflow.
        least, most = max(min(least, (limit - size) / 2), limit * 2**-60), limit
    sign, reaches, passes = (-1, np.less_equal, np.less) if nodata.item() < 0 else (1, np.greater_equal, np.greater)
    flat, near = pixels.reshape(-1), None
    for start in range(0, flat.size, _CACHED_PIXELS):
        part = flat[start : start + _CACHED_PIXELS]
        # Nodata mostly lies beyond all real values, and then one or two comparisons settle it.
        count = np.count_nonzero(reaches(part, sign * least))
        count -= np.count_nonzero(part == nodata) if count else 0
        count -= np.count_nonzero(passes(part, sign * most)) if count else 0
        if not count:
            continue
        with np.errstate(all="ignore"):
            found = (abs(part - nodata) < _EPSILON * abs(part + nodata) * 2) & (part != nodata)
        if found.any():
            near = np.zeros(flat.size, bool) if near is None else near
            near[start : start + _CACHED_PIXELS] = found
    return np.zeros((), bool) if near is None else near.reshape(pixels.shape)
