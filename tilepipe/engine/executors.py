"""Hands batches to Dask: to its threaded scheduler in this process, or to a cluster."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import dask

from tilepipe.errors import RunError

Listener = Callable[[Any], None]

_WORKERLESS_SECONDS = 60


class Executor(ABC):
    @abstractmethod
    def submit(self, tiles: list[Any], listener: Listener) -> None:
        """Start on delayed tiles. `listener` is told, from any thread, of each one's result or of what went wrong."""

    @abstractmethod
    def check(self) -> None:
        """Raise if the work that was submitted can never finish."""

    @abstractmethod
    def close(self) -> None:
        """Drop the work that has not started."""


class ThreadExecutor(Executor):
    def __init__(self, threads: int, batches_at_once: int) -> None:
        self._workers = ThreadPoolExecutor(threads, "tilepipe-worker")
        # Dask's local scheduler blocks, so each batch under way needs a thread to wait in.
        self._waiters = ThreadPoolExecutor(batches_at_once, "tilepipe-batch")

    def submit(self, tiles: list[Any], listener: Listener) -> None:
        keys = {tile.key for tile in tiles}

        def after_task(key: object, result: Any, *_: object) -> None:
            if key in keys:
                listener(result)

        def compute() -> None:
            try:
                callbacks = [(None, None, None, after_task, None)]
                dask.compute(*tiles, scheduler="threads", pool=self._workers, callbacks=callbacks, optimize_graph=False)
            except BaseException as error:
                listener(error)

        self._waiters.submit(compute)

    def check(self) -> None:
        """Threads do not go away."""

    def close(self) -> None:
        self._workers.shutdown(cancel_futures=True)
        self._waiters.shutdown(cancel_futures=True)


class ClusterExecutor(Executor):
    """Uses a client and leaves it open."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self._pending: set[Any] = set()
        self._submitted = 0
        self._last_seen_workers = time.monotonic()

    def submit(self, tiles: list[Any], listener: Listener) -> None:
        def on_done(future: Any) -> None:
            try:
                listener(future.result())
            except BaseException as error:
                listener(error)
            self._pending.discard(future)

        # Earlier batches go first, so that their blocks leave memory before later ones are read.
        self._submitted += 1
        for future in self._client.compute(tiles, priority=-self._submitted, optimize_graph=False):
            self._pending.add(future)
            future.add_done_callback(on_done)

    def check(self) -> None:
        if self._client.nthreads():
            self._last_seen_workers = time.monotonic()
        elif time.monotonic() - self._last_seen_workers > _WORKERLESS_SECONDS:
            raise RunError(f"the cluster has had no workers for {_WORKERLESS_SECONDS} s; start some and run again")

    def close(self) -> None:
        if self._pending and self._client.status == "running":
            self._client.cancel(list(self._pending))
