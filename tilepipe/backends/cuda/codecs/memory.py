"""Blocks in a runner's memory."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tilepipe.backends.cuda.codecs import chunks
from tilepipe.backends.cuda.codecs.runner import Array, Runner
from tilepipe.geometry.edges import Memory
from tilepipe.geometry.regions import Shape


@dataclass(frozen=True)
class DeviceBlock:
    """As Dask sees it: it can be sliced with no work on another stream, and reaches other workers as NumPy's."""

    array: Array

    def __getitem__(self, slices: tuple[slice, ...]) -> "DeviceBlock":
        return DeviceBlock(self.array[slices])

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self.array.get(),)

    def __sizeof__(self) -> int:
        """Dask weighs a move to another worker by this."""
        return int(self.array.nbytes)

    @property
    def shape(self) -> Shape:
        return tuple(self.array.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = self.array.dtype
        return dtype


@dataclass(frozen=True)
class DeviceMemory(Memory):
    runner: Runner

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> Array:
        return self.runner.empty(shape, dtype)

    def copy(self, source: Array, target: Array) -> None:
        chunks.copy(
            self.runner, source if source.shape == target.shape else np.broadcast_to(source, target.shape), target
        )

    def fill(self, target: Array, value: np.generic) -> None:
        chunks.fill(self.runner, target, value)

    def array_of(self, block: Any) -> Array:
        """Of a `DeviceBlock`, or of pixels on the host."""
        return block.array if isinstance(block, DeviceBlock) else self.runner.upload(block)

    def contiguous(self, array: Array) -> Array:
        if not array.flags.c_contiguous:
            self.copy(array, array := self.empty(array.shape, array.dtype))
        return array
