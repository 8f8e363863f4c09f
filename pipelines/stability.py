"""How much of a height map's window lies at its top level: 1 on a flat surface, and little on a slope or a peak.

tilepipe filter pipelines/stability.py:stability heights.tif stability.zarr --size 4,7 --anchor corner --mode interior
"""


def stability(window, xp):
    is_missing = xp.isnan(window)
    heights = xp.where(is_missing, -xp.inf, window)
    is_top = xp.array(heights == xp.max(heights), dtype=float)
    return xp.sum(is_top) / xp.count_nonzero(~is_missing)
