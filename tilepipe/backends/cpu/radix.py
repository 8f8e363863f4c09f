"""Sorts the pixels of a tile by key, a digit at a time, on only the bits in which its keys differ."""

from typing import Any

import numpy as np

from tilepipe.backends.cpu.compiler import helper
from tilepipe.backends.cpu.launch import MAX_DIGIT_BITS, Selection
from tilepipe.backends.cpu.pixels import is_missing, key_of
from tilepipe.backends.cpu.simd import bit_length
from tilepipe.geometry.regions import Shape

# An item is 32 bits of a pixel's key above 32 bits of its place in the tile.
PLACE_MASK = np.uint64(0xFFFFFFFF)
_HALF = np.uint64(32)


@helper
def sort_tile(
    source: Any, start: Shape, span: Shape, z_shift: int, y_shift: int, selection: Selection, values: Any, buffers: Any
) -> tuple[int, int]:
    """Copy a tile into `values` and sort its items, missing pixels last. Gives their buffer and the count present."""
    items, spare, counters = buffers
    present, absent, width = 0, span[0] * span[1] * span[2], np.uint64(span[2])
    low, high = ~np.uint64(0), np.uint64(0)
    for z in range(span[0]):
        for y in range(span[1]):
            row = np.uint64(z << z_shift | y << y_shift)
            for x in range(width):
                values[row + x] = source[start[0], start[1] + z, start[2] + y, np.uint64(start[3]) + x]
            # In vectors, on the guess that no pixel of the row is missing.
            least, greatest, gaps = low, high, 0
            for x in range(width):
                key = key_of(values[row + x], selection)
                least, greatest = min(least, key), max(greatest, key)
                items[np.uint64(present) + x] = key << _HALF | row + x
                gaps += is_missing(values[row + x], selection)
            if not gaps:
                low, high, present = least, greatest, present + span[2]
                continue
            for place in range(row, row + width):
                if is_missing(values[place], selection):
                    absent -= 1
                    items[np.uint64(absent)] = spare[np.uint64(absent)] = place
                else:
                    key = key_of(values[place], selection)
                    low, high = min(low, key), max(high, key)
                    items[np.uint64(present)] = key << _HALF | place
                    present += 1

    differing = bit_length(high - low) if present else 0
    # Clearing and summing the counters must not cost more than the items do.
    widest = max(6, min(MAX_DIGIT_BITS, bit_length(np.uint64(present))))
    base = low << _HALF
    holder = 0
    for done in range(0, differing, 32):
        if done:
            base = np.uint64(0)
            for index in range(np.uint64(present)):
                place = items[index] & PLACE_MASK
                items[index] = (key_of(values[place], selection) - low) & ~PLACE_MASK | place
        remaining = min(32, differing - done)
        passes = (remaining - 1) // widest + 1
        bits = (remaining - 1) // passes + 1
        for digit in range(passes):
            _sort_by_digit(items, spare, counters, present, base, 32 + digit * bits, bits)
            items, spare, holder = spare, items, 1 - holder
    return holder, present


@helper
def _sort_by_digit(items: Any, out: Any, counters: Any, count: int, base: Any, lowest: int, width: int) -> None:
    shift, mask = np.uint64(lowest), np.uint64((1 << width) - 1)
    for digit in range(np.uint64(1 << width)):
        counters[digit] = 0
    for index in range(np.uint64(count)):
        counters[(items[index] - base) >> shift & mask] += 1
    passed = 0
    for digit in range(np.uint64(1 << width)):
        counters[digit], passed = passed, passed + counters[digit]
    for index in range(np.uint64(count)):
        item = items[index]
        bucket = (item - base) >> shift & mask
        target = counters[bucket]
        counters[bucket] = target + 1
        out[target] = item
