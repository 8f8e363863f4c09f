"""Answers many questions about what is in a bucket from few requests.

Opening an image asks after dozens of names. One page of a listing, begun just before a name, answers for its sidecars
and its neighbours too. Outside a `snapshot`, every question goes to the server.
"""

import contextlib
import math
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING

from tilepipe.errors import RequestError
from tilepipe.storage.buckets import Bucket
from tilepipe.storage.ranges import first_bytes, keep_start
from tilepipe.storage.store import Status

if TYPE_CHECKING:
    from tilepipe.storage.object_store import ObjectStore

_LAST = "\U0010ffff"
_MOST_LISTINGS = 64

# An object's status, or None for a folder.
Entries = dict[str, Status | None]


class _Listing:
    """Every object whose key lies after `after`, and up to `until`."""

    def __init__(self, after: str, until: str, found: Iterable[tuple[str, Status]]) -> None:
        self.after, self.until, self.statuses = after, until, dict(filter(_is_file, found))
        self.keys = sorted(self.statuses)

    def covers(self, first: str, last: str) -> bool:
        return (self.after < first or (self.after == first and first[-1:] in "/")) and last <= self.until

    def under(self, prefix: str) -> list[str]:
        return self.keys[bisect_left(self.keys, prefix) : bisect_left(self.keys, prefix + _LAST)]

    def has_under(self, prefix: str) -> bool:
        return (place := bisect_left(self.keys, prefix)) < len(self.keys) and self.keys[place].startswith(prefix)


class View:
    """What is known of one bucket."""

    def __init__(self, bucket: Bucket, *, lists: bool) -> None:
        self._bucket, self._lists = bucket, lists
        self._listings = deque[_Listing](maxlen=_MOST_LISTINGS)
        self._folders: dict[str, Entries] = {}
        self._probed: dict[str, Status | Exception | None] = {}
        self._wide: set[str] = set()
        self._refused: set[str] = set()

    def can_list(self, folder: str) -> bool:
        """As far as is known. A right to list often holds for some folders only."""
        return not self._bucket.is_web and folder not in self._refused

    def widen(self, folder: str) -> None:
        self._wide.add(folder)

    def status(self, key: str) -> Status | Exception | None:
        """Or the refusal, which is what some servers answer for an object that is absent."""
        folder, _, name = key.rpartition("/")
        if not key or self._is_under_file(key):
            return None
        if (entries := self._folders.get(folder)) is not None:
            return entries.get(name)
        if self._lists and not self._covering(key, key) and key not in self._probed:
            self._list_near(key)
        if listing := self._covering(key, key):
            return listing.statuses.get(key)
        if key not in self._probed:
            self._probed[key] = self._probe(key)
        return self._probed[key]

    def has_under(self, folder: str) -> bool | None:
        """None if that cannot be told."""
        prefix, (parent, _, name) = _prefix(folder), folder.rpartition("/")
        if folder and (entries := self._folders.get(parent)) is not None:
            return name in entries and entries[name] is None
        for ask in None, self._list_near if self._lists and folder else None, self._list_page:
            if ask is not None:
                ask(folder)
            if any(each.has_under(prefix) for each in tuple(self._listings)):
                return True
            if self._covering(prefix, prefix + _LAST):
                return False
        return True if self.can_list(folder) else None

    def sample(self, folder: str) -> list[str]:
        prefix = _prefix(folder)
        if not self._covering(prefix, prefix):
            self._list_page(folder)
        return (
            [key[len(prefix) :] for key in listing.under(prefix)] if (listing := self._covering(prefix, prefix)) else []
        )

    def entries(self, folder: str) -> Entries:
        prefix = _prefix(folder)
        if folder not in self._folders and (listing := self._covering(prefix, prefix + _LAST)):
            names = ((key[len(prefix) :].partition("/"), key) for key in listing.under(prefix))
            return {name: None if slash else listing.statuses[key] for (name, slash, _), key in names}
        if folder not in self._folders:
            files, folders = self._listable(folder).children(folder)
            self._folders[folder] = {key[len(prefix) :]: status for key, status in filter(_is_file, files)} | {
                each[len(prefix) :]: None for each in folders
            }
        return self._folders[folder]

    def tree(self, folder: str) -> dict[str, Status]:
        """By their keys from `folder` on, in order."""
        prefix = _prefix(folder)
        if not self._covering(prefix, prefix + _LAST) and (wide := self._wide_around(folder)) is not None:
            self._list_page(wide, folder)
        if (listing := self._covering(prefix, prefix + _LAST)) is None:
            self._listings.appendleft(
                listing := _Listing(prefix, prefix + _LAST, self._listable(folder).everything(folder))
            )
        return {key[len(prefix) :]: listing.statuses[key] for key in listing.under(prefix)}

    def _covering(self, first: str, last: str) -> _Listing | None:
        return next((each for each in tuple(self._listings) if each.covers(first, last)), None)

    def _is_under_file(self, key: str) -> bool:
        return isinstance(self._probed.get(key.rpartition("/")[0]), Status)

    def _list_near(self, key: str) -> None:
        folder, _, name = key.rpartition("/")
        start = name.partition(".")[0] if "." in name else name[:-1]
        if (wide := self._wide_around(key)) is None or wide == folder:
            self._list_page(folder, _prefix(folder) + start if start else "")
        else:
            self._list_page(wide, _prefix(folder) + start if start else folder)

    def _wide_around(self, key: str) -> str | None:
        folders = (key[:place] for place in (0, *(at for at, each in enumerate(key) if each == "/")))
        return next(filter(self._wide.__contains__, folders), None) if self._wide else None

    def _list_page(self, folder: str, after: str = "") -> None:
        from tilepipe.storage.object_store import PAGE
        from tilepipe.storage.outages import DeniedError, UnsupportedError

        if not self.can_list(folder):
            return
        try:
            page = self._store.page(folder, after)
        except (DeniedError, UnsupportedError):
            self._refused.add(folder)
            return
        prefix, keys = _prefix(folder), [key for key, _ in filter(_is_file, page)]
        if len(page) < PAGE:
            self._listings.appendleft(_Listing(after or prefix, prefix + _LAST, page))
        elif keys and keys == sorted(keys):  # a bucket with true folders lists in another order
            self._listings.appendleft(_Listing(after or prefix, keys[-1], page))

    def _probe(self, key: str) -> Status | Exception | None:
        """A signed URL allows no HEAD, and whoever asks will soon want the first bytes."""
        from tilepipe.storage.outages import DeniedError

        try:
            content, status = self._store.get(key, 0, first_bytes(self._bucket))
        except FileNotFoundError:
            return None
        except DeniedError as error:
            return error
        keep_start(self._bucket, key, status, content)
        return status

    def _listable(self, folder: str) -> "ObjectStore":
        if self._bucket.is_web:
            raise RequestError(
                f"{self._bucket}/{folder} cannot be listed, as a web server has no listings; name one file or Zarr "
                "image, or use the bucket's own s3://, gs:// or az:// address"
            )
        return self._store

    @property
    def _store(self) -> "ObjectStore":
        from tilepipe.storage.object_store import store_of

        return store_of(self._bucket)


class _Snapshot:
    def __init__(self, outer: "_Snapshot | None", lists: bool, seconds: float) -> None:
        self.outer, self.lists, self.seconds = outer, lists, seconds
        self.views = dict[tuple[Bucket, str], tuple[View, float]]()


_current = ContextVar[_Snapshot | None]("snapshot", default=None)


@contextlib.contextmanager
def snapshot(*, is_fresh: bool = False, lists: bool = True, seconds: float = math.inf) -> Iterator[None]:
    """Joins the one that this thread is in, unless it `is_fresh`. It forgets after `seconds`, and on a write.

    Without `lists`, an object's status comes with its first bytes, which is quicker for one that is known to exist.
    """
    outer = _current.get()
    token = _current.set(_Snapshot(outer, lists, seconds) if is_fresh or outer is None else outer)
    try:
        yield
    finally:
        _current.reset(token)


def view_of(bucket: Bucket) -> View:
    if (current := _current.get()) is None:
        return View(bucket, lists=False)
    view, since = current.views.get(key := (bucket, bucket.signing), (None, 0.0))
    if view is None or time.monotonic() - since > current.seconds:
        current.views[key] = (view := View(bucket, lists=current.lists)), time.monotonic()
    return view


def forget(bucket: Bucket) -> None:
    current = _current.get()
    while current is not None:
        for key in [key for key in tuple(current.views) if key[0] == bucket]:
            current.views.pop(key, None)
        current = current.outer


def _prefix(folder: str) -> str:
    return folder and f"{folder}/"


def _is_file(entry: tuple[str, Status]) -> bool:
    """Consoles mark a folder with an empty object, which the library lists under the folder's own name."""
    return bool(entry[1].st_size) or entry[0].lower().endswith((".tif", ".tiff", ".btf", ".tf8"))
