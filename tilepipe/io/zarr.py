"""Zarr v2 and v3 input: zarr-python reads the metadata, and TensorStore, which is several times faster, the chunks."""

import base64
import hashlib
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
from tilepipe.geometry.regions import Region, format_shape
from tilepipe.io.source import Source


@dataclass(frozen=True)
class ZarrSource(Source):
    array_path: Path
    zarr_format: int
    opening: str  # tells this opening from others of the path, whose store may have been replaced since

    def read(self, region: Region) -> NDArray[Any]:
        try:
            pixels = _reader(self.array_path, self.zarr_format, self.opening)(region.slices)
        except MemoryError:
            raise
        except Exception as error:
            raise InputError(f"cannot read {self.array_path}, which may be damaged: {first_line(error)}") from error
        return np.asarray(pixels, self.dtype)

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for folder, folders, names in os.walk(self.array_path, followlinks=True):
            folders.sort()
            for name in sorted(names):
                path = Path(folder, name)
                status = path.stat()
                digest.update(
                    repr((str(path.relative_to(self.array_path)), status.st_size, status.st_mtime_ns)).encode()
                )
        return digest.hexdigest()


def open_zarr(path: Path, level: int, array_name: str | None) -> ZarrSource:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about stray files in groups, and codecs outside the specification
            root = zarr.open(path, mode="r")
            array, names = _choose_array(path, root, level, array_name)
    except TilepipeError:
        raise
    except Exception as error:
        raise InputError(f"the Zarr metadata in {path} cannot be read: {first_line(error)}") from error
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
        nodata=_nodata(path, array),
        has_mask=False,
        notes=() if array is root else ("the output is a bare array: it will not carry the group's metadata",),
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


def _choose_array(path: Path, root: Any, level: int, name: str | None) -> tuple[Any, list[str | None] | None]:
    """The array, and its axis names if anything states them."""
    node = root
    if name is not None:
        node = root.get(name) if isinstance(root, zarr.Group) else None
        if node is None:
            raise RequestError(f"{path} holds no array {name!r}; leave out --array to take or list its images")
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
    return array, names or getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")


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


def _nodata(path: Path, array: Any) -> Number | None:
    """Zarr's own fill value stands for unwritten chunks; only xarray's v2 convention makes it mean "missing"."""
    attributes = array.attrs.asdict()
    declared = next((attributes[key] for key in ("nodata", "missing_value", "_FillValue") if key in attributes), None)
    if declared is None and array.metadata.zarr_format == 2 and "_ARRAY_DIMENSIONS" in attributes:
        declared = array.fill_value
    if isinstance(declared, str) and declared.endswith("=") and len(declared) == 12:
        (declared,) = struct.unpack("<d", base64.b64decode(declared))  # how xarray writes a float in v3
    try:
        return None if declared is None else as_number("nodata", declared)
    except RequestError as error:
        raise InputError(f"{path} declares the nodata value {declared!r}, which is not a number") from error
