"""Which pixels of a TIFF are missing."""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilepipe.errors import RequestError
from tilepipe.geometry.pixels import Number, as_number
from tilepipe.geometry.regions import Region, Shape
from tilepipe.io.tiff import gdal
from tilepipe.io.tiff.parsing import parsed
from tilepipe.io.tiff.picks import Pick, stamp_of

_GDAL_METADATA, _GDAL_NODATA = 42112, 42113


@dataclass(frozen=True)
class Mask:
    pick: Pick
    shape: Shape  # the image's
    axes: str

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.pick.path,)

    def read(self, region: Region, pixels: NDArray[Any]) -> NDArray[np.bool_]:
        reader = self.pick.reader()
        if reader.shape == self.shape:
            return ~reader.read(region).astype(bool)
        axes = [self.axes.index(name) for name in "YX"]
        plane = Region(tuple(region.start[axis] for axis in axes), tuple(region.stop[axis] for axis in axes))
        shape = [length if axis in axes else 1 for axis, length in enumerate(region.shape)]
        return ~reader.read(plane).astype(bool).reshape(shape)


class MissingPixels(NamedTuple):
    nodata: Number | None
    unwritten: Number | None  # what a tile that was never written holds
    mask: Mask | None
    unread: str | None
    notes: tuple[str, ...] = ()
    reading: int = 1


def missing_pixels(path: Path, stamp: tuple[int, int], file: Any, chosen: Any, image: Any) -> MissingPixels:
    """`image` is a level of the series `chosen`."""
    tagged, nodata_problem = _nodata(chosen.keyframe)
    nodata = tagged
    if nodata is None and gdal.sidecars(path):
        with contextlib.suppress(Exception):
            nodata = gdal.geo_metadata(path, chosen.keyframe)[1]
    pick, mask_problem = _find_mask(path, stamp, file, chosen, image)
    mask = None if pick is None else Mask(pick, tuple(image.shape), image.axes)
    return MissingPixels(nodata, tagged, mask, mask_problem or nodata_problem)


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
