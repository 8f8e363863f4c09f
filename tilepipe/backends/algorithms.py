"""Which algorithm filters which window."""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np

from tilepipe.backends.networks import build_network
from tilepipe.geometry.regions import Shape
from tilepipe.geometry.windows import MAX_SIDE, Window
from tilepipe.ops.rank import RankRule

NETWORK = "selection network"
TILE_SORT = "tile sort"
WIDE_TILE_SORT = "tile sort in global memory"
HISTOGRAM = "column histograms"
BISECTION = "bisection"
SORTED_LINE = "sorted lines"
PATCH_WALK = "patch walk"
PIVOT = "sliding pivot"
SCANS = "prefix and suffix scans"
SEPARABLE = "one pass an axis"
CHORDS = "chords"
SLIDING_HISTOGRAM = "sliding histograms"
SORTED_RUNS = "runs in a sorted tile"
LOOPS = "loops over the window"
POINTWISE = "pixel by pixel"

# The most pixels in a window for which a network is fastest, by bytes a pixel: on one Zen 5 core, and on an H200.
# For a footprint the alternative is slower, and on a GPU a box of several layers shares more in a tile sort.
_NETWORK_LIMITS = {
    ("cpu", "box"): {1: 225, 2: 225, 4: 169, 8: 81},
    ("cpu", "deep box"): {1: 225, 2: 225, 4: 169, 8: 81},
    ("cpu", "footprint"): {1: 225, 2: 225, 4: 225, 8: 121},
    ("cuda", "box"): {1: 169, 2: 169, 4: 121, 8: 49},
    ("cuda", "deep box"): {1: 100, 2: 100, 4: 64, 8: 36},
    ("cuda", "footprint"): {1: 260, 2: 260, 4: 200, 8: 121},
}
# A network's block stages the box around its windows, so a long or sparse window costs more than its pixels say.
_NETWORK_MAX_SIDE = 33
_NETWORK_MAX_BOX = 400
# Compiling takes about a second for each 2,500 comparisons, or 1,000 of eight bytes.
_NETWORK_MAX_COMPARISONS = {1: 12_000, 2: 12_000, 4: 11_000, 8: 5_000}
# Up to this count a network serves windows with any number of missing pixels; beyond it, with up to a share of them.
MOST_WITH_ANY_MISSING = 49
_MISSING_SHARE = 0.2
# Of a line across the rows, up to which keeping it sorted beats a tile sort.
_MOST_LINE_BYTES = 1500
# Sorting pays while a footprint's box holds at most this many times its pixels to the power 1.5.
_SPARSE_FROM = {"cpu": 0.4, "cuda": 3.0}
# The least tiles in which each back end counts classes, and the most pixels under one. A CPU's counts and classes have
# 16 bits, and each pixel may be a class of its own. On a GPU the tile must fit the least shared memory of any card.
COUNTING_TILES = {"cpu": [(1, 16, 32)], "cuda": [(8, 8, 8), (1, 16, 16)]}
MOST_COUNTED = {"cpu": 2**16 - 1, "cuda": 7000}


def network_block(
    backend: str, window: Window, rank: int, dtype: np.dtype[Any], blocks: Iterable[Shape], budget_share: float
) -> Shape | None:
    """The first of `blocks` whose network compiles in its share of the time; None if another algorithm is better."""
    kind = "footprint" if not window.is_box else "deep box" if window.shape[0] > 1 else "box"
    if window.count > _NETWORK_LIMITS[backend, kind][dtype.itemsize]:
        return None
    if max(window.shape) > _NETWORK_MAX_SIDE or math.prod(window.shape) > _NETWORK_MAX_BOX:
        return None
    most = _NETWORK_MAX_COMPARISONS[dtype.itemsize] * budget_share
    return next((block for block in blocks if build_network(window, rank, block).comparisons <= most), None)


def compile_share(window: Window, even: str) -> float:
    """The mean of an even window's middles takes two networks, which share the time; each also has a fixed cost."""
    return 0.3 if even == "mean" and window.count % 2 == 0 else 1.0


def is_sparse(backend: str, window: Window) -> bool:
    return window.count < 2**16 and bool(math.prod(window.shape) > _SPARSE_FROM[backend] * window.count**1.5)


def can_count(window: Window, backend: str) -> bool:
    """Whether the back end has a kernel that counts the window's classes."""
    spans = (np.add(tile, window.shape) - 1 for tile in COUNTING_TILES[backend])
    return bool(min(map(math.prod, spans)) <= MOST_COUNTED[backend])


@lru_cache(maxsize=256)
def cpu_network_rows(window: Window, rank: int, dtype: np.dtype[Any], budget_share: float) -> int | None:
    """The height of a CPU network's block, whose width is one vector; None if another algorithm is better."""
    blocks = [(1, rows, 1) for rows in _block_heights(window)]
    block = network_block("cpu", window, rank, dtype, blocks, budget_share)
    return None if block is None else block[1]


@lru_cache(maxsize=256)
def cpu_gap_network(window: Window, rule: RankRule, dtype: np.dtype[Any]) -> tuple[int, Shape] | None:
    """For windows with missing pixels: a block's height, and the rank for each count of them that it serves, from 0."""
    count = window.count
    served = count if count <= MOST_WITH_ANY_MISSING else int(count * _MISSING_SHARE) + 1
    ranks = tuple(rule.among(count - absent) for absent in range(served))
    for rows in _block_heights(window):
        network = build_network(window, ranks[0], (1, rows, 1), ranks[0] - ranks[-1])
        if network.comparisons <= _NETWORK_MAX_COMPARISONS[dtype.itemsize]:
            return rows, ranks
    return None


def _block_heights(window: Window) -> list[int]:
    height = window.shape[1]
    most = height if height <= 2 else 4 if height < 5 or window.count <= 25 else 8
    return [rows for rows in (8, 4, 2, 1) if rows <= most]


def cpu_general_algorithm(window: Window, dtype: np.dtype[Any]) -> str:
    """The choice among those that can leave out any number of missing pixels."""
    if dtype.itemsize == 1 and window.is_box and window.shape[0] == 1 and max(window.shape) <= MAX_SIDE:
        return HISTOGRAM
    if window.is_box and window.count in window.shape[:2] and window.count * dtype.itemsize <= _MOST_LINE_BYTES:
        return SORTED_LINE
    return BISECTION if is_sparse("cpu", window) else TILE_SORT
