"""What the filters' twins share. A twin gives one window's value in plain NumPy, with no code of the kernels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_WIDE = np.longdouble


class Seen(NamedTuple):
    """A window's values under its footprint, in their own type; which of them are present; and its own pixel."""

    values: NDArray[Any]
    present: NDArray[np.bool_]
    center: Any
    is_center_present: bool
    float_type: np.dtype[Any]
    nodata: Any

    def wide(self) -> NDArray[Any]:
        """The present values, as the working float holds them."""
        return self.values[self.present].astype(self.float_type).astype(_WIDE)


class Value(NamedTuple):
    """`error` is how far a right result may lie from `number`. None is for one of the window's own values."""

    number: Any
    error: float | None = None


class UndecidedError(Exception):
    """NumPy has no answer for this window."""


Twin = Callable[[Seen], Value]

# Of a window's summed magnitudes.
SUM_TOLERANCE = 1e-6


def in_order(seen: Seen) -> NDArray[Any]:
    values = seen.values[seen.present]
    if values.dtype.kind == "f" and (values == 0).any():
        return values[np.lexsort((~np.signbit(values), values))]
    return np.sort(values)


def gap(one: Any, other: Any) -> Any:
    return 0 if one == other else abs(one.item() - other.item())


def summed(terms: NDArray[Any]) -> Value:
    magnitude = np.abs(terms[np.isfinite(terms)]).sum()
    if magnitude > np.finfo(np.float64).max:
        raise UndecidedError  # whether it overflows depends on the order
    return Value(terms.sum(), SUM_TOLERANCE * float(magnitude))
