"""Tile sort on a CPU: any window, any rank, with or without missing pixels.

Sort the pixels under a tile of windows once, and cut the sorted order into words of 64. A window that moves by one
pixel keeps a pivot word and the count of its pixels that sort before that word, updated from those that enter and
leave (Weiss 2025, "Fast Isotropic Median Filtering"). From the pivot it walks word by word to the wanted rank;
a few vector comparisons of the sorted pixels' coordinates tell which of a word's 64 lie in the window. The windows of
a row step down together, so that their counts are updated a vector at a time, and they walk in turns, with no branch to
mispredict.
"""

from typing import Any

import numpy as np

from tilepipe.backends.cpu.compiler import Kernel, helper
from tilepipe.backends.cpu.launch import MOVE_LANES, WORD, Layout, Selection
from tilepipe.backends.cpu.pixels import is_missing, rank_among
from tilepipe.backends.cpu.radix import PLACE_MASK, sort_tile
from tilepipe.backends.cpu.simd import load, lowest_bit, mask_below, nth_bit, popcount, store, where_below, widen
from tilepipe.geometry.regions import Shape

# Fewer windows than this gain nothing by moving together.
_LEAST_TOGETHER = 4


@helper
def _gain(ordinals: Any, corner: int, runs: Any, move: Shape, limit: int) -> int:
    """How many more of a window's pixels sort before `limit` after it has moved to `corner`; `move` bounds its runs."""
    gain = 0
    for row in range(np.uint64(move[0]), np.uint64(move[1])):
        gain += popcount(mask_below(load(ordinals, corner + runs[row, 0], MOVE_LANES), limit) & runs[row, 1])
        gain -= popcount(mask_below(load(ordinals, corner + runs[row, 2], MOVE_LANES), limit) & runs[row, 3])
    return gain


@helper
def _step_down(ordinals: Any, row: int, width: int, moves: Any, limits: Any, counts: Any) -> None:
    """As `_gain`, added to the `counts` of all windows of a row, each with its own limit."""
    for x in range(0, width, MOVE_LANES):
        limit, count = load(limits, x, MOVE_LANES), load(counts, x, MOVE_LANES)
        zero = limit - limit
        for move in range(np.uint64(len(moves))):
            count = count + where_below(load(ordinals, row + x + moves[move, 0], MOVE_LANES), limit, zero + 1, zero)
            count = count - where_below(load(ordinals, row + x + moves[move, 1], MOVE_LANES), limit, zero + 1, zero)
        store(counts, x, count)


@helper
def _members(first: int, at: Shape, tile: Any, shape: Shape, layout: Layout, form: tuple[bool, ...]) -> int:
    """Which pixels of the sorted word from `first` lie in the window whose corner is `at`."""
    (items, zs, ys, xs), (is_deep, is_box, is_circle) = tile, form
    mask = mask_below(load(ys, first, WORD) - at[1], shape[1]) & mask_below(load(xs, first, WORD) - at[2], shape[2])
    if is_deep:
        mask &= mask_below(load(zs, first, WORD) - at[0], shape[0])
    if is_circle:
        dy = widen(load(ys, first, WORD), 16) * 2 - (2 * at[1] + shape[1] - 1)
        dx = widen(load(xs, first, WORD), 16) * 2 - (2 * at[2] + shape[2] - 1)
        mask &= mask_below(dy * dy + dx * dx, layout.circle)
    elif not is_box:
        corner = at[0] << layout.z_shift | at[1] << layout.y_shift | at[2]
        waiting, mask = mask, 0
        while waiting:
            bit = lowest_bit(waiting)
            waiting &= waiting - 1
            place = np.int64(items[np.uint64(first + bit)] & PLACE_MASK)
            mask |= np.int64(layout.footprint[np.uint64(place - corner)]) << bit
    return int(mask)


@helper
def _walk_in_turns(
    row: Shape,
    counted: Any,
    noted: Any,
    has_missing: bool,
    tile: Any,
    shape: Shape,
    layout: Layout,
    form: tuple[bool, ...],
) -> int:
    """Each window of a row looks at one word in a turn, until few are left. Lists those, and gives their number."""
    (z, y, width), left = row, 0
    limits, belows, presents, ranks, masks, walking = counted[0], counted[1], counted[3], noted[0], noted[1], noted[2]
    for start in range(0, width, 64):
        # Bits in a register: a list's stores would hold up the loads that follow them.
        waiting = ~(-2 << min(64, width - start) - 1)
        for bit in range(min(64, width - start) if has_missing else 0):
            waiting ^= int(presents[start + bit] == 0) << bit
        while popcount(waiting) >= _LEAST_TOGETHER:
            turns, waiting = waiting, 0
            while turns:
                bit = lowest_bit(turns)
                turns &= turns - 1
                at = np.uint64(start + bit)
                skip = ranks[at] - belows[at]
                back = skip >> 63
                first = limits[at] + (back & -WORD)
                masks[at] = mask = _members(first, (z, y, start + bit), tile, shape, layout, form)
                inside = popcount(mask)
                skip += inside & back
                on = (inside - 1 - skip) >> 63
                limits[at], belows[at] = first + (on & WORD), ranks[at] - skip + (on & inside)
                waiting |= int(np.uint64(skip) >= np.uint64(inside)) << bit
        while waiting:
            walking[left] = start + lowest_bit(waiting)
            waiting &= waiting - 1
            left += 1
    return left


def kernel(pixel_bytes: int, is_deep: bool, is_box: bool, is_circle: bool) -> Kernel:
    pixel = np.dtype(f"u{pixel_bytes}").type

    def tile_sort(source: Any, out: Any, selection: Selection, layout: Layout, scratch: Any) -> None:
        form = is_deep, is_box, is_circle
        shape, z_shift, y_shift = selection.shape, layout.z_shift, layout.y_shift
        orders, counters, coordinates, values, ordinals, counted, noted = scratch
        # For each window of a row: where its pivot word begins and its pixels before that, the same for the missing
        # pixels, its rank, and its members in the pivot word. And the windows that are still walking.
        limits, belows, ends, presents = counted[0], counted[1], counted[2], counted[3]
        ranks, masks, walking = noted[0], noted[1], noted[2]
        buffers = (orders[0], orders[1], counters)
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

            for x in range(width):
                ends[x], presents[x], ranks[x] = present, selection.pixels, full_rank

            # The pivot word, the pixels before it, and the pixels present, at the start of a layer.
            layer = 0, 0, _gain(ordinals, 0, runs, whole, present) if has_missing else selection.pixels
            for z in range(depth):
                word, below, count = layer
                for y in range(height):
                    row, left = z << z_shift | y << y_shift, width
                    are_together = y > 0 and width >= _LEAST_TOGETHER
                    if are_together:
                        _step_down(ordinals, row, width, layout.step_down, limits, belows)
                        if has_missing:
                            _step_down(ordinals, row, width, layout.step_down, ends, presents)
                            for x in range(width):
                                ranks[x] = rank_among(int(presents[x]), selection)
                        left = _walk_in_turns((z, y, width), counted, noted, has_missing, tile, shape, layout, form)

                    for turn in range(left):
                        x = int(walking[turn]) if are_together else turn
                        at = np.uint64(x)
                        if y:
                            word, below, count = int(limits[at]) // WORD, int(belows[at]), int(presents[at])
                        if not are_together:
                            move = along_y if y else along_x if x else along_z if z else (0, 0)
                            below += _gain(ordinals, row | x, runs, move, word * WORD)
                            if has_missing:
                                count += _gain(ordinals, row | x, runs, move, present)
                                presents[at], ranks[at] = count, rank_among(count, selection)
                        if count:
                            rank = ranks[at]
                            direction = -1 if below > rank else 1
                            word -= below > rank
                            # This ends for any pixels: the words hold each place once, and the rank is below `count`.
                            while True:
                                # Stored here: on AVX2, LLVM carries a mask out of a loop one lane at a time.
                                masks[at] = mask = _members(word * WORD, (z, y, x), tile, shape, layout, form)
                                inside = popcount(mask)
                                below -= inside if direction < 0 else 0
                                if np.uint64(rank - below) < np.uint64(inside):
                                    break
                                below += inside if direction > 0 else 0
                                word += direction
                        limits[at], belows[at] = word * WORD, below
                        if x == 0 and y == 0:
                            layer = word, below, count

                    for x in range(width):
                        at = np.uint64(x)
                        is_empty, result = has_missing and presents[at] == 0, pixel(selection.sentinel)
                        if not is_empty:
                            chosen = np.uint64(limits[at] + nth_bit(masks[at], ranks[at] - belows[at]))
                            result = values[items[chosen] & PLACE_MASK]
                        if has_missing:
                            center_pixel = values[np.uint64(row + to_center) + at]
                            if (selection.keep_holes or is_empty) and is_missing(center_pixel, selection):
                                result = center_pixel
                        out[plane, z0 + z, y0 + y, np.uint64(x0) + at] = result

    return tile_sort
