"""Tile sort on a CPU: any window, any rank, with or without missing pixels.

Sort the pixels under a tile of windows once, and cut the sorted order into words of 64. A window that moves by one
pixel keeps a pivot word and the count of its pixels that sort before that word, updated from those that enter and
leave (Weiss 2025, "Fast Isotropic Median Filtering"). From the pivot it walks word by word to the wanted rank;
a few vector comparisons of the sorted pixels' coordinates tell which of a word's 64 lie in the window.
"""

from typing import Any

import numpy as np

from tilepipe.backends.cpu.compiler import Kernel, helper
from tilepipe.backends.cpu.launch import MOVE_LANES, WORD, Layout, Selection
from tilepipe.backends.cpu.pixels import is_missing, rank_among
from tilepipe.backends.cpu.radix import PLACE_MASK, sort_tile
from tilepipe.backends.cpu.simd import load, lowest_bit, mask_below, nth_bit, popcount
from tilepipe.geometry.regions import Shape


@helper
def _gain(ordinals: Any, corner: int, runs: Any, move: Shape, limit: int) -> int:
    """How many more of a window's pixels sort before `limit` after it has moved to `corner`; `move` bounds its runs."""
    gain = 0
    for row in range(np.uint64(move[0]), np.uint64(move[1])):
        gain += popcount(mask_below(load(ordinals, corner + runs[row, 0], MOVE_LANES), limit) & runs[row, 1])
        gain -= popcount(mask_below(load(ordinals, corner + runs[row, 2], MOVE_LANES), limit) & runs[row, 3])
    return gain


@helper
def _members(word: int, at: Shape, tile: Any, shape: Shape, layout: Layout, is_deep: bool, is_box: bool) -> int:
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


def kernel(pixel_bytes: int, is_deep: bool, is_box: bool) -> Kernel:
    pixel = np.dtype(f"u{pixel_bytes}").type

    def tile_sort(source: Any, out: Any, selection: Selection, layout: Layout, scratch: Any) -> None:
        shape, z_shift, y_shift = selection.shape, layout.z_shift, layout.y_shift
        orders, counters, coordinates, pixels, ordinals = scratch
        buffers, values, results = (orders[0], orders[1], counters), pixels[0], pixels[1]
        zs, ys, xs = coordinates[0], coordinates[1], coordinates[2]
        to_center = selection.before[0] << z_shift | selection.before[1] << y_shift | selection.before[2]
        runs, starts = layout.runs, layout.run_starts
        along_z, along_y, along_x, whole = starts[0:2], starts[1:3], starts[2:4], starts[3:5]
        full_rank = rank_among(selection.pixels, selection)
        counts = (
            (out.shape[1] - 1) // layout.tile[0] + 1,
            (out.shape[2] - 1) // layout.tile[1] + 1,
            (out.shape[3] - 1) // layout.tile[2] + 1,
        )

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
            has_missing = present < total

            # The pivot word, the pixels before it, and the pixels present: at the start of a layer, and of a column.
            layer = column = 0, 0, _gain(ordinals, 0, runs, whole, present) if has_missing else selection.pixels
            for z in range(depth):
                for x in range(width):
                    word, below, count = column if x else layer
                    move = along_x if x else along_z if z else (0, 0)
                    for y in range(height):
                        corner = z << z_shift | y << y_shift | x
                        rank = full_rank
                        below += _gain(ordinals, corner, runs, move, word * WORD)
                        if has_missing:
                            count += _gain(ordinals, corner, runs, move, present)
                            rank = rank_among(count, selection)
                        move = along_y
                        if count == 0:
                            result = pixel(selection.sentinel)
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
                        if has_missing:
                            center_pixel = values[np.uint64(corner + to_center)]
                            if (selection.keep_holes or count == 0) and is_missing(center_pixel, selection):
                                result = center_pixel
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

    return tile_sort
