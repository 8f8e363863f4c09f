"""Arrays of any kind on their way to float64, in which SciPy computes, and back as C casts them."""

import math
from functools import partial
from typing import Any

import numpy as np

from tilepipe.arrays.eager import is_lazy
from tilepipe.errors import RequestError
from tilepipe.expressions.graph import DType
from tilepipe.geometry.pixels import as_pixel
from tilepipe.values import Number


def holds(dtype: DType, value: Number) -> bool:
    """Without rounding."""
    pixel = as_pixel(value, dtype)
    return pixel is not None and (pixel.item() == value or math.isnan(value))


def is_missing(array: Any, nodata: Number | None) -> Any:
    return array != array if nodata is None else (array != array) | (array == nodata)


def widened(array: Any, nodata: Number | None) -> Any:
    """As float64, with NaN for the missing pixels."""
    wide = array.astype(np.float64, copy=False)
    return wide if nodata is None else np.where(array == nodata, np.nan, wide)


def narrowed(values: Any, dtype: DType, nodata: Number | None) -> Any:
    """As `dtype`, without their fractions if that is no float. Then `nodata` takes the place of NaN."""
    if dtype.kind == "f" or values.dtype.kind != "f":
        with np.errstate(over="ignore"):
            return values.astype(dtype, copy=False)
    if is_lazy(values):
        return values.map_blocks(partial(narrowed, dtype=dtype, nodata=nodata), meta=values._meta.astype(dtype))
    holes = np.isnan(values)
    if nodata is None and holes.any():
        raise RequestError(
            f"some results are missing, and {dtype} has no value to mark them; ask for a float type as output"
        )
    with np.errstate(invalid="ignore"):
        whole = values.astype(np.int64)
        if dtype == np.uint64:
            whole = np.where(values < 0, whole.astype(dtype), values.astype(dtype))
    result = whole.astype(np.uint8 if dtype.kind == "b" else dtype).astype(dtype, copy=False)
    if nodata is None:
        return result
    # A result that is present must not look missing.
    neighbour = nodata - 1 if nodata == np.iinfo(dtype).max else nodata + 1
    return np.where(holes, dtype.type(nodata), np.where(result == dtype.type(nodata), dtype.type(neighbour), result))


def converted(array: Any, dtype: DType, nodata: Number | None) -> Any:
    """Pixels whose missing ones are NaN or `nodata`, as `dtype`."""
    if array.dtype.newbyteorder("=") == dtype:
        return array.astype(dtype, copy=False)
    return narrowed(array if nodata is None else widened(array, nodata), dtype, nodata)
