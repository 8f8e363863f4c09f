"""The parts of GDAL's C interface that rasterio does not wrap, from the very library that it has loaded."""

import contextlib
import ctypes
import itertools
import os
from collections.abc import Iterator, Sequence
from ctypes import POINTER, c_char_p, c_int, c_int64, c_uint64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

RASTER, VECTOR, ARRAYS = 0x02, 0x04, 0x10
_REPORTS_ERRORS, _FAILURE = 0x40, 3

# The result's type, then the arguments', with a letter for each.
_TYPES: dict[str, Any] = {
    "-": None,
    "p": c_void_p,
    "s": c_char_p,
    "i": c_int,
    "n": c_int64,
    "S": POINTER(c_char_p),
    "P": POINTER(c_void_p),
    "N": POINTER(c_uint64),
}
_PROTOTYPES = {
    "CPLErrorReset": "-",
    "CPLPopErrorHandler": "-",
    "CPLPushErrorHandler": "-p",
    "CPLQuietErrorHandler": "-iis",
    "CPLGetLastErrorMsg": "s",
    "CPLGetLastErrorType": "i",
    "CPLGetThreadLocalConfigOption": "sss",
    "CPLSetThreadLocalConfigOption": "-ss",
    "CSLDestroy": "-S",
    "VSIFree": "-p",
    "OSRGetPROJEnableNetwork": "i",
    "OSRSetPROJEnableNetwork": "-i",
    "GDALClose": "-p",
    "GDALDatasetRasterIOEx": "ipiiiiipiiiipnnnp",
    "GDALRasterIOEx": "ipiiiiipiiinnp",
    "GDALGetRasterBand": "ppi",
    "GDALGetMaskBand": "pp",
    "GDALGetRasterDataType": "ip",
    "GDALFlushCache": "ip",
    "GDALGetCacheUsed64": "n",
    "GDALGetDescription": "sp",
    "GDALGetMetadata": "Sps",
    "GDALGetGeoTransform": "ipp",
    "GDALVersionInfo": "ss",
    "OGR_F_GetGeometryRef": "pp",
    "OGR_G_GetEnvelope": "-pp",
    "GDALIdentifyDriver": "psS",
    "GDALOpenEx": "psiSSS",
    "GDALDatasetGetLayer": "ppi",
    "GDALDatasetGetLayerCount": "ip",
    "OGR_L_FindFieldIndex": "ipsi",
    "OGR_L_GetNextFeature": "pp",
    "OGR_F_Destroy": "-p",
    "OGR_F_GetFieldAsString": "spi",
    "GDALDatasetGetRootGroup": "pp",
    "GDALGroupGetAttributes": "PpNS",
    "GDALGroupGetGroupNames": "SpS",
    "GDALGroupGetMDArrayNames": "SpS",
    "GDALGroupOpenGroup": "ppsS",
    "GDALGroupOpenMDArray": "ppsS",
    "GDALGroupRelease": "-p",
    "GDALMDArrayGetAttributes": "PpNS",
    "GDALMDArrayGetBlockSize": "NpN",
    "GDALMDArrayGetDataType": "pp",
    "GDALMDArrayGetDimensions": "PpN",
    "GDALMDArrayRead": "ipNNpppppn",
    "GDALMDArrayRelease": "-p",
    "GDALDimensionGetName": "sp",
    "GDALDimensionGetSize": "np",
    "GDALReleaseDimensions": "-Pn",
    "GDALAttributeGetDataType": "pp",
    "GDALAttributeGetName": "sp",
    "GDALAttributeReadAsStringArray": "Sp",
    "GDALReleaseAttributes": "-Pn",
    "GDALExtendedDataTypeGetNumericDataType": "ip",
    "GDALExtendedDataTypeRelease": "-p",
    "GDALGetDataTypeName": "si",
    "H5Aclose": "in",
    "H5Aget_space": "nn",
    "H5Aget_type": "nn",
    "H5Aiterate_by_name": "insiipppn",
    "H5Aopen": "nnsn",
    "H5Eset_auto2": "inpp",
    "H5Ovisit3": "iniippi",
    "H5Sclose": "in",
    "H5Sget_simple_extent_dims": "inpp",
    "H5Sget_simple_extent_npoints": "nn",
    "H5Tclose": "in",
    "H5Tis_variable_str": "in",
    "H5Fopen": "nsin",
    "H5Fclose": "in",
    "H5Dopen2": "nnsn",
    "H5Dclose": "in",
    "H5Dget_create_plist": "nn",
    "H5Pclose": "in",
    "H5Pget_external_count": "in",
    "H5Pget_layout": "in",
}


class GdalError(Exception):
    @classmethod
    def last(cls) -> "GdalError":
        return cls(text_of(call("CPLGetLastErrorMsg")) or "it is damaged, or compressed in a way that GDAL lacks")


def call(name: str, *arguments: Any) -> Any:
    return _function(name)(*(os.fsencode(each) if isinstance(each, str | Path) else each for each in arguments))


def required(name: str, *arguments: Any) -> Any:
    """Of a function that fails by giving 0."""
    call("CPLErrorReset")
    if not (result := call(name, *arguments)):
        raise GdalError.last()
    return result


@contextlib.contextmanager
def without_failure() -> Iterator[None]:
    """GDAL reports some failures and goes on, with zeros for the pixels."""
    call("CPLErrorReset")
    yield
    if call("CPLGetLastErrorType") >= _FAILURE:
        raise GdalError.last()


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Its errors are raised, and its warnings are about our own settings as often as not."""
    call("CPLPushErrorHandler", ctypes.cast(_function("CPLQuietErrorHandler"), c_void_p))
    try:
        yield
    finally:
        call("CPLPopErrorHandler")


@contextlib.contextmanager
def released(handle: Any, release: str, *arguments: Any) -> Iterator[Any]:
    try:
        yield handle
    finally:
        call(release, handle, *arguments)


def open_dataset(name: str | Path, kind: int, drivers: Sequence[str], options: Sequence[str] = ()) -> int:
    allowed = text_list(drivers) if drivers else None
    return int(required("GDALOpenEx", name, kind | _REPORTS_ERRORS, allowed, text_list(options), None))


def gdal_version() -> tuple[int, int, int]:
    number = int(call("GDALVersionInfo", "VERSION_NUM"))
    return number // 10**6, number // 10**4 % 100, number // 100 % 100


def text_list(texts: Sequence[str]) -> Any:
    return (c_char_p * (len(texts) + 1))(*map(str.encode, texts))


def texts_in(listed: Any) -> list[str]:
    items = itertools.takewhile(lambda item: item is not None, listed) if listed else ()
    return [text_of(item) for item in items]


def text_of(text: bytes | None) -> str:
    return (text or b"").decode("utf-8", "replace")


@cache
def _function(name: str) -> Any:
    import rasterio._base

    # Symbols are also sought in the libraries that a module links to.
    try:
        function = ctypes.CDLL(rasterio._base.__file__)[name]
    except AttributeError as error:  # as where HDF5 is a plugin of GDAL's
        raise GdalError(f"this build of rasterio does not link to {name}; install its wheel with pip") from error
    function.restype, *function.argtypes = (_TYPES[letter] for letter in _PROTOTYPES[name])
    return function
