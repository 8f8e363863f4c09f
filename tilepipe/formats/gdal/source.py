"""What all sources that GDAL reads have in common: their files, and their handles."""

import contextlib
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilepipe.errors import InputError
from tilepipe.formats.gdal.guard import guarded
from tilepipe.formats.gdal.handles import Handles
from tilepipe.formats.gdal.library import without_failure
from tilepipe.formats.gdal.survey import Survey
from tilepipe.formats.packed_names import packed, unpacked
from tilepipe.formats.source import InPlaceSource
from tilepipe.formats.tiff.gdal import described_by_all
from tilepipe.formats.tiff.picks import changed
from tilepipe.storage.failures import reading_input
from tilepipe.storage.paths import Stamp, stamp_of
from tilepipe.storage.urls import Location


@dataclass(frozen=True, kw_only=True)
class GdalSource(InPlaceSource):
    path: Path
    handles: Handles
    stamp: Stamp
    packed_files: bytes
    packed_images: bytes  # those of the files that may have sidecars
    current_folder: Path | None  # if a name in a VRT is relative to it

    @contextlib.contextmanager
    def opened(self, **settings: str) -> Iterator[int]:
        """GDAL's handle, for this thread alone."""
        if self.current_folder not in (None, Path.cwd() if self.current_folder else None):
            raise InputError(f"{self.path} names files relative to {self.current_folder}; start the workers there")
        try:
            uses_hdf5 = self.handles.dataset.uses_hdf5
            with guarded(self.path, uses_hdf5=uses_hdf5, **settings), self.handles.borrowed() as handle:  # noqa: SIM117
                with without_failure():
                    yield handle
        except InputError:
            with reading_input(self.path):
                self.fingerprint()  # which names a file that is gone, as GDAL may not
            raise
        finally:
            self.check_unchanged()

    def check_unchanged(self) -> None:
        with reading_input(self.path):
            if stamp_of(self.path) != self.stamp:
                raise changed(self.path)

    @property
    def parts(self) -> tuple[Location, ...]:
        return tuple(dict.fromkeys(path.resolve() for path in self.pixel_files()))

    def pixel_files(self) -> list[Location]:
        return list(map(Path, unpacked(self.packed_files)))

    def sidecar_content(self) -> bytes:
        return described_by_all(list(map(Path, unpacked(self.packed_images))))

    def fingerprint(self) -> str:
        # A job ends with this. HDF5 locks an open file against writers, and Dask's cycles keep the source alive.
        if self.handles.dataset.uses_hdf5:
            self.handles.close()
        with self.path.open("rb") as file:
            header = file.read(65536)
        return hashlib.sha256(repr(list(map(stamp_of, self.pixel_files()))).encode() + header).hexdigest()


def surveyed(survey: Survey, level: int) -> dict[str, Any]:
    """The fields of a `GdalSource` that follow."""
    return {
        "packed_files": packed(survey.files(with_overviews=survey.resamples or level > 0)),
        "packed_images": packed(survey.images),
        "current_folder": survey.current_folder,
    }
