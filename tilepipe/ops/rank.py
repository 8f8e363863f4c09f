"""Median, percentile and rank filters."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilepipe.errors import RequestError, require_choice
from tilepipe.geometry.edges import CONSTANT_MODES, parse_mode
from tilepipe.geometry.pixels import json_number, require_pixel
from tilepipe.geometry.windows import Window
from tilepipe.values import Number, as_number

RANK_FILTERS = ("median", "percentile", "rank")
EVEN_RULES = ("upper", "mean")


class RankRule(NamedTuple):
    """Which of a window's n present values is wanted. The kernels repeat this arithmetic, in doubles."""

    times: float
    minus: float
    over: float

    def among(self, present: int) -> int:
        return min(present - 1, int((present * self.times - self.minus) / self.over))


UPPER_MIDDLE = RankRule(1.0, 0.0, 2.0)
LOWER_MIDDLE = RankRule(1.0, 1.0, 2.0)


@dataclass(frozen=True)
class RankFilter:
    """One step. `window` has the axes z, y, x; `parameter` is the percentile or the rank."""

    name: str
    window: Window
    parameter: Number | None = None
    mode: str = "reflect"
    cval: Number = 0
    even: str = "upper"

    @property
    def rule(self) -> RankRule:
        if self.parameter is None:
            return UPPER_MIDDLE
        return RankRule(float(self.parameter), 0.0, 100.0 if self.name == "percentile" else float(self.window.count))

    @property
    def blank(self) -> Number:
        """The result where an `interior` window leaves the image."""
        return self.cval

    def to_json(self) -> dict[str, Any]:
        return {
            "filter": self.name,
            **({} if self.parameter is None else {self.name: self.parameter}),
            **self.window.to_json(),
            "mode": self.mode,
            "cval": json_number(self.cval),
            "even": self.even,
        }

    def __str__(self) -> str:
        name = self.name if self.parameter is None else f"{self.name} {self.parameter:.10g}"
        cval = f" (cval {self.cval})" if self.mode in CONSTANT_MODES else ""
        return f"{name}, {self.window}, mode {self.mode}{cval}"


def make_rank_filter(
    name: str, parameter: object, window: Window, dtype: np.dtype[Any], *, mode: object, cval: object, even: object
) -> RankFilter:
    """Check a user's arguments against the image's type."""
    mode = parse_mode(mode)
    even = check_even(even, name)
    constant = as_number("cval", cval)
    pixel = require_pixel("cval", constant if mode in CONSTANT_MODES else 0, dtype)
    return RankFilter(name, window, _checked_parameter(name, parameter, window), mode, as_number("cval", pixel), even)


def check_even(even: object, name: str) -> str:
    rule = require_choice("even", even, EVEN_RULES)
    if rule == "mean" and name != "median":
        raise RequestError(f"even 'mean' averages the two middles of a median; the {name} filter has no use for it")
    return rule


def _checked_parameter(name: str, parameter: object, window: Window) -> Number | None:
    """Negative values count from the top, as in SciPy."""
    if name == "median":
        return None
    value = as_number(name, parameter)
    if name == "percentile":
        if not -100 <= value <= 100:
            raise RequestError(f"percentile {value} is out of range; use 0 to 100")
        return float(value + 100 if value < 0 else value)
    if not isinstance(value, int) or not -window.count <= value < window.count:
        raise RequestError(
            f"rank {value} is not among the window's values; use a whole number, 0 to {window.count - 1}"
        )
    return value % window.count
