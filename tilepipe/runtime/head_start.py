"""Has the workers' libraries loaded while the command is still loading its own.

A spawned worker would begin its imports only when the cluster starts, seconds later. Python's fork server can make them
at once, and the workers then fork from it. Importing CuPy does not initialise CUDA, which would not survive the fork.
"""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

_MODULES = (
    "tilepipe.runtime.nodes",
    "dask.array",
    "tilepipe.runtime.tasks",
    "tilepipe.formats.tiff.source",
    "tilepipe.formats.zarr.source",
)
# Dask's nanny would set these, but too late for a process that is forked.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")

_started = _has_served = False


def preload_workers(backend: object, workers: object, scheduler: object) -> None:
    """If a local cluster is likely. For the command line only: a process has just one fork server."""
    global _started
    has_gpu = backend != "cpu" and Path("/dev/nvidiactl").exists() and find_spec("cupy") is not None
    if _started or scheduler is not None or not (has_gpu or workers) or sys.flags.ignore_environment:
        return
    if sys.version_info < (3, 11, 1):  # its fork server takes orders from any user of the machine (CVE-2022-42919)
        return
    from multiprocessing import forkserver

    forkserver.set_forkserver_preload([*_MODULES, f"tilepipe.backends.{'cuda' if has_gpu else 'cpu'}.backend"])
    for name, value in _ONE_THREAD.items():
        os.environ.setdefault(name, value)
    with contextlib.suppress(OSError), modules_passed_on(), interrupts_held():
        forkserver.ensure_running()
        _started = True


def start_method(*, is_tight: bool) -> str:
    """Where memory is tight the tiles have more need of the fork server's memory, so it is stopped."""
    global _started, _has_served
    # Stopping it waits for its children.
    if _started and not _has_served and is_tight:
        from multiprocessing import forkserver

        with contextlib.suppress(AttributeError):  # Python has no public way
            forkserver._forkserver._stop()  # type: ignore[attr-defined]
            _started = False
    _has_served = _started
    return "forkserver" if _started else "spawn"


@contextlib.contextmanager
def modules_passed_on() -> Iterator[None]:
    """A new Python process imports what this one does. Otherwise it would look in the current folder first."""
    values = {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextlib.contextmanager
def interrupts_held() -> Iterator[None]:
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
