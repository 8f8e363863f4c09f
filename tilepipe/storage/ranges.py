"""Reads many ranges of a file in few system calls, and of objects in few requests that are under way at once."""

import io
import os
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tilepipe.errors import InputChangedError
from tilepipe.storage import byte_cache
from tilepipe.storage.buckets import Bucket
from tilepipe.storage.lanes import in_lanes
from tilepipe.storage.store import Status

_GAP = memoryview(bytearray(64))  # whose content nobody reads
# Headers are read in blocks. One that goes on past the first is a COG's lists of tiles, or a run of small pages.
_BLOCK_BYTES, _BLOCKS_AHEAD = 2**16, 32
# Two ranges share a request if their gap is small, or adds little. One connection carries only so much a second.
_SMALL_GAP_BYTES, _GAP_SHARE, _MOST_REQUEST_BYTES = 2**12, 8, 2**22


class Pinned(NamedTuple):
    """One version of an object. Reading it fails once it has been replaced."""

    bucket: Bucket
    key: str
    size: int
    tag: str

    def __str__(self) -> str:
        return f"{self.bucket}/{self.key}"

    def get(self, start: int, stop: int) -> memoryview:
        """Each reply names its version, so this also holds with a server that ignores conditions."""
        from tilepipe.storage.object_store import store_of

        try:
            content, status = store_of(self.bucket).get(self.key, start, stop)
        except FileNotFoundError:
            raise InputChangedError(f"{self} has been deleted since it was opened") from None
        if (status.st_size, status.tag) != (self.size, self.tag):
            raise InputChangedError(f"{self} has changed since it was opened; start again once it is whole")
        return content


Range = tuple[Pinned, int, int]  # with a start and a length


class Fetched:
    """Ranges of an object, by start and length, in the place of an open file. Any other is fetched when it is read."""

    def __init__(self, pinned: Pinned, wanted: Iterable[tuple[int, int]]) -> None:
        ranges = sorted({(pinned, start, length) for start, length in wanted}, key=lambda each: each[1:])
        self.pinned, self._starts, self._contents = pinned, [start for _, start, _ in ranges], fetch(ranges)

    def held(self, offset: int, length: int) -> memoryview | None:
        if (place := bisect_right(self._starts, offset) - 1) < 0:
            return None
        part = memoryview(self._contents[place])[offset - self._starts[place] :][:length]
        return part if len(part) == length else None

    def read(self, offset: int, length: int) -> memoryview:
        held = self.held(offset, length)
        return memoryview(fetch([(self.pinned, offset, length)])[0]) if held is None else held

    def read_into(self, offset: int, target: memoryview) -> int:
        content = self.read(offset, len(target))
        target[: len(content)] = content
        return len(content)


File = int | Fetched


def read_at(file: File, offset: int, length: int) -> bytes:
    return os.pread(file, length, offset) if isinstance(file, int) else bytes(file.read(offset, length))


def read_scattered(file: File, offsets: list[int], targets: list[memoryview]) -> bool:
    """In one call for each run of ranges that follow one another, perhaps with a few bytes between, as in a COG.

    False if the file ends early.
    """
    if not isinstance(file, int):
        return all(file.read_into(*each) == len(each[1]) for each in zip(offsets, targets, strict=True))
    runs: list[tuple[int, list[memoryview]]] = []
    end = 0
    for offset, target in zip(offsets, targets, strict=True):
        if runs and 0 <= offset - end <= len(_GAP) and len(runs[-1][1]) < 1000:  # the system takes 1,024 buffers
            runs[-1][1].extend([_GAP[: offset - end], target])
        else:
            runs.append((offset, [target]))
        end = offset + len(target)
    return all(os.preadv(file, buffers, offset) == sum(map(len, buffers)) for offset, buffers in runs)


def fetch(ranges: Sequence[Range]) -> list[bytes]:
    """A range that passes its object's end is cut short. They are kept for a while."""
    return byte_cache.kept(ranges, lambda lacking: [(each, len(each)) for each in fetch_once(lacking)])


def fetch_once(ranges: Sequence[Range]) -> list[bytes]:
    found = {each: content for each in ranges if (content := _from_blocks(*each)) is not None}

    def request(run: list[Range]) -> None:
        pinned, first, _ = run[0]
        content = pinned.get(first, min(pinned.size, max(start + length for _, start, length in run)))
        found.update({each: bytes(content[each[1] - first : each[1] - first + each[2]]) for each in run})

    in_lanes(request, _merged(set(ranges) - found.keys()))
    return [found[each] for each in ranges]


def fetch_starts(objects: Iterable[Pinned]) -> None:
    fetch([(each, 0, _BLOCK_BYTES) for each in objects])


def keep_start(bucket: Bucket, key: str, status: Status, content: memoryview) -> None:
    """For the bytes that came with an object's status."""
    pinned, starts = Pinned(bucket, key, status.st_size, status.tag), range(0, len(content), _BLOCK_BYTES)
    byte_cache.kept(
        [(pinned, start, _BLOCK_BYTES) for start in starts],
        lambda lacking: [(part := bytes(content[start : start + size]), len(part)) for _, start, size in lacking],
    )


def first_bytes(bucket: Bucket) -> int:
    """What to ask for with a status. A web server cannot list sidecars, which leaves one request for a header."""
    return _BLOCK_BYTES * (16 if bucket.is_web else 1)


class RemoteFile(io.RawIOBase):
    """For parsers of headers, which read a few bytes at a time."""

    def __init__(self, pinned: Pinned, name: str) -> None:
        self.pinned, self.name, self._at = pinned, name, 0
        self._blocks: dict[int, bytes] = {}

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self.pinned.size)[whence]
        return self._at

    def readall(self) -> bytes:
        return self.read()

    def read(self, size: int | None = -1) -> bytes:
        start = self._at
        stop = self.pinned.size if size is None or size < 0 else min(start + size, self.pinned.size)
        if stop <= start:
            return b""
        if len(self._blocks) > 8 * _BLOCKS_AHEAD:
            self._blocks.clear()
        numbers = range(start // _BLOCK_BYTES, (stop - 1) // _BLOCK_BYTES + 1)
        if lacking := [number for number in numbers if number not in self._blocks]:
            self._fetch(lacking)
        first, self._at = numbers[0] * _BLOCK_BYTES, stop
        return b"".join([self._blocks[number] for number in numbers])[start - first : stop - first]

    def readinto(self, buffer: Any) -> int:
        content = self.read(memoryview(buffer).nbytes)
        memoryview(buffer).cast("B")[: len(content)] = content
        return len(content)

    def _fetch(self, numbers: list[int]) -> None:
        is_running_on = numbers[0] == len(self._blocks) > 0
        if is_running_on and byte_cache.peek((self.pinned, numbers[-1] * _BLOCK_BYTES, _BLOCK_BYTES)) is None:
            numbers += range(numbers[-1] + 1, min(numbers[0] + _BLOCKS_AHEAD, -(-self.pinned.size // _BLOCK_BYTES)))
        blocks = fetch([(self.pinned, number * _BLOCK_BYTES, _BLOCK_BYTES) for number in numbers])
        self._blocks.update(zip(numbers, blocks, strict=True))


def _from_blocks(pinned: Pinned, start: int, length: int) -> bytes | None:
    first, stop, blocks = start - start % _BLOCK_BYTES, min(start + length, pinned.size), []
    for offset in range(first, stop, _BLOCK_BYTES) if start < stop else ():
        if (block := byte_cache.peek((pinned, offset, _BLOCK_BYTES))) is None:
            return None
        blocks.append(block)
    return b"".join(blocks)[start - first : stop - first]


def _merged(ranges: Iterable[Range]) -> list[list[Range]]:
    runs, end = list[list[Range]](), 0
    for each in sorted(ranges):
        pinned, start, length = each
        so_far = end - runs[-1][0][1] if runs and runs[-1][0][0] == pinned else _MOST_REQUEST_BYTES
        if so_far < _MOST_REQUEST_BYTES and start - end <= max(_SMALL_GAP_BYTES, so_far // _GAP_SHARE):
            runs[-1].append(each)
            end = max(end, start + length)
        else:
            runs.append([each])
            end = start + length
    return runs
