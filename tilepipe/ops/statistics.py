"""The built-in filters that take every value of a window alike."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from tilepipe.errors import require_choice
from tilepipe.expressions.conversions import distance, key_of, value_of
from tilepipe.expressions.graph import Node
from tilepipe.expressions.operations import apply, convert, divide, equal, where
from tilepipe.expressions.reductions import Elements
from tilepipe.expressions.selection import commonest
from tilepipe.ops.built_in import BuiltIn, Meaning
from tilepipe.ops.formula import Neighbourhood
from tilepipe.ops.twins import SUM_TOLERANCE, Seen, UndecidedError, Value, gap, in_order, summed


class Min(BuiltIn):
    name, help, meaning = "min", "The least value.", Meaning.PIXEL

    def graph(self, around: Neighbourhood) -> Node:
        return _extreme("minimum", around)

    def twin(self, seen: Seen) -> Value:
        return Value(in_order(seen)[0])


class Max(BuiltIn):
    name, help, meaning = "max", "The greatest value.", Meaning.PIXEL

    def graph(self, around: Neighbourhood) -> Node:
        return _extreme("maximum", around)

    def twin(self, seen: Seen) -> Value:
        return Value(in_order(seen)[-1])


class Range(BuiltIn):
    name, help, meaning = "range", "The greatest value less the least.", Meaning.SPREAD

    def graph(self, around: Neighbourhood) -> Node:
        return distance(_extreme("maximum", around), _extreme("minimum", around))

    def twin(self, seen: Seen) -> Value:
        ordered = in_order(seen)
        if np.isinf(ordered[0]) and ordered[0] == ordered[-1]:
            raise UndecidedError
        return Value(spread := gap(ordered[-1], ordered[0]), SUM_TOLERANCE * spread)


class Sum(BuiltIn):
    name, help, meaning, of_floats = "sum", "The sum.", Meaning.SUM, True

    def graph(self, around: Neighbourhood) -> Node:
        return around.floats.without_nan().total()

    def twin(self, seen: Seen) -> Value:
        return summed(seen.wide())


class Mean(BuiltIn):
    name, help, meaning, of_floats = "mean", "The mean.", Meaning.AVERAGE, True

    def graph(self, around: Neighbourhood) -> Node:
        return around.floats.without_nan().mean()

    def twin(self, seen: Seen) -> Value:
        total, count = summed(seen.wide()), int(seen.present.sum())
        return Value(total.number / count, (total.error or 0) / count)


class Std(BuiltIn):
    name, help, meaning, of_floats = "std", "The standard deviation, as NumPy's.", Meaning.SPREAD, True

    def graph(self, around: Neighbourhood) -> Node:
        return apply("sqrt", around.floats.without_nan().variance())

    def twin(self, seen: Seen) -> Value:
        largest = float(np.abs(values := seen.wide()).max())
        if math.isfinite(largest) and not 1e-150 < (largest or 1) < 1e150:
            raise UndecidedError  # the squares leave float64
        return Value(spread := values.std(), 10 * SUM_TOLERANCE * float(spread) + 1e-13 * largest)


class Stability(BuiltIn):
    name, help, meaning = "stability", "The share of the values that equal the greatest.", Meaning.OTHER
    is_nan_if_empty = True

    def graph(self, around: Neighbourhood) -> Node:
        counts = around.raw.extreme("maximum", "ties")[1], around.raw.count()
        return divide(*(convert(count, around.float_type) for count in counts))

    def twin(self, seen: Seen) -> Value:
        values = seen.values[seen.present]
        return Value(share := np.mean(values == values.max()), SUM_TOLERANCE * float(share))


class Majority(BuiltIn):
    name, help, meaning = (
        "majority",
        "The commonest value; on a tie the least, or with ties=own its own.",
        Meaning.PIXEL,
    )
    optional = ("ties",)

    def __init__(self, ties: object = "least") -> None:
        self._keeps_own = require_choice("ties", ties, ("least", "own")) == "own"

    def recorded(self, around: Neighbourhood) -> dict[str, Any]:
        return {"ties": "own"} if self._keeps_own else {}

    def graph(self, around: Neighbourhood) -> Node:
        keys, own = replace(around.raw, values=class_keys(around.raw.values)), class_keys(around.center)
        best = commonest(keys)
        if self._keeps_own:
            best = where(equal(*(keys.count_where(equal(keys.values, each)) for each in (own, best))), own, best)
        return value_of(best, around.dtype)

    def twin(self, seen: Seen) -> Value:
        values, counts = np.unique(seen.values[seen.present], return_counts=True)
        is_own = self._keeps_own and seen.center in values[counts == counts.max()]
        value = seen.center if is_own else values[counts.argmax()]
        return Value(abs(value) if value == 0 else value)


def class_keys(values: Node) -> Node:
    """-0 counts as +0."""
    keys = key_of(values)
    return where(equal(keys, -1), 0, keys) if values.dtype.kind == "f" else keys


def _keys(around: Neighbourhood) -> Elements:
    return replace(around.raw, values=key_of(around.raw.values))


def _extreme(op: str, around: Neighbourhood) -> Node:
    return value_of(_keys(around).extreme(op)[0], around.dtype)
