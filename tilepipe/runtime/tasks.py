"""What a worker does for the tiles of one batch."""

import os
import pickle
import socket
import threading
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from importlib import import_module
from typing import Any, NamedTuple

from tilepipe.backends.timeline import Span, recording, timed
from tilepipe.geometry.regions import Region, Shape
from tilepipe.planner.plan import Plan
from tilepipe.runtime import host_tiles
from tilepipe.runtime.tile_work import Folders, Written
from tilepipe.storage.retries import retried

# The spans of reads, by batch, until one of its tiles takes them to the client. A read's own result is just its pixels.
_unreported: dict[str, list[Span]] = {}
_unreported_lock = threading.Lock()
_MOST_UNREPORTED = 1000


class TileResult(NamedTuple):
    number: int  # among the plan's tiles
    written: Written
    worker: str
    spans: list[Span]


@dataclass(frozen=True)
class Work:
    """Every task carries this, so it is pickled once for the job, and unpickled once on each worker."""

    plan: Plan
    folders: Folders

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self._pickled,)

    @cached_property
    def _pickled(self) -> bytes:
        return pickle.dumps((self.plan, self.folders))


@lru_cache(maxsize=16)
def _unpickled(pickled: bytes) -> Work:
    work = Work(*pickle.loads(pickled))
    vars(work)["_pickled"] = pickled
    return work


@dataclass(frozen=True, eq=False)
class BatchTasks:
    """`edges` are those of the blocks that are read, along each axis and from the corner of the plan's region."""

    work: Work
    first_tile: Shape
    edges: tuple[Shape, ...]
    outputs: Mapping[Shape, Shape]  # that each tile is to write
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    @classmethod
    def of(cls, work: Work, batch: Region, outputs: Mapping[Shape, Shape]) -> "BatchTasks":
        schedule, edges = work.plan.schedule, []
        for first, stop, side, length, halo in zip(
            batch.start, batch.stop, schedule.tiles.tile_shape, schedule.tiles.shape, schedule.halo, strict=True
        ):
            inner = range((first + 1) * side, stop * side, side)
            edges.append((first * side - halo, *inner, min(stop * side, length) + halo))
        return cls(work, batch.start, tuple(edges), outputs)

    def lone_tile(self, tile: Region) -> TileResult:
        first = (0,) * len(tile.start)
        return self.filter_and_write(self._read(first, is_lone=True), first)

    def read(self, block_id: Shape) -> Any:
        return self._read(block_id, is_lone=False)

    def _read(self, block_id: Shape, *, is_lone: bool) -> Any:
        spans = (axis[index : index + 2] for axis, index in zip(self.edges, block_id, strict=True))
        plan = self.work.plan
        region = Region(*zip(*spans, strict=True)).shifted(plan.region.start)
        read_block = _tiles_of(plan).read_block if plan.codecs.decode == "device" else host_tiles.read_block
        with recording() as taken, timed("read"):
            block = retried(partial(read_block, plan, self.work.folders, region, is_lone))
        with _unreported_lock:
            _unreported.setdefault(self.token, []).extend(taken)
            if len(_unreported) > _MOST_UNREPORTED:
                del _unreported[next(iter(_unreported))]
        return block

    def filter_and_write(self, block: Any, block_id: Shape) -> TileResult:
        """One task, so that the result goes to storage straight from the thread's own buffer."""
        plan = self.work.plan
        index = tuple(first + offset for first, offset in zip(self.first_tile, block_id, strict=True))
        with recording() as spans:
            written = _tiles_of(plan).filter_and_write(plan, self.work.folders, index, self.outputs[index], block)
        with _unreported_lock:
            spans += _unreported.pop(self.token, [])
        return TileResult(
            plan.schedule.tiles.number(index), written, f"{socket.gethostname()}, process {os.getpid()}", spans
        )


def _tiles_of(plan: Plan) -> Any:
    return import_module("tilepipe.runtime.device_tiles") if plan.codecs.use_device else host_tiles
