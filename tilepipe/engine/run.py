"""Carries out a plan, with a bounded number of tiles under way."""

import math
import queue
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import dask

from tilepipe.engine.executors import Executor
from tilepipe.engine.graph import batch_graph, batches
from tilepipe.engine.plan import Plan
from tilepipe.engine.spot_check import compare, steps_to_check, take_samples
from tilepipe.errors import RunError, TilepipeError, first_line
from tilepipe.io.array_layout import TileRecord

_CHECK_SECONDS = 2


def batches_at_once(plan: Plan) -> int:
    return 1 + plan.schedule.tiles_in_flight // math.prod(plan.schedule.batch)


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
