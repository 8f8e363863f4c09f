"""Reads the pixels of one of our own arrays, which may have no metadata yet."""

import contextlib
import io
import math
import os
from collections.abc import Iterator
from functools import partial
from typing import Any, BinaryIO

import google_crc32c
import imagecodecs
import numpy as np
from numpy.typing import NDArray

from tilepipe.compression import Codec
from tilepipe.errors import InputChangedError, RunError, first_line
from tilepipe.formats.layouts.stored_array import LEFT_OUT, StoredArray
from tilepipe.geometry.regions import Grid, Region, Shape
from tilepipe.storage.lanes import in_lanes
from tilepipe.storage.ranges import Pinned, fetch
from tilepipe.storage.retries import retried
from tilepipe.storage.urls import Location, Url


def read_back(folder: Location, array: StoredArray, region: Region) -> NDArray[Any]:
    try:
        return retried(partial(_read, folder, array, region))
    except (ValueError, RuntimeError, OSError, InputChangedError) as error:
        raise RunError(f"cannot read back {folder / array.path}: {first_line(error)}") from error


def _read(folder: Location, array: StoredArray, region: Region) -> NDArray[Any]:
    pixels = np.full(region.shape, 0 if array.fill is None else array.fill, array.dtype)
    chunk = np.empty(array.chunk, array.dtype.newbyteorder("<"))
    for index, data in _stored_chunks(folder, array, region):
        _decode_chunk(array, data, chunk)
        into, taken = [], []
        for position, side, start, stop in zip(index, array.chunk, region.start, region.stop, strict=True):
            first, last = max(start, origin := position * side), min(stop, origin + side)
            into.append(slice(first - start, last - start))
            taken.append(slice(first - origin, last - origin))
        pixels[tuple(into)] = chunk[tuple(taken)]
    return pixels


def _stored_chunks(folder: Location, array: StoredArray, region: Region) -> Iterator[tuple[Shape, bytes]]:
    """Those that `region` touches, each with its index in the whole array."""
    files = zip(array.files.touched_by(region), array.keys(region), strict=True)
    if isinstance(folder, Url):
        for chunks in in_lanes(lambda each: _fetched(folder / each[1], array, each[0], region), files):
            yield from chunks
        return
    for place, key in files:
        with contextlib.suppress(FileNotFoundError), (folder / key).open("rb") as file:
            if not array.is_sharded:
                yield place, file.read()
                continue
            for index, start, length in _entries(file, array, place, region):
                file.seek(start)
                yield index, file.read(length)


def _fetched(url: Url, array: StoredArray, place: Shape, region: Region) -> list[tuple[Shape, bytes]]:
    held = array.files.region(place)
    is_whole = not array.is_sharded or held.intersect(region) == held
    try:
        content, status = url.store.get(url.key, 0 if is_whole else -_index_bytes(_counts(array)) - 4)
    except FileNotFoundError:
        return []
    if not array.is_sharded:
        return [(place, bytes(content))]
    entries = _entries(io.BytesIO(content[-_index_bytes(_counts(array)) - 4 :]), array, place, region)
    if is_whole:
        return [(index, bytes(content[start : start + length])) for index, start, length in entries]
    pinned = Pinned(url.bucket, url.key, status.st_size, status.tag)
    found = fetch([(pinned, start, length) for _, start, length in entries])
    return [(entry[0], data) for entry, data in zip(entries, found, strict=True)]


def _entries(shard: BinaryIO, array: StoredArray, place: Shape, region: Region) -> list[tuple[Shape, int, int]]:
    """The index, the start and the length of each stored chunk that `region` touches."""
    table = shard_index(shard, counts := _counts(array))
    indices = Grid(array.shape, array.chunk).touched_by(array.files.region(place).intersect(region))
    entries = ((index, table[tuple(map(int.__mod__, index, counts))].tolist()) for index in indices)
    return [(index, start, length) for index, (start, length) in entries if start != LEFT_OUT]


def _counts(array: StoredArray) -> Shape:
    return Grid(array.tile_shape, array.chunk).counts


def _index_bytes(counts: Shape) -> int:
    return 16 * math.prod(counts)


def shard_index(file: BinaryIO, counts: Shape) -> NDArray[Any]:
    size = _index_bytes(counts)
    file.seek(max(0, file.seek(0, os.SEEK_END) - size - 4))
    index = file.read(size)
    if file.read() != google_crc32c.value(index).to_bytes(4, "little"):
        raise ValueError("a shard's index is damaged")
    return np.frombuffer(index, "<u8").reshape(*counts, 2)


def _decode_chunk(array: StoredArray, data: bytes, chunk: NDArray[Any]) -> None:
    if array.is_packed:
        _decode(array.codec, data, (bits := np.empty(chunk.size // 8, np.uint8)).data)
        chunk[...] = np.unpackbits(bits).reshape(chunk.shape) * np.uint8(255)
        return
    _decode(array.codec, data, chunk.data.cast("B"))
    if array.is_differenced:
        imagecodecs.delta_decode(chunk, axis=array.x_axis, out=chunk)


def _decode(codec: Codec, data: bytes, out: memoryview) -> None:
    kind = codec.name.partition("-")[0]
    # Blosc believes its header, and would read past the end of a chunk that is cut short.
    if kind == "blosc" and (len(data) < 16 or int.from_bytes(data[12:16], "little") != len(data)):
        raise ValueError("a chunk is damaged")
    if kind == "none":
        out[: len(data)] = decoded = data
    else:
        decoded = getattr(imagecodecs, f"{kind}_decode")(data, out=out, **{"numthreads": 1} if kind == "blosc" else {})
    if len(decoded) != len(out):
        raise ValueError("a chunk is damaged")
