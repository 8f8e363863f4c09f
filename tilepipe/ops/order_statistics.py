"""The built-in filters that pick a value by its rank."""

import math
from dataclasses import replace

import numpy as np

from tilepipe.errors import RequestError
from tilepipe.expressions.conversions import distance
from tilepipe.expressions.graph import DType, Node
from tilepipe.expressions.operations import FALSE, either, less, where
from tilepipe.expressions.reductions import ranked
from tilepipe.geometry.edges import axis_modes, joined_mode
from tilepipe.geometry.pixels import require_pixel
from tilepipe.geometry.windows import make_window
from tilepipe.ops.built_in import BuiltIn, Meaning
from tilepipe.ops.formula import Neighbourhood
from tilepipe.ops.passes import Step
from tilepipe.ops.rank import UPPER_MIDDLE, RankFilter
from tilepipe.ops.twins import Seen, Value, gap, in_order
from tilepipe.values import Number, as_number


class _Ranked(BuiltIn):
    """A `RankFilter` does the work, and has the twin. The graph only converts its result, if a type is asked for."""

    meaning = Meaning.PIXEL

    @classmethod
    def usage(cls) -> str:
        return f"--{cls.parameter} {cls.example}" * bool(cls.parameter)

    def checked(self, count: int) -> Number | None:
        """The parameter, for a window of `count` values. Negative ones count from the top, as in SciPy."""
        return None

    def graph(self, around: Neighbourhood) -> Node:
        return around.center

    def twin(self, seen: Seen) -> Value:
        return Value(seen.center)

    def steps(self, around: Neighbourhood, mode: str, cval: object, even: object, dtype: DType | None) -> list[Step]:
        modes, even, cval = axis_modes(mode), self.check_even(even), as_number("cval", cval)
        converts = dtype is not None and dtype != around.true_type
        # The conversion blanks the rim, with a value of the new type.
        blanks = converts and "interior" in modes
        has_cval = "constant" in modes or ("interior" in modes and not blanks)
        pixel = require_pixel("cval", cval if has_cval else 0, around.dtype)
        parameter = self.checked(around.window.count)
        step = RankFilter(self.name, around.window, parameter, mode, as_number("cval", pixel), even)
        if not converts:
            return [step]
        window = replace(around.window, packed_footprint=None) if blanks else make_window(3, 1, None)
        pixels = Neighbourhood(
            window, (0, 1, 2), around.dtype, replace(around.missing, holes="keep"), (), around.widens
        )
        edges = [each if each in ("interior", "wrap") else "nearest" for each in modes]
        edge = joined_mode(edges[window.shape[0] == 1 :])
        return [step, *BuiltIn.steps(Convert(), pixels, edge, cval if blanks else 0, "upper", dtype)]


class Convert(_Ranked):
    """With no help, since users do not name it."""

    name = "convert"


class Median(_Ranked):
    name, help = "median", "The middle value."


class Percentile(_Ranked):
    name, help = "percentile", "The value at a percentile, 0 to 100."
    parameter, example = "percentile", "10"

    def checked(self, count: int) -> Number:
        if not -100 <= (value := as_number(self.name, self.argument)) <= 100:
            raise RequestError(f"percentile {value} is out of range; use 0 to 100")
        return float(value + 100 if value < 0 else value)


class Rank(_Ranked):
    name, help = "rank", "The value of a rank: 0 is the least, -1 the greatest."
    parameter, example = "rank", "10"

    def checked(self, count: int) -> Number:
        if not isinstance(value := as_number(self.name, self.argument), int) or not -count <= value < count:
            raise RequestError(f"rank {value} is not among the window's values; use a whole number, 0 to {count - 1}")
        return value % count


class Despike(BuiltIn):
    name, help, meaning = "despike", "The median, where the center is further from it than this.", Meaning.PIXEL
    parameter, example = "threshold", "100"

    def __init__(self, threshold: object) -> None:
        if not 0 <= (given := as_number("threshold", threshold)) < 2**1023:
            raise RequestError(f"threshold {given} is out of range; give a distance of 0 or more, in the image's units")
        super().__init__(int(given) if given == int(given) else given)

    def graph(self, around: Neighbourhood) -> Node:
        median, threshold = ranked(around.positions, around.dtype, UPPER_MIDDLE), self.argument
        away = distance(around.center, median)
        if away.dtype.kind == "f":
            is_spike = less(float(threshold), away)
        else:
            is_spike = less(math.floor(threshold), away) if threshold < np.iinfo(away.dtype).max else FALSE
        return where(either(is_spike, around.is_missing(around.center)), median, around.center)

    def twin(self, seen: Seen) -> Value:
        median = (ordered := in_order(seen))[len(ordered) // 2]
        return Value(median if not seen.is_center_present or gap(seen.center, median) > self.argument else seen.center)
