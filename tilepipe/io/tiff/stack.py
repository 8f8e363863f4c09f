"""A folder, or a pattern, of numbered TIFF files as one stack."""

import fnmatch
import hashlib
import itertools
import re
import zlib
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from tilepipe.errors import InputError, RequestError, first_line
from tilepipe.geometry.regions import Region, format_shape
from tilepipe.io.source import InPlaceSource, Source
from tilepipe.io.tiff.picks import Pick, stamp_of
from tilepipe.io.tiff.source import TiffSource, open_tiff

_SUFFIXES = (".tif", ".tiff", ".btf", ".tf8")
_DATE = r"(?:19|20)\d\d[-_.][01]\d[-_.][0-3]\d(?:[T_ -][0-2]\d[-_.:]?[0-5]\d(?:[-_.:]?[0-5]\d)?)?(?!\d)"
# A hyphen is a minus sign only after another separator.
_NUMBER = re.compile(rf"({_DATE}|(?:(?<=[_= ])-)?\d+(?:\.\d+)?)", re.ASCII)


@dataclass(frozen=True, kw_only=True)
class StackSource(InPlaceSource):
    folder: Path
    packed_names: bytes  # every task carries them
    first: Pick

    def read_into(self, region: Region, out: NDArray[Any]) -> None:
        within = Region(region.start[1:], region.stop[1:])
        for name, plane in zip(_unpacked(self.packed_names)[region.slices[0]], out, strict=True):
            try:
                reader = replace(self.first, path=self.folder / name, stamp=None).reader()
            except OSError as error:
                raise InputError(f"cannot read {self.folder / name}: {first_line(error)}") from error
            if reader.shape != self.shape[1:]:
                raise InputError(f"{self.folder / name} has changed since it was opened; start again once it is whole")
            reader.read_into(within, plane)

    def pixel_files(self) -> list[Path]:
        return [self.folder / name for name in _unpacked(self.packed_names)]

    def fingerprint(self) -> str:
        # Listed anew, so that a plane that arrives during a run is noticed.
        stamps = [(path.name, *stamp_of(path)) for path in sorted(tiff_files(self.path))]
        return hashlib.sha256(repr(stamps).encode()).hexdigest()


def open_stack(path: Path, series: int | None, level: int) -> Source:
    paths = sorted(tiff_files(path), key=lambda each: _parts(each.name))
    if not paths:
        raise InputError(f"{path} does not exist, and as a pattern matches no TIFF file; check the path")
    first = open_tiff(paths[0], series, level)
    if len(paths) > 1 and set(map(str, paths)) <= set(first.files):
        return first  # an OME-TIFF that is spread over them
    notes = _check_numbering(path, [each.name for each in paths])
    is_mapped = bool(first.metadata.georeference or first.metadata.scalings)
    for other in paths:
        _check_alike(first, first if other == paths[0] else open_tiff(other, series, level, describes=is_mapped))
    notes.insert(0, f"taking the files from {paths[0].name} to {paths[-1].name} as a stack of {len(paths):,}")
    spacings = {axis + 1: spacing for axis, spacing in first.metadata.spacings.items()}
    if first.metadata.plane_step is not None:
        spacings[0] = first.metadata.plane_step
    described = first.description(
        path=path,
        shape=(len(paths), *first.shape),
        axis_names=(None, *first.axis_names),
        grain=(1, *first.grain),
        storage=f"{len(paths):,} files, each {first.storage}",
        levels=tuple((len(paths), *shape) for shape in first.levels),
        has_mask=False,
        unread_missing="a mask in each file" if first.has_mask else first.unread_missing,
        metadata=replace(first.metadata, spacings=spacings),
        notes=(*notes, *first.notes),
    )
    names = zlib.compress("/".join(each.name for each in paths).encode(errors="surrogateescape"))
    return StackSource(**described, folder=paths[0].parent, packed_names=names, first=first.pick)


@lru_cache(maxsize=8)
def _unpacked(names: bytes) -> list[str]:
    return zlib.decompress(names).decode(errors="surrogateescape").split("/")


def tiff_files(path: Path) -> list[Path]:
    folder, pattern = (path, "*") if path.is_dir() else (path.parent, path.name)
    found = (each for each in folder.iterdir() if each.suffix.lower() in _SUFFIXES and not each.name.startswith("."))
    # The suffix may be in either case, whatever the pattern's.
    spellings = (
        (each, (each.name, each.stem + each.suffix.lower(), each.stem + each.suffix.upper())) for each in found
    )
    return [each for each, names in spellings if any(fnmatch.fnmatchcase(name, pattern) for name in names)]


def _parts(name: str) -> tuple[Any, ...]:
    """Text and numbers in turn, which sort as people count. A date, with its time, is one number."""
    pieces = _NUMBER.split(Path(name).stem)
    return tuple(_value(piece) if place % 2 else piece for place, piece in enumerate(pieces))


def _value(text: str) -> int | float:
    if re.fullmatch(_DATE, text):
        return float(re.sub(r"\D", "", text).ljust(14, "0"))
    return float(text) if "." in text else int(text)


def _check_numbering(path: Path, names: list[str]) -> list[str]:
    """Refuses names that are not one run of planes, and gives a note on a gap."""
    parts = list(map(_parts, names))
    remedy = f"pick one stack with a quoted pattern, as in '{path if path.is_dir() else path.parent}/*_c1.tif'"
    for name, own in zip(names, parts, strict=True):
        if own[::2] != parts[0][::2]:
            raise RequestError(
                f"{names[0]} and {name} in {path} differ in more than their numbers; {remedy}, "
                "or filter each by itself with a pattern in `tilepipe run`"
            )
    if len(names) == 1:
        return []
    varying = (column for column in zip(*(own[1::2] for own in parts), strict=True) if len(set(column)) > 1)
    numbers = next(varying, [0] * len(names))
    steps = [second - first for first, second in itertools.pairwise(numbers)]
    if 0 in steps:
        pair = " and ".join(names[steps.index(0) :][:2])
        raise RequestError(f"the files in {path} are not numbered along one axis, as {pair} show; {remedy}")
    if not all(isinstance(number, int) for number in numbers):
        return []  # dates and positions need not be evenly spaced
    gap = next((place for place, step in enumerate(steps) if step != min(steps)), None)
    return [] if gap is None else [f"the numbers jump from {names[gap]} to {names[gap + 1]}; a plane may be missing"]


def _check_alike(first: TiffSource, other: TiffSource) -> None:
    def kind(source: TiffSource) -> str:
        nodata = "" if (value := source.pick.reader().nodata) is None else f" with nodata {value}"
        series = "" if source.pick.series == first.pick.series else " in another series"
        return f"{format_shape(source.shape)} {source.dtype}{nodata}{' with a mask' * source.has_mask}{series}"

    if kind(other) != kind(first):
        raise InputError(
            f"{other.path} is {kind(other)}, but {first.path.name} is {kind(first)}; the files of a stack must be alike"
        )
    own, wanted = ((each.metadata.georeference, each.metadata.scalings) for each in (other, first))
    if own != wanted:
        raise InputError(f"{other.path} and {first.path.name} differ in georeference or scale, so they are no stack")
    if len({name for name in other.files if Path(name).suffix.lower() in _SUFFIXES}) > 1:
        raise RequestError(f"{other.path} is part of an OME-TIFF of several files; give that file, not the folder")
