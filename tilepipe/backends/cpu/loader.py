"""Runs a kernel's object code, through llvmlite and ctypes. Numba is slow to load, so only compiling loads it."""

import ctypes
import os
import sys
import threading
from dataclasses import fields, is_dataclass
from functools import cache, lru_cache
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

import llvmlite
import numpy as np
from llvmlite import binding

from tilepipe.backends.cache import cache_directory, digest, read_entry, write_entry
from tilepipe.errors import RunError
from tilepipe.expressions.graph import Node
from tilepipe.version import __version__

_C_TYPES = {int: ctypes.c_int64, np.uint64: ctypes.c_uint64, float: ctypes.c_double, bool: ctypes.c_bool}
_CODE_SETTINGS = ("NUMBA_CPU_", "NUMBA_ENABLE_AVX", "NUMBA_OPT", "NUMBA_LOOP_", "NUMBA_SLP_", "NUMBA_BOUNDSCHECK")

_lock = threading.Lock()
# Each with the engine that owns its code.
_functions: dict[str, tuple[Any, Any]] = {}


def run_kernel(module: str, variant: tuple[Any, ...], *arguments: Any) -> None:
    """Call what `kernel(*variant)` in `module` returns, compiled, and without the GIL.

    Arguments are numbers, arrays and tuples. An array is contiguous, unless it has four axes.
    """
    # Numba's calling convention: room for the result and for an exception, and then every field of every argument.
    room = (ctypes.c_void_p * 2)()
    values, c_types = [room, ctypes.addressof(room) + 8], [ctypes.c_void_p] * 2
    types = _flatten(arguments, values, c_types)
    name = _name(module, variant, types)
    if name not in _functions:
        with _lock:
            if name not in _functions:
                _functions[name] = _link(_object_code(name, module, variant, arguments, tuple(c_types)), c_types)
    if _functions[name][0](*values):
        raise RunError(f"the CPU kernel {name} failed")


def _flatten(value: Any, values: list[Any], c_types: list[Any]) -> Any:
    """Appends what C sees of `value`, and returns its type."""
    if isinstance(value, tuple):
        return getattr(value, "_fields", ()), *[_flatten(each, values, c_types) for each in value]
    if isinstance(value, np.ndarray):
        assert value.ndim == 4 or value.flags.c_contiguous
        values += None, None, value.size, value.itemsize, value.ctypes.data, *value.shape, *value.strides
        pointer, number = ctypes.c_void_p, ctypes.c_int64
        c_types += pointer, pointer, number, number, pointer, *[number] * (2 * value.ndim)
        return value.dtype, value.ndim
    if isinstance(value, np.int64 | np.float64 | np.bool_):
        value = value.item()
    values.append(value)
    c_types.append(_C_TYPES[type(value)])
    return type(value)


@lru_cache(maxsize=1024)
def _name(module: str, variant: tuple[Any, ...], types: Any) -> str:
    return f"{module.rpartition('.')[2]}_{digest(_identity(variant), types)}"


def _identity(value: Any) -> Any:
    if isinstance(value, Node):
        return value.key
    if is_dataclass(value):
        value = tuple(getattr(value, field.name) for field in fields(value))
    return [_identity(each) for each in value] if isinstance(value, tuple) else value


def _object_code(name: str, module: str, variant: tuple[Any, ...], arguments: Any, c_types: tuple[Any, ...]) -> bytes:
    path = cache_directory("cpu") / f"{name}_{_toolchain()}.o"
    if (code := read_entry(path)) is None:
        from tilepipe.backends.cpu.compiler import compile_kernel

        code = compile_kernel(import_module(module, __package__).kernel(*variant), arguments, c_types)
        write_entry(path, code)
    return code


def _link(entry: bytes, c_types: list[Any]) -> tuple[Any, Any]:
    """Each kernel has an engine of its own, since kernels that different processes compiled can share symbols."""
    symbol, _, code = entry.partition(b"\0")
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine()
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return ctypes.CFUNCTYPE(ctypes.c_int32, *c_types)(engine.get_function_address(symbol.decode())), engine


@cache
def _toolchain() -> str:
    """All that decides a kernel's code, apart from its variant and its arguments' types."""
    package = Path(__file__).parents[2]
    folders = "backends", "expressions", "geometry"
    sources = [path.read_bytes() for folder in folders for path in sorted((package / folder).rglob("*.py"))]
    versions = __version__, sys.version, np.__version__, metadata.version("numba"), llvmlite.__version__
    settings = sorted(item for item in os.environ.items() if item[0].startswith(_CODE_SETTINGS))
    try:
        features = binding.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot tell on some systems, and then goes by the CPU's name
        features = ""
    return digest(sources, versions, settings, binding.get_process_triple(), binding.get_host_cpu_name(), features)
