"""Where an array's chunks lie in its files, for the arrays whose codecs are ordinary."""

import math
import os
import uuid
from pathlib import Path
from typing import Any, NamedTuple

import google_crc32c
import numpy as np
from numpy.typing import NDArray

from tilepipe.formats.stored_chunks import ABSENT, UNUSUAL, Encoding, StoredChunks
from tilepipe.formats.zarr.archive import archive_of
from tilepipe.formats.zarr.chunks import Naming, mended, stated_naming
from tilepipe.formats.zarr.nodes import Node
from tilepipe.geometry.regions import Grid, Region, Shape
from tilepipe.storage import byte_cache
from tilepipe.storage.lanes import in_lanes
from tilepipe.storage.ranges import Pinned
from tilepipe.storage.urls import Location, Url

_LEAST_FILE_PIXELS = 2**17
_CRC_BYTES = 4

# With the offset and the length of each of its chunks, or one word for them all.
_File = tuple[str | Pinned | bytes, NDArray[np.int64]]


class ChunkFiles(NamedTuple):
    folder: Location
    naming: Naming
    encoding: Encoding
    per_shard: Shape | None  # chunks along each axis
    has_index_first: bool = False
    opening: str = ""  # so that nothing fetched is kept from an earlier one

    @classmethod
    def of(cls, node: Node, array: Any, *, as_stated: bool = False) -> "ChunkFiles | None":
        document, dtype, per_shard, sharding = mended(node, as_stated), array.dtype, None, {}
        if archive_of(node.folder) or dtype.kind not in "iuf" or document.get("storage_transformers"):
            return None
        if node.zarr_format == 2:
            is_plain = document["order"] == "C" and not document.get("filters")
            codecs = [(each["id"], each) for each in [document.get("compressor")] if each]
        else:
            codecs = _named(document["codecs"])
            if [name for name, _ in codecs] == ["sharding_indexed"]:
                sharding = codecs[0][1]
                codecs = _named(sharding["codecs"])
                per_shard = tuple(shard // chunk for shard, chunk in zip(array.shards, array.chunks, strict=True))
            (first, settings), *codecs = codecs
            index = [(name, each.get("endian", "little")) for name, each in _named(sharding.get("index_codecs", []))]
            is_plain = first == "bytes" and index in ([], [("bytes", "little"), ("crc32c", "little")])
            dtype = dtype.newbyteorder(">" if settings.get("endian") == "big" else "<")
        name, settings = codecs[0] if codecs else ("none", {})
        is_known = name in ("none", "zstd", "gzip", "zlib") or (name == "blosc" and _is_ordinary_blosc(settings))
        if not is_plain or not is_known or len(codecs) > 1:
            return None
        is_small = math.prod(array.shards or array.chunks) < _LEAST_FILE_PIXELS
        encoding, naming = Encoding(name, tuple(array.chunks), dtype, has_small_files=is_small), stated_naming(document)
        return cls(
            node.folder, naming, encoding, per_shard, sharding.get("index_location") == "start", uuid.uuid4().hex
        )

    def stored_chunks(self, region: Region) -> StoredChunks:
        touched, per_file = self.encoding.touched_by(region), self.per_shard or (1,) * len(region.start)
        paths, table = list[str | Pinned | bytes](), np.empty((*touched.shape, 3), np.int64)
        indices = list(Grid(touched.stop, per_file).touched_by(touched))
        keys = [self.naming.key(list(map(str, index))) for index in indices]
        for index, (path, ranges) in zip(indices, self._files(keys), strict=True):
            paths.append(path)
            held = Region.at([number * count for number, count in zip(index, per_file, strict=True)], per_file)
            part = held.intersect(touched)
            rows = table[part.relative_to(touched.start).slices]
            rows[..., 0] = len(paths) - 1
            rows[..., 1:] = ranges[part.relative_to(held.start).slices] if ranges.ndim > 1 else ranges
        sizes = np.full(touched.size, Region.whole(self.encoding.chunk_shape).size * self.encoding.dtype.itemsize)
        files, offsets, lengths = table.reshape(-1, 3).T
        return StoredChunks(paths, files, offsets, lengths, sizes)

    def _files(self, keys: list[str]) -> list[_File]:
        if not isinstance(folder := self.folder, Url):
            return [self._on_disk(f"{folder}/{key}") for key in keys]
        return byte_cache.kept(
            [(self.opening, folder / key) for key in keys],
            lambda lacking: in_lanes(self._at_url, [url for _, url in lacking]),
        )

    def _on_disk(self, path: str) -> _File:
        try:
            if self.per_shard is None:
                return path, np.array([0, Path(path).stat().st_size or UNUSUAL])
            with Path(path).open("rb", buffering=0) as file:
                size = os.fstat(file.fileno()).st_size
                index = os.pread(
                    file.fileno(), self._index_bytes, 0 if self.has_index_first else size - self._index_bytes
                )
        except OSError as error:
            return path, np.array(ABSENT if isinstance(error, FileNotFoundError) else UNUSUAL)
        return path, self._ranges(index, size)

    def _at_url(self, url: Url) -> tuple[_File, int]:
        """With the memory that it takes. A shard's chunks are then read from the version that its index is of."""
        span = (
            () if self.per_shard is None else (0, self._index_bytes) if self.has_index_first else (-self._index_bytes,)
        )
        try:
            content, status = url.store.get(url.key, *span)
        except FileNotFoundError:
            return (b"", np.array(ABSENT)), 0
        if self.per_shard is None:
            return (bytes(content), np.array([0, len(content) or UNUSUAL])), len(content)
        pinned = Pinned(url.bucket, url.key, status.st_size, status.tag)
        return (pinned, self._ranges(bytes(content), status.st_size)), len(content)

    @property
    def _index_bytes(self) -> int:
        return 16 * math.prod(self.per_shard or ()) + _CRC_BYTES

    def _ranges(self, index: bytes, size: int) -> NDArray[np.int64]:
        assert self.per_shard is not None
        checksum = google_crc32c.value(index[:-_CRC_BYTES]).to_bytes(_CRC_BYTES, "little")
        if len(index) != self._index_bytes or checksum != index[-_CRC_BYTES:]:
            return np.array(UNUSUAL)
        ranges = np.frombuffer(index[:-_CRC_BYTES], "<i8").reshape(*self.per_shard, 2)
        offsets, lengths = ranges[..., :1], ranges[..., 1:]
        is_inside = (offsets >= 0) & (lengths > 0) & (lengths <= size - offsets)
        return np.where(is_inside, ranges, np.where((offsets == -1) & (lengths == -1), ABSENT, UNUSUAL))


def _named(codecs: list[Any]) -> list[tuple[str, dict[str, Any]]]:
    return [(each, {}) if isinstance(each, str) else (each["name"], each.get("configuration") or {}) for each in codecs]


def _is_ordinary_blosc(settings: dict[str, Any]) -> bool:
    is_by_bytes = settings.get("shuffle") in (0, 1, "noshuffle", "shuffle")
    return is_by_bytes and settings.get("cname") in ("zstd", "lz4", "lz4hc")
