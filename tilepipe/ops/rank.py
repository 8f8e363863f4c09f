"""Steps that pick a value by its rank, for which the back ends have kernels of their own."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from tilepipe.geometry.edges import uses_cval
from tilepipe.geometry.pixels import json_number
from tilepipe.geometry.windows import Window
from tilepipe.ops.twins import Seen, Value, in_order
from tilepipe.values import Number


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

    def twin(self, seen: Seen) -> Value:
        ordered = in_order(seen)
        count = len(ordered)
        if self.parameter is not None:
            is_share = self.name == "percentile"
            place = int(count * self.parameter / 100.0) if is_share else int(self.parameter) * count // len(seen.values)
            return Value(ordered[min(place, count - 1)])
        lower, upper = ordered[(count - 1) // 2], ordered[count // 2]
        if self.even == "upper" or count % 2:
            return Value(upper)
        if upper.dtype.kind != "f":
            mean = upper.dtype.type(round(Fraction(int(lower) + int(upper), 2)))
        elif np.isfinite([lower, upper]).all() and (lower or upper):
            mean = upper.dtype.type(float((Fraction(float(lower)) + Fraction(float(upper))) / 2))
        else:
            mean = lower + upper
        return Value(upper if mean != mean or mean == seen.nodata else mean)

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
        cval = f" (cval {self.cval})" if uses_cval(self.mode) else ""
        return f"{name}, {self.window}, mode {self.mode}{cval}"
