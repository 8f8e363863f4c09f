"""A user's paths and URLs. A report needs them before anything slow is imported, NumPy included."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from tilepipe.errors import RequestError, redacted
from tilepipe.storage.buckets import CLOUDS, WEB, Bucket, Secrets, handle_of
from tilepipe.storage.failures import failing_as
from tilepipe.storage.store import Status
from tilepipe.storage.urls import ZARR_METADATA, AnyLocation, Location, Url
from tilepipe.values import PathLike

# A size, with a file's modification time or an object's ETag.
Stamp = tuple[int, int | str]

_MOST_NAME_BYTES, _MOST_PATH_BYTES = 255, 4095


_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://(.*)", re.DOTALL)
_is_anonymous = ContextVar("is_anonymous", default=False)


def locate(path: PathLike | Url) -> Location:
    """Of an image or an output."""
    if isinstance(path, Url):
        return path
    if not isinstance(path, str) or not (found := _URL.fullmatch(path)):
        return local_path(path)
    scheme, rest, secrets = found[1].lower(), found[2], Secrets()
    if scheme not in (*CLOUDS, *WEB):
        raise RequestError(f"{redacted(path)} is of no kind that tilepipe takes; use s3://, gs://, az:// or https://")
    if not path.isprintable():
        raise RequestError(f"{redacted(path)!r} is not a URL: it holds a character that cannot be printed")
    if scheme in WEB:
        rest, _, query = rest.partition("#")[0].partition("?")
        secrets = Secrets(rest.partition("/")[0].rpartition("@")[0], query)
        rest = rest.removeprefix(f"{secrets.user}@")
    name, _, key = rest.partition("/")
    if scheme in CLOUDS and (not re.fullmatch(r"[\w.$-]*", name, re.ASCII) or re.search(r"\?[\w-]+=", key)):
        raise RequestError(
            f"a URL of {scheme}:// has a bucket's name and a key, and no more; credentials come from the cloud's "
            "variables and files"
        )
    if scheme in WEB and name and not re.fullmatch(r"(\[[^]]*]|[^:]+)(:\d*)?", name):
        raise RequestError("a URL's port is no number; in a password, write / as %2F, ? as %3F and # as %23")
    if not name or re.search(r"\s", name) or ".." in key.split("/"):
        raise RequestError(
            f"{redacted(path)} is not a URL: " + ("it has '..' or a space" if name else "it has no host")
        )
    return Url(Bucket(scheme, name, handle_of(secrets), "never" if _is_anonymous.get() else "always")) / key


def locate_output(path: PathLike | Url) -> Location:
    if isinstance(location := locate(path), Path):
        return location
    if location.bucket.is_web:
        raise RequestError(f"the output {location} is on a web server, which is only read; use s3://, gs:// or az://")
    if not location.key:
        raise RequestError(f"the output {location} is a whole bucket; give it a name, as in {location}/out.zarr")
    return location.for_writing()


def is_url(path: object) -> bool:
    return isinstance(path, Url) or (isinstance(path, str) and _URL.fullmatch(path) is not None)


@contextlib.contextmanager
def anonymously(is_anonymous: bool) -> Iterator[None]:
    """For the URLs that are located meanwhile. Each then says so itself, wherever it goes."""
    token = _is_anonymous.set(is_anonymous)
    try:
        yield
    finally:
        _is_anonymous.reset(token)


def spelled(location: Location) -> str:
    """For `locate`, and not to be shown."""
    if isinstance(location, Path):
        return str(location)
    user, query = location.bucket.secrets
    return str(location).replace("://", f"://{user}@" if user else "://", 1) + f"?{query}" * bool(query)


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
    if is_url(text):
        raise RequestError(f"{redacted(text)} is a URL; only images and outputs may be, so give a file on this machine")
    if re.match(f"({'|'.join((*CLOUDS, *WEB))}):/", text) and not os.path.lexists(text.partition("/")[0]):
        raise RequestError(
            f"{redacted(text.replace(':/', '://', 1))} has lost a slash; give a URL as a str, not a Path"
        )
    resolved = os.path.realpath(os.path.expanduser(text))  # noqa: PTH111  # Path's own raise on odd names
    is_long = max(map(len, names)) > _MOST_NAME_BYTES or len(os.fsencode(resolved)) > _MOST_PATH_BYTES
    # Some file systems count characters.
    if is_long and not os.path.lexists(resolved):
        raise RequestError(
            f"{text[:100]}... is too long: a name may have {_MOST_NAME_BYTES} bytes, and a path {_MOST_PATH_BYTES}"
        )
    return Path(resolved)


def is_inside(path: Location, folder: Location) -> bool:
    """Or is that folder."""
    return type(path) is type(folder) and path.parts[: len(folder.parts)] == folder.parts


def relative(path: Location, folder: Location) -> Path:
    if not is_inside(path, folder):
        raise ValueError(f"{path} is not inside {folder}")
    return Path(*path.parts[len(folder.parts) :])


def suffixed(path: AnyLocation, ending: str) -> AnyLocation:
    return path.with_name(path.name + ending)


def normalized(path: Location) -> Location:
    """Without "..", but with its links."""
    return path if isinstance(path, Url) else Path(os.path.normpath(path))


def is_there(path: Location) -> bool:
    """Also for a link that leads nowhere. No odd name on a disk makes it raise."""
    return path.exists() if isinstance(path, Url) else os.path.lexists(path)


def is_a_file(path: Location) -> bool:
    """No odd name on a disk makes it raise."""
    return path.is_file() if isinstance(path, Url) else os.path.isfile(path)  # noqa: PTH113


def stamp_of(path: Location) -> Stamp:
    status = path.stat()
    return status.st_size, status.tag if isinstance(status, Status) else status.st_mtime_ns


def scan(folder: Location) -> Sequence["os.DirEntry[str] | Entry"]:
    if isinstance(folder, Url):
        return [Entry(name, status is None) for name, status in folder.entries().items()]
    with os.scandir(folder) as listing:
        return list(listing)


class Entry(NamedTuple):
    """Of a bucket, with the interface of a folder's."""

    name: str
    is_folder: bool

    def is_dir(self, follow_symlinks: bool = True) -> bool:
        return self.is_folder

    def is_symlink(self) -> bool:
        return False


def is_zarr(path: Location) -> bool:
    return any((path / name).is_file() for name in ZARR_METADATA)


def is_named_tiff(path: Location) -> bool:
    return path.suffix.lower() in (".tif", ".tiff")


def is_tiff(path: Location) -> bool:
    if not path.is_file():  # opening a named pipe would wait for ever
        return False
    with path.open("rb") as file:
        return file.read(4) in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def beside(output: AnyLocation, purpose: str) -> AnyLocation:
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
