"""The images of a TIFF file, their levels and their masks."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tilepipe.errors import InputError, RequestError
from tilepipe.geometry.regions import format_shape
from tilepipe.io.tiff import ome
from tilepipe.io.tiff.parsing import damaged, parsed

_SLIDE_KINDS = ("svs", "ndpi", "scn", "qpi", "bif", "philips")
_SLIDE_EXTRAS = ("thumbnail", "label", "macro", "overview", "map")


class OpenedTiff(NamedTuple):
    file: Any
    holder: Path | None = None  # of its OME-XML, if that is another file
    problem: str | None = None  # for which its description was set aside


@contextlib.contextmanager
def opened(path: Path, *, as_stack: bool = False, is_lenient: bool = True) -> Iterator[OpenedTiff]:
    """If `is_lenient`, a file whose description is wrong is taken as plain pages."""
    with parsed(path, is_shaped=False if as_stack else None) as file:
        problem = _description_problem(file)
        text, holder = ome.description_of(path, file) if file.is_ome and problem is None else ("", None)
        if problem is None and holder is None:
            yield OpenedTiff(file)
            return
    if problem is not None and not is_lenient:
        raise InputError(f"{damaged(path, problem)}, or read its pages as they are with --series 0")
    options = {"omexml": text} if problem is None else {"is_ome": False, "is_imagej": False}
    with parsed(path, **options) as file:
        yield OpenedTiff(file, holder, problem)


def is_written_page_by_page(file: Any) -> bool:
    """Calling tifffile's writer in a loop makes each plane of a stack an image of its own."""
    is_one_kind = len({series.keyframe.hash for series in file.series}) == 1
    return bool(file.is_shaped and is_one_kind and 1 < len(file.series) == len(file.pages))


def choose_series(path: Path, file: Any, wanted: int | None) -> int:
    if wanted is not None:
        if not 0 <= wanted < len(file.series):
            raise RequestError(f"{path} has no series {wanted}; use --series 0 to {len(file.series) - 1}")
        return wanted
    images = _images(file)
    if len(images) > 1:
        listed = [
            f"{n}: {format_shape(each.shape)} {each.dtype} {each.name or ''}".strip() for n, each in images.items()
        ]
        shown = "; ".join(listed[:6] + ["..."] * (len(listed) > 6))
        raise RequestError(f"{path} holds {len(images)} images; pick one with --series ({shown})")
    return next(iter(images), 0)


def levels_of(file: Any, series: int) -> list[Any]:
    """From the finest. tifffile links an overview to its image only where it is 2 to 4 times smaller than the last."""
    chosen = file.series[series]
    levels = list(chosen.levels)
    if chosen.kind in ("generic", "geotiff") and list(_images(file)) == [series]:
        others = (each for each in file.series if each.keyframe.is_reduced and not each.keyframe.is_mask)
        levels += [level for each in others if _is_overview(each, chosen) for level in each.levels]
    return sorted(levels, key=lambda level: -math.prod(level.shape))


def _is_overview(other: Any, image: Any) -> bool:
    if other is image or (other.axes, other.dtype) != (image.axes, image.dtype):
        return False
    own, whole = (dict(zip(each.axes, each.shape, strict=True)) for each in (other, image))
    rows, columns = own.pop("Y"), own.pop("X")
    height, width = whole.pop("Y"), whole.pop("X")
    return bool(own == whole and abs(rows * width - columns * height) <= height + width)


def _images(file: Any) -> dict[int, Any]:
    def is_extra(series: Any) -> bool:
        is_slides = series.kind in _SLIDE_KINDS and str(series.name).lower() in _SLIDE_EXTRAS
        return bool(is_slides or series.keyframe.is_mask or series.keyframe.is_reduced)

    return {number: series for number, series in enumerate(file.series) if not is_extra(series)}


def _description_problem(file: Any) -> str | None:
    """Such a file may have been cut short. Or another program took planes from it, and left the description."""
    if file.is_ome:
        return ome.syntax_problem(file.ome_metadata)
    page, claimed = file.pages.first, (file.imagej_metadata or {}).get("images", 1)
    if not isinstance(claimed, int) or claimed <= len(file.pages) or file.is_micromanager:
        return None
    # ImageJ describes only the first plane of a large stack.
    if (
        len(file.pages) == 1
        and page.is_contiguous
        and page.dataoffsets[0] + claimed * page.nbytes <= file.filehandle.size
    ):
        return None
    return f"it holds {len(file.pages)} of its {claimed:,} planes"
