"""What is known of a result's values before any pixel is read, so that a cast which would ruin them is refused."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilepipe.expressions.graph import DType
from tilepipe.graph.language import Call, Name, Number, Tree, printed

_GIVE_TRUTHS = ("less", "greater", "equal", "not_equal", "logical", "is", "missing", "signbit")
_ROUND = ("floor", "ceil", "trunc", "rint", "sign")


class Range(NamedTuple):
    low: float = -math.inf
    high: float = math.inf
    is_whole: bool = False

    @classmethod
    def of_type(cls, dtype: DType) -> "Range":
        if dtype.kind == "f":
            return cls()
        return cls(0, 1, True) if dtype.kind == "b" else cls(np.iinfo(dtype).min, np.iinfo(dtype).max, True)

    @classmethod
    def around(cls, ends: Sequence[float], *, is_whole: bool) -> "Range":
        return cls(is_whole=is_whole) if any(map(math.isnan, ends)) else cls(min(ends), max(ends), is_whole)

    def fits(self, dtype: DType) -> bool:
        held = Range.of_type(dtype)
        return held.low <= self.low and self.high <= held.high

    def collapse_in(self, dtype: DType) -> str | None:
        """Why nothing would be left of such values in `dtype`, if so."""
        held, lies = Range.of_type(dtype), f"the result lies between {self.low:g} and {self.high:g}"
        if dtype.kind not in "iu" or self.low == self.high:
            return None
        if not self.is_whole and self.low >= -1 and self.high <= 1:
            return f"{lies}, so {dtype} would keep almost nothing of it; multiply it first, or keep it as float32"
        if self.high <= held.low or self.low >= held.high:
            return f"{lies}, so all of it would saturate in {dtype}; rescale it, or ask for a type that holds it"
        return None


def range_of(tree: Tree, operands: Sequence[Range]) -> Range:
    if isinstance(tree, Name):
        return operands[int(tree.name)]
    if isinstance(tree, Number):
        value = float(tree.value)
        return Range.around([value], is_whole=value.is_integer() or math.isnan(value))
    name, given = tree.name, [range_of(each, operands) for each in tree.arguments]
    first, last, is_whole = given[0], given[-1], all(each.is_whole for each in given)
    if name.startswith(_GIVE_TRUTHS):
        return Range(0, 1, True)
    if name in ("sin", "cos", "tanh") or _is_normalised_difference(tree, operands):
        return Range(-1, 1)
    if name == "where":
        # A NaN there only makes pixels missing.
        sides = [each for each, side in zip(given[1:], tree.arguments[1:], strict=True) if printed(side) != "nan"]
        ends = [end for each in sides or given[1:] for end in each[:2]]
        return Range.around(ends, is_whole=all(each.is_whole for each in sides))
    if name == "clip":
        return Range.around([min(max(first[end], given[1][end]), last[end]) for end in (0, 1)], is_whole=is_whole)
    if name == "absolute":
        return Range(max(first.low, -first.high, 0), max(-first.low, first.high), is_whole)
    is_monotonic = name in ("add", "subtract", "multiply", "minimum", "maximum", "negative", "positive", *_ROUND)
    if not is_monotonic and not (name == "divide" and (last.low > 0 or last.high < 0)):
        return Range()
    with np.errstate(all="ignore"):
        ends = getattr(np, name)(*np.ix_(*(np.array(each[:2], float) for each in given))).ravel().tolist()
    return Range.around(ends, is_whole=name in _ROUND or (is_whole and name != "divide"))


def _is_normalised_difference(tree: Call, operands: Sequence[Range]) -> bool:
    """(a - b) / (a + b), of values that are never negative."""
    top, bottom = tree.arguments[0], tree.arguments[-1]
    if tree.name != "divide" or not isinstance(top, Call) or not isinstance(bottom, Call):
        return False
    return (
        (top.name, bottom.name) == ("subtract", "add")
        and sorted(map(printed, top.arguments)) == sorted(map(printed, bottom.arguments))
        and all(range_of(each, operands).low >= 0 for each in top.arguments)
    )
