"""Encodes many chunks at once, as ordinary zstd frames whose matches lie at a few distances that suit images."""

import numpy as np
from numpy.typing import NDArray

from tilepipe.backends.cuda.codecs.runner import MOST_AXES, Array, Kernel, Runner
from tilepipe.compression import Codec, parse_codec
from tilepipe.geometry.regions import Shape, round_up

# As in the kernels.
_SEGMENT_BYTES, _MOST_BLOCK_BYTES, _MARGIN = 128, 2**15, 64
_BLOCK_HEADER, _ZSTD_HEADER, _BLOSC_HEADER, _BLOSC_SIZES = 3, 10, 16, 8
_ALLOCATION_BYTES = 512  # CuPy rounds up to it
_LEAST_PLANE_BYTES = 2**12  # for a block of its own
_MOST_CHUNK_BYTES = 2**29  # a chunk is one block of Blosc, which reads none above a third of 2 GiB
_MOST_WINDOW_LOG = 23  # which RFC 8878 asks every decoder to allow


def encoder_kernel(name: str, hashing: bool) -> Kernel:
    return Kernel("encode.cu", name, team=256, macros=(("HASHING", int(hashing)),))


def can_encode(codec: Codec, chunk_bytes: int) -> bool:
    """Higher levels ask for smaller chunks than the device makes."""
    if codec.name in ("blosc-zstd", "zstd"):
        return codec.level <= parse_codec(codec.name).level and chunk_bytes <= _MOST_CHUNK_BYTES
    return codec.name == "none"


def encoder_bytes(codec: Codec, count: int, chunk_bytes: int) -> int:
    """The most device memory that `encode_chunks` allocates, whatever the size of a pixel."""
    if codec.name == "none":
        return 0
    layouts = (_layout(chunk_bytes, planes) for planes in ((1,) if codec.name == "zstd" else (1, 2, 4, 8)))
    most = max(count * (stride + blocks * (room + 12)) for _, blocks, room, stride in layouts)
    return most + 2 * _MARGIN + 4 * _ALLOCATION_BYTES


def encode_chunks(
    runner: Runner, chunks: Array, codec: Codec, itemsize: int, row_bytes: int
) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Gives the encoded rows of `chunks` back to back, in `runner.host_bytes`, and each one's length."""
    count, chunk_bytes = chunks.shape
    if not can_encode(codec, chunk_bytes):
        raise ValueError(f"the device cannot encode chunks of {chunk_bytes} bytes as {codec}")
    if codec.name == "none":
        return _downloaded(runner, chunks.reshape(-1)), np.full(count, chunk_bytes, np.int64)

    is_blosc = codec.name == "blosc-zstd"
    planes = itemsize if is_blosc else 1
    block_bytes, blocks, room, stride = _layout(chunk_bytes, planes)
    window_log = min(max(10, (chunk_bytes - 1).bit_length()), _MOST_WINDOW_LOG)
    distances = _distances(itemsize // planes, row_bytes // planes, 2**window_log)
    hashing = itemsize // planes >= 4  # whole floats recur, and are long enough to pay for a far offset
    shuffle, compress, pack = (encoder_kernel(name, hashing) for name in ("shuffle", "compress", "pack"))
    teams = count * blocks
    sizes = teams, chunk_bytes, block_bytes
    shuffled = runner.empty(count * stride + 2 * _MARGIN)[_MARGIN:]
    encoded, results = runner.empty(teams * room), runner.empty((count, blocks), np.uint32)
    runner.launch(shuffle, teams, chunks, *sizes, planes, shuffled, stride)
    runner.launch(compress, teams, shuffled, *sizes, stride, distances, encoded, room, results)

    lengths = (runner.download(results) >> 2).astype(np.int64) + _BLOCK_HEADER
    lengths[:, 0] += _ZSTD_HEADER + is_blosc * (_BLOSC_HEADER + _BLOSC_SIZES)
    if is_blosc:
        stored = np.diff(np.arange(0, chunk_bytes, block_bytes), prepend=-_BLOSC_HEADER, append=chunk_bytes)
        stored[1] += stored[0]
        lengths[lengths.sum(axis=1) >= chunk_bytes + _BLOSC_HEADER] = stored[1:]
    starts = np.concatenate([[0], lengths.cumsum()])
    packed = shuffled[: int(starts[-1])]
    framing = runner.upload(starts), is_blosc * itemsize, window_log
    runner.launch(pack, teams, chunks, *sizes, encoded, room, results, *framing, packed)
    return _downloaded(runner, packed), lengths.sum(axis=1)


def _downloaded(runner: Runner, array: Array) -> NDArray[np.uint8]:
    return runner.download(array, runner.host_bytes(len(array)))


def _layout(chunk_bytes: int, planes: int) -> tuple[int, int, int, int]:
    """A block's bytes, a chunk's blocks, and the room for an encoded block and for a shuffled or packed chunk.

    Blocks end near the planes' ends, since each plane wants codes of its own.
    """
    plane_bytes = -(-chunk_bytes // max(1, min(planes, chunk_bytes // _LEAST_PLANE_BYTES)))
    in_plane = -(-plane_bytes // _MOST_BLOCK_BYTES)
    block_bytes = round_up(-(-plane_bytes // in_plane), 32)
    blocks = -(-chunk_bytes // block_bytes)
    stride = round_up(chunk_bytes + _BLOSC_HEADER + blocks * _BLOCK_HEADER, 32)
    return block_bytes, blocks, round_up(block_bytes, _SEGMENT_BYTES), stride


def _distances(value: int, row: int, window: int) -> Shape:
    """Back to a pixel's neighbours, in bytes. The kernel prefers the earlier ones."""
    wanted = value, row, row - value, row + value, row - 2 * value, row + 2 * value
    return tuple(each if 0 < each <= window else value for each in wanted) + (0,) * (MOST_AXES - len(wanted))
