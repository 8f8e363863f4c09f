"""A kernel with the constants that it is compiled with, and the constants that all rank kernels take."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilepipe.backends import algorithms
from tilepipe.backends.cuda.device import Device
from tilepipe.backends.keys import key_format
from tilepipe.geometry.regions import Shape
from tilepipe.geometry.windows import Window

USER_FILE = "user.cuh"
_ALGORITHMS = {
    "network": algorithms.NETWORK,
    "tile_sort": algorithms.TILE_SORT,
    "wide_tile_sort": algorithms.WIDE_TILE_SORT,
    "patch_walk": algorithms.PATCH_WALK,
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
    blocks_at_once: int  # on one multiprocessor, if blocks take tile after tile; or 0
    scratch_bytes: int = 0  # for each thread block
    user_path: str | None = None  # of the file that is included as USER_FILE
    leaves_out_missing: bool = True  # or else it flags the tiles that have any
    tables: tuple[NDArray[Any], ...] = ()  # `moves` and `footprint` of the Job

    @property
    def algorithm(self) -> str:
        return _ALGORITHMS[self.kernel]


def tile_variant(
    kernel: str,
    window: Window,
    pixels: Pixels,
    device: Device,
    tile: Shape,
    threads: int,
    shared: int,
    constants: dict[str, int],
    *tables: NDArray[Any],
) -> Variant | None:
    """Of a kernel that has a `Tile`. None if it does not fit the device's shared memory."""
    shared += 8 * sum(span_of(window, tile)) + 224  # `Tile` in tile.cuh
    if shared > device.shared_bytes:
        return None
    blocks = max(1, min(1024 // threads, device.shared_bytes // (shared + 1024)))
    constants = {**constants, "USE_WARP_SUM": int(device.architecture >= 80)}
    header = header_of(window, pixels, tile, threads, shared, blocks, constants)
    scratch = 8 * constants.get("SCRATCH_ITEMS", 0)
    return Variant(kernel, {"variant.cuh": header}, tile, threads, shared, blocks, scratch, tables=tables)


def span_of(window: Window, tile: Shape) -> Shape:
    return tuple(length + side - 1 for length, side in zip(tile, window.shape, strict=True))


def span_pixels(window: Window, tile: Shape) -> int:
    return math.prod(span_of(window, tile))


def header_of(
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


def sort_counter_bytes(pixels: Pixels, threads: int, first_bits: int) -> int:
    """`Counters` in shared_order.cuh."""
    counters = max(1 << first_bits, 8 * threads if 8 * pixels.dtype.itemsize > first_bits else 0)
    return 4 * (counters + counters // 32)


def fits_shared_sort(count: int, threads: int) -> bool:
    """An item has 16 bits for its index, and a thread holds its items in registers."""
    return count <= min(65534, 48 * threads)
