"""The same steps in NumPy on the whole image, as floats with NaN for the missing pixels."""

import warnings

import numpy as np
import zarr
from numpy.lib.stride_tricks import sliding_window_view

_PADS = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap", "constant": "constant"}


def as_floats(path):
    array = zarr.open_array(path, mode="r")
    values = array[...].astype(float)
    if "nodata" in array.attrs:
        values[values == float(array.attrs["nodata"])] = np.nan
    if (path / "mask").exists():
        values[zarr.open_array(path / "mask", mode="r")[...] == 0] = np.nan
    return values


def statistic(name, values, percentile=50):
    """Along the last axis."""
    if name in ("median", "percentile"):
        counts = (~np.isnan(values)).sum(-1, keepdims=True)
        ranks = np.clip(counts * percentile // 100, 0, np.maximum(counts - 1, 0))
        return np.take_along_axis(np.sort(values), ranks, -1)[..., 0]
    if name == "majority":
        return np.apply_along_axis(_commonest, -1, values)
    with warnings.catch_warnings(action="ignore"):
        return np.where(np.isnan(values).all(-1), np.nan, getattr(np, f"nan{name}")(values, axis=-1))


def _commonest(line):
    values, counts = np.unique(line[~np.isnan(line)], return_counts=True)
    return values[counts.argmax()] if len(values) else np.nan


def windowed(name, image, sides, mode="reflect", holes="keep", footprint=None, **more):
    """`sides` has one for each axis. Beyond the edge the constant is 3."""
    pads, how = [(side // 2, (side - 1) // 2) for side in sides], "constant" if mode == "interior" else mode
    padded = np.pad(image, pads, _PADS[how], **{"constant_values": 3} if how == "constant" else {})
    windows = sliding_window_view(padded, sides).reshape(*image.shape, -1)
    result = statistic(name, windows if footprint is None else windows[..., footprint.ravel()], **more)
    result = np.where(np.isnan(image), np.nan, result) if holes == "keep" else result
    if mode == "interior":
        fits = sliding_window_view(np.pad(np.ones(image.shape, bool), pads), sides).reshape(windows.shape).all(-1)
        result = np.where(fits, result, 3)
    return np.where(np.isnan(image), result, image) if holes == "only" else result


def reduced(name, image, axes, **more):
    """The axes stay, with length 1."""
    lines = np.moveaxis(image, axes, range(-len(axes), 0))
    return np.expand_dims(statistic(name, lines.reshape(*lines.shape[: -len(axes)], -1), **more), axes)


def holed(shape, dtype="i2", share=0.1, seed=0, levels=40):
    """With nodata -1; and as floats."""
    random = np.random.default_rng(seed)
    image = np.where(random.random(shape) < share, -1, random.integers(0, levels, shape)).astype(dtype)
    return image, np.where(image == -1, np.nan, image)
