"""A tile's way when the host decodes and encodes it."""

import contextlib
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.backends.choice import load_backend
from tilepipe.backends.cpu.encoder import CpuEncoder
from tilepipe.backends.evaluation import Casts
from tilepipe.backends.halves import in_halves
from tilepipe.backends.timeline import timed
from tilepipe.formats.layouts.encoding import HOST_ENCODER
from tilepipe.formats.source import InPlaceSource
from tilepipe.geometry.buffers import empty_block
from tilepipe.geometry.edges import extend_into, read_extended
from tilepipe.geometry.regions import Region, Shape
from tilepipe.planner.plan import Plan
from tilepipe.runtime.allocator import keep_freed_memory
from tilepipe.runtime.pieces import Pieces
from tilepipe.runtime.tile_work import Folders, Written, computed, marked, reader_of, tile_in_input


def read_block(plan: Plan, folders: Folders, region: Region, is_lone: bool) -> Any:
    """A block that `is_lone` goes to this thread's filter next, so it may lie in the thread's buffer."""
    if plan.lead is None:
        return None
    source, (modes, cval) = plan.sources[plan.lead], plan.graph.reading(plan.lead)
    keep_freed_memory(math.prod(plan.schedule.tiles.tile_shape) * source.dtype.itemsize)
    edges = source.shape, region, modes, source.dtype.type(cval)
    if plan.lead in plan.copies or not isinstance(source, InPlaceSource):
        return read_extended(reader_of(plan, folders, plan.lead), *edges)
    allocate = partial(room_for, plan) if is_lone else empty_block
    return extend_into(allocate(region.shape, source.dtype), source.read_into, *edges)


def filter_and_write(plan: Plan, folders: Folders, index: Shape, outputs: Sequence[int], block: Any) -> Written:
    tile, written = tile_in_input(plan, index), Written()
    results = _filtered(plan, folders, joined(plan, block), tile, outputs, written.casts)
    encoder = CpuEncoder() if plan.resources.backend == "cpu" else HOST_ENCODER
    for number, pixels in zip(outputs, results, strict=True):
        with timed("write"):
            stored = marked(plan, number, pixels, tile, written)
            written.records[number] = plan.targets[number].tile_layout.write_tile(
                folders[number], index, stored, encoder
            )
    return written


def joined(plan: Plan, block: NDArray[Any] | Pieces | None) -> Any:
    if not isinstance(block, Pieces):
        return block
    with timed("copy"):
        return block.joined(partial(room_for, plan))


def room_for(plan: Plan, shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
    with contextlib.suppress(MemoryError):
        if plan.axes.is_in_order:
            return load_backend(plan.resources.backend).host_block(shape, dtype)
    return empty_block(shape, dtype)


def _filtered(
    plan: Plan, folders: Folders, block: Any, tile: Region, outputs: Sequence[int], casts: Casts
) -> list[Any]:
    axes, halo, backend = plan.axes, plan.schedule.halo, load_backend(plan.resources.backend)
    held = tile.grow(halo, halo)

    def compute(part: Region) -> list[Any]:
        needed, lead, own = part.grow(halo, halo), None, Casts()
        with backend.working():
            if block is not None:
                planes = axes.to_planes(block[needed.relative_to(held.start).slices])
                lead = axes.from_planes(backend.upload(planes), needed.shape)
            *others, last = computed(plan, folders, backend, lead, part, outputs, own)
            # The last download may overwrite the block, so nothing can fail after it.
            results = [
                *map(backend.to_host, others),
                axes.from_planes(backend.download(backend.planes_of(last, axes)), last.shape),
            ]
        casts.add(own)
        return results

    def fill(part: Region) -> None:
        for target, whole, result in zip(targets, pixels, compute(part), strict=True):
            whole[target.part_of(part).relative_to(target.part_of(tile).start).slices] = result

    try:
        return compute(tile)
    except MemoryError:
        pass
    block = None if block is None else block.copy()  # out of the thread's buffer, through which the pieces will pass
    targets = [plan.targets[number] for number in outputs]
    pixels = [np.empty(each.part_of(tile).shape, plan.graph.ops[each.key].pixels.dtype) for each in targets]
    in_halves(fill, tile)
    return pixels
