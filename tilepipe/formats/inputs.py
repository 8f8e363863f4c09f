"""From a user's path to a source."""

import math
import os
import re
from pathlib import Path

from tilepipe.checkpoint.run_folder import is_unfinished
from tilepipe.errors import InputError, RequestError, first_line
from tilepipe.formats.file_patterns import FilePattern
from tilepipe.formats.files import array_refusal, open_file, start_of
from tilepipe.formats.gdal import drivers
from tilepipe.formats.source import MOST_PIXELS, Source
from tilepipe.geometry.regions import format_shape
from tilepipe.options import ImageOptions, JobOptions
from tilepipe.storage.paths import is_zarr, local_path, locate
from tilepipe.storage.snapshots import snapshot
from tilepipe.storage.urls import Location, Url
from tilepipe.values import Number, PathLike


def open_image(path: PathLike | Url, options: ImageOptions) -> Source:
    if isinstance(options.series, str):
        raise RequestError("this needs one image; give --series its number")
    nodata = options.nodata if isinstance(options, JobOptions) else "auto"
    return open_source(
        path, series=options.series, level=options.level, array=options.array, mosaic=options.mosaic, nodata=nodata
    )


@snapshot()
def open_source(
    path: PathLike | Url,
    *,
    series: int | None = None,
    level: int = 0,
    array: str | None = None,
    mosaic: bool = False,
    nodata: Number | str | None = "auto",
) -> Source:
    """The format is told by content, not by suffix. `nodata` is the option, which a mosaic's overlaps depend on."""
    location = locate(path)
    try:
        location = location if isinstance(location, Url) or isinstance(path, Url) else _input_path(path)
        source = (
            _open_tiles(location, series, level, array, nodata) if mosaic else _open(location, series, level, array)
        )
    except FileNotFoundError as error:
        hint = "; only its last part may be a pattern" if re.search(r"[*?]", str(location.parent)) else ""
        hint = "; in braces, a pattern takes {t}, {c} and {z}" if re.search(r"\{\w+\}", location.name) else hint
        raise InputError(f"{error.filename or location} does not exist; check the path{hint}") from error
    except OSError as error:
        raise InputError(f"cannot read {location}: {first_line(error)}") from error
    if 0 in source.shape:
        raise InputError(f"{location} holds no pixels: its shape is {source.shape}")
    if math.prod(source.shape) > MOST_PIXELS:
        raise InputError(
            f"{location} claims the shape {format_shape(source.shape)}, and the limit is 10^15 pixels; "
            "its header may be damaged"
        )
    return source


def _input_path(path: PathLike) -> Location:
    """A link to a file stays one if sidecars lie beside it, or may: they are found by the file's name."""
    from tilepipe.formats.tiff.gdal import sidecars

    resolved, given = local_path(path), Path(os.path.expanduser(path))  # noqa: PTH111
    if not os.path.isfile(resolved):  # noqa: PTH113  # never raises
        return resolved
    link = local_path(given.parent) / given.name
    if link == resolved:
        return resolved
    has_header = drivers.driver_of(link) != drivers.TIFF and (
        drivers.envi_header(link) or link.with_suffix(".prj").exists()
    )
    is_described = has_header or sidecars(link) or os.path.lexists(f"{link}.msk")
    return link if link.name != resolved.name or is_described else resolved


def _open(path: Location, series: int | None, level: int, array: str | None) -> Source:
    from tilepipe.formats.tiff.stack import open_stack, tiff_files

    if is_unfinished(path):
        raise InputError(f"{path} is an unfinished output; run the command that was making it again")
    if (pattern := FilePattern.of(path)).axes:
        from tilepipe.formats.axis_stack import open_axis_stack
        from tilepipe.formats.members import Choice

        return open_axis_stack(path, pattern, Choice(series, level, array))
    if isinstance(path, Url) and _is_zip(path):
        raise InputError(f"{path} is a zip file; download it first, or unpack it into the bucket")
    is_folder = path.is_dir() or (isinstance(path, Url) and array is not None and (path / array).is_dir())
    if _is_zip(path) or (is_folder and (is_zarr(path) or array is not None or not tiff_files(path))):
        from tilepipe.formats.zarr.source import open_zarr

        return open_zarr(path, series, level, array)
    if path.is_dir() or (not path.exists() and re.search(r"[*?\[]", path.name)):
        if array is not None:
            raise array_refusal(path)
        return open_stack(path, series, level)
    return open_file(path, series, level, array)


def _open_tiles(
    path: Location, series: int | None, level: int, array: str | None, nodata: Number | str | None
) -> Source:
    from tilepipe.formats.members import Choice
    from tilepipe.formats.mosaic.assembly import open_mosaic

    return open_mosaic(path, Choice(series, level, array), "none" if nodata is None else nodata)


def _is_zip(path: Location) -> bool:
    return start_of(path)[:2] == b"PK" and drivers.driver_of(path) != drivers.ENVI
