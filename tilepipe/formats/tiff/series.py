"""The images of a TIFF file, their levels and their masks."""

import contextlib
import logging
import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tilepipe.errors import InputError, RequestError
from tilepipe.formats.tiff import descriptions, kept_file, ome
from tilepipe.formats.tiff.directories import Directories, is_extra
from tilepipe.formats.tiff.images import Series, plain_series
from tilepipe.formats.tiff.parser import DoubtError, MisfitError, bare_file, damaged, diagnosed
from tilepipe.formats.tiff.tifffile_series import OTHER_KINDS, claimed_planes, format_series
from tilepipe.geometry.regions import format_list, format_shape
from tilepipe.storage.paths import Stamp
from tilepipe.storage.urls import Location, Url

_PROGRESS_SECONDS = 2


class Tiff:
    """tifffile's open file, but with the `series` that its pages bear out."""

    def __init__(self, path: Location, stack: contextlib.ExitStack, *, is_stack: bool, is_lenient: bool) -> None:
        self._path, self._stack, self._is_lenient = path, stack, is_lenient
        self._file = stack.enter_context(bare_file(path))
        self.directories = Directories(self._file)
        self.holder: Location | None = None  # of its OME-XML, if that is another file
        self.ome_metadata = ome.xml_of(self._file.pages.first)
        self.is_stack = is_stack  # whether each page's description is passed over

    def __getattr__(self, name: str) -> Any:
        if name == "series":  # making them has raised an AttributeError
            raise ValueError("its description makes no sense")
        return getattr(self._file, name)

    @cached_property
    def stamps(self) -> dict[Location, Stamp]:
        """Of all the files that it has read."""
        if isinstance(self._path, Url):
            return {self._path: kept_file.stamp_of(self._path)}
        paths = map(Path, {page.parent.filehandle.path for series in self.series for page in series})
        return {path: kept_file.stamp_of(path) for path in {*paths, self._path, self.holder or self._path}}

    @cached_property
    def series(self) -> list[Series]:
        directories, misfit = self.directories, None
        if not directories.chain:
            raise InputError(f"{self._path} holds no pixels")
        for arrange in self._arrangers():
            try:
                series = _with_other_pages(directories, arrange())
                break
            except MisfitError as error:
                if isinstance(misfit := error, DoubtError) and not self._is_lenient:
                    remedy = "or read its pages as they are with --series 0"
                    raise InputError(f"{damaged(self._path, str(error))}, {remedy}") from error
        else:
            series = plain_series(directories, directories.chain)
        is_new = self._is_new(series[0], misfit)
        for each in series.copy():
            each.amend(f"the file's description is set aside: {misfit}" if misfit else None, is_new=is_new)
            if part := each.whole_part:
                each.amend(f"--series {len(series)} reads the first {format_shape(part.shape)} with their axes")
                part.is_extra = True
                series.append(part)
        return series

    def _is_new(self, first: Series, misfit: MisfitError | None) -> bool:
        """The first release believed a wrong description of several pages, and none that has too many for ImageJ."""
        pages, claimed = self.directories.chain, (self._file.imagej_metadata or {}).get("images", 1)
        if isinstance(claimed, int) and len(pages) < claimed != math.prod(first.shape) // first.keyframe.size:
            return True
        return type(misfit) is MisfitError and sum(not is_extra(page) for page in pages) > 1

    def _arrangers(self) -> Iterator[Callable[[], list[Series]]]:
        """In the order in which they are believed."""
        file, directories = self._file, self.directories
        if self.is_stack:
            return
        if file.is_shaped:
            yield self._shaped
            return
        if isinstance(self._path, Url) and _is_spread(self._path, file):
            raise ome.spread(self._path)
        if file.is_lsm or file.is_mmstack:
            if file.is_ome and not ome.syntax_problem(self.ome_metadata):
                ome.check_companions(self._path, self.ome_metadata)
            yield lambda: format_series(directories, file)
            return
        if self.ome_metadata:
            yield self._ome
        if file.is_imagej:
            yield lambda: descriptions.imagej_series(directories)
        elif not self.ome_metadata and any(getattr(file, f"is_{kind}", False) for kind in OTHER_KINDS):
            yield lambda: format_series(directories, file)
        elif file.is_scanimage:
            yield lambda: descriptions.scanimage_series(directories)

    def _shaped(self) -> list[Series]:
        """tifffile adds its description to one that it is handed, which says more but may be another image's."""
        series = descriptions.shaped_series(self.directories)
        if not (self.ome_metadata or self._file.is_imagej):
            return series
        with contextlib.suppress(InputError, MisfitError):
            others = self._ome() if self.ome_metadata else descriptions.imagej_series(self.directories)
            if len(others) == len(series) and all(map(_agree, others, series)):
                for other, shaped in zip(others, series, strict=True):
                    other.amend(is_new=other.kind == "ome" or (other.shape, other.axes) != (shaped.shape, shaped.axes))
                return others
        self.holder = None
        return series

    def _ome(self) -> list[Series]:
        if problem := ome.syntax_problem(self.ome_metadata):
            raise DoubtError(problem)
        found = ome.description_of(self._path, self.ome_metadata, self.directories.chain)
        self.ome_metadata, self.holder = found.text, found.holder
        options = {"omexml": found.text, "is_shaped": False, "is_imagej": False}
        series = format_series(self.directories, self._stack.enter_context(bare_file(self._path, **options)))
        return [each.amend(is_new=found.is_new or not self._file.is_ome) for each in series]


@contextlib.contextmanager
def opened(path: Location, *, as_stack: bool = False, is_lenient: bool = True) -> Iterator[Tiff]:
    """If `is_lenient`, a file that may have been cut short, or else has a wrong description, is taken as its pages."""
    with diagnosed(path) as complaints, contextlib.ExitStack() as stack:
        if (file := kept_file.take(key := (path, as_stack, is_lenient), stack)) is not None:
            yield file
        else:
            file = Tiff(path, stack, is_stack=as_stack, is_lenient=is_lenient)
            if complaints:
                raise damaged(path, complaints[0])
            with _announced(path, file.directories):
                file.directories.walk()
                yield file
        if not complaints and len(vars(file).get("series", ())) > 1:
            kept_file.put(key, file, stack)


@contextlib.contextmanager
def _announced(path: Location, directories: Directories) -> Iterator[None]:
    """From a thread, as much of the time may be spent inside tifffile."""
    is_open = threading.Event()

    def announce() -> None:
        while not is_open.wait(_PROGRESS_SECONDS):
            logging.getLogger("tilepipe").info("opening %s: %s pages so far", path, f"{len(directories.chain):,}")

    threading.Thread(target=announce, daemon=True).start()
    try:
        yield
    finally:
        is_open.set()


def choose_series(path: Location, file: Any, wanted: int | None) -> int:
    if wanted is not None:
        if not 0 <= wanted < len(file.series):
            raise RequestError(f"{path} has no series {wanted}; use --series 0 to {len(file.series) - 1}")
        return wanted
    images = _images(file)
    if len(images) > 1:
        listed = [f"{n}: {format_shape(each.shape)} {each.dtype} {each.name}".strip() for n, each in images.items()]
        shown = format_list(listed, 6, "; ")
        raise RequestError(f"{path} holds {len(images)} images; pick one with --series ({shown})")
    return next(iter(images), 0)


def levels_of(file: Any, series: int) -> list[Series]:
    """From the finest. tifffile links an overview to its image only where it is 2 to 4 times smaller than the last."""
    chosen = file.series[series]
    levels = list(chosen.levels)
    if chosen.kind in ("generic", "shaped", "imagej", "ome") and list(_images(file)) == [series]:
        others = (each for each in file.series if each.keyframe.is_reduced and not each.keyframe.is_mask)
        found = (_as_level(level, chosen) for each in others if each is not chosen for level in each.levels)
        levels += filter(None, found)
    return sorted(levels, key=lambda level: -math.prod(level.shape))


def _as_level(other: Series, image: Series) -> Series | None:
    """With the image's axes, which a program that added the overview knew nothing of."""
    small, whole, y, x = other.keyframe, image.keyframe, image.axes.rfind("Y"), image.axes.rfind("X")
    rows, columns, height, width = small.imagelength, small.imagewidth, whole.imagelength, whole.imagewidth
    shape = tuple({y: rows, x: columns}.get(axis, length) for axis, length in enumerate(image.shape))
    is_alike = (small.axes, small.dtype, small.samplesperpixel) == (whole.axes, whole.dtype, whole.samplesperpixel)
    fits = math.prod(shape) == math.prod(other.shape) and (image.shape[y], image.shape[x]) == (height, width)
    is_similar = abs(rows * width - columns * height) <= height + width
    return replace(other, shape=shape, axes=image.axes, kind=image.kind) if is_alike and fits and is_similar else None


def _images(file: Any) -> dict[int, Series]:
    return {number: series for number, series in enumerate(file.series) if not series.is_extra}


def _with_other_pages(directories: Directories, series: list[Series]) -> list[Series]:
    """Other programs add overviews, masks and pages, and leave the description as it was."""
    if series[0].kind not in ("shaped", "imagej", "ome", "scanimage", "mmstack", "row"):
        return series
    pages = [page for each in series for level in each.levels for page in level]
    used = {page.offset for page in pages if page.parent.filehandle.path == directories.file.filehandle.path}
    others = plain_series(directories, (page for page in directories.chain if page.offset not in used))
    is_alone = sum(not each.is_extra for each in series) == 1 and len(used) == len(pages)
    for number, other in enumerate(others, len(series)):
        if is_alone and other.keyframe.hash == series[0].keyframe.hash:
            raise MisfitError(f"it leaves out {len(other):,} of the pages")
        if other.keyframe.is_mask:
            series[0].amend()
        elif not other.is_extra and series[0].kind in ("ome", "mmstack"):
            other.is_extra = True
            series[0].amend(f"--series {number} reads pages that the description leaves out", is_new=False)
    return series + others


def _is_spread(path: Url, file: Any) -> bool:
    """Whether it may be one of the files of a Micro-Manager acquisition, which tifffile seeks only on a disk."""
    if file.is_mmstack:
        return len(file.micromanager_metadata["IndexMap"]) < claimed_planes(file.micromanager_metadata)
    return bool(file.is_micromanager and path.with_name("NDTiff.index").is_file())


def _agree(described: Series, shaped: Series) -> bool:
    found, wanted = (
        [(length, axis) for length, axis in zip(each.shape, each.axes, strict=True) if length > 1]
        for each in (described, shaped)
    )
    is_same = [page.offset for page in described] == [page.offset for page in shaped] and len(found) == len(wanted)
    pairs = zip(found, wanted, strict=True)
    return is_same and not described.notes and all(a == b or (a[0] == b[0] and b[1] in "QS") for a, b in pairs)
