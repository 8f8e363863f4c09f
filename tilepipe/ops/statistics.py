"""The built-in filters that take every value of a window alike."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tilepipe.errors import RequestError
from tilepipe.expressions.conversions import cast, distance, key_of, value_of
from tilepipe.expressions.graph import Node
from tilepipe.expressions.operations import FALSE, apply, convert, divide, either, equal, less, where
from tilepipe.expressions.reductions import Elements, ranked
from tilepipe.expressions.selection import commonest
from tilepipe.ops.formula import Definition, Formula, Neighbourhood
from tilepipe.ops.rank import UPPER_MIDDLE
from tilepipe.values import as_number


def _keys(around: Neighbourhood) -> Elements:
    return replace(around.raw, values=key_of(around.raw.values))


def _extreme(op: str, around: Neighbourhood) -> Node:
    return value_of(_keys(around).extreme(op)[0], around.dtype)


def _range(around: Neighbourhood) -> Formula:
    spread = distance(_extreme("maximum", around), _extreme("minimum", around))
    return Formula(cast(spread, around.float_type), of_floats=False)


def _stability(around: Neighbourhood) -> Formula:
    counts = around.raw.extreme("maximum", "ties")[1], around.raw.count()
    share = divide(*(convert(count, around.float_type) for count in counts))
    return Formula(share, of_floats=False, is_nan_if_empty=True)


def _majority(around: Neighbourhood) -> Formula:
    keys = _keys(around)
    if around.dtype.kind == "f":
        keys = replace(keys, values=where(equal(keys.values, -1), 0, keys.values))  # -0 counts as +0
    return Formula(value_of(commonest(keys), around.dtype), of_floats=False, is_pixel=True)


def _of_floats(compute: Callable[[Elements], Node], around: Neighbourhood) -> Formula:
    return Formula(cast(compute(around.floats.without_nan()), around.float_type), of_floats=True)


STATISTICS: dict[str, Callable[[Neighbourhood], Formula]] = {
    "min": lambda around: Formula(_extreme("minimum", around), of_floats=False, is_pixel=True),
    "max": lambda around: Formula(_extreme("maximum", around), of_floats=False, is_pixel=True),
    "range": _range,
    "sum": lambda around: _of_floats(Elements.total, around),
    "mean": lambda around: _of_floats(Elements.mean, around),
    "std": lambda around: _of_floats(lambda present: apply("sqrt", present.variance()), around),
    "stability": _stability,
    "majority": _majority,
}


@dataclass
class Statistic(Definition):
    name: str

    def formula(self, around: Neighbourhood) -> Formula:
        return STATISTICS[self.name](around)


class Despike(Definition):
    name = "despike"

    def __init__(self, threshold: object) -> None:
        given = as_number("threshold", threshold)
        if not 0 <= given < 2**1023:
            raise RequestError(f"threshold {given} is out of range; give a distance of 0 or more, in the image's units")
        self._threshold = int(given) if given == int(given) else given

    def formula(self, around: Neighbourhood) -> Formula:
        median = ranked(around.positions, around.dtype, UPPER_MIDDLE)
        gap = distance(around.own, median)
        if gap.dtype.kind == "f":
            is_spike = less(float(self._threshold), gap)
        else:
            is_spike = less(math.floor(self._threshold), gap) if self._threshold < np.iinfo(gap.dtype).max else FALSE
        value = where(either(is_spike, around.is_missing(around.own)), median, around.own)
        return Formula(value, of_floats=False, is_pixel=True, parameters={"threshold": self._threshold})
