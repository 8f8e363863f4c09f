"""The classes of each window, from histograms that slide down the columns (after Huang, Yang and Tang 1979).

Sorting a tile numbers the values that occur in it, so any type has few bins where it has few classes. Neighbouring
columns' counts of a class lie side by side: no update waits for the one before, and vectors find the fullest bins.
"""

from typing import Any

import numpy as np

from tilepipe.backends.algorithms import COUNTING_TILES
from tilepipe.backends.cpu.compiler import Kernel, helper
from tilepipe.backends.cpu.launch import Selection
from tilepipe.backends.cpu.radix import PLACE_MASK, sort_tile
from tilepipe.backends.cpu.simd import load, lowest_bit, mask_below, on_stack, store, where_below
from tilepipe.geometry.regions import Shape

LANES = COUNTING_TILES["cpu"][0][2]


@helper
def _number_classes(items: Any, present: int, total: int, values: Any, zero: Any, bins: Any, names: Any) -> int:
    """Give each place the start of its class's counts, and each class its pixel. Class 0 is for missing pixels.

    The bits `zero` count as +0.
    """
    classes, last = 0, np.uint64(0)
    for index in range(np.uint64(present)):
        place = items[index] & PLACE_MASK
        bits = np.uint64(values[place])
        if bits == zero:
            bits = np.uint64(0)
        classes += (bits != last) | (index == 0)
        bins[place], names[np.uint64(classes)], last = classes * LANES, bits, bits
    for index in range(np.uint64(present), np.uint64(total)):
        bins[items[index] & PLACE_MASK] = 0
    return classes


@helper
def _count(counts: Any, bins: Any, place: int, change: int) -> None:
    for lane in range(np.uint64(LANES)):
        counts[bins[np.uint64(place) + lane] + lane] += change


@helper
def _write_commonest(counts: Any, classes: int, names: Any, winners: Any, out: Any, place: Shape, width: int) -> None:
    most = winner = number = load(winners, 0, LANES) - load(winners, 0, LANES)
    for each in range(1, classes + 1):
        count, number = load(counts, each * LANES, LANES), number + 1
        winner, most = where_below(most, count, number, winner), where_below(most, count, count, most)
    store(winners, 0, winner)
    for x in range(np.uint64(width)):
        out[place[0], place[1], place[2], np.uint64(place[3]) + x] = names[winners[x]]


@helper
def _write_lists(
    counts: Any,
    classes: int,
    names: Any,
    lengths: Any,
    outs: Any,
    place: Shape,
    width: int,
    negative_zero: Any,
    has_values: bool,
) -> None:
    """-0 and +0 share an entry, which has the sign of the first."""
    plane, z, top, left = np.uint64(place[0]), np.uint64(place[1]), np.uint64(place[2]), np.uint64(place[3])
    store(lengths, 0, load(lengths, 0, LANES) - load(lengths, 0, LANES))
    for each in range(np.uint64(1), np.uint64(classes + 1)):
        first = each * np.uint64(LANES)
        lanes = ~np.uint64(mask_below(load(counts, first, LANES), 1)) & np.uint64((1 << width) - 1)
        is_second_zero = negative_zero != 0 and names[each] == 0 and names[each - np.uint64(1)] == negative_zero
        while lanes:
            x, lanes = np.uint64(lowest_bit(lanes)), lanes & (lanes - np.uint64(1))
            if is_second_zero and counts[first + x - np.uint64(LANES)]:
                outs[0][plane, z, top + lengths[x], left + x] += counts[first + x]
                continue
            lengths[x] += 1
            outs[0][plane, z, top + lengths[x], left + x] = counts[first + x]
            if has_values:
                outs[1][plane, z, top + lengths[x], left + x] = names[each]
    for lane in range(np.uint64(width)):
        outs[0][plane, z, top, left + lane] = lengths[lane]


def kernel(has_lists: bool, has_values: bool) -> Kernel:
    def count_classes(
        source: Any, outs: Any, rows: int, selection: Selection, tile: Shape, offsets: Any, scratch: Any
    ) -> None:
        (tile_rows, z_shift, y_shift), (whole, entering, leaving), shape = tile, offsets, selection.shape
        orders, counters, values, names, bins, counts = scratch
        buffers, by_lane = (orders[0], orders[1], counters), on_stack((LANES,), np.uint16)
        negative_zero = selection.flip if selection.negative_flip else np.uint64(0)
        planes, depth, all_rows, columns = outs[0].shape if has_lists else outs[1].shape
        for layer in range(planes * depth):
            plane, z = layer // depth, layer % depth
            for y0 in range(0, all_rows // rows, tile_rows):
                for x0 in range(0, columns, LANES):
                    height, width = min(tile_rows, all_rows // rows - y0), min(LANES, columns - x0)
                    span = shape[0], height + shape[1] - 1, width + shape[2] - 1
                    start = plane, z, y0, x0
                    holder, present = sort_tile(source, start, span, z_shift, y_shift, selection, values, buffers)
                    items, total = buffers[1] if holder else buffers[0], span[0] * span[1] * span[2]
                    classes = _number_classes(
                        items, present, total, values, np.uint64(0) if has_lists else negative_zero, bins, names
                    )
                    # Lanes past `width` count an earlier tile's classes, within bounds and to no effect.
                    for index in range(np.uint64((classes + 1) * LANES)):
                        counts[index] = 0
                    for offset in whole:
                        _count(counts, bins, offset, 1)
                    for y in range(height):
                        for move in range(len(entering) if y else 0):
                            new, old = (y << y_shift) + entering[move], (y << y_shift) + leaving[move]
                            # Inside a map's regions nothing changes.
                            if mask_below(load(bins, new, LANES) - load(bins, old, LANES), 1) != 2**LANES - 1:
                                _count(counts, bins, new, 1)
                                _count(counts, bins, old, -1)
                        place = plane, z, (y0 + y) * rows, x0
                        if has_lists:
                            _write_lists(counts, classes, names, by_lane, outs, place, width, negative_zero, has_values)
                        else:
                            _write_commonest(counts, classes, names, by_lane, outs[1], place, width)

    return count_classes
