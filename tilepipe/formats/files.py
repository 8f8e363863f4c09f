"""One file as a source, in whichever format."""

from pathlib import Path

from tilepipe.errors import InputError, RequestError
from tilepipe.formats.gdal import drivers
from tilepipe.formats.source import InPlaceSource
from tilepipe.storage.urls import ZARR_METADATA, Location, Url

ONLY_LOCAL = "at a URL tilepipe reads only TIFF and Zarr, so download it first"


def open_file(path: Location, series: int | None, level: int, array: str | None) -> InPlaceSource:
    from tilepipe.formats.tiff.ome import first_file_of
    from tilepipe.formats.tiff.source import open_tiff

    path.stat()
    driver = drivers.driver_of(path)
    if driver is None and b"<OME" not in start_of(path):
        raise _unknown(path)
    if isinstance(path, Url) and driver != drivers.TIFF:
        raise InputError(f"{path} is {drivers.NAMES.get(driver or '', 'OME-XML')}; {ONLY_LOCAL}")
    if array is not None and driver not in (drivers.NETCDF, drivers.HDF5):
        raise array_refusal(path)
    if driver is None or driver == drivers.TIFF:
        return open_tiff(path if driver else first_file_of(path), series, level)
    if series is not None:
        hint = "; use --array" * (driver in (drivers.NETCDF, drivers.HDF5))
        raise RequestError(f"--series picks an image of a TIFF file, but {path} is {drivers.NAMES[driver]}{hint}")
    assert isinstance(path, Path)
    from tilepipe.formats.gdal.raster import open_raster_source
    from tilepipe.formats.gdal.variables import open_variable

    if driver in (drivers.NETCDF, drivers.HDF5):
        return open_variable(path, driver, level, array)
    return open_raster_source(path, driver, level)


def array_refusal(path: Location) -> RequestError:
    return RequestError(
        f"--array picks an array of a Zarr group, netCDF or HDF5, but {path} is none; for a TIFF use --series"
    )


def start_of(path: Location) -> bytes:
    if not path.is_file():  # opening a named pipe would wait for ever
        return b""
    with path.open("rb") as file:
        return file.read(4096)


def _unknown(path: Location) -> InputError:
    if path.name in (*ZARR_METADATA, ".zattrs", ".zmetadata"):
        return InputError(f"{path} is a file of a Zarr store; give the store's folder, {path.parent}")
    if start_of(path).startswith(b"ENVI"):
        return InputError(f"{path} is the header of an ENVI image; give the file beside it that has the pixels")
    return drivers.unknown_format(path)
