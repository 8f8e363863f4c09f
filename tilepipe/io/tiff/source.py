"""TIFF and BigTIFF: choosing a file's image, and making sure that all of it is there."""

import contextlib
import hashlib
import logging
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import tifffile
from numpy.typing import NDArray

from tilepipe.errors import InputError, RequestError, TilepipeError, first_line
from tilepipe.geometry.pixels import Number, as_number, native_type
from tilepipe.geometry.regions import Region, format_shape
from tilepipe.io.source import Source
from tilepipe.io.tiff_pages import PageReader, damaged

_GDAL_NODATA = 42113
_SLIDE_EXTRAS = ("thumbnail", "label", "macro")
# tifffile logs these and goes on with fewer pages or tags, or with zeros.
_DAMAGE = re.compile(r"invalid (page |value )?offset|invalid circular|corrupted|missing|failed to read", re.IGNORECASE)

_opening = threading.Lock()


@dataclass(frozen=True)
class TiffSource(Source):
    series: int | None  # None for all of them as one stack
    level: int
    files: tuple[str, ...]  # an OME-TIFF may keep planes in others
    stamp: tuple[int, int]
    is_raw: bool

    def read(self, region: Region) -> NDArray[Any]:
        with _opening:
            reader = _reader(self.path, self.stamp, self.series, self.level)
        return reader.read(region)

    def fingerprint(self) -> str:
        with self.path.open("rb") as file:
            header = file.read(65536)
        stamps = [_stamp(Path(name)) for name in (str(self.path), *self.files)]
        return hashlib.sha256(repr(stamps).encode() + header).hexdigest()

    @property
    def decoded_grain_bytes(self) -> int:
        return 0 if self.is_raw else super().decoded_grain_bytes


def open_tiff(path: Path, series: int | None, level: int) -> TiffSource:
    stamp = _stamp(path)
    with _opening, contextlib.ExitStack() as stack:
        file = stack.enter_context(_parsed(path))
        if series is None and _is_written_page_by_page(file):
            file = stack.enter_context(_parsed(path, as_stack=True))
        else:
            series = _choose_series(path, file, series)
        chosen = file.series[series or 0]
        image = _choose_level(path, chosen, level)
        page = image.keyframe
        reader = PageReader(path, image, _nodata(path, chosen.keyframe))
        notes = ["a palette image: its indices are filtered, not their colours"] if page.photometric == 3 else []
        if series is None:
            notes.append(f"taking its {len(image)} images of one shape as a stack; --series picks one")
        if page.is_geotiff or file.is_ome or file.is_imagej:
            notes.append("the output is a bare array: no map position, pixel size, channel names, scale or offset")
        has_mask = any(other.keyframe.is_mask for other in file.series) and not page.is_mask
        return TiffSource(
            path=path,
            shape=tuple(image.shape),
            dtype=native_type(reader.dtype),
            axis_names=tuple(letter.lower() if letter in "TCZYXS" else None for letter in image.axes),
            grain=reader.grain,
            storage=_describe(file, page),
            nodata=reader.nodata,
            unread_missing="an internal mask" if has_mask else None,
            choice={"level": level} if series is None else {"series": series, "level": level},
            files=reader.files,
            notes=tuple(notes),
            series=series,
            level=level,
            stamp=stamp,
            is_raw=reader.is_raw,
        )


@lru_cache(maxsize=8)
def _reader(path: Path, stamp: tuple[int, int], series: int | None, level: int) -> PageReader:
    try:
        if _stamp(path) != stamp:
            raise InputError(f"{path} has changed since it was opened; start again once it is whole")
        with _parsed(path, as_stack=series is None) as file:
            chosen = file.series[series or 0]
            return PageReader(path, chosen.levels[level], _nodata(path, chosen.keyframe))
    except OSError as error:
        raise InputError(f"cannot read {path}: {first_line(error)}") from error


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


@contextlib.contextmanager
def _parsed(path: Path, *, as_stack: bool = False) -> Iterator[Any]:
    """The open file. Whatever tifffile raises or logs about damage to it becomes an InputError."""
    complaints: list[str] = []
    thread = threading.get_ident()

    def intercept(record: logging.LogRecord) -> bool:
        if record.thread == thread and _DAMAGE.search(record.getMessage()):
            complaints.append(re.sub(r"<tifffile\.[^>]*> ?", "", record.getMessage()))
        return record.thread != thread

    logger = logging.getLogger("tifffile")
    logger.addFilter(intercept)
    try:
        with tifffile.TiffFile(path, is_shaped=False if as_stack else None) as file:
            file.pages[-1]  # walks the whole chain of directories
            if complaints:
                raise damaged(path, complaints[0])
            yield file
    except (TilepipeError, PermissionError):
        raise
    except Exception as error:
        raise damaged(path, complaints[0] if complaints else first_line(error)) from error
    finally:
        logger.removeFilter(intercept)
    if complaints:
        raise damaged(path, complaints[0])


def _is_written_page_by_page(file: Any) -> bool:
    """Calling tifffile's writer in a loop makes each plane of a stack an image of its own."""
    is_one_kind = len({series.keyframe.hash for series in file.series}) == 1
    return bool(file.is_shaped and is_one_kind and 1 < len(file.series) == len(file.pages))


def _choose_series(path: Path, file: Any, wanted: int | None) -> int:
    if wanted is not None:
        if not 0 <= wanted < len(file.series):
            raise RequestError(f"{path} has no series {wanted}; use --series 0 to {len(file.series) - 1}")
        return wanted
    images = [
        number
        for number, series in enumerate(file.series)
        if not (series.keyframe.is_mask or series.keyframe.is_reduced or str(series.name).lower() in _SLIDE_EXTRAS)
    ]
    if len(images) > 1:
        listed = "; ".join(f"{n}: {format_shape(file.series[n].shape)} {file.series[n].dtype}" for n in images[:6])
        more = "; ..." if len(images) > 6 else ""
        raise RequestError(f"{path} holds {len(images)} images; pick one with --series ({listed}{more})")
    return images[0] if images else 0


def _choose_level(path: Path, series: Any, level: int) -> Any:
    if not 0 <= level < len(series.levels):
        raise RequestError(f"{path} has no level {level}; use --level 0 to {len(series.levels) - 1}")
    return series.levels[level]


def _nodata(path: Path, page: Any) -> Number | None:
    # Read as text: tifffile's own reading turns some values near the float32 minimum into 0.
    text = str(page.tags.valueof(_GDAL_NODATA) or "").strip(" \0")
    try:
        return as_number("nodata", text.replace(",", ".")) if text else None
    except RequestError as error:
        raise damaged(path, f"its nodata value, {text!r}, is not a number") from error


def _describe(file: Any, page: Any) -> str:
    pieces = (
        f"tiles of {page.tilelength} x {page.tilewidth}" if page.is_tiled else f"strips of {page.rowsperstrip} rows"
    )
    codec = "uncompressed" if page.compression == 1 else getattr(page.compression, "name", "unknown codec").lower()
    order = ", big-endian" if file.byteorder == ">" else ""
    return f"{'BigTIFF' if file.is_bigtiff else 'TIFF'}, {pieces}, {codec}{order}"
