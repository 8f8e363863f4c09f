"""A folder, or a pattern, of numbered TIFF files as one stack."""

import fnmatch
import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.errors import InputError, RequestError
from tilepipe.formats.file_patterns import TIFF_SUFFIXES, FilePattern
from tilepipe.formats.packed_names import packed, unpacked
from tilepipe.formats.progress import with_progress
from tilepipe.formats.source import InPlaceSource, Source
from tilepipe.formats.stored_chunks import UNUSUAL, StoredChunks
from tilepipe.formats.tiff import gdal
from tilepipe.formats.tiff.file_order import natural_key, order_of
from tilepipe.formats.tiff.mask_kinds import NearMask
from tilepipe.formats.tiff.missing_pixels import Mask
from tilepipe.formats.tiff.pages import PageReader
from tilepipe.formats.tiff.picks import Pick, changed
from tilepipe.formats.tiff.source import TiffSource, open_tiff
from tilepipe.geometry.regions import Region, format_shape
from tilepipe.storage.failures import failing_as, reading_input
from tilepipe.storage.paths import stamp_of
from tilepipe.storage.urls import Location, for_each

LEAST_FILE_PIXELS = 2**21


@dataclass(frozen=True, kw_only=True)
class StackSource(InPlaceSource):
    folder: Location
    packed_names: bytes  # every task carries them
    first: Pick
    masks: tuple[Mask | None, ...]  # each kind that occurs, as if it were the first file's
    packed_masks: bytes  # the number of each file's kind

    def read_into(self, region: Region, out: NDArray[Any]) -> None:
        within = Region(region.start[1:], region.stop[1:])
        planes = zip(self._readers(region), out, strict=True)
        for_each(self.folder, lambda each: each[0].read_into(within, each[1]), planes)

    def stored_chunks(self, region: Region) -> StoredChunks:
        assert self.encoding is not None
        within, first = Region(region.start[1:], region.stop[1:]), self.first.reader().encoding
        count = self.encoding.touched_by(region).size // region.shape[0]
        unusual = StoredChunks([""], np.zeros(count, np.int64), *np.full((3, count), UNUSUAL))
        return StoredChunks.joined(
            [each.stored_chunks(within) if each.encoding == first else unusual for each in self._readers(region)]
        )

    def _readers(self, region: Region) -> list[PageReader]:
        return for_each(self.folder, self._reader, unpacked(self.packed_names)[region.slices[0]])

    def _reader(self, name: str) -> PageReader:
        with reading_input(self.folder / name):
            reader = self.first.of_file(self.folder / name).reader()
        if reader.shape != self.shape[1:]:
            raise changed(self.folder / name)
        return reader

    def read_mask(self, region: Region, pixels: NDArray[Any]) -> NDArray[np.bool_]:
        within, is_hidden = Region(region.start[1:], region.stop[1:]), np.zeros(region.shape, bool)
        for (path, mask), plane, out in zip(self._planes(region.slices[0]), pixels, is_hidden, strict=True):
            with failing_as(InputError, f"cannot read the mask of {path}"):
                if mask is not None and (hidden := mask.read(within, plane)).any():
                    out[...] = hidden
        return is_hidden

    def _planes(self, which: slice = slice(None)) -> Iterator[tuple[Location, Mask | None]]:
        for name, kind in zip(unpacked(self.packed_names)[which], unpacked(self.packed_masks)[which], strict=True):
            path, mask = self.folder / name, self.masks[int(kind)]
            yield path, mask and mask.of_file(path)

    def pixel_files(self) -> list[Location]:
        files = (each for path, mask in self._planes() for each in (path, *(mask.files if mask else ())))
        return list(dict.fromkeys(files))

    def sidecar_content(self) -> bytes:
        return gdal.described_by_all([self.folder / name for name in unpacked(self.packed_names)])

    def fingerprint(self) -> str:
        # Listed anew, so that a plane that arrives during a run is noticed.
        stamps = [(path.name, *stamp_of(path)) for path in sorted(tiff_files(self.path))]
        return hashlib.sha256(repr(stamps).encode()).hexdigest()


def open_stack(path: Location, series: int | None, level: int) -> Source:
    paths = sorted(tiff_files(path), key=lambda each: natural_key(each.name))
    if not paths:
        hint = ", or stack other formats with {z} or {t} in the pattern" * bool(FilePattern.of(path).names())
        raise InputError(f"{path} does not exist, and as a pattern matches no TIFF file; check the path{hint}")
    first, folder = open_tiff(paths[0], series, level), paths[0].parent
    if len(paths) > 1 and set(paths) <= set(first.files):
        return first  # an OME-TIFF that is spread over them
    _refuse_tiles(path, first, paths[-1], series, level)
    order = order_of(path, [each.name for each in paths])
    first = first if first.path.name == order.names[0] else open_tiff(folder / order.names[0], series, level)
    masks: dict[Mask | None, int] = {}
    kinds, unread, reading = [], None, 1 if order.is_plain else 2
    for file in with_progress(path, [folder / name for name in order.names]):
        other = first if (name := file.name) == order.names[0] else open_tiff(file, series, level)
        _check_alike(first, other)
        kinds.append(masks.setdefault(other.mask and other.mask.of_file(first.path), len(masks)))
        unread = unread or (other.unread_missing and f"{other.unread_missing} in {name}")
        reading = max(reading, other.reading, 1 if isinstance(other.mask, NearMask | None) else 2)
    notes = [f"taking the files from {order.names[0]} to {order.names[-1]} as a stack of {len(paths):,}"]
    spacings = {axis + 1: spacing for axis, spacing in first.metadata.spacings.items()}
    if order.gap is not None:
        notes.append(f"{order.gap}; a plane may be missing")
    if first.metadata.plane_step is not None and order.gap is None:
        spacings[0] = first.metadata.plane_step
    elif first.metadata.plane_step is not None:
        notes.append("the planes' spacing would misplace those after the jump, so the output will not carry it")
        reading = max(reading, 2)
    encoding, is_small = first.encoding, math.prod(first.shape) < LEAST_FILE_PIXELS
    described = first.description(
        path=path,
        shape=(len(paths), *first.shape),
        axis_names=(None, *first.axis_names),
        chunk_shape=(1, *first.chunk_shape),
        encoding=encoding and encoding._replace(chunk_shape=(1, *encoding.chunk_shape), has_small_files=is_small),
        storage=f"{len(paths):,} files, each {first.storage}",
        levels=tuple((len(paths), *shape) for shape in first.levels),
        has_mask=not all(isinstance(mask, NearMask | None) for mask in masks),
        gap=order.gap,
        unread_missing=unread,
        reading=reading,
        metadata=replace(first.metadata, spacings=spacings),
        notes=(*notes, *first.notes),
    )
    return StackSource(
        **described,
        folder=folder,
        packed_names=packed(order.names),
        first=first.pick,
        masks=tuple(masks),
        packed_masks=packed(map(str, kinds)),
    )


def tiff_files(path: Location) -> list[Location]:
    folder, pattern = (path, "*") if path.is_dir() else (path.parent, path.name)
    found = (
        each for each in folder.iterdir() if each.suffix.lower() in TIFF_SUFFIXES and not each.name.startswith(".")
    )
    # The suffix may be in either case, whatever the pattern's.
    spellings = (
        (each, (each.name, each.stem + each.suffix.lower(), each.stem + each.suffix.upper())) for each in found
    )
    return [each for each, names in spellings if any(fnmatch.fnmatchcase(name, pattern) for name in names)]


def _refuse_tiles(path: Location, first: TiffSource, last: Location, series: int | None, level: int) -> None:
    """Before their names, which need not count along one axis, are blamed."""
    if (place := first.metadata.georeference) and place.transform:
        other = open_tiff(last, series, level).metadata.georeference
        if other and other.transform not in (None, place.transform):
            raise InputError(
                f"{last} and {first.path.name} differ in georeference, so they are no stack; "
                f"--mosaic takes the tiles of {path} as one image"
            )


def _check_alike(first: TiffSource, other: TiffSource) -> None:
    def kind(source: TiffSource) -> str:
        nodata = "" if source.pick.nodata is None else f" with nodata {source.pick.nodata}"
        nodata += " that a mask overrules" if nodata and source.nodata is None else ""
        series = "" if source.pick.series == first.pick.series else " in another series"
        return f"{format_shape(source.shape)} {source.dtype}{nodata}{series}"

    if kind(other) != kind(first):
        raise InputError(
            f"{other.path} is {kind(other)}, but {first.path.name} is {kind(first)}; the files of a stack must be alike"
        )
    found, wanted = ((each.metadata.georeference, each.metadata.scalings) for each in (other, first))
    if found != wanted:
        raise InputError(f"{other.path} and {first.path.name} differ in georeference or scale, so they are no stack")
    for axis, size in first.metadata.spacings.items():
        its = other.metadata.spacings.get(axis, size)
        if first.axis_names[axis] != "t" and (its.unit != size.unit or abs(its.step / size.step - 1) > 0.01):
            raise InputError(f"{other.path} and {first.path.name} differ in pixel size, so they are no stack")
    bands, firsts = ([channel.name or "" for channel in each.metadata.channels] for each in (other, first))
    if bands != firsts and sorted(bands) == sorted(firsts):
        raise InputError(f"{other.path} has the bands of {first.path.name} in another order, so they are no stack")
    if len({name for name in other.files if name.suffix.lower() in TIFF_SUFFIXES}) > 1:
        raise RequestError(f"{other.path} is part of an OME-TIFF of several files; give that file, not the folder")
