"""Noise filters for micrographs.

tilepipe filter pipelines/robust.py:hampel in.tif clean.zarr --size 5 --arg sigmas=4 --dtype uint16
tilepipe filter pipelines/robust.py:bilateral in.tif smooth.zarr --size 9 --arg contrast=200
"""

import numpy as np

# The standard deviation of normal noise, in median absolute deviations.
_MAD_TO_SIGMA = 1.4826


def hampel(window, sigmas=3):
    """The median where the middle pixel is an outlier by the window's own spread; else that pixel."""
    middle, median = window.flat[window.size // 2], np.nanmedian(window)
    spread = _MAD_TO_SIGMA * np.nanmedian(np.abs(window - median))
    return np.where(np.abs(middle - median) <= sigmas * spread, middle, median)


def bilateral(window, contrast):
    """A mean that favours pixels near the middle one, in place and in value (Tomasi and Manduchi 1998)."""
    height, width = window.shape
    y, x = np.ogrid[-(height // 2) : (height + 1) // 2, -(width // 2) : (width + 1) // 2]
    nearness = np.exp(-8 * ((y / height) ** 2 + (x / width) ** 2)).astype(window.dtype)
    weights = nearness * np.exp(-0.5 * ((window - window[height // 2, width // 2]) / contrast) ** 2)
    return np.nansum(weights * window) / np.nansum(weights)
