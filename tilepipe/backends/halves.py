"""What to do when a piece does not fit after all, as when another program has taken the GPU's memory."""

from collections.abc import Callable

from tilepipe.geometry.regions import Region, ceil_div

# Below this, a window's own needs outweigh the piece's.
_LEAST_PIXELS = 2**12


def in_halves(compute: Callable[[Region], None], region: Region) -> None:
    """Calls `compute` for each half of `region`, and halves again wherever memory runs out."""
    longest = region.shape.index(max(region.shape))
    start, stop = region.start[longest], region.stop[longest]
    middle = ceil_div(start + stop, 2)
    whole_or_in_halves(compute, region.along(longest, start, middle))
    if middle < stop:
        whole_or_in_halves(compute, region.along(longest, middle, stop))


def whole_or_in_halves(compute: Callable[[Region], None], region: Region) -> None:
    try:
        return compute(region)
    except MemoryError:
        if region.size <= _LEAST_PIXELS:
            raise
    # Out here, the traceback no longer holds on to the attempt's arrays.
    return in_halves(compute, region)
