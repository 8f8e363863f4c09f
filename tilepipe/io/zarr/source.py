"""Zarr v2 and v3 input: zarr-python reads the metadata, and TensorStore, which is several times faster, the chunks."""

import base64
import hashlib
import math
import os
import struct
import uuid
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore
import zarr
from numpy.typing import NDArray

from tilepipe.errors import InputError, RequestError, TilepipeError, first_line
from tilepipe.geometry.pixels import Number, as_number, native_type
from tilepipe.geometry.regions import Grid, Region, format_shape, round_up
from tilepipe.io.opening import ZARR_METADATA
from tilepipe.io.source import Source

_SPARE_PIXELS = 2**24
_NODATA_KEYS = ("nodata", "missing_value", "_FillValue")


@dataclass(frozen=True)
class ZarrSource(Source):
    array_path: Path
    zarr_format: int
    opening: str  # tells this opening from others of the path, whose store may have been replaced since

    def read(self, region: Region) -> NDArray[Any]:
        chunks = Grid(self.shape, self.grain)
        spans = zip(region.start, region.stop, self.grain, strict=True)
        decoded = math.prod(round_up(stop, side) - start // side * side for start, stop, side in spans)
        if decoded <= 2 * region.size + _SPARE_PIXELS:
            return self._read_at_once(region)
        # TensorStore would hold every chunk at once, for the little that is wanted of each.
        pixels = np.empty(region.shape, self.dtype)
        for index in chunks.touched_by(region):
            part = chunks.region(index).intersect(region)
            pixels[part.relative_to(region.start).slices] = self._read_at_once(part)
        return pixels

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for folder, folders, names in os.walk(self.array_path, followlinks=True):
            folders.sort()
            for name in sorted(names):
                path = Path(folder, name)
                status = path.stat()
                content = path.read_bytes() if name in ("zarr.json", ".zarray", ".zattrs") else b""
                entry = str(path.relative_to(self.array_path)), status.st_size, status.st_mtime_ns, content
                digest.update(repr(entry).encode())
        return digest.hexdigest()

    def _read_at_once(self, region: Region) -> NDArray[Any]:
        try:
            pixels = _reader(self.array_path, self.zarr_format, self.opening)(region.slices)
        except MemoryError:
            raise
        except Exception as error:
            raise InputError(f"cannot read {self.array_path}, which may be damaged: {first_line(error)}") from error
        return np.asarray(pixels, self.dtype)


def open_zarr(path: Path, level: int, array_name: str | None) -> ZarrSource:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about stray files in groups, and codecs outside the specification
            root = zarr.open(path, mode="r") if _has_metadata(path) else None
            array, names, is_ome = _choose_array(path, root, level, array_name)
    except TilepipeError:
        raise
    except Exception as error:
        raise InputError(f"the Zarr metadata in {path} cannot be read: {first_line(error)}") from error
    nodata, unread = _nodata(array, is_ome)
    dropped = set(array.attrs) - {*_NODATA_KEYS, "_ARRAY_DIMENSIONS", "tilepipe"}
    notes = [] if array is root else ["the output is a bare array: it will not carry the group's metadata"]
    notes += [f"the output will not carry the attributes {', '.join(sorted(dropped))}"] if dropped else []
    version = array.metadata.zarr_format
    name = f" array {array.path}" if array.path else ""
    shards = f" in shards of {format_shape(array.shards)}" if array.shards else ""
    return ZarrSource(
        path=path,
        shape=tuple(array.shape),
        dtype=native_type(array.dtype),
        axis_names=tuple(names) if names and len(names) == array.ndim else (None,) * array.ndim,
        grain=tuple(map(min, array.chunks, array.shape)),
        storage=f"Zarr v{version}{name}, chunks of {format_shape(array.chunks)}{shards}",
        nodata=nodata,
        unread_missing=unread,
        choice={"array": array.path},
        notes=tuple(notes),
        array_path=path / array.path,
        zarr_format=version,
        opening=uuid.uuid4().hex,
    )


@lru_cache(maxsize=8)
def _reader(path: Path, zarr_format: int, opening: str) -> Callable[[tuple[slice, ...]], Any]:
    spec = {"driver": "zarr3" if zarr_format == 3 else "zarr", "kvstore": {"driver": "file", "path": f"{path}/"}}
    try:
        store = tensorstore.open(spec, read=True).result()
    except ValueError:
        # TensorStore lacks some codecs and filters.
        return zarr.open_array(path, mode="r").__getitem__
    return lambda slices: store[slices].read().result()


def _choose_array(path: Path, root: Any, level: int, name: str | None) -> tuple[Any, list[str | None] | None, bool]:
    """The array, its axis names if anything states them, and whether it is part of an OME-Zarr image."""
    node = root
    if name is not None:
        if ".." in Path(name).parts or not _has_metadata(path / name.strip("/")):
            raise RequestError(f"{path} holds no array {name!r}; leave out --array to take or list its images")
        node = zarr.open(path, path=name.strip("/"), mode="r")
    if node is None:
        raise InputError(f"{path} is a folder but no Zarr store; give a TIFF file, or the folder of a Zarr store")
    if isinstance(node, zarr.Group) and not _pyramid(node):
        images = _images(node)
        if not images:
            raise InputError(f"{path} is a Zarr group with no image in it")
        if len(images) > 1:
            listed = ", ".join(sorted(image.path for image in images)[:8])
            raise RequestError(f"{path} holds {len(images)} images; pick one with --array ({listed})")
        node = images[0]
    pyramid = _pyramid(node)
    levels = [node[dataset["path"]] for dataset in pyramid["datasets"]] if pyramid else [node]
    if not 0 <= level < len(levels):
        raise RequestError(f"{path} has no level {level}; use --level 0 to {len(levels) - 1}")
    array = levels[level]
    names = [axis["name"] if isinstance(axis, dict) else axis for axis in pyramid.get("axes", ())]
    own_names = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    return array, names or own_names, bool(pyramid) or _is_pyramid_level(path / array.path)


def _has_metadata(path: Path) -> bool:
    return any((path / name).is_file() for name in ZARR_METADATA)


def _is_pyramid_level(path: Path) -> bool:
    return (path.parent / ".zgroup").is_file() and bool(_pyramid(zarr.open_group(path.parent, mode="r")))


def _pyramid(node: Any) -> dict[str, Any]:
    """An OME-Zarr image's description, or nothing."""
    attributes: Any = node.attrs if isinstance(node, zarr.Group) else {}
    pyramids = attributes.get("ome", attributes).get("multiscales")
    return pyramids[0] if isinstance(pyramids, list) and pyramids else {}


def _images(group: Any) -> list[Any]:
    found = [array for _, array in group.arrays() if array.ndim >= 2]
    for _, child in group.groups():
        found += [child] if _pyramid(child) else _images(child)
    return found


def _nodata(array: Any, is_ome: bool) -> tuple[Number | None, str | None]:
    """The declared value, or what is wrong with it.

    Zarr's own fill value stands for unwritten chunks. Only xarray's v2 convention makes it mean "missing"; OME-Zarr
    borrows xarray's attribute for axis names, but its zeros are real.
    """
    attributes = array.attrs.asdict()
    declared = next((attributes[key] for key in _NODATA_KEYS if key in attributes), None)
    if declared is None and array.metadata.zarr_format == 2 and "_ARRAY_DIMENSIONS" in attributes and not is_ome:
        declared = array.fill_value
    if isinstance(declared, list) and len(declared) == 1:
        (declared,) = declared
    try:
        if isinstance(declared, str) and declared.endswith("="):
            (declared,) = struct.unpack("<d", base64.b64decode(declared))  # how xarray writes a float in v3
        return None if declared is None else as_number("nodata", declared), None
    except (ValueError, struct.error):
        return None, f"the nodata value {declared!r}"
