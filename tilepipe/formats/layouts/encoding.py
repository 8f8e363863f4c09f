"""What is done to a tile's pixels on their way to storage, and the host's way to do it."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import imagecodecs
import numpy as np
import xxhash
from numpy.typing import NDArray

from tilepipe.compression import Codec
from tilepipe.formats.layouts.pyramid import halved
from tilepipe.formats.layouts.stored_array import StoredArray
from tilepipe.geometry.regions import Grid, Shape, ceil_div, round_up
from tilepipe.values import Number

# A NumPy array for the host's encoder, and a CuPy array for the device's.
Pixels = Any

# Small chunks are gathered this many bytes at a time, which stay in the cache until they are encoded.
_GATHERED_BYTES = 2**18

_buffers = threading.local()


class EncodedChunks(NamedTuple):
    """Of the grid ceil(pixels.shape / array.chunk), in row-major order."""

    data: NDArray[np.uint8]  # valid until the thread's next `encode`
    starts: NDArray[np.int64]
    lengths: NDArray[np.int64]  # 0 for a chunk that is left out


class TileEncoder(Protocol):
    """Works where the pixels are."""

    def contiguous(self, pixels: Pixels, dtype: np.dtype[Any]) -> Pixels:
        """In C order and cast; no copy if it is so already."""

    def checksum(self, parts: Sequence[Pixels]) -> str:
        """Of contiguous parts, as `checksum_of` gives it."""

    def encode(self, array: StoredArray, pixels: Pixels) -> EncodedChunks:
        """`pixels` are contiguous and of the array's type. Chunks that reach past them are padded with the fill value.

        A chunk whose pixels all have the fill value's very bits is left out. If that is None, none is, and 0 pads.
        """

    def halved(self, pixels: Pixels, axes: Sequence[int], nodata: Number | None, *, is_categorical: bool) -> Pixels:
        """As `pyramid.halved` gives it, bit for bit. `pixels` need not be contiguous."""


def checksum_of(parts: Iterable[NDArray[Any]]) -> str:
    """XXH3-64 of the little-endian pixels, followed by their mask's if there is one."""
    digest = xxhash.xxh3_64()
    for part in parts:
        digest.update(np.ascontiguousarray(part, part.dtype.newbyteorder("<")).data)
    return digest.hexdigest()


class HostEncoder:
    def checksum(self, parts: Sequence[Pixels]) -> str:
        return checksum_of(parts)

    def halved(self, pixels: Pixels, axes: Sequence[int], nodata: Number | None, *, is_categorical: bool) -> Pixels:
        return halved(pixels, axes, nodata, is_categorical=is_categorical)

    def contiguous(self, pixels: Pixels, dtype: np.dtype[Any]) -> Pixels:
        return np.ascontiguousarray(pixels, dtype)

    def encode(self, array: StoredArray, pixels: Pixels) -> EncodedChunks:
        bits, size = f"u{array.dtype.itemsize}", math.prod(array.chunk) * array.dtype.itemsize
        fill = np.array(0 if array.fill is None else array.fill, array.dtype).view(bits)
        compress, lengths, end = _compressor(array.codec), list[int](), 0
        # No codec makes more of a chunk. Given no more room than its header needs, blosc copies what would grow.
        most = size + (16 if array.codec.name.startswith("blosc") else size // 128 + 128)
        most += size // 2 * (array.codec.name == "lzw")
        data = _buffer("encoded", len(Grid(pixels.shape, array.chunk)) * most).data
        for chunks in _gathered(pixels.view(bits), array.chunk, fill):
            is_blank = (chunks[:, 0] == fill) & (array.fill is not None)
            if is_blank.any():
                is_blank = (chunks == fill).all(axis=1)
            if array.is_differenced:
                chunks = _differenced(chunks, array)
            elif array.is_packed:
                chunks = np.packbits(chunks, axis=1)
            for chunk, is_left_out in zip(chunks, is_blank.tolist(), strict=True):
                lengths.append(0 if is_left_out else len(compress(chunk, out=data[end : end + most])))
                end += lengths[-1]
        sizes = np.array(lengths, np.int64)
        return EncodedChunks(np.frombuffer(data[:end], np.uint8), np.cumsum(sizes) - sizes, sizes)


HOST_ENCODER: TileEncoder = HostEncoder()


def _gathered(pixels: NDArray[Any], chunk: Shape, fill: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """The chunks in row-major order, a few at a time, each as a row of little-endian pixels."""
    room, group = _GATHERED_BYTES // (math.prod(chunk) * pixels.itemsize), list(chunk)
    for axis in reversed(range(pixels.ndim)):
        count = ceil_div(pixels.shape[axis], chunk[axis])
        group[axis] *= max(1, min(room, count))
        room //= count
    rows = _buffer("gathered", math.prod(group) * pixels.itemsize).view(pixels.dtype.newbyteorder("<"))
    order = [*range(0, 2 * pixels.ndim, 2), *range(1, 2 * pixels.ndim, 2)]
    for region in Grid(pixels.shape, tuple(group)):
        part = pixels[region.slices]
        if (whole := tuple(map(round_up, part.shape, chunk))) != part.shape:
            padded = np.full(whole, fill)
            padded[tuple(map(slice, part.shape))] = part
            part = padded
        split = [each for length, side in zip(whole, chunk, strict=True) for each in (length // side, side)]
        chunks = part.reshape(split).transpose(order)
        rows[: part.size].reshape(chunks.shape)[...] = chunks
        yield rows[: part.size].reshape(-1, math.prod(chunk))


def _differenced(chunks: NDArray[Any], array: StoredArray) -> NDArray[Any]:
    row, pixel = math.prod(array.chunk[array.x_axis :]), math.prod(array.chunk[array.x_axis + 1 :])
    values, result = chunks.reshape(-1), _buffer("differenced", chunks.nbytes).view(chunks.dtype)
    np.subtract(values[pixel:], values[:-pixel], out=result[pixel:])
    result.reshape(-1, row)[:, :pixel] = values.reshape(-1, row)[:, :pixel]
    return result.reshape(chunks.shape)


def _compressor(codec: Codec) -> Callable[..., Any]:
    """Each releases the GIL, and returns the part of `out` that it has filled."""
    kind, _, inner = codec.name.partition("-")
    if kind == "blosc":
        # It shuffles by the size of the array's items, whatever `typesize` says.
        return partial(imagecodecs.blosc_encode, level=codec.level, compressor=inner, shuffle=1, numthreads=1)
    if kind == "lzw":
        return imagecodecs.lzw_encode
    return _copied if kind == "none" else partial(getattr(imagecodecs, f"{kind}_encode"), level=codec.level)


def _copied(chunk: NDArray[Any], out: memoryview) -> memoryview:
    np.frombuffer(out, chunk.dtype, len(chunk))[:] = chunk
    return out[: chunk.nbytes]


def _buffer(name: str, size: int) -> NDArray[np.uint8]:
    """The thread's own, so that the system need not clear its pages for every tile."""
    if len(getattr(_buffers, name, ())) < size:
        setattr(_buffers, name, np.empty(size, np.uint8))
    return np.asarray(getattr(_buffers, name)[:size])
