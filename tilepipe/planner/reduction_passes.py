"""Plans the passes that reduce whole axes before the tiles are made. Their memory does not grow with those axes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

from tilepipe.backends.reducers import Reducer, reducer_for
from tilepipe.errors import RequestError
from tilepipe.formats.layouts.rechunked_copy import Rechunking
from tilepipe.formats.source import Source
from tilepipe.geometry.regions import Grid, Region, Shape, ceil_div, format_bytes
from tilepipe.graph.graph import Graph
from tilepipe.graph.ops import Read, Reduction, fitted
from tilepipe.planner.division import Division, reading_stored
from tilepipe.planner.rechunking import staged_array

_PIECE_PIXELS, _LEAST_PIECE_PIXELS, _TASK_PIXELS = 2**22, 2**14, 2**24
# What a reducer takes beside each pixel of a piece, and beside each result.
_BYTES_A_PIXEL, _BYTES_A_RESULT = 32, 96
# Of one thread's gathered values or histograms, and the longest line that is sorted.
_MOST_HELD_BYTES, _MOST_SORTED = 2**28, 2**20
_SORTING_BYTES = 32 * _MOST_SORTED
# Decoding each chunk so many times, for a part of it, is no slower than the rounds would be.
_MOST_SPLITS = 4


@dataclass(frozen=True)
class ReductionPass:
    """Reductions along the same axes, from one read. `region` is of their operands, which `graph` computes.

    A tile of the results is the reduction of `piece` after piece, in as many `rounds` as it takes; or else of all
    of them `gathered`.
    """

    graph: Graph
    reducers: Mapping[str, Reducer]
    stores: Mapping[str, Rechunking]
    along: Shape
    region: Region
    piece: Shape
    gathers: bool
    rounds: int  # at least
    thread_bytes: int

    @property
    def tiles(self) -> Grid:
        return next(iter(self.stores.values())).tiles

    @property
    def pixels(self) -> int:
        """That it reads."""
        return self.region.size * self.rounds

    def under(self, tile: Region) -> Region:
        """The part of the operands that a tile reduces."""
        part = tile.shifted(self.region.start)
        for axis in self.along:
            part = part.along(axis, 0, self.region.shape[axis])
        return part

    def pieces(self, tile: Region) -> Grid:
        """From the corner of that part."""
        shape = self.under(tile).shape
        return Grid(shape, tuple(self.piece[axis] if axis in self.along else side for axis, side in enumerate(shape)))


def plan_reductions(division: Division, thread_bytes: int) -> list[ReductionPass]:
    """In the order in which they need each other."""
    whole, depths = division.whole, dict[str, int]()
    groups: dict[tuple[int, Shape, Shape], list[str]] = {}
    for key, op in whole.ops.items():
        depths[key] = max(map(depths.__getitem__, op.operands), default=0) + (key in division.stored)
        if isinstance(op, Reduction) and key in division.stored:
            groups.setdefault((depths[key], op.along, whole.ops[op.operands[0]].shape), []).append(key)
    wanted, passes = division.wanted, []
    # From the last, since a pass covers what any of its reductions is needed for, and so takes more of earlier ones.
    for (_, along, shape), group in sorted(groups.items(), reverse=True):
        needs = whole.needs(wanted)
        # A channel that is passed through needs none.
        if keys := [key for key in group if key in needs]:
            region = reduce(Region.around, (needs[key] for key in keys))
            for axis, length in enumerate(shape):
                is_whole = axis in along or region.start[axis] < 0 or region.stop[axis] > length
                region = region.along(axis, 0, length) if is_whole else region
            wanted |= {key: fitted(region, whole.ops[key].shape).around(needs[key]) for key in keys}
            passes.append(_fitted(division, keys, along, region, thread_bytes))
    return passes[::-1]


def _fitted(division: Division, keys: Sequence[str], along: Shape, region: Region, budget: int) -> ReductionPass:
    ops = {key: op for key, op in division.whole.of_kind(Reduction).items() if key in keys}
    operands = [op.operands[0] for op in ops.values()]
    graph = reading_stored(division.whole, division.stored).under(operands)
    sources = [division.sources[key] for key in graph.of_kind(Read) if key in division.sources]
    lead = max(sources, key=lambda each: math.prod(each.shape), default=division.source)
    halo, length = (
        tuple(map(max, zip(*graph.halos.values(), strict=True))),
        math.prod(region.shape[axis] for axis in along),
    )
    sizes = [
        graph.ops[each].pixels.dtype.itemsize for each, op in zip(operands, ops.values(), strict=True) if op.needs_order
    ]
    held, fixed = min(_MOST_HELD_BYTES, budget // 3), sum(2 * each.decoded_chunk_bytes for each in sources)
    for piece in _pieces(lead, region.shape, along, halo, division.tiler.axes.zyx[1:]):
        gathers, bits = False, 0
        if sizes and length <= _MOST_SORTED and (smaller := _to_gather(piece, along, held // (length * sum(sizes)))):
            piece, gathers = smaller, True
        tile = tuple(1 if axis in along else side for axis, side in enumerate(piece))
        results = math.prod(tile)
        state = results * length * sum(sizes) + _SORTING_BYTES if gathers else 0
        if sizes and not gathers:
            # As many bins as fit, if each then gets a few values; and no more than so many rounds need.
            most = max(1, min(16, (min(held // (8 * results * len(sizes)), max(256, length))).bit_length() - 1))
            bits = ceil_div(8 * max(sizes), ceil_div(8 * max(sizes), most))
            state = 3 * 4 * results * len(sizes) << bits
        middle = Region.at([(whole - side) // 2 for whole, side in zip(region.shape, piece, strict=True)], piece)
        need = fixed + state + _BYTES_A_RESULT * results * len(ops) + _BYTES_A_PIXEL * math.prod(piece)
        need += 2 * graph.peak_bytes(dict.fromkeys(operands, middle.shifted(region.start)))
        if need <= budget:
            break
    else:
        raise RequestError(
            f"{next(iter(ops.values())).text} needs {format_bytes(need)} of memory for each thread, but "
            f"{format_bytes(max(budget, 0))} is allowed; raise --memory-limit, or run on fewer cores"
        )
    shape = tuple(1 if axis in along else side for axis, side in enumerate(region.shape))
    stores = {
        key: Rechunking(
            staged_array(shape, tile, op.pixels.dtype, division.tiler.axes.order[-2:]), region.start, op.shape, 0
        ).renamed(key, division.owner_of(key))
        for key, op in ops.items()
    }
    reducers = {key: reducer_for(op, graph.ops[op.operands[0]].pixels, bits) for key, op in ops.items()}
    is_ranked = bits and any(op.rule is not None for op in ops.values())
    rounds = ceil_div(8 * max(sizes), bits) if is_ranked else 1
    return ReductionPass(graph, reducers, stores, along, region, piece, gathers, rounds, need)


def _pieces(source: Source, shape: Shape, along: Shape, halo: Shape, plane: Sequence[int | None]) -> Iterator[Shape]:
    """Of whole chunks, and then of ever smaller parts of one."""
    unit, pixels = list(map(min, source.chunk_shape, shape)), _PIECE_PIXELS
    kept = [axis for axis in reversed(range(len(shape))) if axis not in along]
    length = math.prod(shape[axis] for axis in along)

    def grow(piece: list[int], axes: Sequence[int], is_wanted: bool = True) -> bool:
        short = [axis for axis in axes if piece[axis] < shape[axis]]
        if not (short and is_wanted and 2 * math.prod(piece) <= pixels):
            return False
        axis = min((axis for axis in short if axis in plane), key=piece.__getitem__, default=short[0])
        piece[axis] = min(2 * piece[axis], shape[axis])
        return True

    while True:
        piece = list(unit)
        for axis, reach in enumerate(halo):
            while piece[axis] < min(shape[axis], 4 * reach):
                piece[axis] = min(2 * piece[axis], shape[axis])
        # Enough results that a task is worth its start.
        while grow(piece, kept, math.prod(piece[axis] for axis in kept) * length < _TASK_PIXELS):
            pass
        while grow(piece, along[::-1]):
            pass
        yield tuple(piece)
        if math.prod(unit) <= _LEAST_PIECE_PIXELS and pixels <= _LEAST_PIECE_PIXELS:
            return
        if (pixels := pixels // 2) < _LEAST_PIECE_PIXELS:
            unit[unit.index(max(unit))], pixels = ceil_div(max(unit), 2), _LEAST_PIECE_PIXELS


def _to_gather(piece: Shape, along: Shape, most_results: int) -> Shape | None:
    """With no more results than that, if a few cuts do it."""
    sides, kept = list(piece), [axis for axis in range(len(piece)) if axis not in along]
    for _ in range(_MOST_SPLITS.bit_length()):
        if math.prod(sides[axis] for axis in kept) <= most_results:
            return tuple(sides)
        if (axis := next((axis for axis in kept if sides[axis] > 1), None)) is not None:
            sides[axis] = ceil_div(sides[axis], 2)
    return None
