"""Gets the GPU or the workers ready while the command is still loading its libraries. Nothing slow is imported here.

A spawned worker would begin its imports only when the cluster starts, seconds later. Python's fork server can make them
at once, and the workers then fork from it. Importing CuPy does not initialise CUDA, which would not survive the fork.
"""

import contextlib
import ctypes
import os
import signal
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

from tilepipe.options import JobOptions
from tilepipe.planner import machine
from tilepipe.values import PathLike, whole_numbers

_MODULES = (
    "tilepipe.runtime.nodes",
    "dask.array",
    "tilepipe.runtime.tasks",
    "tilepipe.formats.tiff.source",
)
# A file of this size takes longer to filter than a fork server to load.
_LARGE_BYTES = 2**30

# Only the command may change its process for good. A program that calls the library is left as it was.
is_command = has_fork_server = False
_context: Future[tuple[ctypes.CDLL, int]] | None = None


def take_over_process() -> None:
    global is_command
    is_command = True
    # No tile uses these libraries' threads. Dask's nanny would say so too, but too late for a forked worker.
    for name in "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS":
        os.environ.setdefault(name, "1")


def begin(options: JobOptions, input: PathLike = "") -> None:
    """On a guess at what the plan will want."""
    global _context
    if not is_command or options.dry_run or options.scheduler is not None:
        return
    has_gpu = options.backend != "cpu" and Path("/dev/nvidiactl").exists() and find_spec("cupy") is not None
    if options.workers or (has_gpu and os.path.isfile(input) and Path(input).stat().st_size >= _LARGE_BYTES):  # noqa: PTH113
        threads = max(machine.machine_cores(), (options.streams or 2) * len(list(Path("/dev").glob("nvidia[0-9]*"))))
        is_tight = machine.is_tight(machine.memory_limit(options), threads + (options.workers or 0))
        make_way_for_cluster("cuda" if has_gpu else "cpu", is_tight=is_tight)
    elif has_gpu:
        ordinal = whole_numbers("devices", options.devices or 0)[0]
        _context = ThreadPoolExecutor(1).submit(_open_context, ordinal)


def make_way_for_cluster(backend: str, *, is_tight: bool) -> None:
    """Where memory is tight, the tiles have more need of a fork server's share."""
    global _context, has_fork_server
    if _context is not None and _context.exception() is None:
        driver, device = _context.result()
        driver.cuDevicePrimaryCtxRelease_v2(device)  # a GPU in exclusive mode would refuse the worker
    _context = None
    # Before 3.11.1 the fork server takes orders from any user of the machine (CVE-2022-42919).
    if has_fork_server or is_tight or not is_command or sys.flags.ignore_environment or sys.version_info < (3, 11, 1):
        return
    from multiprocessing import forkserver

    forkserver.set_forkserver_preload([*_MODULES, f"tilepipe.backends.{backend}.backend"])
    with contextlib.suppress(OSError), modules_passed_on(), interrupts_held():
        forkserver.ensure_running()
        has_fork_server = True


def _open_context(ordinal: int) -> tuple[ctypes.CDLL, int]:
    """The one that CuPy will use. If this fails, so will CuPy, which says why."""
    driver, device, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_void_p()
    if (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), ordinal)
        or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
    ):
        raise OSError
    return driver, device.value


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
