"""The files of a store, which may be packed in a zip file. A path then goes on past that file's name."""

import asyncio
import os
import posixpath
import stat
import struct
import zipfile
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from zarr.abc.store import OffsetByteRequest, RangeByteRequest, SuffixByteRequest
from zarr.storage import LocalStore, StorePath, ZipStore

from tilepipe.formats.zarr.remote import UrlStore, known_children
from tilepipe.storage.paths import relative, scan
from tilepipe.storage.urls import Location, Url

_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and of the extra field


class Archive:
    """Several threads may read it at once."""

    def __init__(self, path: Path) -> None:
        self.path, self._zip = path, zipfile.ZipFile(path)
        # zarr-python rewrites a file by adding it again, so the last of a name counts. Windows writes backslashes.
        self.members = {
            posixpath.normpath(name).lstrip("/"): member
            for member in self._zip.infolist()
            if not (name := member.filename.replace("\\", "/")).endswith("/")
        }
        self.folders = {""}
        for name in self.members:
            while (name := name.rpartition("/")[0]) not in self.folders:
                self.folders.add(name)

    def name_of(self, path: Location) -> str:
        return "/".join(relative(path, self.path).parts)

    def keys_under(self, folder: Location) -> Iterator[str]:
        prefix = posixpath.join(self.name_of(folder), "")
        return (name.removeprefix(prefix) for name in self.members if name.startswith(prefix))

    def read(self, name: str, part: slice | None = None) -> bytes | None:
        if (member := self.members.get(name)) is None:
            return None
        if part is None or member.compress_type != zipfile.ZIP_STORED:
            return self._zip.read(member)[part or slice(None)]
        # zipfile would read all that comes before the part.
        start, stop, _ = part.indices(member.file_size)
        with self.path.open("rb") as file:
            file.seek(member.header_offset)
            file.seek(sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))) + start, os.SEEK_CUR)
            return file.read(stop - start)


class _ArchiveStore(ZipStore):
    """Its base reads under one lock, and a whole shard for each chunk of it."""

    def __init__(self, archive: Archive) -> None:
        super().__init__(archive.path, mode="r")
        self._archive = archive

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        part = None
        if isinstance(byte_range, RangeByteRequest):
            part = slice(byte_range.start, byte_range.end)
        elif isinstance(byte_range, OffsetByteRequest):
            part = slice(byte_range.offset, None)
        elif isinstance(byte_range, SuffixByteRequest):
            part = slice(-byte_range.suffix, None)
        content = await asyncio.to_thread(self._archive.read, key, part)
        return None if content is None else prototype.buffer.from_bytes(content)


def archive_of(folder: Location) -> Archive | None:
    """The zip file that `folder` is, or lies in."""
    if isinstance(folder, Url):
        return None
    for path in folder, *folder.parents:
        try:
            status = path.stat()
        except NotADirectoryError:
            continue
        except FileNotFoundError:
            break
        # A forked process must not share the file's position.
        stamp = status.st_ino, status.st_size, status.st_ctime_ns, os.getpid()
        return _opened(path, stamp) if stat.S_ISREG(status.st_mode) else None
    return None


@lru_cache(maxsize=4)
def _opened(path: Path, stamp: tuple[int, ...]) -> Archive | None:
    return Archive(path) if zipfile.is_zipfile(path) else None


def store_of(folder: Location) -> StorePath:
    if isinstance(folder, Url):
        return StorePath(UrlStore(folder))
    if archive := archive_of(folder):
        return StorePath(_ArchiveStore(archive), archive.name_of(folder))
    return StorePath(LocalStore(folder, read_only=True))


def read_file(folder: Location, name: str) -> bytes | None:
    if archive := archive_of(folder):
        return archive.read(archive.name_of(folder / name))
    return (folder / name).read_bytes() if (folder / name).is_file() else None


def has_file(folder: Location, name: str) -> bool:
    archive = archive_of(folder)
    return archive.name_of(folder / name) in archive.members if archive else (folder / name).is_file()


def is_folder(path: Location) -> bool:
    archive = archive_of(path)
    return archive.name_of(path) in archive.folders if archive else path.is_dir()


def folders_in(folder: Location) -> list[Location]:
    if archive := archive_of(folder):
        parent = archive.name_of(folder)
        return sorted(archive.path / name for name in archive.folders if name and name.rpartition("/")[0] == parent)
    if isinstance(folder, Url) and folder.bucket.is_web:
        return [folder / name for name in known_children(folder)]
    return [folder / name for name in sorted(entry.name for entry in scan(folder) if entry.is_dir())]


def keys_under(folder: Location) -> Iterator[str]:
    """At least those of chunks, in no order. A folder is listed only as far as they are taken."""
    if isinstance(folder, Url):
        return iter(folder.some_names())
    archive = archive_of(folder)
    return archive.keys_under(folder) if archive else _listed(folder)


def is_deflated(folder: Location) -> bool:
    """Whether chunks under it can be unpacked only whole."""
    if (archive := archive_of(folder)) is None:
        return False
    chunks = (key for key in archive.keys_under(folder) if key[-1].isdecimal())
    prefix = posixpath.join(archive.name_of(folder), "")
    return any(archive.members[prefix + key].compress_type != zipfile.ZIP_STORED for key in chunks)


def _listed(folder: Path) -> Iterator[str]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if not entry.is_dir():
                yield entry.name
            elif entry.name == "c" or entry.name.isdecimal():
                yield from (f"{entry.name}/{key}" for key in _listed(folder / entry.name))
