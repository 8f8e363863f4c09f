"""Which algorithm filters which window. docs/performance.md has the measurements behind the crossovers."""

import math
from typing import Any

import numpy as np

from tilepipe.geometry.windows import Window

NETWORK = "selection network"
TILE_SORT = "tile sort"
WIDE_TILE_SORT = "tile sort in global memory"
HISTOGRAM = "column histograms"
PIVOT = "sliding pivot"

# The most pixels in a window for which a network is fastest, by back end and bytes a pixel.
_NETWORK_LIMITS = {
    "cpu": {1: 169, 2: 169, 4: 169, 8: 81},  # one Zen 5 core; past these the compile time, too, grows out of hand
    "cuda": {1: 169, 2: 169, 4: 121, 8: 49},  # H100; past these the registers spill
}
# A network's block stages the box around its windows, so a long or sparse window costs more than its pixels say.
_NETWORK_MAX_SIDE = 33
_NETWORK_MAX_BOX = 400


def suits_network(backend: str, window: Window, dtype: np.dtype[Any]) -> bool:
    return (
        window.count <= _NETWORK_LIMITS[backend][dtype.itemsize]
        and max(window.shape) <= _NETWORK_MAX_SIDE
        and math.prod(window.shape) <= _NETWORK_MAX_BOX
    )


def cpu_algorithm(window: Window, dtype: np.dtype[Any]) -> str:
    return NETWORK if suits_network("cpu", window, dtype) else cpu_general_algorithm(window, dtype)


def cpu_general_algorithm(window: Window, dtype: np.dtype[Any]) -> str:
    """The choice among those that can leave out missing pixels, which a network cannot."""
    return HISTOGRAM if dtype.itemsize == 1 and window.is_box and window.shape[0] == 1 else TILE_SORT
