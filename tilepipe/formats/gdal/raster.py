"""A dataset of bands: every format but netCDF and HDF5."""

import ctypes
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.errors import InputError, RequestError
from tilepipe.formats.gdal import drivers
from tilepipe.formats.gdal.guard import guarded, open_raster
from tilepipe.formats.gdal.handles import Dataset, Handles
from tilepipe.formats.gdal.library import RASTER, GdalError, call
from tilepipe.formats.gdal.lost_tiles import inset_window, loses_tiles
from tilepipe.formats.gdal.source import GdalSource, surveyed
from tilepipe.formats.gdal.survey import Survey
from tilepipe.formats.gdal_metadata import class_tables, dataset_metadata, described_bands
from tilepipe.formats.metadata import COLOR_ROLES, Metadata
from tilepipe.formats.source import noting_failure, require_level
from tilepipe.formats.tiff.mask_kinds import BandMask
from tilepipe.formats.tiff.metadata import NOTES
from tilepipe.formats.tiff.nodata import has_tolerance, near_nodata, parse_nodata
from tilepipe.geometry.pixels import as_pixel, native_type
from tilepipe.geometry.regions import Grid, Region, Shape, round_up
from tilepipe.storage.paths import stamp_of
from tilepipe.values import Number

# Where a VRT resamples, a pixel may depend on the window that it is read in. So the windows are always these.
_CELL_SIDE = 512
_WHOLE_ROW_BYTES = 2**17
_BYTE = 1  # among GDAL's types


@dataclass(frozen=True, kw_only=True)
class RasterSource(GdalSource):
    """At most one of `color`, `band_nodata` and `stored_masks` says what its mask is."""

    reads_cells: bool
    color: tuple[np.generic, ...] = ()  # hides all bands where the last ones hold it; for alpha, a 0
    band_nodata: tuple[np.generic | None, ...] = ()
    stored_masks: str | None = None  # "shared", or "each" for one to a band

    def read_into(self, region: Region, out: NDArray[Any]) -> None:
        self._read(self._of_bands(region), self._bands_first(out), is_mask=False)

    def read_mask(self, region: Region, pixels: NDArray[Any]) -> NDArray[np.bool_]:
        window, bands = self._of_bands(region), self._bands_first(pixels)
        if self.stored_masks:
            window = window if self.stored_masks == "each" else window.along(0, 0, 1)
            self._read(window, stored := np.empty(window.shape, np.uint8), is_mask=True)
            is_hidden = stored == 0
        elif self.color:
            count = self._of_bands(Region.whole(self.shape)).shape[0]
            needed = window.along(0, count - len(self.color), count)
            if window.intersect(needed) != needed:
                self._read(needed, bands := np.empty(needed.shape, self.dtype), is_mask=False)
            is_hidden = (bands[-len(self.color) :] == np.reshape(self.color, (-1, 1, 1))).all(0)[np.newaxis]
        elif self.band_nodata:
            is_hidden = BandMask(0, self.band_nodata).read(window, bands)
        else:
            return near_nodata(pixels, self.dtype.type(self.nodata or 0))
        return np.asarray(np.moveaxis(is_hidden, 0, self.axis_names.index("s")) if pixels.ndim == 3 else is_hidden[0])

    def _of_bands(self, region: Region) -> Region:
        """With the axes (band, y, x)."""
        spans = dict(zip(self.axis_names, zip(region.start, region.stop, strict=True), strict=True))
        return Region(*zip(spans.get("s", (0, 1)), spans["y"], spans["x"], strict=True))

    def _bands_first(self, pixels: NDArray[Any]) -> NDArray[Any]:
        return np.moveaxis(pixels, self.axis_names.index("s"), 0) if pixels.ndim == 3 else pixels[np.newaxis]

    def _read(self, window: Region, out: NDArray[Any], *, is_mask: bool) -> None:
        # GDAL would read whole rows of a raw file, however few of their pixels are wanted.
        with self.opened(**{"GDAL_ONE_BIG_READ": "YES"} if self.is_raw else {}) as handle:
            if not self.reads_cells:
                return self._read_window(handle, window, out, is_mask)
            cells = Grid(self._of_bands(Region.whole(self.shape)).shape, (2**31, _CELL_SIDE, _CELL_SIDE))
            for index in cells.touched_by(window):
                cell = cells.region(index).along(0, window.start[0], window.stop[0])
                self._read_window(handle, cell, pixels := np.empty(cell.shape, out.dtype), is_mask)
                part = cell.intersect(window)
                out[part.relative_to(window.start).slices] = pixels[part.relative_to(cell.start).slices]
        return None

    def _read_window(self, handle: int, window: Region, out: NDArray[Any], is_mask: bool) -> None:
        (first, top, left), (count, height, width) = window.start, window.shape
        numbers, place = range(first + 1, first + count + 1), (0, left, top, width, height)
        exact = inset_window(*place[1:]) if self.handles.dataset.driver == drivers.GTI and loses_tiles() else None
        # NumPy may give any stride to an axis of length 1.
        by_band, by_row, by_pixel = (stride or out.itemsize for stride in out.strides)
        if is_mask:
            masks = (call("GDALGetMaskBand", call("GDALGetRasterBand", handle, number)) for number in numbers)
            failed = any(
                call("GDALRasterIOEx", mask, *place, plane.ctypes.data, width, height, _BYTE, by_pixel, by_row, exact)
                for mask, plane in zip(masks, out, strict=True)
            )
        else:
            kind = call("GDALGetRasterDataType", call("GDALGetRasterBand", handle, 1))
            target = out.ctypes.data, width, height, kind, count, (ctypes.c_int * count)(*numbers)
            failed = call("GDALDatasetRasterIOEx", handle, *place, *target, by_pixel, by_row, by_band, exact)
        if failed:
            raise GdalError.last()


def open_raster_source(path: Path, driver: str, level: int) -> RasterSource:
    stamp, survey = stamp_of(path), Survey(path, driver)
    with guarded(path, uses_hdf5=survey.uses_hdf5), open_raster(str(path), driver) as finest:
        dtype, notes = _type_of(path, finest), list[str]()
        sizes, options = [finest.shape], {"OVERVIEW_LEVEL": str(level - 1)} if level else {}
        # The others' overviews are made up as they are read, or lie in an .ovr.
        for number in range(len(finest.overviews(1)) if driver in (drivers.JPEG_2000, drivers.ERDAS) else 0):
            with open_raster(str(path), driver, OVERVIEW_LEVEL=str(number)) as overview:
                sizes.append(overview.shape)
        require_level(path, level, len(sizes))
        metadata = Metadata()
        with noting_failure("georeference and description", notes):
            metadata = _metadata(finest, driver, notes)
        missing: dict[str, Any] = {"nodata": None, **_missing_pixels(finest, dtype, notes)}
        block = finest.block_shapes[0]
        is_apart = finest.tags(ns="IMAGE_STRUCTURE").get("INTERLEAVE") == "BAND" or driver == drivers.ERDAS
        count = finest.count
    if driver == drivers.PNG and _is_animated(path):
        notes.append("it is an animated PNG, of which only the first picture is read")
    if level:
        metadata = metadata.coarser(np.divide(sizes[0], sizes[level]).tolist(), 0, 1)
    # Pictures have their colours last, as everywhere else.
    names = ("y", "x") if count == 1 else ("y", "x", "s") if driver in (drivers.PNG, drivers.JPEG) else ("s", "y", "x")

    def along_axes(bands: int, size: Shape) -> Shape:
        return tuple({"s": bands, "y": size[0], "x": size[1]}[name] for name in names)

    chunk = _chunk(driver, survey, block, sizes[level], dtype.itemsize * (1 if is_apart else count))
    opening = tuple(map("=".join, options.items()))
    return RasterSource(
        path=path,
        shape=along_axes(count, sizes[level]),
        dtype=dtype,
        axis_names=names,
        chunk_shape=along_axes(1 if is_apart else count, chunk),
        storage=_storage(driver, survey, chunk),
        choice={"level": level},
        levels=tuple(along_axes(count, size) for size in sizes),
        is_raw=driver == drivers.ENVI,
        holds_all_chunks=True,
        metadata=metadata,
        notes=tuple(notes),
        handles=Handles(Dataset(str(path), RASTER, driver, opening, survey.uses_hdf5)),
        stamp=stamp,
        reads_cells=survey.resamples,
        **surveyed(survey, level),
        **missing,
    )


def _type_of(path: Path, image: Any) -> np.dtype[Any]:
    if len(types := sorted(set(image.dtypes))) != 1:
        raise InputError(f"{path} has {'bands of ' + ' and '.join(types) if types else 'no bands'}; it needs one type")
    if types[0].startswith("complex"):
        raise RequestError(f"pixels of type {types[0]}, as in {path}, cannot be filtered; take their amplitude first")
    return native_type(np.dtype(types[0]), str(path))


def _is_animated(png: Path) -> bool:
    with png.open("rb") as file:
        file.seek(8)
        while (head := file.read(8))[4:] not in (b"acTL", b"IDAT", b""):
            file.seek(int.from_bytes(head[:4]) + 4, 1)
    return head[4:] == b"acTL"


def _chunk(driver: str, survey: Survey, block: Shape, size: Shape, pixel_bytes: int) -> Shape:
    if driver in drivers.SEQUENTIAL:
        return size
    if driver == drivers.ENVI:
        return 1, size[1] if size[1] * pixel_bytes <= _WHOLE_ROW_BYTES else 1
    if driver in (drivers.VRT, drivers.GTI):
        block = tuple(round_up(side, _CELL_SIDE if survey.resamples else 1) for side in survey.block)
    return tuple(map(min, block, size))


def _storage(driver: str, survey: Survey, chunk: Shape) -> str:
    name, files = drivers.NAMES[driver], len(survey.images) - 1
    if driver in (drivers.VRT, drivers.GTI):
        return f"{name} of {files:,} file{'s' * (files != 1)}"
    if driver in drivers.SEQUENTIAL:
        return f"{name}, decoded as a whole"
    return f"{name}, uncompressed" if driver == drivers.ENVI else f"{name}, tiles of {chunk[0]} x {chunk[1]}"


def _metadata(image: Any, driver: str, notes: list[str]) -> Metadata:
    metadata, roles = dataset_metadata(image), tuple(each.name.capitalize() for each in image.colorinterp)
    colors = next((name for name, wanted in COLOR_ROLES.items() if roles == wanted), None)
    if colors is None and roles[:3] == COLOR_ROLES["rgb"]:
        colors = "rgb"
    if roles == ("Palette",):
        entries = (color for _, color in sorted(image.colormap(1).items()))
        colors, metadata = (
            "palette",
            replace(metadata, palette=tuple((r * 257, g * 257, b * 257) for r, g, b, _ in entries)),
        )
        notes.append(NOTES["palette"])
    # A camera's hundreds of tags describe its own file.
    attributes = {key: value for key, value in metadata.attributes.items() if not key.startswith("EXIF_")}
    if (orientation := metadata.attributes.get("EXIF_Orientation")) in tuple("2345678"):
        attributes["tiff_orientation"] = int(orientation)
        notes.append(NOTES["tiff_orientation"])
    tables = class_tables(described_bands(image))
    # Erdas keeps any band's histogram in such a table.
    is_thematic = image.tags(1).get("LAYER_TYPE") != "athematic" and any(
        each.startswith("<CategoryNames") or 'tableType="athematic"' not in each for each in filter(None, tables)
    )
    labels = {} if is_thematic else metadata.labels
    return replace(metadata, colors=colors, attributes=attributes, class_tables=tables, labels=labels)


def _missing_pixels(image: Any, dtype: np.dtype[Any], notes: list[str]) -> dict[str, Any]:
    """The fields of a `RasterSource` for what GDAL's masks hide."""
    kinds = [{flag.name for flag in flags} for flags in image.mask_flag_enums]
    if kinds[0] == {"per_dataset", "alpha"}:
        notes.append("its alpha band is a mask: where that is 0, all bands are missing")
        return {"has_mask": True, "color": (dtype.type(0),)}
    if kinds[0] == {"per_dataset", "nodata"}:
        color = tuple(as_pixel(parse_nodata(text, dtype), dtype) for text in image.tags()["NODATA_VALUES"].split())
        return {} if None in color else {"has_mask": True, "color": color}
    if any(kind not in ({"nodata"}, {"all_valid"}) for kind in kinds):
        return {"has_mask": True, "stored_masks": "shared" if kinds == [{"per_dataset"}] * len(kinds) else "each"}
    texts = [repr(value) for value in image.nodatavals]
    if dtype in ("i8", "u8"):  # which rasterio rounds
        texts = [band.findtext("NoDataValue", "") for band in described_bands(image)]
    values: list[Number | None] = [
        parse_nodata(text, dtype) if kind == {"nodata"} and text not in ("", "None") else None
        for text, kind in zip(texts, kinds, strict=True)
    ]
    pixels = tuple(None if value is None else as_pixel(value, dtype) for value in values)
    if len(set(map(repr, pixels))) > 1:  # NaN equals nothing
        return {"has_mask": True, "band_nodata": pixels}
    return {} if pixels[0] is None else {"nodata": values[0], "has_near_nodata": has_tolerance(pixels[0])}
