"""How much memory a job will take: on each machine, pinned, and on each GPU."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilepipe.geometry.regions import Grid, Shape, ceil_div
from tilepipe.planner.resources import Resources

# Resident size with the libraries loaded and kernels compiled.
CLIENT_BYTES = {"cpu": 350 * 10**6, "cuda": 550 * 10**6}
_WORKER_BYTES = {"cpu": 350 * 10**6, "cuda": 700 * 10**6}
# A stream holds a step's source and result; and a third array for an even median, or between a program's kernels.
_DEVICE_BLOCKS = 3
DEVICE_SHARE = 0.8


@dataclass(frozen=True)
class Schedule:
    """How an image is cut up, and how much of it is under way at once."""

    tiles: Grid
    halo: Shape
    batch: Shape  # in tiles
    threads: int
    workers: int = 1
    is_throttled: bool = False  # there are more threads than these, and memory for no more tiles
    is_brief: bool = False  # the job is so small that decoding chunks repeatedly costs less than avoiding it

    @property
    def block_pixels(self) -> int:
        return math.prod(side + 2 * halo for side, halo in zip(self.tiles.tile_shape, self.halo, strict=True))

    @property
    def tiles_in_flight(self) -> int:
        """Enough that each worker is reading its next batch while every thread finishes a tile."""
        batch = math.prod(self.batch)
        # A single tile that waits holds no memory, and spares its thread the wait for the scheduler.
        ahead = 0 if self.is_throttled else 3 * self.threads if batch == 1 else (self.workers + 1) * batch
        return min(len(self.tiles), self.threads + ahead)

    @property
    def lone_tiles_together(self) -> int:
        """A graph costs the scheduler as much as a tile does, so a third of the tiles that may wait share one."""
        return max(1, (self.tiles_in_flight - self.threads) // 3)


class Projection(NamedTuple):
    """In bytes. `host` includes `pinned`."""

    host: int
    pinned: int
    device: int


def project(
    schedule: Schedule,
    resources: Resources,
    itemsize: int,
    fixed_bytes: int,
    more_bytes: int,
    *,
    has_pyramid: bool = False,
) -> Projection:
    """`fixed_bytes` is what a thread needs on the host whatever the tile. A graph holds `more_bytes` than a chain."""
    tile = math.prod(schedule.tiles.tile_shape) * itemsize
    block = schedule.block_pixels * itemsize
    # A pyramid has a quarter of the tile, a quarter of that, and so on.
    further = more_bytes + tile // 3 * has_pyramid
    # A thread holds its joined block and a staged copy; the result, a reordered copy and its encoded form.
    thread = 2 * block + 3 * tile + fixed_bytes + further
    busy = min(schedule.threads, len(schedule.tiles))
    # A block that has been read waits for its neighbours, unless it is a batch by itself.
    waiting = schedule.tiles_in_flight * block if math.prod(schedule.batch) > 1 else 0
    host = idle_bytes(resources) + ceil_div(busy * thread + waiting, resources.machines)
    if resources.device is None:
        return Projection(host, 0, 0)
    streams = min(busy, ceil_div(resources.threads, resources.gpus))
    return Projection(host, ceil_div(busy * block, resources.machines), streams * (_DEVICE_BLOCKS * block + further))


def with_device_codecs(
    plain: Projection, schedule: Schedule, resources: Resources, itemsize: int, decoding: int, encoding: int
) -> Projection:
    """Blocks wait where they are decoded. CuPy's pool keeps what each stream has had, so its stages add up."""
    block, busy = schedule.block_pixels * itemsize, min(schedule.threads, len(schedule.tiles))
    waiting = schedule.tiles_in_flight * block if decoding and math.prod(schedule.batch) > 1 else 0
    device = plain.device + min(busy, ceil_div(resources.threads, resources.gpus)) * (decoding + encoding)
    # The pool cannot reuse every piece, since the sizes of encoded bytes differ from tile to tile.
    device = device * 4 // 3 + ceil_div(waiting, resources.gpus)
    # A user's workers count the waiting blocks against their own limit, and would spill them.
    counted = ceil_div(waiting, resources.machines) * (resources.scheduler is not None)
    if not (decoding and encoding):
        return plain._replace(host=plain.host - ceil_div(waiting, resources.machines) + counted, device=device)
    # A thread has just its buffer for encoded bytes, which are seldom more than the pixels', with some to spare.
    pinned = ceil_div(busy * block * 3 // 2, resources.machines)
    # It takes a block on the host for chunks that the device declines, and for the pyramid's last levels.
    host = idle_bytes(resources) + pinned + ceil_div(busy * block, resources.machines)
    return Projection(host + counted, pinned, device)


def idle_bytes(resources: Resources) -> int:
    processes = max(1, resources.workers) * (_WORKER_BYTES[resources.backend] + resources.cache_bytes)
    # A fork server has loaded about what the client has.
    has_server = resources.scheduler is None and not resources.is_tight
    clients = 1 + has_server if resources.workers else 0
    return clients * CLIENT_BYTES[resources.backend] + ceil_div(processes, resources.machines)


def within_workers_limits(resources: Resources) -> Resources:
    """`workers_room` stays only if it is what sets the limit."""
    room, client = resources.workers_room, CLIENT_BYTES[resources.backend]
    if room is None or room + client >= resources.memory_limit:
        return replace(resources, workers_room=None)
    return replace(resources, memory_limit=room + client)
