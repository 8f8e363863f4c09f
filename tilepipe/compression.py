"""The codecs that an output can have."""

from typing import Any, NamedTuple

from tilepipe.errors import RequestError, require_choice

# Each with its highest level, after the one that its bare name means, also in stored records.
_CODECS = {
    **{"blosc-zstd": (1, 9), "blosc-lz4": (5, 9), "gzip": (5, 9), "zstd": (1, 22), "none": (0, 0)},
    **{"deflate": (1, 9), "lzw": (0, 0)},
}
ZARR_CODECS, TIFF_CODECS = ("blosc-zstd", "blosc-lz4", "zstd", "gzip", "none"), ("zstd", "deflate", "lzw", "none")
_SHORT_NAMES = {"blosc": "blosc-zstd", "lz4": "blosc-lz4"}
LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}


class Codec(NamedTuple):
    name: str
    level: int

    def __str__(self) -> str:
        return self.name if self.level == _CODECS[self.name][0] else f"{self.name}:{self.level}"

    def in_v2(self) -> dict[str, Any] | None:
        kind, _, inner = self.name.partition("-")
        if kind == "blosc":
            return {"id": kind, "cname": inner, "clevel": self.level, "shuffle": 1, "blocksize": 0}
        return None if kind == "none" else {"id": kind, "level": self.level}

    def in_v3(self, itemsize: int) -> list[dict[str, Any]]:
        kind, _, inner = self.name.partition("-")
        settings = {
            "blosc": {"cname": inner, "clevel": self.level, "shuffle": "shuffle", "typesize": itemsize, "blocksize": 0},
            "zstd": {"level": self.level, "checksum": False},
            "gzip": {"level": self.level},
        }
        return [LITTLE_ENDIAN, *([] if kind == "none" else [{"name": kind, "configuration": settings[kind]}])]


def parse_codec(text: object) -> Codec:
    """NAME or NAME:LEVEL."""
    name, colon, level = str(text).lower().partition(":")
    name = require_choice("codec", _SHORT_NAMES.get(name, name), _CODECS)
    default, highest = _CODECS[name]
    if colon and not (level.isdecimal() and 1 <= int(level) <= highest):
        raise RequestError(f"codec {text!r} has no such level; use " + (f"1 to {highest}" if highest else name))
    return Codec(name, int(level) if colon else default)
