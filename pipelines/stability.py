"""How much of a height map's window lies at its top level: 1 on a flat surface, and little on a slope or a peak.

tilepipe filter pipelines/stability.py:stability heights.tif stability.zarr --size 4,7 --anchor corner --mode interior
"""


def stability(window, xp):
    height, width = window.shape
    is_top = xp.array(window == xp.max(window), dtype=float)
    return xp.sum(is_top) / (height * width)
