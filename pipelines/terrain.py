"""Measures of terrain, for elevation models.

tilepipe filter pipelines/terrain.py:slope dem.tif slope.zarr --size 3 --mode nearest
tilepipe filter pipelines/terrain.py:slope dem.tif slope.zarr --size 3 --arg cell=30 --mode nearest
tilepipe filter pipelines/terrain.py:position dem.tif ridges.zarr --size 51
tilepipe filter pipelines/terrain.py:ruggedness dem.tif rugged.zarr --size 5 --footprint disk
"""

import numpy as np

_EASTWARD = np.array([[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]]) / 8
_NO_CELL = (
    "slope needs the size of a cell, which the image does not give, or gives in degrees over too many latitudes, "
    "or beside heights that have a scale; give it in the units of the stored heights, "
    "as --arg cell=30 or --arg cell=HEIGHT,WIDTH (cell= in Python)"
)


def slope(window, spacing, cell=None):
    """In degrees, by Horn's method (1981), as in gdaldem. It is missing next to a missing height.

    The stored heights must be in the units of the cells. `cell` overrules the image's: a side, or a height and a width.
    """
    if window.shape != (3, 3):
        raise ValueError("Horn's slope is that of a 3 x 3 box; give size 3 along y and x, and no footprint")
    sides = spacing if cell is None else cell
    height, width = sides if isinstance(sides, tuple | list) else (sides, sides)
    if not height or not width:
        raise ValueError(_NO_CELL)
    east, south = np.sum(window * _EASTWARD), np.sum(window * _EASTWARD.T)
    if height != width:
        south = south * (width / height)
    return np.float32(np.degrees(np.arctan(np.hypot(east, south) / abs(width))))


def position(window, center):
    """How far the pixel lies above its surroundings, in their standard deviations."""
    spread, mean = np.nanstd(window), np.nanmean(window)
    # A footprint may leave the pixel out. It can then stand above level ground, by no finite count of deviations.
    on_level = 0 if window.ndim > 1 else np.where(np.isclose(center, mean, 1e-12, 0), 0, (center - mean) * np.inf)
    return np.where(spread > 0, (center - mean) / spread, on_level)


def ruggedness(window, center):
    """The mean difference in height from the pixel."""
    return np.nanmean(np.abs(window - center))
