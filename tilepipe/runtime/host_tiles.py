"""A tile's way when the host decodes and encodes it."""

import contextlib
import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.backends.choice import load_backend
from tilepipe.backends.cpu.encoder import CpuEncoder
from tilepipe.backends.halves import in_halves
from tilepipe.backends.timeline import timed
from tilepipe.formats.layouts.encoding import HOST_ENCODER
from tilepipe.formats.source import InPlaceSource
from tilepipe.geometry.buffers import empty_block
from tilepipe.geometry.edges import extend_into, read_extended
from tilepipe.geometry.regions import Region, Shape
from tilepipe.ops.passes import plan_passes, reading_modes
from tilepipe.planner.plan import Plan
from tilepipe.runtime.allocator import keep_freed_memory
from tilepipe.runtime.pieces import Pieces


def read_block(plan: Plan, folder: Path, region: Region, is_lone: bool) -> Any:
    """A block that `is_lone` goes to this thread's filter next, so it may lie in the thread's buffer."""
    source, step = plan.source, plan.steps[0]
    keep_freed_memory(math.prod(plan.schedule.tiles.tile_shape) * source.dtype.itemsize)
    edges = source.shape, region, reading_modes(plan.steps, plan.axes), source.dtype.type(step.cval)
    if plan.rechunking is not None:
        return read_extended(partial(plan.rechunking.read, folder), *edges)
    if not isinstance(source, InPlaceSource):
        return read_extended(source.read, *edges)
    allocate = partial(room_for, plan) if is_lone else empty_block
    return extend_into(allocate(region.shape, source.dtype), source.read_into, *edges)


def filter_and_write(plan: Plan, folder: Path, index: Shape, block: NDArray[Any] | Pieces) -> Any:
    pixels = _filtered(plan, joined(plan, block), tile_in_input(plan, index))
    encoder = CpuEncoder() if plan.resources.backend == "cpu" else HOST_ENCODER
    with timed("write"):
        return plan.tile_layout.write_tile(folder, index, pixels, encoder)


def tile_in_input(plan: Plan, index: Shape) -> Region:
    return plan.schedule.tiles.region(index).shifted(plan.region.start)


def marked(plan: Plan, pixels: Any, region: Region) -> Any:
    return pixels if plan.out_nodata is None else plan.out_nodata.marked(pixels, region)


def joined(plan: Plan, block: NDArray[Any] | Pieces) -> Any:
    if not isinstance(block, Pieces):
        return block
    with timed("copy"):
        return block.joined(partial(room_for, plan))


def room_for(plan: Plan, shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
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
        return marked(plan, axes.from_planes(result, part.shape), part)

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
