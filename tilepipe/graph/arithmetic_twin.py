"""An expression's value in plain NumPy, for `verify`. It shares no code with the kernels."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilepipe.graph.language import Call, Name, Tree

Shake = Callable[[NDArray[Any]], NDArray[Any]]
_BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor", "invert", "left_shift", "right_shift")
_COMPARISONS = ("less", "less_equal", "equal", "not_equal", "greater", "greater_equal")


class Masked(NamedTuple):
    """`values` may be a plain number."""

    values: Any
    missing: Any = np.False_


def evaluate(tree: Tree, operands: Sequence[Masked], shake: Shake) -> Masked:
    """`shake` is given every float that has been rounded."""
    if not isinstance(tree, Call):
        return operands[int(tree.name)] if isinstance(tree, Name) else Masked(tree.value, tree.value != tree.value)
    name, given = tree.name, [evaluate(each, operands, shake) for each in tree.arguments]
    values, gaps = [each.values for each in given], [each.missing for each in given]
    missing, is_plain = np.logical_or.reduce(np.broadcast_arrays(*gaps)), not any(map(np.ndim, values))
    if is_plain and name in ("left_shift", "negative") and type(values[0]) is int:
        return Masked(-values[0] if name == "negative" else values[0] << values[1])
    if name in _COMPARISONS and not is_plain and all(map(_is_whole, values)):
        # As Python's integers, which hold them all.
        is_long = any(np.ndim(each) and each.itemsize == 8 for each in values)
        return Masked(
            getattr(np, name)(*(np.array(each, object) for each in values) if is_long else _floats(values)), missing
        )
    if name in _BITWISE:
        result = getattr(np, name)(*values)
        return Masked(result.item() if is_plain else result, missing)
    if name == "masked":
        return Masked(values[0], missing)
    if name == "difference" and values[0].dtype.kind in "iu" and values[0].itemsize == 8:
        return Masked(
            np.where((values[0] < values[1]) & (values[0].dtype.kind == "u"), 0, values[0] - values[1]), missing
        )
    if name == "where":
        sides = values[1:] if all(np.result_type(each).kind == "b" for each in values[1:]) else _floats(values[1:])
        return Masked(np.where(values[0], *sides), gaps[0] | np.where(values[0], *gaps[1:]))
    floats: list[Any] = [np.float64(each) for each in values] if is_plain else _floats(values)
    if name in ("missing", "isfinite"):
        return Masked(
            np.broadcast_to(missing, np.shape(values[0])) if name == "missing" else np.isfinite(floats[0]) & ~missing
        )
    if name in ("fmin", "fmax"):
        floats, missing = [np.where(gap, np.nan, each) for each, gap in zip(floats, gaps, strict=True)], np.False_
    result = getattr(np, "subtract" if name == "difference" else name)(*floats)
    if is_plain:
        is_whole = result.dtype != bool and all(isinstance(each, int) for each in values) and float(result).is_integer()
        return Masked(int(result) if is_whole else result.item(), missing | (result != result))
    is_exact = result.dtype == bool or name in ("floor", "ceil", "trunc", "rint", "sign")
    return Masked(result if is_exact else shake(result), missing | np.isnan(result))


def _is_whole(values: Any) -> bool:
    return isinstance(values, int) or np.asarray(values).dtype.kind in "biu"


def _floats(values: Sequence[Any]) -> list[NDArray[Any]]:
    def is_narrow(each: Any) -> bool:
        if np.ndim(each):
            return bool(each.dtype == np.float32 or each.itemsize <= 2)
        return bool(not each or not np.isfinite(float(each)) or 1e-37 < abs(each) < 1e38)

    return [np.asarray(each).astype("f4" if all(map(is_narrow, values)) else "f8") for each in values]
