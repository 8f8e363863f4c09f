"""What `map_overlap` hands a tile's task."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.geometry.edges import HOST
from tilepipe.geometry.regions import Shape

Allocator = Callable[[Shape, np.dtype[Any]], NDArray[Any]]


@dataclass(frozen=True)
class Pieces:
    """A tile and the parts of its halo, in the row-major order of a grid of `counts`."""

    arrays: Sequence[NDArray[Any]]
    counts: Shape

    def joined(self, allocate: Allocator, copy: Callable[[Any, Any], None] = HOST.copy) -> Any:
        placed = dict(zip(np.ndindex(self.counts), self.arrays, strict=True))
        sides = [
            {index[axis]: piece.shape[axis] for index, piece in placed.items()} for axis in range(len(self.counts))
        ]
        edges = [list(itertools.accumulate(along.values(), initial=0)) for along in sides]
        block = allocate(tuple(along[-1] for along in edges), self.arrays[0].dtype)
        for index, piece in placed.items():
            copy(piece, block[tuple(slice(*along[each : each + 2]) for along, each in zip(edges, index, strict=True))])
        return block
