"""From a filter's name and parameters to its definition."""

import os
from collections.abc import Collection, Mapping
from typing import Any

from tilepipe.errors import RequestError, suggestion
from tilepipe.ops import order_statistics, rolling_ball, statistics, weighted  # noqa: F401  # which declare the filters
from tilepipe.ops.built_in import DECLARED, Meaning
from tilepipe.ops.formula import Definition

BUILT_IN = {name: declared for name, declared in DECLARED.items() if "help" in vars(declared)}


# Of the steps that are no filters.
_MEANINGS = {
    **dict.fromkeys(("channel", "channels", "holes", "constant"), Meaning.PIXEL),
    **dict.fromkeys(("unscale", "heights", "middle"), Meaning.AVERAGE),
}


def meaning_of(step: Mapping[str, Any]) -> Meaning:
    """Of a step as a record has it. A user's function may have any name."""
    if "args" in step:
        return Meaning.OTHER
    name = step["filter"]
    return DECLARED[name].meaning if name in DECLARED else _MEANINGS.get(name, Meaning.OTHER)


def scaling_after(step: Mapping[str, Any], scale: float, offset: float) -> tuple[float, float] | None:
    """What turns the step's results into real values, if anything does."""
    if (meaning := meaning_of(step)) in (Meaning.PIXEL, Meaning.AVERAGE):
        return scale, offset
    if meaning is Meaning.SPREAD:
        return abs(scale), 0.0
    if meaning is Meaning.WEIGHTED_SUM:
        return scale, offset * step["total"]
    # A sum holds the offset once for each pixel that is present.
    return (scale, offset) if meaning is Meaning.SUM and not offset else None


def check_name(function: object, names: Collection[str] = BUILT_IN) -> str:
    """One of `names` or a reference to a file; empty for a callable."""
    name = "" if callable(function) else os.fspath(function) if isinstance(function, os.PathLike) else function
    if isinstance(name, str) and (callable(function) or name in names or ":" in name or name.endswith((".py", ".cu"))):
        return name
    raise RequestError(
        f"filter {name!r} is unknown; {suggestion(name, names)}use file.py:function, file.cu:function "
        f"or one of: {', '.join(names)}"
    )


def define(function: object, arguments: Mapping[str, Any]) -> Definition:
    if (name := check_name(function)) in BUILT_IN:
        return BUILT_IN[name].of(dict(arguments))
    from tilepipe.ops.functions import load_function  # and all of the tracing

    return load_function(function if callable(function) else name, arguments)
