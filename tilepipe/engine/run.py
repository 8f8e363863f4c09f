"""Carries out a plan, with a bounded number of tiles under way."""

import contextlib
import logging
import math
import queue
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import dask

from tilepipe.engine.executors import Executor
from tilepipe.engine.graph import batch_graph, batches
from tilepipe.engine.plan import Plan
from tilepipe.engine.spot_check import compare, steps_to_check, take_samples
from tilepipe.errors import RunError, TilepipeError, first_line
from tilepipe.geometry.regions import Grid, Region
from tilepipe.io.layouts.layout import TileRecord

_CHECK_SECONDS = 2
_log = logging.getLogger("tilepipe")


def batches_at_once(plan: Plan) -> int:
    """Staging and pyramids submit one task at a time."""
    return 1 + max(plan.schedule.threads, plan.schedule.tiles_in_flight // math.prod(plan.schedule.batch))


def check_kernels(plan: Plan, executor: Executor) -> None:
    """Raises if a traced function's kernel, run on a worker, gives other results than the function does here."""
    if steps := steps_to_check(plan.steps):
        source, events = plan.source, queue.SimpleQueue[Any]()
        task = partial(take_samples, source.read, source.shape, plan.axes, steps, plan.missing, plan.resources.backend)
        executor.submit([dask.delayed(task, name="take-samples")()], events.put)
        compare(_next_result(plan, events, executor), steps)


def run_plan(plan: Plan, folder: Path, executor: Executor, on_tile: Callable[[TileRecord], None]) -> None:
    """Write every tile into `folder`. The caller owns the executor, and whatever cluster is behind it."""
    events = queue.SimpleQueue[Any]()
    under_way = 0
    for batch in batches(plan):
        while under_way + batch.size > plan.schedule.tiles_in_flight:
            on_tile(_next_result(plan, events, executor))
            under_way -= 1
        executor.submit(batch_graph(plan, folder, batch), events.put)
        under_way += batch.size
    for _ in range(under_way):
        on_tile(_next_result(plan, events, executor))


@contextlib.contextmanager
def input_staged(plan: Plan, folder: Path, executor: Executor) -> Iterator[None]:
    """If the plan wants that."""
    if (staging := plan.staging) is None:
        yield
        return
    try:
        _run_each(plan, executor, "stage", partial(staging.copy, plan.source, folder), staging.cells, staging.at_once)
        yield
    except BaseException:
        executor.close()  # so that no thread goes on writing there
        shutil.rmtree(folder / staging.array.path, ignore_errors=True)
        raise
    if (folder / staging.array.path).exists():
        shutil.rmtree(folder / staging.array.path)


def build_pyramid(plan: Plan, folder: Path, executor: Executor) -> None:
    levels = plan.layout.levels
    if len(levels) > 1:
        _log.info("building the pyramid, down to level %d", len(levels) - 1)
    for level, array in enumerate(levels[1:], 1):
        task = partial(plan.layout.write_lower_cell, folder, level)
        _run_each(plan, executor, "downsample", task, Grid(array.shape, array.cell), plan.schedule.threads)


def _run_each(
    plan: Plan, executor: Executor, name: str, task: Callable[[Region], None], cells: Iterable[Region], at_once: int
) -> None:
    events = queue.SimpleQueue[Any]()
    under_way = 0
    for cell in cells:
        if under_way == at_once:
            _next_result(plan, events, executor)
            under_way -= 1
        executor.submit(
            [dask.delayed(partial(task, cell), name=name)(dask_key_name=f"{name}-{uuid.uuid4().hex}")], events.put
        )
        under_way += 1
    for _ in range(under_way):
        _next_result(plan, events, executor)


def _next_result(plan: Plan, events: queue.SimpleQueue[Any], executor: Executor) -> Any:
    while True:
        try:
            event = events.get(timeout=_CHECK_SECONDS)
        except queue.Empty:
            executor.check()
            continue
        if not isinstance(event, BaseException):
            return event
        if isinstance(event, TilepipeError):
            raise event
        remedy = "try a smaller --tile" if isinstance(event, MemoryError) else "--debug shows where"
        cause = f"{type(event).__name__}: {first_line(event)}"
        raise RunError(f"filtering {plan.source.path} failed ({cause}); {remedy}") from event
