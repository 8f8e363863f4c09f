"""Gathers a block's windows for a function that is called on each."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.geometry.edges import read_extended
from tilepipe.geometry.pixels import missing_among
from tilepipe.geometry.regions import Region
from tilepipe.ops.missing import MissingPolicy
from tilepipe.ops.passes import Pass, calls_of

# At once. They stay in the cache, and a stop waits no longer than they take.
_MOST_VALUES = 2**17


def called(source: NDArray[Any], current: Pass, missing: MissingPolicy) -> NDArray[np.float64]:
    """NaN where no result is wanted, or the window has no pixel that is present."""
    step, window, calls = current.step, current.step.window, calls_of(current.step)
    assert calls is not None
    shape = (len(source), *current.shape)
    needed = Region.at((0, *current.offset), shape).grow((0,) * 4, (0, *(side - 1 for side in window.shape)))
    block = read_extended(
        lambda part: source[part.slices], source.shape, needed, step.mode, source.dtype.type(step.cval)
    )
    is_missing, floats = missing_among(block, missing.nodata), np.array(block, calls.float_type, order="C")
    floats[is_missing] = np.nan
    is_wanted = np.ones(shape, bool)
    if missing.holes == "keep":
        is_wanted &= ~is_missing[Region.at((0, *window.before), shape).slices]
    for region in current.blanked:
        is_wanted[:, *region.slices] = False
    offsets, center = (
        np.ravel_multi_index(np.unravel_index(each, window.shape), block.shape[1:])
        for each in (calls.positions, calls.center)
    )
    results, count, has_missing = np.full(shape, np.nan), max(1, _MOST_VALUES // offsets.size), is_missing.any()
    for first in range(0, math.prod(shape), count):
        places = first + np.flatnonzero(is_wanted.ravel()[first : first + count])
        corners = np.ravel_multi_index(np.unravel_index(places, shape), block.shape)
        windows = floats.take(np.add.outer(corners, offsets))
        if has_missing:
            is_kept = ~np.isnan(windows).reshape(len(windows), offsets.size).all(1)
            places, corners, windows = places[is_kept], corners[is_kept], windows[is_kept]
        if len(places):
            results.ravel()[places] = calls(windows, floats.take(corners + center))
    return results
