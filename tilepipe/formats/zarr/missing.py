"""Which pixels of a Zarr array are missing, as xarray, CF and GDAL have it."""

import base64
import math
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilepipe.errors import RequestError
from tilepipe.formats.metadata import IMAGE_ATTRIBUTE, RANGE_ATTRIBUTES
from tilepipe.formats.zarr import gdal
from tilepipe.formats.zarr.conventions import NODATA_KEYS, pixel_type
from tilepipe.formats.zarr.nodes import Node
from tilepipe.geometry.pixels import as_pixel, missing_among
from tilepipe.values import Number, as_number

_NOT_A_TIME = -(2**63)
_TIME_UNITS = re.compile(r"\w+ +since .+|days|hours|minutes|(milli|micro|nano)?seconds")
# More values than these are no flags.
_MOST_FLAGS = 16
_MOST_STRAYS = 0.1  # of the pixels


@dataclass(frozen=True)
class ValueMask:
    """Hides `values`, and all below `low` or above `high`. Each is a pixel of the array's type."""

    values: tuple[Any, ...] = ()
    low: Any = None
    high: Any = None

    def __bool__(self) -> bool:
        return bool(self.values) or self.has_range

    @property
    def has_range(self) -> bool:
        return self.low is not None or self.high is not None

    def hides(self, pixels: NDArray[Any]) -> NDArray[np.bool_]:
        is_hidden = np.zeros(pixels.shape, bool)
        for value in self.values:
            is_hidden |= pixels == value
        if self.low is not None:
            is_hidden |= pixels < self.low
        if self.high is not None:
            is_hidden |= pixels > self.high
        return is_hidden


class MissingPixels(NamedTuple):
    nodata: Number | None = None
    mask: ValueMask = ValueMask()
    unread: str | None = None
    reading: int = 1
    range_attributes: Mapping[str, Any] = {}  # as CF wants them: for the stored values, in their own sign


def missing_pixels(
    node: Node, array: Any, sample: Callable[[], NDArray[Any]], *, is_ome: bool, has_range: bool
) -> MissingPixels:
    """`sample` gives some of the pixels. Without `has_range`, the attributes of a valid range are known to be stale."""
    dtype = pixel_type(node, array.dtype)
    try:
        values = missing_values(node, array, is_ome=is_ome)
    except (ValueError, struct.error):
        declared = next(node.attributes[key] for key in NODATA_KEYS if node.attributes.get(key) is not None)
        return MissingPixels(unread=f"the nodata value {declared!r}")
    is_new = bool(values) and node.zarr_format == 3 and node.attributes.keys().isdisjoint(("_CRS", *NODATA_KEYS))
    if dtype == np.int64 and _NOT_A_TIME not in values and _TIME_UNITS.fullmatch(str(node.attributes.get("units"))):
        values, is_new = [*values, _NOT_A_TIME], True
    # NaN is missing in any case, and a value that the type cannot hold matches no pixel.
    held = {as_pixel(value, dtype): value for value in values if not math.isnan(value)}
    held.pop(None, None)
    nodata = next(iter([*held.values(), *values]), None)
    if node.zarr_format == 2 and node.attributes.get("nodata") is not None and held:
        is_new |= nodata != values[0] and nodata == array.fill_value
    mask, unread, attributes = ValueMask(tuple(held)[1:]), None, {}
    if has_range and dtype.kind != "b" and not node.attributes.keys().isdisjoint(RANGE_ATTRIBUTES):
        try:
            low, high = _stored_range(node, dtype)
            mask = _with_range(mask, low, high, dtype, list(held), sample)
            attributes = dict(zip(RANGE_ATTRIBUTES, ([low, high], low, high), strict=True))
            attributes = {key: value for key, value in attributes.items() if key in node.attributes}
        except (ValueError, TypeError, OverflowError) as error:
            stated = ", ".join(f"{key} {node.attributes[key]!r}" for key in RANGE_ATTRIBUTES if key in node.attributes)
            unread = f"{stated} ({'no numbers' if isinstance(error, RequestError | TypeError) else error})"
    if mask and not held and dtype.kind in "iu" and dtype.itemsize == 8:
        # No wider type could hold a sentinel.
        nodata = mask.high.item() + 1 if mask.low is None else mask.low.item() - 1
    return MissingPixels(nodata, mask, unread, 2 if mask or unread or is_new else 1, attributes)


def missing_values(node: Node, array: Any, *, is_ome: bool) -> list[Number]:
    """Zarr's own fill value stands for unwritten chunks. Only xarray in v2, and GDAL, make it mean "missing".

    OME-Zarr borrows xarray's attribute for axis names, but its zeros are real.
    """
    attributes = node.attributes
    declared = [attributes[key] for key in NODATA_KEYS if attributes.get(key) is not None]
    if node.zarr_format == 2:
        is_default = attributes.get("nodata") is not None and array.fill_value == 0  # as zarr-python leaves it
        means_fill = "_ARRAY_DIMENSIONS" in attributes and not is_ome and not is_default
    else:
        means_fill = not declared and IMAGE_ATTRIBUTE not in attributes and gdal.is_gdals(node)
    if means_fill and node.document.get("fill_value") is not None:
        declared.append(array.fill_value)
    dtype = pixel_type(node, array.dtype)
    numbers = [_number(each) for value in declared for each in (value if isinstance(value, list) else [value])]
    return numbers if dtype.kind == array.dtype.kind else [_with_sign_of(dtype, number) for number in numbers]


def _number(value: Any) -> Number:
    if isinstance(value, str) and value.endswith("="):
        (value,) = struct.unpack("<d", base64.b64decode(value))  # how xarray writes a float in v3
    return as_number("nodata", value)


def _with_sign_of(dtype: np.dtype[Any], number: Number) -> Number:
    """Of a number that is given in the type of the other sign, as under `_Unsigned`."""
    pixel = as_pixel(number, np.dtype(f"{'i' if dtype.kind == 'u' else 'u'}{dtype.itemsize}"))
    return number if pixel is None else int(pixel.view(dtype))


def _with_range(
    mask: ValueMask,
    low: Number,
    high: Number,
    dtype: np.dtype[Any],
    declared: Sequence[Any],
    sample: Callable[[], NDArray[Any]],
) -> ValueMask:
    if dtype.kind == "f":
        # An attribute is a float64, whose nearest float32 is meant.
        low_pixel, high_pixel = (as_pixel(bound, dtype) if math.isfinite(bound) else None for bound in (low, high))
    else:
        least, most = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
        if low > most or high < least:
            raise ValueError(f"no {dtype} lies in it")
        low, high = math.ceil(max(low, least)), math.floor(min(high, most))
        # A bound that shuts out nothing but the nodata value needs no mask.
        low_pixel = None if low - least <= (least in declared) else dtype.type(low)
        high_pixel = None if most - high <= (most in declared) else dtype.type(high)
    mask = replace(mask, low=low_pixel, high=high_pixel)
    if mask.has_range:
        # xarray unpacks values, and leaves their range as it was.
        pixels = sample()
        pixels = pixels[~missing_among(pixels, declared[0] if declared else None)]
        hidden = pixels[mask.hides(pixels)]
        # Floats may stray from a true range, but CF states that in floats.
        share = 1 if dtype.kind != "f" else 0 if int in (type(low), type(high)) else _MOST_STRAYS
        if hidden.size >= share * pixels.size and len(np.unique(hidden)) > _MOST_FLAGS:
            raise ValueError("many values lie outside, as after unpacking or arithmetic")
    return mask


def _stored_range(node: Node, dtype: np.dtype[Any]) -> tuple[Number, Number]:
    attributes = node.attributes
    stated = attributes.get("valid_range")
    if stated is None:
        stated = [attributes.get("valid_min"), attributes.get("valid_max")]
    elif isinstance(stated, str):
        stated = re.findall(r"[^\s,{}\[\]]+", stated)  # as it comes from HDF4, or through GDAL
    if len(stated) != 2:
        raise ValueError("not two numbers")
    bounds = [None if each is None else _number(each[0] if isinstance(each, list) else each) for each in stated]
    low, high = (
        open_end if bound is None or math.isnan(bound) else bound
        for bound, open_end in zip(bounds, (-math.inf, math.inf), strict=True)
    )
    scale, offset = (float(np.ravel(attributes.get(*each))[0]) for each in (("scale_factor", 1), ("add_offset", 0)))
    if dtype.kind != "f" and scale and (scale, offset) != (1, 0) and _is_unpacked((low, high), scale, offset, dtype):
        ends = sorted((bound - offset) / scale for bound in (low, high))
        low, high = (round(end) if math.isfinite(end) else end for end in ends)
    elif dtype.kind != "f" and (high < 0 if dtype.kind == "u" else low > high):
        # The bounds are in the type of the other sign, as the pixels are stored under `_Unsigned`.
        low, high = _with_sign_of(dtype, low), _with_sign_of(dtype, high)
    if low > high:
        raise ValueError("it is empty")
    return low, high


def _is_unpacked(bounds: Sequence[Number], scale: float, offset: float, dtype: np.dtype[Any]) -> bool:
    """CF wants the range of packed values in their own type, and one in the scale's type is of the real values.

    rioxarray makes floats of all such attributes. Those are whole, and too large for real values.
    """
    given = [bound for bound in bounds if math.isfinite(bound)]
    if all(isinstance(bound, int) for bound in given):
        return False
    is_too_large = any(abs((bound - offset) / scale) > 2 * np.iinfo(dtype).max for bound in given)
    return not (is_too_large and all(as_pixel(bound, dtype) is not None for bound in given))
