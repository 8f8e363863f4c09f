"""What HDF5's own library is asked, where GDAL would misread a file or crash. All of it runs while `guarded`."""

import ctypes
from ctypes import c_char_p, c_int, c_int64, c_void_p
from pathlib import Path

from tilepipe.errors import InputError
from tilepipe.formats.gdal.library import call, released, text_of

_VIRTUAL = 3  # among its layouts
_MOST_AXES = 32
_BY_NAME, _AS_STORED, _BASIC_INFO = 0, 2, 1
# For objects and attributes alike: where it is, its name, its description, and the caller's data.
_Visitor = ctypes.CFUNCTYPE(c_int, c_int64, c_char_p, c_void_p, c_void_p)


def require_own_pixels(path: Path, name: str) -> None:
    """Of an HDF5 file, whose library gives the fill value for any part that lies in a file that is gone."""
    with (
        released(call("H5Fopen", path, 0, 0), "H5Fclose") as file,
        released(call("H5Dopen2", file, name, 0), "H5Dclose") as array,
        released(call("H5Dget_create_plist", array), "H5Pclose") as storage,
    ):
        if call("H5Pget_layout", storage) == _VIRTUAL or call("H5Pget_external_count", storage) > 0:
            raise InputError(
                f"the pixels of {name} in {path} lie in other files, which cannot be checked; "
                "copy the array into a file of its own"
            )


def misread_attributes(path: Path) -> set[tuple[str, str]]:
    """Each with its array's name, or "." for the file.

    GDAL gives stray bytes for an empty one, repeats the rows of a table, and crashes on an empty one of text.
    """
    holders: list[bytes] = []
    misread: set[tuple[str, str]] = set()
    fatal: list[str] = []

    @_Visitor  # type: ignore[untyped-decorator]
    def note_holder(_file: int, name: bytes, *_: object) -> int:
        holders.append(name)
        return 0

    @_Visitor  # type: ignore[untyped-decorator]
    def check(place: int, name: bytes, *_: object) -> int:
        with (
            released(call("H5Aopen", place, name, 0), "H5Aclose") as attribute,
            released(call("H5Aget_space", attribute), "H5Sclose") as space,
            released(call("H5Aget_type", attribute), "H5Tclose") as kind,
        ):
            call("H5Sget_simple_extent_dims", space, sides := (ctypes.c_uint64 * _MOST_AXES)(), None)
            count = call("H5Sget_simple_extent_npoints", space)
            if not count or count > max(1, *sides):
                misread.add((text_of(holder), text_of(name)))
            if not count and call("H5Tis_variable_str", kind) > 0:
                fatal.append(f"{text_of(name)!r} of /{text_of(holder).removeprefix('.')}")
        return 0

    with released(call("H5Fopen", path, 0, 0), "H5Fclose") as file:
        call("H5Ovisit3", file, _BY_NAME, _AS_STORED, note_holder, None, _BASIC_INFO)
        for holder in holders:
            call("H5Aiterate_by_name", file, holder, _BY_NAME, _AS_STORED, None, check, None, 0)
    if fatal:
        raise InputError(
            f"the attribute {fatal[0]} in {path} is an empty list of texts, which crashes GDAL; "
            "delete it, or copy the array into a file of its own"
        )
    return misread
