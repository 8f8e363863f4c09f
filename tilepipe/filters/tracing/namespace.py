"""Stand-ins for what NumPy's dispatch does not reach, such as `np.array`, `np.float32`, `max` and `math.sqrt`.

A function is traced as a copy whose globals name these stand-ins. The user's own module is never changed.
"""

import builtins
import functools
import math
import sysconfig
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tilepipe.filters.tracing.array import HANDLERS, Traced, as_traced, known, traced_in

_SCALAR_TYPES = (np.bool_, *(np.dtype(code).type for code in np.typecodes["AllInteger"] + "efd"))
_MATH_NAMES = {
    "pow": "power",
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
}
_MATH_SAME = (
    *("sqrt", "cbrt", "exp", "exp2", "expm1", "log2", "log10", "log1p", "sin", "cos", "tan", "sinh", "cosh", "tanh"),
    *("fabs", "fmod", "hypot", "copysign", "degrees", "radians", "isnan", "isinf", "isfinite"),
)
_LIBRARY_FOLDERS = tuple(
    f"{folder}/" for folder in (Path(np.__file__).parents[1], Path(__file__).parents[2], sysconfig.get_path("stdlib"))
)


class _StandIn:
    """A module with some of its names replaced."""

    def __init__(self, module: types.ModuleType, replaced: dict[str, Any]) -> None:
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class _Converter(type):
    """A type like `float` that also converts traced values. It still serves as a dtype and in `isinstance`."""

    real: type
    dtype: np.dtype[Any]

    def __call__(cls, *arguments: Any, **options: Any) -> Any:
        if not _varies(arguments):
            return cls.real(*known(arguments), **options)
        converted = as_traced(*arguments).astype(cls.dtype)
        return converted if issubclass(cls.real, np.generic) else converted.item()

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, cls.real)

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.real, name)


@functools.cache
def _converter(real: type) -> type:
    return _Converter(real.__name__, (), {"real": real, "dtype": np.dtype(real)})


def _varies(value: Any) -> bool:
    return any(not each.is_constant for each in traced_in(value))


def _maker(function: Callable[..., Any]) -> Callable[..., Any]:
    """Its arrays are traced ones, so that they can be indexed by, and filled with, values that depend on pixels."""

    def make(*arguments: Any, **options: Any) -> Any:
        array = function(*known(arguments), **options)
        return as_traced(array) if array.dtype.kind in "biuf" and array.itemsize <= 8 else array

    return make


def _array(values: Any, dtype: Any = None, *, copy: bool | None = True, ndmin: int = 0, order: Any = None) -> Any:
    if not any(True for _ in traced_in(values)):
        return _maker(np.array)(values, dtype, ndmin=ndmin)
    array = as_traced(values)
    array = array.astype(array.dtype if dtype is None else dtype, copy=bool(copy))
    return array if array.ndim >= ndmin else array.reshape((1,) * (ndmin - array.ndim) + array.shape)


def _full(shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    return HANDLERS[np.full_like](as_traced(fill_value), fill_value, dtype, shape=known(shape))


def _taking_lists(function: Callable[..., Any]) -> Callable[..., Any]:
    """NumPy does not look inside a list, as in `np.max([a, b])`, for arrays with their own dispatch."""

    def call(*arguments: Any, **options: Any) -> Any:
        if arguments and isinstance(arguments[0], list | tuple) and _varies(arguments[0]):
            return function(as_traced(arguments[0]), *arguments[1:], **options)
        return function(*arguments, **options)

    return call


def _extreme(real: Callable[..., Any], beats: Callable[[Any, Any], Any], *arguments: Any, **options: Any) -> Any:
    """Python's own rule, NaN and all: a later value wins only if it compares as better."""
    values = list(arguments[0]) if len(arguments) == 1 else list(arguments)
    if options or not _varies(values):
        return real(values, **options)
    return functools.reduce(lambda best, value: np.where(beats(value, best), value, best), values)


def _truth(real: Callable[..., Any], reduce: Callable[[Any], Any], items: Any) -> Any:
    if isinstance(items, Traced) and items.ndim == 1:
        return reduce(items)
    values = list(items)
    return reduce(as_traced(values)) if _varies(values) else real(values)


def _from_math(real: Callable[..., Any], ufunc: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        if not _varies(arguments):
            return real(*arguments)
        return ufunc(*(as_traced(each).astype(float).item() for each in arguments))

    return call


def _to_int(ufunc: np.ufunc) -> Callable[[Any], Any]:
    return lambda value: ufunc(value).astype(int).item()


_NUMPY_NAMES = {
    **{name: _converter(value) for name, value in vars(np).items() if any(value is each for each in _SCALAR_TYPES)},
    **{
        name: _taking_lists(value)
        for name, value in vars(np).items()
        if callable(value) and not isinstance(value, np.ufunc) and value in HANDLERS and name != "select"
        if "stack" not in name and name != "concatenate"
    },
    **{name: _maker(getattr(np, name)) for name in ("zeros", "ones", "arange", "eye", "linspace")},
    **dict.fromkeys(("asarray", "asanyarray", "ascontiguousarray"), functools.partial(_array, copy=None)),
    "array": _array,
    "empty": _maker(np.zeros),
    "full": _full,
}
_MATH = {
    **{
        name: _from_math(getattr(math, name), getattr(np, _MATH_NAMES.get(name, name)))
        for name in (*_MATH_SAME, *_MATH_NAMES)
    },
    **{name: _from_math(getattr(math, name), _to_int(getattr(np, name))) for name in ("floor", "ceil", "trunc")},
    "log": _from_math(
        math.log, lambda value, base=None: np.log(value) if base is None else np.log(value) / np.log(base)
    ),
}
_BUILTINS = {
    **vars(builtins),
    **{real.__name__: _converter(real) for real in (bool, int, float)},
    "min": functools.partial(_extreme, min, np.less),
    "max": functools.partial(_extreme, max, np.greater),
    "any": functools.partial(_truth, any, np.any),
    "all": functools.partial(_truth, all, np.all),
    "len": lambda sized: sized.size if isinstance(sized, Traced) and sized.is_selection else len(sized),
}

XP = _StandIn(np, _NUMPY_NAMES)
_REPLACEMENTS = {
    id(np): XP,
    id(math): _StandIn(math, _MATH),
    **{id(getattr(np, name)): value for name, value in _NUMPY_NAMES.items()},
    **{id(getattr(math, name)): value for name, value in _MATH.items()},
}


def with_stand_ins(function: Any) -> Any:
    """A copy of `function`, and of the helpers that it reaches in its own module or beside it."""
    scopes: dict[int, dict[str, Any]] = {}
    copies: dict[int, Any] = {}

    def replace(value: Any) -> Any:
        if id(value) in _REPLACEMENTS:
            return _REPLACEMENTS[id(value)]
        if isinstance(value, functools.partial):
            return functools.partial(replace(value.func), *value.args, **value.keywords)
        if isinstance(value, types.MethodType):
            return types.MethodType(replace(value.__func__), value.__self__)
        if not isinstance(value, types.FunctionType) or (
            value is not function and is_library(value.__code__.co_filename)
        ):
            return value
        if id(value) not in copies:
            scope = scopes.setdefault(id(value.__globals__), {**value.__globals__, "__builtins__": _BUILTINS})
            cells = tuple(types.CellType() for _ in value.__closure__ or ())
            copy = copies[id(value)] = types.FunctionType(value.__code__, scope, value.__name__, None, cells)
            copy.__defaults__ = tuple(map(replace, value.__defaults__ or ()))
            copy.__kwdefaults__ = {name: replace(each) for name, each in (value.__kwdefaults__ or {}).items()}
            for cell, original in zip(cells, value.__closure__ or (), strict=True):
                if original != types.CellType():
                    cell.cell_contents = replace(original.cell_contents)
            for name in names_used(value.__code__):
                if name in value.__globals__:
                    scope[name] = replace(value.__globals__[name])
        return copies[id(value)]

    return replace(function)


def names_used(code: types.CodeType) -> Iterator[str]:
    return (name for each in code_objects(code) for name in each.co_names)


def code_objects(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from code_objects(inner)


def is_library(filename: str) -> bool:
    return filename.startswith((*_LIBRARY_FOLDERS, "<frozen"))
