"""Hands one job's graphs to Dask: to its threaded scheduler in this process, or to a cluster."""

import concurrent.futures
import itertools
import queue
import sys
import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from dask.local import get_async
from dask.task_spec import Task
from dask.tokenize import normalize_token

from tilepipe.errors import ClusterLostError
from tilepipe.geometry.regions import Region
from tilepipe.planner.resources import Resources
from tilepipe.runtime.watchdog import Watchdog

# Is told a task's key and its outcome; or None, and what went wrong with its graph.
Listener = Callable[[Any, Any], None]

_RESTART_SECONDS = 60
_submissions = itertools.count()


class Graph(NamedTuple):
    tasks: dict[Any, Any]
    results: dict[Any, Region | None]  # the keys of those that are told of, each with the pixels that it is about


class _UniqueTasks(dict[Any, Any]):
    """Dask would pickle every task several times to name a graph. Our keys are never used twice, so one will do."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


normalize_token.register(_UniqueTasks, lambda tasks: next(iter(tasks)))


class Executor(ABC):
    """`check` raises if the work that was submitted can never finish, or is no longer wanted."""

    def __init__(self, check: Callable[[], None], watchdog: Watchdog | None = None) -> None:
        self.check, self.watchdog = check, watchdog or Watchdog()

    @abstractmethod
    def submit(self, graph: Graph, listener: Listener) -> None:
        """`listener` is told, from any thread, of each result or of what went wrong."""

    @abstractmethod
    def close(self) -> None:
        """Drop the work that has not started."""

    def waits_for_others(self) -> bool:
        """Whether other people's tasks explain the wait since this was last asked."""
        return False

    def restart_stalled(self) -> bool:
        """Whether the workers that hold this job's tasks could be restarted."""
        return False


class ThreadExecutor(Executor):
    """Runs tasks in a `pool` that other jobs share."""

    def __init__(
        self,
        check: Callable[[], None],
        pool: ThreadPoolExecutor,
        resources: Resources,
        watchdog: Watchdog | None = None,
    ) -> None:
        super().__init__(check, watchdog)
        self._pool, self._resources, self._is_closed = pool, resources, False
        self._running: set[Future[Any]] = set()
        self._lock = threading.Lock()
        # Dask's local scheduler blocks, so each graph under way has a thread. The plan bounds their number.
        self._schedulers = ThreadPoolExecutor(sys.maxsize, "tilepipe-graph")

    def submit(self, graph: Graph, listener: Listener) -> None:
        # Each task tells of its own result, since Dask stops listening once another has failed or been dropped.
        tasks = graph.tasks | {key: Task(key, partial(listener, key), graph.tasks[key]) for key in graph.results}

        def compute() -> None:
            try:
                get_async(self._start, self._resources.threads, tasks, list(graph.results), callbacks=[], chunksize=1)
            except BaseException as error:
                listener(None, error)

        self._schedulers.submit(compute)

    def close(self) -> None:
        """Also waits for the tasks that are running."""
        with self._lock:
            self._is_closed = True
        running = {future for future in self._running.copy() if not future.cancel()}
        while running and not self.watchdog.has_stalled:
            running = concurrent.futures.wait(running, 1).not_done
        self._schedulers.shutdown(wait=not running)

    def _start(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        def run() -> Any:
            if self._resources.device is not None:
                from tilepipe.backends.cuda.streams import use_device

                use_device(self._resources.ordinal)
            return function(*arguments)

        with self._lock:
            if self._is_closed:
                raise CancelledError
            self._running.add(future := self._pool.submit(run))
        future.add_done_callback(self._running.discard)
        return future


class ClusterExecutor(Executor):
    """Uses a client and leaves it open. The scheduler itself gives a lost worker's tasks to others."""

    def __init__(self, check: Callable[[], None], client: Any, loads: "Loads", watchdog: Watchdog) -> None:
        super().__init__(check, watchdog)
        self._client, self._loads = client, loads
        self._pending: dict[Any, tuple[Listener, str | None, Collection[Any]]] = {}
        self._done = queue.SimpleQueue[Any]()
        threading.Thread(target=self._collect, name="tilepipe-results", daemon=True).start()

    def submit(self, graph: Graph, listener: Listener) -> None:
        # Tasks that share halos go to one worker, unless that is lost or the scheduler lets others steal them.
        worker = self._loads.take(len(graph.results)) if len(graph.tasks) > len(graph.results) else None
        place = {} if worker is None else {"workers": [worker], "allow_other_workers": True}
        # Earlier batches go first, so that their blocks leave memory before later ones are read.
        tasks, priority = _UniqueTasks(graph.tasks), -next(_submissions)
        try:
            futures = self._client.get(tasks, list(graph.results), sync=False, priority=priority, **place)
        except Exception as error:
            if self._client.status == "running":
                raise
            raise ClusterLostError from error
        keys = list(graph.tasks)
        for future in futures:
            self._pending[future] = listener, worker, keys
            future.add_done_callback(self._done.put)

    def close(self) -> None:
        self._done.put(None)
        if (pending := list(self._pending.copy())) and self._client.status == "running":
            self._client.cancel(pending)
        for future in pending:
            self._tell(future, CancelledError())

    def restart_stalled(self) -> bool:
        """Only those that a nanny watches can be. The scheduler then hands their tasks out again."""
        workers, ours = self._client.scheduler_info(n_workers=-1)["workers"], self._keys()
        busy = (worker for worker, keys in self._client.processing().items() if not ours.isdisjoint(keys))
        if stalled := [worker for worker in busy if workers.get(worker, {}).get("nanny")]:
            self._client.restart_workers(stalled, timeout=_RESTART_SECONDS, raise_for_error=False)
        return bool(stalled)

    def _keys(self) -> set[Any]:
        return {key for _, _, keys in self._pending.copy().values() for key in keys}

    def _collect(self) -> None:
        """Fetches together all the results that are ready, since each fetch is a round trip."""
        while None not in (futures := [self._done.get(), *(self._done.get() for _ in range(self._done.qsize()))]):
            try:
                results = self._client.gather(futures)
            except BaseException:
                results = list(map(_outcome, futures))
            for future, result in zip(futures, results, strict=True):
                self._tell(future, result)

    def _tell(self, future: Any, outcome: Any) -> None:
        if (entry := self._pending.pop(future, None)) is not None:
            self._loads.release(entry[1])
            entry[0](future.key, outcome)


class SharedClusterExecutor(ClusterExecutor):
    """On a user's cluster, where other people's work may hold the threads, and would be lost in a restart."""

    _were_running: Collection[Any] = ()

    def waits_for_others(self) -> bool:
        running = self._keys() & {key for keys in self._client.call_stack().values() for key in keys}
        is_progress, self._were_running = running.isdisjoint(self._were_running), running
        return is_progress

    def restart_stalled(self) -> bool:
        return False


def _outcome(future: Any) -> Any:
    try:
        return future.result()
    except BaseException as error:
        return error


class Loads:
    """The tiles that each worker of a cluster has been given and has not finished."""

    def __init__(self) -> None:
        self.threads: dict[str, int] = {}  # of the workers that there are now
        self._tiles, self._lock = Counter[str](), threading.Lock()

    def take(self, tiles: int) -> str | None:
        """The worker with the least to do; None if there is no choice."""
        with self._lock:
            if len(threads := self.threads) < 2:
                return None
            worker = min(threads, key=lambda each: (self._tiles[each] + tiles) / threads[each])
            self._tiles[worker] += tiles
            return worker

    def release(self, worker: str | None) -> None:
        if worker is not None:
            with self._lock:
                self._tiles[worker] -= 1
