"""Zarr v2 and v3 input: zarr-python reads the metadata, and TensorStore, which is several times faster, the chunks."""

import hashlib
import json
import math
import os
import uuid
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore
from numpy.typing import NDArray

from tilepipe.errors import InputError, RequestError, TilepipeError, first_line
from tilepipe.geometry.axis_names import role_of
from tilepipe.geometry.pixels import native_type
from tilepipe.geometry.regions import Grid, Region, format_shape, round_up
from tilepipe.io.layouts.layout import MASK_FOLDER
from tilepipe.io.metadata import GEOSPATIAL, OWN_ATTRIBUTE, Metadata
from tilepipe.io.opening import is_zarr
from tilepipe.io.source import Source, most_decoded_at_once, noting_failure
from tilepipe.io.zarr import conventions, ome
from tilepipe.io.zarr.choosing import choose_levels, ome_image_of
from tilepipe.io.zarr.georeference import georeference_of
from tilepipe.io.zarr.nodes import mended_metadata, open_node, sibling


@dataclass(frozen=True, kw_only=True)
class ZarrSource(Source):
    holds_all_blocks: bool = True
    array_path: Path
    group: Path | None  # whose attributes describe it
    helpers: tuple[Path, ...]  # its coordinates and grid mapping
    zarr_format: int
    opening: str  # tells this opening from others of the path, whose store may have been replaced since

    def read(self, region: Region) -> NDArray[Any]:
        chunks = Grid(self.shape, self.grain)
        spans = zip(region.start, region.stop, self.grain, strict=True)
        decoded = math.prod(round_up(stop, side) - start // side * side for start, stop, side in spans)
        if decoded <= most_decoded_at_once(region.size):
            return self._read_at_once(region)
        # TensorStore would hold every chunk at once, for the little that is wanted of each.
        pixels = np.empty(region.shape, self.dtype)
        for index in chunks.touched_by(region):
            part = chunks.region(index).intersect(region)
            pixels[part.relative_to(region.start).slices] = self._read_at_once(part)
        return pixels

    @property
    def parts(self) -> tuple[Path, ...]:
        is_image = self.group is not None and bool(ome.pyramids_of(open_node(self.group)))
        return self.path, *self.helpers, *([self.group] if self.group and is_image else [])

    def read_mask(self, region: Region, pixels: NDArray[Any]) -> NDArray[np.bool_]:
        return ~replace(self, array_path=self.array_path / MASK_FOLDER, dtype=np.dtype(bool)).read(region)

    def pixel_files(self) -> list[Path]:
        found = []
        for top in self.array_path, *self.helpers:
            for folder, folders, names in os.walk(top, followlinks=True):
                folders.sort()
                found += [Path(folder, name) for name in sorted(names) if not name.endswith(".aux.xml")]
        return found

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for top in self.array_path, *self.helpers:
            for folder, folders, names in os.walk(top, followlinks=True):
                folders.sort()
                # GDAL leaves its statistics in any store that it looks at.
                for path in (Path(folder, name) for name in sorted(names) if not name.endswith(".aux.xml")):
                    status = path.stat()
                    content = path.read_bytes() if path.name in ("zarr.json", ".zarray", ".zattrs") else b""
                    digest.update(
                        repr((str(path.relative_to(top)), status.st_size, status.st_mtime_ns, content)).encode()
                    )
        for path in [self.group / "zarr.json", self.group / ".zattrs"] if self.group else []:
            attributes = json.loads(path.read_bytes()) if path.is_file() else {}
            # Not the rest: consolidating a group's metadata changes no image.
            digest.update(json.dumps(attributes.get("attributes", attributes), sort_keys=True).encode())
        return digest.hexdigest()

    def _read_at_once(self, region: Region) -> NDArray[Any]:
        try:
            pixels = _reader(self.array_path, self.zarr_format, self.opening)(region.slices)
        except MemoryError:
            raise
        except Exception as error:
            raise InputError(f"cannot read {self.array_path}, which may be damaged: {first_line(error)}") from error
        return np.asarray(pixels, self.dtype)


def open_zarr(path: Path, series: int | None, level: int, array_name: str | None) -> ZarrSource:
    try:
        # It warns of stray files in groups, and of codecs outside the specification.
        with warnings.catch_warnings(action="ignore"):
            levels = choose_levels(path, series, array_name)
            if not 0 <= level < len(levels):
                raise RequestError(f"{path} has no level {level}; use --level 0 to {len(levels) - 1}")
            if not is_zarr(levels[level]):
                raise InputError(f"{path} lists the array {levels[level]}, which is missing; copy the store again")
            return _open_array(path, levels[level], tuple(open_node(each).shape for each in levels if is_zarr(each)))
    except TilepipeError:
        raise
    except Exception as error:
        raise InputError(f"the Zarr metadata in {path} cannot be read: {first_line(error)}") from error


def open_array(folder: Path) -> ZarrSource:
    """Just its pixels, whatever its attributes and its group say."""
    try:
        with warnings.catch_warnings(action="ignore"):
            array = open_node(folder)
            shape, names, grain = tuple(array.shape), (None,) * array.ndim, tuple(map(min, array.chunks, array.shape))
            dtype, version = native_type(array.dtype), array.metadata.zarr_format
    except Exception as error:
        raise InputError(f"the Zarr metadata in {folder} cannot be read: {first_line(error)}") from error
    plain: dict[str, Any] = {"storage": "", "nodata": None, "choice": {}, "levels": (), "group": None, "helpers": ()}
    own = {"array_path": folder, "zarr_format": version, "opening": uuid.uuid4().hex}
    return ZarrSource(path=folder, shape=shape, dtype=dtype, axis_names=names, grain=grain, **plain | own)


def _open_array(path: Path, folder: Path, levels: tuple[Any, ...]) -> ZarrSource:
    array, image = open_node(folder), ome_image_of(folder)
    native_type(array.dtype, str(folder))
    names, notes = conventions.axis_names(folder, array), list[str]()
    stated = [] if image is None else ome.axis_names(ome.pyramids_of(open_node(image[0]))[0])
    if len(stated) == array.ndim:
        names = tuple(stated)
    own = array.attrs.get(OWN_ATTRIBUTE)
    # A program that cut the array may have copied its attributes.
    own = own if isinstance(own, dict) and own.get("shape") == list(array.shape) else {}
    has_mask = bool(own.get("mask")) and is_zarr(folder / MASK_FOLDER)
    nodata, unread = conventions.declared_nodata(folder, array, image is not None)
    version, name = array.metadata.zarr_format, "" if folder == path else str(folder.relative_to(path))
    shards = f" in shards of {format_shape(array.shards)}" if array.shards else ""
    metadata = _metadata(folder, array, own, image, notes)
    helpers = [each.path for each in metadata.coordinates]
    if sibling(folder, mapping := conventions.mapping_name(array)) is not None:
        helpers.append(folder.parent / mapping)
    return ZarrSource(
        path=path,
        shape=tuple(array.shape),
        dtype=conventions.pixel_type(array),
        axis_names=names,
        grain=tuple(map(min, array.chunks, array.shape)),
        storage=f"Zarr v{version}{name and f' array {name}'}, chunks of {format_shape(array.chunks)}{shards}",
        nodata=nodata,
        choice={"array": name},
        levels=levels,
        has_mask=has_mask,
        unread_missing="a mask whose folder is gone" if own.get("mask") and not has_mask else unread,
        metadata=metadata,
        notes=tuple(notes),
        array_path=folder,
        group=image[0] if image else folder.parent if is_zarr(folder.parent) and metadata.georeference else None,
        helpers=tuple(helpers),
        zarr_format=version,
        opening=uuid.uuid4().hex,
    )


def _metadata(
    folder: Path, array: Any, own: dict[str, Any], image: tuple[Path, int] | None, notes: list[str]
) -> Metadata:
    """The conventions that other programs know overrule our own attribute, since those may have edited them."""
    metadata = Metadata()
    with noting_failure(f"attribute {OWN_ATTRIBUTE}", notes):
        metadata = Metadata.from_json(own) if own else metadata
    with noting_failure("scale and other attributes", notes):
        stated = conventions.attribute_metadata(folder, array)
        channels = metadata.channels or stated.channels
        metadata = replace(metadata, channels=channels, scalings=stated.scalings, attributes=stated.attributes)
        metadata = replace(metadata, group_attributes=stated.group_attributes)
    if image is not None and len(ome.pyramids_of(open_node(image[0]))) > 1:
        notes.append("the image has several pyramids, of which the first is taken; --array picks any array")
    if image is not None and is_zarr(image[0] / "labels"):
        notes.append("the image's labels are not copied to the output")
    with noting_failure("georeference" if image is None else "pixel size and channels", notes):
        return _on_a_map(metadata, folder, array, notes) if image is None else _in_an_image(metadata, array, *image)
    return metadata


def _in_an_image(metadata: Metadata, array: Any, image: Path, level: int) -> Metadata:
    if (count := len(ome.axis_names(ome.pyramids_of(open_node(image))[0]))) != array.ndim:
        raise ValueError(f"it names {count} axes for an array of {array.ndim}")
    stated = ome.image_metadata(image, open_node(image), level)
    domain = metadata.domain or stated.domain
    return replace(metadata, domain=domain, name=stated.name, spacings=stated.spacings, channels=stated.channels)


def _on_a_map(metadata: Metadata, folder: Path, array: Any, notes: list[str]) -> Metadata:
    coordinates = conventions.coordinates_of(folder, array)
    place = georeference_of(folder, array, coordinates, notes) or metadata.georeference
    roles = {role_of(name) for each in coordinates for name in each.dimensions}
    domain = metadata.domain or (GEOSPATIAL if place is not None or roles >= {"y", "x"} else None)
    return replace(metadata, domain=domain, georeference=place, coordinates=coordinates)


@lru_cache(maxsize=8)
def _reader(path: Path, zarr_format: int, opening: str) -> Callable[[tuple[slice, ...]], Any]:
    spec = {"driver": "zarr3" if zarr_format == 3 else "zarr", "kvstore": {"driver": "file", "path": f"{path}/"}}
    try:
        mended = mended_metadata(path)
        opened = tensorstore.open(
            {**spec, **({"metadata": mended} if mended else {})}, read=True, open=True, assume_metadata=bool(mended)
        )
        store = opened.result()
    except ValueError:
        # TensorStore lacks some codecs and filters.
        return open_node(path).__getitem__  # type: ignore[no-any-return]
    return lambda slices: store[slices].read().result()
