"""A local TIFF with the tags of one directory of a file at a URL, and with its sidecars, for GDAL to describe.

GDAL then makes no request and needs no keys. rasterio's openers will not do: through them GDAL reads no world file.
"""

import contextlib
import struct
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from tilepipe.formats.tiff.twins import TYPE_BYTES
from tilepipe.storage.urls import Location, Url

# These point to further directories.
_LEFT_OUT = (330, 34665, 34853)


@contextlib.contextmanager
def stand_in(url: Url, directory: int | None, sidecars: Sequence[Location]) -> Iterator[Path]:
    """It has no pixels. With no `directory`, it is of the first."""
    with tempfile.TemporaryDirectory(prefix="tilepipe-") as folder:
        # A key may be longer than a file's name.
        for sidecar in sidecars:
            Path(folder, f"image{sidecar.name.removeprefix(url.stem)}").write_bytes(sidecar.read_bytes())
        (path := Path(folder, f"image{url.suffix}")).write_bytes(_tags_alone(url, directory))
        yield path


def _tags_alone(url: Url, directory: int | None) -> bytes:
    with url.open("rb") as file:
        start, size = file.read(16), url.stat().st_size
        order, (counter, pointer) = "<" if start[:2] == b"II" else ">", "QQ" if b"+" in start[2:4] else "HI"
        count, word = struct.Struct(order + counter), struct.Struct(order + pointer)
        entry = struct.Struct(f"{order}HH{pointer}{word.size}s")
        file.seek(directory or word.unpack_from(start, word.size)[0])
        listed = file.read(count.unpack(file.read(count.size))[0] * entry.size)
        content, entries = bytearray(start[: 2 * word.size]), []
        for code, kind, number, value in entry.iter_unpack(listed):
            if code in _LEFT_OUT or kind not in TYPE_BYTES or (length := number * TYPE_BYTES[kind]) > size:
                continue
            if length > word.size:
                file.seek(word.unpack(value)[0])
                value = word.pack(len(content))
                content += file.read(length).ljust(length + length % 2, b"\0")
            entries.append(entry.pack(code, kind, number, value))
    word.pack_into(content, word.size, len(content))
    return b"".join([content, count.pack(len(entries)), *entries, word.pack(0)])
