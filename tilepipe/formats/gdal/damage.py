"""Finds the files that are cut short or malformed, and that GDAL would fill up with zeros."""

import math
import mmap
import re
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tilepipe.errors import InputError
from tilepipe.formats.gdal import drivers

_NETCDF_TYPE_BYTES = dict(enumerate((1, 1, 2, 4, 4, 8, 1, 2, 4, 8, 8), 1))
_GRID_HEADER = re.compile(rb"(\s*(?!nan|inf|null)[a-z_]+[ \t]+\S+)*", re.IGNORECASE)
# Words are checked by their form, with 0 for each digit, since a grid has only a few of those.
_AS_FORM = bytes.maketrans(b"123456789\x1a", b"000000000 ")
_INTEGER_FORM = re.compile(rb"[-+]?0+,?")
_FLOAT_FORM = re.compile(rb"([-+]?(0+[.,]?0*|[.,]0+)([eE][-+]?0+)?|nan|NaN|[-+]?(?i:inf(inity)?)),?")
_NO_VALUE = re.compile(rb"[-+]?nan|null", re.IGNORECASE)
_LONG_INTEGER = re.compile(rb"-?\d{10,}")


def check_whole(path: Path, driver: str) -> None:
    """Before GDAL opens it."""
    checks: dict[str, Callable[[Any], bool]] = {
        drivers.JPEG: _jpeg_ends,
        drivers.JPEG_2000: _codestream_ends,
        drivers.NETCDF: _holds_all_variables,
        drivers.ERDAS: _holds_all_entries,
    }
    if driver in checks:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            try:
                is_whole = checks[driver](content)
            except (struct.error, LookupError, ValueError, OverflowError):
                is_whole = False
        if not is_whole:
            raise InputError(f"{path} is damaged or cut short; copy it again")


def check_pixels(path: Path, driver: str, image: Any) -> None:
    """Against what its header claims. `image` is rasterio's."""
    if driver == drivers.ASCII_GRID:
        with path.open("rb") as file:
            found = _count_numbers(path, file, np.dtype(image.dtypes[0]), image.nodata)
        if found != image.height * image.width:
            raise InputError(
                f"{path} has {found:,} values for {image.height:,} rows of {image.width:,}; it is damaged or cut short"
            )
    elif driver == drivers.ENVI:
        header = (drivers.envi_header(path) or path).read_bytes()
        stated = dict(re.findall(rb"(?m)^\s*(header offset|file compression)\s*=\s*(\d+)", header.lower()))
        if int(stated.get(b"file compression", 0)):
            raise InputError(f"{path} is compressed; unpack it, and take 'file compression' out of its header")
        size = image.count * image.height * image.width * np.dtype(image.dtypes[0]).itemsize
        require_bytes(path, int(stated.get(b"header offset", 0)) + size)
    elif driver == drivers.ERDAS:
        spills = [Path(name) for name in image.files if name.lower().endswith(".ige")]
        for spill in spills:
            require_bytes(spill, _spill_bytes(spill, image))


def require_bytes(path: Path, size: int) -> None:
    if (found := path.stat().st_size) < size:
        raise InputError(f"{path} is cut short: it has {found:,} bytes of {size:,}; copy it again")


def _jpeg_ends(content: Any) -> bool:
    """A thumbnail has an end marker of its own, and cameras append more after the image's."""
    place = 2
    while content[place + 1] != 0xDA:
        is_segment = content[place] == 0xFF and content[place + 1] != 0xFF
        place += 2 + struct.unpack_from(">H", content, place + 2)[0] if is_segment else 1
    return bool(content.find(b"\xff\xd9", place) > 0)


def _codestream_ends(content: Any) -> bool:
    end, kind = (len(content), b"jp2c") if content[0] == 0xFF else (0, b"")
    while kind != b"jp2c":
        length, kind = struct.unpack_from(">I4s", content, end)
        length = struct.unpack_from(">Q", content, end + 8)[0] if length == 1 else length
        end = end + length if length else len(content)
    # Some writers pad it by a few bytes.
    return end <= len(content) and b"\xff\xd9" in content[end - 10 : end]


def _holds_all_entries(content: Any) -> bool:
    """GDAL passes over those of Erdas's tree that it cannot read, and with them the georeference."""
    waiting, seen = [struct.unpack_from("<8xI", content, struct.unpack_from("<I", content, 16)[0])[0]], {0}
    while waiting:
        if (place := waiting.pop()) not in seen:
            seen.add(place)
            following, child, start, length, kind = struct.unpack_from("<I8x3I64xB", content, place)
            if start + length > len(content) or not kind:
                return False
            waiting += following, child
    return True


def _spill_bytes(spill: Path, image: Any) -> int:
    """A header, then for each layer a map of its blocks, then the blocks."""
    (height, width), dtype = image.block_shapes[0], np.dtype(image.dtypes[0])
    rows, columns = math.ceil(image.height / height), math.ceil(image.width / width)
    bits = int(image.tags(1, "IMAGE_STRUCTURE").get("NBITS", 8 * dtype.itemsize))
    with spill.open("rb") as file:
        layers = min(image.count, int.from_bytes(file.read(31)[27:], "little") or image.count)
    block_bytes = math.ceil(height * width * bits / 8)
    return int(49 + layers * (20 + rows * math.ceil(columns / 8) + rows * columns * block_bytes))


def _holds_all_variables(content: Any) -> bool:
    """By the header of a classic netCDF file. HDF5 checks the length of the newer kind itself."""
    if content[:3] != b"CDF":
        return True
    count_bytes, offset_bytes = {1: (4, 4), 2: (4, 8), 5: (8, 8)}[content[3]]
    content.seek(4)

    def number(size: int = count_bytes) -> int:
        return int(struct.unpack(">I" if size == 4 else ">Q", content.read(size))[0])

    def skip(size: int) -> None:
        content.seek(size + -size % 4, 1)

    def each_named() -> Iterator[None]:
        skip(4)
        for _ in range(number()):
            skip(number())
            yield

    def skip_attributes() -> None:
        for _ in each_named():
            skip(_NETCDF_TYPE_BYTES[number(4)] * number())

    records, lengths = number(), [number() for _ in each_named()]
    skip_attributes()
    ends, in_records = [0], []
    for _ in each_named():
        shape = [lengths[number()] for _ in range(number())]
        skip_attributes()
        size = _NETCDF_TYPE_BYTES[number(4)] * math.prod(filter(None, shape))
        skip(count_bytes)
        ends.append(number(offset_bytes) + size)
        if 0 in shape:
            in_records.append((ends.pop(), size))
    stride = sum(size + -size % 4 * (len(in_records) > 1) for _, size in in_records)
    if 0 < records < 256**count_bytes - 1:  # which says that they are not counted
        ends += [end + (records - 1) * stride for end, _ in in_records]
    return max(ends) <= len(content)


def _count_numbers(path: Path, file: BinaryIO, dtype: np.dtype[Any], nodata: float | None) -> int:
    """GDAL takes any other word for 0, and so a NaN among integers. It wraps those beyond 32 bits around."""
    header = _GRID_HEADER.match(file.read(1024))
    file.seek(header.end() if header else 0)
    number = _FLOAT_FORM if dtype.kind == "f" else _INTEGER_FORM
    # GDAL takes "null" for the least float.
    allowed = {b"null"} if dtype.kind == "f" and nodata == np.finfo(dtype).min else set()
    count, rest = 0, b""
    while text := rest + (piece := file.read(2**18)):
        # A word that the piece cuts goes with the next.
        cut = max(map(text.rfind, (b" ", b"\t", b"\r", b"\n"))) + 1 if piece else 0
        text, rest = (text[:cut], text[cut:]) if cut else (text, b"")
        forms = text.translate(_AS_FORM).split()
        if odd := [form for form in set(forms) - allowed if not number.fullmatch(form)]:
            raise _misread(path, text.replace(b"\x1a", b" ").split()[min(map(forms.index, odd))], dtype)
        for word in _LONG_INTEGER.findall(text) if dtype.kind != "f" and max(map(len, forms), default=0) > 9 else ():
            if not -(2**31) <= float(word) < 2**31:
                raise _misread(path, word, dtype)
        count += len(forms)
    return count


def _misread(path: Path, word: bytes, dtype: np.dtype[Any]) -> InputError:
    shown = repr(word[:20].decode("latin-1"))
    if _NO_VALUE.fullmatch(word):
        return InputError(f"GDAL would take {shown} in {path} for a number; put the grid's NODATA_value in its place")
    if _FLOAT_FORM.fullmatch(word.translate(_AS_FORM)):
        return InputError(
            f"GDAL reads {path} as {dtype}, which cannot hold its value {shown}; "
            "convert it with gdal_translate -oo DATATYPE=Float64"
        )
    return InputError(f"{path} is damaged: {shown} among its values is no number")
