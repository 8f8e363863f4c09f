"""Byte counts that a writer left out or left at 0, told apart from tiles that were never written."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.formats.tiff.parser import damaged
from tilepipe.storage.urls import Location

_COUNT_TAGS = (279, 325, 514)  # of strips, tiles and old-style JPEG
_MOST_PADDING = 16


def stated_lengths(page: Any) -> Sequence[int]:
    """0 where the tag is absent, for which tifffile has a guess."""
    is_stated = page.databytecounts and any(map(page.keyframe.tags.__contains__, _COUNT_TAGS))
    return page.databytecounts if is_stated else (0,) * len(page.dataoffsets)


def true_lengths(
    path: Location, key: Any, offsets: NDArray[np.int64], lengths: NDArray[np.int64], size: int
) -> NDArray[np.int64]:
    """With a row for each page. A tile that was never written has no offset either, or that of the next tile."""
    if ((offsets == 0) & (lengths > 0)).any():
        raise damaged(path, "tiles or strips have a byte count but no offset")
    is_counted = (lengths > 0).any(axis=1, keepdims=True)
    is_empty = np.isin(offsets, offsets[lengths > 0]) | ((offsets == size) & is_counted)
    is_lost = (offsets > 0) & (lengths == 0) & ~is_empty
    starts = np.unique([*offsets.flat, size])
    room = np.append(np.diff(starts), 0)[np.searchsorted(starts, offsets)]
    needed = _stored_bytes(key, offsets.shape[1])
    if key.compression == 1:
        found, is_sure = needed, (room >= needed) & (~is_counted | (room < needed + _MOST_PADDING))
    else:
        found, is_sure = np.minimum(room, 2 * needed + 4096), room > 0  # the decoder will tell
    if not is_sure[is_lost].all() or len(np.unique(offsets[is_lost])) < is_lost.sum():
        raise damaged(path, "the byte counts of its tiles or strips are 0, and their offsets do not make up for that")
    return np.where(is_lost, found, lengths)


def _stored_bytes(key: Any, count: int) -> NDArray[np.int64]:
    """Of each tile or strip, uncompressed."""
    bits = sum(key.bitspersample) if isinstance(key.bitspersample, tuple) else key.bitspersample * key.shaped[4]
    if key.is_tiled:
        return np.full(count, key.tiledepth * key.tilelength * math.ceil(key.tilewidth * bits / 8))
    rows = np.minimum(key.rowsperstrip, np.arange(key.imagelength, 0, -key.rowsperstrip))
    return np.resize(rows * math.ceil(key.imagewidth * bits / 8), count)
