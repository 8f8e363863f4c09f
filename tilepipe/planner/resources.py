"""Where a job runs: the back end, and the workers that there are or will be."""

import os
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from tilepipe.backends.choice import choose_backend
from tilepipe.backends.cuda.device import Device, visible_devices
from tilepipe.errors import RequestError
from tilepipe.geometry.regions import Shape, ceil_div, round_up
from tilepipe.options import ClusterOptions
from tilepipe.planner.machine import ROOMY_BYTES, is_tight, machine_cores, memory_limit
from tilepipe.storage import byte_cache
from tilepipe.values import whole_numbers

CPU_COUNT = machine_cores()
# Beyond this, one process's threads wait for each other more than they gain.
MOST_STREAMS, _CODEC_STREAMS_A_WORKER = 16, 8
# What a stream needs for the largest tiles: of the card, and of the host with its share of the processes.
_CODEC_STREAM_BYTES, _CODEC_STREAM_HOST_BYTES = 2 * 10**9, 600 * 10**6
_LEAST_CODEC_STREAMS = 3
_PIXELS_A_WORKER, _STREAMS_A_WORKER = 2**30, 4
# What one GPU gets through in a second, roughly: pixels from file to file, and values in a function's windows.
_PIXELS_A_SECOND, _VALUES_A_SECOND = 2**30, 2**41
_CLUSTER_START_SECONDS = 2
_WIDE_WORKERS, _WIDE_THREADS = 16, 512
_WAITING_THREADS, _LEAST_REMOTE_STREAMS = 4, 12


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
    ordinal: int = 0  # of the GPU that this process's threads use
    left_open: tuple[str, ...] = ()  # "workers" and "streams", unless the user or an earlier job has fixed them
    most_sharing: int = 1  # the workers on each GPU that the image's size and the memory would allow
    workers_room: int | None = None  # what the limits of a user's workers leave them on a machine
    cache_bytes: int = 0  # that each process keeps of what it has fetched
    forks: int = 0  # the processes that share out a batch, if this is one; the other fields are then its share

    @property
    def cores_a_gpu(self) -> int:
        return max(1, (CPU_COUNT if self.scheduler is None else self.threads) // self.gpus)

    def for_device_codecs(self) -> list["Resources"]:
        """The best first, and then more frugal ones, all of which beat the host's codecs."""
        streams = self._codec_streams() if "streams" in self.left_open else self.threads // self.gpus
        # One interpreter leaves even four cores idle; but processes take turns at a GPU, so it gets few.
        wanted = min(max(2, streams // _CODEC_STREAMS_A_WORKER), self.cores_a_gpu // 2, streams // 2)
        shares = (max(1, min(wanted, self.most_sharing)), streams), (1, streams)
        frugal = ((1, min(streams, each)) for each in (streams // 2 + 1, _LEAST_CODEC_STREAMS))
        return list(dict.fromkeys(self._on_each_gpu(*each) for each in (*shares, *frugal)))

    def _codec_streams(self) -> int:
        """For one GPU. They often wait, for it or for the interpreter, so a few cores get two each."""
        assert self.device is not None
        wanted = max(self.threads // self.gpus, min(2 * self.cores_a_gpu, _CODEC_STREAMS_A_WORKER))
        # The interpreter's work for each tile sets the rate, so large tiles are worth more than streams.
        on_host = self.memory_limit // self.gpus // _CODEC_STREAM_HOST_BYTES
        fitting = min(self.device.memory_bytes // _CODEC_STREAM_BYTES, on_host)
        is_remote = self.cache_bytes > 0
        return min(wanted, max(fitting, _LEAST_CODEC_STREAMS * (1 + is_remote)))

    def _on_each_gpu(self, workers: int, streams: int) -> "Resources":
        """As far as they are left open."""
        workers = self.gpus * workers if self.workers and "workers" in self.left_open else self.workers
        unit = workers or 1
        threads = max(unit, self.gpus * streams // unit * unit) if "streams" in self.left_open else self.threads
        return replace(self, workers=workers, threads=round_up(threads, unit))

    @property
    def is_wide(self) -> bool:
        """Whether it ends tiles sooner than one scheduler could hand out those of a `map_overlap`."""
        return self.workers >= _WIDE_WORKERS and (self.device is not None or self.threads >= _WIDE_THREADS)

    @property
    def is_tight(self) -> bool:
        return is_tight(self.memory_limit, self.threads // self.machines)

    def __str__(self) -> str:
        threads = _counted(self.threads, "stream" if self.backend == "cuda" else "thread")
        if self.forks:
            return f"{threads} in each of {self.forks} processes, which share out the small files"
        if not self.workers:
            return threads + " in this process, as one GPU is done before a cluster would start" * bool(self.device)
        workers = _counted(self.workers, "dask-cuda worker" if self.backend == "cuda" else "worker")
        return f"{threads} in {workers}" + (f" of {self.scheduler}" if self.scheduler else "")


class Load(NamedTuple):
    """The size of the work ahead."""

    pixels: int = 0  # of one image
    window_values: int = 0  # that a pixel's steps may loop over; the cost of a rank filter hardly grows with them
    images: float = 1
    cpu_only: str = ""  # the reason
    python_seconds: float = 0  # for one image, in code that threads cannot share and processes can
    is_remote: bool = False  # an input or the output is at a URL

    @property
    def seconds_on_a_gpu(self) -> float:
        return self.images * self.pixels * (1 / _PIXELS_A_SECOND + self.window_values / _VALUES_A_SECOND)


def local_resources(options: ClusterOptions, load: Load = Load()) -> list[Resources]:  # noqa: B008
    """The best first; then, for a job that may not fit beside so many workers or threads, the fewest."""
    choices = _for_disks(options, load)
    if not load.is_remote:
        return choices
    choices = [replace(each, cache_bytes=byte_cache.MOST_BYTES) for each in choices]
    return list(dict.fromkeys([*(_with_waiting_threads(each, options) for each in choices), *choices]))


def _with_waiting_threads(resources: Resources, options: ClusterOptions) -> Resources:
    """While some wait for the server, the others keep the cores and the GPU busy."""
    if resources.device is None:
        threads = 2 * resources.threads + _WAITING_THREADS
    else:
        threads = max(resources.threads, resources.gpus * _LEAST_REMOTE_STREAMS * (options.streams is None))
    return replace(resources, threads=round_up(threads, resources.workers or 1))


def _for_disks(options: ClusterOptions, load: Load) -> list[Resources]:
    name, reason = choose_backend(options.backend if options.devices is None else "cuda")
    processes, limit = options.workers, memory_limit(options)
    if load.cpu_only and options.backend == "auto" and options.devices is None:
        name, reason = "cpu", load.cpu_only
    if name == "cpu" and processes is None and pays_for_processes(load.images * load.python_seconds):
        sizes = (CPU_COUNT >> halvings for halvings in range(CPU_COUNT.bit_length()))
        return [Resources(name, reason, None, size * (size > 1), size, limit) for size in sizes]
    if name == "cpu":
        threads = CPU_COUNT if processes is None else processes * max(1, CPU_COUNT // processes)
        return [Resources(name, reason, None, processes or 0, threads, limit)]
    found = visible_devices()
    chosen = choose_devices(options.devices, len(found), processes)
    is_brief = processes is None and load.seconds_on_a_gpu < _CLUSTER_START_SECONDS
    chosen = chosen[:1] if is_brief else chosen
    gpus, smallest = len(chosen), min((found[number] for number in chosen), key=lambda device: device.memory_bytes)
    streams = options.streams or min(MOST_STREAMS, max(2, CPU_COUNT // gpus))
    left_open = tuple(name for name in ("workers", "streams") if getattr(options, name) is None)
    on_gpus = partial(Resources, name, smallest.name, smallest, memory_limit=limit, gpus=gpus, left_open=left_open)
    if is_brief:
        return [on_gpus(0, streams, ordinal=chosen[0])]
    is_exclusive = any(found[number].is_exclusive for number in chosen)
    if is_exclusive and (processes or 0) > gpus:
        raise RequestError(f"--workers {processes} would share a GPU that is in exclusive mode; give {gpus} at most")
    names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(len(found))))).split(",")
    visible = tuple(names[number].strip() for number in chosen)
    room = min(limit // gpus, smallest.memory_bytes)
    most = 1 if is_exclusive or processes else workers_sharing(load.pixels // gpus, room)
    choices = []
    for sharing in dict.fromkeys([most, 1]):
        count = processes or gpus * max(1, min(sharing, streams // _STREAMS_A_WORKER))
        choices.append(on_gpus(count, count * ceil_div(gpus * streams, count), visible=visible, most_sharing=sharing))
    return choices


def pays_for_processes(python_seconds: float) -> bool:
    return python_seconds * (1 - 1 / CPU_COUNT) > _CLUSTER_START_SECONDS


def workers_sharing(pixels: int, memory_bytes: int) -> int:
    """For one GPU. A worker's threads take turns at one interpreter, but each further worker delays the start."""
    return max(1, min(pixels // _PIXELS_A_WORKER, memory_bytes // ROOMY_BYTES))


def choose_devices(asked: object, count: int, workers: int | None) -> Shape:
    """Places among the `count` visible GPUs."""
    chosen = tuple(range(count)) if asked is None else whole_numbers("devices", asked)
    if not chosen or len(set(chosen)) < len(chosen) or not all(0 <= number < count for number in chosen):
        listed = ",".join(map(str, chosen))
        raise RequestError(f"devices {listed} must be different numbers from 0 to {count - 1}, of the visible GPUs")
    if workers is not None and workers > len(chosen) and workers % len(chosen):
        raise RequestError(f"--workers {workers} cannot share {len(chosen)} GPUs evenly; give a multiple, or fewer")
    return chosen[:workers]


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
