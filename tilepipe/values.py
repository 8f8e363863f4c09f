"""Checks of what users give, in Python or as text. Each takes the name to blame, and none needs NumPy."""

import keyword
import math
import numbers
import operator
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tilepipe.errors import RequestError, suggestion

Number = int | float
PathLike = str | os.PathLike[str]
Sides = int | Sequence[int]
Spans = str | Sequence[Any] | Mapping[str, Any]

_SWITCHES = {**dict.fromkeys(("true", "yes", "on", "1"), True), **dict.fromkeys(("false", "no", "off", "0"), False)}
_SPAN = re.compile(r"\s*(?:([^=]*[^=\s])\s*=)?\s*([0-9]{1,30})?\s*(:)?\s*([0-9]{1,30})?\s*")
_EXTENT = re.compile(
    r"\s*(?:([^=]*[^=\s])\s*=)?\s*([-+]?(?:[0-9]{1,30}\.?[0-9]{0,30}|\.[0-9]{1,30})(?:[eE][-+]?[0-9]{1,2})?)\s*([^\W\d_]+)?\s*"
)


class Span(NamedTuple):
    """A region's part of one axis. None is for an axis that is known by its place, and for the axis's end."""

    axis: str | None
    start: int
    stop: int | None

    def __str__(self) -> str:
        return f"{self.axis}=" * bool(self.axis) + f"{self.start}:{'' if self.stop is None else self.stop}"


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


def integers(name: str, value: Any) -> tuple[int, ...]:
    """One, a list of them, or the command line's 5,9."""
    parts = value.split(",") if isinstance(value, str) else value if isinstance(value, list | tuple) else None
    if parts == []:
        raise RequestError(f"{name} is an empty list; give a whole number, or one for each axis")
    if parts and all(re.fullmatch(r"\s*[-+]?[0-9](_?[0-9]){0,29}\s*", str(part)) for part in parts):
        return tuple(map(int, parts))
    return whole_numbers(name, value)


def sides(name: str, value: object) -> tuple[int, ...]:
    if not 1 <= len(found := integers(name, value)) <= 3 or min(found) < 1:
        raise RequestError(f"{name} {','.join(map(str, found))} must be one to three positive numbers, like 1024")
    return found


def index(name: str, value: object, least: int = 0) -> int:
    if not re.fullmatch(r"\+?[0-9]{1,30}", digits := str(value).strip()) or int(digits) < least:
        raise RequestError(f"{name} {value!r} must be a whole number, {least} or more")
    return int(digits)


def count(name: str, value: object) -> int:
    return index(name, value, 1)


def seconds(name: str, value: object) -> float:
    if not 0 <= (number := as_number(name, value)) < math.inf:
        raise RequestError(f"{name} {value!r} must be a number of seconds, 0 or more")
    return number


def byte_count(name: str, value: Any) -> int:
    from dask.utils import parse_bytes

    try:
        size = int(parse_bytes(value))
    except (ValueError, AttributeError, OverflowError):
        size = 0
    if size <= 0:
        raise RequestError(f"{name.replace('_', ' ')} {value!r} is not a size; write it like 4GB")
    return size


def switch(name: str, value: object) -> bool:
    if (word := str(value or False).lower()) not in _SWITCHES:
        raise RequestError(f"{name} {value!r} is unknown; {suggestion(word, ('true', 'false'))}use true or false")
    return _SWITCHES[word]


def text(name: str, value: object) -> str:
    if not isinstance(value, str) or "\0" in value:
        raise RequestError(f"{name} must be one line of text")
    return value


def nodata(name: str, value: Any) -> Number | str | None:
    if value is None or (isinstance(value, str) and value in ("auto", "none")):
        return value
    try:
        return as_number(name, value)
    except RequestError as error:
        raise RequestError(f"{error}; {suggestion(value, ('auto', 'none'))}use auto, none or a number") from error


def region(name: str, value: Any) -> str:
    """As it is typed, from that or from Python's slices, or pairs, in a sequence or by the axes' names."""
    if isinstance(value, Mapping):
        value = ",".join(f"{axis}={_span_text(name, span)}" for axis, span in value.items())
    elif isinstance(value, list | tuple):
        value = ",".join(_span_text(name, span) for span in value)
    return ",".join(map(str, spans_in(value if isinstance(value, str) else _span_text(name, value))))


def _span_text(name: str, span: Any) -> str:
    if isinstance(span, slice | range):
        if span.step not in (None, 1):
            raise RequestError(f"{name} {span!r} has a step; a region takes every pixel")
        span = span.start, span.stop
    return ":".join("" if end is None else str(end) for end in span) if isinstance(span, list | tuple) else str(span)


def spans_in(text: str) -> list[Span]:
    spans = []
    for part in text.split(","):
        axis, start, colon, stop = found.groups() if (found := _SPAN.fullmatch(part)) else (None,) * 4
        if colon:
            spans.append(Span(axis, int(start or 0), None if stop is None else int(stop)))
        elif axis and start and not stop:
            spans.append(Span(axis, int(start), int(start) + 1))
    named = sum(span.axis is not None for span in spans)
    if len(spans) <= text.count(",") or not (named == len(spans) or (not named and len(spans) in (2, 3))):
        raise RequestError(
            f"region {text!r} must be rows and then columns, counted from 0, as in 0:500,1000:1800; "
            "or name each of its axes, as in z=0:10,t=5:6"
        )
    return spans


def bbox(name: str, value: Any) -> tuple[float, ...]:
    parts = value.split(",") if isinstance(value, str) else value if isinstance(value, Iterable) else [value]
    box = tuple(float(as_number(name, part)) for part in parts)
    if len(box) != 4 or not all(map(math.isfinite, box)):
        raise RequestError(f"{name} {value!r} must be four numbers: WEST,SOUTH,EAST,NORTH")
    for low, high, words in (box[0], box[2], ("west", "east")), (box[1], box[3], ("south", "north")):
        if low >= high:
            raise RequestError(
                f"{name} is empty: its {words[0]}, {low:.12g}, must be below its {words[1]}, {high:.12g}"
            )
    return box


def mode(name: str, value: object) -> str:
    """As it is typed, from that or from a mapping of axes to modes."""
    if isinstance(value, Mapping) and value:
        value = ",".join(f"{axis}={each}" for axis, each in value.items())
    if not isinstance(value, str):
        raise RequestError(f"{name} {value!r} must be one mode, or a mapping of axes to modes, as in x=wrap,y=nearest")
    return text(name, value)


class Extent(NamedTuple):
    """A number of pixels or of some unit. None is for an axis that is known by its place."""

    axis: str | None
    number: Number
    unit: str | None

    def __str__(self) -> str:
        return f"{self.axis}=" * bool(self.axis) + f"{self.number}{self.unit or ''}"


def extents_in(name: str, value: Any) -> list[Extent]:
    """From 25um, from z=3,y=5,x=5, or from a number, a sequence or a mapping."""
    if isinstance(value, Mapping):
        parts = [f"{axis}={each}" for axis, each in value.items()]
    else:
        is_lone = not isinstance(value, Iterable) or getattr(value, "ndim", 1) == 0
        parts = value.split(",") if isinstance(value, str) else [str(value)] if is_lone else list(map(str, value))
    found = [_EXTENT.fullmatch(part) for part in parts]
    listed = [Extent(each[1], as_number(name, each[2]), each[3]) for each in found if each]
    axes = {each.axis for each in listed}
    if not listed or len(listed) < len(parts) or (axes != {None} and (None in axes or len(axes) < len(listed))):
        raise RequestError(
            f"{name} {value!r} must be a whole number, or one for each axis; "
            "it may have a unit, and name each of its axes once, as in 25um or t=301"
        )
    return listed


def extents(name: str, value: Any) -> tuple[int, ...] | str:
    """Plain integers as they are, and all else as it is typed."""
    if isinstance(value, Mapping) or re.search(r"[^-+\d\W_]|=", value if isinstance(value, str) else ""):
        return ",".join(map(str, extents_in(name, value)))
    if isinstance(value, list | tuple) and any(isinstance(each, str) for each in value):
        return extents(name, ",".join(map(str, value)))
    return integers(name, value)


def spacing(name: str, value: Any) -> str:
    listed = extents_in(name, value)
    if not all(0 < each.number < math.inf for each in listed) or (len(listed) > 3 and listed[0].axis is None):
        raise RequestError(f"{name} {value!r} must be above 0 for each axis, as in y=0.65um,x=0.65um")
    return ",".join(map(str, listed))


def words(name: str, value: Any) -> tuple[int | str, ...]:
    """Numbers or names: one, a list of them, or the command line's 0,GFP."""
    parts = value.split(",") if isinstance(value, str) else value if isinstance(value, list | tuple) else [value]
    if not parts or not all(isinstance(part, str | numbers.Integral) and str(part).strip() for part in parts):
        raise RequestError(f"{name} {value!r} must be names or whole numbers")
    is_typed = isinstance(value, str)
    return tuple(
        int(part)
        if not isinstance(part, str) or (is_typed and re.fullmatch(r" *-?[0-9]{1,9} *", part))
        else part.strip()
        for part in parts
    )


def identifier(name: str, value: object) -> str:
    """What an expression can call an image."""
    if not isinstance(value, str) or not value.isidentifier() or not value.isascii() or keyword.iskeyword(value):
        raise RequestError(f"{name} {value!r} must be one word of letters, digits and _, such as flat")
    if value in ("input", "pi", "e", "inf", "nan"):
        raise RequestError(f"{name} {value!r} has a meaning of its own in expressions; choose another")
    return value


def named_paths(name: str, value: Any) -> dict[str, str]:
    """From a mapping, or from the command line's NAME=PATH."""
    name, paths = name.rstrip("_"), dict[str, str]()
    listed = value if isinstance(value, list | tuple) else [value]
    for key, path in (
        value.items() if isinstance(value, Mapping) else (str(each).partition("=")[::2] for each in listed)
    ):
        if not isinstance(path, str | os.PathLike) or not os.fspath(path) or key in paths:
            raise RequestError(f"{name} must give each name one path, as in flat=flat.tif, but {key!r} does not")
        paths[identifier("the name", key)] = os.fspath(path)
    return paths


def asks_for_cval(mode: str) -> bool:
    """Of a mode as it is typed."""
    return "constant" in mode or "interior" in mode
