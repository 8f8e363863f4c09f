"""Walks a TIFF's directories. tifffile parses one of each kind, which takes ten times as long as listing one."""

import struct
from dataclasses import dataclass, replace
from typing import Any

import tifffile

# The tags that decide how a page's bytes become pixels, and whether it is an overview or a mask.
_KIND = frozenset((254, 255, 256, 257, 258, 259, 262, 266, 277, 278, 284, 317, 322, 323, 338, 339, 32997, 32998))
_WIDTH, _DESCRIPTION, _SUBIFDS, _JPEG_TABLES = 256, 270, 330, 347
_STRIP_OFFSETS, _STRIP_LENGTHS, _TILE_OFFSETS, _TILE_LENGTHS = 273, 279, 324, 325
_FORMATS = {3: "H", 4: "I", 5: "Q", 8: "h", 9: "i", 13: "I", 16: "Q", 17: "q", 18: "Q"}  # by type; others as bytes
_MOST_TAGS = 4096

_Entry = tuple[int, int, bytes]  # the type, the count, and the value or its offset


@dataclass(slots=True)
class Directory:
    """Where a page's pixels lie, by the names that tifffile's frames have for that."""

    parent: Any
    index: tuple[int, ...]
    offset: int
    keyframe: Any  # tifffile's first page of this kind
    dataoffsets: tuple[int, ...]
    databytecounts: tuple[int, ...]
    jpegtables: bytes | None
    subifds: tuple[int, ...]
    described_at: _Entry | None

    def page(self) -> Any:
        """With all of its tags."""
        return self.keyframe if self.keyframe.offset == self.offset else _parse(self.parent, self.offset, self.index)


class Directories:
    """Damage raises ValueError."""

    def __init__(self, file: Any) -> None:
        self.file, self.chain = file, list[Directory]()
        self._handle, self._size, self._format = file.filehandle, file.filehandle.size, file.tiff
        self._entry = struct.Struct(file.byteorder + ("HHQ8s" if file.is_bigtiff else "HHI4s"))
        self._keyframes: dict[object, Any] = {}

    def walk(self) -> None:
        first = self.file.pages.first
        if first.is_scanimage and not self.file.is_bigtiff and self._size >= 2**31 and self._walk_evenly():
            return
        # These link to the next page before they have it, and an acquisition may stop there.
        ends = (0, self._size) if first.is_scanimage or first.is_micromanager else (0,)
        offset, seen = first.offset, set[int]()
        while offset not in ends:
            if offset in seen:
                raise ValueError("its pages are linked in a circle")
            seen.add(offset)
            directory, offset = self._read(offset, (len(self.chain),))
            self.chain += [directory] if directory else []

    def below(self, parent: Directory) -> list[Directory]:
        numbered = ((number, offset) for number, offset in enumerate(parent.subifds) if offset >= 8)
        return [each for number, offset in numbered if (each := self._read(offset, (*parent.index, number))[0])]

    def description(self, directory: Directory) -> str:
        return "" if directory.described_at is None else self._value(directory.described_at).decode(errors="replace")

    def _walk_evenly(self) -> bool:
        """Old ScanImage goes on past 2 GiB, where its offsets overflow. False unless each frame is where it should."""
        first, offset = self._read(self.file.pages.first.offset, (0,))
        second, following = self._read(offset, (1,))
        if first is None or second is None or len(second.dataoffsets) != 1 or following <= offset:
            return False
        end, start = second.dataoffsets[0] + second.keyframe.nbytes, self._bytes(offset, 14)
        shifts = range(0, self._size - end + 1, following - offset)
        if any(self._bytes(offset + shift, 14) != start for shift in shifts):
            return False
        if self._size - end - shifts[-1] > following - end:
            raise ValueError("it ends inside a frame")
        self.chain += [first] + [
            replace(second, index=(number,), offset=offset + shift, dataoffsets=(second.dataoffsets[0] + shift,))
            for number, shift in enumerate(shifts, 1)
        ]
        return True

    def _read(self, offset: int, index: tuple[int, ...]) -> tuple[Directory | None, int]:
        """None for a directory without pixels. With the offset of the next one."""
        form = self._format
        (count,) = struct.unpack(form.tagnoformat, self._bytes(offset, form.tagnosize))
        if count > _MOST_TAGS:
            raise ValueError(f"the directory at byte {offset:,} claims {count:,} tags")
        listed = self._bytes(offset + form.tagnosize, count * form.tagsize + form.offsetsize)
        (following,) = struct.unpack(form.offsetformat, listed[-form.offsetsize :])
        entries = {each[0]: each[1:] for each in self._entry.iter_unpack(listed[: -form.offsetsize])}
        starts = entries.get(_TILE_OFFSETS) or entries.get(_STRIP_OFFSETS)
        is_usual = starts and _WIDTH in entries and not self.file.is_ndpi and not self.file.is_lsm
        kind = tuple((code, self._value(entries[code])) for code in entries if code in _KIND) if is_usual else offset
        if (key := self._keyframes.get(kind)) is None:
            is_first = offset == self.file.pages.first.offset
            key = self._keyframes[kind] = self.file.pages.first if is_first else _parse(self.file, offset, index)
        if not key.shape or not key.size:
            return None, following
        if key.offset == offset:
            found = key.dataoffsets, key.databytecounts, key.jpegtables, key.subifds or ()
        else:
            lengths, most = entries.get(_TILE_LENGTHS) or entries.get(_STRIP_LENGTHS), len(key.dataoffsets)
            tables = self._value(entries[_JPEG_TABLES]) if _JPEG_TABLES in entries else None
            subifds = self._numbers(entries.get(_SUBIFDS))
            found = self._numbers(starts)[:most], self._numbers(lengths)[:most], tables, subifds
        return Directory(self.file, index, offset, key, *found, entries.get(_DESCRIPTION)), following

    def _numbers(self, entry: _Entry | None) -> tuple[int, ...]:
        if entry is None:
            return ()
        return struct.unpack(f"{self._format.byteorder}{entry[1]}{_FORMATS.get(entry[0], 'B')}", self._value(entry))

    def _value(self, entry: _Entry) -> bytes:
        kind, count, field = entry
        length = count * struct.calcsize("<" + _FORMATS.get(kind, "B"))
        if length <= len(field):
            return field[:length]
        return self._bytes(int.from_bytes(field, "little" if self._format.byteorder == "<" else "big"), length)

    def _bytes(self, offset: int, length: int) -> bytes:
        if offset + length > self._size:
            raise ValueError(f"it ends at byte {self._size:,}, but its directories go on to {offset + length:,}")
        self._handle.seek(offset)
        return bytes(self._handle.read(length))


def is_extra(page: Any) -> bool:
    return bool(page.keyframe.is_reduced or page.keyframe.is_mask)


def _parse(file: Any, offset: int, index: tuple[int, ...]) -> Any:
    file.filehandle.seek(offset)
    return tifffile.TiffPage(file, index)
