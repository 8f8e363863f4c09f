"""Hands one job's graphs to Dask: to its threaded scheduler in this process, or to a cluster."""

import concurrent.futures
import itertools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any

import dask

Listener = Callable[[Any], None]

_submissions = itertools.count()


class Executor(ABC):
    """`check` raises if the work that was submitted can never finish, or is no longer wanted."""

    def __init__(self, check: Callable[[], None]) -> None:
        self.check = check

    @abstractmethod
    def submit(self, tasks: list[Any], listener: Listener) -> None:
        """Start on delayed tasks. `listener` is told, from any thread, of each one's result or of what went wrong."""

    @abstractmethod
    def close(self) -> None:
        """Drop the work that has not started."""


class ThreadExecutor(Executor):
    """Dask's local scheduler blocks, so each graph under way needs one of `waiters`. Other jobs share both pools."""

    def __init__(self, check: Callable[[], None], workers: ThreadPoolExecutor, waiters: ThreadPoolExecutor) -> None:
        super().__init__(check)
        self._workers, self._waiters = _Share(workers), _Share(waiters)

    def submit(self, tasks: list[Any], listener: Listener) -> None:
        keys = {task.key for task in tasks}

        def after_task(key: object, result: Any, *_: object) -> None:
            if key in keys:
                listener(result)

        def compute() -> None:
            try:
                callbacks = [(None, None, None, after_task, None)]
                dask.compute(*tasks, scheduler="threads", pool=self._workers, callbacks=callbacks, optimize_graph=False)
            except BaseException as error:
                listener(error)

        self._waiters.submit(compute)

    def close(self) -> None:
        """Also waits for the tasks that are running."""
        self._workers.shutdown()
        self._waiters.shutdown()


class _Share(concurrent.futures.Executor):
    """One job's use of a pool."""

    def __init__(self, pool: ThreadPoolExecutor) -> None:
        self._pool, self._max_workers = pool, pool._max_workers  # Dask reads that
        self._futures: set[Future[Any]] = set()
        self._lock, self._is_shut = threading.Lock(), False

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        with self._lock:
            if self._is_shut:
                raise CancelledError
            future = self._pool.submit(function, *arguments, **keywords)
            self._futures.add(future)
        future.add_done_callback(self._futures.discard)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = True) -> None:
        with self._lock:
            self._is_shut = True
        concurrent.futures.wait([future for future in self._futures.copy() if not future.cancel()])


class ClusterExecutor(Executor):
    """Uses a client and leaves it open. The scheduler itself gives a lost worker's tasks to others."""

    def __init__(self, check: Callable[[], None], client: Any) -> None:
        super().__init__(check)
        self._client = client
        self._pending: set[Any] = set()

    def submit(self, tasks: list[Any], listener: Listener) -> None:
        def on_done(future: Any) -> None:
            try:
                listener(future.result())
            except BaseException as error:
                listener(error)
            self._pending.discard(future)

        # Earlier batches go first, so that their blocks leave memory before later ones are read.
        for future in self._client.compute(tasks, priority=-next(_submissions), optimize_graph=False):
            self._pending.add(future)
            future.add_done_callback(on_done)

    def close(self) -> None:
        if (pending := list(self._pending.copy())) and self._client.status == "running":
            self._client.cancel(pending)
