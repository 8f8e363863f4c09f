"""Picks the kernel for a window and a device, and the constants that it is compiled with."""

import itertools
import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tilepipe.backends import algorithms
from tilepipe.backends.cuda.device import Device
from tilepipe.backends.keys import key_format
from tilepipe.backends.moves import changed_pixels
from tilepipe.backends.networks import Network, build_network
from tilepipe.errors import RequestError
from tilepipe.geometry.regions import Shape, ceil_div, round_up
from tilepipe.geometry.windows import Window

USER_FILE = "user.cuh"
_ALGORITHMS = {
    "network": algorithms.NETWORK,
    "tile_sort": algorithms.TILE_SORT,
    "wide_tile_sort": algorithms.WIDE_TILE_SORT,
    "pivot": algorithms.PIVOT,
    "bisection": algorithms.BISECTION,
}


class Pixels(NamedTuple):
    dtype: np.dtype[Any]
    has_nodata: bool


@dataclass(frozen=True, eq=False)
class Variant:
    """The function `kernel` of kernels/`kernel`.cu, with the generated files that it includes."""

    kernel: str
    generated: dict[str, str]
    tile: Shape
    threads: int
    shared_bytes: int
    blocks_at_once: int  # on one multiprocessor
    scratch_bytes: int = 0  # for each thread block
    user_path: str | None = None  # of the file that is included as USER_FILE

    @property
    def algorithm(self) -> str:
        return _ALGORITHMS[self.kernel]


@lru_cache(maxsize=256)
def choose_variant(window: Window, rank: int, pixels: Pixels, device: Device, compile_share: float = 1.0) -> Variant:
    block, *launch = _network_shape(window, pixels)
    if device.architecture >= 100:
        compile_share /= 2  # NVRTC takes several times as long over a large network for these
    blocks = [block, (1, block[1], 2), (1, 1, 2)]
    fitting = algorithms.network_block("cuda", window, rank, pixels.dtype, blocks, compile_share)
    if fitting is not None:
        variant = network_variant(window, rank, pixels, device, fitting, *launch)
        if variant.shared_bytes <= device.shared_bytes:
            return variant
    return choose_general_variant(window, pixels, device)


@lru_cache(maxsize=256)
def choose_general_variant(window: Window, pixels: Pixels, device: Device) -> Variant:
    """The choice among the kernels that can leave out missing pixels, which a network cannot."""
    if algorithms.is_sparse("cuda", window):
        return bisection_variant(window, pixels, device)
    if not window.is_box:
        candidates = (pivot_variant(window, pixels, device, *shape) for shape in _pivot_shapes(window))
        return next(filter(None, candidates))
    in_shared = (tile_sort_variant(window, pixels, device, *shape) for shape in _tile_sort_shapes(window, pixels))
    in_scratch = (wide_tile_sort_variant(window, pixels, device, *shape) for shape in _wide_tile_sort_shapes(window))
    if (variant := next(filter(None, itertools.chain(in_shared, in_scratch)), None)) is None:
        raise RequestError(
            f"a rank filter's window of {window.count:,} needs more shared memory than the {device.name} has; "
            "shorten it to 3,000, or use --backend cpu"
        )
    return variant


# The shapes below are the fastest of a sweep on an H200.


def _network_shape(window: Window, pixels: Pixels) -> tuple[Shape, int, int, int]:
    """The block of one thread, warps, blocks that each thread does in turn, and thread blocks at once."""
    depth, height, _ = window.shape
    size = pixels.dtype.itemsize
    if depth > 1:
        return (2, min(2, height), 2), 4, 1, 2
    if size == 8 or (not window.is_box and window.count > 49):
        return (1, min(2, height), 4), 4, 2, 2
    if window.count <= 9:
        return (1, min(2, height), 4), 4, *((4, 8) if size <= 2 else (2, 12))
    rows = 2 if 49 < window.count <= 81 else 4
    return (1, min(rows, height), 4), 4, 2 if window.count <= 121 else 1, 3 if window.count <= 49 else 2


def _tile_sort_shapes(window: Window, pixels: Pixels) -> list[tuple[Shape, int, int, int]]:
    """Tile, threads, pixels in a chunk of masks, and bits of the first digit; the first that fits is the fastest."""
    if window.shape[0] > 1:
        return [((8, 8, 16), 256, 1024, 12), ((8, 8, 32), 512, 2048, 13), ((8, 16, 32), 1024, 2048, 13)]
    return [
        *([((1, 32, 64), 256, 1024, 12)] if pixels.dtype.itemsize <= 2 else []),
        *([((1, 64, 64), 512, 2048, 13)] if _span_pixels(window, (1, 64, 64)) <= 32 * 512 else []),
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
    count = _span_pixels(window, tile)
    threads, words = (256, 2) if count <= 2**15 else (512, 4) if count <= 2**17 else (1024, 8)
    return [(tile, threads, words, 4 if threads == 256 else 8), (tile, 256, words, 4)]


def network_variant(
    window: Window, rank: int, pixels: Pixels, device: Device, block: Shape, warps: int, turns: int, blocks: int
) -> Variant:
    # Before sm_90 the two-lane min and max are emulated, at several instructions each.
    lanes = 2 if pixels.dtype.itemsize <= 2 and device.architecture >= 90 else 1
    half = block[1] * warps * turns
    tile = block[0], lanes * half, 32 * block[2]
    # This length puts the 32 columns that a warp stages into different banks.
    strand = max(32 + 32 // block[2] % 32, ceil_div(tile[2] + window.shape[2] - 1, block[2]))
    rows = (tile[0] + window.shape[0] - 1) * (half + window.shape[1] - 1)
    shared = rows * block[2] * strand * max(4, pixels.dtype.itemsize)
    constants = dict(zip(("BZ", "BY", "BX"), block, strict=True), LANES=lanes, STRAND=strand)
    header = _header(window, pixels, tile, 32 * warps, shared, blocks, constants)
    generated = {"variant.cuh": header, "network.inc": _network_source(build_network(window, rank, block))}
    return Variant("network", generated, tile, 32 * warps, shared, blocks)


def tile_sort_variant(
    window: Window, pixels: Pixels, device: Device, tile: Shape, threads: int, chunk: int, first_bits: int
) -> Variant | None:
    """None where the tile does not fit the device's shared memory or a thread's registers."""
    count = _span_pixels(window, tile)
    counters = max(1 << first_bits, 8 * threads if 8 * pixels.dtype.itemsize > first_bits else 0)
    shared = max(4 * (counters + counters // 32), _mask_bytes(tile, chunk)) + 4 * round_up(count, threads)
    if count > min(65534, 48 * threads):
        return None
    constants = {**_mask_constants(device, chunk), "FIRST_BITS": first_bits}
    return _general_variant("tile_sort", window, pixels, device, tile, threads, shared, constants)


def wide_tile_sort_variant(
    window: Window, pixels: Pixels, device: Device, tile: Shape, threads: int, chunk: int, step_items: int
) -> Variant | None:
    shared = max(_sort_space_bytes(threads, step_items), _mask_bytes(tile, chunk))
    constants = {**_mask_constants(device, chunk), **_scratch_constants(window, tile, step_items)}
    return _general_variant("wide_tile_sort", window, pixels, device, tile, threads, shared, constants)


def pivot_variant(
    window: Window, pixels: Pixels, device: Device, tile: Shape, threads: int, stride_words: int, step_items: int
) -> Variant | None:
    y_moves, x_moves = map(len, pivot_moves(window, tile))
    constants = {
        **_scratch_constants(window, tile, step_items),
        "STRIDE_WORDS": stride_words,
        "WINDOW_PIXELS": window.count,
        "Y_MOVES": y_moves,
        "X_MOVES": x_moves,
    }
    shared = _sort_space_bytes(threads, step_items)
    return _general_variant("pivot", window, pixels, device, tile, threads, shared, constants)


def bisection_variant(window: Window, pixels: Pixels, device: Device) -> Variant:
    variant = _general_variant(
        "bisection", window, pixels, device, (1, 16, 64), 256, 0, {"WINDOW_PIXELS": window.count}
    )
    assert variant is not None  # its tables take 25 kB at most
    return variant


def _general_variant(
    kernel: str,
    window: Window,
    pixels: Pixels,
    device: Device,
    tile: Shape,
    threads: int,
    shared: int,
    constants: dict[str, int],
) -> Variant | None:
    shared += 8 * sum(_span(window, tile)) + 224  # `Tile` in tile.cuh
    if shared > device.shared_bytes:
        return None
    blocks = max(1, min(1024 // threads, device.shared_bytes // (shared + 1024)))
    constants = {**constants, "USE_WARP_SUM": int(device.architecture >= 80)}
    header = _header(window, pixels, tile, threads, shared, blocks, constants)
    return Variant(
        kernel, {"variant.cuh": header}, tile, threads, shared, blocks, 8 * constants.get("SCRATCH_ITEMS", 0)
    )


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
    return {"STEP_ITEMS": step_items, "SCRATCH_ITEMS": 2 * round_up(_span_pixels(window, tile) + 256, 32)}


def pivot_moves(window: Window, tile: Shape) -> list[Any]:
    """For a step along y and one along x: pairs of the offsets in a tile of an entering and a leaving pixel."""
    _, height, width = _span(window, tile)
    return [
        np.stack(changed_pixels(window, axis, (height * width, width, 1)), axis=1, dtype=np.int32) for axis in (1, 2)
    ]


@lru_cache
def average_variant(pixels: Pixels, tile: Shape) -> Variant:
    header = _header(Window((1, 1, 1), (0, 0, 0)), pixels, tile, 256, 0, 4, {})
    return Variant("average", {"variant.cuh": header}, tile, 256, 0, 4)


def _span(window: Window, tile: Shape) -> Shape:
    return tuple(length + side - 1 for length, side in zip(tile, window.shape, strict=True))


def _span_pixels(window: Window, tile: Shape) -> int:
    return math.prod(_span(window, tile))


def _header(
    window: Window, pixels: Pixels, tile: Shape, threads: int, shared: int, blocks: int, more: dict[str, int]
) -> str:
    bits = 8 * pixels.dtype.itemsize
    keys = zip(("FLIP", "NEGATIVE_FLIP", "INFINITY_BITS"), key_format(pixels.dtype), strict=True)
    constants = {
        **dict(zip(("KZ", "KY", "KX", "TZ", "TY", "TX"), (*window.shape, *tile), strict=True)),
        "THREADS": threads,
        "SHARED_BYTES": shared,
        "MIN_BLOCKS": blocks,
        "HAS_NODATA": int(pixels.has_nodata),
        **more,
    }
    lines = [f"using Bits = u{bits};", f"using Key = u{max(32, bits)};"]
    lines += [f"constexpr Key {name} = {value:#x}ull;" for name, value in keys]
    lines += [f"constexpr int {name} = {value};" for name, value in constants.items()]
    return "\n".join(lines) + "\n"


def _network_source(network: Network) -> str:
    forms = {
        "load": "const Key v{node} = load({0}, {1}, {2});",
        "min": "const Key v{node} = lesser(v{0}, v{1});",
        "max": "const Key v{node} = greater(v{0}, v{1});",
        "store": "results[{1}][{2}][{3}] = v{0};",
    }
    return "".join(
        forms[kind].format(*operands, node=node) + "\n" for node, (kind, *operands) in enumerate(network.operations)
    )
