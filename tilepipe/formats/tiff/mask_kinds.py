"""The ways, beside one nodata value, in which a TIFF hides pixels. Each `read` is a `Source.read_mask`."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.formats.tiff.nodata import near_nodata
from tilepipe.formats.tiff.picks import Pick
from tilepipe.geometry.regions import Region
from tilepipe.storage.paths import suffixed
from tilepipe.storage.urls import Location


@dataclass(frozen=True)
class StoredMask:
    """A separate image, in the file or beside it, which is 0 where pixels are missing."""

    pick: Pick
    axes: tuple[int, ...]  # the image's axis for each of the mask's
    suffix: str = ""  # that its file's name adds to the image's

    @property
    def files(self) -> tuple[Location, ...]:
        return (self.pick.path,)

    def of_file(self, path: Location) -> "StoredMask":
        return replace(self, pick=self.pick.of_file(suffixed(path, self.suffix) if self.suffix else path))

    def read(self, region: Region, pixels: NDArray[Any]) -> NDArray[np.bool_]:
        part = Region(tuple(region.start[axis] for axis in self.axes), tuple(region.stop[axis] for axis in self.axes))
        is_hidden: NDArray[np.bool_] = self.pick.read(part) == 0
        shape = [length if axis in self.axes else 1 for axis, length in enumerate(region.shape)]
        return is_hidden.transpose(np.argsort(self.axes)).reshape(shape)


@dataclass(frozen=True)
class ColorMask:
    """Hides all bands where those from `first` on hold `color`. For alpha, that is a 0 in the last."""

    pick: Pick  # the image
    axis: int  # of the bands
    first: int
    color: tuple[np.generic, ...]
    files = ()

    def of_file(self, path: Location) -> "ColorMask":
        return replace(self, pick=self.pick.of_file(path))

    def read(self, region: Region, pixels: NDArray[Any]) -> NDArray[np.bool_]:
        needed = region.along(self.axis, self.first, self.first + len(self.color))
        is_at_hand = region.intersect(needed) == needed
        bands = pixels[needed.relative_to(region.start).slices] if is_at_hand else self.pick.read(needed)
        is_hidden = np.ones(bands.shape[: self.axis] + bands.shape[self.axis + 1 :], bool)
        for band, value in zip(np.moveaxis(bands, self.axis, 0), self.color, strict=True):
            is_hidden &= band == value
        return np.expand_dims(is_hidden, self.axis)


@dataclass(frozen=True)
class BandMask:
    """Each band has a nodata value of its own, or none."""

    axis: int
    values: tuple[np.generic | None, ...]
    files = ()

    def of_file(self, path: Location) -> "BandMask":
        return self

    def read(self, region: Region, pixels: NDArray[Any]) -> NDArray[np.bool_]:
        is_hidden = np.zeros(pixels.shape, bool)
        bands, masks = np.moveaxis(pixels, self.axis, 0), np.moveaxis(is_hidden, self.axis, 0)
        for band, mask, value in zip(bands, masks, self.values[region.slices[self.axis]], strict=True):
            if value is not None:
                np.logical_or(band == value, near_nodata(band, value), out=mask)
        return is_hidden


@dataclass(frozen=True)
class NearMask:
    """The floats that are all but the nodata value. The filters know that value itself."""

    nodata: np.generic
    files = ()

    def of_file(self, path: Location) -> "NearMask":
        return self

    def read(self, region: Region, pixels: NDArray[Any]) -> NDArray[np.bool_]:
        return near_nodata(pixels, self.nodata)
