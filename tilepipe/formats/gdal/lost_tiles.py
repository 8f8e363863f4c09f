"""Before 3.11.4, GDAL leaves tiles of a GTI out of a window if the index offers one that has no pixel in it.

The index does so for a tile that just touches the window, and for one whose outline is too large.
"""

import ctypes
from pathlib import Path
from typing import Any

from tilepipe.errors import InputError
from tilepipe.formats.gdal.library import RASTER, call, gdal_version, open_dataset, released

# In pixels: more than coordinates are rounded by, and less than GDAL rounds windows by.
_INSET = 1e-4


class _ExactWindow(ctypes.Structure):
    """GDALRasterIOExtraArg."""

    _fields_ = (
        ("version", ctypes.c_int),
        ("resampling", ctypes.c_int),
        ("progress", ctypes.c_void_p * 2),
        ("is_valid", ctypes.c_int),
        ("window", ctypes.c_double * 4),
    )


def loses_tiles() -> bool:
    return gdal_version() < (3, 11, 4)


def inset_window(left: int, top: int, width: int, height: int) -> Any:
    """It has the same pixels, and touches no other tile."""
    window = left + _INSET, top + _INSET, width - 2 * _INSET, height - 2 * _INSET
    return ctypes.pointer(_ExactWindow(version=1, is_valid=1, window=window))


def check_outline(index: Path, tile: Path, outline: tuple[float, ...], height: int, width: int) -> None:
    """`outline` has the least and greatest x, then y. One that lies elsewhere is in another CRS."""
    with released(open_dataset(tile, RASTER, ()), "GDALClose") as dataset:
        call("GDALGetGeoTransform", dataset, transform := (ctypes.c_double * 6)())
    x, across, shear, y, _, down = transform
    if shear or not (across and down):
        return
    left, right = sorted((each - x) / across for each in outline[:2])
    top, bottom = sorted((each - y) / down for each in outline[2:])
    overlaps = left < width and right > 0 and top < height and bottom > 0
    if overlaps and max(-left, -top, right - width, bottom - height) > _INSET / 2:
        raise InputError(
            f"{index} has a larger outline for {tile} than that has, so this GDAL would lose tiles; "
            "make the index again, or give the tiles with --mosaic"
        )
