"""The Dask graph of one batch of tiles.

Only the blocks on a batch's rim read a halo, from a source that extends itself past the image's edge. The others get
theirs from their neighbours through `map_overlap`, so every block reaches the filter as its tile plus a whole halo:

    read        |h  tile 0 | tile 1 | tile 2  h|
    overlapped  |h  tile 0  h|
                         |h  tile 1  h|
                                  |h  tile 2  h|

The last block is never thinner than the halo, however ragged the image, so Dask has no cause to move a block's edges.
"""

import itertools
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import dask.array
import numpy as np
from numpy.typing import NDArray

from tilepipe.backends.choice import load_backend
from tilepipe.engine.allocator import keep_freed_memory
from tilepipe.engine.dispatch import as_graphs
from tilepipe.engine.plan import Plan
from tilepipe.filters.chain import plan_passes
from tilepipe.geometry.edges import read_extended
from tilepipe.geometry.regions import Grid, Region, Shape
from tilepipe.io.layouts.cells import CellRecord
from tilepipe.io.retrying import retried


def tile_graphs(plan: Plan, folder: Path, is_wanted: Callable[[int], bool]) -> Iterator[list[Any]]:
    """Lists of delayed `CellRecord`s, for the tiles whose cell numbers are wanted.

    A tile that is alone, or whose batch is wanted only in part, is one task that reads its own halo.
    """
    for batch in Grid(plan.schedule.tiles.counts, plan.schedule.batch):
        indices = itertools.product(*map(range, batch.start, batch.stop))
        wanted = [index for index in indices if is_wanted(plan.layout.cell_number(index))]
        if len(wanted) == batch.size > 1:
            yield _batch_graph(_tasks_of(plan, folder, batch), batch)
        else:
            lone = (_tasks_of(plan, folder, Region.at(index, [1] * len(index))) for index in wanted)
            yield from as_graphs("tile", (tasks.whole_tile for tasks in lone))


def _tasks_of(plan: Plan, folder: Path, batch: Region) -> "_Tasks":
    schedule = plan.schedule
    edges = []
    for first, stop, side, length, halo in zip(
        batch.start, batch.stop, schedule.tiles.cell, plan.source.shape, schedule.halo, strict=True
    ):
        inner = range((first + 1) * side, stop * side, side)
        edges.append((first * side - halo, *inner, min(stop * side, length) + halo))
    return _Tasks(plan, folder, batch.start, tuple(edges))


def _batch_graph(tasks: "_Tasks", batch: Region) -> list[Any]:
    plan, schedule, edges, token = tasks.plan, tasks.plan.schedule, tasks.edges, uuid.uuid4().hex
    blocks = dask.array.map_blocks(
        tasks.read,
        name=f"read-{token}",
        chunks=tuple(tuple(stop - start for start, stop in itertools.pairwise(axis)) for axis in edges),
        meta=np.empty((0,) * len(edges), plan.source.dtype),
    )
    records = dask.array.map_overlap(
        tasks.filter_and_write,
        blocks,
        depth=tuple(halo if count > 1 else 0 for halo, count in zip(schedule.halo, batch.shape, strict=True)),
        boundary="none",
        trim=False,
        allow_rechunk=False,
        align_arrays=False,
        name=f"filter-{token}",
        chunks=(1,) * len(edges),
        meta=np.empty((0,) * len(edges), object),
    )
    return list(records.to_delayed().flat)


@dataclass(frozen=True)
class _Tasks:
    plan: Plan
    folder: Path
    first_tile: Shape
    edges: tuple[Shape, ...]

    def whole_tile(self) -> CellRecord:
        first = (0,) * len(self.edges)
        return self.filter_and_write(self.read(first), first)

    def read(self, block_id: Shape) -> NDArray[Any]:
        keep_freed_memory()
        source, step = self.plan.source, self.plan.steps[0]
        start, stop = zip(
            *(axis[index : index + 2] for axis, index in zip(self.edges, block_id, strict=True)), strict=True
        )
        read = source.read if self.plan.staging is None else partial(self.plan.staging.read, self.folder)
        cval = source.dtype.type(step.cval)
        return retried(partial(read_extended, read, source.shape, Region(start, stop), step.mode, cval))

    def filter_and_write(self, block: NDArray[Any], block_id: Shape) -> CellRecord:
        """One task, so that the result goes to storage straight from the thread's own buffer."""
        plan, axes = self.plan, self.plan.axes
        index = tuple(first + offset for first, offset in zip(self.first_tile, block_id, strict=True))
        tile = plan.schedule.tiles.region(index)
        held = tile.grow(plan.schedule.halo, plan.schedule.halo)
        assert block.shape == held.shape, f"Dask handed tile {index} a block of {block.shape}, not {held.shape}"
        passes = plan_passes(
            plan.steps, axes.pick(plan.source.shape, 1), axes.pick_region(held), axes.pick_region(tile)
        )
        result = load_backend(plan.resources.backend).filter_block(axes.to_planes(block), passes, plan.missing)
        return plan.layout.write_tile(self.folder, index, axes.from_planes(result, tile.shape))
