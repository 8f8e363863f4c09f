"""Picks evenly spaced pixels from a plane of any size, decoding a bounded part of it."""

import itertools
import math
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import dask.threaded
import numpy as np
from numpy.typing import NDArray

from tilepipe.formats.source import Source
from tilepipe.geometry.pixels import missing_among
from tilepipe.geometry.regions import Region, Shape, ceil_div
from tilepipe.values import Number

MOST_DECODED_PIXELS = 2**30
_MOST_READS = 2**14
# Small blocks are read several at a time, where the picks lie in all of them.
_LEAST_READ_SIDE = 256
_MOST_BYTES_AT_ONCE, _MOST_THREADS = 2**29, 8

Positions = NDArray[np.int64]


class Picks(NamedTuple):
    """Along y or x: the pixel for each place of the picture, and the side of the blocks that are read as one."""

    positions: Positions
    block: int

    @property
    def blocks(self) -> Positions:
        return np.unique(self.positions // self.block)

    def coarser(self) -> "Picks":
        """Neighbouring places share a pixel, so that they fall into about half as many blocks."""
        distinct, places = np.unique(self.positions, return_inverse=True)
        return self._replace(positions=distinct[places // 2 * 2])


def picks_for(
    source: Source, axes: Shape, start: tuple[float, ...], stop: tuple[float, ...], shape: Shape
) -> list[Picks]:
    """For a picture of `shape`, of the part from `start` to `stop`. All are along the y and x in `axes`."""
    picks = []
    for axis, first, last, count in zip(axes, start, stop, shape, strict=True):
        step, block = (last - first) / count, source.chunk_shape[axis]
        positions = (first + step * (np.arange(count) + 0.5)).astype(np.int64).clip(0, source.shape[axis] - 1)
        if source.is_raw and axis == axes[1]:
            block = max(block, 2**16)
        elif step <= block < _LEAST_READ_SIDE:
            block *= ceil_div(_LEAST_READ_SIDE, block)
        picks.append(Picks(positions, min(block, source.shape[axis])))
    return picks


def decoded_pixels(source: Source, axes: Shape, picks: list[Picks]) -> int:
    others = math.prod(side for axis, side in enumerate(source.chunk_shape) if axis not in axes)
    return others * math.prod(len(each.blocks) * each.block for each in picks)


def within_budget(source: Source, axes: Shape, picks: list[Picks]) -> list[Picks]:
    picks = list(picks)
    while True:
        counts = [len(each.blocks) for each in picks]
        if max(counts) == 1 or (
            decoded_pixels(source, axes, picks) <= MOST_DECODED_PIXELS and counts[0] * counts[1] <= _MOST_READS
        ):
            return picks
        busier = counts.index(max(counts))
        picks[busier] = picks[busier].coarser()


def sample(
    source: Source, axes: Shape, picks: list[Picks], planes: Mapping[int, range], nodata: Number | None
) -> NDArray[np.float64]:
    """With the axes (plane, y, x), and NaN for missing pixels. `planes` has a range for each other axis."""
    rows, columns = (each.positions for each in picks)
    values = np.empty((math.prod(map(len, planes.values())), len(rows), len(columns)))

    def read(*blocks: int) -> None:
        places = [
            np.flatnonzero(each.positions // each.block == block) for each, block in zip(picks, blocks, strict=True)
        ]
        y, x = rows[places[0]], columns[places[1]]
        spans = {**planes, axes[0]: range(y[0], y[-1] + 1), axes[1]: range(x[0], x[-1] + 1)}
        region = Region(*zip(*((span.start, span.stop) for _, span in sorted(spans.items())), strict=True))
        pixels = np.moveaxis(source.read(region), axes, (-2, -1))[..., y[:, None] - y[0], x - x[0]]
        pixels = pixels.reshape(len(values), len(y), len(x))
        values[:, places[0][:, None], places[1]] = np.where(missing_among(pixels, nodata), np.nan, pixels.astype(float))

    tasks = {f"read-{y}-{x}": (partial(read, y, x),) for y, x in itertools.product(*(each.blocks for each in picks))}
    threads = max(1, min(_MOST_THREADS, _MOST_BYTES_AT_ONCE // max(1, 3 * source.decoded_chunk_bytes)))
    dask.threaded.get(tasks, list(tasks), num_workers=threads)
    return values
