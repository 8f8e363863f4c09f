"""Reads regions of a TIFF image by offset, without the locks and copies of tifffile's array interface."""

import itertools
import math
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilepipe.errors import InputError, first_line
from tilepipe.formats.stored_chunks import Encoding, StoredChunks
from tilepipe.formats.tiff import gdal
from tilepipe.formats.tiff.byte_counts import stated_lengths, true_lengths
from tilepipe.formats.tiff.complaints import complaints_about
from tilepipe.formats.tiff.parser import damaged
from tilepipe.formats.tiff.stream_ends import early_end_test, lacks_lzw_end
from tilepipe.formats.tiff.tile_rows import TileRows, lay_side_by_side
from tilepipe.geometry.buffers import empty_block
from tilepipe.geometry.pixels import as_pixel
from tilepipe.geometry.regions import Grid, Region, Shape
from tilepipe.storage.failures import reading_input
from tilepipe.storage.ranges import Fetched, File, Pinned, read_at
from tilepipe.storage.urls import Location, Url
from tilepipe.values import Number

# Up to this many bytes a row, whole rows of an uncompressed image are better read in one call than parts in many.
_WHOLE_ROW_BYTES = 2**17
# Newer tifffile fills up a tile or strip that decodes short, and only logs it.
_PADDED = re.compile("truncated|padded")
# A tile or strip this large cannot have shrunk this much. Decoders crash on such claims instead of refusing them.
_HUGE_SEGMENT_BYTES, _IMPOSSIBLE_RATIO = 2**30, 2**16
_IMPOSSIBLE_OVERHANG = 64  # nor be this many times as large as its image
_CODECS = {1: "none", 5: "lzw", 8: "zlib", 32946: "zlib", 50000: "zstd"}


class _Page(NamedTuple):
    path: str | Pinned
    directory: int  # its offset
    offsets: NDArray[np.int64]
    lengths: NDArray[np.int64]
    jpeg_tables: bytes | None


@dataclass(frozen=True)
class _Pages:
    """As columns, since a recording may have millions."""

    paths: Sequence[str | Pinned]
    directories: NDArray[np.int64]
    offsets: NDArray[np.int64]
    lengths: NDArray[np.int64]
    jpeg_tables: Sequence[bytes | None]

    def __getitem__(self, number: int) -> _Page:
        directory = int(self.directories[number])
        return _Page(
            self.paths[number], directory, self.offsets[number], self.lengths[number], self.jpeg_tables[number]
        )


class PageReader:
    """An image is a run of pages, each with the axes (separate sample, depth, y, x, interleaved sample)."""

    def __init__(self, path: Location, image: Any, nodata: Number | None) -> None:
        key = image.keyframe
        if key.dtype is None:
            raise InputError(f"{path} has pixels of {key.bitspersample} bits in a format that cannot be read")
        self.path, self.shape, self.nodata = path, tuple(image.shape), nodata
        self._needs_gdal = gdal.needs_gdal(key)
        self._stored_type, self._transform = np.dtype(key.dtype).newbyteorder("="), image.transform
        self.dtype = self._transform(np.zeros(0, self._stored_type)).dtype if self._transform else self._stored_type
        self._is_swapped = not self._stored_type.newbyteorder(key.parent.byteorder).isnative
        is_plain = (
            key.compression == key.predictor == key.fillorder == 1 and not self._needs_gdal and not key.is_subsampled
        )
        self.is_raw = bool(is_plain and not key.is_tiled and key.bitspersample == 8 * self._stored_type.itemsize)
        self._decode, self._jpeg_header, self._is_tiled = key.decode, key.jpegheader, key.is_tiled
        self._is_lzw = _CODECS.get(key.compression) == "lzw"
        self._tile_rows, self._ends_early = TileRows.of(key), early_end_test(key)

        piece = (
            (key.tiledepth, key.tilelength, key.tilewidth) if key.is_tiled else (1, key.rowsperstrip, key.imagewidth)
        )
        self._segments = Grid(tuple(key.shaped), (1, *piece, key.shaped[4]))
        self._page_axes, self._leading = _match_axes(path, tuple(image.shape), self._segments.shape)
        self.segment_bytes = math.prod(self._segments.tile_shape) * self.dtype.itemsize
        self.reading = 1
        self._pages = self._list_pages(image)
        names = dict.fromkeys(map(str, self._pages.paths))
        self.files: tuple[Location, ...] = (path,) if isinstance(path, Url) else tuple(map(Path, names))

        least = list(self._segments.tile_shape)
        if self.is_raw:
            is_whole = isinstance(path, Url) or least[3] * least[4] * self.dtype.itemsize <= _WHOLE_ROW_BYTES
            least[2:4] = 1, least[3] if is_whole else 1
        sides = dict(zip(self._page_axes, least, strict=True))
        self.chunk_shape = tuple(min(length, sides.get(axis, 1)) for axis, length in enumerate(image.shape))
        self.encoding = None if self.is_raw or self._needs_gdal or self._transform else self._encoding(key)

    def stored_chunks(self, region: Region) -> StoredChunks:
        assert self.encoding is not None
        touched, count, segments = self.encoding.touched_by(region), len(self._leading), self._segments
        ranges = (
            range(1) if axis is None else range(touched.start[axis], touched.stop[axis]) for axis in self._page_axes
        )
        indices = np.meshgrid(*ranges, indexing="ij")
        numbers, sizes = (
            np.ravel_multi_index(indices, segments.counts).ravel(),
            np.full(indices[0].size, self.segment_bytes),
        )
        if not self._is_tiled:
            rows = segments.tile_shape[2]
            sizes = sizes // rows * np.minimum(rows, segments.shape[2] - rows * indices[2].ravel())
        grid, files = Grid(self._leading, (1,) * count), np.zeros(len(numbers), np.int64)
        pages = (
            self._pages[grid.number(index)]
            for index in grid.touched_by(Region(region.start[:count], region.stop[:count]))
        )
        return StoredChunks.joined(
            [
                StoredChunks([page.path], files, at := page.offsets[numbers], page.lengths[numbers] * (at != 0), sizes)
                for page in pages
            ]
        )

    def _encoding(self, key: Any) -> Encoding | None:
        dtype, sides = self._stored_type.newbyteorder(key.parent.byteorder), self._segments.tile_shape
        predictor = 1 if key.compression == 1 else {"f": 3, "i": 2, "u": 2}.get(dtype.kind)
        is_plain = key.bitspersample == 8 * dtype.itemsize and key.fillorder == 1 and not key.is_subsampled
        along = dict(zip(self._page_axes, sides, strict=True))
        chunk_shape = tuple(along.get(axis, 1) for axis in range(len(self.shape)))
        if not is_plain or dtype.kind == "b" or key.compression not in _CODECS or key.predictor not in (1, predictor):
            return None
        # A tile may reach past an axis of length 1, which the image then lacks.
        if sides[1] > 1 or math.prod(chunk_shape) != math.prod(sides):
            return None
        return Encoding(_CODECS[key.compression], chunk_shape, dtype, int(key.predictor), sides[2:])

    def read_into(self, region: Region, out: NDArray[Any]) -> None:
        if self._transform is None:
            self._read_stored(region, out)
        else:
            self._read_stored(region, stored := empty_block(region.shape, self._stored_type))
            out[...] = self._transform(stored)

    def _read_stored(self, region: Region, out: NDArray[Any]) -> None:
        count = len(self._leading)
        within = Region(
            tuple(0 if axis is None else region.start[axis] for axis in self._page_axes),
            tuple(1 if axis is None else region.stop[axis] for axis in self._page_axes),
        )
        pages = Grid(self._leading, (1,) * count)
        wanted = pages.touched_by(Region(region.start[:count], region.stop[:count]))
        chosen = [self._pages[pages.number(index)] for index in wanted]
        read = self._read_rows if self.is_raw else self._read_tiles if self._tile_rows else self._read_segments
        read, fetched = self._read_by_gdal if self._needs_gdal else read, self._fetched(chosen, within)
        for page, place in zip(chosen, np.ndindex(region.shape[:count]), strict=True):
            target = out[*place, ...].reshape(within.shape, copy=False)
            if fetched is not None:
                read(fetched, page, within, target)
                continue
            # Not kept open: a stack may have more files than a process can hold.
            with reading_input(name := str(page.path)), Path(name).open("rb", buffering=0) as file:
                read(file.fileno(), page, within, target)

    def _fetched(self, pages: list[_Page], region: Region) -> Fetched | None:
        """From a URL, all that these pages hold of the region, before any of it is decoded."""
        if not isinstance(pinned := self._pages[0].path, Pinned):
            return None
        if self.is_raw:
            planes = list(itertools.product(*map(range, region.start[:2], region.stop[:2])))
            row_bytes = region.shape[3] * self._segments.shape[4] * self._stored_type.itemsize
            runs = (run for page in pages for plane in planes for run in self._runs_of_rows(page, region, *plane))
            wanted = [(start, (rows.stop - rows.start) * row_bytes) for start, rows in runs if start]
        else:
            numbers = list(map(self._segments.number, self._segments.touched_by(region)))
            places = (
                zip(page.offsets[numbers].tolist(), page.lengths[numbers].tolist(), strict=True) for page in pages
            )
            wanted = [each for listed in places for each in listed if all(each)]
        return Fetched(pinned, wanted)

    def _list_pages(self, image: Any) -> _Pages:
        key, count, segments = image.keyframe, math.prod(self._leading), len(self._segments)
        if len({page.keyframe.hash for page in image}) > 1:
            raise InputError(f"the planes of {self.path} differ in codec, byte order or tiling; export it again")
        for page in image:
            if (listed := len(page.dataoffsets)) != segments or len(stated_lengths(page)) != segments:
                listed = len(stated_lengths(page)) if listed == segments else listed
                raise damaged(self.path, f"it lists {listed} of {segments} tiles or strips")
        paths = [sys.intern(page.parent.filehandle.path) for page in image]  # tifffile joins a new string each time
        directories = [page.offset for page in image]
        tables, files = [page.jpegtables for page in image], {name: self._file_named(name) for name in set(paths)}
        sizes = {name: file.stat().st_size for name, file in files.items()}
        offsets = np.array([page.dataoffsets for page in image], np.int64)
        lengths = np.array([stated_lengths(page) for page in image], np.int64)
        if ((offsets == 0) != (lengths == 0)).any():
            stated = lengths.copy()
            for name, size in sizes.items():
                rows = np.array(paths) == name
                lengths[rows] = true_lengths(files[name], key, offsets[rows], lengths[rows], size)
            self.reading = 1 + bool((lengths != stated).any())
            if self.reading > 1 and self._needs_gdal and segments > 1:
                raise damaged(self.path, "the byte counts of its tiles or strips are 0")
        if len(paths) == 1 < count and key.is_contiguous and count * key.nbytes <= sizes[paths[0]]:
            offsets, lengths = offsets + key.nbytes * np.arange(count)[:, np.newaxis], np.repeat(lengths, count, 0)
            paths, directories, tables = paths * count, directories * count, tables * count
        if len(paths) != count:
            raise damaged(self.path, f"it holds {len(paths)} of its {count} planes")
        longest, most = lengths.max(axis=1), _IMPOSSIBLE_OVERHANG * key.nbytes
        is_shrunk = ((longest > 0) & (longest < self.segment_bytes / _IMPOSSIBLE_RATIO)).any()
        if self.segment_bytes > _HUGE_SEGMENT_BYTES and (is_shrunk or self.segment_bytes > most):
            raise damaged(self.path, f"it claims {self.segment_bytes:,} bytes of pixels for each tile or strip")
        for name, end in zip(paths, (offsets + lengths).max(axis=1).tolist(), strict=True):
            if end > sizes[name]:
                raise damaged(self.path, f"it ends at byte {sizes[name]:,}, but its pixels go on to {end:,}")
        places = [self.path.pinned()] * count if isinstance(self.path, Url) else paths
        return _Pages(places, np.array(directories, np.int64), offsets, lengths, tables)

    def _file_named(self, name: str) -> Location:
        return self.path if isinstance(self.path, Url) else Path(name)

    def _read_by_gdal(self, file: File, page: _Page, region: Region, out: NDArray[Any]) -> None:
        for index in self._segments.touched_by(region) if self._ends_early else ():
            if page.lengths[number := self._segments.number(index)]:
                self._encoded(file, page, number)
        gdal.read_directory(file if isinstance(file, Fetched) else Path(str(page.path)), page.directory, region, out)

    def _encoded(self, file: File, page: _Page, number: int) -> bytes:
        data = read_at(file, int(page.offsets[number]), int(page.lengths[number]))
        if len(data) < page.lengths[number] or (self._ends_early and self._ends_early(data, number)):
            raise damaged(self.path, f"tile or strip {number} ends early")
        return data

    def _read_tiles(self, file: File, page: _Page, region: Region, out: NDArray[Any]) -> None:
        rows, (_, _, height, width, samples) = self._tile_rows, self._segments.tile_shape
        assert rows is not None
        runs = Grid(self._segments.shape, (1, 1, height, width * rows.most_tiles, samples))
        # The runs begin at the region's first tile.
        shift = (0, 0, 0, region.start[3] // width * width, 0)
        for index in runs.touched_by(region.relative_to(shift)):
            part = Region.at(np.add(runs.region(index).start, shift).tolist(), runs.tile_shape).intersect(region)
            target = out[part.relative_to(region.start).slices]
            first, (y, x, sample) = self._segments.number_at(part.start), part.start[2:]
            numbers = slice(first, first + (part.stop[3] - 1) // width - x // width + 1)
            lines = slice(y % height, y % height + part.shape[2])
            tiles = rows.read(file, page.offsets[numbers].tolist(), page.lengths[numbers].tolist(), lines)
            if tiles is None:
                self._read_segments(file, page, part, target)
            else:
                lay_side_by_side(tiles[..., sample : part.stop[4]], x % width, target[0, 0])

    def _read_segments(self, file: File, page: _Page, region: Region, out: NDArray[Any]) -> None:
        for index in self._segments.touched_by(region):
            number, segment = self._segments.number(index), self._segments.region(index)
            part = segment.intersect(region)
            target = out[part.relative_to(region.start).slices]
            if not (page.offsets[number] and page.lengths[number]):
                target.fill(self._sparse_value())
                continue
            try:
                data = self._encoded(file, page, number)
                with complaints_about(_PADDED) as complaints:
                    decoded = self._decode(data, number, jpegtables=page.jpeg_tables, jpegheader=self._jpeg_header)[0]
            except (NotImplementedError, ImportError) as error:
                raise InputError(f"{self.path} is stored in a way that cannot be read: {first_line(error)}") from error
            except (ValueError, RuntimeError, IndexError) as error:
                raise damaged(self.path, f"tile or strip {number} does not decode: {first_line(error)}") from error
            pixels = decoded[np.newaxis][part.relative_to(segment.start).slices]
            if complaints or pixels.shape != target.shape:
                raise damaged(self.path, f"tile or strip {number} is too short")
            if self._is_lzw and lacks_lzw_end(data):
                # Only now, since the added byte could make up for a missing one.
                pixels = self._decode(data + b"\0", number)[0][np.newaxis][part.relative_to(segment.start).slices]
            target[...] = pixels

    def _read_rows(self, file: File, page: _Page, region: Region, out: NDArray[Any]) -> None:
        samples = self._segments.shape[4]
        is_direct = region.shape[4] == samples and out[0, 0].flags.c_contiguous
        whole = out if is_direct else empty_block((*region.shape[:4], samples), self._stored_type)
        for sample, layer in itertools.product(*map(range, region.start[:2], region.stop[:2])):
            plane, runs = (
                whole[sample - region.start[0], layer - region.start[1]],
                self._runs_of_rows(page, region, sample, layer),
            )
            for start, rows in runs:
                if start:
                    self._read_into(file, start, plane[rows].data.cast("B"))
            if self._is_swapped:
                plane.byteswap(inplace=True)
            plane[[rows.start for start, rows in runs if not start]] = self._sparse_value()
        if whole is not out:
            out[...] = whole[..., region.slices[4]]

    def _runs_of_rows(self, page: _Page, region: Region, sample: int, layer: int) -> list[tuple[int, slice]]:
        """Rows that follow one another in the file, with their offset; or a row that was never written, with 0."""
        width, samples = self._segments.shape[3:]
        pixel_bytes = samples * self._stored_type.itemsize
        strips, rows = np.divmod(np.arange(region.start[2], region.stop[2]), self._segments.tile_shape[2])
        numbers = strips + self._segments.number((sample, layer, 0, 0, 0))
        is_sparse = (page.offsets[numbers] == 0) | (page.lengths[numbers] == 0)
        if (~is_sparse & ((rows + 1) * width * pixel_bytes > page.lengths[numbers])).any():
            raise damaged(self.path, "a strip is too short for its rows")
        starts = (page.offsets[numbers] + (rows * width + region.start[3]) * pixel_bytes) * ~is_sparse
        is_break = (np.diff(starts) != region.shape[3] * pixel_bytes) | is_sparse[1:] | is_sparse[:-1]
        edges = [0, *(np.flatnonzero(is_break) + 1).tolist(), len(rows)]
        return list(zip(starts[edges[:-1]].tolist(), map(slice, edges[:-1], edges[1:]), strict=True))

    def _read_into(self, file: File, offset: int, buffer: memoryview) -> None:
        while buffer:
            count = os.preadv(file, [buffer], offset) if isinstance(file, int) else file.read_into(offset, buffer)
            if not count:
                raise damaged(self.path, f"it ends at byte {offset:,}")
            offset, buffer = offset + count, buffer[count:]

    def _sparse_value(self) -> Any:
        """What a tile or strip that was never written holds, as GDAL has it."""
        pixel = None if self.nodata is None else as_pixel(self.nodata, self._stored_type)
        return 0 if pixel is None else pixel


def _match_axes(path: Location, shape: Shape, page_shape: Shape) -> tuple[tuple[int | None, ...], Shape]:
    """The image's axis for each axis of a page that is longer than one, and the shape of the run of pages."""
    long_axes = [axis for axis, length in enumerate(shape) if length > 1]
    matched = [long_axes.pop() if length > 1 and long_axes else None for length in reversed(page_shape)][::-1]
    if tuple(1 if axis is None else shape[axis] for axis in matched) != page_shape:
        raise InputError(f"{path} claims the shape {shape}, which does not fit its pages; export it again")
    return tuple(matched), shape[: min((axis for axis in matched if axis is not None), default=len(shape))]
