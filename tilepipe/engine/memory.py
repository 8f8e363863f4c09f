"""How much host memory a job will take on each machine."""

import math
from dataclasses import dataclass

from tilepipe.engine.resources import Resources
from tilepipe.geometry.regions import Grid, Shape, ceil_div

# Resident size with the libraries loaded and kernels compiled.
_CLIENT_BYTES = 200 * 10**6
_WORKER_BYTES = {"cpu": 350 * 10**6, "cuda": 700 * 10**6}


@dataclass(frozen=True)
class Schedule:
    """How an image is cut up, and how much of it is under way at once."""

    tiles: Grid
    halo: Shape
    batch: Shape  # in tiles
    threads: int
    is_throttled: bool = False  # there are more threads than these, and memory for no more tiles

    @property
    def tiles_in_flight(self) -> int:
        """Enough that the next batch is being read while every thread finishes a tile."""
        return min(len(self.tiles), self.threads + (0 if self.is_throttled else 2 * math.prod(self.batch)))


def projected_bytes(schedule: Schedule, resources: Resources, itemsize: int, fixed_bytes: int) -> int:
    """`fixed_bytes` is what a thread needs whatever the tile."""
    tile = math.prod(schedule.tiles.cell) * itemsize
    block = math.prod(side + 2 * halo for side, halo in zip(schedule.tiles.cell, schedule.halo, strict=True)) * itemsize
    # A thread holds its joined block and a staged copy; the result, a reordered copy and its encoded form.
    thread = 2 * block + 3 * tile + fixed_bytes
    busy = min(schedule.threads, len(schedule.tiles))
    # A block that has been read waits for its neighbours, unless it is a batch by itself.
    waiting = schedule.tiles_in_flight * block if math.prod(schedule.batch) > 1 else 0
    return idle_bytes(resources) + ceil_div(busy * thread + waiting, resources.machines)


def idle_bytes(resources: Resources) -> int:
    processes = max(1, resources.workers) * _WORKER_BYTES[resources.backend]
    return (_CLIENT_BYTES if resources.workers else 0) + ceil_div(processes, resources.machines)
