"""The threads or the cluster that jobs run on. Several jobs may share them."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from tilepipe.errors import ClusterLostError, RequestError
from tilepipe.planner.memory import within_workers_limits
from tilepipe.planner.resources import Resources, local_resources
from tilepipe.runtime.allocator import share_heaps
from tilepipe.runtime.executors import ClusterExecutor, Executor, Loads, ThreadExecutor
from tilepipe.runtime.survey import check_sight, cluster_resources

_WORKERLESS_SECONDS = 60
_SURVEY_SECONDS = 2
# Threads are made only as they are needed, and the plans bound the graphs under way.
_MOST_WAITERS = 10_000

_Planned = TypeVar("_Planned")


class Placement(NamedTuple):
    """As the user gave it."""

    backend: Any = "auto"
    workers: Any = None
    streams: Any = None
    memory_limit: Any = None
    scheduler: Any = None
    devices: Any = None


class Workers:
    """A local cluster takes seconds to start, so that waits until there is work."""

    def __init__(self, resources_for: Callable[[int], Resources], client: Any, stack: contextlib.ExitStack) -> None:
        self._resources_for, self._client, self._stack = resources_for, client, stack
        self.resources, self._is_settled = resources_for(0), False
        self._pools: list[ThreadPoolExecutor] = []
        self._stopping, self._loads = threading.Event(), Loads()
        self._surveyed, self._last_seen = -math.inf, time.monotonic()
        self._seen: set[tuple[Path, Path]] = set()

    def sized_for(self, pixels: int, plan_on: Callable[[Resources], _Planned]) -> _Planned:
        """Until their number is settled, they are as many as suit the job, if it fits with so many."""
        if not self._is_settled:
            fewest, self.resources = self._resources_for(0), self._resources_for(pixels)
            if self.resources != fewest:
                with contextlib.suppress(RequestError):
                    return plan_on(self.resources)
            self.resources = fewest
        return plan_on(self.resources)

    def settle(self) -> None:
        self._is_settled = True

    def start(self) -> None:
        """The first call must come from the thread that opened them."""
        self.settle()
        if self._client is not None or self._pools:
            return
        if self.resources.workers:
            from tilepipe.runtime.cluster import start_cluster

            self._client = self._stack.enter_context(start_cluster(self.resources))
            self._last_seen = time.monotonic()
        else:
            if self.resources.is_tight:
                share_heaps()
            for count, name in (self.resources.threads, "tilepipe-worker"), (_MOST_WAITERS, "tilepipe-graph"):
                self._pools.append(self._stack.enter_context(ThreadPoolExecutor(count, name)))

    @contextlib.contextmanager
    def executor(self) -> Iterator[Executor]:
        """For one job."""
        self.start()
        self._check()
        executor: Executor
        if self._pools:
            executor = ThreadExecutor(self._check, *self._pools)
        else:
            executor = ClusterExecutor(self._check, self._client, self._loads)
        with contextlib.closing(executor):
            yield executor

    def check_sight(self, input: Path, folder: Path) -> None:
        """That a user's cluster sees the input and the run folder; in a batch, once for each pair of folders."""
        if self.resources.scheduler is not None and (places := (input.parent, folder.parents[1])) not in self._seen:
            check_sight(self._client, input, folder)
            self._seen.add(places)

    def stop_jobs(self) -> None:
        """Jobs in other threads end with a CancelledError."""
        self._stopping.set()

    def _check(self) -> None:
        if self._stopping.is_set():
            raise CancelledError
        if self._client is None or (now := time.monotonic()) - self._surveyed < _SURVEY_SECONDS:
            return
        if self._client.status == "closed":
            raise ClusterLostError
        workers: dict[str, Any] = {}
        with contextlib.suppress(OSError, CancelledError):
            if self._client.status == "running" and (scheduler := self._client.scheduler) is not None:
                workers = self._client.sync(scheduler.identity, n_workers=-1)["workers"]
        self._loads.threads = {name: each["nthreads"] for name, each in workers.items() if each["status"] != "paused"}
        if self._loads.threads:
            self._last_seen = now
        elif now - self._last_seen > _WORKERLESS_SECONDS:
            if workers:
                raise ClusterLostError(
                    f"Dask has kept all workers paused for {_WORKERLESS_SECONDS} s, for want of memory; start them "
                    "with a higher --memory-limit, or with 0 for none, and run again"
                )
            raise ClusterLostError(
                f"the cluster has had no workers for {_WORKERLESS_SECONDS} s; start some and run again"
            )
        self._surveyed = now


@contextlib.contextmanager
def open_workers(placement: Placement) -> Iterator[Workers]:
    backend, workers, streams, memory_limit, scheduler, devices = placement
    with contextlib.ExitStack() as stack:
        if scheduler is None:
            yield Workers(partial(local_resources, backend, workers, streams, memory_limit, devices), None, stack)
            return
        if (workers, streams, devices) != (None, None, None):
            raise RequestError(
                "--devices, --workers and --streams shape a local cluster; leave them out with --scheduler"
            )
        from tilepipe.runtime.cluster import join_cluster

        client = stack.enter_context(join_cluster(scheduler))
        resources = within_workers_limits(cluster_resources(client, backend, memory_limit))
        yield Workers(lambda pixels: resources, client, stack)
