"""One level of a pyramid from the level above it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.geometry.pixels import missing_among
from tilepipe.values import Number

# Keeps the wide temporaries in the cache, and out of the memory projection.
_BAND_PIXELS = 2**17

Four = Sequence[NDArray[Any]]


def halved(pixels: NDArray[Any], axes: Sequence[int], nodata: Number | None, *, is_categorical: bool) -> NDArray[Any]:
    """The mean, or else the commonest, of the present pixels of each 2 x 2 block along the y and x in `axes`."""
    planes = np.moveaxis(pixels, axes, (-2, -1))
    height, width = planes.shape[-2:]
    flat = planes.reshape(-1, height, width)
    if height % 2 or width % 2:
        # Repeating the last row or column changes neither the mean nor the commonest.
        flat = np.pad(flat, ((0, 0), (0, height % 2), (0, width % 2)), "edge")
    rows = flat.reshape(-1, flat.shape[-1])
    result = np.empty((len(rows) // 2, rows.shape[1] // 2), pixels.dtype)
    step = max(1, _BAND_PIXELS // rows.shape[1])
    for first in range(0, len(result), step):
        band = rows[2 * first : 2 * (first + step)]
        four = band[::2, ::2], band[::2, 1::2], band[1::2, ::2], band[1::2, 1::2]
        result[first : first + step] = _commonest(four, nodata) if is_categorical else _mean(four, nodata)
    return np.moveaxis(result.reshape(*planes.shape[:-2], -1, result.shape[1]), (-2, -1), axes)


def _commonest(four: Four, nodata: Number | None) -> NDArray[Any]:
    """The first on a tie."""
    votes = [np.where(missing_among(one, nodata), 0, sum(one == other for other in four)) for one in four]
    return np.asarray(np.choose(np.argmax(votes, axis=0), four))


def _mean(four: Four, nodata: Number | None) -> NDArray[Any]:
    dtype = four[0].dtype
    if dtype.kind != "f" and dtype.itemsize <= 2 and nodata is None:
        total = four[0].astype(np.int32) + four[1] + four[2] + four[3]
        return np.asarray((total + 1 + (total >> 2 & 1)) >> 2)  # halves go to the even side
    absent = [missing_among(each, nodata) for each in four]
    count = 4 - np.sum(absent, axis=0, dtype=np.int8)
    values = [np.where(gone, dtype.type(0), each) for gone, each in zip(absent, four, strict=True)]
    mean = (_float_mean if dtype.kind == "f" else _integer_mean)(values, np.maximum(count, 1))
    if nodata is not None:
        # A true mean must not read as missing. It lies between two values, so the next one up exists.
        taken = mean == nodata
        mean[taken] = np.nextafter(mean[taken], np.inf) if dtype.kind == "f" else mean[taken] + 1
    return np.where(count == 0, four[0], mean)


def _float_mean(values: Four, count: NDArray[Any]) -> NDArray[Any]:
    with np.errstate(invalid="ignore"):
        quarter = sum(each.astype(np.float64) / 4 for each in values)  # which cannot overflow
    return np.asarray(quarter / (count / 4)).astype(values[0].dtype)


def _integer_mean(values: Four, count: NDArray[Any]) -> NDArray[Any]:
    """Exact for 64 bits, too: each value is divided first. Sums may wrap around, but the result cannot."""
    count = count.astype(values[0].dtype)
    shares, remainders = zip(*(np.divmod(each, count) for each in values), strict=True)
    carried, rest = np.divmod(sum(remainders), count)
    floor = sum(shares) + carried
    return np.asarray(floor + ((2 * rest > count) | ((2 * rest == count) & (floor % 2 == 1))))
