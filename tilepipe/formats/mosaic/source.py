"""Reads a region of a mosaic from the tiles that it touches."""

import threading
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.formats.members import JoinedSource
from tilepipe.formats.mosaic.index import index_of
from tilepipe.formats.source import InPlaceSource, Source
from tilepipe.formats.tiff.nodata import near_nodata
from tilepipe.formats.tiff.picks import changed
from tilepipe.geometry.axis_names import name_axes, role_of
from tilepipe.geometry.pixels import as_pixel, missing_among
from tilepipe.geometry.regions import Region, Shape
from tilepipe.storage.urls import Url, for_each
from tilepipe.values import Number

# The mask of each thread's last read, which would otherwise take decoding its tiles again.
_last = threading.local()
_MOST_PLANES_AHEAD = 4


@dataclass(frozen=True, kw_only=True)
class MosaicSource(JoinedSource):
    """Its mask hides the gaps, what the tiles' masks do, and their nodata values unless all have the same."""

    packed_boxes: bytes
    yx: Shape
    user_nodata: Number | str  # as --nodata has it, since that decides which pixel of an overlap is present

    def read_into(self, region: Region, out: NDArray[Any]) -> None:
        window, pixels = _along(region, self.yx), np.moveaxis(out, self.yx, (-2, -1))
        others = _along(region, tuple(axis for axis in range(out.ndim) if axis not in self.yx))
        is_hidden = np.ones(pixels.shape, bool) if self.has_mask else None
        is_covered = np.zeros(window.shape, bool)
        touched = list(index_of(self.packed_boxes).touched_by(window))
        if isinstance(self.path, Url):
            for_each(self.path, lambda each: self._fetch(*each, window), touched)
        for number, box in touched:
            part = box.intersect(window)
            at: Any = (..., *part.relative_to(window.start).slices)
            within = part.relative_to(box.start)
            wanted = Region(others.start + within.start, others.stop + within.stop)
            with self.members.opened(number) as tile:
                if tile.dtype != self.dtype or tuple(tile.shape[axis] for axis in yx_of(tile)) != box.shape:
                    raise changed(tile.path)
                self._lay(tile, wanted, pixels[at], None if is_hidden is None else is_hidden[at], is_covered[at])
            is_covered[at] = True
        if not is_covered.all():
            fill = self.nodata if self.nodata is not None else np.nan if self.dtype.kind == "f" else 0
            np.copyto(pixels, self.dtype.type(fill), where=~is_covered)
        if is_hidden is not None:
            _last.mask = self.members.token, region, np.moveaxis(is_hidden, (-2, -1), self.yx)

    def read_mask(self, region: Region, pixels: NDArray[Any]) -> NDArray[np.bool_]:
        if not self.has_mask:
            return near_nodata(pixels, self.dtype.type(self.nodata or 0))
        if getattr(_last, "mask", ())[:2] != (self.members.token, region):
            self.read(region)
        is_hidden: NDArray[np.bool_] = vars(_last).pop("mask")[2]
        return is_hidden

    def _fetch(self, number: int, box: Region, window: Region) -> None:
        """The tiles are laid in turn, and then find their headers and chunks at hand."""
        with self.members.opened(number) as tile:
            region, within = Region.whole(tile.shape), box.intersect(window).relative_to(box.start)
            for axis, start, stop in zip(yx_of(tile), within.start, within.stop, strict=True):
                region = region.along(axis, start, stop)
            is_small = region.size <= _MOST_PLANES_AHEAD * within.size
            if is_small and tile.encoding is not None and region.intersect(Region.whole(tile.shape)) == region:
                stored = tile.stored_chunks(region)
                stored.fetched(np.flatnonzero(stored.lengths > 0))

    def _lay(
        self,
        tile: InPlaceSource,
        wanted: Region,
        pixels: NDArray[Any],
        is_hidden: NDArray[np.bool_] | None,
        is_covered: NDArray[np.bool_],
    ) -> None:
        """Over the tiles before it. All but `tile` have y and x last."""
        yx, overlaps = yx_of(tile), is_covered.any()
        region = _along(wanted, tuple(np.argsort([*(axis for axis in range(pixels.ndim) if axis not in yx), *yx])))
        is_in_place = yx == self.yx and not overlaps
        stored = np.moveaxis(pixels, (-2, -1), yx) if is_in_place else np.empty(region.shape, self.dtype)
        tile.read_into(region, stored)
        if is_in_place and is_hidden is None:
            return
        new = np.moveaxis(stored, yx, (-2, -1))
        is_masked, nodata = np.zeros(new.shape, bool), nodata_of(tile)
        if tile.has_mask or (tile.has_near_nodata and self.user_nodata == "auto"):
            np.moveaxis(is_masked, (-2, -1), yx)[...] = tile.read_mask(region, stored)
        if self.nodata is None and nodata is not None:
            is_masked |= new == nodata
        is_taken = np.ones((), bool)
        if overlaps and self.user_nodata != "none":
            value: Any = nodata if isinstance(self.user_nodata, str) else as_pixel(self.user_nodata, self.dtype)
            is_taken = ~(is_covered & (is_masked | missing_among(new, value)))
        if not is_in_place:
            np.copyto(pixels, new, where=is_taken)
        if is_hidden is not None:
            np.copyto(is_hidden, is_masked, where=is_taken)


def yx_of(tile: Source) -> Shape:
    roles = list(map(role_of, name_axes(tile.shape, tile.axis_names, None)[0]))
    return roles.index("y"), roles.index("x")


def nodata_of(tile: Source) -> Any:
    return None if tile.nodata is None else as_pixel(tile.nodata, tile.dtype)


def _along(region: Region, axes: Shape) -> Region:
    return Region(tuple(region.start[axis] for axis in axes), tuple(region.stop[axis] for axis in axes))
