"""An array's chunks: what they are called, how large they decode, and who reads them.

TensorStore is several times faster than zarr-python, which reads what that cannot.
"""

import contextlib
import math
import os
import re
from collections.abc import Callable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import tensorstore
import zarr

from tilepipe.errors import InputError
from tilepipe.formats.zarr.archive import archive_of, has_file, is_deflated, keys_under, store_of
from tilepipe.formats.zarr.codecs import checked_codecs
from tilepipe.formats.zarr.nodes import Node
from tilepipe.geometry.regions import format_bytes, format_shape
from tilepipe.geometry.silence import silenced

_SAMPLED_KEYS = 64
_MOST_CHUNK_BYTES = 2**37
_INDEX_BYTES_A_CHUNK = 16


class Naming(NamedTuple):
    """How the keys of chunks are made."""

    has_prefix: bool
    separator: str

    def key(self, index: list[str]) -> str:
        return self.separator.join(["c"] * self.has_prefix + index)


def zarr_array(node: Node, *, as_stated: bool = False) -> Any:
    """Unless `as_stated`, its chunks are found by the names that they really have."""
    document = checked_codecs(node, mended(node, as_stated), whole_shards=is_deflated(node.folder))
    sides = document["chunks"] if node.zarr_format == 2 else document["chunk_grid"]["configuration"]["chunk_shape"]
    if 0 not in node.shape and not all(isinstance(side, int) and side > 0 for side in sides):
        raise InputError(f"{node.folder} claims chunks of {sides}; its metadata is damaged")
    # It warns of codecs outside the specification.
    with silenced():
        array = zarr.Array.from_dict(store_of(node.folder), document)
    _require_room(node, array, _MOST_CHUNK_BYTES, "its metadata may be damaged")
    return array


def chunk_reader(node: Node, *, as_stated: bool) -> Callable[[tuple[slice, ...]], Any]:
    array = zarr_array(node, as_stated=as_stated)
    # TensorStore aborts the process when it gets no memory.
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    _require_room(node, array, memory, "that is more than this machine's memory")
    # Its driver for zip files passes over their checksums.
    if isinstance(node.folder, Path) and archive_of(node.folder) is None:
        document = mended(node, as_stated)
        spec = {
            "driver": "zarr3" if node.zarr_format == 3 else "zarr",
            "kvstore": {"driver": "file", "path": f"{node.folder}/"},
            **({} if document == node.document else {"metadata": document}),
        }
        # It lacks some codecs and filters, and takes only paths in UTF-8.
        with contextlib.suppress(ValueError, RuntimeError):
            store = tensorstore.open(spec, read=True, open=True, assume_metadata="metadata" in spec).result()
            return lambda slices: store[slices].read().result()
    return array.__getitem__  # type: ignore[no-any-return]


def _require_room(node: Node, array: Any, limit: int, reason: str) -> None:
    pixels = math.prod(array.chunks)
    index = _INDEX_BYTES_A_CHUNK * math.prod(array.shards or ()) // max(1, pixels)
    if (size := pixels * array.dtype.itemsize + index) > limit:
        shards = f" in shards of {format_shape(array.shards)}" if array.shards else ""
        raise InputError(
            f"{node.folder} claims chunks of {format_shape(array.chunks)}{shards}, "
            f"and reading one takes {format_bytes(size)}; {reason}"
        )


def mended(node: Node, as_stated: bool) -> dict[str, Any]:
    document = dict(node.document)
    if node.zarr_format == 3:
        document["codecs"] = _final_codecs(document.get("codecs") or [], len(node.shape))
        # GDAL writes a null for no nodata, which v3 does not allow.
        if document.get("fill_value") is None:
            document["fill_value"] = {"bool": False, "string": ""}.get(str(document["data_type"]), 0)
    if as_stated or (found := _other_naming(node)) is None:
        return document
    if node.zarr_format == 3:
        name = "default" if found.has_prefix else "v2"
        return {**document, "chunk_key_encoding": {"name": name, "configuration": {"separator": found.separator}}}
    if found.has_prefix:
        raise InputError(f"{node.folder} has the metadata of Zarr v2, but its chunks have the keys of v3")
    return {**document, "dimension_separator": found.separator}


def _final_codecs(codecs: list[Any], ndim: int) -> list[Any]:
    """Up to 3.10, GDAL writes those of a draft of v3, in which plain bytes need none."""
    names = [codec if isinstance(codec, str) else codec["name"] for codec in codecs]
    if not set(names) <= {"transpose", "endian", "gzip", "blosc"}:
        return codecs
    settings = {name: codec.get("configuration") for name, codec in zip(names, codecs, strict=True)}
    order = settings.pop("transpose", {"order": "C"})["order"]
    order = {"C": [], "F": list(range(ndim))[::-1]}[order] if isinstance(order, str) else order
    first = {"transpose": {"order": order}} if order else {}
    final = {**first, "bytes": settings.pop("endian", {"endian": "little"}), **settings}
    return [{"name": name, "configuration": each} for name, each in final.items()]


def stated_naming(document: Mapping[str, Any]) -> Naming:
    if "chunk_key_encoding" not in document:
        return Naming(False, document.get("dimension_separator") or ".")
    encoding = document["chunk_key_encoding"]
    encoding = {"name": encoding} if isinstance(encoding, str) else encoding
    is_default = encoding["name"] != "v2"
    return Naming(is_default, encoding.get("configuration", {}).get("separator", "/" if is_default else "."))


def _other_naming(node: Node) -> Naming | None:
    """That of the chunks, if the metadata misstates it: every pixel would then read as the fill value."""
    if not node.shape:
        return None
    stated, ndim = stated_naming(node.document), len(node.shape)
    others, has_stated = set[Naming](), has_file(node.folder, stated.key(["0"] * ndim))
    for key in islice(keys_under(node.folder), _SAMPLED_KEYS):
        naming = Naming(key.startswith("c"), "/" if "/" in key else ".")
        index = re.findall(r"[0-9]+", key)
        if len(index) != ndim or key != naming.key(index):
            continue
        # A conversion may have left the old chunks beside the new.
        if key == stated.key(index) or has_file(node.folder, stated.key(index)):
            has_stated = True
        else:
            others.add(naming)
    if others and has_stated + len(others) > 1:
        raise InputError(
            f"{node.folder} has both nested chunks and flat ones, so its separator is unclear; remove one kind"
        )
    return next(iter(others), None)


def is_misnamed(node: Node) -> bool:
    return _other_naming(node) is not None
