"""The built-in filters that weigh a window's values: `convolve` and `gaussian`, and the sums of SciPy's filters."""

import itertools
import math
import os
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.errors import RequestError
from tilepipe.expressions.conversions import cast
from tilepipe.expressions.graph import DType, Node
from tilepipe.expressions.loops import fold
from tilepipe.expressions.operations import (
    BOOL,
    FLOAT64,
    INT64,
    TRUE,
    UINT64,
    add,
    constant,
    convert,
    divide,
    gather,
    is_nan,
    less,
    multiply,
    subtract,
    where,
)
from tilepipe.expressions.reductions import Elements, separable_sum
from tilepipe.geometry.windows import MAX_LINE, MAX_SIDE, Window, make_window
from tilepipe.ops.arguments import described, read_npy
from tilepipe.ops.built_in import BuiltIn, Meaning
from tilepipe.ops.formula import Definition, Formula, Neighbourhood, WindowOptions
from tilepipe.ops.twins import Seen, Value, summed
from tilepipe.values import as_number

_SIGMAS_TO_THE_CUT = 4


class Convolve(BuiltIn):
    name, help, meaning = "convolve", "The convolution with an array, as in SciPy.", Meaning.WEIGHTED_SUM
    parameter, example = "weights", "weights.npy"
    of_floats = is_nan_if_empty = True

    def __init__(self, weights: Any) -> None:
        if isinstance(weights, str | os.PathLike):
            weights = read_npy("weights", weights)
        self._weights = real_weights(weights)
        if not self._weights.any():
            raise RequestError("the weights must not be all zero")

    @property
    def ndim(self) -> int:
        return self._weights.ndim

    def window(self, ndim: int, options: WindowOptions) -> Window:
        refuse_shape(options, self.name, "weights")
        if self.ndim != ndim:
            raise RequestError(f"the weights have {self.ndim} axes, but {ndim} are filtered")
        window = make_window(ndim, None, np.flip(self._weights), options.origin, options.anchor)
        return window if options.anchor == "corner" else replace(window, before=window.after)

    def graph(self, around: Neighbourhood) -> Node:
        weights = np.flip(self._weights).ravel()
        weights = weights[weights != 0]
        present = around.floats.without_nan()
        if present.selected == TRUE or (weights < 0).any():
            return around.floats.weighted_total(weights)
        covered = Elements(present.selected, present.length).weighted_total(weights)
        return multiply(present.weighted_total(weights), divide(math.fsum(weights), covered))

    def recorded(self, around: Neighbourhood) -> dict[str, Any]:
        return {"weights": described(self._weights), "total": math.fsum(self._weights.ravel())}

    def twin(self, seen: Seen) -> Value:
        flipped = self._weights.ravel()[::-1]
        return _weighted_twin(flipped[flipped != 0], seen)


class Gaussian(BuiltIn):
    name, help, meaning = "gaussian", "A Gaussian blur.", Meaning.AVERAGE
    parameter, example = "sigma", "2.5"
    of_floats = is_nan_if_empty = takes_lengths = True

    def __init__(self, sigma: Any) -> None:
        listed = sigma if isinstance(sigma, list | tuple) or np.ndim(sigma) else [sigma]
        self._sigmas = [float(as_number("sigma", each)) for each in listed]

    @property
    def ndim(self) -> int | None:
        return len(self._sigmas) if len(self._sigmas) > 1 else None

    def window(self, ndim: int, options: WindowOptions) -> Window:
        refuse_shape(options, self.name, "sigma")
        if self.ndim not in (None, ndim):
            raise RequestError(f"sigma has {self.ndim} numbers for {ndim} axes; give one, or one an axis")
        longest = MAX_LINE if np.count_nonzero(np.broadcast_to(self._sigmas or [0], ndim)) == 1 else MAX_SIDE
        most = (longest // 2) / _SIGMAS_TO_THE_CUT
        if not self._sigmas or not all(0 <= each <= most for each in self._sigmas):
            given = ", ".join(f"{each:g}" for each in self._sigmas)
            raise RequestError(f"sigma {given} is out of range; use 0 to {most:g} pixels")
        sides = [len(_bell(sigma)) for sigma in np.broadcast_to(self._sigmas, ndim)]
        return make_window(ndim, sides, None, options.origin, options.anchor)

    def graph(self, around: Neighbourhood) -> Node:
        weights, present = [_bell(sigma) for sigma in self.recorded(around)["sigma"]], around.floats.without_nan()
        total = separable_sum(where(present.selected, convert(present.values, FLOAT64), 0), weights)
        if present.selected == TRUE:
            return total
        return divide(total, separable_sum(convert(present.selected, FLOAT64), weights))

    def recorded(self, around: Neighbourhood) -> dict[str, Any]:
        given = np.broadcast_to(self._sigmas, len(around.given.shape)).tolist()
        return {"sigma": [0.0 if axis is None else given[axis] for axis in around.axes]}

    def twin(self, seen: Seen) -> Value:
        # One sigma serves y and x, or z too, as the count of the values shows.
        weights = np.ones(1)
        for sigma in itertools.cycle(self._sigmas):
            if len(weights) == len(seen.values):
                break
            offsets = np.arange(-(radius := int(4 * sigma + 0.5)), radius + 1)
            weights = np.outer(weights, np.exp(-(offsets**2) / (2 * sigma**2)) if radius else 1).ravel()
        return _weighted_twin(weights / weights.sum(), seen)


@dataclass(frozen=True)
class Weights:
    """Those of one of SciPy's sums, and the order in which it adds. They are bytes, so that they can be a key.

    `pairing` is 1 if each pixel of a line is first added to its mirror image, -1 if that is subtracted, and else 0.
    """

    shape: tuple[int, ...]
    packed: bytes | None  # None for a mean
    pairing: int = 0

    @classmethod
    def of_mean(cls, side: int) -> "Weights":
        return cls((side,), None)

    @classmethod
    def of_array(cls, weights: NDArray[np.float64]) -> "Weights":
        """SciPy leaves out those up to float64's epsilon."""
        return cls(weights.shape, np.where(np.abs(weights) > np.finfo(float).eps, weights, 0.0).tobytes())

    @property
    def values(self) -> NDArray[np.float64]:
        return np.full(self.shape, 1 / self.shape[0]) if self.packed is None else np.frombuffer(self.packed)

    @property
    def selected(self) -> NDArray[np.bool_]:
        """The window's footprint, which cannot be empty."""
        is_box = self.packed is None or self.pairing or not self.values.any()
        return np.broadcast_to(True, self.shape) if is_box else (self.values != 0).reshape(self.shape)

    @property
    def total(self) -> float:
        return 1.0 if self.packed is None else math.fsum(self.values)

    @property
    def has_negatives(self) -> bool:
        return bool((self.values < 0).any())


class OrderedSum(Definition):
    """A sum in float64 that is cast to `rounded` as in C, and stored as `held`. A NaN in the window gives NaN.

    It adds in SciPy's order, since the last bit decides whether a flat 100 is cut down to 99.
    """

    name = "correlate"

    def __init__(self, weights: Weights, rounded: DType, held: DType) -> None:
        self._weights, self._rounded, self._held = weights, rounded, held

    def formula(self, around: Neighbourhood) -> Formula:
        total = self._total(replace(around.floats, values=cast(around.floats.values, FLOAT64)))
        value = cast(_as_in_c(total, self._rounded), self._held)
        if self._held.kind == "f" and self._rounded.kind != "f":
            value = where(is_nan(total), np.nan, value)
        return Formula(value, of_floats=True, is_nan_if_empty=True)

    def _total(self, window: Elements) -> Node:
        given, values, count = self._weights, window.values, window.length
        if given.packed is None:
            return divide(window.total(), count)  # exact for integers in any order
        weights, first = given.values[given.selected.ravel()], constant(0, FLOAT64)
        if not weights.any() and not given.pairing:
            return first
        if given.pairing:
            count //= 2
            ahead = np.arange(count)
            first = multiply(gather(values, np.array([count])), float(weights[count]))
            pairs = gather(values, ahead), gather(values, 2 * count - ahead)
            values, weights = (add if given.pairing > 0 else subtract)(*pairs), weights[:count]
        terms = multiply(values, constant(weights, FLOAT64))
        if count <= 1:
            return add(first, terms) if count else first
        return fold((first,), lambda state: (add(state[0], terms),), count, [terms])[0]


def _as_in_c(value: Node, dtype: DType) -> Node:
    """Fractions are dropped, for bool too, and negative values wrap around in every unsigned type."""
    if dtype == UINT64:
        return where(less(value, 0), convert(cast(value, INT64), dtype), cast(value, dtype))
    return cast(cast(value, np.dtype("u1")) if dtype == BOOL else value, dtype)


def real_weights(given: Any) -> NDArray[np.float64]:
    try:
        weights = np.array(given.get() if hasattr(given, "__cuda_array_interface__") else given)
    except ValueError:
        raise RequestError("the weights' rows differ in length; they must form an array") from None
    if weights.dtype.kind not in "biuf" or not np.isfinite(weights).all():
        raise RequestError("the weights must be finite real numbers")
    return weights.astype(np.float64)


def bell_weights(sigma: float, order: int, radius: int) -> Weights:
    """Those that give the derivative of `order` of a blurred line. They round as SciPy's do, unlike `_bell`."""
    offsets, slope = np.arange(-radius, radius + 1.0), -1 / (sigma * sigma)
    bell = np.exp(slope / 2 * offsets**2)
    # Each derivative is the bell times a polynomial: (p * bell)' = (p' + slope * x * p) * bell.
    factors = np.ones(1)
    for _ in range(order):
        factors = np.append(0, slope * factors) + np.append(factors[1:] * np.arange(1, len(factors)), [0, 0])
    weights = (np.vander(offsets, order + 1, increasing=True) @ factors) * (bell / bell.sum())
    return Weights(weights.shape, weights[::-1].tobytes(), -1 if order % 2 else 1)


def _weighted_twin(weights: NDArray[Any], seen: Seen) -> Value:
    if not seen.present.all() and (weights < 0).any():
        return Value(math.nan, 0)
    scale = 1 if seen.present.all() else weights.sum() / weights[seen.present].sum()
    return summed(seen.wide() * weights[seen.present] * scale)


def _bell(sigma: float) -> NDArray[np.float64]:
    radius = int(_SIGMAS_TO_THE_CUT * sigma + 0.5)
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2) if radius else np.ones(1)
    return np.asarray(weights / weights.sum())


def refuse_shape(options: WindowOptions, name: str, parameter: str) -> None:
    if options.size is not None or not (options.footprint is None or str(options.footprint) == "box"):
        raise RequestError(f"the {name} filter's window follows from its {parameter}; leave size and footprint out")


def squared_distances(name: str, radius: Any, ndim: int, options: WindowOptions) -> NDArray[np.float64]:
    """Of the pixels of a box from its middle, in widths of a pixel; infinite beyond the radius.

    Radii that differ by axis are one length in pixels of unequal sides.
    """
    refuse_shape(options, name, "radius")
    radii = [float(as_number("radius", each)) for each in (radius if np.ndim(radius) else [radius] * ndim)]
    if len(radii) != ndim or not all(0 < each <= MAX_SIDE // 2 for each in radii) or max(radii) < 1:
        given = ", ".join(f"{each:g}" for each in dict.fromkeys(radii))
        raise RequestError(f"radius {given} is out of range; use 1 to {MAX_SIDE // 2} pixels, or one for each axis")
    make_window(ndim, [2 * int(each) + 1 for each in radii], None)  # which refuses too large a box
    offsets = np.ix_(*(np.arange(-int(each), int(each) + 1) * (radii[-1] / each) for each in radii))
    squares = np.asarray(sum(each**2 for each in offsets))
    return np.where(np.sqrt(squares) > radii[-1] * (1 + 1e-12), np.inf, squares)
