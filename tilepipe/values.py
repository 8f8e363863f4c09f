"""Numbers as users give them. The command line checks its options with these, before NumPy is loaded."""

import numbers
import operator
from collections.abc import Iterable
from typing import Any

from tilepipe.errors import RequestError

Number = int | float


def as_number(name: str, value: Any) -> Number:
    """A plain int or float. Integers never pass through a float, which would round those past 2^53."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, str):
        for parse in int, float:
            try:
                return parse(value)
            except ValueError:
                continue
    raise RequestError(f"{name} {value!r} is not a number")


def whole_numbers(name: str, value: Any, count: int | None = None) -> tuple[int, ...]:
    """One integer or several as a tuple. With `count`, a lone integer is repeated and any other length refused."""
    lone = not isinstance(value, Iterable) or getattr(value, "ndim", 1) == 0
    try:
        found = (
            (operator.index(value),) * (1 if count is None else count) if lone else tuple(map(operator.index, value))
        )
    except TypeError:
        raise RequestError(f"{name} {value!r} must be a whole number, or one for each axis") from None
    if count is not None and len(found) != count:
        raise RequestError(f"{name} {value!r} has {len(found)} numbers for {count} axes; give one, or one an axis")
    return found
