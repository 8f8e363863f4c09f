"""Where a job runs: the back end, and the workers that there are or will be."""

import os
from dataclasses import dataclass

from dask.utils import parse_bytes

from tilepipe.backends.choice import BACKENDS, choose_backend
from tilepipe.backends.cuda.device import Device, visible_devices
from tilepipe.errors import RequestError, require_choice
from tilepipe.geometry.regions import Shape, ceil_div
from tilepipe.planner.machine import machine_cores, machine_memory
from tilepipe.values import whole_numbers

CPU_COUNT = machine_cores()
# Beyond this, one process's threads wait for each other more than they gain.
_MOST_STREAMS = 16
_PIXELS_A_WORKER, _LANES_A_WORKER = 2**30, 4
DEFAULT_MEMORY_SHARE = 0.6
_ROOMY_BYTES, _ROOMY_BYTES_A_THREAD = 4 * 10**9, 250 * 10**6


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
    gpus: int = 1
    visible: tuple[str, ...] | None = None  # the chosen GPUs, as CUDA_VISIBLE_DEVICES names them
    workers_room: int | None = None  # what the limits of a user's workers leave them on a machine

    @property
    def is_tight(self) -> bool:
        """Whether memory is worth more than the speed that a fork server and a heap for each thread bring."""
        return self.memory_limit < max(_ROOMY_BYTES, _ROOMY_BYTES_A_THREAD * self.threads // self.machines)

    def __str__(self) -> str:
        threads = _counted(self.threads, "stream" if self.backend == "cuda" else "thread")
        if not self.workers:
            return threads
        workers = _counted(self.workers, "dask-cuda worker" if self.backend == "cuda" else "worker")
        return f"{threads} in {workers}" + (f" of {self.scheduler}" if self.scheduler else "")


def local_resources(
    backend: object, workers: object, streams: object, memory_limit: object, devices: object = None, pixels: int = 0
) -> Resources:
    """`pixels` is the size of the work, if that is known."""
    if devices is not None and require_choice("backend", backend, BACKENDS) == "cpu":
        raise RequestError("--devices chooses GPUs; leave it out with --backend cpu")
    name, reason = choose_backend(backend if devices is None else "cuda")
    processes, lanes = positive("workers", workers), positive("streams", streams)
    limit = parse_limit(memory_limit) or int(machine_memory() * DEFAULT_MEMORY_SHARE)
    if name == "cpu":
        threads = CPU_COUNT if processes is None else processes * max(1, CPU_COUNT // processes)
        return Resources(name, reason, None, processes or 0, threads, limit)
    found = visible_devices()
    chosen = choose_devices(devices, len(found), processes)
    names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(len(found))))).split(",")
    smallest = min((found[number] for number in chosen), key=lambda device: device.memory_bytes)
    lanes = lanes or min(_MOST_STREAMS, max(2, CPU_COUNT // len(chosen)))
    gpus, visible = len(chosen), tuple(names[number].strip() for number in chosen)
    is_exclusive = any(found[number].is_exclusive for number in chosen)
    if is_exclusive and (processes or 0) > gpus:
        raise RequestError(f"--workers {processes} would share a GPU that is in exclusive mode; give {gpus} at most")
    room = min(limit // gpus, smallest.memory_bytes)
    count = processes or gpus * (1 if is_exclusive else workers_sharing(pixels // gpus, lanes, room))
    threads = count * ceil_div(gpus * lanes, count)
    return Resources(name, smallest.name, smallest, count, threads, limit, gpus=gpus, visible=visible)


def workers_sharing(pixels: int, lanes: int, memory_bytes: int) -> int:
    """For one GPU. A worker's lanes take turns at one interpreter, but each further worker delays the start."""
    return max(1, min(pixels // _PIXELS_A_WORKER, lanes // _LANES_A_WORKER, memory_bytes // _ROOMY_BYTES))


def choose_devices(asked: object, count: int, workers: int | None) -> Shape:
    """Places among the `count` visible GPUs."""
    chosen = tuple(range(count)) if asked is None else whole_numbers("devices", asked)
    if not chosen or len(set(chosen)) < len(chosen) or not all(0 <= number < count for number in chosen):
        listed = ",".join(map(str, chosen))
        raise RequestError(f"devices {listed} must be different numbers from 0 to {count - 1}, of the visible GPUs")
    if workers is not None and workers > len(chosen) and workers % len(chosen):
        raise RequestError(f"--workers {workers} cannot share {len(chosen)} GPUs evenly; give a multiple, or fewer")
    return chosen[:workers]


def positive(name: str, value: object) -> int | None:
    if value is None:
        return None
    (number,) = whole_numbers(name, value, 1)
    if number < 1:
        raise RequestError(f"{name} {number} is too few; give 1 or more")
    return number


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
