"""An object or a folder in a bucket or on a web server, with the part of pathlib's interface that makes sense there.

It is no `os.PathLike`, so a function of the file system fails on it at once, and the type checker finds such calls.
"""

import contextlib
import errno
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, BinaryIO, Literal, TypeVar, cast

from tilepipe.errors import InputChangedError
from tilepipe.storage import snapshots
from tilepipe.storage.buckets import Bucket
from tilepipe.storage.lanes import in_lanes
from tilepipe.storage.ranges import Pinned, RemoteFile, fetch, fetch_starts
from tilepipe.storage.store import Status

if TYPE_CHECKING:
    from tilepipe.storage.object_store import ObjectStore

ZARR_METADATA = ("zarr.json", ".zarray", ".zgroup")
_HEADS_AT_ONCE, _FILES_AT_ONCE = 64, 16
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@dataclass(frozen=True, order=True)
class Url:
    """Its text has no password and no query."""

    bucket: Bucket
    key: str = ""

    def __str__(self) -> str:
        return f"{self.bucket}/{self.key}".removesuffix("/")

    def __truediv__(self, name: str | PurePosixPath | Path) -> "Url":
        parts = (part for part in f"{self.key}/{name}".split("/") if part not in ("", "."))
        return Url(self.bucket, "/".join(parts))

    @property
    def parts(self) -> tuple[str, ...]:
        return str(self.bucket), *filter(None, self.key.split("/"))

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def parent(self) -> "Url":
        return Url(self.bucket, self.key.rpartition("/")[0])

    @property
    def parents(self) -> tuple["Url", ...]:
        return (self.parent, *self.parent.parents) if self.key else ()

    def with_name(self, name: str) -> "Url":
        return self.parent / name

    def resolve(self) -> "Url":
        return self

    def is_symlink(self) -> bool:
        return False

    @property
    def store(self) -> "ObjectStore":
        from tilepipe.storage.object_store import store_of

        return store_of(self.bucket)

    @property
    def can_list(self) -> bool:
        return self._view.can_list(self.key)

    def stat(self) -> Status:
        if isinstance(status := self._view.status(self.key), Status):
            return status
        raise status or FileNotFoundError(errno.ENOENT, "No such object", str(self))

    def is_file(self) -> bool:
        return isinstance(self._view.status(self.key), Status)

    def is_dir(self) -> bool:
        """Where nothing can be listed, only a Zarr store is known for a folder."""
        found = self._view.has_under(self.key)
        if found is None:
            return not self.is_file() and any((self / name).is_file() for name in ZARR_METADATA)
        return found

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def files_among(self, names: Sequence[str]) -> list["Url"]:
        urls = [self / name for name in names]
        with snapshots.snapshot():
            found = list(map(Url.is_file, urls[:1]))  # which may bring a listing that answers for the rest
            found += map(Url.is_file, urls[1:]) if self.can_list else in_lanes(Url.is_file, urls[1:])
        return list(itertools.compress(urls, found))

    def iterdir(self) -> Iterator["Url"]:
        return (self / name for name in self.entries())

    def entries(self) -> snapshots.Entries:
        return self._view.entries(self.key)

    def tree(self) -> dict[str, Status]:
        """All the objects under it, by their names from here on."""
        return self._view.tree(self.key)

    def list_widely(self) -> None:
        """For a snapshot that will ask after many things under it: a page of a listing then goes on past each."""
        self._view.widen(self.key)

    def some_names(self) -> list[str]:
        """Of the first objects under it, if it can be listed."""
        return self._view.sample(self.key)

    def pinned(self) -> Pinned:
        status = self.stat()
        return Pinned(self.bucket, self.key, status.st_size, status.tag)

    def open(self, mode: Literal["rb"], buffering: int = -1) -> BinaryIO:
        return cast(BinaryIO, RemoteFile(self.pinned(), str(self)))

    def read_bytes(self) -> bytes:
        """Of a version that is whole, though it may be newer than a snapshot's."""
        try:
            return fetch([(pinned := self.pinned(), 0, pinned.size)])[0]
        except InputChangedError:
            snapshots.forget(self.bucket)
            return bytes(self.store.get(self.key)[0])

    def read_text(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return self.read_bytes().decode(encoding, errors)

    def write_bytes(self, content: bytes) -> Status:
        try:
            return self.store.put(self.key, content)
        finally:
            snapshots.forget(self.bucket)

    def upload(self, size: int, pieces: Callable[[], Iterator[bytes]]) -> None:
        try:
            self.store.upload(self.key, size, pieces)
        finally:
            snapshots.forget(self.bucket)

    def copy_to(self, target: "Url") -> None:
        """In the same bucket."""
        try:
            self.store.copy(self.key, target.key)
        finally:
            snapshots.forget(self.bucket)

    def unlink(self, missing_ok: Literal[True] = True) -> None:
        self.parent.delete([self.name])

    def delete(self, names: Iterable[str]) -> None:
        """Those of these objects under it that exist."""
        if keys := [(self / name).key for name in names]:
            try:
                self.store.delete(keys)
            finally:
                snapshots.forget(self.bucket)

    def for_writing(self) -> "Url":
        """--anonymous is for inputs. An output is signed for if there are keys."""
        is_unsigned = self.bucket.signing == "never"
        return Url(replace(self.bucket, signing="if possible"), self.key) if is_unsigned else self

    @property
    def _view(self) -> snapshots.View:
        return snapshots.view_of(self.bucket)


Location = Path | Url
AnyLocation = TypeVar("AnyLocation", Path, Url, Location)


def as_it_is(file: Location) -> Path | Pinned:
    return file.pinned() if isinstance(file, Url) else file


def for_each(near: Location, action: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    """Side by side if each waits for a server, and otherwise in turn."""
    return in_lanes(action, items, _FILES_AT_ONCE) if isinstance(near, Url) else list(map(action, items))


def with_heads(paths: Iterable[_Item]) -> Iterator[_Item]:
    """For files that are opened in turn. The first bytes of the next ones are fetched together."""
    rest = iter(paths)
    while some := list(itertools.islice(rest, _HEADS_AT_ONCE)):
        with contextlib.suppress(InputChangedError):  # which opening that one will meet again
            listed = (each for each in some if isinstance(each, Url) and each.parent.can_list)
            fetch_starts(each.pinned() for each in listed if each.is_file())
        yield from some
