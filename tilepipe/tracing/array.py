"""The array that a user's function is called with."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import NDArray

from tilepipe.errors import first_line
from tilepipe.expressions.conversions import cast
from tilepipe.expressions.graph import DType, Node
from tilepipe.expressions.operations import BOOL, INT64, TRUE, add, both, constant, equal, gather, less, stack, where
from tilepipe.expressions.reductions import Elements
from tilepipe.geometry.regions import Shape
from tilepipe.tracing.paths import decide, predicate, require_no_handlers
from tilepipe.tracing.refusals import Untraceable

# What stands in for each NumPy function and ufunc; the other modules of this package fill it.
HANDLERS: dict[Callable[..., Any], Callable[..., Any]] = {}

_METHODS = (
    *("sum", "prod", "mean", "min", "max", "ptp", "std", "var", "any", "all", "argmin", "argmax", "cumsum", "dot"),
    *("ravel", "squeeze", "swapaxes", "diagonal", "trace", "take", "repeat", "round", "clip", "copy"),
)
# A table that an array indexes becomes a choice between each two entries.
_LONGEST_TABLE = 1024
_IN_PLACE = "{} changes an array in place, which cannot be traced; assign to the array instead"
_UNKNOWN_LENGTH = (
    "how many values a mask selects depends on the pixels; reduce the selection, as in window[mask].mean(), "
    "count it with .size, or keep the shape with xp.where(mask, window, xp.nan)"
)


@dataclass
class _Storage:
    """Views share one, so that they see each other's assignments."""

    node: Node
    size: int
    is_frozen: bool = False


class Traced(NDArrayOperatorsMixin):
    """`places` is a real array of indices into the storage, so NumPy itself does all indexing and reshaping.

    What a mask has picked is flat, keeps all its elements, and says in `selected` which of them count. A `weak` value
    stands for a Python number, which takes the type of an array that it meets.
    """

    __slots__ = ("places", "selected", "storage", "weak")

    def __init__(self, storage: _Storage, places: NDArray[Any], selected: Node = TRUE, weak: bool = False) -> None:
        self.storage, self.places, self.selected, self.weak = storage, places, selected, weak

    @classmethod
    def of(cls, node: Node, shape: Shape = (), selected: Node = TRUE, weak: bool = False) -> "Traced":
        size = math.prod(shape)
        return cls(_Storage(node, size), np.arange(size).reshape(shape), selected, weak)

    @property
    def node(self) -> Node:
        return gather(self.storage.node, self.places)

    @property
    def elements(self) -> Elements:
        return Elements(self.node, self.places.size, self.selected)

    @property
    def is_selection(self) -> bool:
        return self.selected != TRUE

    @property
    def is_constant(self) -> bool:
        return not self.is_selection and self.node.op == "constant"

    def spread_to(self, shape: Shape) -> Node:
        return gather(self.storage.node, np.broadcast_to(self.places, shape))

    def rearranged(self, arrange: Callable[[NDArray[Any]], Any]) -> "Traced":
        """A view or a copy, whichever `arrange` makes of a real array."""
        self.require_known_shape()
        places = np.asarray(arrange(self.places))
        if np.may_share_memory(places, self.places):
            return Traced(self.storage, places)
        return Traced.of(gather(self.storage.node, places), places.shape)

    def require_known_shape(self) -> None:
        if self.is_selection:
            raise Untraceable(_UNKNOWN_LENGTH)

    def known_values(self, complaint: str) -> NDArray[Any]:
        if not self.is_constant:
            raise Untraceable(complaint)
        # Read-only, since a change to it would be lost.
        return np.broadcast_to(self.node.values, self.places.size).reshape(self.shape)

    @property
    def dtype(self) -> DType:
        return self.storage.node.dtype

    @property
    def shape(self) -> Shape:
        self.require_known_shape()
        return self.places.shape

    @property
    def ndim(self) -> int:
        return self.places.ndim

    @property
    def size(self) -> Any:
        return Traced.of(cast(self.elements.count(), INT64), weak=True) if self.is_selection else self.places.size

    @property
    def T(self) -> "Traced":
        return self.transpose()

    @property
    def flat(self) -> Any:
        return Traced(self.storage, self.places.ravel(), self.selected)

    def flatten(self, order: Any = "C") -> Any:
        return np.copy(np.ravel(self, order))

    def reshape(self, *shape: Any, **options: Any) -> "Traced":
        if self.is_selection and shape in ((-1,), ((-1,),)):
            return self
        return self.rearranged(lambda places: places.reshape(*shape, **options))

    def transpose(self, *axes: Any) -> "Traced":
        return self.rearranged(lambda places: places.transpose(*axes))

    def astype(self, dtype: Any, *, copy: bool = True, order: Any = "K", casting: Any = "unsafe") -> "Traced":
        dtype = traceable_type(dtype)
        if dtype == self.dtype and not copy and not self.weak:
            return self
        return Traced.of(cast(self.node, dtype), self.places.shape, self.selected)

    def item(self, *index: int) -> "Traced":
        number = self.reshape(()) if not index else self.flat[index[0]] if len(index) == 1 else self[index]
        wide = np.dtype({"b": bool, "f": float}.get(self.dtype.kind, int))
        return Traced.of(cast(number.node, wide), weak=True)

    def tolist(self) -> Any:
        return [each.tolist() for each in self] if self.ndim else self.item()

    def sort(self, axis: int = -1, **options: Any) -> None:
        self[...] = np.sort(self, axis, **options)

    def partition(self, kth: Any, axis: int = -1) -> None:
        self.sort(axis)

    def fill(self, value: Any) -> None:
        self[...] = value

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return lambda *arguments, **options: getattr(np, name)(self, *arguments, **options)
        if name in ("resize", "setfield"):
            raise Untraceable(_IN_PLACE.format(name))
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"an array has no attribute {name!r}")
        return getattr(self.known_values(f"an array's .{name} cannot be traced"), name)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(getattr(each, "is_sparse", False) is True for each in inputs):
            return NotImplemented  # see `Bins`
        (target,) = options.pop("out", [None])
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        result = _dispatch(function, inputs, options)
        if target is None or (isinstance(target, np.ndarray) and not target.ndim):
            return result
        if not isinstance(target, Traced):
            raise Untraceable("this array cannot take values that depend on pixels; make it with xp.zeros or xp.array")
        if "where" in options or not np.can_cast(result.dtype, target.dtype, "same_kind"):
            raise TypeError(f"cannot store the result of {ufunc.__name__}, {result.dtype}, in place in {target.dtype}")
        target[...] = result
        return target

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        return _dispatch(function, arguments, options)

    def __getitem__(self, key: Any) -> Any:
        if self.is_selection and _is_integer(key):
            return self._among_selected(as_traced(key))
        if isinstance(key, Traced) and not key.is_constant:
            return self._masked(key) if key.dtype == BOOL else self._looked_up(key)
        if type(key) is tuple and varies(key) and len(key) == self.ndim and all(map(_is_integer, key)):
            flat = 0
            for index, length in zip(key, self.shape, strict=True):
                flat = flat * length + as_traced(index).astype(int) + (index < 0) * length
            return self.reshape(-1)[flat]
        return self.rearranged(lambda places: places[_known_index(key)])

    def __setitem__(self, key: Any, given: Any) -> None:
        value = as_traced(given).astype(self.dtype)
        if isinstance(key, Traced) and key.dtype == BOOL and not key.is_constant:
            selected = self._masked(key).selected
            if value.selected != selected and value.shape not in ((), (1,)):
                raise Untraceable(_UNKNOWN_LENGTH)
            self._store(self.places, where(selected, value.node, self.node))
        elif self.is_selection and key is Ellipsis and value.selected in (TRUE, self.selected):
            self._store(self.places, value.spread_to(self.places.shape))
        else:
            self.require_known_shape()
            value.require_known_shape()
            places = np.asarray(self.places[_known_index(key)])
            self._store(places, value.spread_to(places.shape))

    def _store(self, places: NDArray[Any], node: Node) -> None:
        if self.storage.is_frozen:
            raise Untraceable("an array is changed after a condition on pixels has chosen between it and another")
        old, size = self.storage.node, self.storage.size
        if predicate.get() != TRUE:
            node = where(predicate.get(), node, gather(old, places))
        if node.length is None and (old.op == "stack" or (old.length is None and size <= 1024)):
            numbers = list(old.operands if old.op == "stack" else [old] * size)
            for place in places.ravel().tolist():
                numbers[place] = node
            self.storage.node = stack(numbers) if size else old
            return
        sources = np.full(size, -1)
        sources[places.ravel()] = np.arange(places.size)
        self.storage.node = where(constant(sources >= 0, BOOL), gather(node, sources.clip(0)), old)

    def _masked(self, mask: "Traced") -> "Traced":
        if mask.places.shape != self.places.shape or mask.selected != self.selected:
            raise Untraceable("a mask that depends on pixels must have the shape of the array that it selects from")
        return Traced.of(self.node, (self.places.size,), both(self.selected, mask.node))

    def _among_selected(self, index: "Traced") -> "Traced":
        require_no_handlers()
        wanted = cast(index.node, INT64)
        return Traced.of(self.elements.nth(where(less(wanted, 0), add(wanted, self.size.node), wanted)))

    def _looked_up(self, index: "Traced") -> Any:
        if self.ndim != 1 or index.dtype.kind not in "iu" or (index.ndim and len(self) > _LONGEST_TABLE):
            raise Untraceable(
                f"indices that depend on pixels must be integers into a flat array of up to {_LONGEST_TABLE} values"
            )
        wanted, length = cast(index.node, INT64), len(self)
        wanted = where(less(wanted, 0), add(wanted, length), wanted)
        if not index.ndim:
            found = Elements(self.node, length, equal(constant(np.arange(length), INT64), wanted)).extreme("fmax")[0]
            return Traced.of(cast(found, self.dtype))
        found = constant(np.nan if self.dtype.kind == "f" else 0, self.dtype)
        for place, entry in enumerate(self):
            found = where(equal(wanted, place), entry.node, found)
        return Traced.of(found, index.places.shape, index.selected)

    def __len__(self) -> int:
        self.require_known_shape()
        return len(self.places)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(np.any(self == value))

    def __bool__(self) -> bool:
        if not self.is_constant and self.shape in ((), (1,)):
            return decide(cast(self.node, BOOL))
        return bool(self.known_values("the truth of several values is ambiguous; use .any() or .all()"))

    def __float__(self) -> float:
        return float(
            self.known_values("a value that depends on pixels cannot become a Python float; use xp's functions")
        )

    def __int__(self) -> int:
        return int(self.known_values("a value that depends on pixels cannot become a Python int; use .astype(int)"))

    def __index__(self) -> int:
        complaint = "a slice or a range depends on pixels; choose among results with xp.where"
        return self.known_values(complaint).__index__()

    def __round__(self, digits: int | None = None) -> Any:
        return np.round(self).astype(int).item() if digits is None else np.round(self, digits)

    def __array__(self, dtype: Any = None, copy: Any = None) -> NDArray[Any]:
        complaint = (
            "values that depend on pixels cannot go into, or select from, a plain NumPy array or another library; "
            "pass lists and constant arrays through xp.array first"
        )
        return np.array(self.known_values(complaint), dtype, copy=copy)

    def __hash__(self) -> int:
        return hash(self.known_values("a key of a dict or set cannot depend on pixels; index xp.array(values)").item())

    def __copy__(self, memo: Any = None) -> "Traced":
        return self.astype(self.dtype)

    __deepcopy__ = __copy__

    def __repr__(self) -> str:
        return f"<traced {self.dtype} of shape {'(?,)' if self.is_selection else self.shape}>"

    def __format__(self, specification: str) -> str:
        return repr(self)


def traceable_type(dtype: Any) -> DType:
    result: DType = np.dtype(dtype).newbyteorder("=")
    if result.kind not in "biuf" or result.itemsize > 8:
        raise Untraceable(f"values of type {result} cannot be traced; use bool, integers, or floats up to float64")
    return np.dtype(f"{result.kind}{result.itemsize}")


def as_traced(value: Any) -> Traced:
    if isinstance(value, Traced):
        return value
    if isinstance(value, list | tuple) and any(True for _ in traced_in(value)):
        result: Traced = HANDLERS[np.stack](value)
        return result
    if isinstance(value, np.ma.MaskedArray):
        raise Untraceable("a masked array cannot be traced; select with a mask, as in window[mask]")
    array = np.asarray(value)
    return Traced.of(constant(array, traceable_type(array.dtype)), array.shape, weak=is_python_number(value))


def is_python_number(value: Any) -> bool:
    return value.weak if isinstance(value, Traced) else type(value) in (bool, int, float)


def varies(value: Any) -> bool:
    return any(not each.is_constant for each in traced_in(value))


def traced_in(value: Any) -> Iterator[Traced]:
    if isinstance(value, Traced):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from traced_in(each)


def handles(*functions: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(handler: Callable[..., Any]) -> Callable[..., Any]:
        HANDLERS.update(dict.fromkeys(functions, handler))
        return handler

    return register


def known(value: Any, what: str = "this argument") -> Any:
    """`value` with real arrays in place of traced ones, which must be constants."""
    if isinstance(value, Traced):
        values = value.known_values(f"{what} cannot depend on pixels; choose among results with xp.where")
        return values.item() if value.weak else values[()]
    return type(value)(known(each, what) for each in value) if type(value) in (list, tuple) else value


def _is_integer(value: Any) -> bool:
    return type(value) is int or (
        isinstance(value, Traced | np.generic) and not value.ndim and value.dtype.kind in "iu"
    )


def _known_index(key: Any) -> Any:
    return known(key, "an index beside a slice, or one that is assigned to,")


def _dispatch(function: Any, arguments: Any, options: dict[str, Any]) -> Any:
    name = function.__name__
    if isinstance(getattr(function, "__self__", None), np.ufunc):
        name = f"{function.__self__.__name__}.{name}"
    if options.pop("out", None) is not None:
        raise Untraceable(f"out= cannot be traced; assign the result of {name} instead")
    if name.endswith(".at"):
        raise Untraceable(_IN_PLACE.format(name))
    try:
        if function in HANDLERS and not any(isinstance(each, complex) for each in arguments):
            return HANDLERS[function](*arguments, **options)
        if varies([arguments, list(options.values())]):
            raise Untraceable(f"{name} cannot be traced; docs/custom-windows.md lists what can")
        return function(*known(arguments), **{key: known(value) for key, value in options.items()})
    except Exception as error:
        # NumPy itself might not have raised, so the function must not take this for its own error and handle it.
        if keyword := re.search(r"unexpected keyword argument '(\w+)'", str(error)):
            raise Untraceable(f"{name} with {keyword[1]}= cannot be traced") from error
        raise Untraceable(f"{name} failed on a traced array: {type(error).__name__}: {first_line(error)}") from error
