"""A source's chunks as they are stored, for a decoder other than its own."""

import contextlib
import itertools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilepipe.geometry.regions import Region, Shape, ceil_div
from tilepipe.storage.ranges import Pinned, fetch, read_scattered

# In place of a length: the chunk was never written; or only the source's own `read` can tell what it holds.
ABSENT, UNUSUAL = 0, -1
# A stream that ends in so many zeros may have lost its end.
BLANK_END = 6


class Encoding(NamedTuple):
    codec: str  # none, lzw, zlib, gzip, zstd or blosc
    chunk_shape: Shape  # as it decodes, in C order
    dtype: np.dtype[Any]  # in the stored byte order
    predictor: int = 1  # TIFF's
    lines: Shape = ()  # the predictor's rows, width and samples
    near_nodata: float | None = None  # the floats that GDAL takes for this are to become it
    has_small_files: bool = False  # opening them all takes one interpreter longer than many cores take to decode

    def touched_by(self, region: Region) -> Region:
        """In the grid of chunks."""
        first = tuple(start // side for start, side in zip(region.start, self.chunk_shape, strict=True))
        return Region(first, tuple(map(ceil_div, region.stop, self.chunk_shape)))


class StoredChunks(NamedTuple):
    """Those that a region touches, in row-major order."""

    paths: list[str | Pinned | bytes]  # files, objects, or the objects that had to be fetched to learn their size
    files: NDArray[np.int64]  # places in `paths`
    offsets: NDArray[np.int64]
    lengths: NDArray[np.int64]
    sizes: NDArray[np.int64]  # once decoded: a TIFF's last strip is short

    @classmethod
    def joined(cls, parts: list["StoredChunks"]) -> "StoredChunks":
        firsts = itertools.accumulate((len(part.paths) for part in parts), initial=0)
        parts = [part._replace(files=part.files + first) for part, first in zip(parts, firsts, strict=False)]
        paths, *columns = zip(*parts, strict=True)
        return cls(list(itertools.chain(*paths)), *map(np.concatenate, columns))

    def read_into(
        self, numbers: NDArray[np.int64], buffer: NDArray[np.uint8], starts: NDArray[np.int64]
    ) -> NDArray[Any]:
        """Puts the chunks of these `numbers` at `starts`, and gives whether each came."""
        is_read, view = np.zeros(len(numbers), bool), buffer.data
        order = np.lexsort((self.offsets[numbers], self.files[numbers]))
        files, offsets, lengths = (each[numbers][order].tolist() for each in (self.files, self.offsets, self.lengths))
        targets = [view[start : start + length] for start, length in zip(starts[order].tolist(), lengths, strict=True)]
        edges = [0, *(np.flatnonzero(np.diff(files)) + 1).tolist(), len(files)]
        if not all(isinstance(self.paths[files[first]], str) for first in edges[:-1]):
            for number, target, content in zip(order, targets, self.fetched(numbers[order]), strict=True):
                target[: len(content)], is_read[number] = content, len(content) == len(target)
            return is_read
        for first, stop in itertools.pairwise(edges):
            # The source's own `read` will meet the error again, and name it.
            with contextlib.suppress(OSError), Path(str(self.paths[files[first]])).open("rb", buffering=0) as file:
                is_read[order[first:stop]] = read_scattered(file.fileno(), offsets[first:stop], targets[first:stop])
        return is_read

    def fetched(self, numbers: NDArray[np.int64]) -> list[bytes]:
        """For those at a URL, of however many objects, with all their requests under way at once."""
        columns = (each[numbers].tolist() for each in (self.files, self.offsets, self.lengths))
        wanted = [(self.paths[file], offset, length) for file, offset, length in zip(*columns, strict=True)]
        ranges = iter(fetch([(path, offset, length) for path, offset, length in wanted if isinstance(path, Pinned)]))
        return [path if isinstance(path, bytes) else next(ranges) for path, _, _ in wanted]
