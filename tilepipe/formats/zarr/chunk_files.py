"""Where an array's chunks lie in its files, for the arrays whose codecs are ordinary."""

import math
import os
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

_LEAST_FILE_PIXELS = 2**17
_CRC_BYTES = 4


class ChunkFiles(NamedTuple):
    folder: Path
    naming: Naming
    encoding: Encoding
    per_shard: Shape | None  # chunks along each axis
    has_index_first: bool = False

    @classmethod
    def of(cls, node: Node, array: Any) -> "ChunkFiles | None":
        document, dtype, per_shard, sharding = mended(node, as_stated=False), array.dtype, None, {}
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
        return cls(node.folder, naming, encoding, per_shard, sharding.get("index_location") == "start")

    def stored_chunks(self, region: Region) -> StoredChunks:
        touched, per_file = self.encoding.touched_by(region), self.per_shard or (1,) * len(region.start)
        paths, table = list[str](), np.empty((*touched.shape, 3), np.int64)
        for index in Grid(touched.stop, per_file).touched_by(touched):
            paths.append(f"{self.folder}/{self.naming.key(list(map(str, index)))}")
            held = Region.at([number * count for number, count in zip(index, per_file, strict=True)], per_file)
            part = held.intersect(touched)
            rows = table[part.relative_to(touched.start).slices]
            rows[..., 0] = len(paths) - 1
            try:
                rows[..., 1:] = self._ranges(paths[-1])[part.relative_to(held.start).slices if self.per_shard else ...]
            except FileNotFoundError:
                rows[..., 1:] = ABSENT
            except (OSError, ValueError):
                rows[..., 1:] = UNUSUAL
        sizes = np.full(touched.size, Region.whole(self.encoding.chunk_shape).size * self.encoding.dtype.itemsize)
        files, offsets, lengths = table.reshape(-1, 3).T
        return StoredChunks(paths, files, offsets, lengths, sizes)

    def _ranges(self, path: str) -> NDArray[np.int64]:
        """The offset and the length of each of a file's chunks."""
        if self.per_shard is None:
            return np.array([0, Path(path).stat().st_size or UNUSUAL])
        index_bytes = 16 * Region.whole(self.per_shard).size + _CRC_BYTES
        with Path(path).open("rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            index = os.pread(file.fileno(), index_bytes, 0 if self.has_index_first else size - index_bytes)
        if google_crc32c.value(index[:-_CRC_BYTES]) != int.from_bytes(index[-_CRC_BYTES:], "little"):
            raise ValueError
        ranges = np.frombuffer(index[:-_CRC_BYTES], "<i8").reshape(*self.per_shard, 2)
        offsets, lengths = ranges[..., :1], ranges[..., 1:]
        is_inside = (offsets >= 0) & (lengths > 0) & (lengths <= size - offsets)
        return np.where(is_inside, ranges, np.where((offsets == -1) & (lengths == -1), ABSENT, UNUSUAL))


def _named(codecs: list[Any]) -> list[tuple[str, dict[str, Any]]]:
    return [(each, {}) if isinstance(each, str) else (each["name"], each.get("configuration") or {}) for each in codecs]


def _is_ordinary_blosc(settings: dict[str, Any]) -> bool:
    is_by_bytes = settings.get("shuffle") in (0, 1, "noshuffle", "shuffle")
    return is_by_bytes and settings.get("cname") in ("zstd", "lz4", "lz4hc")
