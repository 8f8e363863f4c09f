"""A function is traced as a copy whose names lead to stand-ins, and so are the helpers that it reaches."""

import builtins
import contextlib
import copy
import dis
import functools
import itertools
import math
import sysconfig
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tilepipe.tracing import joins
from tilepipe.tracing.namespace import NUMPY_NAMES, XP, StandIn
from tilepipe.tracing.python_names import BUILTINS, MATH_NAMES
from tilepipe.tracing.refusals import HandlesErrors
from tilepipe.tracing.rewriting import JOINS, LOCALS, rewritten

_LIBRARY_FOLDERS = tuple(
    f"{folder}/" for folder in (Path(np.__file__).parents[1], Path(__file__).parents[1], sysconfig.get_path("stdlib"))
)
_REPLACEMENTS = {
    id(np): XP,
    id(math): StandIn(math, MATH_NAMES),
    **{id(getattr(np, name)): value for name, value in NUMPY_NAMES.items()},
    **{id(getattr(math, name)): value for name, value in MATH_NAMES.items()},
}
# A longer container holds data, not helpers.
_MOST_ITEMS = 1000


def with_stand_ins(function: Any, *, rewrites: bool = False, may_handle_errors: bool = True) -> Any:
    return _Copier(function, rewrites, may_handle_errors).copy_of(function)


def python_source_of(function: Any) -> Any:
    """Behind one of Numba's; any other as it is."""
    return getattr(function, "py_func", function) if type(function).__module__.startswith("numba.") else function


class _Copier:
    def __init__(self, first: Any, rewrites: bool, may_handle_errors: bool) -> None:
        self._first, self._rewrites, self._may_handle_errors = first, rewrites, may_handle_errors
        self._builtins = {**BUILTINS, "__import__": lambda *given: self.copy_of(builtins.__import__(*given))}
        self._builtins |= {JOINS: joins, LOCALS: locals}
        self._scopes: dict[int, dict[str, Any]] = {}
        # Each with its original, which must live on for its id to stay its own.
        self._copies: dict[int, tuple[Any, Any]] = {}

    def copy_of(self, value: Any) -> Any:
        if id(value) in _REPLACEMENTS:
            return _REPLACEMENTS[id(value)]
        if id(value) not in self._copies:
            self._copies[id(value)] = value, value  # for a container that holds itself
            self._copies[id(value)] = self._new_copy(value), value
        return self._copies[id(value)][0]

    def _new_copy(self, value: Any) -> Any:
        if (source := python_source_of(value)) is not value:
            return self.copy_of(source)
        kind = type(value)
        if kind in (list, tuple, dict) and len(value) <= _MOST_ITEMS:
            # This also keeps traced arrays out of a user's cache.
            copies = map(self.copy_of, value.values() if kind is dict else value)
            return kind(zip(value, copies, strict=True) if kind is dict else copies)
        if kind is functools.partial:
            return functools.partial(self.copy_of(value.func), *value.args, **value.keywords)
        if kind is types.MethodType:
            return types.MethodType(self.copy_of(value.__func__), self.copy_of(value.__self__))
        if kind is types.ModuleType:
            return (
                value if is_library(getattr(value, "__file__", None) or "<frozen") else StandIn(value, {}, self.copy_of)
            )
        if kind is types.FunctionType:
            return self._function(value) if value is self._first or is_users(value) else value
        return self._instance(value)

    def _function(self, function: Any) -> Any:
        if not self._may_handle_errors and handles_errors(function.__code__):
            raise HandlesErrors(f"{function.__name__} has an `except`, and a kernel cannot raise for some windows")
        names = function.__globals__
        scope = self._scopes.setdefault(id(names), {**names, "__builtins__": self._builtins})
        cells = tuple(types.CellType() for _ in function.__closure__ or ())
        code = rewritten(function.__code__) if self._rewrites else function.__code__
        result = types.FunctionType(code, scope, function.__name__, None, cells)
        self._copies[id(function)] = result, function
        vars(result).update(vars(function))
        result.__defaults__, result.__kwdefaults__ = map(self.copy_of, (function.__defaults__, function.__kwdefaults__))
        for cell, original in zip(cells, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # an empty cell
                cell.cell_contents = self.copy_of(original.cell_contents)
        scope.update({name: self.copy_of(names[name]) for name in names_used(function.__code__) if name in names})
        return result

    def _instance(self, value: Any) -> Any:
        """An object of a user's class becomes one of a subclass whose methods are copies."""
        members = {name: member for base in reversed(type(value).__mro__) for name, member in vars(base).items()}
        methods = {name: each for name, each in members.items() if is_users(each)}
        methods = {name: each for name, each in methods.items() if name == "__call__" or not name.startswith("__")}
        with contextlib.suppress(TypeError):  # not every class can be copied or derived from
            if methods and (result := copy.copy(value)) is not value:
                copies = {name: self.copy_of(method) for name, method in methods.items()}
                subclass = type(type(value).__name__, (type(value),), {**copies, "__slots__": ()})
                object.__setattr__(result, "__class__", subclass)
                return result
        return value


def is_users(function: Any) -> bool:
    return isinstance(function, types.FunctionType) and not is_library(function.__code__.co_filename)


def handles_errors(code: types.CodeType) -> bool:
    """By its bytecode, since a function typed at a prompt has no source. A `with` counts only for `suppress`."""
    steps = (step.opname for each in code_objects(code) for step in dis.get_instructions(each))
    return "suppress" in names_used(code) or any(
        one == "PUSH_EXC_INFO" and other != "WITH_EXCEPT_START" for one, other in itertools.pairwise(steps)
    )


def names_used(code: types.CodeType) -> Iterator[str]:
    return (name for each in code_objects(code) for name in each.co_names)


def code_objects(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from code_objects(inner)


def is_library(filename: str) -> bool:
    return filename.startswith((*_LIBRARY_FOLDERS, "<frozen"))
