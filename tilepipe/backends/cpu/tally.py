"""Histograms of the columns of an array, for reductions whose values do not fit in memory at once."""

from typing import Any

import numpy as np

from tilepipe.backends.cpu.compiler import Kernel

# Columns whose histograms stay in the cache together.
_COLUMNS = 128


def kernel() -> Kernel:
    def tally(keys: Any, present: Any, lows: Any, shift: Any, counts: Any) -> None:
        bins = np.uint64(counts.shape[1])
        for first in range(0, keys.shape[3], _COLUMNS):
            for row in range(np.uint64(keys.shape[2])):
                for column in range(np.uint64(first), np.uint64(min(first + _COLUMNS, keys.shape[3]))):
                    key, low = np.uint64(keys[0, 0, row, column]), np.uint64(lows[column])
                    place = (key - low) >> shift
                    # With no branch, which would often be mispredicted.
                    is_counted = (key >= low) & (place < bins) & (present[0, 0, row, column] != 0)
                    counts[column, min(place, bins - np.uint64(1))] += is_counted

    return tally
