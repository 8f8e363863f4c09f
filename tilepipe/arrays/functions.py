"""The public functions: they check their arguments and hand the array to the code for its kind."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tilepipe.arrays.eager import check_kernel, filter_cupy, filter_numpy, is_cupy
from tilepipe.arrays.request import Arguments, ArrayRequest, make_request
from tilepipe.backends.choice import check_backend
from tilepipe.errors import RequestError

# Only a DataArray's dimensions have names.
Sizes = int | Sequence[int] | Mapping[Any, int]
Modes = str | Sequence[str] | Mapping[Any, str]
Axes = int | str | Sequence[int | str]


def median_filter(
    input: Any,
    size: Sizes | None = None,
    footprint: Any = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0,
    origin: Sizes = 0,
    *,
    axes: Axes | None = None,
    nodata: float | None = None,
    holes: str = "keep",
    even: str = "upper",
    anchor: str = "center",
    backend: str = "auto",
) -> Any:
    """The exact median of every window, as `scipy.ndimage.median_filter` defines it.

    A NumPy array gives a NumPy array, a CuPy array stays on its device and on the current stream, and a Dask array
    gives a lazy Dask array with the same chunks. A DataArray gives a DataArray; its nodata value is honoured, and
    `size`, `origin`, `mode` and `axes` may name its dimensions. Beyond SciPy's arguments:

    - `footprint` may also be "disk", the ellipse that fits `size`; and `mode` may be "interior", which gives `cval`
      wherever the window leaves the image, or a sequence with a mode for each filtered axis.
    - NaN and `nodata` are left out of every window. `holes="keep"` leaves such pixels as they are; "fill" gives them
      their window's result.
    - `even="mean"` averages the two middles of an even count; "upper" takes the greater.
    - `anchor="corner"` puts each result at its window's first pixel.
    - `backend` is "cuda", "cpu", or "auto" for CUDA where it works.
    """
    arguments = Arguments("median", (), size, footprint, origin, anchor, mode, cval, axes, nodata, holes, even)
    return _filter(input, arguments, output, backend)


def rank_filter(
    input: Any,
    rank: int,
    size: Sizes | None = None,
    footprint: Any = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0,
    origin: Sizes = 0,
    *,
    axes: Axes | None = None,
    nodata: float | None = None,
    holes: str = "keep",
    even: str = "upper",
    anchor: str = "center",
    backend: str = "auto",
) -> Any:
    """The value of `rank` in every sorted window; a negative rank counts from the top. See `median_filter`.

    Where only n of a window's N values are present, the rank becomes `rank * n // N`.
    """
    given = (("rank", rank),)
    arguments = Arguments("rank", given, size, footprint, origin, anchor, mode, cval, axes, nodata, holes, even)
    return _filter(input, arguments, output, backend)


def percentile_filter(
    input: Any,
    percentile: float,
    size: Sizes | None = None,
    footprint: Any = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0,
    origin: Sizes = 0,
    *,
    axes: Axes | None = None,
    nodata: float | None = None,
    holes: str = "keep",
    even: str = "upper",
    anchor: str = "center",
    backend: str = "auto",
) -> Any:
    """Among a window's n values, that of rank `min(n - 1, int(n * percentile / 100))`. See `median_filter`."""
    given = (("percentile", percentile),)
    arguments = Arguments("percentile", given, size, footprint, origin, anchor, mode, cval, axes, nodata, holes, even)
    return _filter(input, arguments, output, backend)


def window_filter(
    input: Any,
    function: Callable[..., Any] | str,
    size: Sizes | None = None,
    footprint: Any = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0,
    origin: Sizes = 0,
    *,
    axes: Axes | None = None,
    nodata: float | None = None,
    holes: str = "keep",
    even: str = "upper",
    anchor: str = "center",
    backend: str = "auto",
    args: Mapping[str, Any] | None = None,
    **parameters: Any,
) -> Any:
    """The result of `function` for every window. See `median_filter` for the arguments that they share.

    `function` is a built-in filter's name, "file.py:function", "file.cu:function", or a function that takes a window
    and returns a number. It is traced into a kernel, so it must use NumPy's operations and cannot branch on a pixel.
    It sees the window as float32, or as float64 for wider types, with NaN for missing pixels. Under a footprint that
    is no box it gets the selected values, flat. A parameter named `xp` is given an array namespace. With no default,
    `center` is given the pixel being filtered, and `spacing` the steps of a DataArray's coordinates, or None.

    The function's other parameters are given as keywords, or in `args` if their names are taken. With an `output`
    type, results are rounded and saturated.
    """
    if twice := parameters.keys() & (args or {}).keys():
        raise RequestError(f"{twice.pop()} is given twice")
    given = (*(args or {}).items(), *parameters.items())
    dtype = None if output is None else _output_type(output).str
    arguments = Arguments(
        function, given, size, footprint, origin, anchor, mode, cval, axes, nodata, holes, even, dtype
    )
    return _filter(input, arguments, output, backend)


def _is_array(output: Any) -> bool:
    return hasattr(output, "shape") and not isinstance(output, type | np.dtype)


def _filter(array: Any, arguments: Arguments, output: Any, backend: object) -> Any:
    backend = check_backend(backend)
    if type(array) is not np.ndarray and not is_cupy(array):
        if _is_instance(array, "xarray", "DataArray", "Dataset", "DataTree"):
            return _filter_labelled(array, arguments, output, backend)
        array = _as_array(array)
    return _filtered(array, make_request(array.shape, array.dtype, arguments), output, backend)


def _is_instance(value: object, module: str, *classes: str) -> bool:
    """Imports nothing."""
    return module in sys.modules and isinstance(
        value, tuple(getattr(sys.modules[module], name, ()) for name in classes)
    )


def _as_array(array: Any) -> Any:
    if isinstance(array, np.ma.MaskedArray):
        raise RequestError("a masked array's mask would be ignored; pass array.filled(value) and nodata=value")
    return array if is_cupy(array) or _is_instance(array, "dask.array", "Array") else np.asarray(array)


def _filter_labelled(array: Any, arguments: Arguments, output: Any, backend: str) -> Any:
    from tilepipe.arrays import labels

    if not _is_instance(array, "xarray", "DataArray"):
        raise RequestError(f"a {type(array).__name__} holds several arrays; pass one, as in dataset['height']")
    is_labelled = _is_instance(output, "xarray", "DataArray")
    if is_labelled and (output.dims != array.dims or output.chunks is not None):
        raise RequestError("an output DataArray must be in memory, and have the input's dimensions in their order")
    values, arguments = labels.unlabelled(array, arguments)
    values, target = _as_array(values), output.load().data if is_labelled else output
    request = make_request(values.shape, values.dtype, arguments)
    nodata = labels.result_nodata(request, None if output is None else _output_type(output))
    filtered = _filtered(values, request, target, backend)
    result = output if is_labelled else array.copy(deep=False, data=filtered)
    labels.label(result, array, request, nodata)
    return result


def _filtered(array: Any, request: ArrayRequest, output: Any, backend: str) -> Any:
    is_lazy = not isinstance(array, np.ndarray) and not is_cupy(array)
    target = output if _is_array(output) else None
    if target is not None and (is_lazy or is_cupy(target) != is_cupy(array) or target.shape != array.shape):
        raise RequestError("output must be a type, or for NumPy and CuPy input an array of the same kind and shape")
    result = _run(array, request, backend, target if request.conversion is None else None, is_lazy)
    if request.conversion is not None:
        result = _run(result, request.conversion, backend, target, is_lazy)
    if target is None:
        return result if output is None else result.astype(_output_type(output), copy=False)
    if result is not target:
        target[...] = result
    return target


def _run(array: Any, request: ArrayRequest, backend: str, target: Any, is_lazy: bool) -> Any:
    if is_lazy:
        from tilepipe.arrays.lazy import filter_dask

        return filter_dask(array, request, backend)
    if request.awaits_check:
        check_kernel(array, request, backend)
    return (filter_cupy if is_cupy(array) else filter_numpy)(array, request, backend, target)


def _output_type(output: Any) -> np.dtype[Any]:
    try:
        dtype: np.dtype[Any] = np.dtype(output.dtype if _is_array(output) else output)
    except TypeError:
        raise RequestError(f"output {output!r} is neither an array nor a type") from None
    return dtype
