"""Tells a tile or strip that was cut short, or ends in zeros, for the codecs that would make up the rest.

The others refuse such a stream themselves. PackBits and zstd store some pixels as they are, and a few zeros there
cannot be told from pixels.
"""

import re
import struct
from collections.abc import Callable
from functools import partial
from typing import Any

import imagecodecs
import numpy as np

_Test = Callable[[bytes, int], bool]  # of the bytes and the number of a tile or strip

# No LZW encoder writes the code 0 this often in a row.
SHORT_BLANK = bytes(6)
_BLANK = bytes(32)
_LZW_END = 257
_END, _SCAN, _TILE_DATA = b"\xff\xd9", b"\xff\xda", b"\xff\x93"  # markers of JPEG and JPEG 2000
_RESTART_OR_END = re.compile(rb"\xff[\xd0-\xd7\xd9]")
_XR_OFFSET, _XR_LENGTH = 0xBCC0, 0xBCC1
_END_OF_LINE = "0" * 11 + "1"
_BLACK_START = bytes([0b00110101, 0b10000000])  # the codes for no white pixels and three black ones


def early_end_test(page: Any) -> _Test | None:
    if page.jpegheader is not None:  # NDPI's tiles are the restart intervals of one large JPEG
        return lambda data, _: not _RESTART_OR_END.search(data)
    if page.compression in (2, 3, 4):
        return partial(_fax, page.compression, page.fillorder, page.tags.valueof(292, 0), *_sides(page))
    return _TESTS.get(page.compression)


def _jpeg(data: bytes, _: int) -> bool:
    if data.endswith(_END):
        return False
    at = 2  # past the tables and any thumbnail, which may hold the same bytes
    while data[at : at + 2] != _SCAN and at < len(data):
        at += 1 if data[at + 1 : at + 2] == b"\xff" else 2 + int.from_bytes(data[at + 2 : at + 4])
    return data.find(_END, at) < 0


def _old_jpeg(data: bytes, _: int) -> bool:
    """Its strips need no markers, and libtiff notices one that is cut."""
    return data.endswith(_BLANK) and not _RESTART_OR_END.fullmatch(data.rstrip(b"\0")[-2:])


def _jpeg_2000(data: bytes, _: int) -> bool:
    return data.rfind(_END) <= data.find(_TILE_DATA)


def jpeg_xr(data: bytes, _: int) -> bool:
    """Its container is much like a TIFF."""
    if not data.startswith(b"II\xbc"):
        return False
    try:
        (at,) = struct.unpack_from("<I", data, 4)
        (count,) = struct.unpack_from("<H", data, at)
        tags = dict(struct.iter_unpack("<H6xI", data[at + 2 : at + 2 + 12 * count]))
        end = tags[_XR_OFFSET] + tags[_XR_LENGTH]
    except (struct.error, KeyError):
        return True
    return end > len(data) or _skips_zeros(imagecodecs.jpegxr_decode, data[:end])


def webp(data: bytes, _: int) -> bool:
    data = data[: 8 + int.from_bytes(data[4:8], "little")]
    has_trailer = data[12:16] == b"VP8X" and any(flags & 0x0C for flags in data[20:21])  # EXIF or XMP
    return not has_trailer and _skips_zeros(imagecodecs.webp_decode, data)


def _skips_zeros(decode: Callable[[bytes], Any], data: bytes) -> bool:
    """A flat picture ends in zeros too, but there the decoder needs all of them."""
    try:
        return data.endswith(_BLANK) and np.array_equal(decode(data), decode(data[:-16] + b"\xa7" * 16))
    except RuntimeError:
        return False


def _lzw(data: bytes, _: int) -> bool:
    """Zeros after the code for the end are padding, and add nothing."""
    if not data.endswith(SHORT_BLANK):
        return False
    return len(imagecodecs.lzw_decode(data)) > len(imagecodecs.lzw_decode(data.rstrip(b"\0") + bytes(2)))


def lacks_lzw_end(data: bytes | memoryview) -> bool:
    """Whether the code for the end is missing. imagecodecs may then misread the last code, unless a byte follows."""
    tail = int.from_bytes(data[-3:])  # its own encoder pads with up to a whole byte
    return not any(tail & (2 ** (9 + spare) - 1) == _LZW_END << spare for spare in range(9))


def _zstd(data: bytes, _: int) -> bool:
    """It stores noise as it is, without a checksum, but would have compressed so many zeros."""
    return data.endswith(_BLANK) and len(data) - len(data.rstrip(b"\0")) > max(256, len(data) // 4)


def _fax(
    codec: int, fill_order: int, options: int, height: int, rows: int, width: int, data: bytes, number: int
) -> bool:
    """Its decoders leave white the rows that they do not reach."""
    rows = min(rows, height - number % -(-height // rows) * rows)
    data = bytes(imagecodecs.bitorder_decode(data)) if fill_order == 2 else data
    if codec == 2:
        # Rows begin at whole bytes, so one more must decode as one more. A last code may end in a byte of zeros.
        fenced = (data.rstrip(b"\0") + bytes(zeros) + _BLACK_START for zeros in (0, 1))
        return not any(imagecodecs.ccittrle_decode(each, rows + 1, width)[rows, 0] for each in fenced)
    if codec == 3:
        if f"{int.from_bytes(b'1' + data):b}".count(_END_OF_LINE) >= rows:
            return False
        return not imagecodecs.ccittfax3_decode(data, rows, width, t4options=options)[-1].any()
    if 2 * _END_OF_LINE in f"{int.from_bytes(b'1' + data.rstrip(bytes(1))[-8:]):b}":
        return False
    # Without the code for the end, the last byte must be one that the last row needs, or come after it.
    decoded, longer = (imagecodecs.ccittfax4_decode(data + tail, rows, width) for tail in (b"", b"\x26\xaf\xff\xff"))
    return not np.array_equal(decoded, longer) or (data.endswith(bytes(3)) and not decoded[-1].any())


def _sides(page: Any) -> tuple[int, int, int]:
    """The rows after which the tiles or strips start again, and the rows and columns of a whole one."""
    if page.is_tiled:
        return page.tilelength, page.tilelength, page.tilewidth
    return page.imagelength, page.rowsperstrip, page.imagewidth


_TESTS: dict[int, _Test] = {
    5: _lzw,
    6: _old_jpeg,
    **dict.fromkeys((34926, 50000), _zstd),
    **dict.fromkeys((7, 33007, 34892), _jpeg),
    **dict.fromkeys((33003, 33004, 33005, 34712), _jpeg_2000),
    **dict.fromkeys((22610, 34934), jpeg_xr),
    **dict.fromkeys((34927, 50001), webp),
}
