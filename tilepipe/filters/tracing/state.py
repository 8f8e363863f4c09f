"""Tells whether a function would still trace as it did, so that a repeated call need not trace it again."""

import builtins
import dis
import types
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any

import numpy as np

from tilepipe.filters.tracing.copies import code_objects, is_library, names_used
from tilepipe.filters.tracing.namespace import NUMPY_NAMES

_PLAIN_TYPES = frozenset({bool, int, float, str, type(None)})
_FIXED_TYPES = frozenset({np.ufunc, type(np.mean)})
_PURE_MODULES = ("numpy", "math")
_PURE_NAMES = frozenset(
    {"dtype", "finfo", "mgrid", "ogrid", "ndindex", "float", "int", "len", "range", "enumerate", "zip", "reversed"}
    | {"list", "tuple", "slice", "sorted", "map", "isinstance"}
)
_MOST_BYTES = 2**16


class _Unknown(Exception):
    pass


def state_of(*values: Any) -> Hashable | None:
    """All that `values` hold and, if they are functions, can read. None if some of that could change unseen."""
    try:
        return tuple(_state(values, set()))
    except (_Unknown, ValueError):  # an empty cell raises the second
        return None


def _state(value: Any, seen: set[Callable[..., Any]]) -> Any:
    kind = type(value)
    if kind in _PLAIN_TYPES:
        return repr(value)  # equality would take -0.0 for 0.0, and 1 for 1.0
    if kind is tuple or kind is list:
        return kind, *[repr(each) if type(each) in _PLAIN_TYPES else _state(each, seen) for each in value]
    if kind is types.FunctionType and not is_library(value.__code__.co_filename):
        return _function_state(value, seen)
    if kind in _FIXED_TYPES or (kind is types.ModuleType and value.__name__ in _PURE_MODULES):
        return value
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biuf":  # noqa: SIM102
        if value.nbytes <= _MOST_BYTES:
            return kind, value.dtype, value.shape, value.tobytes()
    raise _Unknown


def _function_state(function: Any, seen: set[Callable[..., Any]]) -> Any:
    if function in seen:
        return function.__code__
    if vars(function):
        raise _Unknown
    seen.add(function)
    scope, names = function.__globals__, _names(function.__code__)
    read = [scope.get(name) for name in names]
    read += [cell.cell_contents for cell in function.__closure__ or ()]
    read += function.__defaults__, function.__kwdefaults__ and list(function.__kwdefaults__.items())
    return function.__code__, _state(read, seen)


@lru_cache(maxsize=256)
def _names(code: types.CodeType) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(names_used(code)))
    steps = (step.opname for each in code_objects(code) for step in dis.get_instructions(each))
    if not all(map(_is_pure, names)) or {"IMPORT_NAME", "STORE_GLOBAL"}.intersection(steps):
        raise _Unknown
    return names


def _is_pure(name: str) -> bool:
    """Whether what NumPy or Python has under `name`, if anything, is known to read nothing but its arguments."""
    if name in _PURE_NAMES or name in NUMPY_NAMES:
        return True
    if name in vars(np) or name in np.__all__:
        return type(vars(np).get(name)) in _FIXED_TYPES | _PLAIN_TYPES
    return name not in vars(builtins)
