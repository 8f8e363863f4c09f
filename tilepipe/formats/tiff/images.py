"""Pages arranged as images: by what they are, or in the shape that a description gives them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tifffile.tifffile import pyramidize_series

from tilepipe.formats.tiff.directories import Directories, Directory, is_extra
from tilepipe.formats.tiff.parser import DoubtError
from tilepipe.geometry.regions import Shape

# tifffile compares each image with every other to find a pyramid's levels.
_MOST_COMPARED = 100
# No acquisition was meant to have more, and tifffile makes a list of them before it looks for any.
MOST_PLANES = 10**7


@dataclass(eq=False)
class Series:
    """An image, by the names that tifffile has for its parts. A lone page may stand for planes that follow it."""

    pages: Sequence[Any]
    shape: Shape
    axes: str
    keyframe: Any  # tifffile's page, with its tags
    kind: str
    name: str = ""
    transform: Callable[[NDArray[Any]], NDArray[Any]] | None = None  # from the stored values to the true ones
    is_extra: bool = False  # read only when asked for
    notes: tuple[str, ...] = ()
    reading: int = 1
    whole_part: "Series | None" = None  # of one that stopped part of the way along an inner axis
    levels: list["Series"] = field(init=False)

    def __post_init__(self) -> None:
        self.levels = [self]
        self.is_extra |= is_extra(self)
        if self.kind != "shaped":
            kept = [axis for axis, length in enumerate(self.shape) if length != 1 or self.axes[axis] in "YX"]
            self.shape, self.axes = tuple(self.shape[axis] for axis in kept), "".join(self.axes[axis] for axis in kept)

    @property
    def dtype(self) -> Any:
        return self.keyframe.dtype

    def __len__(self) -> int:
        return len(self.pages)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.pages)

    def amend(self, note: str | None = None, *, is_new: bool = True) -> "Series":
        """`is_new` says that the first release took the file to mean something else."""
        self.notes += (note,) if note else ()
        self.reading = max(self.reading, 1 + is_new)
        return self


def plain_series(directories: Directories, pages: Iterable[Directory]) -> list[Series]:
    """An image for each kind of page, numbered as tifffile numbers them."""
    kinds: dict[int, dict[int, Directory]] = defaultdict(dict)
    for page in pages:
        for each in page, *directories.below(page):
            kinds[each.keyframe.hash].setdefault(each.offset, each)
    runs = (list(kind.values()) for kind in kinds.values())
    series = [stack_of(run, run[0].page(), "generic") for run in runs]
    return series if directories.file.is_agilent else with_pyramids(series, must_be_reduced=False)


def stack_of(pages: Sequence[Any], key: Any, kind: str, axis: str = "I") -> Series:
    return Series(pages, (len(pages), *key.shape), axis + key.axes, key, kind)


def with_pyramids(series: list[Series], *, must_be_reduced: bool) -> list[Series]:
    """Makes smaller images the levels of larger ones. Among very many, only of the last that is not reduced."""
    runs = [series]
    if len(series) > _MOST_COMPARED:
        starts = sorted({0, *(number for number, each in enumerate(series) if not each.is_extra)})
        runs = [series[start:stop] for start, stop in zip(starts, [*starts[1:], None], strict=True)]
    for run in runs:
        if 1 < len(run) <= _MOST_COMPARED:
            pyramidize_series(run, reduced=must_be_reduced)  # type: ignore[arg-type]
    return [each for run in runs for each in run]


def fitted(pages: Sequence[Any], shape: Shape, axes: str, key: Any, kind: str, name: str = "") -> Series:
    """As much of a described image as there is. `pages` may end early, and may have None for a plane."""
    claimed = math.prod(shape) // key.size
    present = [number for number, page in enumerate(pages) if page is not None]
    if len(present) == claimed:
        return Series(pages, shape, axes, key, kind, name)
    if claimed > MOST_PLANES:
        raise DoubtError(f"it claims {claimed:,} planes")
    count = next(count for count in range(len(shape) + 1) if math.prod(shape[:count]) == claimed)
    pages, places = [pages[number] for number in present], np.array(np.unravel_index(present, shape[:count]))

    def box(planes: int) -> Series | None:
        sides = (np.ptp(places[:, :planes], axis=1) + 1).tolist()
        if math.prod(sides) != planes:
            return None
        kept = [axis for axis, side in enumerate(sides) if side > 1]
        part, names = (*(sides[axis] for axis in kept), *shape[count:]), "".join(axes[axis] for axis in kept)
        return Series(pages[:planes], part, names + axes[count:], key, kind, name).amend()

    note = shortfall(len(pages), claimed)
    if series := box(len(pages)):
        return series.amend(note)
    # Time is the one axis that a window never moves along, so channels and volumes stay apart.
    series = stack_of(pages, key, "row", "T").amend(f"{note}; they fill no whole shape, so they are read in a row")
    outer = next(along for along in places if np.ptp(along))
    series.whole_part = box(int((outer < outer.max()).sum()))
    return series


def shortfall(planes: int, claimed: int) -> str:
    return f"the file holds {planes:,} of the {claimed:,} planes that its description names"


def ends_in_page(shape: Shape, page_shape: Shape) -> bool:
    whole, page = ([length for length in each if length != 1] for each in (shape, page_shape))
    return whole[len(whole) - len(page) :] == page and min(shape, default=1) > 0
