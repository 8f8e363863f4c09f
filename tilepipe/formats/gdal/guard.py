"""The settings under which GDAL reads: offline, strictly, and in the thread that asks."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tilepipe.errors import InputError, first_line
from tilepipe.formats.gdal.library import GdalError, call, quiet
from tilepipe.formats.gdal_metadata import OFFLINE
from tilepipe.geometry.silence import silenced

# The netCDF and HDF5 drivers have a lock each, and one library below them that needs one for both.
hdf5_lock = threading.RLock()

_SETTINGS = {
    **OFFLINE,
    # Without a listing, GDAL asks for each sidecar by name, which is quicker in a folder of thousands.
    "GDAL_DISABLE_READDIR_ON_OPEN": "TRUE",
    # Its own threads would not see these settings.
    **dict.fromkeys(("GDAL_NUM_THREADS", "VRT_NUM_THREADS", "GTI_NUM_THREADS"), "1"),
    # Shared within one handle. Otherwise a source is taken from whoever has that name open, perhaps an older file.
    "VRT_SHARED_SOURCE": "1",
    # Block by block, a warped pixel does not depend on the window that it is read in.
    "GDAL_VRT_WARP_USE_DATASET_RASTERIO": "NO",
    "GDAL_ERROR_ON_LIBJPEG_WARNING": "TRUE",
    "GDAL_PNG_WHOLE_IMAGE_OPTIM": "NO",  # which takes any damage for pixels
}


class _ProjOffline:
    """PROJ's switch is the whole process's, so the last thread to leave puts it back."""

    def __init__(self) -> None:
        self._lock, self._threads, self._was_online = threading.Lock(), 0, False

    def __enter__(self) -> None:
        with self._lock:
            self._threads += 1
            if call("OSRGetPROJEnableNetwork"):
                self._was_online = True
                call("OSRSetPROJEnableNetwork", 0)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._threads -= 1
            if self._was_online and not self._threads:
                self._was_online = False
                call("OSRSetPROJEnableNetwork", 1)


_proj_offline = _ProjOffline()


@contextlib.contextmanager
def guarded(path: Path, *, uses_hdf5: bool = False, **settings: str) -> Iterator[None]:
    """Around every call into GDAL. Its errors are blamed on `path`."""
    import rasterio
    from rasterio._err import CPLE_BaseError
    from rasterio.errors import RasterioError
    from rasterio.session import DummySession

    lock = hdf5_lock if uses_hdf5 else contextlib.nullcontext()
    with lock, rasterio.Env(DummySession()), _configured(_SETTINGS | settings), _proj_offline, quiet():
        try:
            if uses_hdf5:
                with contextlib.suppress(GdalError):
                    call("H5Eset_auto2", 0, None, None)  # or each thread prints pages about an error
            yield
        except (RasterioError, CPLE_BaseError, GdalError, UnicodeError) as error:
            raise InputError(f"cannot read {path}: {first_line(error.__cause__ or error)}") from error


def open_raster(name: str, driver: str | None, **options: str) -> Any:
    """While `guarded`."""
    import rasterio

    with silenced():  # that it has no georeference
        return rasterio.DatasetReader(name, driver=driver, **options)


@contextlib.contextmanager
def _configured(settings: dict[str, str]) -> Iterator[None]:
    """From the main thread, rasterio would set them for all the program's threads."""
    before = {key: call("CPLGetThreadLocalConfigOption", key, None) for key in settings}
    try:
        for key, value in settings.items():
            call("CPLSetThreadLocalConfigOption", key, value)
        yield
    finally:
        for key, value in before.items():
            call("CPLSetThreadLocalConfigOption", key, value)
