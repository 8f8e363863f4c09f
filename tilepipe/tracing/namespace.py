"""Stand-ins for the parts of NumPy that its dispatch does not reach, such as `np.array` and `np.float32`."""

import functools
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from tilepipe.tracing import counting, operators, reductions, shapes, ufuncs  # noqa: F401  # they complete Traced
from tilepipe.tracing.array import HANDLERS, Traced, as_traced, known, traced_in, varies

_SCALAR_TYPES = (np.bool_, *(np.dtype(code).type for code in np.typecodes["AllInteger"] + "efd"))


class StandIn:
    """A module with some of its names replaced, and the rest passed through `adapt`."""

    def __init__(
        self, module: types.ModuleType, replaced: dict[str, Any], adapt: Callable[[Any], Any] = lambda value: value
    ) -> None:
        vars(self).update(replaced, _module=module, _adapt=adapt)

    def __getattr__(self, name: str) -> Any:
        return self._adapt(getattr(self._module, name))


class _Converter(type):
    """A type like `float` that also converts traced values. It still serves as a dtype and in `isinstance`."""

    real: type
    dtype: np.dtype[Any]

    def __call__(cls, *arguments: Any, **options: Any) -> Any:
        if not varies(arguments):
            return cls.real(*known(arguments), **options)
        converted = as_traced(*arguments).astype(cls.dtype)
        return converted if issubclass(cls.real, np.generic) else converted.item()

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, cls.real)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.real or (isinstance(other, np.dtype) and other == cls.dtype)

    def __hash__(cls) -> int:
        return hash(cls.real)

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.real, name)


@functools.cache
def converter(real: type) -> type:
    return _Converter(real.__name__, (), {"real": real, "dtype": np.dtype(real)})


def specimen(value: Any) -> Any:
    """Something real of the type that `value` stands for."""
    if not isinstance(value, Traced):
        return value
    array = np.zeros((0,) * value.ndim, value.dtype)
    return array.item() if value.weak else array[()]


def _maker(function: Callable[..., Any]) -> Callable[..., Any]:
    """Its arrays are traced ones, so that they can be indexed by, and filled with, values that depend on pixels."""

    def make(*arguments: Any, **options: Any) -> Any:
        array = function(*known(arguments), **options)
        is_traceable = isinstance(array, np.ndarray) and array.dtype.kind in "biuf" and array.itemsize <= 8
        return as_traced(array) if is_traceable else array

    return make


def _array(values: Any, dtype: Any = None, *, copy: bool | None = True, ndmin: int = 0, order: Any = None) -> Any:
    if not any(True for _ in traced_in(values)):
        return _maker(np.array)(values, dtype, ndmin=ndmin)
    array = as_traced(values)
    array = array.astype(array.dtype if dtype is None else dtype, copy=bool(copy))
    return array if array.ndim >= ndmin else array.reshape((1,) * (ndmin - array.ndim) + array.shape)


def _full(shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C") -> Any:
    return HANDLERS[np.full_like](as_traced(fill_value), fill_value, dtype, shape=known(shape))


def _taking_lists(function: Callable[..., Any]) -> Callable[..., Any]:
    """NumPy does not look inside a list, as in `np.max([a, b])`, for arrays with their own dispatch."""

    def call(*arguments: Any, **options: Any) -> Any:
        arrays = (as_traced(each) if isinstance(each, list | tuple) and varies(each) else each for each in arguments)
        return function(*arrays, **options)

    return call


def _take(a: Any, indices: Any, *arguments: Any, **options: Any) -> Any:
    if varies(indices) and not arguments and not options:
        return np.ravel(as_traced(a))[as_traced(indices)]
    return _taking_lists(np.take)(a, indices, *arguments, **options)


NUMPY_NAMES = {
    **{name: converter(value) for name, value in vars(np).items() if any(value is each for each in _SCALAR_TYPES)},
    **{
        name: _taking_lists(value)
        for name, value in vars(np).items()
        if callable(value) and not isinstance(value, np.ufunc) and value in HANDLERS and name != "select"
        if "stack" not in name and name != "concatenate"
    },
    **{
        name: _maker(getattr(np, name))
        for name in ("zeros", "ones", "arange", "eye", "identity", "indices", "linspace")
    },
    **dict.fromkeys(("asarray", "asanyarray", "ascontiguousarray"), functools.partial(_array, copy=None)),
    "array": _array,
    "empty": _maker(np.zeros),
    "full": _full,
    "isscalar": lambda element: np.isscalar(specimen(element)),
    "linalg": StandIn(np.linalg, {"norm": _taking_lists(np.linalg.norm)}),
    "take": _take,
}
XP = StandIn(np, NUMPY_NAMES)
