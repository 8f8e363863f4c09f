"""The identity of a function that has no trace: its code, and all that it can reach by name."""

import ast
import contextlib
import dis
import enum
import functools
import gc
import hashlib
import inspect
import itertools
import numbers
import random
import re
import sys
import textwrap
import types
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tilepipe.geometry.silence import silenced
from tilepipe.tracing.copies import code_objects, is_library, is_users, python_source_of

_PLAIN = str | bytes | numbers.Number | np.generic | np.dtype | range | slice | Path | None
_NAMED = type | types.FunctionType | types.BuiltinFunctionType | type(np.mean)
_RANDOM = random.Random | np.random.Generator | np.random.RandomState
_HEAP_TYPE = 1 << 9
# Its name changes with each comment: see scripts.py.
_SCRIPT_MODULE = re.compile(r"tilepipe_functions_[0-9a-f]{16}")


def code_hash(*values: Any) -> str:
    digest = hashlib.blake2b(digest_size=16)
    for part in _parts(values, {}):
        digest.update(hashlib.blake2b(part if isinstance(part, bytes) else part.encode()).digest())
    return digest.hexdigest()


def _parts(value: Any, seen: dict[int, tuple[int, Any]]) -> Iterator[str | bytes]:
    """`seen` numbers what was met before, and keeps it alive."""
    value = python_source_of(value)
    yield type(value).__name__
    if isinstance(value, _PLAIN):
        yield _SCRIPT_MODULE.sub("", str(value))
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject and not np.ma.isMaskedArray(value):
        yield from (f"{value.dtype} {value.shape}", value.tobytes())
    elif isinstance(value, set | frozenset):
        yield from sorted(map(code_hash, value))
    elif id(value) in seen:
        yield f"as {seen[id(value)][0]}"
    else:
        if not isinstance(value, tuple):  # which Python may or may not share
            seen[id(value)] = len(seen), value
        members = _members(value)
        yield str(len(members))
        for member in members:
            yield from _parts(member, seen)


def _members(value: Any) -> list[Any]:
    if isinstance(value, np.ma.MaskedArray):
        return [np.asarray(value), np.ma.getmaskarray(value)]
    if isinstance(value, list | tuple | np.ndarray | Mapping):
        items = list(value.items() if isinstance(value, Mapping) else value.flat if hasattr(value, "flat") else value)
        own = [type(value), getattr(value, "__dict__", None)] if _is_users_class(type(value)) else []
        return [*items, *own, *([value.default_factory] if isinstance(value, defaultdict) else [])]
    if is_users(value):
        defaults, code = (value.__defaults__, value.__kwdefaults__), value.__code__
        return [_text_of(value), *_imported_texts(code), *defaults, vars(value), *_cells(value), *_read(value)]
    if isinstance(value, types.ModuleType):
        return [item for item in vars(value).items() if _is_own(*item)] if _is_users_module(value) else [value.__name__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, property | staticmethod | classmethod):
        return [value.fget if isinstance(value, property) else value.__func__]
    if isinstance(value, functools.cached_property):
        return [value.func]
    if isinstance(value, enum.Enum):
        return [type(value), value.name, value.value]
    if isinstance(value, type) and _is_users_class(value):
        return [*value.__bases__, *(item for item in vars(value).items() if _is_own(*item))]
    if isinstance(value, np.ufunc):  # only the collector knows the function behind `frompyfunc`
        return [value.__name__, *filter(is_users, gc.get_referents(value))]
    is_numbas = type(value).__module__.startswith("numba.") and hasattr(value, "__wrapped__")
    if isinstance(value, _NAMED) or hasattr(type(value), "cache_info") or is_numbas:
        parts = "__module__", "__qualname__", "__name__", "__wrapped__", *("__self__",) * (not isinstance(value, type))
        return [*(getattr(value, each, None) for each in parts), *_cells(value)]
    if isinstance(value, _RANDOM):
        return []
    # As it would be pickled. An open file or a lock says nothing of the results.
    with contextlib.suppress(Exception):
        maker, *state = value.__reduce_ex__(4)
        return [maker, *(list(each) if isinstance(each, Iterator) else each for each in state)]
    return [type(value), getattr(value, "__dict__", None)]


def _read(function: Any) -> Iterator[tuple[str, Any]]:
    """The globals that it loads. Of a user's module, that is the attribute it goes on to, or else all of it."""
    for code in code_objects(function.__code__):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for place, step in enumerate(steps):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval in function.__globals__:
                name, value = step.argval, function.__globals__[step.argval]
                for after in itertools.islice(steps, place + 1, None):
                    is_attribute = after.opname in ("LOAD_ATTR", "LOAD_METHOD")
                    if not (is_attribute and _is_users_module(value) and after.argval in vars(value)):
                        break
                    name, value = f"{name}.{after.argval}", vars(value)[after.argval]
                yield name, value


def _cells(function: Any) -> Iterator[Any]:
    cells = getattr(function, "__closure__", None)
    for cell in cells if isinstance(cells, tuple) else ():
        with contextlib.suppress(ValueError):  # an empty one
            yield cell.cell_contents


def _is_users_module(value: Any) -> bool:
    if not isinstance(value, types.ModuleType):
        return False
    # A folder with no __init__.py has only a path.
    place = vars(value).get("__file__") or next(iter(vars(value).get("__path__") or ()), "<frozen")
    return not is_library(place)


def _is_users_class(kind: type) -> bool:
    """A script's modules are loaded only while it runs, and a prompt's has no file."""
    if not kind.__flags__ & _HEAP_TYPE:
        return False
    module = sys.modules.get(kind.__module__)
    is_users_module = module is None or kind.__module__ == "__main__" or _is_users_module(module)
    return is_users_module or any(map(is_users, vars(kind).values()))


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
    """Of the modules beside its file that it imports only once it is called, and of those that they import."""
    waiting, met = list(_imports(code)), set[str]()
    while waiting:
        if (name := waiting.pop()) and name not in met:
            met.add(name)
            top = Path(code.co_filename).parent / name
            for path in filter(Path.is_file, [top.with_name(f"{name}.py"), *sorted(top.rglob("*.py"))]):
                yield (text := path.read_bytes())
                with contextlib.suppress(SyntaxError, ValueError), silenced():
                    waiting += _imports(compile(text, path, "exec", dont_inherit=True))


def _imports(code: types.CodeType) -> Iterator[str]:
    steps = (step for each in code_objects(code) for step in dis.get_instructions(each))
    return (step.argval.partition(".")[0] for step in steps if step.opname == "IMPORT_NAME")
