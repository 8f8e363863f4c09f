"""The public functions: they check their arguments and hand the array to the code for its kind."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilepipe.arrays.eager import filter_cupy, filter_numpy, is_cupy
from tilepipe.arrays.request import Arguments, make_request
from tilepipe.backends.choice import BACKENDS
from tilepipe.errors import RequestError, require_choice

Sizes = int | Sequence[int]


def median_filter(
    input: Any,
    size: Sizes | None = None,
    footprint: Any = None,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0,
    origin: Sizes = 0,
    *,
    axes: Sizes | None = None,
    nodata: float | None = None,
    holes: str = "keep",
    even: str = "upper",
    anchor: str = "center",
    backend: str = "auto",
) -> Any:
    """The exact median of every window, as `scipy.ndimage.median_filter` defines it.

    A NumPy array gives a NumPy array, a CuPy array stays on its device and on the current stream, and a Dask array
    gives a lazy Dask array with the same chunks. Beyond SciPy's arguments:

    - `footprint` may also be "disk", the ellipse that fits `size`; and `mode` may be "interior", which gives `cval`
      wherever the window leaves the image.
    - NaN and `nodata` are left out of every window. `holes="keep"` leaves such pixels as they are; "fill" gives them
      their window's result.
    - `even="mean"` averages the two middles of an even count; "upper" takes the greater.
    - `anchor="corner"` puts each result at its window's first pixel.
    - `backend` is "cuda", "cpu", or "auto" for CUDA where it works.
    """
    arguments = Arguments("median", None, size, footprint, origin, anchor, mode, cval, axes, nodata, holes, even)
    return _filter(input, arguments, output, backend)


def rank_filter(
    input: Any,
    rank: int,
    size: Sizes | None = None,
    footprint: Any = None,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0,
    origin: Sizes = 0,
    *,
    axes: Sizes | None = None,
    nodata: float | None = None,
    holes: str = "keep",
    even: str = "upper",
    anchor: str = "center",
    backend: str = "auto",
) -> Any:
    """The value of `rank` in every sorted window; a negative rank counts from the top. See `median_filter`.

    Where only n of a window's N values are present, the rank becomes `rank * n // N`.
    """
    arguments = Arguments("rank", rank, size, footprint, origin, anchor, mode, cval, axes, nodata, holes, even)
    return _filter(input, arguments, output, backend)


def percentile_filter(
    input: Any,
    percentile: float,
    size: Sizes | None = None,
    footprint: Any = None,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0,
    origin: Sizes = 0,
    *,
    axes: Sizes | None = None,
    nodata: float | None = None,
    holes: str = "keep",
    even: str = "upper",
    anchor: str = "center",
    backend: str = "auto",
) -> Any:
    """Among a window's n values, that of rank `min(n - 1, int(n * percentile / 100))`. See `median_filter`."""
    arguments = Arguments(
        "percentile", percentile, size, footprint, origin, anchor, mode, cval, axes, nodata, holes, even
    )
    return _filter(input, arguments, output, backend)


def _filter(array: Any, arguments: Arguments, output: Any, backend: object) -> Any:
    backend = require_choice("backend", backend, BACKENDS)
    is_lazy = "dask.array" in sys.modules and isinstance(array, sys.modules["dask.array"].Array)
    if isinstance(array, np.ma.MaskedArray):
        raise RequestError("a masked array's mask would be ignored; pass array.filled(value) and nodata=value")
    if not is_lazy and not is_cupy(array):
        array = np.asarray(array)
    request = make_request(array.shape, array.dtype, arguments)

    target = output if hasattr(output, "shape") and not isinstance(output, type | np.dtype) else None
    if target is not None and (is_lazy or is_cupy(target) != is_cupy(array) or target.shape != array.shape):
        raise RequestError("output must be a type, or for NumPy and CuPy input an array of the same kind and shape")
    if is_lazy:
        from tilepipe.arrays.lazy import filter_dask

        result = filter_dask(array, request, backend)
    else:
        result = (filter_cupy if is_cupy(array) else filter_numpy)(array, request, backend, target)
    if target is None:
        return result if output is None else result.astype(_output_type(output), copy=False)
    if result is not target:
        target[...] = result
    return target


def _output_type(output: Any) -> np.dtype[Any]:
    try:
        dtype: np.dtype[Any] = np.dtype(output)
    except TypeError:
        raise RequestError(f"output {output!r} is neither an array nor a type") from None
    return dtype
