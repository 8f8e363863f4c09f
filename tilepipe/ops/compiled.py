"""Has Numba compile a user's function, with its helpers, into a loop over windows."""

import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any

import numba

from tilepipe.tracing.copies import handles_errors, is_library, is_users, names_used, python_source_of

# With NumPy's rules for division, and an error in place of a read out of bounds.
_compiled = numba.njit(nogil=True, error_model="numpy", boundscheck=True)


def window_loop(
    function: Any, keywords: Mapping[str, Any], takes_center: bool
) -> tuple[Callable[[Any, Any, Any], None], set[str]]:
    """It takes windows, their centers and room for the results. Numba compiles it, or raises, at its first call.

    With it come the names that its code uses.
    """
    copies: dict[int, Any] = {}
    center, called = object(), _copy_of(function, copies)
    bound = inspect.signature(function).bind(None, **keywords, **({"center": center} if takes_center else {}))
    bound.apply_defaults()
    if bound.kwargs:
        raise TypeError("it has parameters that take only keywords")
    others = bound.args[1:]
    place = next((number for number, each in enumerate(others) if each is center), len(others))
    before, after = others[:place], others[place + 1 :]

    def with_center(windows: Any, centers: Any, out: Any, before: Any, after: Any) -> None:
        for number in range(len(out)):
            out[number] = called(*((windows[number],) + before + (centers[number],) + after))  # noqa: RUF005

    def without_center(windows: Any, centers: Any, out: Any, before: Any, after: Any) -> None:
        for number in range(len(out)):
            out[number] = called(*((windows[number],) + before))  # noqa: RUF005

    loop = _compiled(with_center if takes_center else without_center)
    names = {name for each in copies.values() for name in names_used(each.py_func.__code__)}
    return lambda windows, centers, out: loop(windows, centers, out, before, after), names


def _copy_of(value: Any, copies: dict[int, Any], names: tuple[str, ...] = ()) -> Any:
    """Numba calls only functions that it compiles, so those that it would meet are replaced."""
    if isinstance(value, types.ModuleType) and not is_library(getattr(value, "__file__", None) or "<frozen"):
        module, own = types.ModuleType(value.__name__), vars(value)
        vars(module).update(own, **{name: _copy_of(own[name], copies) for name in names if name in own})
        return module
    if not is_users(function := python_source_of(value)):
        return value
    if handles_errors(function.__code__):
        raise TypeError("its code would not raise where Python does")
    if id(function) not in copies:
        scope, closure = dict(function.__globals__), function.__closure__ or ()
        cells, names = tuple(types.CellType() for _ in closure), tuple(names_used(function.__code__))
        copy = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
        copies[id(function)] = _compiled(copy)
        for cell, original in zip(cells, closure, strict=True):
            cell.cell_contents = _copy_of(original.cell_contents, copies, names)
        scope.update({name: _copy_of(scope[name], copies, names) for name in names if name in scope})
    return copies[id(function)]
