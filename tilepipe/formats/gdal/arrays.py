"""The arrays of a netCDF or HDF5 file, through GDAL's multidimensional interface. All of it runs while `guarded`."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilepipe.formats.gdal.library import call, released, required, text_list, text_of, texts_in
from tilepipe.geometry.regions import Region, Shape

# HDF5's links may form a circle.
_DEEPEST_GROUP = 12


class Array(NamedTuple):
    name: str  # with its groups
    dimensions: tuple[str, ...]
    shape: Shape
    chunk_shape: Shape  # zeros if it has no chunks
    dtype: np.dtype[Any] | None  # None for text and records
    attributes: dict[str, Any]


def arrays_in(dataset: int) -> dict[str, Array]:
    with _group(dataset, []) as root:
        return {array.name: array for array in _arrays_under(root, "")}


def root_attributes(dataset: int) -> dict[str, Any]:
    with _group(dataset, []) as root:
        return _attributes("GDALGroupGetAttributes", root)


def read_array(dataset: int, name: str, region: Region, out: NDArray[Any]) -> None:
    """`out` is contiguous, and has the size of the array's type."""
    *groups, last = name.split("/")
    start, count = ((ctypes.c_uint64 * len(region.shape))(*each) for each in (region.start, region.shape))
    with (
        _group(dataset, groups) as group,
        _array(group, last) as array,
        _type_of("GDALMDArrayGetDataType", array) as kind,
    ):
        required("GDALMDArrayRead", array, start, count, None, None, kind, out.ctypes.data, None, 0)


def _arrays_under(group: int, prefix: str) -> Iterator[Array]:
    for name in _texts("GDALGroupGetMDArrayNames", group, text_list(["SHOW_ALL=YES"])):
        # GDAL lists some that it cannot open.
        if array := call("GDALGroupOpenMDArray", group, name, None):
            with released(array, "GDALMDArrayRelease"):
                yield _described(array, prefix + name)
    for name in _texts("GDALGroupGetGroupNames", group, None) if prefix.count("/") < _DEEPEST_GROUP else ():
        if inner := call("GDALGroupOpenGroup", group, name, None):
            with released(inner, "GDALGroupRelease"):
                yield from _arrays_under(inner, f"{prefix}{name}/")


def _described(array: int, name: str) -> Array:
    count = ctypes.c_uint64()
    with released(call("GDALMDArrayGetDimensions", array, count), "GDALReleaseDimensions", count.value) as listed:
        dimensions = tuple(text_of(call("GDALDimensionGetName", each)) for each in listed[: count.value])
        shape = tuple(call("GDALDimensionGetSize", each) for each in listed[: count.value])
    with released(call("GDALMDArrayGetBlockSize", array, count), "VSIFree") as sides:
        chunk_shape = tuple(sides[: count.value])
    dtype = _numeric_type("GDALMDArrayGetDataType", array)
    return Array(name, dimensions, shape, chunk_shape, dtype, _attributes("GDALMDArrayGetAttributes", array))


def _attributes(function: str, holder: int) -> dict[str, Any]:
    """Numbers are read as text, which keeps all the digits of any type."""
    count, attributes = ctypes.c_uint64(), {}
    listed = call(function, holder, count, text_list(["SHOW_ALL=YES"]))
    with released(listed, "GDALReleaseAttributes", count.value):
        for each in listed[: count.value]:
            values: list[Any] = _texts("GDALAttributeReadAsStringArray", each)
            if (dtype := _numeric_type("GDALAttributeGetDataType", each)) is not None and dtype.kind != "c":
                values = [dtype.type(text).item() for text in values]
            if values:
                attributes[text_of(call("GDALAttributeGetName", each))] = values if len(values) > 1 else values[0]
    return attributes


def _numeric_type(function: str, holder: int) -> np.dtype[Any] | None:
    with _type_of(function, holder) as kind:
        name = text_of(call("GDALGetDataTypeName", call("GDALExtendedDataTypeGetNumericDataType", kind))).lower()
    if name in ("", "unknown"):
        return None
    return np.dtype("uint8" if name == "byte" else "complex64" if name.startswith("c") else name)


def _type_of(function: str, holder: int) -> contextlib.AbstractContextManager[int]:
    return released(required(function, holder), "GDALExtendedDataTypeRelease")


def _array(group: int, name: str) -> contextlib.AbstractContextManager[int]:
    return released(required("GDALGroupOpenMDArray", group, name, None), "GDALMDArrayRelease")


@contextlib.contextmanager
def _group(dataset: int, names: list[str]) -> Iterator[int]:
    with contextlib.ExitStack() as stack:
        group = stack.enter_context(released(required("GDALDatasetGetRootGroup", dataset), "GDALGroupRelease"))
        for name in names:
            group = stack.enter_context(released(required("GDALGroupOpenGroup", group, name, None), "GDALGroupRelease"))
        yield group


def _texts(function: str, *arguments: Any) -> list[str]:
    with released(call(function, *arguments), "CSLDestroy") as listed:
        return texts_in(listed)
