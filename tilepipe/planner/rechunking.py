"""Decides whether the input is staged, and in what pieces."""

import math

from tilepipe.compression import parse_codec
from tilepipe.formats.layouts.rechunked_copy import RECHUNKED_FOLDER, Rechunking
from tilepipe.formats.layouts.stored_array import StoredArray
from tilepipe.formats.source import Source
from tilepipe.geometry.axes import WindowAxes
from tilepipe.geometry.regions import ceil_div, round_up
from tilepipe.planner.memory import Schedule

# Past this, staging costs less than the decoding that it saves.
MOST_DECODES = 1.6
_TILE_PIXELS, _CHUNK_PIXELS = 2**22, 2**16
# As it was read, decoded, gathered and encoded.
COPIES_OF_A_TILE = 4


def decodes_of_a_chunk(source: Source, schedule: Schedule) -> float:
    """About how many tiles read each stored chunk."""
    if source.is_raw or schedule.is_brief:
        return 1
    tile_shape = schedule.tiles.tile_shape
    decodes = float(math.prod(map(ceil_div, source.chunk_shape, tile_shape)))
    cut = [axis for axis, halo in enumerate(schedule.halo) if halo and source.chunk_shape[axis] < source.shape[axis]]
    if len(cut) == 1 and sum(map(bool, schedule.halo)) == 2:
        # For its halo, a batch decodes whole strips of its neighbours. Small chunks would not help a tiled input so.
        (axis,) = cut
        batches = ceil_div(schedule.tiles.counts[axis], schedule.batch[axis])
        decodes += 2 * (batches - 1) * round_up(schedule.halo[axis], source.chunk_shape[axis]) / source.shape[axis]
    return decodes


def rechunking_for(source: Source, axes: WindowAxes, threads: int, memory: int) -> Rechunking:
    """As many tiles at once as `memory` bytes hold, but at least one."""
    tile_shape, (y, x) = list(source.chunk_shape), axes.order[-2:]
    for axis in x, y:
        while (
            tile_shape[axis] < source.shape[axis]
            and 2 * math.prod(tile_shape) <= _TILE_PIXELS
            and tile_shape[axis] < _TILE_PIXELS**0.5
        ):
            tile_shape[axis] *= 2
    chunk = [side if axis > max(y, x) and side <= 4 else 1 for axis, side in enumerate(tile_shape)]
    for axis, wanted in (y, math.isqrt(_CHUNK_PIXELS)), (x, None):
        wanted = min(tile_shape[axis], wanted or _CHUNK_PIXELS // chunk[y])
        if tile_shape[axis] >= source.shape[axis]:
            chunk[axis] = min(wanted, source.shape[axis])
            tile_shape[axis] = round_up(source.shape[axis], chunk[axis])
        else:
            # The tiles must keep to the edges of the chunks, and a shard to whole chunks.
            divisors = (side for side in range(wanted, wanted // 4, -1) if tile_shape[axis] % side == 0)
            chunk[axis] = next(divisors, tile_shape[axis])
    names = tuple(f"axis_{axis}" for axis in range(len(tile_shape)))
    array = StoredArray(
        RECHUNKED_FOLDER,
        source.shape,
        tuple(tile_shape),
        tuple(chunk),
        source.dtype,
        names,
        0,
        3,
        True,
        parse_codec("lz4"),
    )
    return Rechunking(array, max(1, min(threads, memory // tile_bytes(array))))


def tile_bytes(array: StoredArray) -> int:
    return COPIES_OF_A_TILE * math.prod(array.tile_shape) * array.dtype.itemsize
