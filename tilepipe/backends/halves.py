"""What to do when a piece does not fit after all, as when another program has taken the GPU's memory."""

from collections.abc import Callable

from tilepipe.geometry.regions import Grid, Region, ceil_div

# Below this, a window's own needs outweigh the piece's.
_LEAST_PIXELS = 2**12


def in_halves(compute: Callable[[Region], None], region: Region) -> None:
    """Calls `compute` for each half of `region`, and halves again wherever memory runs out."""
    longest = region.shape.index(max(region.shape))
    tile_shape = tuple(ceil_div(side, 2) if axis == longest else side for axis, side in enumerate(region.shape))
    for part in Grid(region.shape, tile_shape):
        whole_or_in_halves(
            compute, Region.at([sum(each) for each in zip(region.start, part.start, strict=True)], part.shape)
        )


def whole_or_in_halves(compute: Callable[[Region], None], region: Region) -> None:
    try:
        return compute(region)
    except MemoryError:
        if region.size <= _LEAST_PIXELS:
            raise
    # Out here, the traceback no longer holds on to the attempt's arrays.
    return in_halves(compute, region)
