"""Which codecs an array may use, and what is checked before they decode."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from numcodecs.abc import Codec  # type: ignore[import-untyped]
from zarr.abc.codec import BytesBytesCodec

from tilepipe.errors import InputError
from tilepipe.formats.tiff import stream_ends
from tilepipe.formats.zarr.nodes import Node

# Their decoders make up the rest of a stream that ends early.
_ENDS_EARLY: dict[str, Callable[[bytes, int], bool]] = {
    **dict.fromkeys(
        ("jpeg", "jpegli", "ljpeg", "jpegls", "jpeg2k", "htj2k"),
        lambda data, _: not data.rstrip(b"\0").endswith(b"\xff\xd9"),
    ),
    "qoi": lambda data, _: not data.rstrip(b"\0").endswith(bytes(7) + b"\1"),
    "avif": lambda data, _: data.endswith(bytes(32)),  # AV1's data ends in a set bit
    "jpegxr": stream_ends.jpeg_xr,
    "webp": stream_ends.webp,
}


def _require_end(stream: Any, codec: str) -> None:
    if _ENDS_EARLY[codec](bytes(stream), 0):
        raise ValueError("a chunk ends early")


class _EndCheck(Codec):  # type: ignore[misc]
    """Passes on a whole stream of this `codec`."""

    codec_id = "tilepipe.end_check"

    def __init__(self, codec: str) -> None:
        self._codec = codec

    def encode(self, buf: Any) -> Any:
        return buf

    def decode(self, buf: Any, out: Any = None) -> Any:
        _require_end(buf, self._codec)
        return buf


@dataclass(frozen=True)
class _EndCheckV3(BytesBytesCodec):
    codec: str
    is_fixed_size = True

    async def _decode_single(self, chunk_data: Any, chunk_spec: Any) -> Any:
        if self.codec:
            _require_end(chunk_data.as_numpy_array(), self.codec)
        return chunk_data

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: Any) -> int:
        return input_byte_length


def checked_codecs(node: Node, document: dict[str, Any], *, whole_shards: bool) -> dict[str, Any]:
    """`document`, for zarr-python. With `whole_shards` it never asks for a part of one."""
    names = set(_names([document.get(key) for key in ("compressor", "filters", "codecs")]))
    if any("pickle" in name for name in names):
        raise InputError(f"{node.folder} uses the pickle codec, which can run any code; store it with another")
    if any(name.startswith("imagecodecs_") or name in _ENDS_EARLY for name in names):
        _register_imagecodecs(node.zarr_format)
    if node.zarr_format == 3:
        # A codec after the shards leaves zarr-python no way to reach into them.
        last = [_EndCheckV3("")] if whole_shards and "sharding_indexed" in names else []
        return {**document, "codecs": [*_with_checks(document["codecs"], _EndCheckV3), *last]}
    stated = [*(document.get("filters") or ()), *filter(None, [document.get("compressor")])]
    if len(chain := list(_with_checks(stated, _EndCheck))) == len(stated):
        return document
    return {**document, "filters": chain[:-1], "compressor": chain[-1]}


def _names(value: Any) -> Iterator[str]:
    """At any depth, since codecs hold others."""
    if isinstance(value, dict):
        yield from (str(value[key]).lower() for key in ("id", "name") if key in value)
    for each in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _names(each)


def _with_checks(codecs: list[Any], check: Any) -> Iterator[Any]:
    for codec in codecs:
        name = codec if isinstance(codec, str) else codec.get("id") or codec["name"]
        if name == "sharding_indexed":
            inner = list(_with_checks(codec["configuration"]["codecs"], check))
            codec = {**codec, "configuration": {**codec["configuration"], "codecs": inner}}
        yield codec
        # With a common header, the chunks are pieces of one stream.
        if (name := name.removeprefix("imagecodecs_")) in _ENDS_EARLY and not dict(codec).get("header"):
            yield check(name)


@cache
def _register_imagecodecs(zarr_format: int) -> None:
    # Its older releases have no codecs for v3. zarr-python then names the one that is lacking.
    with contextlib.suppress(ModuleNotFoundError):
        module = importlib.import_module("imagecodecs.zarr" if zarr_format == 3 else "imagecodecs.numcodecs")
        module.register_codecs(verbose=False)
