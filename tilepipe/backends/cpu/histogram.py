"""Column histograms for 8-bit pixels under a flat box (Perreault and Hebert 2007), at one speed for every size.

The histograms are cumulative and whole, 256 lanes of one vector, so the wanted key is the number of lanes that do not
exceed the rank. No branch depends on the pixels.
"""

from typing import Any

import numpy as np

from tilepipe.backends.cpu.compiler import Kernel, helper
from tilepipe.backends.cpu.launch import BINS, STRIPE, Selection
from tilepipe.backends.cpu.pixels import is_missing, rank_among
from tilepipe.backends.cpu.simd import count_below, last_lane, load, ones_from, store, widen


@helper
def _counted(like: Any, bits: Any, selection: Selection, has_nodata: bool) -> Any:
    """The cumulative histogram of one pixel."""
    ones = ones_from(like, bits ^ selection.flip)
    return ones - ones if has_nodata and is_missing(bits, selection) else ones


def kernel(window_bits: int, has_nodata: bool) -> Kernel:
    def histogram(source: Any, out: Any, selection: Selection, columns: Any) -> None:
        """Column 0 stays empty: it is what leaves the first window of a row."""
        height, width = selection.shape[1], selection.shape[2]
        rank = rank_among(selection.pixels, selection)

        for layer in range(out.shape[0] * out.shape[1]):
            pixels = source[layer // out.shape[1], layer % out.shape[1]]
            results = out[layer // out.shape[1], layer % out.shape[1]]
            for x0 in range(0, results.shape[1], STRIPE):
                span = min(STRIPE, results.shape[1] - x0) + width - 1
                for index in range(np.uint64((span + 1) * BINS)):
                    columns[index] = 0
                for y in range(len(pixels)):
                    for x in range(span):
                        at = np.uint64(x0 + x)
                        column = load(columns, (x + 1) * BINS, BINS)
                        column = column + _counted(column, pixels[y, at], selection, has_nodata)
                        if y >= height:
                            column = column - _counted(column, pixels[y - height, at], selection, has_nodata)
                        store(columns, (x + 1) * BINS, column)
                    top = y - height + 1
                    if top < 0:
                        continue
                    total = widen(load(columns, 0, BINS), window_bits)
                    for x in range(1, width):
                        total = total + widen(load(columns, x * BINS, BINS), window_bits)
                    for x in range(span - width + 1):
                        entering = widen(load(columns, (x + width) * BINS, BINS), window_bits)
                        total = total + entering - widen(load(columns, x * BINS, BINS), window_bits)
                        present = last_lane(total) if has_nodata else selection.pixels
                        if has_nodata:
                            rank = rank_among(present, selection)
                        result = np.uint64(count_below(total, rank + 1)) ^ selection.flip
                        if has_nodata:
                            center = pixels[top + selection.before[1], x0 + x + selection.before[2]]
                            if present == 0 or (selection.keep_holes and is_missing(center, selection)):
                                result = selection.sentinel
                        results[top, np.uint64(x0 + x)] = result

    return histogram
