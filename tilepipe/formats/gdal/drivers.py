"""The drivers that are allowed, and which of them a file needs."""

import re

from tilepipe.errors import InputError
from tilepipe.storage.urls import Location

TIFF, VRT, GTI, JPEG_2000, NETCDF, HDF5 = "GTiff", "VRT", "GTI", "JP2OpenJPEG", "netCDF", "HDF5"
ENVI, ERDAS, ASCII_GRID, PNG, JPEG = "ENVI", "HFA", "AAIGrid", "PNG", "JPEG"
# For people.
NAMES = {
    TIFF: "TIFF",
    VRT: "VRT",
    GTI: "GTI",
    JPEG_2000: "JPEG 2000",
    NETCDF: "netCDF",
    HDF5: "HDF5",
    ENVI: "ENVI",
    ERDAS: "Erdas Imagine",
    ASCII_GRID: "ASCII grid",
    PNG: "PNG",
    JPEG: "JPEG",
}
# No row of these can be had without those above it.
SEQUENTIAL = (ASCII_GRID, PNG, JPEG)

_SIGNATURES = {
    TIFF: (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"),
    PNG: (b"\x89PNG\r\n\x1a\n",),
    JPEG: (b"\xff\xd8\xff",),
    JPEG_2000: (b"\0\0\0\x0cjP  \r\n\x87\n", b"\xff\x4f\xff\x51"),
    NETCDF: (b"CDF\x01", b"CDF\x02", b"CDF\x05"),
    ERDAS: (b"EHFA_HEADER_TAG",),
}
_HDF5_SIGNATURE, _HDF5_STARTS = b"\x89HDF\r\n\x1a\n", (0, 512, 1024, 2048)
_GRID_KEY = re.compile(rb"(ncols|nrows|[xy]ll(corner|center)|cellsize|d[xy])\s", re.IGNORECASE)
_START_BYTES = 2**14


def driver_of(path: Location) -> str | None:
    """None for a file that no allowed driver reads."""
    if not path.is_file():  # opening a named pipe would wait for ever
        return None
    with path.open("rb") as file:
        start = file.read(_START_BYTES)
    for driver, signatures in _SIGNATURES.items():
        if start.startswith(signatures):
            return driver
    if any(start.startswith(_HDF5_SIGNATURE, place) for place in _HDF5_STARTS):
        is_netcdf = path.suffix.lower() in (".nc", ".nc4", ".cdf") or re.search(b"_NCProperties|_Netcdf4", start)
        return NETCDF if is_netcdf else HDF5
    # GDAL looks no further.
    text = start[:1024].partition(b"\0")[0]
    if b"<VRTDataset" in text:
        return VRT
    if b"<GDALTileIndexDataset" in text or path.name.lower().endswith((".gti.gpkg", ".gti.fgb")):
        return GTI
    if _GRID_KEY.match(text):
        return ASCII_GRID
    is_sidecar = path.suffix.lower() in (".hdr", ".xml", ".prj", ".sta", ".zip", ".tar", ".txt", ".json")
    return ENVI if not is_sidecar and envi_header(path) else None


def envi_header(path: Location) -> Location | None:
    """In the order in which GDAL looks for it."""
    for header in (path.with_name(stem + suffix) for stem in (path.name, path.stem) for suffix in (".hdr", ".HDR")):
        if header.is_file():
            with header.open("rb") as file:
                return header if file.read(4) == b"ENVI" else None
    return None


def unknown_format(path: Location) -> InputError:
    others = ", ".join(name for driver, name in NAMES.items() if driver != TIFF)
    return InputError(f"{path} is not a TIFF file, nor in another format that tilepipe reads: Zarr, {others}")
