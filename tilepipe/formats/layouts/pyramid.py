"""One level of a pyramid from the level above it."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.geometry.pixels import missing_among
from tilepipe.geometry.regions import ceil_div
from tilepipe.values import Number

# Keeps the wide temporaries in the cache, and out of the memory projection.
_BAND_PIXELS = 2**18

Four = Sequence[NDArray[Any]]


def halved(pixels: NDArray[Any], axes: Sequence[int], nodata: Number | None, *, is_categorical: bool) -> NDArray[Any]:
    """The mean, or else the commonest, of the present pixels of each 2 x 2 block along the y and x in `axes`."""
    planes, is_categorical = np.moveaxis(pixels, axes, (-2, -1)), is_categorical or pixels.dtype.kind == "b"
    height, width = planes.shape[-2:]
    result = np.empty((*planes.shape[:-2], ceil_div(height, 2), ceil_div(width, 2)), pixels.dtype)
    sources, targets = planes.reshape(-1, height, width), result.reshape(-1, *result.shape[-2:])
    rows, count = ceil_div(_BAND_PIXELS, 2 * width), max(1, _BAND_PIXELS // (height * width))
    for plane, row in itertools.product(range(0, len(sources), count), range(0, targets.shape[1], rows)):
        band = sources[plane : plane + count, 2 * row : 2 * (row + rows)]
        if band.shape[1] % 2 or width % 2:
            # Repeating the last row or column changes neither the mean nor the commonest.
            band = np.pad(band, ((0, 0), (0, band.shape[1] % 2), (0, width % 2)), "edge")
        targets[plane : plane + count, row : row + rows] = (_commonest if is_categorical else _mean)(band, nodata)
    return np.moveaxis(result, (-2, -1), axes)


def _corners(band: NDArray[Any]) -> Four:
    return band[:, ::2, ::2], band[:, ::2, 1::2], band[:, 1::2, ::2], band[:, 1::2, 1::2]


def _commonest(band: NDArray[Any], nodata: Number | None) -> NDArray[Any]:
    """The first on a tie."""
    four = _corners(band)
    votes = [np.where(missing_among(one, nodata), 0, sum(one == other for other in four)) for one in four]
    return np.asarray(np.choose(np.argmax(votes, axis=0), four))


def _mean(band: NDArray[Any], nodata: Number | None) -> NDArray[Any]:
    dtype, four = band.dtype, _corners(band)
    count: Any = np.int8(4)
    values, has_holes = four, (nodata is not None or dtype.kind == "f") and missing_among(band, nodata).any()
    if has_holes:
        absent = [missing_among(each, nodata) for each in four]
        count = 4 - np.sum(absent, axis=0, dtype=np.int8)
        values = [np.where(gone, dtype.type(0), each) for gone, each in zip(absent, four, strict=True)]
    if dtype.kind in "iu" and dtype.itemsize <= 4 and not has_holes:
        mean = _narrow_mean(band)
    else:
        mean = (_float_mean if dtype.kind == "f" else _integer_mean)(values, np.maximum(count, 1))
    if nodata is not None:
        # A true mean must not read as missing. It lies between two values, so the next one up exists.
        taken = mean == nodata
        mean[taken] = np.nextafter(mean[taken], np.inf) if dtype.kind == "f" else mean[taken] + 1
    return np.where(count == 0, four[0], mean) if has_holes else mean


def _narrow_mean(band: NDArray[Any]) -> NDArray[Any]:
    """In floats that hold every sum exactly, and whose halves go to the even side in one step."""
    columns = np.add(band[:, ::2], band[:, 1::2], dtype=np.float32 if band.itemsize <= 2 else np.float64)
    total = columns[..., ::2] + columns[..., 1::2]
    total *= 0.25
    return np.asarray(np.rint(total, out=total).astype(band.dtype))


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
