"""One pixel of a chain's result, worked out from the input window by window, with no tiles, halos or kernels."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilepipe.expressions.conversions import working_float
from tilepipe.geometry.axes import WindowAxes
from tilepipe.geometry.edges import Reader, axis_modes
from tilepipe.geometry.pixels import missing_among
from tilepipe.geometry.regions import Region, Shape
from tilepipe.geometry.silence import silenced
from tilepipe.ops.missing import MissingPolicy
from tilepipe.ops.passes import Step, halo_of, is_traced, pixels_after
from tilepipe.ops.twins import Seen, UndecidedError, Value

Indices = Sequence[NDArray[np.int64]]

# On one core: for a window, and for each of its pixels.
_WINDOW_SECONDS, _PIXEL_SECONDS = 4e-5, 2e-8
# Enough that a tie, which each may leave as it is, is all but sure to show.
_JITTERS = 32


class Expected(NamedTuple):
    """`number` is None for a missing pixel. An `error` of None asks for the same bits."""

    number: Any
    error: float | None


class Reference:
    def __init__(
        self,
        read: Reader,
        shape: Shape,
        dtype: np.dtype[Any],
        axes: WindowAxes,
        steps: Sequence[Step],
        missing: MissingPolicy,
    ) -> None:
        self.read, self.steps, self.axes, self.lengths = read, steps, axes, axes.pick(shape, 1)
        self.pixels = [pixels_after(steps[:done], dtype, missing) for done in range(len(steps) + 1)]

    @property
    def seconds(self) -> float:
        """About how long one pixel takes."""
        total = 0.0
        for done, step in enumerate(self.steps, 1):
            sides = (
                min(2 * reach + 1, most) for reach, most in zip(halo_of(self.steps[done:]), self.lengths, strict=True)
            )
            total += math.prod(sides) * (_WINDOW_SECONDS + _PIXEL_SECONDS * math.prod(step.window.shape))
        return total

    def judge(self, place: Shape, stored: Any) -> tuple[bool | None, Any]:
        """Whether `stored` is right, or None if rounding may decide that; and what was expected. None is missing."""
        with silenced():
            try:
                evaluation = _Evaluation(self, place, None)
                expected = evaluation.result()
                if _agrees(stored, expected):
                    return True, expected.number
                if evaluation.has_rounded and self._is_sensitive(place, stored, expected):
                    return None, expected.number
            except UndecidedError:
                return None, None
        return False, expected.number

    def _is_sensitive(self, place: Shape, stored: Any, expected: Expected) -> bool:
        """Whether the result moves as far when the rounding within the chain falls otherwise."""
        for seed in range(_JITTERS):
            moved = _Evaluation(self, place, np.random.default_rng(seed), is_coarse=not seed).result()
            if _agrees(stored, moved) or (moved.number is None) != (expected.number is None):
                return True
            if expected.number is not None and (distance := abs(float(moved.number) - float(expected.number))):
                is_step = self.pixels[-1][0].kind != "f" or distance > 0.01 * abs(float(expected.number))
                if is_step or not math.isfinite(distance) or _agrees(stored, Expected(expected.number, 8 * distance)):
                    return True
        return False


class _Evaluation:
    """With `random`, every rounded value is moved within its tolerance; or, if `is_coarse`, made equal to its like."""

    def __init__(self, reference: Reference, place: Shape, random: Any, *, is_coarse: bool = False) -> None:
        self._reference, self._place, self._random, self._is_coarse = reference, place, random, is_coarse
        self.has_rounded = False
        self._error: float | None = None

    def result(self) -> Expected:
        reference = self._reference
        indices = [np.array([each]) for each in reference.axes.pick(self._place, 0)]
        pixel = self._after(len(reference.steps), indices).flat[0]
        is_missing = missing_among(np.asarray(pixel), reference.pixels[-1][1].nodata)
        return Expected(None if is_missing else pixel, self._error)

    def _after(self, done: int, indices: Indices) -> NDArray[Any]:
        """The pixels that `done` steps give at every combination of the z, y and x in `indices`."""
        reference = self._reference
        if not done:
            return self._read(indices)
        step = reference.steps[done - 1]
        assert step.twin is not None
        (dtype, missing), (result_type, result_missing) = reference.pixels[done - 1 : done + 1]
        window, footprint = step.window, step.window.footprint
        axes = zip(indices, window.before, window.shape, strict=True)
        wanted = [center[:, None] - before + np.arange(side) for center, before, side in axes]
        modes = axis_modes(step.mode)
        fits = [
            (each[:, 0] >= 0) & (each[:, -1] < length) | (mode != "interior")
            for each, length, mode in zip(wanted, reference.lengths, modes, strict=True)
        ]
        wanted = list(map(_extended, wanted, reference.lengths, modes))
        needed = [np.unique(each[each >= 0]) for each in wanted]
        # One more along each axis holds the constant.
        block = np.full([len(each) + 1 for each in needed], step.cval, dtype)
        block[:-1, :-1, :-1] = self._after(done - 1, needed)
        picks = [np.where(each < 0, -1, np.searchsorted(kept, each)) for each, kept in zip(wanted, needed, strict=True)]
        is_missing = missing_among(block, missing.nodata)
        float_type, is_function = working_float(missing.true_type(dtype)), is_traced(step)
        result = np.empty(list(map(len, indices)), result_type)
        for index in np.ndindex(result.shape):
            self._error = None
            if not all(fit[each] for fit, each in zip(fits, index, strict=True)):
                result[index] = step.blank
                continue
            box = np.ix_(*(pick[each] for pick, each in zip(picks, index, strict=True)))
            values, present = block[box], ~is_missing[box]
            center = values[window.before], bool(present[window.before])
            seen = Seen(values[footprint], present[footprint], *center, float_type, missing.nodata)
            is_hole = not seen.is_center_present and (missing.holes == "keep" or step.name == "convert")
            if is_hole or not seen.present.any():
                result[index] = _sentinel(result_type, result_missing)
            else:
                value = step.twin(self._shaken(seen) if is_function else seen)
                result[index] = self._stored(value, result_type, result_missing, is_last=done == len(reference.steps))
        return result

    def _shaken(self, seen: Seen) -> Seen:
        """A function's own arithmetic may round otherwise in its kernel."""
        self.has_rounded = True
        if self._random is None or self._is_coarse:
            return seen
        # Separate errors cancel in a long sum, while on a plateau every term rounds the same way.
        count = len(seen.values) if self._random.integers(2) else 1
        factors = 1 + np.finfo(seen.float_type).eps * self._random.integers(-2, 3, count)
        return seen._replace(values=(seen.values * factors).astype(seen.float_type))

    def _stored(self, value: Value, dtype: np.dtype[Any], result_missing: MissingPolicy, *, is_last: bool) -> Any:
        number, error = value
        if number != number:
            return _sentinel(dtype, result_missing)
        if error and math.isfinite(number) and (not is_last or dtype.kind != "f"):
            self.has_rounded = True
            if self._is_coarse:
                number = np.round(number / (unit := 2.0 ** math.floor(math.log2(error)))) * unit
            elif self._random is not None:
                number = number + error * self._random.uniform(-1, 1)
        if is_last and error is not None and dtype.kind == "f":
            info = np.finfo(dtype)
            rounding = float(info.eps) * abs(float(number)) if math.isfinite(number) else 0
            self._error = (error if math.isfinite(error) else 0) + rounding + float(info.smallest_normal)
        dtype = result_missing.true_type(dtype)
        if error is None and number.dtype == dtype:
            return number
        return _converted(number, dtype, result_missing.nodata)

    def _read(self, indices: Indices) -> NDArray[Any]:
        read, axes = self._reference.read, self._reference.axes
        block = np.empty(list(map(len, indices)), self._reference.pixels[0][0])
        runs = [np.split(np.arange(len(each)), np.flatnonzero(np.diff(each) > 1) + 1) for each in indices]
        for run in itertools.product(*runs):
            start, shape = list(self._place), axes.spread(list(map(len, run)), 1)
            for axis, along, part in zip(axes.zyx, indices, run, strict=True):
                if axis is not None:
                    start[axis] = int(along[part[0]])
            block[np.ix_(*run)] = axes.to_planes(read(Region.at(start, shape)))[0]
        return block


def _extended(positions: NDArray[np.int64], length: int, mode: str) -> NDArray[np.int64]:
    """The pixel that stands at each position, or -1 for the constant."""
    folds: dict[str, Callable[[NDArray[np.int64]], NDArray[np.int64]]] = {
        "reflect": lambda each: np.where(each < 0, -1 - each, 2 * length - 1 - each),
        "mirror": lambda each: np.where(each < 0, -each, 2 * length - 2 - each) * (length > 1),
        "nearest": lambda each: each.clip(0, length - 1),
        "wrap": lambda each: each % length,
    }
    while (is_outside := (positions < 0) | (positions >= length)).any():
        if mode not in folds:
            return np.where(is_outside, -1, positions)
        positions = np.where(is_outside, folds[mode](positions), positions)
    return positions


def _sentinel(dtype: np.dtype[Any], result_missing: MissingPolicy) -> Any:
    if result_missing.nodata is None and dtype.kind != "f":
        raise UndecidedError
    return math.nan if result_missing.nodata is None else result_missing.nodata


def _converted(number: Any, dtype: np.dtype[Any], nodata: Any) -> Any:
    """Rounded and saturated, and kept off the sentinel of missing pixels."""
    if dtype.kind == "f":
        limit = float(np.finfo(dtype).max)
        return dtype.type(np.clip(np.longdouble(number), -limit, limit) if math.isfinite(number) else number)
    low, high = (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
    is_whole = isinstance(number, int | np.integer | np.bool_)
    whole = int(number) if is_whole else int(np.rint(number)) if math.isfinite(number) else high if number > 0 else low
    whole = min(max(whole, low), high)
    return whole if whole != nodata else whole - 1 if whole == high else whole + 1


def _agrees(stored: Any, expected: Expected) -> bool:
    if stored is None or expected.number is None:
        return stored is None and expected.number is None
    if expected.error is None:
        return bool(stored == expected.number and np.signbit(stored) == np.signbit(expected.number))
    limit = float(np.finfo(stored.dtype).max) if stored.dtype.kind == "f" else math.inf
    one, other = (min(max(float(each), -limit), limit) for each in (stored, expected.number))
    return abs(one - other) <= expected.error
