"""The Dask graph of one batch of tiles.

Only the blocks on a batch's rim read a halo, from a source that extends itself past the image's edge. The others get
theirs from their neighbours through `map_overlap`, so every block reaches the filter as its tile plus a whole halo:

    read        |h  tile 0 | tile 1 | tile 2  h|
    overlapped  |h  tile 0  h|
                         |h  tile 1  h|
                                  |h  tile 2  h|

The last block is never thinner than the halo, however ragged the image, so Dask has no cause to move a block's edges.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from dask.task_spec import Alias, GraphNode, List, Task, TaskRef

from tilepipe.geometry.regions import Grid, Region, Shape
from tilepipe.planner.plan import Plan
from tilepipe.runtime.dispatch import Several, as_graphs
from tilepipe.runtime.executors import Graph
from tilepipe.runtime.pieces import Pieces
from tilepipe.runtime.tasks import BatchTasks, Work

# Is asked of an output and one of its tiles, by their numbers. None stands for all.
IsWanted = Callable[[int, int], bool] | None


def tile_graphs(work: Work, is_wanted: IsWanted) -> Iterator[Graph]:
    """They give a `TileResult` for each tile that some output wants, by its own number and that of its tile.

    A tile that is alone, or whose batch is wanted only in part, is one task that reads its own halo.
    """
    schedule = work.plan.schedule
    for is_lone, parts in itertools.groupby(_wanted_parts(work.plan, is_wanted), lambda part: part[0].size == 1):
        if is_lone and work.plan.tiles_a_task > 1:
            yield from as_graphs("tiles", _runs_of_tiles(work, parts), schedule.lone_tiles_together)
        elif is_lone:
            lone = (
                partial(BatchTasks.of(work, *part).lone_tile, schedule.tiles.region(part[0].start)) for part in parts
            )
            yield from as_graphs("tile", lone, schedule.lone_tiles_together)
        else:
            yield from (_batch_graph(BatchTasks.of(work, *part), part[0]) for part in parts)


def _runs_of_tiles(work: Work, parts: Iterator[tuple[Region, dict[Shape, Shape]]]) -> Iterator[Callable[[], Several]]:
    while run := [each for _, outputs in itertools.islice(parts, work.plan.tiles_a_task) for each in outputs.items()]:
        yield partial(_lone_tiles, work, work.plan.schedule.tiles.region(run[0][0]), run)


def _lone_tiles(work: Work, first: Region, run: list[tuple[Shape, Shape]]) -> Several:
    """`first` names the task if it stalls."""
    each = (BatchTasks.of(work, Region.at(index, [1] * len(index)), {index: outputs}) for index, outputs in run)
    return Several(tasks.lone_tile(first) for tasks in each)


def outputs_wanting(plan: Plan, index: Shape, is_wanted: IsWanted) -> Shape:
    return tuple(
        number
        for number, target in enumerate(plan.targets)
        if target.is_written_by(index) and (is_wanted is None or is_wanted(number, target.layout.tile_number(index)))
    )


def _wanted_parts(plan: Plan, is_wanted: IsWanted) -> Iterator[tuple[Region, dict[Shape, Shape]]]:
    """Whole batches and lone tiles, in the grid of tiles; with the outputs of each tile."""
    if max(plan.schedule.batch) == 1:  # which spares each tile the arithmetic of a batch
        for index in itertools.product(*map(range, plan.schedule.tiles.counts)):
            if outputs := outputs_wanting(plan, index, is_wanted):
                yield Region(index, tuple(each + 1 for each in index)), {index: outputs}
        return
    for batch in Grid(plan.schedule.tiles.counts, plan.schedule.batch):
        indices = itertools.product(*map(range, batch.start, batch.stop))
        wanted = {index: outputs for index in indices if (outputs := outputs_wanting(plan, index, is_wanted))}
        if len(wanted) == batch.size:
            yield batch, wanted
        else:
            yield from ((Region.at(index, [1] * len(index)), {index: outputs}) for index, outputs in wanted.items())


def _batch_graph(tasks: BatchTasks, batch: Region) -> Graph:
    import dask.array  # which lone tiles are spared

    plan, edges = tasks.work.plan, tasks.edges
    blocks = dask.array.map_blocks(
        tasks.read,
        name=f"read-{tasks.token}",
        chunks=tuple(tuple(stop - start for start, stop in itertools.pairwise(axis)) for axis in edges),
        meta=np.empty((0,) * len(edges), plan.graph.ops[str(plan.lead)].pixels.dtype),
    )
    results = dask.array.map_overlap(
        tasks.filter_and_write,
        blocks,
        depth=tuple(halo if count > 1 else 0 for halo, count in zip(plan.schedule.halo, batch.shape, strict=True)),
        boundary="none",
        trim=False,
        allow_rechunk=False,
        align_arrays=False,
        name=f"filter-{tasks.token}",
        chunks=(1,) * len(edges),
        meta=np.empty((0,) * len(edges), object),
    )
    reads, tiles = ([(array.name, *index) for index in np.ndindex(batch.shape)] for array in (blocks, results))
    regions = map(plan.schedule.tiles.region, itertools.product(*map(range, batch.start, batch.stop)))
    return Graph(_fused(dict(results.dask), [*reads, *tiles]), dict(zip(tiles, regions, strict=True)))


def _fused(graph: Mapping[Any, Any], kept: list[Any]) -> dict[Any, GraphNode]:
    """Each of the `kept` tasks takes in those between it and the others.

    `map_overlap` slices and joins in ten tasks a tile, or 28 in three dimensions, and a cluster's scheduler spends
    longer on each than a worker does. Dask's own fusion leaves them apart.
    """
    tops = set(kept)

    # Nested, since a subgraph as `Task.fuse` makes it is put in order anew on the worker.
    def nested(key: Any) -> GraphNode:
        node = _node(key, graph)
        if isinstance(node, Alias) and node.target not in tops:
            return nested(node.target)
        return node.substitute({each: nested(each) for each in node.dependencies - tops})

    return {key: nested(key) for key in kept}


def _node(key: Any, graph: Mapping[Any, Any]) -> GraphNode:
    """`map_overlap` writes its tasks as plain tuples."""

    def argument(value: Any) -> Any:
        with contextlib.suppress(TypeError):  # what has no hash is no key
            return TaskRef(value) if value in graph else value
        return List(*map(argument, value)) if isinstance(value, list) else value

    if isinstance(task := graph[key], GraphNode):
        return task
    if not callable(task[0]):
        return Alias(key, task)
    # The filter joins the pieces itself, and then straight into pinned memory.
    function = Pieces if getattr(task[0], "__name__", None) == "concatenate_shaped" else task[0]
    return Task(key, function, *map(argument, task[1:]))
