"""The private tag in which a TIFF output has its record and its manifest, as JSON. With several images, it lists them.

Its `seal` is three numbers of 16 hexadecimal digits: the file's size, the length of all that precedes the pixels, and
the XXH3-64 of those bytes with a seal of zeros.
"""

import json
import re
import struct
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import xxhash

from tilepipe.storage.atomic_files import without_nan
from tilepipe.storage.paths import is_tiff
from tilepipe.storage.retries import retried
from tilepipe.storage.urls import Location

TAG = 65280  # in the range that TIFF leaves to private use
_UNSEALED = b"0" * 48
_START = b'{"seal": "'


class Seal(NamedTuple):
    size: int
    head_size: int
    checksum: int

    def __bytes__(self) -> bytes:
        return b"%016x%016x%016x" % self


def tag_value(content: Mapping[str, Any]) -> bytes:
    return json.dumps({"seal": _UNSEALED.decode(), **without_nan(content)}, allow_nan=False).encode()


def sealed(head: bytes, value: bytes, size: int) -> bytes:
    """`head` is all that precedes the pixels, with the tag's `value` in it."""
    seal = bytes(Seal(size, len(head), xxhash.xxh3_64_intdigest(head)))
    return head.replace(value, value.replace(_UNSEALED, seal, 1), 1)


def read_tag(path: Location) -> dict[str, Any]:
    """Not to be changed. Empty for a file that has none. It needs only the tag's entry, whatever else is damaged."""
    try:
        content = _decoded(retried(lambda: _value_in(path))) if is_tiff(path) else None
    except (ValueError, RecursionError, struct.error):
        return {}
    return content if isinstance(content, dict) else {}


def seal_of(path: Location) -> Seal | None:
    found = re.fullmatch("([0-9a-f]{16})" * 3, str(read_tag(path).get("seal")))
    return None if found is None else Seal(*(int(each, 16) for each in found.groups()))


def is_edited(path: Location) -> bool:
    """Programs that change a TIFF in place add their version of its directory at the end."""
    return (seal := seal_of(path)) is not None and path.stat().st_size > seal.size


def has_whole_head(path: Location) -> bool:
    if (seal := seal_of(path)) is None or not seal.head_size <= path.stat().st_size:
        return False
    with path.open("rb") as file:
        head = file.read(seal.head_size).replace(_START + bytes(seal), _START + _UNSEALED, 1)
    return xxhash.xxh3_64_intdigest(head) == seal.checksum


@lru_cache(maxsize=2)
def _decoded(value: bytes) -> Any:
    """Each image of a file asks for it."""
    return json.loads(value.rstrip(b"\0"))


def _value_in(path: Location) -> bytes:
    with path.open("rb") as file:
        header, size = file.read(16), path.stat().st_size
        first, count, entry = ("<8xQ", "<Q", "<H2xQQ") if header[2:3] == b"+" else ("<4xI", "<H", "<H2xII")
        if header[:2] != b"II" or (start := struct.unpack_from(first, header)[0]) > size:
            return b""
        file.seek(start)
        (entries,) = struct.unpack(count, file.read(struct.calcsize(count)))
        for _ in range(min(entries, 2**16)):
            code, length, offset = struct.unpack(entry, file.read(struct.calcsize(entry)))
            if code == TAG and offset + length <= size:
                file.seek(offset)
                return file.read(length)
    return b""
