"""Reads a row of a TIFF's tiles with one system call, into buffers that the thread keeps.

Tile by tile, each read, decoding and copy allocates memory and takes the interpreter's lock again. On 16 threads that
costs several times as much as the work itself.
"""

import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from tilepipe.formats.tiff.stream_ends import SHORT_BLANK, lacks_lzw_end
from tilepipe.geometry.regions import Shape
from tilepipe.storage.ranges import File, read_scattered

# Of each of a thread's two buffers.
MOST_ROW_BYTES = 6 * 2**20
_DIFFERENCES = 2
# By TIFF's code. Each decodes into a buffer that it is given.
_DECODERS: dict[int, Callable[..., Any] | None] = {
    1: None,
    5: imagecodecs.lzw_decode,
    8: imagecodecs.deflate_decode,
    32946: imagecodecs.deflate_decode,
    50000: imagecodecs.zstd_decode,
}
# zstd decodes frames that follow one another in one call. This one comes after each tile, to show where that ended.
_FENCE = os.urandom(64)
_ENCODED_FENCE = bytes(imagecodecs.zstd_encode(_FENCE))

_threads = threading.local()


class TileRows(NamedTuple):
    tile: Shape  # y, x, samples
    dtype: np.dtype[Any]  # in the file's byte order
    compression: int
    has_differences: bool

    @classmethod
    def of(cls, page: Any) -> "TileRows | None":
        """None for a page that is not so simple."""
        dtype = np.dtype(page.dtype).newbyteorder(page.parent.byteorder)
        is_plain = page.bitspersample == 8 * dtype.itemsize and page.fillorder == 1 and not page.is_subsampled
        has_differences = page.predictor == _DIFFERENCES and dtype.kind in "iu" and page.compression != 1
        if not (page.is_tiled and page.tiledepth == 1 and is_plain and page.compression in _DECODERS):
            return None
        rows = cls((page.tilelength, page.tilewidth, page.shaped[4]), dtype, int(page.compression), has_differences)
        return rows if (page.predictor == 1 or has_differences) and rows.most_tiles > 1 else None

    @property
    def most_tiles(self) -> int:
        return MOST_ROW_BYTES // self._tile_bytes

    def read(self, file: File, offsets: list[int], lengths: list[int], lines: slice) -> NDArray[Any] | None:
        """With the axes (tile, y, x, sample), until the thread's next call. None if anything is out of the ordinary."""
        size, decode = self._tile_bytes, _DECODERS[self.compression]
        if not all(offsets) or not all(0 < each <= 2 * size if decode else each == size for each in lengths):
            return None
        if decode is None:
            line_bytes = size // self.tile[0]
            offsets = [offset + lines.start * line_bytes for offset in offsets]
            size, lines = (lines.stop - lines.start) * line_bytes, slice(None)
        step = size + len(_FENCE)
        decoded = _buffer("decoded", step * len(offsets))
        if decode is None:
            is_read = read_scattered(file, offsets, [decoded[at : at + size] for at in range(0, len(decoded), step)])
        else:
            is_read = _decode_all(file, offsets, lengths, decode, decoded)
        if not is_read:
            return None
        rows = np.frombuffer(decoded, np.uint8).reshape(-1, step)[:, :size]
        tiles = rows.view(self.dtype).reshape(len(offsets), -1, *self.tile[1:])
        if self.has_differences:
            tiles = tiles if self.dtype.isnative else tiles.byteswap(inplace=True).view(self.dtype.newbyteorder("="))
            imagecodecs.delta_decode(tiles, axis=-2, out=tiles)
        return tiles[:, lines]

    @property
    def _tile_bytes(self) -> int:
        return self.tile[0] * self.tile[1] * self.tile[2] * self.dtype.itemsize


def lay_side_by_side(tiles: NDArray[Any], first_column: int, out: NDArray[Any]) -> None:
    """`out` has the axes (y, x, sample), and begins at `first_column` of the first tile."""
    width = tiles.shape[2]
    head = min(width - first_column, out.shape[1])
    whole, tail = divmod(out.shape[1] - head, width)
    out[:, :head] = tiles[0, :, first_column : first_column + head]
    middle = out[:, head : head + whole * width].reshape(len(out), whole, width, out.shape[2], copy=False)
    middle[...] = tiles[1 : 1 + whole].swapaxes(0, 1)
    if tail:
        out[:, -tail:] = tiles[1 + whole, :, :tail]


def _decode_all(
    file: File, offsets: list[int], lengths: list[int], decode: Callable[..., Any], decoded: memoryview
) -> bool:
    encoded, sources, start = _buffer("encoded", sum(lengths) + len(lengths) * len(_ENCODED_FENCE)), [], 0
    for length in lengths:
        sources.append(encoded[start : start + length])
        start += length + len(_ENCODED_FENCE)
        encoded[start - len(_ENCODED_FENCE) : start] = _ENCODED_FENCE
    if not read_scattered(file, offsets, sources):
        return False
    if any(each[-len(SHORT_BLANK) :] == SHORT_BLANK for each in sources):
        return False  # it may have lost its end
    if decode is imagecodecs.lzw_decode and any(map(lacks_lzw_end, sources)):
        return False
    step = len(decoded) // len(sources)
    size, starts = step - len(_FENCE), range(0, len(decoded), step)
    try:
        if decode is imagecodecs.zstd_decode:
            is_full = len(decode(encoded, out=decoded)) == len(decoded)
            return is_full and all(decoded[at + size : at + step] == _FENCE for at in starts)
        return all(
            len(decode(each, out=decoded[at : at + size])) == size for each, at in zip(sources, starts, strict=True)
        )
    except (ValueError, RuntimeError):
        return False


def _buffer(name: str, size: int) -> memoryview:
    if len(kept := vars(_threads).get(name, b"")) < size:
        kept = vars(_threads)[name] = np.empty(size, np.uint8).data
    return memoryview(kept)[:size]
