"""Picks pixels of an output, most of them at its seams and edges, and has the reference judge them."""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilepipe.errors import RequestError
from tilepipe.formats.layouts.fill import Fill
from tilepipe.geometry.pixels import missing_among
from tilepipe.geometry.regions import Grid, Region, Shape
from tilepipe.ops.program import ProgramFilter
from tilepipe.ops.reference import Reference
from tilepipe.planner.job import Job
from tilepipe.verification.stored import Damage, Stored, describe_tile, read_parts

DEFAULT_SAMPLES = 200
# By default, fewer samples are taken where they would take longer than this; or none, if even the fewest would.
_SECONDS, _FEWEST, _MOST_SECONDS = 15, 4, 120
# For each sample, the input's blocks around it are decoded.
_DECODED_BYTES_A_SECOND = 2e8


class Sampled(NamedTuple):
    compared: int
    undecided: int


def compare_samples(
    job: Job,
    stored: Sequence[Stored],
    fill: Fill | None,
    tiles: Grid,
    count: int | None,
    damage: Damage,
    images: int,
) -> Sampled:
    """Adds the tiles that hold a wrong pixel to `damage`, and passes over those that are there already.

    So many `images` share the default count.
    """
    for step in job.steps:
        if isinstance(step, ProgramFilter) and step.needs_cuda:
            raise RequestError(f"{step.name} is CUDA code, for which there is no independent recomputation")
    reference = Reference(job.source.read, job.source.shape, job.source.dtype, job.tiler.axes, job.steps, job.missing)
    if count is None:
        seconds = reference.seconds + job.source.decoded_chunk_bytes / _DECODED_BYTES_A_SECOND
        if _FEWEST * seconds > _MOST_SECONDS:
            raise RequestError(f"one window would take about {seconds:.0f} s; --samples N asks for some all the same")
        count = int(max(_FEWEST, min(DEFAULT_SAMPLES, _SECONDS / seconds) / images))
    arrangement = job.choice.arrangement
    nodata = job.result[1].nodata if fill is None else fill.value
    compared = undecided = 0
    seed, known = int(job.output.job[:16], 16), set(damage.tiles)
    for position in _distinct(_positions(tiles, seed), min(count, math.prod(tiles.shape))):
        number = tiles.number_at(position)
        if (0, number) in known:
            continue
        pixel, *mask = (part.flat[0] for part in read_parts(stored, Region.at(position, [1] * len(position))))
        is_missing = mask[0] == 0 if mask else missing_among(np.asarray(pixel), nodata)
        place = tuple(map(operator.add, arrangement.input_position(position, job.region.shape), job.region.start))
        is_missing = is_missing and (job.out_nodata is None or job.out_nodata.guards(place))
        is_right, expected = reference.judge(place, None if is_missing else pixel)
        compared, undecided = compared + (is_right is not None), undecided + (is_right is None)
        if is_right is False:
            found = f"{_shown(None if is_missing else pixel)} at {list(position)}, where {_shown(expected)} is right"
            damage.tiles[0, number] = f"{describe_tile(tiles, 0, number)} holds {found}"
    return Sampled(compared, undecided)


def _positions(tiles: Grid, seed: int) -> Iterator[Shape]:
    """The two far corners; and then in turn both sides of a corner of tiles, both sides of a seam, and anywhere."""
    random, last = np.random.default_rng(seed), np.array(tiles.shape) - 1
    cut = [axis for axis, count in enumerate(tiles.counts) if count > 1] or list(range(len(last)))
    yield from ((0,) * len(last), tuple(last.tolist()))
    while True:
        corner = random.integers(0, np.array(tiles.counts) + 1) * tiles.tile_shape
        seam, axis = random.integers(0, tiles.shape), random.choice(cut)
        seam[axis] = corner[axis]
        across = np.arange(len(last)) == axis
        for position in corner, corner - 1, seam, seam - across, random.integers(0, tiles.shape):
            yield tuple(np.clip(position, 0, last).tolist())


def _distinct(positions: Iterator[Shape], count: int) -> list[Shape]:
    """In order, so that those of one block are read one after another."""
    found: set[Shape] = set()
    while len(found) < count:
        found.add(next(positions))
    return sorted(found)


def _shown(pixel: Any) -> str:
    return "a missing pixel" if pixel is None else str(pixel)
