"""Takes a tile from the device's memory to encoded chunks on the host."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilepipe.backends.cuda.codecs.checksum import checksum
from tilepipe.backends.cuda.codecs.chunks import cut
from tilepipe.backends.cuda.codecs.encoders import encode_chunks
from tilepipe.backends.cuda.codecs.memory import DeviceMemory
from tilepipe.backends.cuda.codecs.pyramid import halved
from tilepipe.backends.cuda.codecs.runner import Array
from tilepipe.backends.timeline import timed
from tilepipe.formats.layouts.encoding import EncodedChunks
from tilepipe.formats.layouts.stored_array import StoredArray
from tilepipe.geometry.axis_names import role_of
from tilepipe.values import Number


@dataclass(frozen=True)
class DeviceEncoder:
    memory: DeviceMemory

    def contiguous(self, pixels: Array, dtype: np.dtype[Any]) -> Array:
        return self.memory.contiguous(pixels).astype(dtype, copy=False)

    def checksum(self, parts: Sequence[Array]) -> str:
        with timed("encode"):
            return checksum(self.memory.runner, parts)

    def encode(self, array: StoredArray, pixels: Array) -> EncodedChunks:
        runner, itemsize, roles = self.memory.runner, array.dtype.itemsize, list(map(role_of, array.axis_names))
        row_bytes = itemsize * int(np.prod(array.chunk[roles.index("y") + 1 if "y" in roles else -1 :]))
        samples = math.prod(array.chunk[roles.index("x") + 1 :]) if "x" in roles else 1
        fill = array.dtype.type(0 if array.fill is None else array.fill)
        with timed("encode"):
            chunks, is_blank = cut(
                runner, pixels, array.chunk, fill, roles.index("x") if array.is_differenced else None
            )
            data, lengths = encode_chunks(runner, chunks, array.codec, itemsize, row_bytes, samples)
            is_kept = array.fill is None or ~runner.download(is_blank).astype(bool)
        return EncodedChunks(data, np.cumsum(lengths) - lengths, lengths * is_kept)

    def halved(self, pixels: Array, axes: Sequence[int], nodata: Number | None, *, is_categorical: bool) -> Array:
        return halved(self.memory.runner, pixels, axes, nodata, is_categorical=is_categorical)
