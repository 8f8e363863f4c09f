"""The identity of a function that has no trace: its code, and all that it can reach by name."""

import ast
import contextlib
import dis
import functools
import hashlib
import inspect
import numbers
import random
import textwrap
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tilepipe.tracing.copies import code_objects, is_library, is_users, names_used, python_source_of

_PLAIN = str | bytes | numbers.Number | np.generic | np.dtype | range | slice | Path | None
_NAMED = type | types.FunctionType | types.BuiltinFunctionType | np.ufunc | type(np.mean)
_RANDOM = random.Random | np.random.Generator | np.random.RandomState


def code_hash(*values: Any) -> str:
    digest = hashlib.blake2b(digest_size=16)
    for part in _parts(values, (), {}):
        digest.update(hashlib.blake2b(part if isinstance(part, bytes) else part.encode()).digest())
    return digest.hexdigest()


def _parts(value: Any, names: tuple[str, ...], seen: dict[Any, Any]) -> Iterator[str | bytes]:
    """`names` are those that the code which has reached `value` may look up in a module."""
    value = python_source_of(value)
    yield type(value).__name__
    if isinstance(value, _PLAIN):
        yield str(value)
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield from (f"{value.dtype} {value.shape}", value.tobytes())
    elif isinstance(value, set | frozenset):
        yield from sorted(map(code_hash, value))
    elif (key := (id(value), names if isinstance(value, types.ModuleType) else ())) not in seen:
        if not isinstance(value, tuple):  # which Python may or may not share
            seen[key] = value
        if is_users(value):
            names = tuple(dict.fromkeys(names_used(value.__code__)))
        members = _members(value, names)
        yield str(len(members))
        for member in members:
            yield from _parts(member, names, seen)


def _members(value: Any, names: tuple[str, ...]) -> list[Any]:
    if isinstance(value, list | tuple | np.ndarray | Mapping):
        return list(value.items() if isinstance(value, Mapping) else value)
    if is_users(value):
        read = [(name, value.__globals__[name]) for name in names if name in value.__globals__]
        defaults = value.__defaults__, value.__kwdefaults__
        return [_text_of(value), *_imported_texts(value.__code__), *defaults, vars(value), *_cells(value), *read]
    if isinstance(value, types.ModuleType):
        is_users_module = not is_library(getattr(value, "__file__", None) or "<frozen")
        return (
            [(name, vars(value)[name]) for name in names if name in vars(value)]
            if is_users_module
            else [value.__name__]
        )
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, property | staticmethod | classmethod):
        return [value.fget if isinstance(value, property) else value.__func__]
    if isinstance(value, type) and _is_users_class(value):
        return [item for base in value.__mro__[:-1] for item in vars(base).items() if _is_own(*item)]
    if isinstance(value, _NAMED) or hasattr(type(value), "cache_info"):
        return [getattr(value, "__qualname__", value.__name__), getattr(value, "__wrapped__", None), *_cells(value)]
    if isinstance(value, _RANDOM):
        return []
    # As it would be pickled. An open file or a lock says nothing of the results.
    with contextlib.suppress(Exception):
        maker, *state = value.__reduce_ex__(4)
        return [maker, *(list(each) if isinstance(each, Iterator) else each for each in state)]
    return [type(value), getattr(value, "__dict__", None)]


def _cells(function: Any) -> Iterator[Any]:
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # an empty one
            yield cell.cell_contents


def _is_users_class(kind: type) -> bool:
    return any(is_users(member) for base in kind.__mro__ for member in vars(base).values())


def _is_own(name: str, member: Any) -> bool:
    return not name.startswith(("__", "_abc")) or is_users(member)


def _text_of(function: Any) -> Any:
    """Without comments. Bytecode changes with Python's version, so it stands in only where there is no such text."""
    code = function.__code__
    with contextlib.suppress(OSError, SyntaxError):
        if code.co_name != "<lambda>":
            return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(code))))
    return [
        (each.co_code, each.co_names, [item for item in each.co_consts if not isinstance(item, types.CodeType)])
        for each in code_objects(code)
    ]


def _imported_texts(code: types.CodeType) -> Iterator[bytes]:
    """Of the modules beside its file that it imports only once it is called."""
    for step in (step for each in code_objects(code) for step in dis.get_instructions(each)):
        if step.opname == "IMPORT_NAME":
            top = Path(code.co_filename).parent / step.argval.partition(".")[0]
            files = [top.with_name(f"{top.name}.py"), *(sorted(top.rglob("*.py")) if step.argval else ())]
            yield from (path.read_bytes() for path in files if path.is_file())
