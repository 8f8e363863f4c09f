"""SciPy's filters other than the ranks, under its names and with its arguments, pixels and result types."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tilepipe.arrays.calls import Call, Common, Record, each_axis, run, size_beside
from tilepipe.arrays.casts import converted, holds, is_missing, narrowed, widened
from tilepipe.arrays.eager import filter_any, is_instance
from tilepipe.arrays.functions import Axes, Modes, Sizes
from tilepipe.arrays.linear import Sum, summed
from tilepipe.arrays.request import Arguments, make_request
from tilepipe.arrays.tiers import in_a_fit_tier
from tilepipe.errors import RequestError
from tilepipe.geometry.regions import Shape
from tilepipe.geometry.windows import FLAT_BOX, MAX_BOX_PIXELS, MAX_LINE, MAX_SIDE, checked_footprint, make_window
from tilepipe.ops.weighted import Weights, bell_weights, real_weights
from tilepipe.values import Number, as_number, whole_numbers

# SciPy leaves an axis alone up to this sigma.
_NO_SIGMA = 1e-15


def minimum_filter(
    input: Any,
    size: Sizes | None = None,
    footprint: Any = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Sizes = 0,
    *,
    axes: Axes | None = None,
    nodata: float | None = None,
    holes: str = "keep",
    backend: str = "auto",
) -> Any:
    """The least value of every window. See `median_filter` for the kinds of array, and for the last three arguments."""
    common = Common(input, output, mode, cval, axes, nodata, holes, backend)
    return run(partial(_extreme, "min", footprint), common, size=size_beside(footprint, size), origin=origin)


def maximum_filter(
    input: Any,
    size: Sizes | None = None,
    footprint: Any = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Sizes = 0,
    *,
    axes: Axes | None = None,
    nodata: float | None = None,
    holes: str = "keep",
    backend: str = "auto",
) -> Any:
    """The greatest value of every window. See `minimum_filter`."""
    common = Common(input, output, mode, cval, axes, nodata, holes, backend)
    return run(partial(_extreme, "max", footprint), common, size=size_beside(footprint, size), origin=origin)


def uniform_filter(
    input: Any,
    size: Sizes = 3,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Sizes = 0,
    *,
    axes: Axes | None = None,
    nodata: float | None = None,
    holes: str = "keep",
    backend: str = "auto",
) -> Any:
    """The mean of every box. As in SciPy it is cast to the result's type after each axis, so integers lose fractions.

    A window with missing pixels gives the mean of the others. See `minimum_filter`.
    """
    return run(_uniform, Common(input, output, mode, cval, axes, nodata, holes, backend), size=size, origin=origin)


def gaussian_filter(
    input: Any,
    sigma: float | Sequence[float] | Mapping[Any, float],
    order: Sizes = 0,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | Sequence[int | None] | Mapping[Any, int] | None = None,
    axes: Axes | None = None,
    nodata: float | None = None,
    holes: str = "keep",
    backend: str = "auto",
) -> Any:
    """A Gaussian blur, or its derivative of `order`, cut off at `radius` pixels or else at `truncate` sigmas.

    It is cast as `uniform_filter` is, and treats missing pixels as `correlate` does.
    """
    common = Common(input, output, mode, cval, axes, nodata, holes, backend)
    return run(partial(_gaussian, truncate), common, sigma=sigma, order=order, radius=radius)


def correlate(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Sizes = 0,
    *,
    axes: Axes | None = None,
    nodata: float | None = None,
    holes: str = "keep",
    backend: str = "auto",
) -> Any:
    """The sum of every window times `weights`. See `minimum_filter`.

    The weights of the present pixels are scaled up to the whole's sum. If any weight is negative, a window with a
    missing pixel gives a missing result.
    """
    common = Common(input, output, mode, cval, axes, nodata, holes, backend)
    return run(partial(_weighted, weights, is_flipped=False), common, origin=origin)


def convolve(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Sizes = 0,
    *,
    axes: Axes | None = None,
    nodata: float | None = None,
    holes: str = "keep",
    backend: str = "auto",
) -> Any:
    """As `correlate`, with the weights reversed along every axis."""
    common = Common(input, output, mode, cval, axes, nodata, holes, backend)
    return run(partial(_weighted, weights, is_flipped=True), common, origin=origin)


def generic_filter(
    input: Any,
    function: Callable[..., Any],
    size: Sizes | None = None,
    footprint: Any = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Sizes = 0,
    extra_arguments: Sequence[Any] = (),
    extra_keywords: Mapping[str, Any] | None = None,
    *,
    axes: Axes | None = None,
    nodata: float | None = None,
    holes: str = "keep",
    backend: str = "auto",
) -> Any:
    """`function(values, *extra_arguments, **extra_keywords)` for every window, run as `window_filter` runs it.

    The values are flat and float64, with NaN for missing pixels. See `minimum_filter`.
    """
    common = Common(input, output, mode, cval, axes, nodata, holes, backend)
    compute = partial(_generic, function, extra_arguments, extra_keywords, footprint)
    return run(compute, common, size=size_beside(footprint, size), origin=origin)


def _filtered(array: Any, arguments: Arguments, backend: str) -> Any:
    return filter_any(array, make_request(array.shape, array.dtype, arguments), backend, None)


def _box(call: Call, size: Any, origin: Any) -> tuple[Shape, Shape]:
    """Its sides and its origin. SciPy leaves an axis alone unless its size exceeds 1, whatever its origin."""
    if size is None:
        raise RequestError("the window needs a size or a footprint")
    sizes = [as_number("size", each) for each in each_axis("size", size, len(call.axes))]
    if not all(map(math.isfinite, sizes)):
        raise RequestError(f"size {size!r} must be finite")
    sides, shifts = tuple(max(1, int(each)) for each in sizes), whole_numbers("origin", origin, len(sizes))
    return sides, tuple(shift if side > 1 else 0 for side, shift in zip(sides, shifts, strict=True))


def _extreme(name: str, footprint: Any, call: Call, size: Any, origin: Any) -> tuple[Any, Record]:
    if not isinstance(footprint, str | None) and (footprint := checked_footprint(footprint, len(call.axes))).all():
        size, footprint = footprint.shape, None
    if footprint is None:
        size, origin = _box(call, size, origin)
    array, nodata, cval = call.array, call.nodata, _extreme_cval(name, call)
    # Around a box, SciPy's constant is no pixel but a float64, which a float result shows.
    is_wide = footprint is None and call.dtype.kind == "f" and call.dtype != call.source_type
    if is_wide := is_wide and not holds(call.source_type, call.cval):
        array, nodata, cval = widened(array, nodata), None, call.wide_cval
    given = Arguments(name, (), size, footprint, origin, "center", call.modes, cval, call.axes, nodata, call.holes)
    sides = [side for side in size if side > 1] if footprint is None else []
    if len(sides) <= 1 or (len(sides) <= 3 and max(sides) <= MAX_SIDE and math.prod(sides) <= MAX_BOX_PIXELS):
        result = _filtered(array, given, call.backend)
    else:
        result = array
        for axis, side, shift, mode in zip(call.axes, size, origin, call.modes, strict=True):
            line = given._replace(size=side, origin=shift, mode=mode, axes=axis, holes="fill")
            result = _filtered(result, line, call.backend) if side > 1 else result
        if call.holes == "keep" and (nodata is not None or array.dtype.kind == "f"):
            result = np.where(is_missing(array, nodata), array, result)
    result = narrowed(result, call.dtype, None) if is_wide else converted(result, call.dtype, nodata)
    return result, {"filter": name}


def _extreme_cval(name: str, call: Call) -> Number:
    """For integers, a constant loses its fraction, and one that could never win becomes the type's limit."""
    if (dtype := call.source_type).kind == "f" or math.isnan(call.cval):
        return call.cval
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    cval = min(call.cval, high) if name == "min" else max(call.cval, low)
    return int(cval) if math.isfinite(cval) else cval


def _uniform(call: Call, size: Any, origin: Any) -> tuple[Any, Record]:
    sides, shifts = _box(call, size, origin)
    lines = zip(call.axes, sides, shifts, call.modes, strict=True)
    sums = [Sum(Weights.of_mean(side), (axis,), (shift,), (mode,)) for axis, side, shift, mode in lines if side > 1]
    return summed(call, sums), {"filter": "mean"}


def _gaussian(truncate: Any, call: Call, sigma: Any, order: Any, radius: Any) -> tuple[Any, Record]:
    count, cut = len(call.axes), as_number("truncate", truncate)
    sigmas = [float(as_number("sigma", each)) for each in each_axis("sigma", sigma, count)]
    orders, radii = each_axis("order", order, count), each_axis("radius", radius, count)
    if not all(map(math.isfinite, (*sigmas, cut))):
        raise RequestError("sigma and truncate must be finite")
    sums, is_blur = [], True
    for axis, width, degree, reach, mode in zip(call.axes, sigmas, orders, radii, call.modes, strict=True):
        if width <= _NO_SIGMA:
            continue
        (degree,) = whole_numbers("order", degree, 1)
        (reach,) = whole_numbers("radius", int(cut * width + 0.5) if reach is None else reach, 1)
        if degree < 0:
            raise RequestError(f"order {degree} is out of range; use 0 for a blur, or more for a derivative")
        if not 0 <= reach <= MAX_LINE // 2:
            raise RequestError(f"a radius of {reach} is out of range; use 0 to {MAX_LINE // 2} pixels")
        sums.append(Sum(bell_weights(width, degree, reach), (axis,), (0,), (mode,)))
        is_blur &= not degree
    record = {"filter": "convolve", "total": math.prod(each.weights.total for each in sums)}
    return summed(call, sums), {"filter": "gaussian"} if is_blur else record


def _weighted(given: Any, call: Call, origin: Any, *, is_flipped: bool) -> tuple[Any, Record]:
    weights, count = real_weights(given), len(call.axes)
    if weights.ndim != count:
        raise RequestError(f"the weights have {weights.ndim} axes, but {count} are filtered")
    window = make_window(count, weights.shape, None, origin)
    weights, before = (np.flip(weights), window.after) if is_flipped else (weights, window.before)
    shifts = [ahead - side // 2 for ahead, side in zip(before, window.shape, strict=True)]
    rising = sorted(range(count), key=call.axes.__getitem__)
    placed = sorted(zip(call.axes, shifts, call.modes, strict=True))
    axes, origins, modes = zip(*placed, strict=True) if placed else ((), (), ())
    only = Sum(Weights.of_array(np.transpose(weights, rising)), axes, origins, modes)
    return summed(call, [only]), {"filter": "convolve", "total": only.weights.total}


def _generic(
    function: Any, extras: Any, keywords: Any, footprint: Any, call: Call, size: Any, origin: Any
) -> tuple[Any, Record]:
    if is_instance(function, "scipy._lib._ccallback", "LowLevelCallable"):
        raise RequestError("a LowLevelCallable cannot be run; pass the Python or Numba function that it was made from")
    if not callable(function):
        raise RequestError(f"function {function!r} cannot be called; window_filter takes filters by name")
    if not isinstance(extras, tuple | list) or not isinstance(keywords, Mapping | None):
        raise RequestError("extra_arguments must be a tuple, and extra_keywords a dict")
    function, parameters = _by_keyword(function, tuple(extras), dict(keywords or {}))
    if (window := make_window(len(call.axes), size, footprint)).is_box:
        size, footprint = window.shape, FLAT_BOX
    placing = size, footprint, origin, "center", call.modes, call.wide_cval, call.axes
    arguments = Arguments(function, tuple(parameters.items()), *placing, holes=call.holes, dtype="f8")
    result = in_a_fit_tier(partial(_filtered, widened(call.array, call.nodata), backend=call.backend), arguments)
    return narrowed(result, call.dtype, call.nodata), {"filter": "function", "args": {}}


def _by_keyword(function: Any, extras: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A function of a window and keywords, and those. It stays unwrapped if it can, so that its trace is reused."""
    try:
        taking = list(inspect.signature(function).parameters.values())[1 : 1 + len(extras)]
    except (TypeError, ValueError):
        taking = []
    names = [each.name for each in taking if each.kind is each.POSITIONAL_OR_KEYWORD and each.name not in keywords]
    if len(names) == len(extras) and "xp" not in (*names, *keywords):
        return function, dict(zip(names, extras, strict=True)) | keywords

    def with_extras(window: Any) -> Any:
        return function(window, *extras, **keywords)

    with_extras.__name__ = getattr(function, "__name__", type(function).__name__)
    return with_extras, {}
