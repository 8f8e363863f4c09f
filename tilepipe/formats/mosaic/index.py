"""Where a mosaic's tiles lie, and which of them a region touches."""

import itertools
import zlib
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from tilepipe.geometry.regions import Region

# A row for each tile: its top, left, bottom and right.
Boxes = NDArray[np.int64]


def packed_boxes(boxes: Boxes) -> bytes:
    """Their steps repeat, so 10,000 take a few hundred bytes."""
    return zlib.compress(np.diff(boxes, axis=0, prepend=0).astype("<i8").tobytes())


class TileIndex:
    """Each tile is listed under the cell that holds its first pixel. No tile is larger than a cell."""

    def __init__(self, boxes: Boxes) -> None:
        self._boxes, self._cell = boxes, (boxes[:, 2:] - boxes[:, :2]).max(0)
        self._listed: dict[tuple[int, ...], list[int]] = {}
        for number, cell in enumerate((boxes[:, :2] // self._cell).tolist()):
            self._listed.setdefault(tuple(cell), []).append(number)

    def touched_by(self, region: Region) -> list[tuple[int, Region]]:
        """The tiles' numbers and places, in their order."""
        spans = map(range, (region.start - self._cell + 1) // self._cell, -(np.negative(region.stop) // self._cell))
        near = np.array(sorted(each for cell in itertools.product(*spans) for each in self._listed.get(cell, ())), int)
        boxes = self._boxes[near]
        is_touched = ((boxes[:, :2] < region.stop) & (boxes[:, 2:] > region.start)).all(1)
        places = (Region(tuple(box[:2]), tuple(box[2:])) for box in boxes[is_touched].tolist())
        return list(zip(near[is_touched].tolist(), places, strict=True))


@lru_cache(maxsize=8)
def index_of(packed: bytes) -> TileIndex:
    return TileIndex(np.frombuffer(zlib.decompress(packed), "<i8").reshape(-1, 4).cumsum(0))


def has_gaps(boxes: Boxes) -> bool:
    """Within the box from 0 to their furthest ends. A gap begins at the top, or below some tile."""
    height, width = boxes[:, 2:].max(0)
    tops, lefts, bottoms, rights = boxes[np.argsort(boxes[:, 1])].T.copy()
    for row in np.union1d([0], bottoms[bottoms < height]):
        crossed = (tops <= row) & (row < bottoms)
        reached = np.maximum.accumulate(np.append(0, rights[crossed]))
        if (np.append(lefts[crossed], width) > reached).any():
            return True
    return False
