"""Reads a region of a source into the device's memory, sending only the stored bytes across the bus."""

import math

import numpy as np
from numpy.typing import NDArray

from tilepipe.backends.cuda.codecs.chunks import paste
from tilepipe.backends.cuda.codecs.decoders import ALIGNMENT, decode_chunks
from tilepipe.backends.cuda.codecs.memory import DeviceMemory
from tilepipe.backends.cuda.codecs.predictors import undo_predictor
from tilepipe.backends.cuda.codecs.runner import Array, Kernel, Runner
from tilepipe.backends.timeline import timed
from tilepipe.formats.source import Source
from tilepipe.formats.stored_chunks import ABSENT, BLANK_END, Encoding, StoredChunks
from tilepipe.geometry.regions import Region, ceil_div, round_up

# Past this share of chunks that the device has declined, the host reads the whole region in one go.
_MOST_DECLINED = 0.25


def read_into(memory: DeviceMemory, source: Source, region: Region, out: Array) -> None:
    """Any chunk that the device does not decode goes to the source's own `read`, whose verdict stands."""
    encoding = source.encoding
    assert encoding is not None
    stored, touched = source.stored_chunks(region), encoding.touched_by(region)
    is_absent = stored.lengths == ABSENT
    is_done = _decode_into(memory.runner, encoding, stored, region, out)
    source.check_unchanged()
    if np.count_nonzero(~is_done & ~is_absent) > _MOST_DECLINED * touched.size:
        return memory.copy(memory.runner.upload(source.read(region)), out)
    blank, is_absent = None, is_absent.reshape(touched.shape)
    # Neighbours along the last axis are filled together, since a sparse image has thousands.
    follows = np.zeros_like(is_absent)
    follows[..., 1:] = is_absent[..., 1:] & is_absent[..., :-1]
    for index in map(tuple, np.argwhere(~is_done.reshape(touched.shape) & ~follows)):
        count = 1 + int(np.append(follows[index[:-1]][index[-1] + 1 :], False).argmin())
        shape = *encoding.chunk_shape[:-1], count * encoding.chunk_shape[-1]
        part = Region.at((np.add(touched.start, index) * encoding.chunk_shape).tolist(), shape).intersect(region)
        target = out[part.relative_to(region.start).slices]
        if not is_absent[index]:
            memory.copy(memory.runner.upload(source.read(part)), target)
            continue
        blank = source.read(Region.at(part.start, [1] * len(part.start))).flat[0] if blank is None else blank
        if is_absent.all():
            return memory.fill(out, blank)
        memory.fill(target, blank)
    return None


def _decode_into(
    runner: Runner, encoding: Encoding, stored: StoredChunks, region: Region, out: Array
) -> NDArray[np.bool_]:
    """Gives which of the chunks are in place."""
    is_done, touched = np.zeros(len(stored.lengths), bool), encoding.touched_by(region)
    # No sound stream is much longer than its pixels.
    numbers = np.flatnonzero((stored.lengths > 0) & (stored.lengths <= 2 * stored.sizes + 1024))
    if not numbers.size:
        return is_done
    lengths = stored.lengths[numbers]
    rooms = -(-lengths // ALIGNMENT) * ALIGNMENT
    starts, buffer = np.cumsum(rooms) - rooms, runner.host_bytes(int(rooms.sum()))
    is_read = stored.read_into(numbers, buffer, starts)
    if encoding.codec != "none":
        is_read &= buffer[np.maximum(starts, starts + lengths - np.arange(1, BLANK_END + 1)[:, None])].any(axis=0)
    if not is_read.any():
        return is_done
    stride = round_up(math.prod(encoding.chunk_shape) * encoding.dtype.itemsize, ALIGNMENT)
    table = np.stack([starts, lengths, numbers * stride, stored.sizes[numbers]], axis=1)[is_read]
    with timed("decode"):
        decoded = runner.empty((touched.size, stride))
        is_decoded = decode_chunks(runner, encoding.codec, buffer, table, decoded)
        if encoding.predictor != 1:
            decoded = undo_predictor(runner, decoded, encoding.predictor, encoding.dtype, *encoding.lines)
        offset = tuple(start % side for start, side in zip(region.start, encoding.chunk_shape, strict=True))
        if encoding.near_nodata is not None:
            _snap_to_nodata(runner, decoded, encoding)
        swaps = encoding.predictor == 1 and not encoding.dtype.isnative
        paste(runner, decoded, encoding.chunk_shape, touched.shape, offset, out, swaps=swaps)
        is_done[numbers[is_read]] = runner.download(is_decoded)
    return is_done


def near_nodata_kernel(itemsize: int) -> Kernel:
    return Kernel("near_nodata.cu", "snap_to_nodata", 256, (("PIXEL", "float" if itemsize == 4 else "double"),))


def _snap_to_nodata(runner: Runner, decoded: Array, encoding: Encoding) -> None:
    nodata = np.array([encoding.near_nodata], encoding.dtype.newbyteorder("="))
    kernel, count = near_nodata_kernel(nodata.itemsize), decoded.size // nodata.itemsize
    runner.launch(kernel, ceil_div(count, 8 * kernel.team), decoded, count, runner.upload(nodata))
