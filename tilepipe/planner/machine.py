"""The memory and the cores that this process may use.

Dask looks at one cgroup, but systemd, Slurm and Kubernetes put their limits on any that lies above the process.
"""

import contextlib
import math
import os
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

from tilepipe.options import ClusterOptions

_PROCESS = Path("/proc/self")
_MEMORY_LIMITS = "memory.max", "memory.high", "memory.limit_in_bytes", "memory.soft_limit_in_bytes"
_DEFAULT_MEMORY_SHARE = 0.6
ROOMY_BYTES, _ROOMY_BYTES_A_THREAD = 4 * 10**9, 250 * 10**6


def memory_limit(options: ClusterOptions, available: int | None = None) -> int:
    return int(options.memory_limit or (available or machine_memory()) * _DEFAULT_MEMORY_SHARE)


def is_tight(limit: int, threads: int) -> bool:
    """Whether memory is worth more than the speed that a fork server and a heap for each thread bring."""
    return limit < max(ROOMY_BYTES, _ROOMY_BYTES_A_THREAD * threads)


def machine_memory(process: Path = _PROCESS) -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), resource.getrlimit(resource.RLIMIT_RSS)[1]]
    limits += [size for group in _cgroups(process, "memory") for name in _MEMORY_LIMITS for size in _read(group / name)]
    return min(limit for limit in limits if limit > 0)


def machine_cores(process: Path = _PROCESS) -> int:
    counts = [len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1]
    for group in _cgroups(process, "cpu"):
        match _read(group / "cpu.max") or _read(group / "cpu.cfs_quota_us") + _read(group / "cpu.cfs_period_us"):
            case [quota, period]:
                counts.append(math.ceil(quota / period))
    return min(counts)


def _cgroups(process: Path, controller: str) -> Iterator[Path]:
    """The folders of the process's cgroups, of both versions, and of all their ancestors that are mounted."""
    with contextlib.suppress(OSError):
        memberships = [line.split(":", 2) for line in os.fsdecode((process / "cgroup").read_bytes()).splitlines()]
        for line in os.fsdecode((process / "mountinfo").read_bytes()).split("\n")[:-1]:
            _, _, _, root, mount, *_, kind, _, options = line.split(" ")
            if kind == "cgroup2" or (kind == "cgroup" and controller in options.split(",")):
                wanted = "" if kind == "cgroup2" else controller
                for group in (Path(path) for _, names, path in memberships if wanted in names.split(",")):
                    # A container may have only its own part of the tree.
                    below = group.relative_to(root) if group.is_relative_to(root) else Path()
                    yield from (mount / each for each in (below, *below.parents))


def _read(path: Path) -> list[int]:
    """No limit is written as `max` or as -1."""
    try:
        return [int(word) for word in path.read_text().split() if word.isdecimal()]
    except OSError:
        return []
