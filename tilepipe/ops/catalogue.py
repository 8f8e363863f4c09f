"""From a filter's name and parameters to its definition."""

import os
from collections.abc import Mapping
from typing import Any

from tilepipe.errors import RequestError, suggestion
from tilepipe.ops import order_statistics, statistics, weighted  # noqa: F401  # which declare the filters
from tilepipe.ops.built_in import DECLARED, Meaning
from tilepipe.ops.formula import Definition

BUILT_IN = {name: declared for name, declared in DECLARED.items() if hasattr(declared, "help")}


def meaning_of(step: Mapping[str, Any]) -> Meaning:
    """Of a step as a record has it. A user's function may have any name."""
    return Meaning.OTHER if "args" in step or step["filter"] not in DECLARED else DECLARED[step["filter"]].meaning


def check_name(function: object) -> str:
    """A built-in's name or a reference to a file; empty for a callable."""
    name = "" if callable(function) else os.fspath(function) if isinstance(function, os.PathLike) else function
    if isinstance(name, str) and (
        callable(function) or name in BUILT_IN or ":" in name or name.endswith((".py", ".cu"))
    ):
        return name
    raise RequestError(
        f"filter {name!r} is unknown; {suggestion(name, BUILT_IN)}use file.py:function, file.cu:function "
        f"or one of: {', '.join(BUILT_IN)}"
    )


def define(function: object, arguments: Mapping[str, Any]) -> Definition:
    if (name := check_name(function)) in BUILT_IN:
        return BUILT_IN[name].of(dict(arguments))
    from tilepipe.ops.functions import load_function  # and all of the tracing

    return load_function(function if callable(function) else name, arguments)
