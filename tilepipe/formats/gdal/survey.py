"""Checks a file and all that lies under it, from the bottom up, so that GDAL opens nothing unchecked."""

import os
from pathlib import Path

from tilepipe.errors import InputError
from tilepipe.formats.gdal import drivers, references
from tilepipe.formats.gdal.arrays import arrays_in
from tilepipe.formats.gdal.damage import check_pixels, check_whole, require_bytes
from tilepipe.formats.gdal.guard import guarded, open_raster
from tilepipe.formats.gdal.handles import close_idle
from tilepipe.formats.gdal.hdf5 import misread_attributes, require_own_pixels
from tilepipe.formats.gdal.library import ARRAYS, call, open_dataset, released, text_of
from tilepipe.formats.gdal.lost_tiles import check_outline, loses_tiles
from tilepipe.formats.gdal.references import Reference
from tilepipe.formats.progress import with_progress
from tilepipe.formats.tiff import pam
from tilepipe.formats.tiff.gdal import sidecars

_MOST_DEPTH = 16
_OVERVIEWS = (".ovr", ".rrd", ".rde")
_SHAPEFILE_PARTS = (".dbf", ".shx", ".prj")


class Survey:
    def __init__(self, path: Path, driver: str) -> None:
        self.images: dict[Path, None] = {}  # which may have sidecars
        self.block = 1, 1  # the sides of the largest blocks that are decoded
        self.resamples = self.uses_hdf5 = False
        self.current_folder: Path | None = None  # if a name is relative to it
        self.misread_attributes: set[tuple[str, str]] = set()  # of the last HDF5 file
        self._files: dict[Path, bool] = {}  # whether each is needed only as an overview
        self._sizes: dict[tuple[Path, str | None], tuple[int, int, int]] = {}
        close_idle()
        with guarded(path):
            if _is_claimed_otherwise(path, driver):
                raise drivers.unknown_format(path)
            self._visit(Reference(path), driver, (), is_overview=False)

    def files(self, *, with_overviews: bool) -> list[Path]:
        """Viewers add overviews, which must not outdate a result that did not read them."""
        return [path for path, is_overview in self._files.items() if with_overviews or not is_overview]

    def _visit(self, reference: Reference, driver: str, above: tuple[Path, ...], *, is_overview: bool) -> None:
        path, chain = reference.path, (*above, reference.path)
        if len(above) > _MOST_DEPTH or above.count(path) > 1:
            raise InputError(f"{above[0]} is made of itself, or of VRTs more than {_MOST_DEPTH} deep")
        if driver == drivers.GTI and above and not is_overview and loses_tiles():
            raise InputError(
                f"this GDAL would lose tiles of {path} when it is read through {above[-1]}; give it itself"
            )
        self._add(path, is_overview)
        self.images.update({} if is_overview else {path: None})
        check_whole(path, driver)
        self._visit_sidecars(chain, is_overview)
        if is_virtual := driver in (drivers.VRT, drivers.GTI):
            named, resamples = (references.of_vrt if driver == drivers.VRT else references.of_tile_index)(path)
            self.resamples |= resamples and not is_overview
            for each in with_progress(path, named):
                self._follow(each, chain, is_overview=is_overview)
        if has_arrays := driver in (drivers.NETCDF, drivers.HDF5):
            self.uses_hdf5 = True
            if driver == drivers.HDF5:
                with guarded(path, uses_hdf5=True):
                    self.misread_attributes = misread_attributes(path)
            if not above:
                return  # it is read as arrays
        if driver == drivers.HDF5:
            _require_own_pixels(reference)
        name = reference.array.replace("{}", str(path), 1) if reference.array else str(path)
        options = {"GEOREF_SOURCES": "NONE"} if driver == drivers.TIFF else {}
        with (
            guarded(path, uses_hdf5=self.uses_hdf5),
            open_raster(name, None if has_arrays else driver, **options) as image,
        ):
            self._sizes[path, reference.array] = image.count, image.height, image.width
            if is_virtual or not image.count:
                return
            check_pixels(path, driver, image)
            if not is_overview:
                height, width = image.shape if driver in drivers.SEQUENTIAL else image.block_shapes[0]
                self.block = max(self.block[0], height), max(self.block[1], width)
            others = [] if driver == drivers.TIFF else [each for each in map(Path, image.files) if each != path]
        for other in sorted(set(others) - set(sidecars(path))) if others else ():
            self._add(other, is_overview or other.suffix.lower() in _OVERVIEWS)

    def _visit_sidecars(self, chain: tuple[Path, ...], is_overview: bool) -> None:
        """A mask or an overview may be a VRT too."""
        for suffix in ".msk", ".MSK", ".ovr", ".OVR":
            if os.access(name := f"{chain[-1]}{suffix}", os.F_OK):
                self._follow(Reference(Path(name)), chain, is_overview=is_overview or suffix.lower() == ".ovr")
        if os.access(name := f"{chain[-1]}{pam.SUFFIX}", os.R_OK):
            for each in references.overviews_named_in(Path(name)):
                if each.path.exists():
                    self._follow(each, chain, is_overview=True)

    def _follow(self, reference: Reference, above: tuple[Path, ...], *, is_overview: bool) -> None:
        holder, path, hint = above[-1], reference.path, ""
        if not path.is_absolute():
            self.current_folder, hint = Path.cwd(), "; the name is relative to the current folder"
            reference = reference._replace(path=(path := path.absolute()))
        if not path.is_file():
            raise InputError(
                f"{holder} is made of {path}, which {'is no file' if path.exists() else 'is missing'}{hint}"
            )
        if reference.is_index or reference.raw_bytes is not None:
            require_bytes(path, reference.raw_bytes or 0)
            parts = (path.with_suffix(each) for each in _SHAPEFILE_PARTS if path.suffix == ".shp")
            for each in path, *filter(Path.exists, parts):
                self._add(each, is_overview)
            return
        if (key := (path, reference.array)) not in self._sizes or (self._files[path] and not is_overview):
            self._visit(reference, _allowed_driver(holder, reference), above, is_overview=is_overview)
        count, *shape = self._sizes[key]
        if reference.band > count:
            raise InputError(f"{holder} takes band {reference.band} of {path}, which has {count}")
        if reference.outline and not reference.array and loses_tiles():
            with guarded(path, uses_hdf5=self.uses_hdf5):
                check_outline(holder, path, reference.outline, *shape)
        if reference.shape not in (None, tuple(shape)):
            raise InputError(f"{path} has another size than when {holder} was made; make that again")

    def _add(self, path: Path, is_overview: bool) -> None:
        self._files[path] = self._files.get(path, True) and is_overview


def _require_own_pixels(reference: Reference) -> None:
    path = reference.path
    with guarded(path, uses_hdf5=True), released(open_dataset(path, ARRAYS, [drivers.HDF5]), "GDALClose") as dataset:
        for name in arrays_in(dataset):
            if reference.array is None or reference.array.replace(" ", "_").endswith(name.replace(" ", "_")):
                require_own_pixels(path, name)


def _allowed_driver(holder: Path, reference: Reference) -> str:
    path = reference.path
    driver = drivers.driver_of(path)
    has_arrays = driver in (drivers.NETCDF, drivers.HDF5)
    if driver is None or _is_claimed_otherwise(path, driver) or (reference.array and not has_arrays):
        allowed = ", ".join(drivers.NAMES.values())
        raise InputError(f"{holder} is made of {path}, which is in none of the formats that are read: {allowed}")
    return driver


def _is_claimed_otherwise(path: Path, driver: str) -> bool:
    """Two formats have no signature. Any file may lie beside an ENVI header, and under a VRT its own driver gets it."""
    claimed = driver in (drivers.ENVI, drivers.ASCII_GRID) and call("GDALIdentifyDriver", path, None)
    return bool(claimed) and text_of(call("GDALGetDescription", claimed)) != driver
