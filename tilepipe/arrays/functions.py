"""The public functions: they check their arguments and hand the array to the code for its kind."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tilepipe.arrays.eager import as_array, filter_any, is_cupy, is_instance
from tilepipe.arrays.outputs import given_back, output_type, target_of, unlabelled_output
from tilepipe.arrays.request import Arguments, ArrayRequest, make_request
from tilepipe.arrays.tiers import in_a_fit_tier
from tilepipe.backends.choice import check_backend
from tilepipe.errors import RequestError, raise_as_scipy
from tilepipe.graph.catalogue import FILTERS
from tilepipe.ops.catalogue import BUILT_IN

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
    and returns a number. It is traced into a kernel if it can be, and otherwise called for each window on the CPU.
    It sees the window as float32, or as float64 for wider types, with NaN for missing pixels. Under a footprint that
    is no box it gets the selected values, flat. A parameter named `xp` is given an array namespace. With no default,
    `center` is given the pixel being filtered, and `spacing` the steps of a DataArray's coordinates, or None.

    The function's other parameters are given as keywords, or in `args` if their names are taken. With an `output`
    type, results are rounded and saturated.
    """
    if twice := parameters.keys() & (args or {}).keys():
        raise RequestError(f"{twice.pop()} is given twice")
    given = (*(args or {}).items(), *parameters.items())
    dtype = None if output is None else output_type(output).str
    arguments = Arguments(
        function, given, size, footprint, origin, anchor, mode, cval, axes, nodata, holes, even, dtype
    )
    return in_a_fit_tier(lambda each: _filter(input, each, output, backend), arguments)


def _filter(array: Any, arguments: Arguments, output: Any, backend: object) -> Any:
    try:
        backend = check_backend(backend)
        if type(array) is not np.ndarray and not is_cupy(array):
            if is_instance(array, "xarray", "DataArray", "Dataset", "DataTree"):
                return _filter_labelled(array, arguments, output, backend)
            array = as_array(array)
        if _is_graph(arguments):
            return given_back(_as_graph(array, arguments, output, backend)[0], output)
        return _filtered(array, make_request(array.shape, array.dtype, arguments), output, backend)
    except RequestError as error:
        raise_as_scipy(error)


def _is_graph(arguments: Arguments) -> bool:
    name = arguments.function
    return arguments.holes == "only" or (type(name) is str and name not in BUILT_IN and name in FILTERS)


def _as_graph(array: Any, arguments: Arguments, output: Any, backend: str) -> Any:
    from tilepipe.arrays.calculation import filter_as_graph

    target_of(array, output)
    return filter_as_graph(array, arguments, backend)


def _filter_labelled(array: Any, arguments: Arguments, output: Any, backend: str) -> Any:
    from tilepipe.arrays import labels

    target = unlabelled_output(array, output)
    is_labelled = target is not output
    values, arguments = labels.unlabelled(array, arguments)
    values = as_array(values)
    if _is_graph(arguments):
        filtered, built = _as_graph(values, arguments, target, backend)
        filtered = given_back(filtered, target)
        result = output if is_labelled else array.copy(deep=False, data=filtered)
        labels.label_with(result, array, built.graph.steps(), built.result.pixels.missing.nodata)
        return result
    request = make_request(values.shape, values.dtype, arguments)
    nodata = labels.result_nodata(request, None if output is None else output_type(output))
    filtered = _filtered(values, request, target, backend)
    result = output if is_labelled else array.copy(deep=False, data=filtered)
    labels.label(result, array, request, nodata)
    return result


def _filtered(array: Any, request: ArrayRequest, output: Any, backend: str) -> Any:
    target = target_of(array, output)
    result = filter_any(array, request, backend, target if request.conversion is None else None)
    if request.conversion is not None:
        result = filter_any(result, request.conversion, backend, target)
    return given_back(result, output)
