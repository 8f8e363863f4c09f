"""The many files of one image: opened once to be compared, and again by whoever reads their pixels."""

import contextlib
import hashlib
import os
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tilepipe.errors import InputChangedError, InputError, RequestError
from tilepipe.formats.file_patterns import TIFF_SUFFIXES, FilePattern
from tilepipe.formats.files import open_file
from tilepipe.formats.gdal.source import GdalSource
from tilepipe.formats.metadata import Metadata
from tilepipe.formats.packed_names import packed, unpacked
from tilepipe.formats.progress import with_progress
from tilepipe.formats.source import InPlaceSource
from tilepipe.formats.tiff.gdal import described_by_all, without_sidecars
from tilepipe.formats.tiff.source import TiffSource
from tilepipe.formats.tiff.twins import Header, header_of
from tilepipe.storage.failures import reading_input
from tilepipe.storage.paths import relative, stamp_of
from tilepipe.storage.urls import Location, Url

_MOST_TEMPLATES = 256


class Choice(NamedTuple):
    """Of each file's image."""

    series: int | None
    level: int
    array: str | None


@dataclass(frozen=True)
class Members:
    pattern: FilePattern
    choice: Choice
    packed_names: bytes
    kinds: tuple[TiffSource | None, ...]  # a file of each way to read a TIFF, and None for the other formats
    packed_kinds: bytes  # the number of each file's kind
    packed_others: bytes  # their masks and headers, and the files under a VRT
    token: str  # so that nothing is kept from an earlier opening

    @contextlib.contextmanager
    def opened(self, number: int) -> Iterator[InPlaceSource]:
        """Without its metadata. No file stays open."""
        path = self.pattern.folder / unpacked(self.packed_names)[number]
        kind = self.kinds[int(unpacked(self.packed_kinds)[number])]
        with reading_input(path):
            if kind is not None:
                source = _moved(kind, path)
                reader = source.pick.reader()
                yield replace(source, shape=reader.shape, dtype=reader.dtype, encoding=reader.encoding)
            else:
                with _closing(_reopened(path, self.choice, self.token)) as other:
                    yield other

    def files(self) -> list[Location]:
        return [self.pattern.folder / name for name in (*unpacked(self.packed_names), *unpacked(self.packed_others))]

    def parts(self, path: Location) -> tuple[Location, ...]:
        """`path`, which is the folder or the pattern, and what it does not cover."""
        if isinstance(self.pattern.folder, Url):
            return path, *(self.pattern.folder / name for name in unpacked(self.packed_others))
        real = [os.path.realpath(str(each)) for each in self.files()]
        covered = {os.path.join(self.pattern.folder, name) for name in unpacked(self.packed_names)}  # noqa: PTH118
        return path, *(Path(name) for name in dict.fromkeys(real) if name not in covered)

    def sidecar_content(self) -> bytes:
        return described_by_all(self.files())

    def fingerprint(self) -> str:
        others = [stamp_of(self.pattern.folder / name) for name in unpacked(self.packed_others)]
        # Listed anew, so that a file that arrives during a run is noticed.
        return hashlib.sha256(repr([_stamps(self.pattern, self.pattern.image_names()), others]).encode()).hexdigest()


class Opening:
    """Gives each file's source in turn, and then the `members`."""

    def __init__(self, path: Location, pattern: FilePattern, names: list[str], choice: Choice) -> None:
        self._path, self._pattern, self._names, self._choice = path, pattern, names, choice
        self._stamps = _stamps(pattern, names)
        self._kinds: dict[str, tuple[int, TiffSource | None]] = {}
        self._numbers: list[int] = []
        self._others: dict[Location, None] = {}
        self._templates: dict[tuple[object, ...], tuple[TiffSource, Header, int]] = {}

    def __iter__(self) -> Iterator[InPlaceSource]:
        paths = [self._pattern.folder / name for name in self._names]
        lone = without_sidecars(paths)
        for path in with_progress(self._path, paths):
            header = header_of(path) if path in lone and path.is_file() else None
            source, kind = (header and self._as_twin(path, header)) or self._open(path, header)
            self._numbers.append(kind)
            yield source

    def members(self) -> Members:
        if _stamps(self._pattern, self._pattern.image_names()) != self._stamps:
            raise InputChangedError(f"{self._path} has changed while it was opened; start again once it is whole")
        kinds, numbers = tuple(kind for _, kind in self._kinds.values()), packed(map(str, self._numbers))
        names, others = packed(self._names), packed(map(self._name_of, self._others))
        return Members(self._pattern, self._choice, names, kinds, numbers, others, uuid.uuid4().hex)

    def _name_of(self, other: Location) -> str:
        return str(relative(other, self._pattern.folder) if isinstance(other, Url) else other)

    def _open(self, path: Location, header: Header | None) -> tuple[InPlaceSource, int]:
        with _closing(open_file(path, *self._choice)) as source:
            real = path.resolve()
            self._others.update({each: None for each in source.pixel_files() if each not in (path, real)})
        if not isinstance(source, TiffSource):
            return source, self._kinds.setdefault("", (len(self._kinds), None))[0]
        if len({name for name in source.files if name.suffix.lower() in TIFF_SUFFIXES}) > 1:
            raise RequestError(f"{path} is part of an OME-TIFF of several files; give that file, not {self._path}")
        anonymous = _moved(replace(source, pick=replace(source.pick, companions=0)), Path())
        key = repr([anonymous.pick, anonymous.mask, source.nodata, source.axis_names])
        kind = self._kinds.setdefault(key, (len(self._kinds), replace(source, metadata=Metadata(), notes=())))[0]
        if header is not None and len(source.files) == 1 and len(self._templates) < _MOST_TEMPLATES:
            self._templates[header.tags] = source, header, kind
        return source, kind

    def _as_twin(self, path: Location, header: Header) -> tuple[InPlaceSource, int] | None:
        if header.tags not in self._templates:
            return None
        twin, its_header, kind = self._templates[header.tags]
        metadata, georeference = twin.metadata, twin.metadata.georeference
        if header.place != its_header.place:
            if georeference is None or georeference.transform is None:
                return None
            (a, b, c, d, e, f), (x, y), (its_x, its_y) = georeference.transform, header.place, its_header.place
            transform = a, b, x + (c - its_x), d, e, y + (f - its_y)
            metadata = replace(metadata, georeference=georeference._replace(transform=transform))
        return replace(twin, path=path, metadata=metadata), kind


def require_alike(
    first: InPlaceSource, other: InPlaceSource, what: str, values: tuple[object, object], whole: str
) -> None:
    """`values` are the first's and the other's, as they are to be shown."""
    if values[0] != values[1]:
        raise InputError(
            f"{other.path} has the {what} {values[1]}, but {first.path} has {values[0]}; {whole} must be alike"
        )


def require_same_bands(first: InPlaceSource, other: InPlaceSource, whole: str) -> None:
    """Names may differ, as where each has its file's in it, but not their order."""
    both = first.metadata, other.metadata
    names = [[channel.name or "" for channel in each.channels] for each in both]
    for wanted, found in names, [list(each.band_roles) for each in both]:
        if sorted(wanted) == sorted(found):
            require_alike(first, other, "bands", (", ".join(wanted), ", ".join(found)), whole)


def require_same_units(first: InPlaceSource, other: InPlaceSource, whole: str) -> None:
    """Unless one of them states none."""
    wanted, found = first.metadata.units, other.metadata.units
    if any(wanted) and any(found):
        require_alike(first, other, "unit", (", ".join(wanted), ", ".join(found)), whole)


def require_same_coordinates(first: InPlaceSource, other: InPlaceSource, whole: str) -> None:
    wanted, found = (
        {
            each.name: (each.attributes.get("units"), np.array(each.values).tobytes())
            for each in file.metadata.coordinates
        }
        for file in (first, other)
    )
    for name in wanted | found:
        if wanted.get(name) != found.get(name):
            raise InputError(f"{other.path} and {first.path} differ in the coordinate {name}; {whole} must be alike")


def shared_items(some: Mapping[str, Any], others: Mapping[str, Any]) -> Mapping[str, Any]:
    """The attributes that are true of both files."""
    if some == others:
        return some
    shared = {key: value for key, value in some.items() if others.get(key) == value}
    bands = [Metadata(attributes=each).band_items for each in (some, others)]
    of_bands = list(map(shared_items, *bands)) if len(bands[0]) == len(bands[1]) else []
    return shared | ({"band_metadata": of_bands} if any(of_bands) else {})


def scales_of(source: InPlaceSource) -> str:
    return ", ".join(f"x {scale!r} + {offset!r}" for scale, offset in source.metadata.scalings) or "x 1.0 + 0.0"


def _moved(source: TiffSource, path: Location) -> TiffSource:
    return replace(source, path=path, pick=source.pick.of_file(path), mask=source.mask and source.mask.of_file(path))


@lru_cache(maxsize=256)
def _reopened(path: Location, choice: Choice, token: str) -> InPlaceSource:
    return open_file(path, *choice)


@contextlib.contextmanager
def _closing(source: InPlaceSource) -> Iterator[InPlaceSource]:
    try:
        yield source
    finally:
        if isinstance(source, GdalSource):
            source.handles.close()


def _stamps(pattern: FilePattern, names: list[str]) -> list[tuple[str, int, int | str]]:
    return [(name, *stamp_of(pattern.folder / name)) for name in sorted(names)]


@dataclass(frozen=True, kw_only=True)
class JoinedSource(InPlaceSource):
    """An image of many files."""

    members: Members

    @property
    def parts(self) -> tuple[Location, ...]:
        return self.members.parts(self.path)

    def pixel_files(self) -> list[Location]:
        return self.members.files()

    def sidecar_content(self) -> bytes:
        return self.members.sidecar_content()

    def fingerprint(self) -> str:
        return self.members.fingerprint()
