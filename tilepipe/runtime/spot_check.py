"""Compares the kernel of a traced function with the function itself, on a few of the image's windows."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilepipe.backends.choice import load_backend
from tilepipe.errors import RunError
from tilepipe.geometry.axes import WindowAxes
from tilepipe.geometry.edges import Reader, axis_modes, read_extended
from tilepipe.geometry.pixels import missing_among
from tilepipe.geometry.regions import Region, Shape
from tilepipe.graph.reference import Reference
from tilepipe.ops.missing import MissingPolicy
from tilepipe.ops.passes import Pass, Step, halo_of, is_traced, pixels_after, plan_passes, reading_modes

# Where the patches lie, as shares of the region along x and along every other axis.
_PLACES = ((0.5, 0.5), (0.3, 0.7), (0.75, 0.35), (0.15, 0.2))
_PATCH = (1, 2, 3)
_MOST_PATCH_PIXELS = 2**20


class Sample(NamedTuple):
    """A window's box as its step was given it, and the kernel's result, which is None if missing."""

    step: int
    box: NDArray[Any]
    missing: MissingPolicy
    result: Any


def steps_to_check(steps: Sequence[Step]) -> Sequence[Step]:
    """Up to the last traced one."""
    traced = [done for done, step in enumerate(steps, 1) if is_traced(step)]
    return steps[: max(traced, default=0)]


def take_samples(
    read: Reader,
    shape: Shape,
    region: Region,
    axes: WindowAxes,
    steps: Sequence[Step],
    missing: MissingPolicy,
    backend: str,
) -> list[Sample]:
    """In `region` of an image of `shape`. Runs where the kernels do."""
    samples: list[Sample] = []
    halo = axes.spread(halo_of(steps), 0)
    dtype = read(Region.at(region.start, (1,) * len(shape))).dtype
    for across, along in _PLACES:
        start = [int(length * (across if axis == axes.zyx[2] else along)) for axis, length in enumerate(region.shape)]
        tile = Region.at(start, axes.spread(_PATCH, 1)).shifted(region.start).intersect(region)
        held = tile.grow(halo, halo)
        block = axes.to_planes(read_extended(read, shape, held, reading_modes(steps, axes), dtype.type(steps[0].cval)))
        passes = plan_passes(steps, axes.pick(shape, 1), axes.pick_region(held), axes.pick_region(tile))
        for number, current in enumerate(passes):
            _, policy = pixels_after(steps[:number], dtype, missing)
            result = load_backend(backend).filter_block(block, [current], policy).copy()
            if is_traced(current.step):
                samples += _samples_of(number, current, block[0], result[0], policy)
            block = result
    return samples


def _samples_of(
    number: int, current: Pass, source: NDArray[Any], result: NDArray[Any], missing: MissingPolicy
) -> Iterator[Sample]:
    step = current.step
    nodata_after = pixels_after([step], source.dtype, missing)[1].nodata
    places = list(np.ndindex(*map(min, _PATCH, result.shape)))
    for place in places[: max(1, _MOST_PATCH_PIXELS // math.prod(step.window.shape))]:
        if any(region.intersect(Region.at(place, (1, 1, 1))).size for region in current.blanked):
            continue
        needed = Region.at(np.add(current.offset, place).tolist(), step.window.shape)
        box = read_extended(
            lambda part: source[part.slices], source.shape, needed, axis_modes(step.mode), source.dtype.type(step.cval)
        )
        is_missing = missing_among(box, missing.nodata)
        if (
            not (missing.holes == "keep" and is_missing[step.window.before])
            and not is_missing[step.window.footprint].all()
        ):
            yield Sample(number, box, missing, None if missing_among(result[place], nodata_after) else result[place])


def compare(samples: Sequence[Sample], steps: Sequence[Step]) -> None:
    """Runs where the function is."""
    for number, step in enumerate(steps):
        judged = [(each.result, *_judge(each, step)) for each in samples if each.step == number]
        if differing := [(result, expected) for result, is_right, expected in judged if is_right is False]:
            found, expected = (math.nan if each is None else each for each in differing[0])
            raise RunError(
                f"the kernel of {step.name} differs from the function on {len(differing)} of {len(judged)} sample "
                f"windows, for example {found:.9g} against {expected:.9g}; "
                "see 'Where it differs from NumPy' in docs/custom-windows.md"
            )


def _judge(sample: Sample, step: Step) -> tuple[bool | None, Any]:
    box, axes = sample.box, WindowAxes(3, (0, 1, 2))
    reference = Reference(lambda part: box[part.slices], box.shape, box.dtype, axes, [step], sample.missing)
    return reference.judge(step.window.before, sample.result)
