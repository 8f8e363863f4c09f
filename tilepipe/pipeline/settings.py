"""The keys of a pipeline file, and the checking of each one's value before any input is opened."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from tilepipe.backends.choice import BACKENDS
from tilepipe.compression import parse_codec
from tilepipe.errors import RequestError, require_choice, suggestion
from tilepipe.ops.missing import HOLES
from tilepipe.pipeline.yaml_tree import Item
from tilepipe.planner.layout_choice import LAYOUTS
from tilepipe.planner.resources import parse_limit, positive
from tilepipe.values import as_number, whole_numbers

Reader = Callable[[str, Item], Any]

_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def text(name: str, item: Item) -> str:
    """As it was spelled, though it may look like a number."""
    if not item.text or "\0" in item.text:
        hint = "; put it in quotes if it starts with {" * isinstance(item.value, dict)
        raise RequestError(f"{name} must be one line of text{hint}")
    return item.text


def numbers(name: str, item: Item) -> Any:
    """A whole number, a list of them, or the command line's 5,9."""
    value = item.plain()
    if isinstance(value, str) and all(part.strip().removeprefix("-").isdecimal() for part in value.split(",")):
        value = [int(part) for part in value.split(",")]
    if any(isinstance(each, bool) for each in (value if isinstance(value, list) else [value])):
        raise RequestError(f"{name} must be a whole number, or one for each axis")
    return whole_numbers(name, value)


def _sides(name: str, item: Item) -> Any:
    sides = numbers(name, item)
    if not 1 <= len(sides) <= 3 or min(sides) < 1:
        raise RequestError(f"{name} must be one to three positive numbers, like 1024")
    return sides


def _whole(name: str, item: Item) -> int:
    if type(number := item.unquoted()) is not int or number < 0:
        raise RequestError(f"{name} {item.plain()!r} must be a whole number")
    return number


def _count(name: str, item: Item) -> int | None:
    return positive(name, _whole(name, item))


def _switch(name: str, item: Item) -> bool:
    if (word := text(name, item).lower()) not in _SWITCHES:
        raise RequestError(f"{name} {word!r} is unknown; {suggestion(word, ('true', 'false'))}use true or false")
    return _SWITCHES[word]


def _choice(choices: tuple[str, ...], name: str, item: Item) -> str:
    return require_choice(name, text(name, item), choices)


def _checked(check: Callable[[Any], object], name: str, item: Item) -> str:
    check(text(name, item))
    return text(name, item)


def _nodata(name: str, item: Item) -> Any:
    if item.value in ("auto", "none"):
        return item.value
    try:
        return as_number(name, item.text if isinstance(item.value, bool) else item.plain())
    except RequestError as error:
        raise RequestError(f"{error}; {suggestion(item.text, ('auto', 'none'))}use auto, none or a number") from error


def seconds(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise RequestError(f"{name} {value!r} must be a number of seconds, 0 or more")
    return value


# By section. The names are those of `process`'s keywords.
SETTINGS: dict[str | None, dict[str, Reader]] = {
    None: {
        "nodata": _nodata,
        "holes": partial(_choice, HOLES),
        "axes": text,
        "series": _whole,
        "level": _whole,
        "array": text,
        "settle": lambda name, item: seconds(name, item.unquoted()),
        "allow_empty": _switch,
    },
    "storage": {
        "layout": partial(_choice, LAYOUTS),
        "zarr_format": lambda name, item: int(_choice(("2", "3"), name, item)),
        "codec": partial(_checked, parse_codec),
        "chunk": _sides,
        "pyramid": _switch,
        "update": _switch,
    },
    "cluster": {
        "backend": partial(_choice, BACKENDS),
        "devices": numbers,
        "workers": _count,
        "streams": _count,
        "memory_limit": partial(_checked, parse_limit),
        "scheduler": text,
        "tile": _sides,
        "batch": _count,
    },
}


def check_overrides(given: dict[str, Any]) -> None:
    """So that a wrong flag is one error, and not one for each file."""
    for key, value in given.items():
        for readers in (readers for readers in SETTINGS.values() if key in readers and key != "scheduler"):
            is_list = isinstance(value, list | tuple)
            readers[key](key, Item([Item(each, 0) for each in value], 0) if is_list else Item(value, 0, str(value)))
