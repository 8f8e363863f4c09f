"""Compiles a Numba kernel once, and keeps it on disk."""

import pickle
import sys
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.serialize import dumps

from tilepipe.backends.cache import cache_directory, digest, read_entry, write_entry
from tilepipe.version import __version__

Kernel = Callable[..., Any]

_lock = threading.Lock()
_kernels: dict[str, Kernel] = {}


def planes_type(dtype: np.dtype[Any], *, readonly: bool) -> Any:
    """Any strides, so that views need no compilation of their own."""
    return numba.types.Array(numba.from_dtype(dtype), 4, "A", readonly=readonly, aligned=False)


def compile_kernel(function: Kernel, signature: tuple[Any, ...]) -> Kernel:
    """Compile `function`, a closure over plain values, which Numba treats as constants."""
    constants = [cell.cell_contents for cell in function.__closure__ or ()]
    name = f"{function.__name__}_{digest(_source_digest(), constants, signature)}"
    with _lock:
        if name not in _kernels:
            # Machine code is linked by name, so each variant needs its own.
            function.__qualname__ = name
            kernel = numba.njit(nogil=True, error_model="numpy")(function)
            kernel._cache = _KernelCache(name)
            kernel.compile(signature)
            kernel.disable_compile()
            _kernels[name] = kernel
        return _kernels[name]


class _KernelCache(NullCache):  # type: ignore[misc]
    """In place of Numba's own cache, through its private names.

    That one runs damaged files, misses changes to the functions that a kernel calls, and numbers a kernel's files in
    an index, which two machines that write at once can leave pointing at the code for the other's CPU.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        stored = read_entry(self._path(context.codegen()))
        return None if stored is None else CompileResult._rebuild(context, *pickle.loads(stored))

    def save_overload(self, signature: Any, compiled: Any) -> None:
        assert not compiled.library.has_dynamic_globals, "addresses hold for one process only"
        write_entry(self._path(compiled.codegen), dumps(compiled._reduce()))

    def _path(self, codegen: Any) -> Path:
        versions = sys.version, numba.__version__, llvmlite.__version__, np.__version__
        # The tuple has the system, and the CPU's name and features.
        return cache_directory("cpu") / f"{self._name}_{digest(codegen.magic_tuple(), versions)}.numba"


@cache
def _source_digest() -> str:
    package = Path(__file__).parents[2]
    paths = (path for folder in ("backends", "expressions") for path in sorted((package / folder).rglob("*.py")))
    return digest(__version__, [path.read_bytes() for path in paths])
