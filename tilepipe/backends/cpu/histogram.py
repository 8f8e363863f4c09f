"""Column histograms for 8-bit pixels under a flat box (Perreault and Hebert 2007), at one speed for every size.

The histograms are cumulative and whole, 256 lanes of one vector, so the wanted key is the number of lanes that do not
exceed the rank. No branch depends on the pixels.
"""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.backends.cpu.compiler import Kernel, compile_kernel
from tilepipe.backends.cpu.pixels import Selection, helper, is_missing, leading_signature, rank_among
from tilepipe.backends.cpu.simd import count_below, last_lane, load, ones_from, store, widen
from tilepipe.geometry.windows import Window

_BINS = 256
_STRIPE = 1024  # results across; the histograms of a stripe stay in the second-level cache


def run_histogram(source: NDArray[Any], out: NDArray[Any], window: Window, selection: Selection) -> None:
    """`source` and `out` are unsigned views; `source` holds every window whole."""
    column_bytes = 1 if window.shape[1] < 2**8 else 2
    window_bits = 16 if window.count < 2**16 else 32
    _kernel(column_bytes, window_bits, bool(selection.nodata_mask))(source, out, selection)


@helper
def _counted(like: Any, bits: Any, selection: Selection, has_nodata: bool) -> Any:
    """The cumulative histogram of one pixel."""
    ones = ones_from(like, bits ^ selection.flip)
    return ones - ones if has_nodata and is_missing(bits, selection) else ones


@lru_cache
def _kernel(column_bytes: int, window_bits: int, has_nodata: bool) -> Kernel:
    column_count = np.dtype(f"u{column_bytes}").type

    def histogram(source: Any, out: Any, selection: Selection) -> None:
        height, width = selection.shape[1], selection.shape[2]
        # Column 0 stays empty: it is what leaves the first window of a row. The spare bytes align the vectors.
        columns = np.empty((_STRIPE + width + 1) * _BINS, column_count)
        first = -columns.ctypes.data % 64 // column_bytes
        columns = columns[np.int64(first) :]
        rank = rank_among(selection.pixels, selection)

        for layer in range(out.shape[0] * out.shape[1]):
            pixels = source[layer // out.shape[1], layer % out.shape[1]]
            results = out[layer // out.shape[1], layer % out.shape[1]]
            for x0 in range(0, results.shape[1], _STRIPE):
                span = min(_STRIPE, results.shape[1] - x0) + width - 1
                for index in range(np.uint64((span + 1) * _BINS)):
                    columns[index] = 0
                for y in range(len(pixels)):
                    for x in range(span):
                        at = np.uint64(x0 + x)
                        column = load(columns, (x + 1) * _BINS, _BINS)
                        column = column + _counted(column, pixels[y, at], selection, has_nodata)
                        if y >= height:
                            column = column - _counted(column, pixels[y - height, at], selection, has_nodata)
                        store(columns, (x + 1) * _BINS, column)
                    top = y - height + 1
                    if top < 0:
                        continue
                    total = widen(load(columns, 0, _BINS), window_bits)
                    for x in range(1, width):
                        total = total + widen(load(columns, x * _BINS, _BINS), window_bits)
                    for x in range(span - width + 1):
                        entering = widen(load(columns, (x + width) * _BINS, _BINS), window_bits)
                        total = total + entering - widen(load(columns, x * _BINS, _BINS), window_bits)
                        present = last_lane(total) if has_nodata else selection.pixels
                        if has_nodata:
                            rank = rank_among(present, selection)
                        result = np.uint64(count_below(total, rank + 1)) ^ selection.flip
                        if has_nodata:
                            own = pixels[top + selection.before[1], x0 + x + selection.before[2]]
                            if present == 0 or (selection.keep_holes and is_missing(own, selection)):
                                result = selection.marker
                        results[top, np.uint64(x0 + x)] = result

    return compile_kernel(histogram, leading_signature(np.dtype(np.uint8)))
