"""NumPy's functions that count values: `unique`, `bincount` and `histogram`."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tilepipe.expressions.classes import classes_of
from tilepipe.expressions.conversions import cast
from tilepipe.expressions.operations import INT64, less
from tilepipe.tracing.array import Traced, as_traced, handles, known
from tilepipe.tracing.paths import require_no_handlers
from tilepipe.tracing.refusals import Untraceable

# Each is a loop over the window. For more, a loop of Numba's that goes through it once is faster.
_MOST_BINS = 64


@handles(np.unique)
def _unique(ar: Any, *, return_counts: bool = False) -> Any:
    require_no_handlers()
    array = as_traced(ar)
    values, numbers = classes_of(array.elements)
    found, counts = (
        Traced.of(each, (array.places.size,), less(0, numbers)) for each in (cast(values, array.dtype), numbers)
    )
    return (found, counts) if return_counts else found


@handles(np.histogram)
def _histogram(a: Any, bins: Any = 10, range: Any = None, density: Any = None) -> tuple[Any, Any]:
    require_no_handlers()
    values: Any = np.ravel(as_traced(a))
    bins = known(bins, "the bins")
    if isinstance(bins, str) or (bins if not np.ndim(bins) else len(bins) - 1) > _MOST_BINS:
        raise Untraceable(f"a histogram is traced for a given number of bins, up to {_MOST_BINS}")
    if range is None and not np.ndim(bins):
        edges = _edges_around(values, bins)
    else:
        edges = as_traced(np.histogram_bin_edges(np.zeros(1, values.dtype), bins, known(range, "the range")))
    below = [*(np.count_nonzero(values < edge) for edge in edges[:-1]), np.count_nonzero(values <= edges[-1])]
    counts = np.stack([after - before for before, after in itertools.pairwise(below)])
    return counts / np.diff(edges).astype(float) / counts.sum() if density else counts, edges


def _edges_around(values: Any, bins: int) -> Any:
    """In the arithmetic of `linspace`, whose last place decides on which side of an edge a value lies."""
    floats = values if values.dtype.kind == "f" else values.astype(float)
    low, high = np.where(floats.size > 0, floats.min(), 0), np.where(floats.size > 0, floats.max(), 1)
    low, high = np.where(low == high, low - 0.5, low), np.where(low == high, high + 0.5, high)
    return np.stack([*(number * ((high - low) / bins) + low for number in range(bins)), high])


@handles(np.bincount)
def _bincount(x: Any, /, *, minlength: Any = 0) -> "Bins":
    if as_traced(x).dtype.kind == "f" or as_traced(x).ndim != 1:
        raise TypeError("bincount takes a flat array of integers")
    places, counts = _unique(as_traced(x).astype(int), return_counts=True)
    length = np.maximum(np.where(places.size > 0, places.max() + 1, 0), minlength)
    return Bins(places, counts, as_traced(np.int64(0)), length - places.size)


class Bins(NDArrayOperatorsMixin):
    """An array whose length depends on pixels: `values` at `places`, and `blank` at as many others as `blanks` says.

    After a mask, its elements have moved and `places` is None.
    """

    is_sparse = True

    def __init__(self, places: Any, values: Any, blank: Any, blanks: Any) -> None:
        self._places, self._values, self._blank, self._blanks = places, values, blank, blanks

    @property
    def size(self) -> Any:
        return (self._values.size + self._blanks).item()

    def astype(self, dtype: Any) -> "Bins":
        return Bins(self._places, self._values.astype(dtype), self._blank.astype(dtype), self._blanks)

    def sum(self) -> Any:
        rest = np.where(self._blanks > 0, self._blank * self._blanks, 0)
        return (total := self._values.sum()) + rest.astype(total.dtype)

    def count_nonzero(self) -> Any:
        return (self != 0).sum()

    def max(self) -> Any:
        return self._extreme(np.max, np.maximum)

    def min(self) -> Any:
        return self._extreme(np.min, np.minimum)

    def argmax(self) -> Any:
        """Of counts, which no blank one can win."""
        if self._places is None or self._values.dtype != INT64 or self._values.node.op != "entry":
            raise Untraceable("argmax of what is computed from bincount cannot be traced")
        return np.where(self._places.size > 0, self._places[self._values == self._values.max()].min(), 0)

    def _extreme(self, reduce: Callable[[Any], Any], pair: np.ufunc) -> Any:
        own = np.where(self._values.size > 0, reduce(self._values), self._blank)
        return np.where(self._blanks > 0, pair(own, self._blank), own)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, Bins) and key._values.dtype == bool:
            return Bins(None, self._values[key._values], self._blank, np.where(key._blank, self._blanks, 0))
        if self._places is None or not isinstance(key, int | np.integer | Traced) or np.ndim(key):
            raise Untraceable("what bincount gives is traced under a mask, or at one index")
        found = self._values[self._places == key + (key < 0) * self.size]
        return np.where(found.size > 0, found.max(), self._blank)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__" or options or any(np.ndim(each) for each in inputs if not isinstance(each, Bins)):
            raise Untraceable("what bincount gives is traced beside numbers and its like, and not in place")
        values, blank = (
            ufunc(*(getattr(each, part) if isinstance(each, Bins) else each for each in inputs))
            for part in ("_values", "_blank")
        )
        return Bins(self._places, values, blank, self._blanks)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function not in (np.sum, np.max, np.min, np.argmax, np.count_nonzero) or options or arguments[1:]:
            raise Untraceable(f"{function.__name__} of what bincount gives cannot be traced")
        return getattr(self, function.__name__)()

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise Untraceable("the length of what bincount gives depends on pixels")

    __array__ = __bool__ = __iter__ = __len__ = _refuse
