"""From a user's path to a source."""

import math
import os
import re
from pathlib import Path

from tilepipe.errors import InputError, RequestError, first_line
from tilepipe.formats.source import Source
from tilepipe.geometry.regions import format_shape

PathLike = str | os.PathLike[str]

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
ZARR_METADATA = ("zarr.json", ".zarray", ".zgroup")
_MOST_PIXELS = 10**15
_MOST_NAME_BYTES, _MOST_PATH_BYTES = 255, 4095


def local_path(path: PathLike) -> Path:
    """Absolute and free of links, so that it means the same to every worker."""
    if not isinstance(path, str | os.PathLike) or not isinstance(text := os.fspath(path), str) or not text:
        raise RequestError(f"{path!r} is not a path")
    if "\0" in text:
        raise RequestError(f"{text!r} is not a path: it holds a NUL character")
    try:
        names = os.fsencode(text).split(b"/")
    except UnicodeEncodeError as error:
        raise RequestError(f"{text!r} is not a path: {error.reason}") from None
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", text):
        raise RequestError(f"{text} is a URL; tilepipe takes only paths on a local or shared file system")
    resolved = os.path.realpath(os.path.expanduser(text))  # noqa: PTH111  # Path's own raise on odd names
    is_long = max(map(len, names)) > _MOST_NAME_BYTES or len(os.fsencode(resolved)) > _MOST_PATH_BYTES
    # Some file systems count characters.
    if is_long and not os.path.lexists(resolved):
        raise RequestError(
            f"{text[:100]}... is too long: a name may have {_MOST_NAME_BYTES} bytes, and a path {_MOST_PATH_BYTES}"
        )
    return Path(resolved)


def is_zarr(path: Path) -> bool:
    return any((path / name).is_file() for name in ZARR_METADATA)


def json_path(what: str, name: PathLike) -> Path:
    """For a report or a trace. Only JSON is written over, so that a slip cannot cost an input or a pipeline file."""
    path = local_path(name)
    try:
        if path.suffix.lower() != ".json" or path.name in ZARR_METADATA or path.is_dir():
            raise RequestError(f"the {what} {name} must be a file whose name ends in .json")
        is_named_so = any(parent.suffix == ".zarr" for parent in path.parents)
        if is_zarr(path.parent) or is_named_so or any(path.parent.glob("tilepipe-run-*/")):
            raise RequestError(f"the {what} {name} would lie inside a Zarr store; put it beside that")
        folder = next(parent for parent in path.parents if parent.exists())
    except OSError as error:
        raise RequestError(f"cannot write the {what} {name}: {first_line(error)}") from error
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise RequestError(f"cannot write the {what} {name}: {folder} is no folder that may be written to")
    return path


def open_source(path: PathLike, *, series: int | None = None, level: int = 0, array: str | None = None) -> Source:
    """The format is told by content, not by suffix."""
    location = _input_path(path)
    try:
        source = _open(location, series, level, array)
    except FileNotFoundError as error:
        hint = "; only its last part may be a pattern" if re.search(r"[*?]", str(location.parent)) else ""
        raise InputError(f"{error.filename or location} does not exist; check the path{hint}") from error
    except OSError as error:
        raise InputError(f"cannot read {location}: {first_line(error)}") from error
    if 0 in source.shape:
        raise InputError(f"{location} holds no pixels: its shape is {source.shape}")
    if math.prod(source.shape) > _MOST_PIXELS:
        raise InputError(
            f"{location} claims the shape {format_shape(source.shape)}, and the limit is 10^15 pixels; "
            "its header may be damaged"
        )
    return source


def _input_path(path: PathLike) -> Path:
    """A link to a file stays one if sidecars lie beside it, or may: they are found by the file's name."""
    from tilepipe.formats.tiff.gdal import sidecars

    resolved, given = local_path(path), Path(os.path.expanduser(path))  # noqa: PTH111
    if not os.path.isfile(resolved):  # noqa: PTH113  # never raises
        return resolved
    link = local_path(given.parent) / given.name
    return link if link.name != resolved.name or sidecars(link) or os.path.lexists(f"{link}.msk") else resolved


def _open(path: Path, series: int | None, level: int, array: str | None) -> Source:
    from tilepipe.formats.output import is_unfinished
    from tilepipe.formats.tiff.stack import open_stack, tiff_files

    if path.is_dir() and is_unfinished(path):
        raise InputError(f"{path} is an unfinished output; run the command that was making it again")
    if _is_zip(path) or (path.is_dir() and (is_zarr(path) or array is not None or not tiff_files(path))):
        from tilepipe.formats.zarr.source import open_zarr

        return open_zarr(path, series, level, array)
    if array is not None:
        raise RequestError(f"--array picks an array of a Zarr group, but {path} is none; for a TIFF use --series")
    if path.is_dir() or (not path.exists() and re.search(r"[*?\[]", path.name)):
        return open_stack(path, series, level)
    return _open_file(path, series, level)


def _is_zip(path: Path) -> bool:
    return _start_of(path)[:2] == b"PK"


def _start_of(path: Path) -> bytes:
    if not path.is_file():  # opening a named pipe would wait for ever
        return b""
    with path.open("rb") as file:
        return file.read(4096)


def _open_file(path: Path, series: int | None, level: int) -> Source:
    from tilepipe.formats.tiff.ome import first_file_of
    from tilepipe.formats.tiff.source import open_tiff

    path.stat()
    start = _start_of(path)
    if start[:4] in _TIFF_SIGNATURES:
        return open_tiff(path, series, level)
    if b"<OME" in start:
        return open_tiff(first_file_of(path), series, level)
    if path.name in (*ZARR_METADATA, ".zattrs", ".zmetadata"):
        raise InputError(f"{path} is a file of a Zarr store; give the store's folder, {path.parent}")
    raise InputError(f"{path} is not a TIFF file; tilepipe reads TIFF files, folders of them and Zarr stores")
