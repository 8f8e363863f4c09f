"""Reads a level of a TIFF output as any input is read, and hands it out along the axes that it was written with."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.errors import InputError
from tilepipe.formats.source import Source
from tilepipe.formats.tiff.source import open_tiff
from tilepipe.geometry.regions import Grid, Region, Shape, format_shape
from tilepipe.storage.urls import Location


@dataclass(frozen=True)
class TiffLevel:
    """A reader drops the axes of length 1, and a COG has only one for all its planes."""

    source: Source
    shape: Shape
    y_axis: int
    dtype: np.dtype[Any]
    is_mask: bool = False

    def read(self, region: Region) -> NDArray[Any]:
        y, pixels = self.y_axis, np.empty(region.shape, self.dtype)
        planes = self.source.shape[: len(self.source.shape) - len(self.shape[y:])]
        for index in np.ndindex(region.shape[:y]):
            number = Grid(self.shape[:y], (1,) * y).number(list(map(int.__add__, index, region.start)))
            plane = Grid(planes, (1,) * len(planes)).numbered(number).start
            part = Region.at([*plane, *region.start[y:]], [*[1] * len(plane), *region.shape[y:]])
            found = self.source.read(part)
            if self.is_mask:
                found = np.broadcast_to(~self.source.read_mask(part, found) * np.uint8(255), part.shape)
            pixels[index] = found.reshape(region.shape[y:]).view(self.dtype)
        return pixels


def open_tiff_level(path: Location, series: int, number: int, level: Mapping[str, Any]) -> list[TiffLevel]:
    """Its pixels, and their mask if it has one. `level` is the manifest's entry."""
    source, shape, y, dtype = (
        open_tiff(path, series, number),
        tuple(level["shape"]),
        level["y_axis"],
        np.dtype(level["dtype"]),
    )
    is_as_large = source.shape[y - len(shape) :] == shape[y:] and math.prod(source.shape) == math.prod(shape)
    if not is_as_large or source.dtype != ("u1" if dtype.kind == "b" else dtype):
        raise InputError(f"it has {format_shape(source.shape)} {source.dtype}, not {format_shape(shape)} {dtype}")
    if (has_mask := len(level["arrays"]) > 1) and not source.has_mask:
        raise InputError("its mask is lost")
    return [TiffLevel(source, shape, y, dtype), *[TiffLevel(source, shape, y, np.dtype("u1"), is_mask=True)] * has_mask]
