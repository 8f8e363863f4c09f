"""Picks the kernel for a window and a device, and the constants that it is compiled with."""

import itertools
from functools import lru_cache

import numpy as np

from tilepipe.backends import algorithms
from tilepipe.backends.cuda.device import Device
from tilepipe.backends.cuda.network_variants import choose_network
from tilepipe.backends.cuda.patch_variants import patch_walk_variant
from tilepipe.backends.cuda.variant import (
    Pixels,
    Variant,
    fits_shared_sort,
    header_of,
    sort_counter_bytes,
    span_of,
    span_pixels,
    tile_variant,
)
from tilepipe.backends.moves import changed_pixels
from tilepipe.errors import RequestError
from tilepipe.geometry.regions import Shape, round_up
from tilepipe.geometry.windows import Window
from tilepipe.ops.rank import RankRule


@lru_cache(maxsize=256)
def choose_variant(window: Window, rule: RankRule, pixels: Pixels, device: Device, even: str = "upper") -> Variant:
    return choose_network(window, rule, pixels, device, even) or choose_general_variant(window, pixels, device)


@lru_cache(maxsize=256)
def choose_general_variant(window: Window, pixels: Pixels, device: Device) -> Variant:
    """The choice among the kernels that can leave out missing pixels from any window."""
    if algorithms.is_sparse("cuda", window):
        return bisection_variant(window, pixels, device)
    if not window.is_box:
        candidates = (pivot_variant(window, pixels, device, *shape) for shape in _pivot_shapes(window))
        return patch_walk_variant(window, pixels, device) or next(filter(None, candidates))
    in_shared = (tile_sort_variant(window, pixels, device, *shape) for shape in _tile_sort_shapes(window, pixels))
    in_scratch = (wide_tile_sort_variant(window, pixels, device, *shape) for shape in _wide_tile_sort_shapes(window))
    if (variant := next(filter(None, itertools.chain(in_shared, in_scratch)), None)) is None:
        raise RequestError(
            f"a rank filter's window of {window.count:,} needs more shared memory than the {device.name} has; "
            "shorten it to 3,000, or use --backend cpu"
        )
    return variant


# The shapes below are the fastest of a sweep on an H200.


def _tile_sort_shapes(window: Window, pixels: Pixels) -> list[tuple[Shape, int, int, int]]:
    """Tile, threads, pixels in a chunk of masks, and bits of the first digit; the first that fits is the fastest."""
    if window.shape[0] > 1:
        return [((8, 8, 16), 256, 1024, 12), ((8, 8, 32), 512, 2048, 13), ((8, 16, 32), 1024, 2048, 13)]
    return [
        *([((1, 32, 64), 256, 1024, 12)] if pixels.dtype.itemsize <= 2 else []),
        *([((1, 64, 64), 512, 2048, 13)] if span_pixels(window, (1, 64, 64)) <= 32 * 512 else []),
        ((1, 64, 64), 1024, 4096, 13),
        ((1, 64, 64), 1024, 2048, 13),
        ((1, 32, 64), 256, 1024, 11),
    ]


def _wide_tile_sort_shapes(window: Window) -> list[tuple[Shape, int, int, int]]:
    """Tile, threads, pixels in a chunk of masks, and items that a thread sorts at once."""
    large, small = ((16, 16, 64), (8, 16, 64)) if window.shape[0] > 1 else ((1, 128, 128), (1, 64, 128))
    return [(large, 1024, 4096, 8), (small, 512, 2048, 8), (small, 512, 1024, 4)]


def _pivot_shapes(window: Window) -> list[tuple[Shape, int, int, int]]:
    """Tile, threads, words of 32 sorted pixels in a step of a walk, and items that a thread sorts at once."""
    moving = sum(side > 1 for side in window.shape)
    least, most = {2: (48, 384), 3: (16, 64)}.get(moving, (1024, 1024))
    tile = tuple(1 if side == 1 else min(most, max(least, round_up(side, 16))) for side in window.shape)
    count = span_pixels(window, tile)
    threads, words = (256, 2) if count <= 2**15 else (512, 4) if count <= 2**17 else (1024, 8)
    return [(tile, threads, words, 4 if threads == 256 else 8), (tile, 256, words, 4)]


def tile_sort_variant(
    window: Window, pixels: Pixels, device: Device, tile: Shape, threads: int, chunk: int, first_bits: int
) -> Variant | None:
    """None where the tile does not fit the device's shared memory or a thread's registers."""
    count = span_pixels(window, tile)
    shared = max(sort_counter_bytes(pixels, threads, first_bits), _mask_bytes(tile, chunk)) + 4 * round_up(
        count, threads
    )
    if not fits_shared_sort(count, threads):
        return None
    constants = {**_mask_constants(device, chunk), "FIRST_BITS": first_bits}
    return tile_variant("tile_sort", window, pixels, device, tile, threads, shared, constants)


def wide_tile_sort_variant(
    window: Window, pixels: Pixels, device: Device, tile: Shape, threads: int, chunk: int, step_items: int
) -> Variant | None:
    shared = max(_sort_space_bytes(threads, step_items), _mask_bytes(tile, chunk))
    constants = {**_mask_constants(device, chunk), **_scratch_constants(window, tile, step_items)}
    return tile_variant("wide_tile_sort", window, pixels, device, tile, threads, shared, constants)


def pivot_variant(
    window: Window, pixels: Pixels, device: Device, tile: Shape, threads: int, stride_words: int, step_items: int
) -> Variant | None:
    _, height, width = span_of(window, tile)
    # For a step along y and one along x: pairs of the offsets in the tile of an entering and a leaving pixel.
    moves = [np.stack(changed_pixels(window, axis, (height * width, width, 1)), axis=1) for axis in (1, 2)]
    constants = {
        **_scratch_constants(window, tile, step_items),
        "STRIDE_WORDS": stride_words,
        "WINDOW_PIXELS": window.count,
        "Y_MOVES": len(moves[0]),
        "X_MOVES": len(moves[1]),
    }
    shared = _sort_space_bytes(threads, step_items)
    return tile_variant(
        "pivot",
        window,
        pixels,
        device,
        tile,
        threads,
        shared,
        constants,
        np.concatenate(moves).astype(np.int32),
        window.footprint,
    )


def bisection_variant(window: Window, pixels: Pixels, device: Device) -> Variant:
    variant = tile_variant(
        "bisection",
        window,
        pixels,
        device,
        (1, 16, 64),
        256,
        0,
        {"WINDOW_PIXELS": window.count},
        np.argwhere(window.footprint).astype(np.int32),
    )
    assert variant is not None  # its tables take 25 kB at most
    return variant


def _mask_bytes(tile: Shape, chunk: int) -> int:
    """`Masks` in box_select.cuh."""
    return (tile[0] * tile[1] + tile[2]) * (chunk // 8 + 16)


def _mask_constants(device: Device, chunk: int) -> dict[str, int]:
    # One-bit products with AND came with sm_80; after sm_90 they are emulated.
    return {"CHUNK": chunk, "USE_TENSOR_CORES": int(80 <= device.architecture <= 90)}


def _sort_space_bytes(threads: int, step_items: int) -> int:
    """`SortSpace` in scratch_order.cuh."""
    return (33 + 8 * step_items) * threads + 2080


def _scratch_constants(window: Window, tile: Shape, step_items: int) -> dict[str, int]:
    return {"STEP_ITEMS": step_items, "SCRATCH_ITEMS": 2 * round_up(span_pixels(window, tile) + 256, 32)}


@lru_cache
def average_variant(pixels: Pixels, tile: Shape) -> Variant:
    header = header_of(Window((1, 1, 1), (0, 0, 0)), pixels, tile, 256, 0, 4, {})
    return Variant("average", {"variant.cuh": header}, tile, 256, 0, 4)
