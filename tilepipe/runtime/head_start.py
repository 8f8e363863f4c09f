"""Gets the GPU or the workers ready while the command is still loading its libraries. Nothing slow is imported here.

A spawned worker would begin its imports only when the cluster starts, seconds later. Python's fork server can make them
at once, and the workers then fork from it. Importing CuPy does not initialise CUDA, which would not survive the fork.
"""

import contextlib
import ctypes
import gc
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from tilepipe.options import JobOptions
from tilepipe.planner import machine
from tilepipe.values import PathLike, whole_numbers

# dask.array loads any of these that is installed, which takes five times as long as the rest of it.
_UNUSED = ("cupy", "cupyx", "pandas", "scipy", "sparse", "xarray")
# A file of this size takes longer to filter than a fork server to load.
_LARGE_BYTES = 2**30
# Between collections. Loading the libraries makes many objects and no garbage.
_OBJECTS, _OBJECTS_WHILE_LOADING = gc.get_threshold()[0], 200_000

# Only the command may change its process for good. A program that calls the library is left as it was.
is_command = has_fork_server = False
_context: Future[Callable[[], object] | None] | None = None


def take_over_process() -> None:
    global is_command
    is_command = True
    # No tile uses these libraries' threads. Dask's nanny would say so too, but too late for a forked worker.
    for name in "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS":
        os.environ.setdefault(name, "1")
    gc.set_threshold(_OBJECTS_WHILE_LOADING)


def resume_collection() -> None:
    """A full collection of the libraries' objects would stop every thread for 0.2 s, so they are left out."""
    if is_command:
        gc.freeze()
        gc.set_threshold(_OBJECTS)


def import_dask_array() -> None:
    with unused_hidden():
        import_module("dask.array")


@contextlib.contextmanager
def unused_hidden() -> Iterator[None]:
    """While no other thread may be running a user's code, which could want one of the hidden libraries."""
    hidden = [name for name in _UNUSED if is_command and name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]


def begin(options: JobOptions, input: PathLike = "") -> None:
    """On a guess at what the plan will want."""
    if not is_command or options.dry_run or options.scheduler is not None:
        return
    has_gpu = _seems_to_have_gpu(options)
    size = Path(input).stat().st_size if isinstance(input, str) and os.path.isfile(input) else 0  # noqa: PTH113
    is_whole = options.region is None and options.bbox is None
    if is_large := options.workers or (has_gpu and is_whole and size >= _LARGE_BYTES):
        threads = max(machine.machine_cores(), (options.streams or 2) * len(list(Path("/dev").glob("nvidia[0-9]*"))))
        is_tight = machine.is_tight(machine.memory_limit(options), threads + (options.workers or 0))
        make_way_for_cluster("cuda" if has_gpu else "cpu", is_tight=is_tight, formats=["tiff"])
    chosen = whole_numbers("devices", options.devices) if has_gpu and options.devices is not None else ()
    open_context(options, None if is_large else next(iter(chosen), 0))


def open_context(options: JobOptions, ordinal: int | None) -> None:
    """In a thread, starts the driver, and opens the context that CuPy will use on that GPU, if one is named."""
    global _context
    if _seems_to_have_gpu(options):
        _context = ThreadPoolExecutor(1).submit(_open_context, ordinal)


def _seems_to_have_gpu(options: JobOptions) -> bool:
    return options.backend != "cpu" and Path("/dev/nvidiactl").exists() and find_spec("cupy") is not None


def make_way_for_cluster(backend: str, *, is_tight: bool, formats: Sequence[str] = ("tiff", "zarr")) -> None:
    """Where memory is tight, the tiles have more need of a fork server's share."""
    global _context, has_fork_server
    if _context is not None and (release := _context.result()) is not None:
        release()  # a GPU in exclusive mode would refuse the worker
    _context = None
    # Before 3.11.1 the fork server takes orders from any user of the machine (CVE-2022-42919).
    if has_fork_server or is_tight or not is_command or sys.flags.ignore_environment or sys.version_info < (3, 11, 1):
        return
    from multiprocessing import forkserver

    modules = ["runtime.fork_server", f"backends.{backend}.backend", *(f"formats.{name}.source" for name in formats)]
    forkserver.set_forkserver_preload([f"tilepipe.{name}" for name in modules] + ["dask_cuda"] * (backend == "cuda"))
    with contextlib.suppress(OSError), modules_passed_on(), interrupts_held():
        forkserver.ensure_running()
        has_fork_server = True


def _open_context(ordinal: int | None) -> Callable[[], object] | None:
    """Gives what closes it. If this fails, so will CuPy, which says why."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    with contextlib.suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1")
        is_found = (
            not driver.cuInit(0) and ordinal is not None and not driver.cuDeviceGet(ctypes.byref(device), ordinal)
        )
        if is_found and not driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device):
            return lambda: driver.cuDevicePrimaryCtxRelease_v2(device)
    return None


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
