"""Decides whether the input is staged, and in what pieces."""

import math

from tilepipe.compression import parse_codec
from tilepipe.formats.layouts.rechunked_copy import STAGING_FOLDER, Staging
from tilepipe.formats.layouts.stored_array import StoredArray
from tilepipe.formats.source import Source
from tilepipe.geometry.axes import WindowAxes
from tilepipe.geometry.regions import ceil_div, round_up
from tilepipe.planner.memory import Schedule

# Past this, staging costs less than the decoding that it saves.
MOST_DECODES = 1.6
_CELL_PIXELS, _CHUNK_PIXELS = 2**22, 2**16
# As it was read, decoded, gathered and encoded.
COPIES_OF_A_CELL = 4


def decodes_of_a_block(source: Source, schedule: Schedule) -> float:
    """About how many tiles read each stored block."""
    if source.is_raw or schedule.is_brief:
        return 1
    cell = schedule.tiles.cell
    decodes = float(math.prod(map(ceil_div, source.grain, cell)))
    cut = [axis for axis, halo in enumerate(schedule.halo) if halo and source.grain[axis] < source.shape[axis]]
    if len(cut) == 1 and sum(map(bool, schedule.halo)) == 2:
        # For its halo, a batch decodes whole strips of its neighbours. Small chunks would not help a tiled input so.
        (axis,) = cut
        batches = ceil_div(schedule.tiles.counts[axis], schedule.batch[axis])
        decodes += 2 * (batches - 1) * round_up(schedule.halo[axis], source.grain[axis]) / source.shape[axis]
    return decodes


def staging_for(source: Source, axes: WindowAxes, threads: int, memory: int) -> Staging:
    """As many cells at once as `memory` bytes hold, but at least one."""
    cell, (y, x) = list(source.grain), axes.order[-2:]
    for axis in x, y:
        while (
            cell[axis] < source.shape[axis] and 2 * math.prod(cell) <= _CELL_PIXELS and cell[axis] < _CELL_PIXELS**0.5
        ):
            cell[axis] *= 2
    chunk = [side if axis > max(y, x) and side <= 4 else 1 for axis, side in enumerate(cell)]
    for axis, wanted in (y, math.isqrt(_CHUNK_PIXELS)), (x, None):
        wanted = min(cell[axis], wanted or _CHUNK_PIXELS // chunk[y])
        if cell[axis] >= source.shape[axis]:
            chunk[axis] = min(wanted, source.shape[axis])
            cell[axis] = round_up(source.shape[axis], chunk[axis])
        else:
            # The cells must keep to the edges of the blocks, and a shard to whole chunks.
            divisors = (side for side in range(wanted, wanted // 4, -1) if cell[axis] % side == 0)
            chunk[axis] = next(divisors, cell[axis])
    names = tuple(f"axis_{axis}" for axis in range(len(cell)))
    array = StoredArray(
        STAGING_FOLDER, source.shape, tuple(cell), tuple(chunk), source.dtype, names, 0, 3, True, parse_codec("lz4")
    )
    return Staging(array, max(1, min(threads, memory // cell_bytes(array))))


def cell_bytes(array: StoredArray) -> int:
    return COPIES_OF_A_CELL * math.prod(array.cell) * array.dtype.itemsize
