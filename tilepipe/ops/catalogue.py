"""From a filter's name and parameters to its definition."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from tilepipe.errors import RequestError, suggestion
from tilepipe.ops.formula import Definition
from tilepipe.ops.functions import PythonFunction, load_function
from tilepipe.ops.rank import RANK_FILTERS
from tilepipe.ops.statistics import STATISTICS, Despike, Statistic
from tilepipe.ops.weighted import Convolve, Gaussian
from tilepipe.tracing.trace import WindowFunction

_WITH_PARAMETER: dict[str, Callable[[Any], Definition]] = {
    "despike": Despike,
    "convolve": Convolve,
    "gaussian": Gaussian,
}
# Each built-in filter that has a parameter: its name, and an example.
PARAMETERS = {
    "percentile": ("percentile", "10"),
    "rank": ("rank", "10"),
    "despike": ("threshold", "100"),
    "convolve": ("weights", "weights.npy"),
    "gaussian": ("sigma", "2.5"),
}
BUILT_IN = (*RANK_FILTERS, *STATISTICS, *_WITH_PARAMETER)
SIZED_BY_PARAMETER = ("convolve", "gaussian")


def is_rank_filter(function: object) -> bool:
    return isinstance(function, str) and function in RANK_FILTERS


def parameter_of(name: str, arguments: Mapping[str, Any]) -> Any:
    """The one parameter of a built-in filter, or None if it has none."""
    parameter, example = PARAMETERS.get(name, (None, None))
    for key in arguments:
        if key != parameter:
            raise RequestError(f"the {name} filter takes no {key!r}" + (f"; it takes {parameter}" if parameter else ""))
    if parameter is not None and arguments.get(parameter) is None:
        option = f"--{name} " if is_rank_filter(name) else f"--arg {parameter}="
        raise RequestError(f"the {name} filter needs its {parameter}, as in {option}{example}")
    return None if parameter is None else arguments[parameter]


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
    """Any filter but the rank filters, which have kernels of their own."""
    if callable(function):
        return PythonFunction(
            WindowFunction(function, getattr(function, "__name__", type(function).__name__), arguments)
        )
    if (name := check_name(function)) not in BUILT_IN:
        return load_function(name, arguments)
    parameter = parameter_of(name, arguments)
    return Statistic(name) if name in STATISTICS else _WITH_PARAMETER[name](parameter)
