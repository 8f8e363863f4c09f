"""S3, GCS, Azure and web servers, through obstore. Only a job that names a URL imports this."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import cached_property, lru_cache
from typing import Any
from urllib.parse import unquote

import obstore

from tilepipe.errors import AccessError, RequestError, StoreError
from tilepipe.storage.buckets import Bucket, Signing
from tilepipe.storage.lanes import in_lanes
from tilepipe.storage.outages import DeniedError, Patience, UnsupportedError
from tilepipe.storage.services import service_of
from tilepipe.storage.store import Condition, Status, Store
from tilepipe.version import __version__

PAGE = 1000  # keys in one reply
_SMALL_BYTES = 2**20
# S3 takes 10,000 parts.
_LEAST_PART_BYTES, _MOST_PARTS, _UPLOADING_BYTES = 2**23, 9000, 2**27
_SETTINGS = ("AWS_", "AZURE_", "GOOGLE_", "STORAGE_EMULATOR_HOST")
_opening = threading.Lock()
_first_process: list[int] = []


class ObjectStore(Store):
    """A write is atomic. Every request waits out what may pass."""

    def __init__(self, bucket: Bucket) -> None:
        self.bucket, self._service = bucket, service_of(bucket)
        self._patiently = Patience(self._service)

    def get(self, key: str, start: int = 0, stop: int | None = None) -> tuple[memoryview, Status]:
        if start < 0 and not self._service.has_suffixes:
            _, status = self.get(key, 0, 1)
            start, stop = max(0, status.st_size + start), None
        span = {"suffix": -start} if start < 0 else {"offset": start} if stop is None else (start, stop)
        with contextlib.suppress(UnsupportedError):
            return self._get(key, {"range": span} if start or stop else {})
        # An empty object has no range, and a server may ignore ranges. Nothing large is fetched for a part of it.
        content, status = self._get(key, {}, max(_SMALL_BYTES, start))
        return content[start:stop], status

    def put(self, key: str, content: bytes, condition: Condition = None) -> Status:
        mode: Any = "create" if condition == "absent" else None
        if isinstance(condition, Status):
            mode = {"e_tag": f'"{condition.tag}"'} | ({"version": condition.version} if condition.version else {})
        client = self._writer(is_bulk=len(content) > _SMALL_BYTES)
        put = self._patiently("write", key, lambda: obstore.put(client, key, content, mode=mode, use_multipart=False))
        return Status(len(content), 0.0, (put["e_tag"] or "").strip('"'), put["version"])

    def delete(self, keys: Sequence[str]) -> None:
        def delete(first: int) -> None:
            with contextlib.suppress(FileNotFoundError):
                self._patiently("delete", keys[first], lambda: obstore.delete(client, keys[first : first + count]))

        client, count = self._writer(is_bulk=False), self._service.deleted_at_once
        in_lanes(delete, range(0, len(keys), count))

    def upload(self, key: str, size: int, pieces: Callable[[], Iterator[bytes]]) -> None:
        """In parts. The object appears only once `pieces` has ended without an error."""
        part, raised = max(_LEAST_PART_BYTES, size // _MOST_PARTS), list[BaseException]()
        at_once = max(2, _UPLOADING_BYTES // part)

        def watched() -> Iterator[bytes]:
            # From another thread, since this one is inside the library and can make no request.
            with ThreadPoolExecutor(1, "tilepipe-upload") as ahead:
                coming = ahead.submit(next, rest := pieces(), None)
                while coming.exception() is None and (piece := coming.result()) is not None:
                    coming = ahead.submit(next, rest, None)
                    yield piece
            if error := coming.exception():
                raised.append(error)  # which the library would turn into one of its own
                raise error

        def upload() -> None:
            try:
                client, is_long = self._writer(is_bulk=True), size > part
                obstore.put(client, key, watched(), use_multipart=is_long, chunk_size=part, max_concurrency=at_once)
            except Exception:
                if not raised:
                    raise

        self._patiently("write", key, upload)
        if raised:
            raise raised[0]

    def copy(self, source: str, key: str) -> None:
        """On the server."""
        self._patiently("write", key, lambda: obstore.copy(self._writer(is_bulk=True), source, key))

    def page(self, folder: str, after: str = "") -> list[tuple[str, Status]]:
        """Up to `PAGE` of the objects under `folder`, at any depth."""

        def first() -> Sequence[Any]:
            return next(obstore.list(self._client, folder or None, offset=after or None, chunk_size=PAGE), [])

        return [(each["path"], _status(each)) for each in self._patiently("list", folder, first)]

    def everything(self, folder: str) -> list[tuple[str, Status]]:
        """A failure repeats only its own page, where the listing is in order."""
        found = dict[str, Status]()

        def rest() -> None:
            keys = list(found)
            after = keys[-1] if keys and keys == sorted(keys) else None
            for page in obstore.list(self._client, folder or None, offset=after, chunk_size=PAGE):
                found.update((each["path"], _status(each)) for each in page)

        self._patiently("list", folder, rest)
        return list(found.items())

    def children(self, folder: str) -> tuple[list[tuple[str, Status]], list[str]]:
        """The objects right in `folder`, and the folders."""
        found = self._patiently("list", folder, lambda: obstore.list_with_delimiter(self._client, folder or None))
        return [(each["path"], _status(each)) for each in found["objects"]], list(found["common_prefixes"])

    def _get(self, key: str, options: Any, most: float = float("inf")) -> tuple[memoryview, Status]:
        def get() -> tuple[memoryview, Status] | None:
            reply = obstore.get(self._client, unquote(key) if self.bucket.is_web else key, options=options)
            # A web server has a page for a folder, a login or an outage. None says that a chunk is absent.
            if self.bucket.is_web and str(reply.attributes.get("Content-Type")).startswith("text/html"):
                return None
            if (status := _status(reply.meta)).st_size > most:
                raise StoreError(f"the server of {url} ignores requests for a range; download the file first")
            return memoryview(reply.bytes()), status

        url = self._service.url_of(key)
        if (found := self._patiently("read", key, get)) is None:
            raise DeniedError(
                f"cannot read {url}: the server answers with a web page; give the address of the file itself"
            )
        return found

    def _writer(self, *, is_bulk: bool) -> Any:
        if self.bucket.is_web:
            raise RequestError(f"{self.bucket} can only be read")
        return self._bulk_client if is_bulk else self._client

    @cached_property
    def _client(self) -> Any:
        return self._connect({"read_timeout": timedelta(seconds=30)}, {"max_retries": 0})

    @cached_property
    def _bulk_client(self) -> Any:
        """A reply comes only after a long upload or copy. Just the library can repeat one part of an upload."""
        return self._connect({}, {"max_retries": 30, "retry_timeout": timedelta(seconds=60)})

    def _connect(self, options: dict[str, Any], retries: dict[str, Any]) -> Any:
        options |= {"allow_http": True, "timeout": timedelta(minutes=15), "user_agent": f"tilepipe/{__version__}"}
        options |= {"pool_max_idle_per_host": "128"}
        with contextlib.suppress(obstore.exceptions.BaseError):  # which may quote a key
            return self._service.connect(client_options=options, retry_config=retries)
        raise AccessError(f"the settings for {self.bucket} are not valid; {self._service.remedy}")


def store_of(bucket: Bucket) -> ObjectStore:
    _first_process[:] = _first_process or [os.getpid()]
    if _first_process != [os.getpid()]:
        raise RequestError(f"{bucket} cannot be reached from a fork of a process that has used URLs; use spawn")
    settings = tuple(each for each in os.environ.items() if each[0].startswith(_SETTINGS))
    with _opening:
        return _opened(bucket, bucket.signing, settings)


@lru_cache(maxsize=32)
def _opened(bucket: Bucket, signing: Signing, settings: object) -> ObjectStore:
    return ObjectStore(bucket)


def _status(meta: Any) -> Status:
    """A web server may have no ETags. Azure lists them without quotes."""
    time = meta["last_modified"].timestamp()
    return Status(meta["size"], time, (meta["e_tag"] or f"at {time:.0f}").strip('"'), meta["version"])
