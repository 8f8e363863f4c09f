"""TIFF and BigTIFF: choosing a file's image, and making sure that all of it is there."""

import hashlib
import uuid
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.formats.source import InPlaceSource, require_level
from tilepipe.formats.stored_chunks import StoredChunks
from tilepipe.formats.tiff import gdal
from tilepipe.formats.tiff.descriptions import is_written_page_by_page
from tilepipe.formats.tiff.mask_kinds import NearMask
from tilepipe.formats.tiff.metadata import describe_image, describe_storage
from tilepipe.formats.tiff.missing_pixels import Mask, missing_pixels
from tilepipe.formats.tiff.pages import PageReader
from tilepipe.formats.tiff.picks import Pick, opening
from tilepipe.formats.tiff.series import choose_series, levels_of, opened
from tilepipe.geometry.pixels import native_type
from tilepipe.geometry.regions import Region
from tilepipe.storage.paths import stamp_of
from tilepipe.storage.snapshots import snapshot
from tilepipe.storage.urls import Location, Url


@dataclass(frozen=True, kw_only=True)
class TiffSource(InPlaceSource):
    pick: Pick
    mask: Mask | None
    files: tuple[Location, ...]  # with other planes, its mask or its description
    segment_bytes: int

    @property
    def decoded_chunk_bytes(self) -> int:
        """A tile is decoded whole, also where it reaches far past the image."""
        return 0 if self.is_raw else self.segment_bytes

    def read_into(self, region: Region, out: NDArray[Any]) -> None:
        self.pick.read(region, out)

    def stored_chunks(self, region: Region) -> StoredChunks:
        return self.pick.reader().stored_chunks(region)

    def check_unchanged(self) -> None:
        self.pick.check_unchanged()

    @property
    def parts(self) -> tuple[Location, ...]:
        return tuple(dict.fromkeys(path.resolve() for path in (self.path, *self.files)))

    def read_mask(self, region: Region, pixels: NDArray[Any]) -> NDArray[np.bool_]:
        assert self.mask is not None
        return self.mask.read(region, pixels)

    def pixel_files(self) -> list[Location]:
        return list(self.parts)

    def sidecar_content(self) -> bytes:
        return gdal.described_beside(self.path)

    def fingerprint(self) -> str:
        with self.path.open("rb") as file:
            header = file.read(65536)
        stamps = [stamp_of(path) for path in (self.path, *self.files)]
        sidecars = b"".join(gdal.sidecar_content(self.path, each) for each in gdal.sidecars(self.path))
        return hashlib.sha256(repr(stamps).encode() + header + sidecars).hexdigest()


def series_in(path: Location) -> list[int | None]:
    """Of its images, without thumbnails, labels and masks; None for pages that are taken as one stack."""
    with opening, opened(path, is_lenient=False) as file:
        if is_written_page_by_page(file.directories):
            return [None]
        return [number for number, series in enumerate(file.series) if not series.is_extra] or [0]


@snapshot()
def open_tiff(path: Location, series: int | None, level: int) -> TiffSource:
    stamp = stamp_of(path)
    with opening, opened(path, is_lenient=series is not None) as file:
        if series is None and is_written_page_by_page(file.directories):
            file.is_stack = True
        else:
            series = choose_series(path, file, series)
        chosen, levels = file.series[series or 0], levels_of(file, series or 0)
        require_level(path, level, len(levels))
        image = levels[level]
        missing = missing_pixels(path, stamp, file, chosen, image)
        reader, mask = PageReader(path, image, missing.unwritten), missing.mask
        described = describe_image(path, file, series or 0, image.shape)
        notes = [*chosen.notes, *described.notes, *missing.notes]
        if series is None:
            notes.append(f"taking its {len(image)} images of one shape as a stack; --series picks one")
        others = [*reader.files, *([file.holder] if file.holder else []), *(mask.files if mask else [])]
        files = tuple(dict.fromkeys(others))
        # A server is not asked for each read whether the other files of a stack are still the same.
        companions = uuid.uuid4().int if isinstance(path, Url) else hash(tuple(map(stamp_of, files)))
        return TiffSource(
            path=path,
            shape=tuple(image.shape),
            dtype=native_type(reader.dtype, str(path)),
            axis_names=tuple(letter.lower() if letter in "TCZYXS" else None for letter in image.axes),
            chunk_shape=reader.chunk_shape,
            storage=describe_storage(file, image.keyframe),
            nodata=missing.nodata,
            choice={"level": level} if series is None else {"series": series, "level": level},
            levels=tuple(tuple(each.shape) for each in levels),
            encoding=reader.encoding,
            is_raw=reader.is_raw,
            has_mask=not isinstance(mask, NearMask | None),
            has_near_nodata=isinstance(mask, NearMask),
            unread_missing=missing.unread,
            reading=max(each.reading for each in (chosen, image, reader, missing, described)),
            metadata=replace(described.metadata, colors=missing.colors or described.metadata.colors),
            notes=tuple(notes),
            pick=Pick(path, stamp, series, level, missing.unwritten, companions),
            mask=mask,
            segment_bytes=reader.segment_bytes,
            files=files,
        )
