"""What the labels of an xarray DataArray mean to a filter, and which of them are true of its result.

xarray is no dependency, and is never imported: whoever has a DataArray has done that.
"""

import math
import sys
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from tilepipe.arrays.coordinates import spacing_of
from tilepipe.arrays.request import Arguments, ArrayRequest, checked_axes
from tilepipe.errors import RequestError
from tilepipe.formats import result_metadata
from tilepipe.formats.arrangement import Arrangement
from tilepipe.formats.metadata import Metadata, Scaling, make_scalings
from tilepipe.geometry.axis_names import role_of
from tilepipe.geometry.edges import uses_cval
from tilepipe.geometry.pixels import as_pixel, native_type
from tilepipe.geometry.regions import Shape
from tilepipe.ops.catalogue import BUILT_IN
from tilepipe.ops.passes import Step, pixels_after
from tilepipe.values import Number, as_number

_NODATA_KEYS = ("_FillValue", "missing_value", "fill_value", "nodata")
# rioxarray's, with a value for each band.
_NODATA_OF_BANDS = "nodatavals"
_SCALING_KEYS = (("scale_factor", "add_offset"), ("scales", "offsets"))
# Of an encoding: where the CRS is, and how the values were packed.
_PLACING = ("grid_mapping", "coordinates")
_PACKING = ("dtype", "rasterio_dtype", "scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")
# What a dimension gets that a mapping leaves out.
_UNNAMED = {"size": 1, "origin": 0, "mode": "reflect", "sigma": 0, "order": 0, "radius": None}


def unlabelled(array: Any, arguments: Arguments) -> tuple[Any, Arguments]:
    """Its values, which stay lazy if they are; and the arguments that say the same of those."""
    options: dict[str, Any] = {"size": arguments.size, "origin": arguments.origin, "mode": arguments.mode}
    axes, options = by_position(array.dims, arguments.axes, options)
    is_built_in = isinstance(arguments.function, str) and arguments.function in BUILT_IN
    # As for files, stored values that await their scale are not to be mixed with lengths.
    is_scaled = any(abs(scale) != 1 for scale in _numbers(array.attrs, [keys[0] for keys in _SCALING_KEYS]))
    spacing = None if is_built_in or is_scaled else spacing_of(array, [array.dims[axis] for axis in axes])
    values, nodata = with_one_nodata(array, arguments.nodata)
    return values, arguments._replace(**options, axes=axes, nodata=nodata, spacing=spacing)


def by_position(
    dimensions: tuple[Hashable, ...], axes: object, options: dict[str, Any]
) -> tuple[Shape, dict[str, Any]]:
    """The filtered axes, and the options with each mapping from dimensions as a sequence along those."""
    found = _axes(dimensions, axes, options)
    return found, {option: _along(dimensions, found, option, given) for option, given in options.items()}


def meaning_of(array: Any) -> tuple[Any, Any, tuple[tuple[float, float], ...], tuple[str | None, ...]]:
    """Its values, their nodata value and their scalings, and the names of its channels."""
    scalings: tuple[Scaling, ...] = ()
    for keys in reversed(_SCALING_KEYS):
        scalings = (
            make_scalings(
                *(each.ravel().tolist() for each in np.broadcast_arrays(*map(array.attrs.get, keys, Scaling())))
            )
            or scalings
        )
    channels = [array.coords[name] for name in array.dims if role_of(str(name)) == "c" and name in array.coords]
    names = channels[0].to_numpy().tolist() if len(channels) == 1 else []
    return (
        *with_one_nodata(array, None),
        scalings,
        tuple(names if all(isinstance(each, str) for each in names) else ()),
    )


def with_one_nodata(array: Any, nodata: Any) -> tuple[Any, Any]:
    is_unsigned, values = str(array.attrs.get("_Unsigned")).lower(), array.data
    if (array.dtype.kind, is_unsigned) in (("i", "true"), ("u", "false")):
        raise RequestError(
            f"_Unsigned says that these values are not {array.dtype}; open them with mask_and_scale=True"
        )
    if nodata is None or (isinstance(nodata, str) and nodata == "auto"):
        nodata, *others = _declared_nodata(array) or [None]
        for other in others:
            values = np.where(values == other, nodata, values)
    return values, nodata


def _axes(dimensions: tuple[Hashable, ...], given: Any, options: Mapping[str, Any]) -> Shape:
    """Those that are `given`; or else those that `size` or `sigma` names, in the array's order."""
    for option in "size", "sigma":
        if given is None and isinstance(options.get(option), Mapping):
            return tuple(sorted(_axis(dimensions, option, name) for name in options[option]))
    if isinstance(given, str):
        given = [given]
    if isinstance(given, Iterable) and not isinstance(given, np.ndarray):
        given = [each if isinstance(each, int | np.integer) else _axis(dimensions, "axes", each) for each in given]
    return checked_axes(given, len(dimensions))


def _axis(dimensions: tuple[Hashable, ...], option: str, name: Hashable) -> int:
    if name not in dimensions:
        raise RequestError(f"{option} names {name!r}, but the dimensions are {', '.join(map(str, dimensions))}")
    return dimensions.index(name)


def _along(dimensions: tuple[Hashable, ...], axes: Shape, option: str, given: object) -> object:
    if not isinstance(given, Mapping):
        return given
    for name in given:
        if _axis(dimensions, option, name) not in axes:
            raise RequestError(f"{option} names {name!r}, which is not among the dimensions that are filtered")
    return tuple(given.get(dimensions[axis], _UNNAMED[option]) for axis in axes)


def _declared_nodata(array: Any) -> list[Any]:
    """As pixels. NaN counts only if there is no other."""
    dtype = native_type(array.dtype)
    if len(set(map(repr, _numbers(array.attrs, [_NODATA_OF_BANDS])))) > 1:
        raise RequestError("the bands have different nodata values; mask them as NaN, or filter each with its nodata=")
    numbers = _numbers(array.attrs, [*_NODATA_KEYS, _NODATA_OF_BANDS])
    if not numbers and "rioxarray" in sys.modules:
        numbers = _numbers({"nodata": array.rio.nodata}, ["nodata"])  # `set_nodata` leaves no attribute
    # Those pixels are NaN by now, and a scaled value that equals the old nodata value is real.
    masked = _numbers(array.encoding, _NODATA_KEYS[:2]) if dtype.kind == "f" else []
    pixels = {as_pixel(number, dtype): number for number in numbers if number not in masked}
    held = [pixel for pixel in pixels if pixel is not None]
    return [pixel for pixel in held if pixel == pixel] or held[:1]


def _numbers(attributes: Mapping[Any, Any], keys: Iterable[str]) -> list[Number]:
    listed = ((key, each) for key in keys for each in np.array(attributes.get(key), object).ravel())
    return [as_number(f"the attribute {key}", each) for key, each in listed if each is not None]


def result_nodata(request: ArrayRequest, dtype: np.dtype[Any] | None) -> Any:
    """The sentinel of the result's missing pixels. `dtype` is a type that the result is then cast to."""
    result_type, missing = pixels_after(_steps(request)[-1], request.dtype, request.missing)
    if missing.nodata is None:
        return None
    if (pixel := as_pixel(missing.nodata, native_type(result_type if dtype is None else dtype))) is None:
        raise RequestError(f"output {dtype} cannot hold the nodata value {missing.nodata}; ask for a type that does")
    return pixel


def label(result: Any, array: Any, request: ArrayRequest, nodata: Any) -> None:
    """Gives the DataArray `result` the attributes and the encoding of `array`, as far as they are true of it."""
    label_with(result, array, [step.to_json() for step in _steps(request)], nodata)


def label_with(result: Any, array: Any, records: list[dict[str, Any]], nodata: Any, *, is_real: bool = False) -> None:
    """Likewise after these steps. A result that `is_real` has had any scale applied."""
    attributes = _true_attributes(array.attrs, records)
    if is_real:
        attributes = {key: each for key, each in attributes.items() if not any(key in keys for keys in _SCALING_KEYS)}
    encoding = {key: array.encoding[key] for key in _PLACING if key in array.encoding}
    is_masked = bool(_numbers(array.encoding, _NODATA_KEYS[:2]))
    keys = [key for key in _NODATA_KEYS if key in array.attrs]
    if nodata is not None and (keys or not is_masked or not math.isnan(nodata)):
        attributes |= dict.fromkeys(keys or ["_FillValue"], nodata)
    elif (
        result_metadata.picks_pixels(records)
        and result.dtype == array.dtype
        and not any(uses_cval(each.get("mode", "")) for each in records)
    ):
        encoding |= {key: array.encoding[key] for key in _PACKING if key in array.encoding}
    elif is_masked and result.dtype.kind == "f":
        encoding["_FillValue"] = math.nan
    result.attrs, result.encoding = attributes, encoding


def _steps(request: ArrayRequest) -> list[Step]:
    return [request.step] if request.conversion is None else [request.step, request.conversion.step]


def _true_attributes(given: Mapping[Any, Any], records: list[dict[str, Any]]) -> dict[Any, Any]:
    """By the rules for files."""

    def carried(metadata: Metadata) -> Metadata:
        return result_metadata.of_result(metadata, records, (), Arrangement((), ()))[0]

    rewritten = {*_NODATA_KEYS, _NODATA_OF_BANDS, *(key for keys in _SCALING_KEYS for key in keys)}
    named = {key: value for key, value in given.items() if isinstance(key, str) and key not in rewritten}
    attributes = dict(carried(Metadata(attributes=named)).attributes)
    for keys in _SCALING_KEYS:
        scales, offsets = np.broadcast_arrays(*map(given.get, keys, Scaling()))
        before = tuple(map(Scaling, scales.ravel().tolist(), offsets.ravel().tolist()))
        after = before if set(before) == {Scaling()} else carried(Metadata(scalings=before)).scalings
        if after == before:
            attributes |= {key: given[key] for key in keys if key in given}
        elif after:
            attributes.update(zip(keys, zip(*after, strict=True) if scales.ndim else after[0], strict=True))
        else:
            attributes.pop("units", None)
    return attributes | {key: value for key, value in given.items() if not isinstance(key, str)}
