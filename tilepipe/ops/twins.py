"""Each filter's value for one window, in plain NumPy. It shares no code with the kernels or their graphs."""

import contextlib
import math
from collections.abc import Callable
from fractions import Fraction
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilepipe.ops.chain import Step
from tilepipe.ops.rank import RankFilter

_WIDE = np.longdouble


class Seen(NamedTuple):
    """A window's values under its footprint, in their own type; which of them are present; and its own pixel."""

    values: NDArray[Any]
    present: NDArray[np.bool_]
    own: Any
    is_own_present: bool
    float_type: np.dtype[Any]
    nodata: Any

    def wide(self) -> NDArray[Any]:
        """The present values, as the working float holds them."""
        return self.values[self.present].astype(self.float_type).astype(_WIDE)


class Value(NamedTuple):
    """`error` is how far a right result may lie from `number`. None is for one of the window's own values."""

    number: Any
    error: float | None = None


class UndecidedError(Exception):
    """NumPy has no answer for this window."""


Rule = Callable[[Seen], Value]

# Of a window's summed magnitudes; and of a user's function, as in the check before a run.
_SUM_TOLERANCE, _FUNCTION_TOLERANCE = 1e-6, 1e-4


def rule_of(step: Step, weights: Callable[[], Any]) -> Rule:
    """`weights` gives those of the next `convolve` step."""
    if isinstance(step, RankFilter):
        return partial(_ranked, step)
    if step.original is not None:
        return partial(_called, step)
    if step.name == "despike":
        return partial(_despiked, step.parameters["threshold"])
    if step.name == "convolve":
        flipped = np.flip(np.asarray(weights(), np.float64)).ravel()
        return partial(_weighted, flipped[flipped != 0])
    if step.name == "gaussian":
        return partial(_weighted, reduce(np.multiply.outer, map(_bell, step.parameters["sigma"])).ravel())
    return _PLAIN[step.name]


def _ordered(seen: Seen) -> NDArray[Any]:
    values = seen.values[seen.present]
    if values.dtype.kind == "f" and (values == 0).any():
        return values[np.lexsort((~np.signbit(values), values))]
    return np.sort(values)


def _ranked(step: RankFilter, seen: Seen) -> Value:
    ordered = _ordered(seen)
    count = len(ordered)
    if step.parameter is not None:
        is_share = step.name == "percentile"
        place = int(count * step.parameter / 100.0) if is_share else int(step.parameter) * count // len(seen.values)
        return Value(ordered[min(place, count - 1)])
    lower, upper = ordered[(count - 1) // 2], ordered[count // 2]
    if step.even == "upper" or count % 2:
        return Value(upper)
    if upper.dtype.kind != "f":
        mean = upper.dtype.type(round(Fraction(int(lower) + int(upper), 2)))
    elif np.isfinite([lower, upper]).all() and (lower or upper):
        mean = upper.dtype.type(float((Fraction(float(lower)) + Fraction(float(upper))) / 2))
    else:
        mean = lower + upper
    return Value(upper if mean != mean or mean == seen.nodata else mean)


def _gap(one: Any, other: Any) -> Any:
    return 0 if one == other else abs(one.item() - other.item())


def _despiked(threshold: float, seen: Seen) -> Value:
    ordered = _ordered(seen)
    median = ordered[len(ordered) // 2]
    return Value(median if not seen.is_own_present or _gap(seen.own, median) > threshold else seen.own)


def _majority(seen: Seen) -> Value:
    values, counts = np.unique(seen.values[seen.present], return_counts=True)
    commonest = values[counts.argmax()]
    return Value(abs(commonest) if commonest == 0 else commonest)


def _range(seen: Seen) -> Value:
    ordered = _ordered(seen)
    if np.isinf(ordered[0]) and ordered[0] == ordered[-1]:
        raise UndecidedError
    return Value(spread := _gap(ordered[-1], ordered[0]), _SUM_TOLERANCE * spread)


def _stability(seen: Seen) -> Value:
    values = seen.values[seen.present]
    return Value(share := np.mean(values == values.max()), _SUM_TOLERANCE * float(share))


def _summed(terms: NDArray[Any]) -> Value:
    magnitude = np.abs(terms[np.isfinite(terms)]).sum()
    if magnitude > np.finfo(np.float64).max:
        raise UndecidedError  # whether it overflows depends on the order
    return Value(terms.sum(), _SUM_TOLERANCE * float(magnitude))


def _mean(seen: Seen) -> Value:
    total, count = _summed(seen.wide()), int(seen.present.sum())
    return Value(total.number / count, (total.error or 0) / count)


def _std(seen: Seen) -> Value:
    values = seen.wide()
    largest = float(np.abs(values).max())
    if math.isfinite(largest) and not 1e-150 < (largest or 1) < 1e150:
        raise UndecidedError  # the squares leave float64
    return Value(spread := values.std(), 10 * _SUM_TOLERANCE * float(spread) + 1e-13 * largest)


def _weighted(weights: NDArray[Any], seen: Seen) -> Value:
    if not seen.present.all() and (weights < 0).any():
        return Value(math.nan, 0)
    scale = 1 if seen.present.all() else weights.sum() / weights[seen.present].sum()
    return _summed(seen.wide() * weights[seen.present] * scale)


def _bell(sigma: float) -> NDArray[Any]:
    radius = int(4 * sigma + 0.5)
    weights = np.exp(-(np.arange(-radius, radius + 1) ** 2) / (2 * sigma**2)) if radius else np.ones(1)
    return np.asarray(weights / weights.sum())


def _called(step: Any, seen: Seen) -> Value:
    """The function itself, in float64 and in the working float. Their difference shows what rounding can do to it."""
    original, box = step.original, np.full(math.prod(step.window.shape), np.nan, seen.float_type)
    box[original.center] = seen.own if seen.is_own_present else np.nan
    box[original.positions.ravel()] = np.where(seen.present, seen.values.astype(seen.float_type), np.nan)
    with contextlib.suppress(ArithmeticError, LookupError, ValueError):
        wide, narrow = (np.asarray(original(box.astype(each))).item() for each in (float, box.dtype))
        if not isinstance(wide, float) and wide == narrow:
            return Value(wide, 0)
        if math.isfinite(wide) and math.isfinite(narrow):
            return Value(wide, _FUNCTION_TOLERANCE * abs(wide) + 8 * abs(wide - narrow))
        if repr(wide) == repr(narrow):
            return Value(wide, 0)
    raise UndecidedError


_PLAIN: dict[str, Rule] = {
    "min": lambda seen: Value(_ordered(seen)[0]),
    "max": lambda seen: Value(_ordered(seen)[-1]),
    "majority": _majority,
    "convert": lambda seen: Value(seen.own),
    "range": _range,
    "stability": _stability,
    "sum": lambda seen: _summed(seen.wide()),
    "mean": _mean,
    "std": _std,
}
