"""Tile sort on a CPU: any window, any rank, with or without missing pixels.

Sort the pixels under a tile of windows once, and cut the sorted order into words of 64. A window that moves by one
pixel keeps a pivot word and the count of its pixels that sort before that word, updated from those that enter and
leave (Weiss 2025, "Fast Isotropic Median Filtering"). From the pivot it walks word by word to the wanted rank;
a few vector comparisons of the sorted pixels' coordinates tell which of a word's 64 lie in the window.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

from tilepipe.backends.cpu.compiler import Kernel, compile_kernel
from tilepipe.backends.cpu.pixels import Selection, helper, is_missing, leading_signature, rank_among
from tilepipe.backends.cpu.radix import COUNTERS, PLACE_MASK, sort_tile
from tilepipe.backends.cpu.simd import load, lowest_bit, mask_below, nth_bit, popcount
from tilepipe.backends.cpu.tile_shape import largest_tile
from tilepipe.backends.moves import changed_pixels
from tilepipe.geometry.regions import Shape, ceil_div
from tilepipe.geometry.windows import Window

WORD = 64
_RUN = 32  # entering or leaving pixels compared at once


class _Layout(NamedTuple):
    """A pixel's place in a tile is z << z_shift | y << y_shift | x. Runs are rows of (offset, mask of pixels)."""

    tile: Shape
    z_shift: int
    y_shift: int
    runs: NDArray[np.int64]
    run_starts: Shape  # where the runs for a move along z, y and x, and those of the whole window, begin and end
    footprint: NDArray[np.uint8]


def run_tile_sort(source: NDArray[Any], out: NDArray[Any], window: Window, selection: Selection) -> None:
    """`source` and `out` are unsigned views; `source` holds every window whole."""
    largest = largest_tile(window)
    span = [tile + side - 1 for tile, side in zip(largest, window.shape, strict=True)]
    coordinate_bytes = 1 if max(span) <= 255 else 2
    ordinal_bytes = 2 if math.prod(span) <= 65535 else 4
    kernel = _kernel(source.dtype, coordinate_bytes, ordinal_bytes, window.shape[0] > 1, window.is_box)
    # Tiles of equal size, so that no thin last tile pays for a whole halo.
    tile = tuple(ceil_div(length, ceil_div(length, most)) for length, most in zip(out.shape[1:], largest, strict=True))
    kernel(source, out, selection, _layout(window)._replace(tile=tile))


@lru_cache(maxsize=16)
def _layout(window: Window) -> _Layout:
    tile = largest_tile(window)
    y_shift = (tile[2] + window.shape[2] - 2).bit_length()
    z_shift = y_shift + (tile[1] + window.shape[1] - 2).bit_length()
    strides = (1 << z_shift, 1 << y_shift, 1)
    moves = [changed_pixels(window, axis, strides) for axis in range(3)]
    whole = np.argwhere(window.footprint) @ np.array(strides)
    tables = []
    for entering, leaving in [*moves, (whole, whole[:0])]:
        added, removed = _runs(entering), _runs(leaving)
        table = np.zeros((max(len(added), len(removed)), 4), np.int64)
        table[: len(added), :2], table[: len(removed), 2:] = added, removed
        tables.append(table)
    footprint = np.zeros(1 if window.is_box else window.shape[0] << z_shift, np.uint8)
    if not window.is_box:
        footprint[whole] = 1
    starts = tuple(np.cumsum([0, *map(len, tables)]).tolist())
    return _Layout(tile, z_shift, y_shift, np.concatenate(tables), starts, footprint)


def _runs(offsets: NDArray[np.int64]) -> NDArray[np.int64]:
    if not len(offsets):
        return np.empty((0, 2), np.int64)
    groups, lanes = np.divmod(offsets - offsets[0], _RUN)
    numbers, firsts = np.unique(groups, return_index=True)
    return np.stack([offsets[0] + numbers * _RUN, np.add.reduceat(1 << lanes, firsts)], axis=1)


@helper
def _gain(ordinals: Any, corner: int, layout: _Layout, move: int, limit: int) -> int:
    """How many more of a window's pixels sort before `limit` after it has made `move` to `corner`."""
    runs = layout.runs
    gain = 0
    for row in range(np.uint64(layout.run_starts[move]), np.uint64(layout.run_starts[move + 1])):
        gain += popcount(mask_below(load(ordinals, corner + runs[row, 0], _RUN), limit) & runs[row, 1])
        gain -= popcount(mask_below(load(ordinals, corner + runs[row, 2], _RUN), limit) & runs[row, 3])
    return gain


@helper
def _members(word: int, at: Shape, tile: Any, shape: Shape, layout: _Layout, is_deep: bool, is_box: bool) -> int:
    """Which pixels of a sorted word lie in the window whose corner is `at`."""
    items, zs, ys, xs = tile
    first = word * WORD
    mask = mask_below(load(ys, first, WORD) - at[1], shape[1]) & mask_below(load(xs, first, WORD) - at[2], shape[2])
    if is_deep:
        mask &= mask_below(load(zs, first, WORD) - at[0], shape[0])
    if not is_box:
        corner = at[0] << layout.z_shift | at[1] << layout.y_shift | at[2]
        waiting, mask = mask, 0
        while waiting:
            bit = lowest_bit(waiting)
            waiting &= waiting - 1
            place = np.int64(items[np.uint64(first + bit)] & PLACE_MASK)
            mask |= np.int64(layout.footprint[np.uint64(place - corner)]) << bit
    return int(mask)


@lru_cache
def _kernel(bits: np.dtype[Any], coordinate_bytes: int, ordinal_bytes: int, is_deep: bool, is_box: bool) -> Kernel:
    coordinate, ordinal, pixel = (
        np.dtype(f"u{size}").type for size in (coordinate_bytes, ordinal_bytes, bits.itemsize)
    )

    def tile_sort(source: Any, out: Any, selection: Selection, layout: _Layout) -> None:
        shape, z_shift, y_shift = selection.shape, layout.z_shift, layout.y_shift
        deepest = layout.tile[0] + shape[0] - 1
        most = deepest * (layout.tile[1] + shape[1] - 1) * (layout.tile[2] + shape[2] - 1) + WORD
        buffers = np.empty(most, np.uint64), np.empty(most, np.uint64), np.empty(COUNTERS, np.uint32)
        zs, ys, xs = np.empty(most, coordinate), np.empty(most, coordinate), np.empty(most, coordinate)
        values = np.empty(deepest << z_shift, pixel)
        results = np.empty(deepest << z_shift, pixel)
        ordinals = np.empty((deepest << z_shift) + _RUN, ordinal)
        centre = selection.before[0] << z_shift | selection.before[1] << y_shift | selection.before[2]
        full_rank = rank_among(selection.pixels, selection)
        counts = [(out.shape[axis + 1] - 1) // layout.tile[axis] + 1 for axis in range(3)]

        for number in range(len(out) * counts[0] * counts[1] * counts[2]):
            plane = number // (counts[0] * counts[1] * counts[2])
            z0 = number // (counts[1] * counts[2]) % counts[0] * layout.tile[0]
            y0 = number // counts[2] % counts[1] * layout.tile[1]
            x0 = number % counts[2] * layout.tile[2]
            depth = min(layout.tile[0], out.shape[1] - z0)
            height = min(layout.tile[1], out.shape[2] - y0)
            width = min(layout.tile[2], out.shape[3] - x0)
            span = depth + shape[0] - 1, height + shape[1] - 1, width + shape[2] - 1
            total = span[0] * span[1] * span[2]

            holder, present = sort_tile(source, (plane, z0, y0, x0), span, z_shift, y_shift, selection, values, buffers)
            items = buffers[1] if holder else buffers[0]
            for index in range(np.uint64(total)):
                place = np.int64(items[index] & PLACE_MASK)
                xs[index] = place & (1 << y_shift) - 1
                ys[index] = (place & (1 << z_shift) - 1) >> y_shift
                if is_deep:
                    zs[index] = place >> z_shift
            for index in range(np.uint64(total)):
                ordinals[items[index] & PLACE_MASK] = index
            if not is_box:
                # The last word's spare lanes must name a real pixel, since the footprint is looked up by them.
                for index in range(total, total + WORD):
                    items[index] = zs[index] = ys[index] = xs[index] = 0
            tile = items, zs, ys, xs
            has_holes = present < total

            # The pivot word, the pixels before it, and the pixels present: at the start of a layer, and of a column.
            layer = column = 0, 0, _gain(ordinals, 0, layout, 3, present) if has_holes else selection.pixels
            for z in range(depth):
                for x in range(width):
                    word, below, count = column if x else layer
                    move = 2 if x else 0 if z else -1
                    for y in range(height):
                        corner = z << z_shift | y << y_shift | x
                        rank = full_rank
                        if move >= 0:
                            below += _gain(ordinals, corner, layout, move, word * WORD)
                        if has_holes:
                            if move >= 0:
                                count += _gain(ordinals, corner, layout, move, present)
                            rank = rank_among(count, selection)
                        move = 1
                        if count == 0:
                            result = pixel(selection.marker)
                        else:
                            direction = -1 if below > rank else 1
                            word -= below > rank
                            # This ends for any pixels: the words hold each place once, and the rank is below `count`.
                            while True:
                                mask = _members(word, (z, y, x), tile, shape, layout, is_deep, is_box)
                                inside = popcount(mask)
                                below -= inside if direction < 0 else 0
                                if np.uint64(rank - below) < np.uint64(inside):
                                    break
                                below += inside if direction > 0 else 0
                                word += direction
                            result = values[items[np.uint64(word * WORD + nth_bit(mask, rank - below))] & PLACE_MASK]
                        if has_holes:
                            own = values[np.uint64(corner + centre)]
                            if (selection.keep_holes or count == 0) and is_missing(own, selection):
                                result = own
                        results[np.uint64(corner)] = result
                        if y == 0:
                            column = word, below, count
                    if x == 0:
                        layer = column
                for y in range(height):
                    for x in range(width):
                        out[plane, z0 + z, y0 + y, np.uint64(x0 + x)] = results[
                            np.uint64(z << z_shift | y << y_shift | x)
                        ]

    example = _layout(Window((1, 1, 1), (0, 0, 0)))
    return compile_kernel(tile_sort, (*leading_signature(bits), numba.typeof(example)))
