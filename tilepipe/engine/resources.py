"""Where a job runs: the back end, and the workers that there are or will be."""

import re
from dataclasses import dataclass
from typing import Any

from dask.system import CPU_COUNT
from dask.utils import parse_bytes

from tilepipe.backends.choice import BACKENDS, choose_backend
from tilepipe.backends.cuda.device import Device, visible_devices
from tilepipe.errors import RequestError, require_choice
from tilepipe.geometry.windows import whole_numbers

# Beyond this, one process's threads wait for each other more than they gain.
_MOST_STREAMS = 16
_DEFAULT_MEMORY_SHARE = 0.6


@dataclass(frozen=True)
class Resources:
    backend: str
    reason: str
    device: Device | None
    workers: int  # processes; 0 for threads of this one
    threads: int  # in all
    memory_limit: int  # of each machine
    machines: int = 1
    scheduler: str | None = None

    def __str__(self) -> str:
        threads = _counted(self.threads, "stream" if self.backend == "cuda" else "thread")
        if not self.workers:
            return threads
        workers = _counted(self.workers, "dask-cuda worker" if self.backend == "cuda" else "worker")
        return f"{threads} in {workers}" + (f" of {self.scheduler}" if self.scheduler else "")


def local_resources(backend: object, workers: object, streams: object, memory_limit: object) -> Resources:
    name, reason = choose_backend(backend)
    processes, lanes = positive("workers", workers), positive("streams", streams)
    limit = parse_limit(memory_limit) or int(_machine_memory() * _DEFAULT_MEMORY_SHARE)
    if name == "cpu":
        threads = CPU_COUNT if processes is None else processes * max(1, CPU_COUNT // processes)
        return Resources(name, reason, None, processes or 0, threads, limit)
    devices = visible_devices()
    processes = processes or len(devices)
    if processes > len(devices):
        raise RequestError(
            f"--workers {processes} needs as many GPUs, but there are {len(devices)}; use fewer, or --backend cpu"
        )
    lanes = lanes or min(_MOST_STREAMS, max(2, CPU_COUNT // processes))
    return Resources(name, reason, devices[0], processes, processes * lanes, limit)


def cluster_resources(client: Any, backend: object, memory_limit: object) -> Resources:
    """What a running cluster offers. `auto` takes CUDA only if it works on every worker."""
    wanted = require_choice("backend", backend, BACKENDS)
    address, threads = client.scheduler.address, client.nthreads()
    replies = client.run(_survey_worker, wanted != "cpu", on_error="return")
    for worker, reply in replies.items():
        if isinstance(reply, BaseException):
            raise RequestError(f"the worker {worker} cannot run tilepipe ({reply}); install it there")
    problems = [f"on {worker}, {found}" for worker, (found, _) in replies.items() if isinstance(found, str)]
    if problems and wanted == "cuda":
        raise RequestError(f"the cuda back end cannot run: {problems[0]}; or use --backend cpu")
    device = None if problems else next(iter(replies.values()))[0]
    reason = problems[0] if problems else device.name if device else "as asked"
    limit = parse_limit(memory_limit) or int(min(memory for _, memory in replies.values()) * _DEFAULT_MEMORY_SHARE)
    machines = len({re.sub(r"[:/]\d+(/\d+)?$", "", worker) for worker in threads})
    return Resources(
        "cuda" if device else "cpu", reason, device, len(threads), sum(threads.values()), limit, machines, address
    )


def positive(name: str, value: object) -> int | None:
    if value is None:
        return None
    (number,) = whole_numbers(name, value, 1)
    if number < 1:
        raise RequestError(f"{name} {number} is too few; give 1 or more")
    return number


def _survey_worker(wants_device: bool) -> tuple[Device | str | None, int]:
    try:
        return visible_devices()[0] if wants_device else None, _machine_memory()
    except RequestError as error:
        return str(error), _machine_memory()


def _machine_memory() -> int:
    from distributed.system import memory_limit  # knows cgroups

    return int(memory_limit())


def parse_limit(limit: object) -> int | None:
    if limit is None:
        return None
    try:
        size = int(parse_bytes(limit))
    except (ValueError, AttributeError, OverflowError):
        size = 0
    if size <= 0:
        raise RequestError(f"memory limit {limit!r} is not a size; write it like 4GB")
    return size


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
