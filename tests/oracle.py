"""The filters in plain NumPy, on the whole image at once. Shares no code with tilepipe."""

import warnings
from fractions import Fraction

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

MODES = ["reflect", "mirror", "nearest", "wrap", "constant", "interior"]
_PAD_MODES = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap"}


def assert_same_bits(actual, expected):
    assert actual.shape == expected.shape
    assert actual.dtype.newbyteorder("=") == expected.dtype.newbyteorder("=")
    np.testing.assert_array_equal(_bits(actual), _bits(expected))


def rank_filter(image, size=None, *, footprint=None, mode="reflect", cval=0, origin=0, anchor="center", **selection):
    """`size` and `footprint` cover every axis. See `_select` for the other keywords."""
    image = image.astype(image.dtype.newbyteorder("="))
    windows, footprint, fits = windows_of(image, size, footprint, mode, cval, origin, anchor)
    result = np.empty_like(image)
    for row in np.ndindex(image.shape[:-1]):
        values = windows[row].reshape(image.shape[-1], -1)
        result[row] = _select(values if footprint.all() else values[:, footprint.ravel()], image[row], **selection)
    if not fits.all():
        result[~fits] = cval
    return result


def window_by_window(
    image, function, size=None, *, footprint=None, mode="reflect", cval=0, origin=0, anchor="center", **options
):
    """`function` of each window as `dtype`, with NaN for missing pixels there and in the float64 result."""
    nodata, holes = options.pop("nodata", None), options.pop("holes", "keep")
    dtype = options.pop("dtype", np.float64)
    windows, footprint, fits = windows_of(image, size, footprint, mode, cval, origin, anchor)
    result = np.full(image.shape, np.nan)
    with warnings.catch_warnings(action="ignore"):
        for place in np.ndindex(image.shape):
            window = np.where(_missing(windows[place], nodata), np.nan, windows[place]).astype(dtype)
            window = window if footprint.all() else window[footprint]
            if not np.isnan(window).all() and (holes == "fill" or not _missing(image[place], nodata)):
                result[place] = function(window, **options)
    result[~fits] = np.nan if cval == nodata else cval
    return result


def windows_of(image, size, footprint, mode, cval, origin, anchor):
    """Each pixel's box, the footprint, and where `interior` does not blank it. `mode` may be one for each axis."""
    if footprint is None:
        footprint = np.ones(np.broadcast_to(size, image.ndim), bool)
    sides = np.array(footprint.shape)
    before = 0 * sides if anchor == "corner" else sides // 2 + origin
    padded, inside = image, [slice(None)] * image.ndim
    for axis, each in enumerate(np.broadcast_to(mode, image.ndim)):
        length, width = image.shape[axis], (before[axis], sides[axis] - 1 - before[axis])
        if each in _PAD_MODES:
            padded = padded.take(np.pad(np.arange(length), width, _PAD_MODES[each]), axis)
        else:
            beyond = np.full((*padded.shape[:axis], 1, *padded.shape[axis + 1 :]), cval, image.dtype)
            padded = np.concatenate([padded, beyond], axis)
            padded = padded.take(np.pad(np.arange(length), width, constant_values=length), axis)
        if each == "interior":
            inside[axis] = slice(width[0], max(0, length - width[1]))
    fits = np.zeros(image.shape, bool)
    fits[tuple(inside)] = True
    return sliding_window_view(padded, footprint.shape), footprint, fits


def _select(values, own, *, rank=None, percentile=None, nodata=None, holes="keep", even="upper"):
    """One result for each row of `values`."""
    full = values.shape[1]
    missing = _missing(values, nodata)
    present = full - missing.sum(axis=1)
    if rank is not None:
        wanted = rank % full * present // full
    elif percentile is not None:
        wanted = np.minimum(present - 1, (present * percentile / 100.0).astype(int))
    else:
        wanted = present // 2
    has_negative_zero = values.dtype.kind == "f" and (np.signbit(values) & (values == 0)).any()
    if missing.any() or has_negative_zero:
        ordered = _sorted(values, missing)
    else:
        ordered = np.partition(values, [(full - 1) // 2, wanted[0]] if even == "mean" else wanted[0], axis=1)
    rows = np.arange(len(values))
    result = ordered[rows, wanted]
    if even == "mean":
        for row in rows[(present > 0) & (present % 2 == 0)]:
            result[row] = _mean(ordered[row, (present[row] - 1) // 2], result[row], nodata)
    if (present == 0).any():
        result[present == 0] = np.nan if nodata is None else nodata
    return np.where(_missing(own, nodata) & ((holes == "keep") | (present == 0)), own, result)


def _sorted(values, missing):
    """Each row's present values come first, and -0 before 0."""
    if values.dtype.kind != "f":
        return np.sort(np.where(missing, values.max(), values), axis=1)
    negatives = (np.signbit(values) & ~missing).sum(axis=1, keepdims=True)
    sizes = np.abs(np.sort(np.where(missing, np.nan, values), axis=1))
    return np.where(np.arange(values.shape[1]) < negatives, -sizes, sizes)


def _missing(values, nodata):
    return (values != values) | (False if nodata is None else values == values.dtype.type(nodata))


def _mean(lower, upper, nodata):
    if lower.dtype.kind != "f":
        mean = lower.dtype.type(round(Fraction(int(lower) + int(upper), 2)))
    elif np.isfinite([lower, upper]).all() and (lower or upper):
        mean = lower.dtype.type(float((Fraction(float(lower)) + Fraction(float(upper))) / 2))
    else:
        mean = lower.dtype.type(float(lower) + float(upper))
    return upper if _missing(mean, nodata) else mean


def _bits(array):
    return np.ascontiguousarray(array, array.dtype.newbyteorder("=")).view(f"u{array.itemsize}")
