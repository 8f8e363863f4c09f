"""Carries out a pass that reduces whole axes, and stores its results in the run folders."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tilepipe.backends.base import Backend
from tilepipe.backends.choice import load_backend
from tilepipe.backends.evaluation import Block, Evaluation
from tilepipe.backends.reducers import Seed, State, columns_of
from tilepipe.checkpoint.journal import TileRecord
from tilepipe.geometry.regions import Region, ceil_div
from tilepipe.runtime.phases import Phases
from tilepipe.runtime.tasks import Work
from tilepipe.runtime.tile_work import fetched, reader_of

# By the keys of the reductions that are still open.
Seeds = Mapping[str, Seed | None]
Records = list[tuple[int, TileRecord]]  # each with the number of the output that keeps it

_SEGMENT_PIXELS = 2**28


def run_reduction(
    work: Work,
    number: int,
    tiles: Sequence[Region],
    phases: Phases,
    keep: Callable[[Records], None],
    tell: Callable[[int], None],
) -> None:
    """`tell` is given the pixels that have been read since. Where the tiles are few, the threads share each."""
    planned, threads = work.plan.reductions[number], work.plan.schedule.threads
    is_long = bool(tiles) and planned.under(tiles[0]).size * planned.rounds > 4 * _SEGMENT_PIXELS
    if planned.gathers or (len(tiles) >= 2 * threads and not is_long):

        def done(result: tuple[Records, int]) -> None:
            keep(result[0])
            tell(result[1])

        phases.run("reduce", (partial(_whole_tile, work, number, tile) for tile in tiles), done)
        return
    for tile in tiles:
        results = _in_rounds(work, number, partial(_shared_round, work, number, tile, phases, tell))
        phases.run("reduce", [partial(_stored, work, number, tile, results)], keep)


def _in_rounds(work: Work, number: int, states_after: Callable[[Seeds], Mapping[str, State]]) -> dict[str, Any]:
    reducers, results = work.plan.reductions[number].reducers, {}
    seeds: dict[str, Seed | None] = dict.fromkeys(reducers)
    while seeds:
        for key, state in states_after(seeds).items():
            with np.errstate(all="ignore"):
                results[key], seeds[key] = reducers[key].finish(state, seeds[key])
        seeds = {key: seed for key, seed in seeds.items() if seed is not None}
    return results


def _shared_round(
    work: Work, number: int, tile: Region, phases: Phases, tell: Callable[[int], None], seeds: Seeds
) -> dict[str, State]:
    planned, threads = work.plan.reductions[number], work.plan.schedule.threads
    count, pixels = len(planned.pieces(tile)), planned.under(tile).size
    length = ceil_div(count, max(threads, ceil_div(pixels, _SEGMENT_PIXELS)))
    segments, total = (
        (range(first, min(first + length, count)) for first in range(0, count, length)),
        dict[str, State](),
    )
    # A few at a time, and merged in their own order, so that sums round alike in every run.
    while wave := list(itertools.islice(segments, threads)):
        found: list[tuple[int, dict[str, State]]] = []
        phases.run("reduce", (partial(_segment, work, number, tile, each, dict(seeds)) for each in wave), found.append)
        for _, states in sorted(found, key=lambda each: each[0]):
            with np.errstate(all="ignore"):
                total = (
                    {key: planned.reducers[key].merged(total[key], each) for key, each in states.items()}
                    if total
                    else states
                )
        tell(pixels * sum(map(len, wave)) // count)
    return total


def _whole_tile(work: Work, number: int, tile: Region) -> tuple[Records, int]:
    planned = work.plan.reductions[number]
    pieces = range(len(planned.pieces(tile)))
    results = _in_rounds(work, number, lambda seeds: _segment(work, number, tile, pieces, seeds)[1])
    return _stored(work, number, tile, results), planned.under(tile).size * planned.rounds


def _segment(work: Work, number: int, tile: Region, pieces: range, seeds: Seeds) -> tuple[int, dict[str, State]]:
    planned, backend = work.plan.reductions[number], load_backend(work.plan.resources.backend)
    reducers, under = {key: planned.reducers[key] for key in seeds}, planned.under(tile)
    states: dict[str, State] = {}
    with backend.working(), np.errstate(all="ignore"):
        at_hand = {key: seed and _moved(backend.from_host, seed) for key, seed in seeds.items()}
        gathered = {
            key: backend.memory.empty(under.shape, each.pixels.dtype)
            for key, each in reducers.items()
            if planned.gathers and each.op.needs_order
        }
        for piece, operands in _operands(work, number, backend, tile, pieces, list(seeds)):
            for key, reducer in reducers.items():
                if key in gathered:
                    backend.memory.copy(operands[key], gathered[key][piece.slices])
                else:
                    states[key] = reducer.add(
                        backend, states.get(key), columns_of(operands[key], planned.along), at_hand[key]
                    )
        for key, array in gathered.items():
            states[key] = reducers[key].add(backend, None, columns_of(array, planned.along), None)
        return pieces.start, {key: _moved(backend.to_host, state) for key, state in states.items()}


def _operands(
    work: Work, number: int, backend: Backend, tile: Region, pieces: range, keys: Sequence[str]
) -> Iterator[tuple[Region, dict[str, Any]]]:
    planned = work.plan.reductions[number]
    graph, operands = planned.graph, {key: planned.reducers[key].op.operands[0] for key in keys}

    def fetch(key: str, region: Region) -> Block:
        read = reader_of(work.plan, work.folders, key, is_for_tiles=False)
        return fetched(backend, read, graph.ops[key].shape, graph.ops[key].pixels.dtype, region)

    corner = planned.under(tile).start
    for piece in map(planned.pieces(tile).numbered, pieces):
        results = Evaluation(backend, graph, fetch).results(dict.fromkeys(operands.values(), piece.shifted(corner)))
        yield piece, {key: results[operand] for key, operand in operands.items()}


def _moved(move: Callable[[Any], Any], arrays: State) -> State:
    return tuple(each if isinstance(each, int) else move(each) for each in arrays)


def _stored(work: Work, number: int, tile: Region, results: Mapping[str, Any]) -> Records:
    return [
        (store.owner, store.level.write(work.folders[store.owner], tile, [results[key].reshape(tile.shape)]))
        for key, store in work.plan.reductions[number].stores.items()
    ]
