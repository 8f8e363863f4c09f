"""Starting a local cluster, or joining a running one."""

import contextlib
import copy
import logging
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

import dask
from distributed import Client, LocalCluster, Nanny, WorkerPlugin
from distributed.utils import get_mp_context, silence_logging_cmgr
from distributed.versions import get_versions

from tilepipe.errors import RequestError, RunError, first_line
from tilepipe.planner.resources import Resources
from tilepipe.runtime import head_start
from tilepipe.runtime.allocator import FEW_HEAPS, TRIM_VARIABLE, restore_trimming
from tilepipe.runtime.credentials import new_credentials
from tilepipe.runtime.head_start import interrupts_held, modules_passed_on
from tilepipe.runtime.nodes import PrivateCudaWorker, PrivateWorker, WithPrivateScheduler
from tilepipe.storage.atomic_files import read_json
from tilepipe.storage.buckets import Secrets, known_secrets

_CONNECT_SECONDS = 10
_WORKER_WAIT_SECONDS = 60
_LOOPBACK = "127.0.0.1"


@contextlib.contextmanager
def join_cluster(scheduler: Any) -> Iterator[Any]:
    """A client of a cluster that has workers. `scheduler` is an address, a file or a client, which stays open."""
    with contextlib.ExitStack() as stack:
        client = scheduler
        if not isinstance(scheduler, Client):
            address = _address_of(scheduler)
            stack.enter_context(silence_logging_cmgr(_log_level()))
            client = Client.__new__(Client)
            try:
                client.__init__(address, timeout=_CONNECT_SECONDS, set_as_default=False)
                stack.enter_context(client)
            except (OSError, ValueError, TypeError, RuntimeError) as error:
                client.status = "closed"  # or its finaliser waits for the connection, and prints a traceback
                hint = "; check Dask's distributed.comm.tls settings" * str(address).startswith("tls:")
                raise RequestError(f"no Dask scheduler answers at {address}: {first_line(error)}{hint}") from error
        try:
            client.wait_for_workers(1, timeout=_WORKER_WAIT_SECONDS)
        except TimeoutError as error:
            raise RunError(
                f"the scheduler at {client.scheduler.address} has no workers, or only paused ones; start some"
            ) from error
        stack.callback(_leave_as_found, client)
        yield client


def _leave_as_found(client: Any) -> None:
    if client.status == "running":
        with contextlib.suppress(OSError):
            client.run(restore_trimming, on_error="ignore")


def _log_level() -> int:
    return logging.INFO if logging.getLogger("tilepipe").level == logging.DEBUG else logging.CRITICAL


def _address_of(scheduler: Any) -> Any:
    """A job script may get here before its scheduler has written the file."""
    if not isinstance(scheduler, os.PathLike) and (not isinstance(scheduler, str) or ":" in scheduler):
        return scheduler
    path, deadline = Path(scheduler).expanduser(), time.monotonic() + _CONNECT_SECONDS
    while not isinstance(address := read_json(path).get("address"), str):
        if time.monotonic() > deadline:
            raise RequestError(f"{path} is no scheduler file, and no address like tcp://host:8786")
        time.sleep(0.1)
    return address


@contextlib.contextmanager
def start_cluster(resources: Resources) -> Iterator[Any]:
    """A client of new worker processes on this machine, which listen on loopback and admit no other client."""
    settings: dict[str, Any] = {
        f"distributed.nanny.pre-spawn-environ.{TRIM_VARIABLE}": None,
        "distributed.worker.multiprocessing-method": "forkserver" if head_start.has_fork_server else "spawn",
        "distributed.scheduler.worker-saturation": 2.0,  # so that each thread's next tile is on its worker already
        "distributed.worker.profile.enabled": False,
        "distributed.admin.system-monitor.gil.enabled": False,
        "distributed.diagnostics.nvml": False,  # it asks a GPU for its memory, which one under MIG refuses
        "distributed.scheduler.http.routes": [],
        "distributed.worker.http.routes": [],
    }
    if resources.device:
        # A stolen tile's blocks travel through the host, which can take longer than a GPU needs for their batch.
        settings["distributed.scheduler.work-stealing"] = False
    with contextlib.ExitStack() as stack:
        stack.enter_context(dask.config.set(settings))
        stack.enter_context(_environment_kept())
        stack.enter_context(_main_hidden())
        if resources.is_tight:
            os.environ.setdefault("MALLOC_ARENA_MAX", str(FEW_HEAPS))
        options = {
            "n_workers": resources.workers,
            "threads_per_worker": resources.threads // resources.workers,
            "host": _LOOPBACK,
            "security": new_credentials(),
            "dashboard_address": None,
            "processes": True,
            "memory_limit": 0,  # the plan bounds memory; spilling would only slow it
            "local_directory": stack.enter_context(
                tempfile.TemporaryDirectory("-tilepipe", ignore_cleanup_errors=True)
            ),
            "silence_logs": _log_level(),
        }
        try:
            make_cluster = _cuda_cluster(resources) if resources.device else _cpu_cluster()
            with head_start.unused_hidden():
                get_mp_context()  # whose first call would load pandas, with the workers waiting
            with modules_passed_on(), interrupts_held(), ThreadPoolExecutor(1) as meanwhile:
                if not resources.is_tight:
                    meanwhile.submit(head_start.import_dask_array)
                meanwhile.submit(get_versions)  # slow only once, and asked for as each worker joins
                cluster = stack.enter_context(make_cluster(**options))
            client = stack.enter_context(Client(cluster, set_as_default=False))
            if resources.device:
                client.register_plugin(KeepToCores(os.sched_getaffinity(0), resources.gpus))
        except (OSError, RuntimeError, ValueError) as error:
            raise RunError(f"the workers did not start: {first_line(error)}; --debug shows their log") from error
        yield client


class KeepToCores(WorkerPlugin):  # type: ignore[misc]
    """dask-cuda moves each worker to the cores near its GPU, whether or not the job was given those."""

    def __init__(self, allowed: set[int], gpus: int) -> None:
        self._allowed, self._share = allowed, max(1, len(allowed) // gpus)

    def setup(self, worker: Any) -> None:
        near = os.sched_getaffinity(0) & self._allowed
        for thread in Path("/proc/self/task").iterdir():
            with contextlib.suppress(OSError):
                os.sched_setaffinity(int(thread.name), near if len(near) >= self._share else self._allowed)


class KnowSecrets(WorkerPlugin):  # type: ignore[misc]
    """Only for a cluster of this run's own, which nobody else can join or ask."""

    def __init__(self, secrets: dict[str, Secrets]) -> None:
        self._secrets = secrets

    def setup(self, worker: Any) -> None:
        known_secrets.update(self._secrets)


def _cpu_cluster() -> Callable[..., Any]:
    class PrivateCluster(LocalCluster, WithPrivateScheduler):  # type: ignore[misc]
        pass

    return partial(PrivateCluster, worker_class=partial(Nanny, worker_class=PrivateWorker))


def _cuda_cluster(resources: Resources) -> Callable[..., Any]:
    try:
        from dask_cuda import LocalCUDACluster
    except ImportError as error:
        raise RequestError(
            f"dask-cuda does not load ({first_line(error)}); install the cuda12 or cuda13 extra, or use --backend cpu"
        ) from error

    class SharingCluster(LocalCUDACluster, WithPrivateScheduler):  # type: ignore[misc]
        """dask-cuda's own refuses a second worker for a GPU."""

        def new_worker_spec(self) -> Any:
            specs = list(self.worker_spec.values())
            if len(specs) < resources.gpus:
                return super().new_worker_spec()
            return {f"sharing-{len(specs)}": copy.deepcopy(specs[-resources.gpus])}

    # With no `data`, dask-cuda asks the whole GPU for its memory, also for a slice under MIG, and is refused.
    options = {"device_memory_limit": None, "data": dict, "worker_class": PrivateCudaWorker}
    return partial(SharingCluster, ",".join(resources.visible or ()) or None, **options)


@contextlib.contextmanager
def _environment_kept() -> Iterator[None]:
    """Dask sets its workers' variables, OMP_NUM_THREADS among them, in the caller's process too."""
    before = set(os.environ)
    try:
        yield
    finally:
        for name in set(os.environ) - before:
            del os.environ[name]


@contextlib.contextmanager
def _main_hidden() -> Iterator[None]:
    """A spawned worker would run the caller's script again, unless the script has a `__main__` guard."""
    main = sys.modules["__main__"]
    spec = getattr(main, "__spec__", None)
    main.__spec__ = ModuleSpec("__main__", None)
    try:
        yield
    finally:
        main.__spec__ = spec
