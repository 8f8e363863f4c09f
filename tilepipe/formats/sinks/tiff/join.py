"""Writes a TIFF from tiles that are encoded already: first every directory, and then the tiles as they are."""

import contextlib
import itertools
import os
import shutil
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilepipe.checkpoint import tiff_tag
from tilepipe.errors import InputChangedError, RunError
from tilepipe.geometry.regions import format_bytes
from tilepipe.storage.lanes import in_lanes
from tilepipe.storage.ranges import Pinned, fetch_once
from tilepipe.storage.stretches import stretch_of
from tilepipe.storage.urls import Location, Url

_ASCII, _LONG, _LONG8 = 2, 4, 16
_TYPES = {"u2": 3, "u4": _LONG, "u8": _LONG8}
PLACES = _TILE_OFFSETS, _TILE_BYTE_COUNTS, _SUB_IFDS = 324, 325, 330
# These can be long, and follow all directories, so that a reader of a URL gets those with its first request.
_BULKY = _TILE_OFFSETS, _TILE_BYTE_COUNTS, tiff_tag.TAG
MOST_CLASSIC_BYTES = 2**32 - 2**25  # which leaves room for programs that edit it
_SIGNATURE_BYTES, _FRAME_BYTES = 4, 4
_STRETCH_BYTES, _STRETCHES_AT_ONCE, LANES = 2**23, 256, min(16, os.cpu_count() or 1)
_MOST_OPEN_FILES, _TILES_AT_ONCE, _FETCHED_BYTES = 8, 2**12, 2**25


class Tag(NamedTuple):
    type: int
    length: int  # in values
    data: bytes

    @classmethod
    def of(cls, values: Any, dtype: str = "u2") -> "Tag":
        array = np.asarray(values, f"<{dtype}")
        return cls(_TYPES[dtype], array.size, array.tobytes())

    @classmethod
    def text(cls, text: bytes) -> "Tag":
        return cls(_ASCII, len(text) + 1, text + b"\0")


class Tiles(NamedTuple):
    """`table` has a row for each: its file's number, its start and its length."""

    files: Sequence[Path | Pinned]
    table: NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Directory:
    tags: Mapping[int, Tag]
    tiles: Tiles
    overviews: Sequence["Directory"] = ()  # as SubIFDs


class Blueprint(NamedTuple):
    chain: Sequence[Directory]
    # Every directory, in the order of the pixels. The tiles of those in one group take turns.
    groups: Sequence[Sequence[Directory]]
    # What GDAL reads of a COG's structure. With it, each tile follows its length, and repeats its last bytes.
    ghost: bytes = b""


def join(blueprint: Blueprint, path: Location, at_the_end: Callable[[], None] = lambda: None) -> None:
    """The signature comes last, so that a file that is not whole is no TIFF. An object appears after `at_the_end`."""
    head, size = _head(blueprint, is_big=False) or _head(blueprint, is_big=True) or (b"", 0)
    for directory in blueprint.chain:
        if tiff_tag.TAG in directory.tags:
            head = tiff_tag.sealed(head, directory.tags[tiff_tag.TAG].data, size)
            break
    if isinstance(path, Url):
        path.upload(size, partial(_parts, head, blueprint, at_the_end))
        return
    path.unlink(missing_ok=True)
    if size > (free := shutil.disk_usage(path.parent).free):
        raise RunError(
            f"joining the tiles takes {format_bytes(size)}, but {path.parent.parent} has {format_bytes(free)} free; "
            "make room, and run again to resume"
        )
    try:
        with path.open("xb") as file:
            file.write(bytes(_SIGNATURE_BYTES) + head[_SIGNATURE_BYTES:])
            file.truncate(size)
            stretches = _stretches(blueprint, len(head), size)
            while some := list(itertools.islice(stretches, _STRETCHES_AT_ONCE)):
                in_lanes(partial(_write_stretch, path, bool(blueprint.ghost)), some, LANES)
            _flush(file)
            file.seek(0)
            file.write(head[:_SIGNATURE_BYTES])
            _flush(file)
    except BaseException:
        path.unlink(missing_ok=True)
        raise


class _Stretch(NamedTuple):
    start: int
    stop: int
    places: list[tuple[Path, int, int]]


def _stretches(blueprint: Blueprint, start: int, size: int) -> Iterator[_Stretch]:
    places, stop = [], start
    for place in (place for group in blueprint.groups for place in _places(group)):
        places.append(place)
        stop += place[2] + 2 * _FRAME_BYTES * bool(blueprint.ghost)
        if stop - start >= _STRETCH_BYTES or len(places) == _TILES_AT_ONCE:
            yield _Stretch(start, stop, places)
            places, start = [], stop
    assert stop == size
    if places:
        yield _Stretch(start, stop, places)


def _write_stretch(path: Path, is_framed: bool, stretch: _Stretch) -> None:
    frame, at = _FRAME_BYTES * is_framed, 0
    with stretch_of(path, stretch.start, stretch.stop) as room, _open_shards() as descriptor_of:
        for shard, start, length in stretch.places:
            tile = room[at + frame : at + frame + length]
            _require_whole(shard, os.preadv(descriptor_of(shard), [tile], start), length)
            if is_framed:
                room[at : at + frame], _, room[at + frame + length : at + 2 * frame + length] = _framed(tile)
            at += length + 2 * frame


def _framed(tile: bytes | memoryview) -> tuple[bytes | memoryview, ...]:
    return len(tile).to_bytes(_FRAME_BYTES, "little"), tile, tile[-_FRAME_BYTES:]


def _parts(head: bytes, blueprint: Blueprint, at_the_end: Callable[[], None]) -> Iterator[bytes]:
    """For a bucket. A plane has few tiles, so those of many directories are fetched together."""
    yield head
    for tiles in _fetched(place for group in blueprint.groups for place in _places(group)):
        yield b"".join(itertools.chain(*map(_framed, tiles)) if blueprint.ghost else tiles)
    at_the_end()


@contextlib.contextmanager
def tile_reader() -> Iterator[Callable[[Path, int, int], bytes]]:
    def read(path: Path, start: int, length: int) -> bytes:
        _require_whole(path, len(tile := os.pread(descriptor_of(path), length, start)), length)
        return tile

    with _open_shards() as descriptor_of:
        yield read


def _require_whole(shard: Path, count: int, length: int) -> None:
    if count != length:
        raise RunError(f"{shard} has been cut short; run again to resume")


@contextlib.contextmanager
def _open_shards() -> Iterator[Callable[[Path], int]]:
    """Keeps the last files open, since a row of tiles runs through a row of shards."""
    descriptors: dict[Path, int] = {}

    def descriptor_of(path: Path) -> int:
        if path not in descriptors:
            if len(descriptors) == _MOST_OPEN_FILES:
                os.close(descriptors.pop(next(iter(descriptors))))
            descriptors[path] = os.open(path, os.O_RDONLY)
        return descriptors[path]

    try:
        yield descriptor_of
    finally:
        for descriptor in descriptors.values():
            os.close(descriptor)


def tiles_of(group: Sequence[Directory], read: Callable[[Path, int, int], bytes]) -> Iterator[bytes]:
    if isinstance(group[0].tiles.files[0], Pinned):
        return itertools.chain.from_iterable(_fetched(_places(group)))
    return itertools.starmap(read, _places(group))


def _places(group: Sequence[Directory]) -> Iterator[tuple[Any, int, int]]:
    for first in range(0, len(group[0].tiles.table), _TILES_AT_ONCE):
        for rows in zip(*(each.tiles.table[first : first + _TILES_AT_ONCE].tolist() for each in group), strict=True):
            for each, (file, start, length) in zip(group, rows, strict=True):
                yield each.tiles.files[file], start, length


def _fetched(places: Iterator[tuple[Pinned, int, int]]) -> Iterator[list[bytes]]:
    while True:
        some, size = [], 0
        for place in places:
            some.append(place)
            if (size := size + place[2]) >= _FETCHED_BYTES:
                break
        if not some:
            return
        try:
            tiles = fetch_once(some)
        except InputChangedError as error:
            raise RunError(f"a tile in {some[0][0].bucket} was changed during the join; run again to resume") from error
        yield tiles


def _flush(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def _head(blueprint: Blueprint, *, is_big: bool) -> tuple[bytes, int] | None:
    """All that precedes the tiles, and the file's size; None if that takes a BigTIFF."""
    start, header, count, word = (16, b"II+\0\x08\0\0\0", "Q", "Q") if is_big else (8, b"II*\0", "H", "I")
    width, entry = struct.calcsize(word), struct.Struct(f"<HH{word}{struct.calcsize(word)}s")
    directories = [each for first in blueprint.chain for each in (first, *first.overviews)]
    tags = {each: _with_room(each, f"u{width}") for each in directories}

    end = first = _even(start + len(blueprint.ghost))
    places, value_places = dict[Directory, int](), dict[tuple[Directory, int], int]()
    for is_bulky in False, True:
        for each in directories:
            if not is_bulky:
                places[each], end = end, end + struct.calcsize(count) + len(tags[each]) * entry.size + width
            for code, tag in tags[each].items():
                if len(tag.data) > width and (code in _BULKY) == is_bulky:
                    value_places[each, code], end = end, _even(end + len(tag.data))

    size, frame = end, _FRAME_BYTES * bool(blueprint.ghost)
    for group in blueprint.groups:
        framed = np.stack([each.tiles.table[:, 2] for each in group], axis=1) + 2 * frame
        offsets = size + frame + framed.cumsum().reshape(framed.shape) - framed
        if (size := size + int(framed.sum())) > MOST_CLASSIC_BYTES and not is_big:
            return None
        for each, column in zip(group, offsets.T, strict=True):
            tags[each][_TILE_OFFSETS] = Tag.of(column, f"u{width}")

    head, following = bytearray(end), dict(zip(blueprint.chain, blueprint.chain[1:], strict=False))
    head[: start + len(blueprint.ghost)] = header + struct.pack(f"<{word}", first) + blueprint.ghost
    for each in directories:
        if each.overviews:
            tags[each][_SUB_IFDS] = Tag.of([places[overview] for overview in each.overviews], f"u{width}")
        entries = [struct.pack(f"<{count}", len(tags[each]))]
        for code, tag in tags[each].items():
            if (place := value_places.get((each, code))) is not None:
                head[place : place + len(tag.data)] = tag.data
            value = tag.data if place is None else place.to_bytes(width, "little")
            entries.append(entry.pack(code, tag.type, tag.length, value))
        packed = b"".join(entries) + (places[following[each]] if each in following else 0).to_bytes(width, "little")
        head[places[each] : places[each] + len(packed)] = packed
    return bytes(head), size


def _with_room(directory: Directory, offset_type: str) -> dict[int, Tag]:
    """Its tags in order, with zeros for the places that are not known yet."""
    lengths = directory.tiles.table[:, 2]
    own = {_TILE_OFFSETS: Tag.of(np.zeros_like(lengths), offset_type), _TILE_BYTE_COUNTS: Tag.of(lengths, "u4")}
    if directory.overviews:
        own[_SUB_IFDS] = Tag.of([0] * len(directory.overviews), offset_type)
    return dict(sorted({**directory.tags, **own}.items()))


def _even(place: int) -> int:
    return place + place % 2
