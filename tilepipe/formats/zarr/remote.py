"""A Zarr store at a URL, as zarr-python wants it."""

import asyncio
import itertools
from typing import Any

from zarr.abc.store import OffsetByteRequest, RangeByteRequest, Store, SuffixByteRequest

from tilepipe.errors import RequestError
from tilepipe.storage.atomic_files import read_json
from tilepipe.storage.urls import Url


class UrlStore(Store):
    """It is asked only for chunks."""

    supports_writes = supports_deletes = supports_listing = False

    def __init__(self, folder: Url) -> None:
        super().__init__(read_only=True)
        self._folder = folder

    def __eq__(self, other: object) -> bool:
        return other is self

    def _unused(self, *arguments: Any, **options: Any) -> Any:
        raise NotImplementedError

    get_partial_values = exists = set = delete = list = list_prefix = list_dir = _unused

    async def get(self, key: str, prototype: Any = None, byte_range: Any = None) -> Any:
        span: tuple[int, ...] = ()
        if isinstance(byte_range, RangeByteRequest):
            span = byte_range.start, byte_range.end
        elif isinstance(byte_range, OffsetByteRequest):
            span = (byte_range.offset,)
        elif isinstance(byte_range, SuffixByteRequest):
            span = (-byte_range.suffix,)
        try:
            content, _ = await asyncio.to_thread(self._folder.store.get, (self._folder / key).key, *span)
        except FileNotFoundError:
            return None
        return prototype.buffer.from_bytes(content)


def known_children(group: Url) -> list[str]:
    """A web server cannot list them. They may be in consolidated metadata, or be numbered, as bioformats2raw's are."""
    inline = read_json(group / "zarr.json").get("consolidated_metadata") or {}
    numbered = itertools.takewhile(lambda name: (group / name).is_dir(), map(str, itertools.count()))
    if not (listed := inline.get("metadata") or read_json(group / ".zmetadata").get("metadata") or list(numbered)):
        raise RequestError(
            f"{group} is a group with no consolidated metadata, and a web server cannot list it; "
            "name its image with --array"
        )
    return sorted({name.partition("/")[0] for name in listed if not name.startswith(".")})
