"""Tells the TIFFs whose headers differ only in where they lie, in a fiftieth of the time that opening one takes."""

import os
import struct
from typing import BinaryIO, NamedTuple

import numpy as np

from tilepipe.storage.urls import Location

TYPE_BYTES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 6: 1, 7: 1, 8: 2, 9: 4, 10: 8, 11: 4, 12: 8, 16: 8, 17: 8}
_OFFSETS, _LENGTHS = (273, 324), (279, 325)
_TIE_POINT, _DATE, _SUB_DIRECTORIES = 33922, 306, 330
_MOST_DIRECTORIES, _MOST_TAGS = 64, 256


class Header(NamedTuple):
    tags: tuple[object, ...]
    place: tuple[float, ...]  # the x and y of its one tie point, if it has one


def header_of(path: Location) -> Header | None:
    """None for a file that needs a closer look."""
    with path.open("rb", buffering=0) as file:
        try:
            return _header(file)
        except (struct.error, LookupError, ValueError, TypeError):
            return None


def _header(file: BinaryIO) -> Header:
    size = file.seek(0, os.SEEK_END)

    def read(start: int, length: int) -> bytes:
        if start + length > size:
            raise ValueError
        file.seek(start)
        return file.read(length)

    start = read(0, 16)
    order = {b"II": "<", b"MM": ">"}[start[:2]]
    counter, pointer = {42: ("H", "I"), 43: ("Q", "Q")}[struct.unpack_from(f"{order}H", start, 2)[0]]
    first, width = struct.calcsize(counter), struct.calcsize(pointer)
    entry, (directory,) = (
        struct.Struct(f"{order}HH{pointer}{width}s"),
        struct.unpack_from(order + pointer, start, width),
    )
    tags: list[object] = [start[:4]]
    place: tuple[float, ...] = ()
    for _ in range(_MOST_DIRECTORIES):
        (count,) = struct.unpack(order + counter, read(directory, first))
        listed, pieces = read(directory + first, min(count, _MOST_TAGS) * entry.size + width), {}
        for code, kind, number, value in entry.iter_unpack(listed[: count * entry.size]):
            length = number * TYPE_BYTES[kind]
            value = value[:length] if length <= width else read(struct.unpack(order + pointer, value)[0], length)
            if code in _OFFSETS + _LENGTHS:
                pieces[code in _LENGTHS], value = np.frombuffer(value, f"{order}u{TYPE_BYTES[kind]}"), b""
            elif code == _TIE_POINT and length == 48 and not place:
                place, value = struct.unpack_from(f"{order}2d", value, 24), value[:24] + value[40:]
            elif code == _SUB_DIRECTORIES:
                raise ValueError
            tags += [(code, number, value and kind, value)] * (code != _DATE)
        if (pieces[False].astype(np.uint64) + pieces[True]).max() > size:
            raise ValueError
        tags.append(bool(pieces[True].all()))
        (directory,) = struct.unpack(order + pointer, listed[-width:])
        if not directory:
            return Header(tuple(tags), place)
    raise ValueError
