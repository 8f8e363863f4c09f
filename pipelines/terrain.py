"""Measures of terrain, for elevation models.

tilepipe filter pipelines/terrain.py:slope dem.tif slope.zarr --size 3 --arg cell=30 --mode nearest
tilepipe filter pipelines/terrain.py:position dem.tif ridges.zarr --size 51
tilepipe filter pipelines/terrain.py:ruggedness dem.tif rugged.zarr --size 5 --footprint disk
"""

import numpy as np

_EASTWARD = np.array([[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]]) / 8


def slope(window, cell=1.0):
    """In degrees, by Horn's method (1981). `cell` is a pixel's side, in the units of the heights."""
    east, south = np.sum(window * _EASTWARD), np.sum(window * _EASTWARD.T)
    return np.float32(np.degrees(np.arctan(np.hypot(east, south) / cell)))


def position(window):
    """How far the middle lies above its surroundings, in their standard deviations."""
    spread = np.nanstd(window)
    return np.where(spread > 0, (_middle(window) - np.nanmean(window)) / spread, 0)


def ruggedness(window):
    """The mean difference in height from the middle."""
    return np.nanmean(np.abs(window - _middle(window)))


def _middle(window):
    """Also of the flat values under an odd disk."""
    return window.flat[window.size // 2]
