"""Zarr v2 and v3 input, in a folder or a zip file."""

import hashlib
import json
import math
import os
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.checkpoint.folders import MASK_FOLDER
from tilepipe.errors import InputError, TilepipeError, first_line
from tilepipe.formats.metadata import RANGE_ATTRIBUTES
from tilepipe.formats.result_metadata import keeps_intensities, keeps_range
from tilepipe.formats.source import Source, most_decoded_at_once, require_level
from tilepipe.formats.stored_chunks import StoredChunks
from tilepipe.formats.zarr import conventions, gdal, ome
from tilepipe.formats.zarr.archive import archive_of
from tilepipe.formats.zarr.chunk_files import ChunkFiles
from tilepipe.formats.zarr.chunks import chunk_reader, is_misnamed, stated_naming, zarr_array
from tilepipe.formats.zarr.fetched_chunks import read_fetched
from tilepipe.formats.zarr.first_release import first_release_steps
from tilepipe.formats.zarr.geozarr import inherited
from tilepipe.formats.zarr.image_choice import choose_levels, ome_image_of, store_root
from tilepipe.formats.zarr.metadata import describe_array, image_attribute
from tilepipe.formats.zarr.missing import ValueMask, missing_pixels
from tilepipe.formats.zarr.nodes import Node, is_node, open_node
from tilepipe.geometry.axis_names import role_of
from tilepipe.geometry.pixels import native_type
from tilepipe.geometry.regions import Grid, Region, format_shape, round_up
from tilepipe.storage.failures import failing_as
from tilepipe.storage.paths import relative, stamp_of
from tilepipe.storage.snapshots import snapshot
from tilepipe.storage.urls import ZARR_METADATA, Location, Url

_MOST_SAMPLED_BYTES = 2**26


@dataclass(frozen=True, kw_only=True)
class ZarrSource(Source):
    holds_all_chunks: bool = True
    array_path: Location
    opening: str  # tells this opening from others of the path, whose store may have been replaced since
    chunk_files: ChunkFiles | None = None
    group: Location | None = None  # whose attributes describe it
    helpers: tuple[Location, ...] = ()  # its coordinates and grid mapping
    as_stated: bool = False  # its chunks are sought only where its metadata says
    has_stored_mask: bool = False
    value_mask: ValueMask | None = None
    alpha_axis: int | None = None  # whose last band hides all where it is 0

    def read(self, region: Region) -> NDArray[Any]:
        chunks = Grid(self.shape, self.chunk_shape)
        spans = zip(region.start, region.stop, self.decoded_chunk_shape or self.chunk_shape, strict=True)
        decoded = math.prod(round_up(stop, side) - start // side * side for start, stop, side in spans)
        if decoded <= most_decoded_at_once(region.size):
            return self._read_at_once(region)
        # TensorStore would hold every chunk at once, for the little that is wanted of each.
        pixels = np.empty(region.shape, self.dtype)
        for index in chunks.touched_by(region):
            part = chunks.region(index).intersect(region)
            pixels[part.relative_to(region.start).slices] = self._read_at_once(part)
        return pixels

    def stored_chunks(self, region: Region) -> StoredChunks:
        assert self.chunk_files is not None
        return self.chunk_files.stored_chunks(region)

    @property
    def parts(self) -> tuple[Location, ...]:
        is_image = self.group is not None and bool(ome.pyramids_of(open_node(self.group)))
        return self.path, *self.helpers, *([self.group] if self.group and is_image else [])

    def read_mask(self, region: Region, pixels: NDArray[Any]) -> NDArray[np.bool_]:
        is_hidden = self.value_mask.hides(pixels) if self.value_mask else np.zeros((), bool)
        if self.has_stored_mask:
            mask = replace(self, array_path=self.array_path / MASK_FOLDER, dtype=np.dtype(bool))
            is_hidden = is_hidden | ~mask.read(region)
        if (axis := self.alpha_axis) is not None:
            if region.stop[axis] < self.shape[axis]:
                pixels = self.read(region.along(axis, self.shape[axis] - 1, self.shape[axis]))
            is_hidden = is_hidden | (pixels.take([-1], axis) == 0)
        return is_hidden

    def pixel_files(self) -> list[Location]:
        if archive := archive_of(self.array_path):
            return [archive.path]
        return [path for top in (self.array_path, *self.helpers) for path in _files_under(top)]

    def sidecar_content(self) -> bytes:
        node = open_node(self.array_path)
        return json.dumps(inherited(node)[1:], sort_keys=True).encode() + gdal.sidecar_content(node)

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        if archive := archive_of(self.array_path):
            status, checksums = archive.path.stat(), [member.CRC for member in archive.members.values()]
            digest.update(repr((status.st_size, status.st_mtime_ns, checksums)).encode())
            return digest.hexdigest()
        for top in self.array_path, *self.helpers:
            for path in _files_under(top):
                content = path.read_bytes() if path.name in ("zarr.json", ".zarray", ".zattrs") else b""
                digest.update(repr((str(relative(path, top)), *stamp_of(path), content)).encode())
        for path in [self.group / "zarr.json", self.group / ".zattrs"] if self.group else []:
            attributes = json.loads(path.read_bytes()) if path.is_file() else {}
            # Not the rest: consolidating a group's metadata changes no image.
            digest.update(json.dumps(attributes.get("attributes", attributes), sort_keys=True).encode())
        return digest.hexdigest()

    def _read_at_once(self, region: Region) -> NDArray[Any]:
        try:
            pixels = _reader(self.array_path, self.opening, self.as_stated, self.chunk_files)(region)
        except (MemoryError, TilepipeError):
            raise
        except Exception as error:
            raise InputError(f"cannot read {self.array_path}, which may be damaged: {first_line(error)}") from error
        return np.asarray(pixels, self.dtype)


def open_zarr(path: Location, series: int | None, level: int, array_name: str | None) -> ZarrSource:
    with failing_as(InputError, f"the Zarr metadata in {path} cannot be read", Exception):
        root = store_root(path)
        levels = choose_levels(root, series, array_name)
        require_level(path, level, len(levels))
        if not is_node(levels[level]):
            raise InputError(f"{path} lists the array {levels[level]}, which is missing; copy the store again")
        source = _open_image(open_node(levels[level]), "/".join(relative(levels[level], root).parts))
        return replace(source, path=path, levels=tuple(open_node(each).shape for each in levels if is_node(each)))


@snapshot()
def open_array(folder: Location) -> ZarrSource:
    """Just its pixels, as any program finds them, whatever its attributes and its group say."""
    with failing_as(InputError, f"the Zarr metadata in {folder} cannot be read", Exception):
        return replace(_plain_source(folder, zarr_array(open_node(folder), as_stated=True)), as_stated=True)


def _plain_source(folder: Location, array: Any) -> ZarrSource:
    return ZarrSource(
        path=folder,
        shape=tuple(array.shape),
        dtype=native_type(array.dtype, str(folder)),
        axis_names=(None,) * array.ndim,
        chunk_shape=tuple(map(min, array.chunks, array.shape)),
        decoded_chunk_shape=tuple(array.chunks),
        storage="",
        nodata=None,
        choice={},
        levels=(),
        array_path=folder,
        opening=uuid.uuid4().hex,
    )


def _open_image(node: Node, name: str) -> ZarrSource:
    folder, array, image = node.folder, zarr_array(node), ome_image_of(node.folder)
    names, metadata, notes, reading = describe_array(node, image)
    helpers = [each.path for each in metadata.coordinates]
    if mapping := node.sibling(conventions.mapping_name(node)):
        helpers.append(mapping.folder)
    kind = f"Zarr v{node.zarr_format}{name and f' array {name}'}{' in a zip file' * bool(archive_of(folder))}"
    shards = f" in shards of {format_shape(array.shards)}" if array.shards else ""
    source = replace(
        _plain_source(folder, array),
        dtype=conventions.pixel_type(node, array.dtype),
        axis_names=names,
        chunk_files=(files := ChunkFiles.of(node, array)),
        encoding=files and files.encoding,
        storage=f"{kind}, chunks of {format_shape(array.chunks)}{shards}",
        choice={"array": name},
        reading=2 if is_misnamed(node) else reading,
        metadata=metadata,
        notes=tuple(notes),
        group=image[0].folder if image else folder.parent if node.group and metadata.georeference else None,
        helpers=tuple(helpers),
    )
    return _with_missing(source, node, array, is_ome=image is not None)


def _with_missing(source: ZarrSource, node: Node, array: Any, *, is_ome: bool) -> ZarrSource:
    metadata, steps = source.metadata, first_release_steps(node)
    is_stale = keeps_intensities(steps) and not keeps_range(steps)
    missing = missing_pixels(node, array, lambda: _middle_chunk(source), is_ome=is_ome, has_range=not is_stale)
    attributes = {key: value for key, value in metadata.attributes.items() if key not in RANGE_ATTRIBUTES}
    is_masked = bool(image_attribute(node).get("mask"))
    has_stored_mask = is_masked and is_node(node.folder / MASK_FOLDER)
    alpha_axis = None if is_masked or missing.nodata is not None else _alpha_axis(source)
    return replace(
        source,
        nodata=missing.nodata,
        has_mask=has_stored_mask or bool(missing.mask) or alpha_axis is not None,
        unread_missing="a mask whose folder is gone" if is_masked and not has_stored_mask else missing.unread,
        reading=max(source.reading, missing.reading, 1 + (alpha_axis is not None)),
        metadata=replace(metadata, attributes={**attributes, **missing.range_attributes}),
        has_stored_mask=has_stored_mask,
        value_mask=missing.mask,
        alpha_axis=alpha_axis,
    )


def _alpha_axis(source: Source) -> int | None:
    """As in GDAL, it is the last of two or four bands, of 8 or 16 bits."""
    count = {"rgba": 4, "gray-alpha": 2}.get(source.metadata.colors or "")
    axes = [axis for axis, name in enumerate(source.axis_names) if name and role_of(name) == "c"]
    return axes[-1] if axes and source.shape[axes[-1]] == count and source.dtype in (np.uint8, np.uint16) else None


def _middle_chunk(source: Source) -> NDArray[Any]:
    """No pixels, if it is large."""
    if 0 in source.shape or source.decoded_chunk_bytes > _MOST_SAMPLED_BYTES:
        return np.empty(0, source.dtype)
    chunks = Grid(source.shape, source.chunk_shape)
    return source.read(chunks.region(tuple(count // 2 for count in chunks.counts)))


def _files_under(top: Location) -> list[Location]:
    if isinstance(top, Url):
        if not (top.is_dir() and top.can_list):  # then only its metadata can be known
            return [*top.files_among([*ZARR_METADATA, ".zattrs"])]
        return [top / name for name in top.tree() if not name.endswith(".aux.xml")]
    found = list[Location]()
    for folder, folders, names in os.walk(top, followlinks=True):
        folders.sort()
        # GDAL leaves its statistics in any store that it looks at.
        found += [Path(folder, name) for name in sorted(names) if not name.endswith(".aux.xml")]
    return found


@lru_cache(maxsize=8)
def _reader(folder: Location, opening: str, as_stated: bool, files: ChunkFiles | None) -> Callable[[Region], Any]:
    with snapshot(is_fresh=True, lists=False):
        node = open_node(folder)
        if isinstance(folder, Path):
            read = chunk_reader(node, as_stated=as_stated)
            return lambda region: read(region.slices)
        # The chunks' names have been looked into, and no worker need list them again.
        array = zarr_array(
            node, as_stated=as_stated or (files is not None and files.naming == stated_naming(node.document))
        )
        if files is None or files.folder != folder:
            files = ChunkFiles.of(node, array, as_stated=as_stated)
    if files is None:
        return lambda region: array[region.slices]
    fill = 0 if array.fill_value is None else array.fill_value
    return lambda region: read_fetched(files, fill, region, lambda part: array[part.slices])
