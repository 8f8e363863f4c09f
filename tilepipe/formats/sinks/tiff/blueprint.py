"""Which directories a TIFF has in each layout, and where in the shards their tiles are."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.errors import InputChangedError, RunError
from tilepipe.formats.layouts.layout import Layout
from tilepipe.formats.layouts.read_back import shard_index
from tilepipe.formats.layouts.stored_array import StoredArray
from tilepipe.formats.metadata import Metadata
from tilepipe.formats.sinks.tiff.join import Blueprint, Directory, Tag, Tiles, tile_reader, tiles_of
from tilepipe.formats.sinks.tiff.tags import image_tags, mask_tags
from tilepipe.geometry.regions import Grid, Region
from tilepipe.storage.lanes import in_lanes
from tilepipe.storage.snapshots import snapshot
from tilepipe.storage.urls import Location, Url, as_it_is, for_each


@snapshot()
def blueprint_of(layout: Layout, metadata: Metadata, first_tags: Mapping[int, Tag], folder: Location) -> Blueprint:
    """`folder` holds the shards. `first_tags` describe the whole image."""
    is_one_page = layout.name == "geo" or math.prod(layout.levels[0].shape[: layout.arrangement.yx[0]]) == 1
    if layout.name == "ome" or not is_one_page:
        return _pages(layout, metadata, first_tags, folder)
    images, masks = list[Directory](), list[Directory]()
    for level, tiles in enumerate(_levels(layout.levels, folder)):
        tags = image_tags(layout, level, metadata)
        images.append(
            Directory({**tags, **({} if level else first_tags)}, tiles._replace(table=tiles.table.reshape(-1, 3)))
        )
    if layout.has_mask:
        planes = _levels(map(layout.mask_of, range(len(images))), folder)
        bands = 1 if _are_alike(planes[0]) else len(planes[0].table)
        masks = [
            Directory(mask_tags(layout, level, bands), tiles._replace(table=tiles.table[:bands].reshape(-1, 3)))
            for level, tiles in enumerate(planes)
        ]
    is_planar = len(images[0].tiles.table) > _tiles_a_plane(layout.levels[0])
    is_paired = bool(masks) and not is_planar and len(masks[0].tiles.table) == len(images[0].tiles.table)
    # From the coarsest level, as GDAL has it.
    levels = list(zip(images, *[masks] * bool(masks), strict=True))[::-1]
    groups = levels if is_paired else [(each,) for level in levels for each in level]
    chain = [images[0], *masks[:1], *images[1:], *masks[1:]]
    return Blueprint(chain, groups, _ghost(is_planar, is_paired) if layout.name == "geo" else b"")


def _pages(layout: Layout, metadata: Metadata, first_tags: Mapping[int, Tag], folder: Location) -> Blueprint:
    """A directory for each plane, with its levels under it."""
    levels = [(image_tags(layout, level, metadata), each) for level, each in enumerate(_levels(layout.levels, folder))]
    chain = []
    for plane in range(len(levels[0][1].table)):
        finest, *lower = (Directory(tags, tiles._replace(table=tiles.table[plane])) for tags, tiles in levels)
        chain.append(Directory({**finest.tags, **({} if plane else first_tags)}, finest.tiles, lower))
    return Blueprint(chain, [(each,) for page in chain for each in (page, *page.overviews)])


def _levels(arrays: Iterable[StoredArray], folder: Location) -> list[Tiles]:
    return for_each(folder, lambda array: _planes(array, folder), arrays)


def _planes(array: StoredArray, folder: Location) -> Tiles:
    """With a table for each plane, or for each sample that has chunks of its own."""
    chunks, in_shard = Grid(array.shape, array.chunk), Grid(array.tile_shape, array.chunk).counts
    files = [folder / key for key in array.keys(Region.whole(array.shape))]
    table = np.empty((*chunks.counts, 3), np.int64)

    def index_of(path: Location) -> NDArray[Any]:
        try:
            with path.open("rb") as file:
                return shard_index(file, in_shard)
        except (ValueError, InputChangedError) as error:
            raise RunError(f"cannot read back {path}: {error}; run again to resume") from error

    indices = in_lanes(index_of, files) if isinstance(folder, Url) else map(index_of, files)
    for number, (index, region) in enumerate(zip(indices, Grid(chunks.counts, in_shard), strict=True)):
        table[region.slices][..., 0], table[region.slices][..., 1:] = number, index[tuple(map(slice, region.shape))]
    y = array.x_axis - 1
    return Tiles(
        list(map(as_it_is, files)), np.moveaxis(table, (y, y + 1), (-3, -2)).reshape(-1, _tiles_a_plane(array), 3)
    )


def _tiles_a_plane(array: StoredArray) -> int:
    return math.prod(Grid(array.shape, array.chunk).counts[array.x_axis - 1 : array.x_axis + 1])


def _are_alike(planes: Tiles) -> bool:
    """Equal masks have equal bytes. Otherwise they are kept apart, which is right too."""
    first, *others = (Directory({}, planes._replace(table=table)) for table in planes.table)
    with tile_reader() as read:
        return all(all(map(bytes.__eq__, tiles_of([first], read), tiles_of([other], read))) for other in others)


def _ghost(is_planar: bool, is_paired: bool) -> bytes:
    """As the documentation of GDAL's COG driver defines it."""
    items = [
        "LAYOUT=IFDS_BEFORE_DATA",
        "BLOCK_ORDER=ROW_MAJOR",
        "BLOCK_LEADER=SIZE_AS_UINT4",
        "BLOCK_TRAILER=LAST_4_BYTES_REPEATED",
        *["INTERLEAVE=BAND"] * is_planar,
    ]
    # The space lets GDAL turn NO into YES.
    text = "\n".join(items) + "\nKNOWN_INCOMPATIBLE_EDITION=NO\n " + "MASK_INTERLEAVED_WITH_IMAGERY=YES\n" * is_paired
    return f"GDAL_STRUCTURAL_METADATA_SIZE={len(text):06d} bytes\n{text}".encode()
