"""Compiles a kernel with Numba, to object code that needs nothing but the C library.

That rules out Numba's runtime: a kernel cannot allocate, so scratch arrays are on its stack or its caller's.
"""

import ctypes
from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from llvmlite import binding

from tilepipe.errors import RunError

Kernel = Callable[..., Any]

_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
_LLVM_TYPES = {ctypes.c_void_p: "ptr", ctypes.c_double: "double", ctypes.c_bool: "i8"}


def helper(function: Kernel) -> Kernel:
    """A function for kernels to call."""
    return cast(Kernel, numba.njit(forceinline=True, **_OPTIONS)(function))


def compile_kernel(function: Kernel, arguments: tuple[Any, ...], c_types: tuple[Any, ...]) -> bytes:
    """The function's symbol, a zero byte, and an object file. It will be called with `c_types`."""
    signature = tuple(map(_type_of, arguments))
    dispatcher = numba.njit(**_OPTIONS)(function)
    dispatcher.compile(signature)
    compiled = dispatcher.overloads[signature]
    symbol: str = compiled.fndesc.mangled_name
    _, _, (code, bitcode) = compiled.library.serialize_using_object_code()

    # The loader relies on what Numba does not promise. Better to fail here than to crash there.
    module, process = binding.parse_bitcode(bitcode), ctypes.CDLL(None)
    taken = [str(each.type) for each in module.get_function(symbol).arguments]
    needed = [each.name for each in module.functions if each.is_declaration and not each.name.startswith("llvm.")]
    if (
        ["ptr" if each.endswith("*") else each for each in taken] != [_LLVM_TYPES.get(each, "i64") for each in c_types]
        or not all(hasattr(process, name) for name in needed)
        or compiled.library.has_dynamic_globals
    ):
        raise RunError(f"Numba {numba.__version__} compiled {function.__name__} to code that cannot run without it")
    return b"\0".join([symbol.encode(), code])


def _type_of(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        # Pixels, which have four axes, may have any strides, so that views need no compilation of their own.
        layout = "A" if value.ndim == 4 else "C"
        return numba.types.Array(numba.from_dtype(value.dtype), value.ndim, layout, aligned=layout == "C")
    if isinstance(value, tuple):
        return numba.types.BaseTuple.from_types([_type_of(each) for each in value], type(value))
    return numba.typeof(value)
