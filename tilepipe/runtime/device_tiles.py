"""A tile's way when the device decodes or encodes it. Without the memory for that, it takes the host's way."""

import contextlib
from functools import cache, partial
from pathlib import Path
from typing import Any

from tilepipe.backends.choice import load_backend
from tilepipe.backends.cuda.codecs.memory import DeviceBlock, DeviceMemory
from tilepipe.backends.cuda.codecs.reader import read_into
from tilepipe.backends.cuda.codecs.runner import Array
from tilepipe.backends.cuda.codecs.tile_encoder import DeviceEncoder
from tilepipe.backends.timeline import timed
from tilepipe.geometry.edges import extend_into
from tilepipe.geometry.regions import Region, Shape
from tilepipe.ops.passes import plan_passes, reading_modes
from tilepipe.planner.plan import Plan
from tilepipe.runtime import host_tiles
from tilepipe.runtime.pieces import Pieces
from tilepipe.storage.retries import retried


@cache
def device_memory() -> DeviceMemory:
    from tilepipe.backends.cuda.codecs.device_runner import DeviceRunner

    return DeviceMemory(DeviceRunner())


def read_block(plan: Plan, folder: Path, region: Region, is_lone: bool) -> Any:
    source, step, memory = plan.source, plan.steps[0], device_memory()
    if source.encoding is not None:
        with contextlib.suppress(MemoryError), memory.runner.working():
            block, cval = memory.empty(region.shape, source.dtype), source.dtype.type(step.cval)
            modes = reading_modes(plan.steps, plan.axes)
            extend_into(block, partial(read_into, memory, source), source.shape, region, modes, cval, memory)
            return DeviceBlock(block)
    return host_tiles.read_block(plan, folder, region, is_lone)


def filter_and_write(plan: Plan, folder: Path, index: Shape, block: Any) -> Any:
    memory, tile, halo = device_memory(), host_tiles.tile_in_input(plan, index), plan.schedule.halo
    with contextlib.suppress(MemoryError), memory.runner.working():
        pixels = _filtered(plan, _on_device(plan, block, memory), tile, memory)
        if plan.codecs.encode == "device":
            with timed("write"):
                return plan.tile_layout.write_tile(folder, index, pixels, DeviceEncoder(memory))
        with timed("download"):
            room = memory.runner.host_bytes(pixels.nbytes).view(pixels.dtype).reshape(pixels.shape)
            pixels = memory.runner.download(memory.contiguous(pixels), room)
        with timed("write"):
            return plan.tile_layout.write_tile(folder, index, pixels)
    block = retried(partial(host_tiles.read_block, plan, folder, tile.grow(halo, halo), False))
    return host_tiles.filter_and_write(plan, folder, index, block)


def _on_device(plan: Plan, block: Any, memory: DeviceMemory) -> Array:
    if isinstance(block, DeviceBlock):
        return block.array
    if isinstance(block, Pieces) and any(isinstance(piece, DeviceBlock) for piece in block.arrays):
        with timed("copy"):
            return block.joined(memory.empty, lambda piece, target: memory.copy(memory.array_of(piece), target))
    block = host_tiles.joined(plan, block)
    with timed("upload"):
        return memory.runner.upload(block)


def _filtered(plan: Plan, block: Array, tile: Region, memory: DeviceMemory) -> Array:
    axes, held = plan.axes, tile.grow(plan.schedule.halo, plan.schedule.halo)
    assert block.shape == held.shape, f"Dask handed the tile at {tile.start} a block of {block.shape}, not {held.shape}"
    passes = plan_passes(plan.steps, axes.pick(plan.source.shape, 1), *map(axes.pick_region, (held, tile)))
    with timed("kernel"):
        planes = memory.contiguous(block.transpose(axes.order)).reshape(-1, *axes.pick(block.shape, 1))
        result = load_backend(plan.resources.backend).run_passes(planes, passes, plan.missing)
        pixels = host_tiles.marked(plan, axes.from_planes(result, tile.shape), tile)
        memory.runner.wait()
    return pixels
