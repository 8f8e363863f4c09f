"""A tile's way when the device decodes or encodes it. Without the memory for that, it takes the host's way."""

import contextlib
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from tilepipe.backends.choice import load_backend
from tilepipe.backends.cuda.codecs.memory import DeviceBlock, DeviceMemory
from tilepipe.backends.cuda.codecs.reader import read_into
from tilepipe.backends.cuda.codecs.runner import Array
from tilepipe.backends.cuda.codecs.tile_encoder import DeviceEncoder
from tilepipe.backends.timeline import timed
from tilepipe.checkpoint.journal import TileRecord
from tilepipe.geometry.edges import extend_into
from tilepipe.geometry.regions import Region, Shape
from tilepipe.planner.plan import Plan
from tilepipe.runtime import host_tiles
from tilepipe.runtime.pieces import Pieces
from tilepipe.runtime.tile_work import Folders, Written, computed, marked, tile_in_input
from tilepipe.storage.retries import retried
from tilepipe.storage.urls import Location


@cache
def device_memory() -> DeviceMemory:
    from tilepipe.backends.cuda.codecs.device_runner import DeviceRunner

    return DeviceMemory(DeviceRunner())


def read_block(plan: Plan, folders: Folders, region: Region, is_lone: bool) -> Any:
    assert plan.lead is not None
    source, (modes, cval), memory = plan.sources[plan.lead], plan.graph.reading(plan.lead), device_memory()
    if source.encoding is not None:
        with contextlib.suppress(MemoryError), memory.runner.working():
            block, read = memory.empty(region.shape, source.dtype), partial(read_into, memory, source)
            extend_into(block, read, source.shape, region, modes, source.dtype.type(cval), memory)
            return DeviceBlock(block)
    return host_tiles.read_block(plan, folders, region, is_lone)


def filter_and_write(plan: Plan, folders: Folders, index: Shape, outputs: Sequence[int], block: Any) -> Written:
    memory, tile, halo, written = device_memory(), tile_in_input(plan, index), plan.schedule.halo, Written()
    with contextlib.suppress(MemoryError), memory.runner.working():
        lead = None if block is None else _on_device(plan, block, memory)
        with timed("kernel"):
            backend = load_backend(plan.resources.backend)
            results = computed(plan, folders, backend, lead, tile, outputs, written.casts)
            results = [marked(plan, *each, tile, written) for each in zip(outputs, results, strict=True)]
            memory.runner.wait()
        del lead
        for number, pixels in zip(outputs, results, strict=True):
            written.records[number] = _written(plan, number, folders[number], index, pixels, memory)
        return written
    block = retried(partial(host_tiles.read_block, plan, folders, tile.grow(halo, halo), False))
    return host_tiles.filter_and_write(plan, folders, index, outputs, block)


def _written(
    plan: Plan, number: int, folder: Location, index: Shape, pixels: Array, memory: DeviceMemory
) -> TileRecord:
    layout = plan.targets[number].tile_layout
    if plan.codecs.encode == "device":
        with timed("write"):
            return layout.write_tile(folder, index, pixels, DeviceEncoder(memory))
    with timed("download"):
        room = memory.runner.host_bytes(pixels.nbytes).view(pixels.dtype).reshape(pixels.shape)
        pixels = memory.runner.download(memory.contiguous(pixels), room)
    with timed("write"):
        return layout.write_tile(folder, index, pixels)


def _on_device(plan: Plan, block: Any, memory: DeviceMemory) -> Array:
    if isinstance(block, DeviceBlock):
        return block.array
    if isinstance(block, Pieces) and any(isinstance(piece, DeviceBlock) for piece in block.arrays):
        with timed("copy"):
            return block.joined(memory.empty, lambda piece, target: memory.copy(memory.array_of(piece), target))
    block = host_tiles.joined(plan, block)
    with timed("upload"):
        return memory.runner.upload(block)
