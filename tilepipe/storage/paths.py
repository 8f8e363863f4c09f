"""Checks of a user's paths. A report needs them before anything slow is imported, NumPy included."""

import os
import re
from pathlib import Path

from tilepipe.errors import RequestError
from tilepipe.storage.failures import failing_as
from tilepipe.values import PathLike

ZARR_METADATA = ("zarr.json", ".zarray", ".zgroup")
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


def is_named_tiff(path: Path) -> bool:
    return path.suffix.lower() in (".tif", ".tiff")


def is_tiff(path: Path) -> bool:
    if not path.is_file():  # opening a named pipe would wait for ever
        return False
    with path.open("rb") as file:
        return file.read(4) in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def beside(output: Path, purpose: str) -> Path:
    """A hidden file or folder that belongs to an output."""
    return output.with_name(f".{output.name}.tilepipe-{purpose}")


def json_path(what: str, name: PathLike) -> Path:
    """For a report or a trace. Only JSON is written over, so that a slip cannot cost an input or a pipeline file."""
    path = local_path(name)
    with failing_as(RequestError, f"cannot write the {what} {name}"):
        if path.suffix.lower() != ".json" or path.name in ZARR_METADATA or path.is_dir():
            raise RequestError(f"the {what} {name} must be a file whose name ends in .json")
        is_named_so = any(parent.suffix == ".zarr" for parent in path.parents)
        if is_zarr(path.parent) or is_named_so or any(path.parent.glob("tilepipe-run-*/")):
            raise RequestError(f"the {what} {name} would lie inside a Zarr store; put it beside that")
        folder = next(parent for parent in path.parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise RequestError(f"cannot write the {what} {name}: {folder} is no folder that may be written to")
    return path
