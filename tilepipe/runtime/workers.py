"""The threads or the cluster that jobs run on. Several jobs may share them."""

import contextlib
import math
import threading
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from tilepipe.backends.cache import announce_if_empty
from tilepipe.errors import ClusterLostError
from tilepipe.options import ClusterOptions
from tilepipe.planner.job import Job
from tilepipe.planner.memory import within_workers_limits
from tilepipe.planner.resources import Load, Resources, local_resources
from tilepipe.runtime import head_start
from tilepipe.runtime.allocator import share_heaps
from tilepipe.runtime.executors import ClusterExecutor, Executor, Loads, SharedClusterExecutor, ThreadExecutor
from tilepipe.runtime.watchdog import Watchdog
from tilepipe.storage import byte_cache
from tilepipe.storage.buckets import Secrets, known_secrets
from tilepipe.storage.urls import Location

_WORKERLESS_SECONDS = 60
_SURVEY_SECONDS = 2


class Workers:
    """A local cluster takes seconds to start, so that waits until there is work."""

    def __init__(self, options: ClusterOptions, stack: contextlib.ExitStack) -> None:
        self._options, self._local = options, stack.enter_context(contextlib.ExitStack())
        self._resources: Resources | None = None
        self._client: Any = None
        self._pool: ThreadPoolExecutor | None = None
        self._stopping, self._loads, self.watchdog = threading.Event(), Loads(), Watchdog()
        self._shared: dict[str, Secrets] = {}  # with the workers that this process has started
        self._seen: set[tuple[Location, Location]] = set()
        if options.scheduler is not None:
            from tilepipe.runtime.cluster import join_cluster
            from tilepipe.runtime.survey import cluster_resources

            self._client = stack.enter_context(join_cluster(options.scheduler))
            self._resources = within_workers_limits(cluster_resources(self._client, options))
        self._surveyed, self._last_seen = -math.inf, time.monotonic()

    def choices(self, job: Job | None = None, images: float = 1) -> list[Resources]:
        """What a job may be planned on, if so many `images` like its own are ahead."""
        load, kept = Load() if job is None else job.load(images), self._resources
        if job is not None and (self._options.workers or self._options.scheduler is not None):
            for calls in job.graph.calls:
                calls.check_can_travel()  # Dask would bury the reason
        if kept is None:
            return local_resources(self._options, load)
        if load.is_remote:
            kept = replace(kept, cache_bytes=byte_cache.MOST_BYTES)
        if load.cpu_only and self._options.backend == "auto" and self._options.devices is None:
            return [replace(kept, backend="cpu", reason=load.cpu_only, device=None)]
        return [kept]

    def start_over(self) -> None:
        """Later jobs may choose other workers. None may be running."""
        if self._options.scheduler is None:
            self._local.close()
            self._resources = self._client = self._pool = None
            self._shared = {}

    def keep_to(self, resources: Resources) -> None:
        """All later jobs get the same."""
        self._resources = replace(resources, left_open=())

    def start(self, resources: Resources) -> None:
        """The first call must come from the thread that opened them."""
        self.keep_to(resources)
        if self._client is not None or self._pool is not None:
            return
        if resources.workers:
            announce_if_empty(resources.backend)
            head_start.make_way_for_cluster(resources.backend, is_tight=resources.is_tight)
            from tilepipe.runtime.cluster import start_cluster

            self._client = self._local.enter_context(start_cluster(resources))
            self._last_seen = time.monotonic()
        else:
            if resources.is_tight and head_start.is_command:
                share_heaps()
            self._pool = pool = ThreadPoolExecutor(resources.threads, "tilepipe-worker")
            self._local.callback(lambda: pool.shutdown(wait=not self.watchdog.has_stalled))
        head_start.resume_collection()

    @contextlib.contextmanager
    def executor(self, resources: Resources) -> Iterator[Executor]:
        """For one job."""
        self.start(resources)
        self._check()
        if self._client is not None and self._options.scheduler is None and self._shared != known_secrets:
            from tilepipe.runtime.cluster import KnowSecrets

            self._client.register_plugin(KnowSecrets(shared := dict(known_secrets)), name="tilepipe-secrets")
            self._shared = shared
        executor: Executor
        if self._pool is None:
            kind = ClusterExecutor if self._options.scheduler is None else SharedClusterExecutor
            executor = kind(self._check, self._client, self._loads, self.watchdog)
        else:
            executor = ThreadExecutor(self._check, self._pool, resources, self.watchdog)
        with contextlib.closing(executor):
            yield executor

    def check_sight(self, input: Location, folder: Location) -> None:
        """That a user's cluster sees the input and the run folder; in a batch, once for each pair of folders."""
        if self._options.scheduler is not None and (places := (input.parent, folder.parents[1])) not in self._seen:
            from tilepipe.runtime.survey import check_sight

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
def open_workers(options: ClusterOptions) -> Iterator[Workers]:
    with contextlib.ExitStack() as stack:
        yield Workers(options, stack)
