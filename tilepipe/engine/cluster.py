"""Starting a local cluster, or joining a running one."""

import contextlib
import logging
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from typing import Any

import dask
from distributed import Client, LocalCluster

from tilepipe.engine.allocator import TRIM_VARIABLE
from tilepipe.engine.resources import Resources
from tilepipe.errors import RequestError, RunError, first_line

_CONNECT_SECONDS = 10
_WORKER_WAIT_SECONDS = 60
_LOOPBACK = "127.0.0.1"


@contextlib.contextmanager
def join_cluster(scheduler: Any) -> Iterator[Any]:
    """A client of a cluster that has workers. `scheduler` is an address, or a client, which stays open."""
    with contextlib.ExitStack() as stack:
        client = scheduler
        if not isinstance(scheduler, Client):
            try:
                client = stack.enter_context(Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False))
            except (OSError, ValueError, TypeError, RuntimeError) as error:
                raise RequestError(f"no Dask scheduler answers at {scheduler}: {first_line(error)}") from error
        try:
            client.wait_for_workers(1, timeout=_WORKER_WAIT_SECONDS)
        except TimeoutError as error:
            raise RunError(f"the scheduler at {client.scheduler.address} has no workers; start some") from error
        yield client


@contextlib.contextmanager
def start_cluster(resources: Resources) -> Iterator[Any]:
    """A client of new worker processes on this machine, which listen on loopback only."""
    settings = {
        f"distributed.nanny.pre-spawn-environ.{TRIM_VARIABLE}": None,
        "distributed.worker.profile.enabled": False,
        "distributed.admin.system-monitor.gil.enabled": False,
    }
    with contextlib.ExitStack() as stack:
        stack.enter_context(dask.config.set(settings))
        stack.enter_context(_environment_kept())
        stack.enter_context(_main_hidden())
        options = {
            "n_workers": resources.workers,
            "threads_per_worker": resources.threads // resources.workers,
            "host": _LOOPBACK,
            # With no dashboard, the scheduler and the workers still serve HTTP, by default on every interface.
            "dashboard_address": f"{_LOOPBACK}:0",
            "worker_dashboard_address": f"{_LOOPBACK}:0",
            "scheduler_kwargs": {"dashboard": False},
            "memory_limit": 0,  # the plan bounds memory; spilling would only slow it
            "local_directory": stack.enter_context(
                tempfile.TemporaryDirectory("-tilepipe", ignore_cleanup_errors=True)
            ),
            "silence_logs": logging.INFO if logging.getLogger("tilepipe").level == logging.DEBUG else logging.CRITICAL,
        }
        try:
            with _interrupts_held():
                cluster = stack.enter_context(_cuda_cluster(options) if resources.device else LocalCluster(**options))
            client = stack.enter_context(Client(cluster, set_as_default=False))
        except (OSError, RuntimeError, ValueError) as error:
            raise RunError(f"the workers did not start: {first_line(error)}; --debug shows their log") from error
        yield client


def _cuda_cluster(options: dict[str, Any]) -> Any:
    try:
        from dask_cuda import LocalCUDACluster
    except ImportError as error:
        raise RequestError(
            f"dask-cuda does not load ({first_line(error)}); install the cuda12 or cuda13 extra, or use --backend cpu"
        ) from error
    return LocalCUDACluster(device_memory_limit=None, **options)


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


@contextlib.contextmanager
def _interrupts_held() -> Iterator[None]:
    """Workers inherit a blocked SIGINT, so Ctrl-C reaches only this process, which then stops them in order."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    from multiprocessing import resource_tracker

    resource_tracker.ensure_running()  # starting it later would unblock the signals
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
