"""From a user's path to a source."""

import os
import re
from pathlib import Path

from tilepipe.errors import InputError, RequestError, first_line
from tilepipe.io.source import Source

PathLike = str | os.PathLike[str]

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
ZARR_METADATA = ("zarr.json", ".zarray", ".zgroup")


def local_path(path: PathLike) -> Path:
    """Absolute and free of links, so that it means the same to every worker."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise RequestError(f"{path!r} is not a path")
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", os.fspath(path)):
        raise RequestError(f"{os.fspath(path)} is a URL; tilepipe takes only paths on a local or shared file system")
    return Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111  # Path's own raise on odd names


def open_source(path: PathLike, *, series: int | None = None, level: int = 0, array: str | None = None) -> Source:
    """The format is told by content, not by suffix."""
    location = local_path(path)
    try:
        if location.is_dir():
            source = _open_folder(location, series, level, array)
        else:
            source = _open_file(location, series, level, array)
    except FileNotFoundError as error:
        raise InputError(f"{location} does not exist; check the path") from error
    except OSError as error:
        raise InputError(f"cannot read {location}: {first_line(error)}") from error
    if 0 in source.shape:
        raise InputError(f"{location} holds no pixels: its shape is {source.shape}")
    return source


def _open_folder(path: Path, series: int | None, level: int, array: str | None) -> Source:
    from tilepipe.io.output import is_unfinished
    from tilepipe.io.zarr import open_zarr

    if is_unfinished(path):
        raise InputError(f"{path} is an unfinished output; run the command that was making it again")
    if series is not None:
        raise RequestError(f"--series picks an image of a TIFF file, but {path} is a Zarr store; use --array")
    return open_zarr(path, level, array)


def _open_file(path: Path, series: int | None, level: int, array: str | None) -> Source:
    from tilepipe.io.tiff import open_tiff

    path.stat()
    signature = b""
    if path.is_file():  # opening a named pipe would wait for ever
        with path.open("rb") as file:
            signature = file.read(4)
    if signature not in _TIFF_SIGNATURES:
        raise InputError(f"{path} is not a TIFF file; tilepipe reads TIFF files and Zarr stores")
    if array is not None:
        raise RequestError(f"--array picks an array of a Zarr group, but {path} is a TIFF file; use --series")
    return open_tiff(path, series, level)
