"""Stores a tile's encoded chunks: each as a file, or all as one shard."""

import errno
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import google_crc32c
import numpy as np

from tilepipe.errors import RunError, first_line
from tilepipe.formats.layouts.encoding import EncodedChunks
from tilepipe.formats.layouts.stored_array import LEFT_OUT, StoredArray
from tilepipe.geometry.regions import Grid, Region, Shape
from tilepipe.storage.atomic_files import Content, replace_files
from tilepipe.storage.lanes import in_lanes
from tilepipe.storage.paths import Stamp
from tilepipe.storage.retries import error_number, retried
from tilepipe.storage.urls import Location

_WRITES_AT_ONCE = 32


def write_chunks(folder: Location, array: StoredArray, tile: Region, chunks: EncodedChunks) -> dict[str, Stamp]:
    """Each file is replaced atomically and durably. One that would hold no chunk is removed.

    A bucket tells the stamps of what it takes. A run has cleared its folder there, so nothing is to be removed.
    """
    if array.is_sharded:
        contents = [_shard(chunks, Grid(tile.shape, array.chunk).counts, Grid(array.tile_shape, array.chunk).counts)]
    else:
        data, spans = chunks.data.data, zip(chunks.starts.tolist(), chunks.lengths.tolist(), strict=True)
        contents = [[data[start : start + length]] if length else [] for start, length in spans]
    files = dict(zip(array.keys(tile), contents, strict=True))
    if isinstance(folder, Path):
        _store(folder, files)
        return {}
    names = [name for name, content in files.items() if content]
    statuses = in_lanes(lambda name: (folder / name).write_bytes(b"".join(files[name])), names, _WRITES_AT_ONCE)
    return {name: (each.st_size, each.tag) for name, each in zip(names, statuses, strict=True)}


def _shard(chunks: EncodedChunks, counts: Shape, whole: Shape) -> Content:
    """The chunks with no gaps, and then the index. At the image's edge, `counts` is less than a `whole` shard's."""
    is_stored = chunks.lengths > 0
    if not is_stored.any():
        return []
    entries = np.stack([np.cumsum(chunks.lengths) - chunks.lengths, chunks.lengths], axis=1).astype("<u8")
    entries[~is_stored] = LEFT_OUT
    table = np.full((*whole, 2), LEFT_OUT, "<u8")
    table[tuple(map(slice, counts))] = entries.reshape(*counts, 2)
    starts, stops = chunks.starts[is_stored], (chunks.starts + chunks.lengths)[is_stored]
    is_apart = starts[1:] != stops[:-1]
    runs = zip(starts[np.append(True, is_apart)].tolist(), stops[np.append(is_apart, True)].tolist(), strict=True)
    data, index = chunks.data.data, table.tobytes()
    return [*(data[start:stop] for start, stop in runs), index, google_crc32c.value(index).to_bytes(4, "little")]


def _store(folder: Path, files: Mapping[str, Content]) -> None:
    if not folder.is_dir():
        raise RunError(f"{folder} is not there; every worker must see the output under that path")
    try:
        retried(partial(replace_files, folder, files))
    except OSError as error:
        number = error_number(error)
        cause = first_line(error) if number is None else os.strerror(number)
        remedy = "make room, and run again" if number in (errno.ENOSPC, errno.EDQUOT) else "run again"
        raise RunError(f"cannot write to {folder.parent}: {cause}; {remedy} to resume") from error
