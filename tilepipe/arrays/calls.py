"""What the filters of scipy_filters.py share: from a user's arguments to a checked call, and back to their array."""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tilepipe.arrays.casts import converted, is_missing
from tilepipe.arrays.eager import as_array, is_instance
from tilepipe.arrays.outputs import given_back, output_type, target_of, unlabelled_output
from tilepipe.arrays.request import checked_axes
from tilepipe.backends.choice import check_backend
from tilepipe.errors import RequestError, raise_as_scipy
from tilepipe.expressions.graph import DType
from tilepipe.geometry.edges import one_mode
from tilepipe.geometry.pixels import as_pixel, native_type
from tilepipe.geometry.regions import Shape
from tilepipe.ops.built_in import Meaning
from tilepipe.ops.catalogue import meaning_of
from tilepipe.ops.missing import make_missing_policy
from tilepipe.values import Number, as_number

# The step as an output's record would have it, from which follows what stays true of a DataArray's attributes.
Record = dict[str, Any]


class Call(NamedTuple):
    array: Any
    dtype: DType  # of the result
    axes: Shape
    modes: tuple[str, ...]  # along `axes`
    cval: Number  # 0 if no mode uses it
    nodata: Number | None  # other than NaN
    holes: str  # "keep" or "fill"
    backend: str

    @property
    def wide_cval(self) -> float:
        """Beside pixels that are `widened`."""
        is_nodata = self.nodata is not None and as_pixel(self.cval, self.source_type) == self.nodata
        return math.nan if is_nodata else float(self.cval)

    @property
    def source_type(self) -> DType:
        return native_type(self.array.dtype)


class Common(NamedTuple):
    """As the user gave them."""

    input: Any
    output: Any
    mode: object
    cval: object
    axes: object
    nodata: object
    holes: object
    backend: object


def each_axis(name: str, given: Any, count: int) -> list[Any]:
    if isinstance(given, str) or not np.iterable(given):
        return [given] * count
    if len(listed := list(given)) != count:
        raise RequestError(f"{name} {given!r} has {len(listed)} values for {count} axes; give one, or one an axis")
    return listed


def size_beside(footprint: Any, size: Any) -> Any:
    """To be called by the public function, at whose caller the warning points."""
    if size is None or isinstance(footprint, str | None):
        return size
    warnings.warn("ignoring size because footprint is set", UserWarning, stacklevel=3)
    return None


def run(compute: Callable[..., tuple[Any, Record]], common: Common, **by_axis: Any) -> Any:
    """`compute` takes a `Call` and the options `by_axis`, in which any names of dimensions have been resolved."""
    try:
        if is_instance(common.input, "xarray", "DataArray", "Dataset", "DataTree"):
            return _run_labelled(compute, common, by_axis)
        if any(isinstance(each, Mapping) for each in (common.mode, *by_axis.values())):
            raise RequestError("only a DataArray has dimensions to name; give the values in the axes' order")
        return _run_plain(compute, common, by_axis)[0]
    except RequestError as error:
        raise_as_scipy(error)


def _run_labelled(compute: Callable[..., tuple[Any, Record]], common: Common, by_axis: dict[str, Any]) -> Any:
    from tilepipe.arrays import labels

    array, output = common.input, unlabelled_output(common.input, common.output)
    axes, by_axis = labels.by_position(array.dims, common.axes, {**by_axis, "mode": common.mode})
    values, nodata = labels.with_one_nodata(array, common.nodata)
    plain = common._replace(input=values, output=output, mode=by_axis.pop("mode"), axes=axes, nodata=nodata)
    filtered, record, marker = _run_plain(compute, plain, by_axis)
    result = array.copy(deep=False, data=filtered) if output is common.output else common.output
    labels.label_with(result, array, [record], marker)
    return result


def _run_plain(
    compute: Callable[..., tuple[Any, Record]], common: Common, by_axis: dict[str, Any]
) -> tuple[Any, Record, Any]:
    """The result, its record, and its nodata value."""
    array = as_array(common.input)
    target_of(array, common.output)
    source_type = native_type(array.dtype)
    dtype = source_type if common.output is None else native_type(output_type(common.output))
    missing = make_missing_policy(source_type, common.nodata, common.holes)
    nodata = None if missing.nodata is None or math.isnan(missing.nodata) else missing.nodata
    if nodata is not None and dtype.kind != "f" and (dtype.kind == "b" or as_pixel(nodata, dtype) is None):
        raise RequestError(f"output {dtype} cannot hold the nodata value {nodata}; ask for a type that does")
    axes = checked_axes(common.axes, array.ndim)
    modes = tuple(map(one_mode, each_axis("mode", common.mode, len(axes))))
    if "interior" in modes:
        raise RequestError("this filter takes SciPy's modes only; window_filter has mode 'interior'")
    cval = as_number("cval", common.cval) if "constant" in modes else 0
    holes = "keep" if missing.holes == "keep" else "fill"
    result, record = compute(
        Call(array, dtype, axes, modes, cval, nodata, holes, check_backend(common.backend)), **by_axis
    )

    if missing.holes == "only":
        result = np.where(is_missing(array, nodata), result, converted(array, dtype, nodata))
    if result is array:
        result = array.copy()
    record |= {"mode": "constant" if "constant" in modes else "reflect", "dtype": dtype.name}
    marker = nodata
    if dtype.kind == "f" and missing.nodata is not None:
        marker = missing.nodata if meaning_of(record) is Meaning.PIXEL and dtype == source_type else math.nan
    return given_back(result, common.output), record, None if marker is None else dtype.type(marker)
