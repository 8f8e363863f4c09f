"""What a worker does for the tiles of one batch."""

import contextlib
import itertools
import math
import os
import pickle
import socket
import threading
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilepipe.backends.choice import load_backend
from tilepipe.backends.halves import in_halves
from tilepipe.backends.timeline import Span, recording, timed
from tilepipe.checkpoint.journal import TileRecord
from tilepipe.formats.source import InPlaceSource
from tilepipe.geometry.buffers import empty_block
from tilepipe.geometry.edges import extend_into, read_extended
from tilepipe.geometry.regions import Region, Shape
from tilepipe.ops.chain import plan_passes
from tilepipe.planner.plan import Plan
from tilepipe.runtime.allocator import keep_freed_memory
from tilepipe.storage.retries import retried

# The spans of reads, by batch, until one of its tiles takes them to the client. A read's own result is just its pixels.
_unreported: dict[str, list[Span]] = {}
_unreported_lock = threading.Lock()
_MOST_UNREPORTED = 1000

Allocator = Callable[[Shape, np.dtype[Any]], NDArray[Any]]


class TileResult(NamedTuple):
    record: TileRecord
    worker: str
    spans: list[Span]


@dataclass(frozen=True)
class Pieces:
    """A tile and the parts of its halo, in the row-major order of a grid of `counts`."""

    arrays: Sequence[NDArray[Any]]
    counts: Shape

    def joined(self, allocate: Allocator) -> NDArray[Any]:
        placed = dict(zip(np.ndindex(self.counts), self.arrays, strict=True))
        sides = [
            {index[axis]: piece.shape[axis] for index, piece in placed.items()} for axis in range(len(self.counts))
        ]
        edges = [list(itertools.accumulate(along.values(), initial=0)) for along in sides]
        block = allocate(tuple(along[-1] for along in edges), self.arrays[0].dtype)
        for index, piece in placed.items():
            block[tuple(slice(*along[each : each + 2]) for along, each in zip(edges, index, strict=True))] = piece
        return block


@dataclass(frozen=True)
class Work:
    """Every task carries this, so it is pickled once for the job, and unpickled once on each worker."""

    plan: Plan
    folder: Path

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self._pickled,)

    @cached_property
    def _pickled(self) -> bytes:
        return pickle.dumps((self.plan, self.folder))


@lru_cache(maxsize=16)
def _unpickled(pickled: bytes) -> Work:
    work = Work(*pickle.loads(pickled))
    vars(work)["_pickled"] = pickled
    return work


@dataclass(frozen=True)
class BatchTasks:
    """`edges` are those of the blocks that are read, along each axis."""

    work: Work
    first_tile: Shape
    edges: tuple[Shape, ...]
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    @classmethod
    def of(cls, work: Work, batch: Region) -> "BatchTasks":
        schedule, edges = work.plan.schedule, []
        for first, stop, side, length, halo in zip(
            batch.start, batch.stop, schedule.tiles.tile_shape, work.plan.source.shape, schedule.halo, strict=True
        ):
            inner = range((first + 1) * side, stop * side, side)
            edges.append((first * side - halo, *inner, min(stop * side, length) + halo))
        return cls(work, batch.start, tuple(edges))

    def lone_tile(self) -> TileResult:
        first = (0,) * len(self.edges)
        return self.filter_and_write(self._read(first, partial(_room_for, self.work.plan)), first)

    def read(self, block_id: Shape) -> NDArray[Any]:
        return self._read(block_id, empty_block)

    def _read(self, block_id: Shape, allocate: Allocator) -> NDArray[Any]:
        plan = self.work.plan
        source, step = plan.source, plan.steps[0]
        keep_freed_memory(math.prod(plan.schedule.tiles.tile_shape) * source.dtype.itemsize)
        spans = (axis[index : index + 2] for axis, index in zip(self.edges, block_id, strict=True))
        region, cval = Region(*zip(*spans, strict=True)), source.dtype.type(step.cval)
        with recording() as taken, timed("read"):
            if plan.rechunking is not None:
                read = partial(read_extended, partial(plan.rechunking.read, self.work.folder))
            elif isinstance(source, InPlaceSource):
                read = partial(extend_into, allocate(region.shape, source.dtype), source.read_into)
            else:
                read = partial(read_extended, source.read)
            block = retried(partial(read, source.shape, region, step.mode, cval))
        with _unreported_lock:
            _unreported.setdefault(self.token, []).extend(taken)
            if len(_unreported) > _MOST_UNREPORTED:
                del _unreported[next(iter(_unreported))]
        return block

    def filter_and_write(self, block: NDArray[Any] | Pieces, block_id: Shape) -> TileResult:
        """One task, so that the result goes to storage straight from the thread's own buffer."""
        plan = self.work.plan
        index = tuple(first + offset for first, offset in zip(self.first_tile, block_id, strict=True))
        with recording() as spans:
            if isinstance(block, Pieces):
                with timed("copy"):
                    block = block.joined(partial(_room_for, plan))
            pixels = _filtered(plan, block, plan.schedule.tiles.region(index))
            with timed("write"):
                record = plan.tile_layout.write_tile(self.work.folder, index, pixels)
        with _unreported_lock:
            spans += _unreported.pop(self.token, [])
        return TileResult(record, f"{socket.gethostname()}, process {os.getpid()}", spans)


def _room_for(plan: Plan, shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
    with contextlib.suppress(MemoryError):
        if plan.axes.is_in_order:
            return load_backend(plan.resources.backend).host_block(shape, dtype)
    return empty_block(shape, dtype)


def _filtered(plan: Plan, block: NDArray[Any], tile: Region) -> NDArray[Any]:
    axes, halo = plan.axes, plan.schedule.halo
    held = tile.grow(halo, halo)
    assert block.shape == held.shape, f"Dask handed the tile at {tile.start} a block of {block.shape}, not {held.shape}"

    def compute(part: Region) -> Any:
        needed = part.grow(halo, halo)
        planes = axes.to_planes(block[needed.relative_to(held.start).slices])
        passes = plan_passes(plan.steps, axes.pick(plan.source.shape, 1), *map(axes.pick_region, (needed, part)))
        result = load_backend(plan.resources.backend).filter_block(planes, passes, plan.missing)
        return axes.from_planes(result, part.shape)

    def fill(part: Region) -> None:
        pixels[part.relative_to(tile.start).slices] = compute(part)

    try:
        return np.asarray(compute(tile))
    except MemoryError:
        pass
    block = block.copy()  # out of the thread's buffer, through which the pieces will pass
    pixels = np.empty(tile.shape, plan.tile_layout.held_type)
    in_halves(fill, tile)
    return pixels
