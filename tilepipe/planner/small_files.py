"""How many forks share a batch's small files, and what each gets."""

import contextlib
import stat
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from tilepipe.backends.cuda.device import visible_devices
from tilepipe.geometry.regions import ceil_div
from tilepipe.options import JobOptions
from tilepipe.planner import resources
from tilepipe.planner.machine import memory_limit
from tilepipe.planner.memory import CLIENT_BYTES
from tilepipe.storage.urls import Location

# Beyond these, a file's pixels take far longer than its opening and finishing.
SMALL_PIXELS, _SMALL_BYTES = 2**25, 2**25
# Each fork delays the start, most of all by its CUDA context.
_FILES_A_FORK, _MOST_FORKS = 48, 8
_CORES_A_FORK, _BYTES_A_FORK = 2, 2 * 10**9  # of the host's memory, and of the GPU's
_LEAST_GROUP, _MOST_GROUP = 4, 128


def seems_small(input: Location, others: Sequence[Location]) -> bool:
    """Before it is opened. `others` are the job's outputs and further images."""
    with contextlib.suppress(OSError):
        if isinstance(input, Path) and all(isinstance(each, Path) for each in others):
            return stat.S_ISREG((status := input.stat()).st_mode) and status.st_size <= _SMALL_BYTES
    return False


def fork_count(options: JobOptions, files: int) -> int:
    """0 if they would not pay, or the user has chosen the workers."""
    if options.dry_run or options.workers or options.streams or options.scheduler is not None:
        return 0
    room = _memory_of_forks(options) // _BYTES_A_FORK
    count = min(files // _FILES_A_FORK, resources.CPU_COUNT // _CORES_A_FORK, room, _MOST_FORKS)
    return count if count > 1 else 0


def resources_of_fork(options: JobOptions, rank: int, count: int) -> resources.Resources | None:
    """None if the GPUs have no room for this one. Only a fork can tell, since CUDA must not start before it."""
    fork = resources.local_resources(options)[0]
    if fork.device is not None:
        found = visible_devices()
        chosen = resources.choose_devices(options.devices, len(found), None)
        room = min(1 if found[each].is_exclusive else found[each].memory_bytes // _BYTES_A_FORK for each in chosen)
        if (count := min(count, room * len(chosen))) <= max(1, rank):
            return None
        device = found[ordinal := chosen[rank % len(chosen)]]
        device = replace(device, memory_bytes=device.memory_bytes // ceil_div(count, len(chosen)))
        fork = replace(fork, device=device, ordinal=ordinal)
    threads = min(resources.CPU_COUNT // count, resources.MOST_STREAMS if fork.device else resources.CPU_COUNT)
    return replace(fork, forks=count, threads=threads, memory_limit=_memory_of_forks(options) // count)


def groups_of(files: int, forks: int) -> Iterator[range]:
    """A fork's threads run dry at the end of each, so they are large; but ever smaller, so that all end together."""
    start = 0
    while start < files:
        size = min(max(_LEAST_GROUP, 3 * (files - start) // (4 * forks)), _MOST_GROUP)
        stop = min(files, start + forks * size)
        yield from (range(first, min(stop, first + size)) for first in range(start, stop, size))
        start = stop


def _memory_of_forks(options: JobOptions) -> int:
    return memory_limit(options) - CLIENT_BYTES["cpu"]
