"""What rewritten code calls (rewriting.py): both sides of a branch run in turn, and their values are joined.

A loop with an `if` for each pixel then takes one path, where following each way on its own would take 2 ** pixels.
"""

import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tilepipe.expressions.conversions import cast
from tilepipe.expressions.graph import DType, Node
from tilepipe.expressions.operations import BOOL, FLOAT64, INT64, TRUE, both, negate, where
from tilepipe.tracing.array import Traced, as_traced, is_python_number, varies
from tilepipe.tracing.paths import predicate
from tilepipe.tracing.refusals import Untraceable

_NUMERIC = Traced | np.ndarray | np.generic | numbers.Real
_MOST_KEYS = 1024
_UNBOUND = object()


class Branch:
    """An `if` statement whose sides assign `names`."""

    def __init__(self, test: Any, *names: str) -> None:
        self._condition, self._names, self._outer = _condition(test), names, predicate.get()
        self.is_split = self._condition is not None
        self._holds = self.is_split or bool(test)

    def enter_first(self, scope: Mapping[str, Any]) -> bool:
        if self._condition is not None:
            if any(isinstance(each, Iterator) for each in scope.values()):
                raise Untraceable("an iterator may be used up under a condition on pixels")
            self._kept = self._values(scope)
            predicate.set(both(self._outer, self._condition))
        return self._holds

    def rewound(self, scope: Mapping[str, Any]) -> list[Any]:
        before, self._kept = self._kept, self._values(scope)
        return before

    def enter_second(self) -> bool:
        if self._condition is not None:
            predicate.set(both(self._outer, negate(self._condition)))
        return self.is_split or not self._holds

    def joined(self, scope: Mapping[str, Any]) -> list[Any]:
        assert self._condition is not None
        predicate.set(self._outer)
        return [join(self._condition, *pair) for pair in zip(self._kept, self._values(scope), strict=True)]

    def _values(self, scope: Mapping[str, Any]) -> list[Any]:
        return [scope.get(name, _UNBOUND) for name in self._names]


def choose(test: Any, first: Callable[[], Any], second: Callable[[], Any]) -> Any:
    if (condition := _condition(test)) is None:
        return first() if test else second()
    return join(condition, first(), second())


def conjunction(first: Any, second: Callable[[], Any]) -> Any:
    return choose(first, second, lambda: first)


def disjunction(first: Any, second: Callable[[], Any]) -> Any:
    return choose(first, lambda: first, second)


def negation(test: Any) -> Any:
    return not test if (condition := _condition(test)) is None else Traced.of(negate(condition), weak=True)


def truth(test: Any) -> Any:
    return bool(test) if (condition := _condition(test)) is None else Traced.of(condition, weak=True)


def settled(value: Any) -> Any:
    """For `is` and `match`, which know True and False by their identity."""
    if type(value) is tuple and any(isinstance(each, Traced) for each in value):
        return tuple(map(settled, value))
    return bool(value) if isinstance(value, Traced) and value.weak and value.dtype == BOOL else value


def changed(target: Any) -> Any:
    """Only a traced array knows on which side of a branch it is changed."""
    if predicate.get() != TRUE and not isinstance(target, Traced | np.generic | numbers.Number | tuple | str):
        raise Untraceable(f"a {type(target).__name__} is changed under a condition on pixels")
    return target


class Table:
    """Lets pixels index what is no traced array."""

    def __init__(self, entries: Any) -> None:
        self._entries = entries

    def __getitem__(self, key: Any) -> Any:
        entries = self._entries
        if not varies(key):
            return entries[key]
        if type(entries) is dict and len(entries) <= _MOST_KEYS and isinstance(key, Traced) and not key.ndim:
            *others, (_, found) = entries.items()
            for each, entry in others:
                found = choose(key == each, lambda entry=entry: entry, lambda found=found: found)  # type: ignore[misc]
            return found
        if type(entries) in (list, tuple) and all(map(_is_number, entries)):
            found = as_traced(entries)[key]
            return found.item() if all(map(is_python_number, entries)) else found
        return (as_traced(entries) if type(entries) is np.ndarray else entries)[key]


def join(condition: Node, first: Any, second: Any) -> Any:
    # Python would raise where it met the unbound one.
    if first is second or second is _UNBOUND:
        return first
    if first is _UNBOUND:
        return second
    if type(first) is type(second) is tuple and len(first) == len(second):
        return tuple(join(condition, *pair) for pair in zip(first, second, strict=True))
    if not isinstance(first, _NUMERIC) or not isinstance(second, _NUMERIC):
        raise Untraceable(f"the sides of a condition give a {type(first).__name__} and a {type(second).__name__}")
    one, other = as_traced(first), as_traced(second)
    if one.places.shape != other.places.shape:
        raise Untraceable("the sides of a condition give arrays of different shapes")
    dtype = joined_type(one, other)
    # In a narrow integer, the arithmetic that follows would wrap on one side only.
    if dtype.kind != "f" and any(each.dtype.kind in "iu" and each.dtype != dtype for each in (one, other)):
        raise Untraceable(f"the sides of a condition give {one.dtype} and {other.dtype}")
    selected = where(condition, one.selected, other.selected)
    node = where(condition, cast(one.node, dtype), cast(other.node, dtype))
    result = Traced.of(node, one.places.shape, selected, one.weak and other.weak)
    for each in (one, other, result) if result.ndim else ():
        each.storage.is_frozen = True  # the result stands for either, and would not see it change
    return result


def joined_type(one: Traced, other: Traced) -> DType:
    """It holds both, except that a Python float is rounded to an array's float, as it is in arithmetic."""
    if one.dtype == other.dtype:
        return one.dtype
    for weak, strong in (one, other), (other, one):
        if weak.weak and not strong.weak and strong.dtype.kind == "f" and weak.is_constant:
            number = weak.node.values.item()
            held = float(strong.dtype.type(number))
            if held == number or (weak.dtype.kind == "f" and not abs(held - number) > 1e-7 * abs(number)):
                return strong.dtype
    dtype: DType = np.result_type(one.dtype, other.dtype)
    return FLOAT64 if dtype.kind == "f" else INT64


def _condition(test: Any) -> Node | None:
    """None unless it is one value that depends on pixels."""
    is_open = isinstance(test, Traced) and not test.is_constant and not test.is_selection and test.size == 1
    return cast(test.node, BOOL) if is_open else None


def _is_number(value: Any) -> bool:
    return isinstance(value, _NUMERIC) and not getattr(value, "ndim", 0)
