"""Decodes the chunks of an array at a URL, for the ordinary codecs. zarr-python takes several times as long."""

import contextlib
import zlib
from collections.abc import Callable
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from tilepipe.formats.stored_chunks import ABSENT
from tilepipe.formats.zarr.chunk_files import ChunkFiles
from tilepipe.geometry.regions import Grid, Region


def read_fetched(files: ChunkFiles, fill: Any, region: Region, by_zarr: Callable[[Region], Any]) -> NDArray[Any]:
    """Any chunk that is out of the ordinary goes to `by_zarr`, whose verdict stands."""
    encoding, stored = files.encoding, files.stored_chunks(region)
    pixels, chunk = (
        np.empty(region.shape, encoding.dtype.newbyteorder("=")),
        np.empty(encoding.chunk_shape, encoding.dtype),
    )
    numbers = np.flatnonzero(stored.lengths > 0)
    contents, grid = dict(zip(numbers.tolist(), stored.fetched(numbers), strict=True)), Grid(region.stop, chunk.shape)
    for number, index in enumerate(grid.touched_by(region)):
        part = (whole := grid.region(index)).intersect(region)
        target = pixels[part.relative_to(region.start).slices]
        if stored.lengths[number] == ABSENT:
            target[...] = fill
        elif number in contents and _decode(encoding.codec, contents.pop(number), chunk.data.cast("B")):
            target[...] = chunk[part.relative_to(whole.start).slices]
        else:
            target[...] = by_zarr(part)
    return pixels


def _decode(codec: str, data: bytes, out: memoryview) -> bool:
    with contextlib.suppress(ValueError, RuntimeError, zlib.error):
        if codec == "zstd":
            return len(imagecodecs.zstd_decode(data, out=out)) == len(out)
        if codec == "blosc":
            # It believes its header, and would read past the end of a chunk that is cut short.
            sizes = [int.from_bytes(data[at : at + 4], "little") for at in (4, 12)]
            return sizes == [len(out), len(data)] and len(imagecodecs.blosc_decode(data, numthreads=1, out=out)) == len(
                out
            )
        if codec != "none":
            stream = zlib.decompressobj(zlib.MAX_WBITS + 16 * (codec == "gzip"))
            data = stream.decompress(data, len(out) + 1)
            if not stream.eof or stream.unused_data:
                return False
        out[:] = data
        return True
    return False
