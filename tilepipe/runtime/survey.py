"""Asks the workers of a user's cluster what they are and what they see, before any of them gets a tile."""

import contextlib
import hashlib
import os
import socket
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tilepipe.backends.choice import load_backend
from tilepipe.backends.cuda.device import Device, visible_devices
from tilepipe.checkpoint.run_folder import CHECKPOINT
from tilepipe.errors import AccessError, RequestError, StoreError, first_line
from tilepipe.formats.file_patterns import FilePattern
from tilepipe.options import ClusterOptions
from tilepipe.planner.machine import machine_memory, memory_limit
from tilepipe.planner.resources import Resources
from tilepipe.storage.paths import Stamp, stamp_of
from tilepipe.storage.snapshots import snapshot
from tilepipe.storage.urls import Location, Url
from tilepipe.version import __version__

# A network file system may take a moment to show a new folder on another machine.
_SIGHT_SECONDS = 5
# Of its own limit. Past this a Dask worker spills to disk, and soon after it pauses.
_WORKER_SHARE = 0.7


class Survey(NamedTuple):
    build: str
    machine: str
    memory_bytes: int
    dask_limit: int | None  # Dask's, on this worker
    device: Device | str | None  # or why there is none
    gpu: str  # tells it from the machine's others


def cluster_resources(client: Any, options: ClusterOptions) -> Resources:
    """What a running cluster offers. `auto` takes CUDA only if it works on every worker."""
    wanted, address, threads = options.backend, client.scheduler.address, client.nthreads()
    surveys = survey_workers(client, wants_device=wanted != "cpu")
    problems = [f"on {worker}, {each.device}" for worker, each in surveys.items() if isinstance(each.device, str)]
    if problems and wanted == "cuda":
        raise RequestError(f"the cuda back end cannot run: {problems[0]}; or use --backend cpu")
    devices = [] if problems else [each.device for each in surveys.values() if isinstance(each.device, Device)]
    device = min(devices, key=lambda each: each.memory_bytes, default=None)
    name, reason = ("cuda", device.name) if device else ("cpu", problems[0] if problems else "as asked")
    try_backend(client, name)
    limit = memory_limit(options, min(each.memory_bytes for each in surveys.values()))
    machines = len({each.machine for each in surveys.values()})
    gpus = len({(each.machine, each.gpu) for each in surveys.values()})
    total = sum(threads.values())
    thread_rooms = [each.dask_limit / threads.get(worker, 1) for worker, each in surveys.items() if each.dask_limit]
    room = int(_WORKER_SHARE * min(thread_rooms) * total / machines) if thread_rooms else None
    return Resources(name, reason, device, len(threads), total, limit, machines, address, gpus, workers_room=room)


def survey_workers(client: Any, *, wants_device: bool) -> dict[str, Survey]:
    surveys: dict[str, Survey] = _ask(client, _survey, wants_device)
    for worker, survey in surveys.items():
        if survey.build != build():
            raise RequestError(
                f"the worker {worker} has tilepipe {survey.build}, and this is {build()}; install the same"
            )
    return surveys


def try_backend(client: Any, backend: str) -> None:
    _ask(client, _try_backend, backend)


def check_sight(client: Any, input: Location, folder: Location) -> None:
    """`folder` is new and has a random name, so whoever sees it has the same file system. A bucket is asked."""
    if isinstance(input, Url) and input.bucket.handle:
        raise RequestError(
            f"the URL of {input} has a query or a password, which is never sent to the workers of a --scheduler; "
            "use the bucket's own address, for which they have their credentials"
        )
    with snapshot():
        input = input if input.exists() else FilePattern.of(input).folder
        expected = _stamp(input)
    for worker, seen in _ask(client, _look, input, folder).items():
        if isinstance(seen, str):
            raise AccessError(f"on the worker {worker}, {seen}")
        if seen[0] != expected:
            what = "does not see" if seen[0] is None else "sees another file at"
            raise RequestError(f"the worker {worker} {what} {input}; {_remedy(input, 'the input')}")
        if not seen[1]:
            raise RequestError(f"the worker {worker} cannot write to {folder.parent}; {_remedy(folder, 'it')}")


def _remedy(path: Location, what: str) -> str:
    return f"put {what} on a file system that all share" if isinstance(path, Path) else "give all the same endpoint"


@cache
def build() -> str:
    """Between releases, the version alone does not tell."""
    package, digest = Path(__file__).parent.parent, hashlib.sha256()
    for path in sorted(path for path in package.rglob("*") if path.suffix in (".py", ".cu", ".cuh")):
        digest.update(path.read_bytes())
    return f"{__version__} ({digest.hexdigest()[:8]})"


def _ask(client: Any, question: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
    replies: dict[str, Any] = client.run(question, *arguments, on_error="return")
    for worker, reply in replies.items():
        if isinstance(reply, BaseException):
            raise RequestError(
                f"the worker {worker} cannot run tilepipe ({first_line(reply)}); install {__version__} there"
            )
    return replies


def _survey(wants_device: bool, dask_worker: Any) -> Survey:
    device: Device | str | None
    try:
        device = visible_devices()[0] if wants_device else None
    except RequestError as error:
        device = str(error)
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    return Survey(build(), socket.gethostname(), machine_memory(), dask_worker.memory_manager.memory_limit, device, gpu)


def _try_backend(name: str) -> None:
    """Loads the compiler, and on a GPU takes a pixel there and back."""
    with (backend := load_backend(name)).working():
        backend.download(backend.upload(np.zeros(1, np.uint8)))


def _look(input: Location, folder: Location) -> tuple[Any, bool] | str:
    """Or why a store refuses this worker."""
    try:
        with snapshot():
            may_write = _may_write(folder) if isinstance(folder, Path) else _may_put(folder)
            return _stamp(input), may_write
    except StoreError as error:
        return str(error)


def _may_write(folder: Path) -> bool:
    deadline = time.monotonic() + _SIGHT_SECONDS
    while not os.access(folder, os.W_OK) and time.monotonic() < deadline:
        time.sleep(0.2)
        for parent in folder.parents[1], folder.parent:
            with contextlib.suppress(OSError):
                next(parent.iterdir(), None)  # which renews what is cached of it
    return os.access(folder, os.W_OK)


def _may_put(folder: Url) -> bool:
    """The run removes the object, as it does all that is no tile."""
    if is_seen := (folder.parent / CHECKPOINT).is_file():
        (folder / f"seen-{os.urandom(8).hex()}").write_bytes(b"seen")
    return is_seen


def _stamp(path: Location) -> Stamp | None:
    """A folder's size differs between file systems' clients, and mounts may round times."""
    if isinstance(path, Url):
        return stamp_of(path) if path.is_file() else (0, 0) if path.is_dir() else None
    if not os.access(path, os.R_OK):
        return None
    return (0, 0) if path.is_dir() else (path.stat().st_size, int(path.stat().st_mtime))
