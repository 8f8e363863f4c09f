"""Noise filters for micrographs. They give floats; --dtype uint16 is for an input of that type.

tilepipe filter pipelines/robust.py:hampel in.tif clean.zarr --size 5 --arg sigmas=4 --dtype uint16
tilepipe filter pipelines/robust.py:bilateral in.tif smooth.zarr --size 9 --arg contrast=200
"""

import numpy as np

# The standard deviation of normal noise, in median absolute deviations.
_MAD_TO_SIGMA = 1.4826


def hampel(window, center, sigmas=3):
    """The median where the pixel is missing, or an outlier by the window's own spread; else the pixel."""
    median = np.nanmedian(window)
    spread = _MAD_TO_SIGMA * np.nanmedian(np.abs(window - median))
    return np.where(np.abs(center - median) <= sigmas * spread, center, median)


def bilateral(window, center, contrast):
    """A mean that favours values near the pixel's own, and places near the box's middle (Tomasi and Manduchi 1998).

    Under a footprint, all the places that it selects count as equally near.
    """
    likeness = -0.5 * ((window - center) / contrast) ** 2
    if window.ndim == 1:
        # A ring may hold no value near the pixel's. The weights must not all round to 0 then.
        weights = np.exp(likeness - np.nanmax(likeness))
    else:
        offsets = np.ix_(*((np.arange(side) - side // 2) / side for side in window.shape))
        weights = np.exp(-8 * sum(offset**2 for offset in offsets)).astype(window.dtype) * np.exp(likeness)
    return np.nansum(weights * window) / np.nansum(weights)
