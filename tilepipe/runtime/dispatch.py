"""Keeps a bounded number of tasks under way, and turns their failures into our errors."""

import contextlib
import itertools
import logging
import queue
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn

from dask.task_spec import Task

from tilepipe.errors import (
    ClusterLostError,
    OutputBusyError,
    RunError,
    StalledError,
    StoreError,
    TilepipeError,
    first_line,
)
from tilepipe.geometry.regions import Region
from tilepipe.runtime.executors import Executor, Graph
from tilepipe.storage.urls import Location

_CHECK_SECONDS = 0.25


class Several(list[Any]):
    """The results of a task that does the work of several."""


def as_graphs(name: str, tasks: Iterable[Callable[[], Any]], together: int = 1) -> Iterator[Graph]:
    """Of `together` independent tasks each."""
    rest = iter(tasks)
    while some := list(itertools.islice(rest, together)):
        # All in one of Dask's task groups, which a scheduler never forgets.
        keyed = {(name, uuid.uuid4().hex): task for task in some}
        yield Graph(
            {key: Task(key, task) for key, task in keyed.items()},
            {key: _region_of(task) for key, task in keyed.items()},
        )


def _region_of(task: Callable[[], Any]) -> Region | None:
    return next((each for each in getattr(task, "args", ()) if isinstance(each, Region)), None)


def dispatch(
    executor: Executor,
    graphs: Iterable[Graph],
    at_once: int,
    subject: Location,
    keep: Callable[[Any], None],
    tell: Callable[[Any], None] = lambda result: None,
) -> None:
    """Each result goes to `keep` and then to `tell`. After a failure, `keep` still gets those that came in time."""
    events, under_way = queue.SimpleQueue[Any](), dict[Any, Region | None]()

    def take() -> None:
        key, result = _next_event(events, executor, subject, under_way)
        if isinstance(result, BaseException):
            _fail(result, subject)
        del under_way[key]
        for each in _each_of(result):
            keep(each)
        for each in _each_of(result):
            tell(each)

    try:
        for graph in graphs:
            while under_way and (len(under_way) + len(graph.results) > at_once or not events.empty()):
                take()
            under_way.update(graph.results)
            executor.submit(graph, lambda *event: events.put(event))
        while under_way:
            take()
    except BaseException:
        _keep_rest(events, keep)
        executor.close()
        _keep_rest(events, keep)
        raise


def _keep_rest(events: queue.SimpleQueue[Any], keep: Callable[[Any], None]) -> None:
    with contextlib.suppress(queue.Empty, OSError, OutputBusyError, StoreError):
        while True:
            if not isinstance(event := events.get_nowait()[1], BaseException):
                for each in _each_of(event):
                    keep(each)


def _each_of(result: Any) -> list[Any]:
    return result if isinstance(result, Several) else [result]


def _next_event(
    events: queue.SimpleQueue[Any], executor: Executor, subject: Location, under_way: Mapping[Any, Region | None]
) -> Any:
    # Turns are counted, and not the clock, which runs on while a scheduler has the job suspended.
    watchdog, waited, results, may_restart = executor.watchdog, 0.0, executor.watchdog.results, True
    while True:
        executor.check()
        with contextlib.suppress(queue.Empty):
            event = events.get(timeout=_CHECK_SECONDS)
            watchdog.count(waited * may_restart)
            return event
        waited, results = (waited + _CHECK_SECONDS) * (results == watchdog.results), watchdog.results
        if not watchdog.is_overdue(waited):
            continue
        if executor.waits_for_others():
            waited = 0.0
            continue
        region = next(iter(under_way.values()))
        stall = f"{f'the tile {region}' if region else 'a task'} of {subject} has not ended after {waited:.0f} s"
        if not (may_restart and executor.restart_stalled()):
            watchdog.has_stalled = True
            raise StalledError(f"{stall}; the GPU or a file system may have stalled. Run again to resume")
        logging.getLogger("tilepipe").warning("%s, so its worker was restarted", stall)
        waited, may_restart = 0.0, False


def _fail(error: BaseException, subject: Location) -> NoReturn:
    if isinstance(error, TilepipeError):
        raise error
    kind = type(error).__name__
    if kind == "KilledWorker":  # by name, to spare runs on threads the import of distributed
        raise RunError(
            f"workers kept dying on a piece of {subject}; if they ran out of memory, lower --memory-limit"
        ) from error
    if kind in ("FutureCancelledError", "ClosedClientError", "CommClosedError"):
        raise ClusterLostError from error
    remedy = (
        "lower --memory-limit, or delete the output and give a smaller --tile"
        if isinstance(error, MemoryError)
        else "--debug shows where"
    )
    raise RunError(f"filtering {subject} failed ({kind}: {first_line(error)}); {remedy}") from error
