"""The tiles of the CPU's kernels, and the memory that they take. Planning uses this without loading Numba."""

import math
from typing import Any

import numpy as np

from tilepipe.backends import algorithms
from tilepipe.backends.programs.lowering import stages_of
from tilepipe.backends.programs.runner import piece_bytes
from tilepipe.backends.programs.stages import Chords, Classes, Commonest, Ranking, Stages, Stencil
from tilepipe.geometry.regions import Shape, round_up
from tilepipe.geometry.windows import Window
from tilepipe.ops.passes import Step
from tilepipe.ops.rank import RankFilter

STENCIL_TILE = (1, 64, 256)
CHORD_LANES = 64
# For each pixel under a tile: two items, a class's counts and name, and a value and a bin in rows that are padded.
_COUNTING_BYTES, _COUNTING_ROWS = 136, 128
_MOST_LIST_BYTES = 2**25  # of which most windows touch a small part


def largest_tile(window: Window) -> Shape:
    """Larger tiles sort less halo for each result, but dilute a window's pixels and so lengthen the walks."""
    moving = max(1, sum(side > 1 for side in window.shape))
    least, factor = {1: (256, 2.0), 2: (48, 2.0), 3: (12, 1.5)}[moving]
    tile = [1 if side == 1 else min(max(least, int(factor * side)), max(256, side // 2)) for side in window.shape]
    if moving == 3 and window.count > 2**18:
        tile = [min(length, 64) for length in tile]
    # Coordinates of one byte are worth a somewhat smaller tile.
    if moving == 2 and max(window.shape) <= 150:
        tile = [min(length, 256 - side) for length, side in zip(tile, window.shape, strict=True)]
    return tuple(tile) if max(tile) > 1 else (1, 1, least)


def stencil_span(stencil: Stencil) -> Shape:
    """Rows hold whole vectors."""
    depth, height, width = stencil.span(STENCIL_TILE)
    return depth, height, round_up(width, 32)


def chords_span(window: Window) -> Shape:
    """Rows hold whole vectors, wherever a run begins."""
    depth, height, width = (tile + side - 1 for tile, side in zip(STENCIL_TILE, window.shape, strict=True))
    return depth, height, round_up(width, CHORD_LANES) + CHORD_LANES


def counting_span(window: Window) -> Shape:
    """Of a tile as high as a deep window leaves room for."""
    (depth, height, width), ((_, _, lanes),) = window.shape, algorithms.COUNTING_TILES["cpu"]
    fitting = algorithms.MOST_COUNTED["cpu"] // (depth * (lanes + width - 1))
    return depth, min(fitting, _COUNTING_ROWS + height - 1), lanes + width - 1


def piece_pixels(stages: Stages) -> int:
    """What passes between a program's stages then stays in the cache. Rank kernels have more to set up."""
    pixels = 2**20 if any(isinstance(field, Ranking) for field in stages.fields) else 2**18
    return min(pixels, _MOST_LIST_BYTES // max(1, stages.list_bytes))


def scratch_bytes(step: Step, dtype: np.dtype[Any], shape: Shape) -> int:
    """What one thread allocates for itself while it makes a result of `shape` from pixels of `dtype`."""
    if isinstance(step, RankFilter):
        return _rank_scratch_bytes(step.window, dtype)
    stages = stages_of(step.program, "cpu")
    kernels = [
        *(_rank_scratch_bytes(field.step.window, dtype) for field in stages.fields if isinstance(field, Ranking)),
        *(kernel.staged_bytes(STENCIL_TILE) for kernel in stages.kernels if isinstance(kernel, Stencil)),
        *(
            math.prod(chords_span(each.window)) * each.dtype.itemsize
            for each in stages.fields
            if isinstance(each, Chords)
        ),
        *(
            math.prod(counting_span(each.window)) * _COUNTING_BYTES
            for each in stages.fields
            if isinstance(each, Commonest | Classes)
        ),
    ]
    return max(kernels, default=0) + piece_bytes(stages, shape, step.window.shape, piece_pixels(stages))


def _rank_scratch_bytes(window: Window, dtype: np.dtype[Any]) -> int:
    if algorithms.cpu_general_algorithm(window, dtype) != algorithms.TILE_SORT:
        return 64 * window.count * dtype.itemsize if not window.is_box else 2**20
    span = [tile + side - 1 for tile, side in zip(largest_tile(window), window.shape, strict=True)]
    padded = span[0] << (span[1] - 1).bit_length() + (span[2] - 1).bit_length()
    # Two buffers of items and three coordinates; values and ordinals by place; the tables of the moves.
    return 22 * math.prod(span) + (dtype.itemsize + 4) * padded + 64 * window.count
