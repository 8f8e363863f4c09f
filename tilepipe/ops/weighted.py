"""The built-in filters that weigh a window's values: `convolve` and `gaussian`."""

import math
import os
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.errors import RequestError
from tilepipe.expressions.conversions import cast
from tilepipe.expressions.operations import FLOAT64, TRUE, convert, divide, multiply, where
from tilepipe.expressions.reductions import Elements, separable_sum
from tilepipe.geometry.windows import MAX_SIDE, Window, make_window
from tilepipe.ops.arguments import described, read_npy
from tilepipe.ops.formula import Definition, Formula, Neighbourhood, WindowOptions
from tilepipe.values import as_number

_SIGMAS_TO_THE_CUT = 4


class Convolve(Definition):
    name = "convolve"

    def __init__(self, weights: Any) -> None:
        if isinstance(weights, str | os.PathLike):
            weights = read_npy("weights", weights)
        try:
            self._weights = np.array(weights.get() if hasattr(weights, "__cuda_array_interface__") else weights)
        except ValueError:
            raise RequestError("the weights' rows differ in length; they must form an array") from None
        if self._weights.dtype.kind not in "biuf" or not np.isfinite(self._weights).all() or not self._weights.any():
            raise RequestError("the weights must be finite real numbers, and not all zero")
        self._weights = self._weights.astype(np.float64)

    @property
    def ndim(self) -> int:
        return self._weights.ndim

    def window(self, ndim: int, options: WindowOptions) -> Window:
        _refuse_shape(options, self.name, "weights")
        if self.ndim != ndim:
            raise RequestError(f"the weights have {self.ndim} axes, but {ndim} are filtered")
        window = make_window(ndim, None, np.flip(self._weights), options.origin, options.anchor)
        return window if options.anchor == "corner" else replace(window, before=window.after)

    def formula(self, around: Neighbourhood) -> Formula:
        weights = np.flip(self._weights).ravel()
        weights = weights[weights != 0]
        present = around.floats.without_nan()
        if present.selected == TRUE or (weights < 0).any():
            total = around.floats.weighted_total(weights)
        else:
            covered = Elements(present.selected, present.length).weighted_total(weights)
            total = multiply(present.weighted_total(weights), divide(math.fsum(weights), covered))
        return _weighted(total, around, {"weights": described(self._weights), "total": math.fsum(weights)})


class Gaussian(Definition):
    name = "gaussian"

    def __init__(self, sigma: Any) -> None:
        listed = sigma if isinstance(sigma, list | tuple) or np.ndim(sigma) else [sigma]
        self._sigmas = [float(as_number("sigma", each)) for each in listed]
        most = (MAX_SIDE // 2) / _SIGMAS_TO_THE_CUT
        if not self._sigmas or not all(0 <= each <= most for each in self._sigmas):
            raise RequestError(f"sigma {sigma} is out of range; use 0 to {most:g} pixels")

    @property
    def ndim(self) -> int | None:
        return len(self._sigmas) if len(self._sigmas) > 1 else None

    def window(self, ndim: int, options: WindowOptions) -> Window:
        _refuse_shape(options, self.name, "sigma")
        if self.ndim not in (None, ndim):
            raise RequestError(f"sigma has {self.ndim} numbers for {ndim} axes; give one, or one an axis")
        sides = [len(_bell(sigma)) for sigma in np.broadcast_to(self._sigmas, ndim)]
        return make_window(ndim, sides, None, options.origin, options.anchor)

    def formula(self, around: Neighbourhood) -> Formula:
        given = np.broadcast_to(self._sigmas, len(around.given.shape)).tolist()
        sigmas = [0.0 if axis is None else given[axis] for axis in around.axes]
        weights, present = [_bell(sigma) for sigma in sigmas], around.floats.without_nan()
        total = separable_sum(where(present.selected, convert(present.values, FLOAT64), 0), weights)
        if present.selected != TRUE:
            total = divide(total, separable_sum(convert(present.selected, FLOAT64), weights))
        return _weighted(total, around, {"sigma": sigmas})


def _weighted(total: Any, around: Neighbourhood, parameters: dict[str, Any]) -> Formula:
    value = cast(total, around.float_type)
    return Formula(value, of_floats=True, is_nan_if_empty=True, parameters=parameters)


def _bell(sigma: float) -> NDArray[np.float64]:
    radius = int(_SIGMAS_TO_THE_CUT * sigma + 0.5)
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2) if radius else np.ones(1)
    return np.asarray(weights / weights.sum())


def _refuse_shape(options: WindowOptions, name: str, parameter: str) -> None:
    if options.size is not None or not (options.footprint is None or str(options.footprint) == "box"):
        raise RequestError(f"the {name} filter's window follows from its {parameter}; leave size and footprint out")
