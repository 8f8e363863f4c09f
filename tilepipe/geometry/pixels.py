"""The pixel types, and users' numbers as pixels."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.errors import RequestError, suggestion
from tilepipe.values import Number

_TYPE_NAMES = ("bool", *(f"{kind}{bits}" for kind in ("uint", "int") for bits in (8, 16, 32, 64)), "float32", "float64")


def native_type(dtype: np.dtype[Any], holder: str | None = None) -> np.dtype[Any]:
    """`dtype` in this machine's byte order, if tilepipe can filter it."""
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        where = "" if holder is None else f", as in {holder},"
        raise RequestError(
            f"pixels of type {dtype}{where} cannot be filtered; use bool, integers, or floats up to float64"
        )
    return np.dtype(f"{dtype.kind}{dtype.itemsize}")


def parse_type(name: str, value: Any) -> np.dtype[Any]:
    try:
        dtype = np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        raise RequestError(
            f"{name} {value!r} is no type; {suggestion(value, _TYPE_NAMES)}use one such as uint16 or float32"
        ) from None
    return native_type(dtype)


def as_pixel(value: Number, dtype: np.dtype[Any]) -> np.generic | None:
    """`value` as a pixel of `dtype`, or None if the type cannot hold it. Floats round to the nearest."""
    pixel: np.generic
    if dtype.kind == "f":
        try:
            with np.errstate(over="ignore"):
                pixel = dtype.type(value)
        except OverflowError:
            return None
        return None if np.isinf(pixel) and not math.isinf(value) else pixel
    if isinstance(value, float) and not value.is_integer():
        return None
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return dtype.type(int(value)) if low <= int(value) <= high else None


def require_pixel(name: str, value: Number, dtype: np.dtype[Any]) -> np.generic:
    pixel = as_pixel(value, dtype)
    if pixel is None:
        raise RequestError(f"{name} {value} does not fit the image's type, {dtype}; give a value that the type holds")
    return pixel


def missing_among(pixels: NDArray[Any], nodata: Number | None) -> NDArray[np.bool_]:
    return np.asarray(np.isnan(pixels) if nodata is None else np.isnan(pixels) | (pixels == nodata))


def json_number(value: Number | None) -> Number | str | None:
    """JSON has no NaN or infinity; Zarr spells them as these strings, which `as_number` reads back."""
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value
