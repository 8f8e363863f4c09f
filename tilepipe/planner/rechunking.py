"""Decides whether the input is staged, and in what pieces."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tilepipe.compression import parse_codec
from tilepipe.expressions.graph import DType
from tilepipe.formats.layouts.rechunked_copy import RECHUNKED_FOLDER, Rechunking
from tilepipe.formats.layouts.stored_array import StoredArray
from tilepipe.formats.source import Source
from tilepipe.geometry.regions import Grid, Region, Shape, ceil_div, format_shape, round_up
from tilepipe.graph.ops import fitted
from tilepipe.planner.division import Division
from tilepipe.planner.memory import Schedule, idle_bytes
from tilepipe.planner.resources import Resources
from tilepipe.planner.tiler import Tiler

# Past this, staging costs less than the decoding that it saves.
MOST_DECODES = 1.6
_TILE_PIXELS, _CHUNK_PIXELS = 2**22, 2**16
# As it was read, decoded, gathered and encoded.
COPIES_OF_A_TILE = 4


def decodes_of_a_chunk(source: Source, region: Region, schedule: Schedule) -> float:
    """About how many tiles read each stored chunk."""
    if source.is_raw or schedule.is_brief:
        return 1
    chunks = list(map(_chunks_between, region.start, region.stop, source.chunk_shape))
    decodes, tiles = 1.0, schedule.tiles
    for axis, (chunk, side) in enumerate(zip(source.chunk_shape, tiles.tile_shape, strict=True)):
        if region.start[axis] % math.gcd(chunk, side):
            decodes *= 1 + (tiles.counts[axis] - 1) / chunks[axis]  # each seam runs through a chunk
        else:
            decodes *= ceil_div(min(chunk, region.shape[axis]), side)
    cut = [axis for axis, halo in enumerate(schedule.halo) if halo and chunks[axis] > 1]
    if len(cut) == 1 and sum(map(bool, schedule.halo)) == 2:
        # For its halo, a batch decodes whole strips of its neighbours. Small chunks would not help a tiled input so.
        (axis,) = cut
        batches = ceil_div(schedule.tiles.counts[axis], schedule.batch[axis])
        decodes += 2 * (batches - 1) * round_up(schedule.halo[axis], source.chunk_shape[axis]) / region.shape[axis]
    return decodes


def _chunks_between(start: int, stop: int, side: int) -> int:
    return ceil_div(stop, side) - start // side


def _staged_part(source: Source, region: Region, halo: Shape, modes: Sequence[str]) -> Region:
    """The region with its halo, from a chunk's edge. It reaches past the image along an axis that wraps."""
    part = region.grow(halo, halo)
    for axis, (length, side) in enumerate(zip(source.shape, source.chunk_shape, strict=True)):
        start, stop = part.start[axis], part.stop[axis]
        if modes[axis] != "wrap":
            start, stop = max(start, 0), min(stop, length)
        if _chunks_between(start, stop, side) > 1:
            start -= start % side
        part = part.along(axis, start, stop) if stop - start < length else part.along(axis, 0, length)
    return part


def rechunking_for(source: Source, tiler: Tiler, modes: Sequence[str], threads: int, memory: int) -> Rechunking:
    """As many tiles at once as `memory` bytes hold, but at least one. `modes` extend the input's axes."""
    part = _staged_part(source, tiler.region, tiler.halo, modes)
    shape = part.shape
    tile_shape, (y, x) = list(map(min, source.chunk_shape, shape)), tiler.axes.order[-2:]
    for axis in x, y:
        while (
            tile_shape[axis] < shape[axis]
            and 2 * math.prod(tile_shape) <= _TILE_PIXELS
            and tile_shape[axis] < _TILE_PIXELS**0.5
        ):
            tile_shape[axis] *= 2
    array = staged_array(shape, tile_shape, source.dtype, (y, x))
    return Rechunking(array, part.start, source.shape, max(1, min(threads, memory // tile_bytes(array))))


def staged_array(shape: Shape, tile: Sequence[int], dtype: DType, yx: Sequence[int]) -> StoredArray:
    """Its tiles are `tile`, or longer where they span an axis."""
    tile_shape, (y, x) = list(tile), yx
    is_small = 1 in (shape[y], shape[x]) and math.prod(tile_shape) <= _CHUNK_PIXELS
    chunk = [side if is_small or (axis > max(y, x) and side <= 4) else 1 for axis, side in enumerate(tile_shape)]
    for axis, wanted in (y, math.isqrt(_CHUNK_PIXELS)), (x, None):
        wanted = min(tile_shape[axis], wanted or _CHUNK_PIXELS // chunk[y])
        if tile_shape[axis] >= shape[axis]:
            chunk[axis] = min(wanted, shape[axis])
            tile_shape[axis] = round_up(shape[axis], chunk[axis])
        else:
            # The tiles must keep to the edges of the chunks, and a shard to whole chunks.
            divisors = (side for side in range(wanted, wanted // 4, -1) if tile_shape[axis] % side == 0)
            chunk[axis] = next(divisors, tile_shape[axis])
    names = tuple(f"axis_{axis}" for axis in range(len(tile_shape)))
    return StoredArray(
        RECHUNKED_FOLDER,
        shape,
        tuple(tile_shape),
        tuple(chunk),
        dtype,
        names,
        0,
        3,
        True,
        parse_codec("lz4"),
    )


def tile_bytes(array: StoredArray) -> int:
    return COPIES_OF_A_TILE * math.prod(array.tile_shape) * array.dtype.itemsize


def plan_copies(
    division: Division, schedule: Schedule, resources: Resources, lead: Rechunking | None, *, may_rechunk: bool
) -> tuple[dict[str, Rechunking], list[str]]:
    """Of the images that the tiles read, with notes. The `lead` has been decided with the tiles."""
    graph, copies, notes = division.graph, {}, []
    needs, memory = graph.needs(division.wanted), resources.memory_limit - idle_bytes(resources)
    for key in (key for key in needs if key in division.sources):
        source, tiler, its, copy = division.sources[key], division.tiler, schedule, lead
        if key != division.lead:
            region = needs[key].intersect(Region.whole(source.shape)).around(fitted(tiler.region, source.shape))
            region = region.intersect(Region.whole(source.shape))
            tiler = replace(tiler, image=source.shape, region=region, halo=graph.halos[key])
            its = replace(
                schedule,
                tiles=Grid(region.shape, schedule.tiles.tile_shape),
                halo=tiler.halo,
                batch=(1,) * len(region.shape),
            )
            copy = (
                rechunking_for(source, tiler, graph.reading(key)[0], resources.threads, memory) if may_rechunk else None
            )
        repeats, block = decodes_of_a_chunk(source, tiler.region, its), format_shape(source.chunk_shape)
        whose = "the input's" if source.path == division.jobs[0].source.path else f"{source.path.name}'s"
        if copy is not None and repeats > MOST_DECODES:
            # A chain's keeps the place that it has in released checkpoints.
            is_lone = len(division.jobs) == len(division.sources) == 1
            copies[key] = copy if is_lone else copy.renamed(key, division.owner_of(key))
            notes.append(
                f"{whose} chunks of {block} would be decoded repeatedly, so it is first copied into small chunks"
            )
        elif repeats > MOST_DECODES:
            notes.append(
                f"each chunk of {block} is decoded about {repeats:.0f} times, for want of disk space to rechunk it"
            )
    return copies, notes
