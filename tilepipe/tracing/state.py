"""Tells whether a function would still trace as it did, so that a repeated call need not trace it again.

It knows a short list of kinds of value. Anything else, be it a dict, an object, a class or a module, is unknown.
"""

import builtins
import dis
import math
import types
from collections.abc import Hashable
from functools import lru_cache
from typing import Any

import numpy as np

from tilepipe.tracing.copies import code_objects, is_library, names_used
from tilepipe.tracing.namespace import NUMPY_NAMES

_EXACT_TYPES = frozenset({int, str, type(None)})
_PLAIN_TYPES = _EXACT_TYPES | {bool, float}
_FUNCTION_TYPES = frozenset({np.ufunc, type(np.mean)})
_NUMPY, _MATH = vars(np), vars(math)
# Other ufuncs may wrap a Python function, as those of `frompyfunc` do.
_PURE_FUNCTIONS = frozenset(
    each for each in (*_NUMPY.values(), *vars(np.linalg).values()) if type(each) in _FUNCTION_TYPES
)
_PURE_NAMES = frozenset(
    {"dtype", "finfo", "mgrid", "ogrid", "ndindex", "float", "int", "len", "range", "enumerate", "zip", "reversed"}
    | {"list", "tuple", "slice", "sorted", "map", "isinstance", "ValueError"}
)
_CHANGING_STEPS = frozenset({"IMPORT_NAME", "STORE_GLOBAL", "DELETE_GLOBAL"})
_MOST_BYTES = 2**16

# By id: the number of each mutable value in the order met, and the value, which must live on to keep its id.
_Seen = dict[int, tuple[int, Any]]


class _Unknown(Exception):
    pass


def state_of(*values: Any) -> Hashable | None:
    """All that `values` hold and, if they are functions, can read. None if some of that could change unseen."""
    try:
        return tuple(_state(values, {}))
    except (_Unknown, ValueError, RecursionError):  # an empty cell raises the second
        return None


def _state(value: Any, seen: _Seen) -> Any:
    kind = type(value)
    if kind is list or kind is np.ndarray or kind is types.FunctionType:
        if id(value) in seen:
            return "seen", seen[id(value)][0]
        seen[id(value)] = len(seen), value
    if kind is tuple or kind is list:
        return kind, *[each if type(each) in _EXACT_TYPES else _state(each, seen) for each in value]
    if kind is float or kind is bool:
        return kind, repr(value)  # equality would take -0.0 for 0.0, and 1 for 1.0 or True
    if kind is types.FunctionType and not is_library(value.__code__.co_filename):
        return _function_state(value, seen)
    if value is np or value is math or (kind in _FUNCTION_TYPES and value in _PURE_FUNCTIONS):
        return value
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biuf":  # noqa: SIM102
        if value.nbytes <= _MOST_BYTES:
            return kind, value.dtype, value.shape, value.strides, value.tobytes()
    raise _Unknown


def _function_state(function: Any, seen: _Seen) -> Any:
    if vars(function):
        raise _Unknown
    names, constants = _names(function.__code__, next(reversed(_NUMPY)), next(reversed(_MATH)))
    read = [*map(function.__globals__.get, names), function.__defaults__]
    for module, name in constants:
        read.append(module.get(name))
    for cell in function.__closure__ or ():
        read.append(cell.cell_contents)
    if function.__kwdefaults__:
        read += function.__kwdefaults__.items()
    return function.__code__, _state(tuple(read), seen)


@lru_cache(maxsize=256)
def _names(code: types.CodeType, *newest: str) -> tuple[list[str], list[tuple[dict[str, Any], str]]]:
    """Those of globals and attributes; and those among them of constants in NumPy and `math`, which can be assigned.

    The answer holds until those modules get other `newest` members.
    """
    names = list(dict.fromkeys(names_used(code)))
    steps = (step.opname for each in code_objects(code) for step in dis.get_instructions(each))
    if not all(map(_is_pure, names)) or _CHANGING_STEPS.intersection(steps):
        raise _Unknown
    members = ((module, name) for module in (_NUMPY, _MATH) for name in names if name in module)
    return names, [(module, name) for module, name in members if type(module[name]) in _PLAIN_TYPES]


def _is_pure(name: str) -> bool:
    """Whether what NumPy or Python has under `name`, if anything, is known to read nothing but its arguments."""
    # These lead to namespaces, where a global is found by a text and not by its name, or beyond a view of an array.
    if name.startswith("__") or name.endswith("_frame") or name == "base":
        return False
    if type(_MATH.get(name)) not in (*_PLAIN_TYPES, types.BuiltinFunctionType):
        return False
    if name in _PURE_NAMES or name in NUMPY_NAMES:
        return True
    if name in _NUMPY or name in np.__all__:
        kind = type(_NUMPY.get(name, np))
        return kind in _PLAIN_TYPES or (kind in _FUNCTION_TYPES and _NUMPY[name] in _PURE_FUNCTIONS)
    return name not in vars(builtins)
