"""Compares the kernel of a traced function with the function itself, on a few of the image's windows."""

import contextlib
import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilepipe.backends.choice import load_backend
from tilepipe.errors import RunError
from tilepipe.expressions.conversions import working_float
from tilepipe.filters.chain import Pass, Step, halo_of, pixels_after, plan_passes
from tilepipe.filters.missing import MissingPolicy
from tilepipe.filters.program import ProgramFilter
from tilepipe.geometry.axes import WindowAxes
from tilepipe.geometry.edges import Reader, read_extended
from tilepipe.geometry.regions import Region, Shape

# Where the patches lie, as shares of the image along x and along every other axis.
_PLACES = ((0.5, 0.5), (0.3, 0.7), (0.75, 0.35), (0.15, 0.2))
_PATCH = (1, 2, 3)
_MOST_PATCH_PIXELS = 2**20
_TOLERANCE = 1e-4
_log = logging.getLogger("tilepipe")


class Sample(NamedTuple):
    """A window's box in the working float, and the kernel's result. NaN marks what is missing in both."""

    step: int
    box: NDArray[Any]
    result: float


def steps_to_check(steps: Sequence[Step]) -> Sequence[Step]:
    """Up to the last traced one."""
    traced = [done for done, step in enumerate(steps, 1) if isinstance(step, ProgramFilter) and step.original]
    return steps[: max(traced, default=0)]


def take_samples(
    read: Reader, shape: Shape, axes: WindowAxes, steps: Sequence[Step], missing: MissingPolicy, backend: str
) -> list[Sample]:
    """Runs where the kernels do."""
    samples: list[Sample] = []
    halo = axes.spread(halo_of(steps), 0)
    dtype = read(Region.whole((1,) * len(shape))).dtype
    for across, along in _PLACES:
        start = [int(length * (across if axis == axes.zyx[2] else along)) for axis, length in enumerate(shape)]
        tile = Region.at(start, axes.spread(_PATCH, 1)).intersect(Region.whole(shape))
        held = tile.grow(halo, halo)
        block = axes.to_planes(read_extended(read, shape, held, steps[0].mode, dtype.type(steps[0].cval)))
        passes = plan_passes(steps, axes.pick(shape, 1), axes.pick_region(held), axes.pick_region(tile))
        for number, current in enumerate(passes):
            _, policy = pixels_after(steps[:number], dtype, missing)
            result = load_backend(backend).filter_block(block, [current], policy).copy()
            if isinstance(current.step, ProgramFilter):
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
        raw = read_extended(
            lambda part: source[part.slices], source.shape, needed, step.mode, source.dtype.type(step.cval)
        )
        box = raw.astype(working_float(raw.dtype))
        box[raw == missing.nodata] = np.nan
        is_kept_hole = missing.holes == "keep" and np.isnan(box[step.window.before])
        if not is_kept_hole and not np.isnan(box[step.window.footprint]).all():
            yield Sample(number, box, np.nan if result[place] == nodata_after else float(result[place]))


def compare(samples: Sequence[Sample], steps: Sequence[Step]) -> None:
    """Runs where the function is. A few results may differ, since rounding can tip a comparison."""
    for number, step in enumerate(steps):
        if not isinstance(step, ProgramFilter) or step.original is None:
            continue
        rows = [row for sample in samples if sample.step == number and (row := _results(step, sample))]
        if not rows:
            continue
        kernel, exact, rounded = np.array(rows).T
        is_off = ~_agrees(kernel, exact, rounded, step)
        if not is_off.any():
            continue
        finding = (
            f"the kernel of {step.name} differs from the function on {is_off.sum()} of {len(rows)} sample windows, "
            f"for example {kernel[is_off][0]:.9g} against {exact[is_off][0]:.9g}"
        )
        if 4 * is_off.sum() > len(rows):
            raise RunError(f"{finding}; it may test an array's type, or depend on rounding: try window.astype(float)")
        _log.warning("note: %s; rounding may decide a comparison in it", finding)


def _results(step: ProgramFilter, sample: Sample) -> list[float] | None:
    """The kernel's, and NumPy's in float64 and in the working float. None if NumPy raises, as for an empty maximum."""
    assert step.original is not None
    window = sample.box.ravel()[step.original.positions]
    with contextlib.suppress(ArithmeticError, LookupError, ValueError), warnings.catch_warnings(action="ignore"):
        own = [step.original.function(np.array(window, dtype)) for dtype in (np.float64, window.dtype)]
        return [sample.result, *(float(np.asarray(each).item()) for each in own)]
    return None


def _agrees(kernel: NDArray[Any], exact: NDArray[Any], rounded: NDArray[Any], step: ProgramFilter) -> NDArray[Any]:
    dtype = step.dtype
    if dtype.kind == "f":
        most, slack = float(np.finfo(dtype).max), float(np.finfo(dtype).smallest_normal)
        least, relative = -most, max(_TOLERANCE, float(np.finfo(dtype).eps))
    else:
        least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        # Rounding to a whole number, and stepping off the nodata value.
        slack, relative = 0.5 if step.nodata is None else np.where(abs(kernel - step.nodata) == 1, 1.5, 0.5), _TOLERANCE  # type: ignore[assignment]
    with np.errstate(all="ignore"):
        # What the working float does to NumPy's own results shows how much it may do to the kernel's.
        noise = (
            8 * np.nan_to_num(abs(exact - rounded), posinf=0).max()
            + 1e-6 * np.nan_to_num(abs(exact), posinf=0, neginf=0).max()
        )
        found = [
            np.isclose(kernel.clip(least, most), each.clip(least, most), relative, noise + slack, equal_nan=True)
            for each in (exact, rounded)
        ]
    return np.asarray(found[0] | found[1])
