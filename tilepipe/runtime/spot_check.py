"""Compares the kernel of a traced function with the function itself, on a few of the image's windows."""

import contextlib
import logging
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilepipe.backends.choice import load_backend
from tilepipe.errors import RunError
from tilepipe.expressions.conversions import working_float
from tilepipe.geometry.axes import WindowAxes
from tilepipe.geometry.edges import Reader, read_extended
from tilepipe.geometry.regions import Region, Shape
from tilepipe.ops.chain import Pass, Step, halo_of, pixels_after, plan_passes
from tilepipe.ops.missing import MissingPolicy
from tilepipe.ops.program import ProgramFilter

# Where the patches lie, as shares of the image along x and along every other axis.
_PLACES = ((0.5, 0.5), (0.3, 0.7), (0.75, 0.35), (0.15, 0.2))
_PATCH = (1, 2, 3)
_MOST_PATCH_PIXELS = 2**20
_TOLERANCE = 1e-4
_JITTERS = 8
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
        box = raw.astype(working_float(missing.true_type(raw.dtype)))
        box[raw == missing.nodata] = np.nan
        is_kept_hole = missing.holes == "keep" and np.isnan(box[step.window.before])
        if not is_kept_hole and not np.isnan(box[step.window.footprint]).all():
            yield Sample(number, box, np.nan if result[place] == nodata_after else float(result[place]))


def compare(samples: Sequence[Sample], steps: Sequence[Step]) -> None:
    """Runs where the function is."""
    for number, step in enumerate(steps):
        if not isinstance(step, ProgramFilter) or step.original is None:
            continue
        function = step.original
        boxes = [(sample.result, sample.box) for sample in samples if sample.step == number]
        pairs = [(result, _evaluated(function, box.astype(np.float64)), box) for result, box in boxes]
        differing = [
            (result, exact)
            for result, exact, box in pairs
            if exact is not None and not _is_close(result, exact, 0, step)
            if not _rounding_explains(result, exact, function, box, step)
        ]
        if not differing:
            continue
        finding = (
            f"the kernel of {step.name} differs from the function on {len(differing)} of {len(pairs)} sample windows, "
            f"for example {differing[0][0]:.9g} against {differing[0][1]:.9g}"
        )
        if 4 * len(differing) > len(pairs):
            raise RunError(f"{finding}; see 'Where it differs from NumPy' in docs/custom-windows.md")
        _log.warning("note: %s", finding)


def _evaluated(function: Callable[[NDArray[Any]], Any], box: NDArray[Any]) -> float | None:
    """None if NumPy raises, as it does for the maximum of an empty selection."""
    with contextlib.suppress(ArithmeticError, LookupError, ValueError), warnings.catch_warnings(action="ignore"):
        return float(np.asarray(function(box)).item())
    return None


def _rounding_explains(
    result: float, exact: float, function: Callable[[NDArray[Any]], Any], box: NDArray[Any], step: ProgramFilter
) -> bool:
    """Whether NumPy's own answer moves as far in the working float, or when the pixels' last places change."""
    random = np.random.default_rng(0)
    for attempt in range(_JITTERS):
        with np.errstate(over="ignore"):
            factors = 1 + np.finfo(box.dtype).eps * random.integers(-2, 3, box.shape) * (attempt > 0)
            moved = _evaluated(function, (box * factors).astype(box.dtype))
        if moved is None or _is_close(result, moved, 0, step) or math.isfinite(moved) != math.isfinite(exact):
            return True
        if math.isfinite(exact) and _is_close(result, exact, 8 * abs(moved - exact), step):
            return True
        # Where NumPy divides one rounding error by another, the kernel may divide by zero.
        if math.isfinite(exact) and not math.isfinite(result) and not _is_close(moved, exact, 0, step):
            return True
    return False


def _is_close(result: float, expected: float, slack: float, step: ProgramFilter) -> bool:
    """Allowing for what the step's type does to a result."""
    dtype, relative = step.dtype, _TOLERANCE
    if dtype.kind == "f":
        info = np.finfo(dtype)
        limits, relative = (float(info.min), float(info.max)), max(relative, float(info.eps))
        slack += float(info.smallest_normal)
    else:
        limits = (0, 1) if dtype.kind == "b" else (float(np.iinfo(dtype).min), float(np.iinfo(dtype).max))
        slack += 1.5 if step.nodata is not None and abs(result - step.nodata) == 1 else 0.5
    with np.errstate(over="ignore"):
        return bool(np.isclose(np.clip(result, *limits), np.clip(expected, *limits), relative, slack, equal_nan=True))
