"""TIFF and BigTIFF: choosing a file's image, and making sure that all of it is there."""

import contextlib
import hashlib
import re
import threading
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.errors import InputChangedError, InputError, RequestError, first_line
from tilepipe.geometry.pixels import Number, as_number, native_type
from tilepipe.geometry.regions import Region
from tilepipe.io.metadata import Metadata
from tilepipe.io.source import InPlaceSource
from tilepipe.io.tiff import gdal
from tilepipe.io.tiff.describing import describe_image, describe_storage
from tilepipe.io.tiff.pages import PageReader
from tilepipe.io.tiff.parsing import parsed
from tilepipe.io.tiff.series import choose_series, is_written_page_by_page, levels_of, opened

_GDAL_METADATA, _GDAL_NODATA = 42112, 42113

_opening = threading.Lock()


@dataclass(frozen=True)
class Pick:
    """One level of one image of a file, as the file was when it was opened."""

    path: Path
    stamp: tuple[int, int] | None  # None for as it is now
    series: int | None  # None for all of them as one stack
    level: int

    def reader(self) -> PageReader:
        with _opening:
            return _reader(self, self.stamp or stamp_of(self.path))

    def check_unchanged(self) -> None:
        """Pixels from another version must not reach a tile, which would count again if this one came back."""
        try:
            if self.stamp not in (None, stamp_of(self.path)):
                raise _changed(self.path)
        except OSError as error:
            raise InputError(f"cannot read {self.path}: {first_line(error)}") from error


@dataclass(frozen=True, kw_only=True)
class TiffSource(InPlaceSource):
    pick: Pick
    mask: Pick | None
    files: tuple[str, ...]  # with other planes, its mask or its description

    def read_into(self, region: Region, out: NDArray[Any]) -> None:
        self.pick.reader().read_into(region, out)
        self.pick.check_unchanged()

    @property
    def parts(self) -> tuple[Path, ...]:
        return tuple(dict.fromkeys(Path(name).resolve() for name in (str(self.path), *self.files)))

    def read_mask(self, region: Region) -> NDArray[np.bool_]:
        assert self.mask is not None
        reader = self.mask.reader()
        if reader.shape == self.shape:
            return ~reader.read(region).astype(bool)
        axes = [self.axis_names.index(name) for name in "yx"]
        plane = Region(tuple(region.start[axis] for axis in axes), tuple(region.stop[axis] for axis in axes))
        shape = [length if axis in axes else 1 for axis, length in enumerate(region.shape)]
        return ~reader.read(plane).astype(bool).reshape(shape)

    def fingerprint(self) -> str:
        with self.path.open("rb") as file:
            header = file.read(65536)
        stamps = [stamp_of(Path(name)) for name in (str(self.path), *self.files)]
        sidecars = b"".join(map(gdal.sidecar_content, gdal.sidecars(self.path)))
        return hashlib.sha256(repr(stamps).encode() + header + sidecars).hexdigest()


def open_tiff(path: Path, series: int | None, level: int, *, describes: bool = True) -> TiffSource:
    """Without `describes`, the metadata is left unread."""
    stamp = stamp_of(path)
    with _opening, contextlib.ExitStack() as stack:
        file, holder, problem = stack.enter_context(opened(path, is_lenient=series is not None))
        if series is None and is_written_page_by_page(file):
            file = stack.enter_context(opened(path, as_stack=True)).file
        else:
            series = choose_series(path, file, series)
        chosen, levels = file.series[series or 0], levels_of(file, series or 0)
        if not 0 <= level < len(levels):
            raise RequestError(f"{path} has no level {level}; use --level 0 to {len(levels) - 1}")
        image = levels[level]
        nodata, nodata_problem = _nodata(chosen.keyframe)
        reader = PageReader(path, image, nodata)
        mask, mask_problem = _find_mask(path, stamp, file, chosen, image)
        described = describe_image(path, file, series or 0, image.shape) if describes else None
        notes = list(described.notes if described else ())
        if problem is not None:
            notes.append(f"the file's description is ignored: {problem}")
        if series is None:
            notes.append(f"taking its {len(image)} images of one shape as a stack; --series picks one")
        others = [*reader.files, *([holder] if holder else []), *([mask.path] if mask else [])]
        return TiffSource(
            path=path,
            shape=tuple(image.shape),
            dtype=native_type(reader.dtype, str(path)),
            axis_names=tuple(letter.lower() if letter in "TCZYXS" else None for letter in image.axes),
            grain=reader.grain,
            storage=describe_storage(file, image.keyframe),
            nodata=described.nodata if reader.nodata is None and described else reader.nodata,
            choice={"level": level} if series is None else {"series": series, "level": level},
            levels=tuple(tuple(each.shape) for each in levels),
            is_raw=reader.is_raw,
            has_mask=mask is not None,
            unread_missing=mask_problem or nodata_problem,
            metadata=described.metadata if described else Metadata(),
            notes=tuple(notes),
            pick=Pick(path, stamp, series, level),
            mask=mask,
            files=tuple(dict.fromkeys(map(str, others))),
        )


def stamp_of(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _changed(path: Path) -> InputChangedError:
    return InputChangedError(f"{path} has changed since it was opened; start again once it is whole")


@lru_cache(maxsize=256)
def _reader(pick: Pick, stamp: tuple[int, int]) -> PageReader:
    path = pick.path
    try:
        if stamp_of(path) != stamp:
            raise _changed(path)
        with opened(path, as_stack=pick.series is None) as (file, _, _):
            levels = levels_of(file, pick.series or 0)
            return PageReader(path, levels[pick.level], _nodata(levels[0].keyframe)[0])
    except OSError as error:
        raise InputError(f"cannot read {path}: {first_line(error)}") from error


def _find_mask(
    path: Path, stamp: tuple[int, int], file: Any, chosen: Any, image: Any
) -> tuple[Pick | None, str | None]:
    """The mask in the file or in GDAL's sidecar; or what keeps one that is there from being used."""
    if chosen.keyframe.is_mask:
        return None, None
    masks = [(number, series) for number, series in enumerate(file.series) if series.keyframe.is_mask]
    sidecar = Path(f"{path}.msk")
    with contextlib.ExitStack() as stack:
        if not masks and len(sidecar.name.encode(errors="replace")) < 256 and sidecar.is_file():
            path, stamp = sidecar, stamp_of(sidecar)
            masks = list(enumerate(stack.enter_context(parsed(sidecar)).series))
        plane = image.keyframe.imagelength, image.keyframe.imagewidth
        fitting = [
            Pick(path, stamp, number, level)
            for number, series in masks
            for level, each in enumerate(series.levels)
            if each.shape == image.shape or (each.shape == plane and len(image) == 1)
        ]
    if len(fitting) == 1:
        return fitting[0], None
    return None, "a mask that cannot be matched to this image" if masks else None


def _nodata(page: Any) -> tuple[Number | None, str | None]:
    """The declared value, or what is wrong with it."""
    if 'name="NODATA_VALUES"' in str(page.tags.valueof(_GDAL_METADATA)):
        return None, "a nodata colour"
    # Read as text: tifffile's own reading turns some values near the float32 minimum into 0.
    text = str(page.tags.valueof(_GDAL_NODATA) or "").strip(" \0")
    # As old C libraries on Windows print them.
    number = re.sub(r"1\.#INF.*", "inf", re.sub(r".*1\.#(QNAN|SNAN|IND).*", "nan", text.replace(",", ".")))
    try:
        return as_number("nodata", number) if text else None, None
    except RequestError:
        return None, f"the nodata value {text!r}"
