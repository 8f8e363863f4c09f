"""The shapes and the tables of the kernels in which a warp takes a patch of windows: see patches.cuh."""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.backends.algorithms import COUNTING_TILES
from tilepipe.backends.cuda.device import Device
from tilepipe.backends.cuda.variant import (
    Pixels,
    Variant,
    fits_shared_sort,
    sort_counter_bytes,
    span_of,
    span_pixels,
    tile_variant,
)
from tilepipe.geometry.regions import Shape, round_up
from tilepipe.geometry.windows import Window

_PATCH_ROWS, _PATCH_COLUMNS = 4, 8
_WALK_STEP = 64
_MOST_IN_SMALL_TILE = 32 * 256
# Tile, threads, and bits of the sort's first digit; the first that fits is the fastest.
_Shape = tuple[Shape, int, int]
_FLAT_WALKS: list[_Shape] = [
    ((1, 64, 32), 256, 12),
    ((1, 64, 64), 512, 13),
    ((1, 64, 64), 1024, 13),
    ((1, 32, 32), 256, 11),
]
_DEEP_WALKS: list[_Shape] = [((8, 8, 16), 256, 12), ((8, 8, 16), 512, 12), ((4, 8, 8), 256, 11)]


def patch_walk_variant(window: Window, pixels: Pixels, device: Device) -> Variant | None:
    """None where the pixels under a tile do not fit the device's shared memory."""
    shapes = (
        _DEEP_WALKS
        if window.shape[0] > 1
        else _FLAT_WALKS[span_pixels(window, _FLAT_WALKS[0][0]) > _MOST_IN_SMALL_TILE :]
    )
    return next(filter(None, (patch_variant("patch_walk", window, pixels, device, *each, {}) for each in shapes)), None)


@lru_cache(maxsize=256)
def classes_variant(window: Window, pixels: Pixels, device: Device, room: int, has_values: bool) -> Variant:
    """With no `room` for lists, the kernel keeps only the commonest value."""
    constants = {"ROOM": room, "HAS_VALUES": int(has_values)}
    shapes = [(tile, 256, 11) for tile in COUNTING_TILES["cuda"] if tile[0] == 1 or window.shape[0] > 1]
    return next(filter(None, (patch_variant("classes", window, pixels, device, *each, constants) for each in shapes)))


def patch_variant(
    kernel: str,
    window: Window,
    pixels: Pixels,
    device: Device,
    tile: Shape,
    threads: int,
    first_bits: int,
    more: dict[str, int],
) -> Variant | None:
    if not fits_shared_sort(count := span_pixels(window, tile), threads):
        return None
    holders = _holders(window, tile)
    steps = _counting_steps(holders)
    shared = max(sort_counter_bytes(pixels, threads, first_bits), holders.nbytes)
    shared += 4 * (round_up(count, threads) + _WALK_STEP)
    constants = {"FIRST_BITS": first_bits, "WINDOW_PIXELS": window.count, "WALK_STEP": _WALK_STEP, **more}
    constants |= {"HOLDERS": len(holders), "COUNTING_STEPS": len(steps)}
    table = np.concatenate([holders, steps.ravel()])
    return tile_variant(kernel, window, pixels, device, tile, threads, shared, constants, table)


def _holders(window: Window, tile: Shape) -> NDArray[Any]:
    """For each index from a patch's corner, a bit for each of its windows that holds the pixel. The last is 0."""
    _, height, width = span_of(window, tile)
    offsets = np.argwhere(window.footprint) @ np.array([height * width, width, 1])
    holders = np.zeros(round_up(offsets[-1] + (_PATCH_ROWS - 1) * width + _PATCH_COLUMNS + 1, 4), np.uint32)
    for lane in range(32):
        holders[offsets + lane // _PATCH_COLUMNS * width + lane % _PATCH_COLUMNS] |= np.uint32(1 << lane)
    return holders


def _counting_steps(holders: NDArray[Any]) -> NDArray[Any]:
    """For each step and lane: the index of a pixel to read, and which of the step's pixels the lane's window holds.

    Each lane reads from its own bank of shared memory.
    """
    held = np.flatnonzero(holders)
    banks = [held[held % 32 == bank] for bank in range(32)]
    steps = np.zeros((max(map(len, banks)), 32, 2), np.uint32)
    for bank, indices in enumerate(banks):
        steps[: len(indices), bank, 0] = indices
        steps[: len(indices), :, 1] |= (holders[indices, None] >> np.arange(32, dtype=np.uint32) & 1) << bank
    return steps
