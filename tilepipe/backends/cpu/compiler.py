"""Compiles a Numba kernel once, and keeps it on disk."""

import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np

from tilepipe.backends.cache import cache_directory, digest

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
            # Numba's cache misses changes to the functions that a kernel calls, and processes that add different
            # variants to one index at once can mix them up. A name for each variant of each source avoids both.
            function.__qualname__ = name
            kernel = numba.njit(nogil=True, error_model="numpy")(function)
            _enable_caching(kernel)
            try:
                kernel.compile(signature)
            except OSError:
                # A full disk fails only the saving.
                if not kernel.signatures:
                    raise
            kernel.disable_compile()
            _kernels[name] = kernel
        return _kernels[name]


def _enable_caching(kernel: Any) -> None:
    usual = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(cache_directory("cpu"))
    try:
        kernel.enable_caching()
    except RuntimeError:
        pass  # no folder is writable; each process compiles for itself
    finally:
        numba.config.CACHE_DIR = usual


@cache
def _source_digest() -> str:
    return digest([path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))])
