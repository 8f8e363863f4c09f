"""One array of a netCDF or HDF5 file as an image, with all its axes."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.errors import InputError, RequestError, suggestion
from tilepipe.formats.gdal import cf, drivers
from tilepipe.formats.gdal.arrays import Array, arrays_in, read_array, root_attributes
from tilepipe.formats.gdal.guard import guarded, open_raster
from tilepipe.formats.gdal.handles import Dataset, Handles
from tilepipe.formats.gdal.hdf5 import require_own_pixels
from tilepipe.formats.gdal.library import ARRAYS
from tilepipe.formats.gdal.source import GdalSource, surveyed
from tilepipe.formats.gdal.survey import Survey
from tilepipe.formats.gdal_metadata import georeference_of
from tilepipe.formats.metadata import RANGE_ATTRIBUTES, Georeference, Metadata
from tilepipe.formats.source import noting_failure, require_level
from tilepipe.formats.tiff.nodata import has_tolerance, near_nodata
from tilepipe.formats.zarr.missing import ValueMask
from tilepipe.geometry.axis_names import role_of
from tilepipe.geometry.pixels import as_pixel, native_type
from tilepipe.geometry.regions import Region, format_list, format_shape
from tilepipe.storage.paths import stamp_of

_WHOLE_ROW_BYTES = 2**17
# Those of netCDF's default fill values that rasterio rounds.
_WIDE_FILLS = {"int64": 2 - 2**63, "uint64": 2**64 - 2}


@dataclass(frozen=True, kw_only=True)
class VariableSource(GdalSource):
    name: str
    is_flipped: bool  # its rows are stored from the south, and given from the north
    hidden: ValueMask

    def read_into(self, region: Region, out: NDArray[Any]) -> None:
        y, height = len(self.shape) - 2, self.shape[-2]
        stored = region.along(y, height - region.stop[y], height - region.start[y]) if self.is_flipped else region
        pixels = out if out.flags.c_contiguous and not self.is_flipped else np.empty(region.shape, self.dtype)
        with self.opened() as dataset:
            read_array(dataset, self.name, stored, pixels)
        if pixels is not out:
            out[...] = np.flip(pixels, y) if self.is_flipped else pixels

    def read_mask(self, region: Region, pixels: NDArray[Any]) -> NDArray[np.bool_]:
        is_near = near_nodata(pixels, self.dtype.type(self.nodata or 0))
        return self.hidden.hides(pixels) | is_near if self.hidden else is_near


def open_variable(path: Path, driver: str, level: int, name: str | None) -> VariableSource:
    require_level(path, level, 1)
    stamp, survey, notes = stamp_of(path), Survey(path, driver), list[str]()
    handles = Handles(Dataset(str(path), ARRAYS, driver, uses_hdf5=True))
    with guarded(path, uses_hdf5=True):
        with handles.borrowed() as dataset:
            arrays, of_file = arrays_in(dataset), root_attributes(dataset)
            attributes_of = {".": of_file} | {key: each.attributes for key, each in arrays.items()}
            array = _choose(path, arrays, name)
            for holder, key in sorted(survey.misread_attributes):
                value = attributes_of.get(holder, {}).pop(key, None)
                if isinstance(value, list) and holder in (".", array.name):
                    notes.append(f"GDAL misreads the table in the attribute {key}, so the output will not carry it")
            if driver == drivers.HDF5:
                require_own_pixels(path, array.name)
            axes = [cf.axis_of(dataset, arrays, array, axis) for axis in range(len(array.shape))]
        handles.close()
        georeference, default_nodata = _as_raster(path, driver, array, notes)
    assert array.dtype is not None
    dtype, names = native_type(cf.pixel_type(array.dtype, array.attributes), str(path)), cf.axis_names(array, axes)
    if georeference and georeference.transform and not {"y", "x"} & {role_of(each or "") for each in names}:
        names = (*names[:-2], "y", "x")
    metadata, is_flipped = Metadata(), False
    with noting_failure("georeference", notes):
        is_bottom_up = driver == drivers.NETCDF and "GDAL" in of_file
        metadata, is_flipped = cf.placed(path, georeference, names, axes, is_bottom_up=is_bottom_up)
    with noting_failure("scale and other attributes", notes):
        metadata = cf.described(metadata, array, of_file)
    notes += ["as in GDAL, its rows are turned over, so that north is up"] * is_flipped
    if (others := array.attributes.get("coordinates")) and not (metadata.georeference or Georeference()).transform:
        notes.append(f"the output will not carry the coordinates {others}")
    if driver == drivers.NETCDF:
        default_nodata = _WIDE_FILLS.get(dtype.name, default_nodata)
    chunk, is_raw = tuple(map(min, array.chunk_shape, array.shape)), not all(array.chunk_shape)
    if is_raw:
        is_short = array.shape[-1] * dtype.itemsize <= _WHOLE_ROW_BYTES
        chunk = (*(1 for _ in array.shape[1:]), array.shape[-1] if is_short else 1)
    source = VariableSource(
        path=path,
        shape=array.shape,
        dtype=dtype,
        axis_names=names,
        chunk_shape=chunk,
        storage=f"{drivers.NAMES[driver]}, {'contiguous' if is_raw else f'chunks of {format_shape(chunk)}'}",
        nodata=None,
        choice={"array": array.name, "level": 0},
        levels=(array.shape,),
        is_raw=is_raw,
        metadata=metadata,
        notes=tuple(notes),
        handles=handles,
        stamp=stamp,
        name=array.name,
        is_flipped=is_flipped,
        hidden=ValueMask(),
        **surveyed(survey, 0),
    )
    missing = cf.missing_values(array, source, default_nodata)
    handles.close()
    nodata = None if missing.nodata is None else as_pixel(missing.nodata, dtype)
    attributes = {key: value for key, value in metadata.attributes.items() if key not in RANGE_ATTRIBUTES}
    return replace(
        source,
        nodata=missing.nodata,
        has_mask=bool(missing.mask),
        has_near_nodata=nodata is not None and has_tolerance(nodata),
        unread_missing=missing.unread,
        hidden=missing.mask,
        metadata=replace(metadata, attributes={**attributes, **missing.range_attributes}),
    )


def _choose(path: Path, arrays: dict[str, Array], name: str | None) -> Array:
    usable = {key: each for key, each in arrays.items() if len(each.shape) >= 2 and each.dtype is not None}
    helpers = {helper for each in arrays.values() for helper in cf.helper_names(each)}
    images = {key: each for key, each in usable.items() if key not in helpers} or usable
    if not images:
        raise InputError(f"{path} holds no array of numbers with two or more axes")
    listed = format_list([f"{key}: {format_shape(each.shape)} {each.dtype}" for key, each in images.items()], 24, "; ")
    if name is None and len(images) > 1:
        raise RequestError(f"{path} holds {len(images)} images; pick one with --array ({listed})")
    if name is not None and name.strip("/") not in usable:
        raise RequestError(f"{path} holds no image {name!r}; {suggestion(name, usable)}pick another ({listed})")
    return next(iter(images.values())) if name is None else usable[name.strip("/")]


def _as_raster(path: Path, driver: str, array: Array, notes: list[str]) -> tuple[Georeference | None, float | None]:
    """The georeference and the nodata value that GDAL's programs give it."""
    if driver == drivers.NETCDF:
        name = f'NETCDF:"{path}":{"/" * ("/" in array.name)}{array.name}'
    else:
        name, driver = f'HDF5:"{path}"://{array.name.replace(" ", "_")}', "HDF5Image"
    try:
        with guarded(path, GDAL_MAX_BAND_COUNT="1"), open_raster(name, driver) as image:
            return georeference_of(image), image.nodata
    except InputError as error:
        if driver == drivers.NETCDF:
            notes.append(f"GDAL finds no georeference: {error}")
        return None, None
