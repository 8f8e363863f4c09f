"""Stand-ins for Python's built-in functions and for `math`, which would ask a traced value for a real number."""

import builtins
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tilepipe.tracing.array import Traced, as_traced, is_python_number, varies
from tilepipe.tracing.counting import Bins
from tilepipe.tracing.namespace import converter, specimen
from tilepipe.tracing.refusals import Untraceable

_RENAMED = {
    "pow": "power",
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
}
_SAME = (
    *("sqrt", "cbrt", "exp", "exp2", "expm1", "log2", "log10", "log1p", "sin", "cos", "tan", "sinh", "cosh", "tanh"),
    *("fabs", "fmod", "copysign", "degrees", "radians", "isnan", "isinf", "isfinite"),
)


def _is_selection(value: Any) -> bool:
    return isinstance(value, Traced) and value.is_selection


def _extreme(real: Callable[..., Any], beats: Callable[[Any, Any], Any], *arguments: Any, **options: Any) -> Any:
    """Python's own rule, NaN and all: a later value wins only if it compares as better."""
    if len(arguments) == 1 and _is_selection(arguments[0]):
        raise Untraceable(f"Python's {real.__name__} cannot go through a selection; use its .{real.__name__}()")
    values = list(arguments[0]) if len(arguments) == 1 else list(arguments)
    if options or not varies(values):
        return real(values, **options)
    result = functools.reduce(lambda best, value: np.where(beats(value, best), value, best), values)
    return result.item() if all(map(is_python_number, values)) else result


def _truth(real: Callable[..., Any], reduce: Callable[[Any], Any], items: Any) -> Any:
    if isinstance(items, Traced) and items.ndim == 1:
        return reduce(items).item()
    values = list(items)
    return reduce(as_traced(values)).item() if varies(values) else real(values)


def _sum(items: Any, /, start: Any = 0) -> Any:
    return start + np.sum(items) if _is_selection(items) or isinstance(items, Bins) else sum(items, start)


def _sorted(items: Any, /, *, key: Any = None, reverse: bool = False) -> list[Any]:
    values = list(items)
    if key is not None or not varies(values) or any(isinstance(each, list | tuple) for each in values):
        return sorted(values, key=key, reverse=reverse)
    ordered = np.sort(as_traced(values))[:: -1 if reverse else 1]
    return list(ordered.tolist() if all(map(is_python_number, values)) else ordered)


def _from_math(real: Callable[..., Any], compute: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        if not varies(arguments):
            return real(*arguments)
        return compute(*(as_traced(each).astype(float) for each in arguments)).item()

    return call


def _to_int(ufunc: np.ufunc) -> Callable[[Any], Any]:
    return lambda value: ufunc(value).astype(int)


def _log(value: Any, base: Any = None) -> Any:
    return np.log(value) if base is None else np.log(value) / np.log(base)


_IN_NUMPY: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, _RENAMED.get(name, name)) for name in (*_SAME, *_RENAMED)},
    **{name: _to_int(getattr(np, name)) for name in ("floor", "ceil", "trunc")},
    "hypot": lambda *sides: abs(functools.reduce(np.hypot, sides)),
    "log": _log,
}
MATH_NAMES = {name: _from_math(getattr(math, name), compute) for name, compute in _IN_NUMPY.items()}
BUILTINS = {
    **vars(builtins),
    **{real.__name__: converter(real) for real in (bool, int, float)},
    "min": functools.partial(_extreme, min, operator.lt),
    "max": functools.partial(_extreme, max, operator.gt),
    "any": functools.partial(_truth, any, np.any),
    "all": functools.partial(_truth, all, np.all),
    "isinstance": lambda value, kinds: isinstance(specimen(value), kinds),
    "len": lambda sized: sized.size if _is_selection(sized) or isinstance(sized, Bins) else len(sized),
    "sorted": _sorted,
    "sum": _sum,
}
