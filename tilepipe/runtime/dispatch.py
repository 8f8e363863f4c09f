"""Keeps a bounded number of tasks under way, and turns their failures into our errors."""

import contextlib
import itertools
import queue
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from dask.task_spec import Task

from tilepipe.errors import ClusterLostError, RunError, TilepipeError, first_line
from tilepipe.runtime.executors import Executor, Graph

_CHECK_SECONDS = 0.25


def as_graphs(name: str, tasks: Iterable[Callable[[], Any]], together: int = 1) -> Iterator[Graph]:
    """Of `together` independent tasks each."""
    rest = iter(tasks)
    while some := list(itertools.islice(rest, together)):
        # All in one of Dask's task groups, which a scheduler never forgets.
        keys = [(name, uuid.uuid4().hex) for _ in some]
        yield Graph({key: Task(key, task) for key, task in zip(keys, some, strict=True)}, keys)


def dispatch(
    executor: Executor,
    graphs: Iterable[Graph],
    at_once: int,
    subject: Path,
    keep: Callable[[Any], None],
    tell: Callable[[Any], None] = lambda result: None,
) -> None:
    """Each result goes to `keep` and then to `tell`. After a failure, `keep` still gets those that came in time."""
    events, under_way = queue.SimpleQueue[Any](), 0

    def take() -> None:
        nonlocal under_way
        result = _next_result(events, executor, subject)
        under_way -= 1
        keep(result)
        tell(result)

    try:
        for graph in graphs:
            while under_way and (under_way + len(graph.results) > at_once or not events.empty()):
                take()
            executor.submit(graph, events.put)
            under_way += len(graph.results)
        while under_way:
            take()
    except BaseException:
        _keep_rest(events, keep)
        executor.close()
        _keep_rest(events, keep)
        raise


def _keep_rest(events: queue.SimpleQueue[Any], keep: Callable[[Any], None]) -> None:
    with contextlib.suppress(queue.Empty, OSError):
        while True:
            if not isinstance(event := events.get_nowait(), BaseException):
                keep(event)


def _next_result(events: queue.SimpleQueue[Any], executor: Executor, subject: Path) -> Any:
    while True:
        executor.check()
        try:
            event = events.get(timeout=_CHECK_SECONDS)
        except queue.Empty:
            continue
        if not isinstance(event, BaseException):
            return event
        if isinstance(event, TilepipeError):
            raise event
        kind = type(event).__name__
        if kind == "KilledWorker":  # by name, to spare runs on threads the import of distributed
            raise RunError(
                f"workers kept dying on a piece of {subject}; if they ran out of memory, lower --memory-limit"
            ) from event
        if kind in ("FutureCancelledError", "ClosedClientError", "CommClosedError"):
            raise ClusterLostError from event
        remedy = (
            "lower --memory-limit, or delete the output and give a smaller --tile"
            if isinstance(event, MemoryError)
            else "--debug shows where"
        )
        raise RunError(f"filtering {subject} failed ({kind}: {first_line(event)}); {remedy}") from event
