"""Encodes many chunks at once, as zstd frames or zlib streams whose matches lie at a few distances that suit images."""

import math

import numpy as np
from numpy.typing import NDArray

from tilepipe.backends.cuda.codecs.runner import MOST_AXES, Array, Kernel, Runner
from tilepipe.compression import Codec, parse_codec
from tilepipe.geometry.regions import Shape, round_up

# As in the kernels.
_TEAM, _SEGMENT_BYTES, _MOST_BLOCK_BYTES, _MARGIN = 256, 128, 2**15, 64
_BLOCK_HEADER, _ZSTD_HEADER, _BLOSC_HEADER, _BLOSC_SIZES = 3, 10, 16, 8
_STORED_HEADER, _ZLIB_HEADER, _ZLIB_CHECKSUM, _DEFLATE_WINDOW = 5, 2, 4, 2**15
_ALLOCATION_BYTES = 512  # CuPy rounds up to it
_MOST_DEFLATE_TEAMS = 2**10  # about twice what the largest cards run at once
_LEAST_PLANE_BYTES = 2**12  # for a block of its own
_MOST_CHUNK_BYTES = 2**29  # a chunk is one block of Blosc, which reads none above a third of 2 GiB
_MOST_WINDOW_LOG = 23  # which RFC 8878 asks every decoder to allow


def encoder_kernel(name: str, hashing: bool, *, is_deflate: bool = False) -> Kernel:
    return Kernel("encode_deflate.cu" if is_deflate else "encode.cu", name, _TEAM, (("HASHING", int(hashing)),))


def can_encode(codec: Codec, chunk_bytes: int) -> bool:
    """Higher levels ask for smaller chunks than the device makes."""
    if codec.name in ("blosc-zstd", "zstd", "deflate"):
        return codec.level <= parse_codec(codec.name).level and chunk_bytes <= _MOST_CHUNK_BYTES
    return codec.name == "none"


def encoder_bytes(codec: Codec, count: int, chunk_bytes: int) -> int:
    """The most device memory that `encode_chunks` allocates, whatever the size of a pixel."""
    if codec.name == "none":
        return 0
    if codec.name == "deflate":
        _, blocks, room, stride = _layout(codec, chunk_bytes, 1)
        cells = 2 * math.prod(_cells_shape(count * blocks, room)) + _ALLOCATION_BYTES
        most = count * (stride + blocks * (room + 16)) + cells
    else:
        layouts = (_layout(codec, chunk_bytes, planes) for planes in ((1,) if codec.name == "zstd" else (1, 2, 4, 8)))
        most = max(count * (stride + blocks * (room + 12)) for _, blocks, room, stride in layouts)
    return most + 2 * _MARGIN + 4 * _ALLOCATION_BYTES


def encode_chunks(
    runner: Runner, chunks: Array, codec: Codec, itemsize: int, row_bytes: int, samples: int = 1
) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Gives the encoded rows of `chunks` back to back, in `runner.host_bytes`, and each one's length.

    Only deflate heeds that a pixel has several `samples`.
    """
    count, chunk_bytes = chunks.shape
    if not can_encode(codec, chunk_bytes):
        raise ValueError(f"the device cannot encode chunks of {chunk_bytes} bytes as {codec}")
    if codec.name == "none":
        return _downloaded(runner, chunks.reshape(-1)), np.full(count, chunk_bytes, np.int64)

    is_blosc, is_deflate = codec.name == "blosc-zstd", codec.name == "deflate"
    planes = itemsize if is_blosc else 1
    block_bytes, blocks, room, stride = _layout(codec, chunk_bytes, planes)
    window_log = min(max(10, (chunk_bytes - 1).bit_length()), _MOST_WINDOW_LOG)
    if is_deflate:
        distances = _distances(itemsize, samples * itemsize, row_bytes, _DEFLATE_WINDOW)
    else:
        distances = _distances(itemsize // planes, itemsize // planes, row_bytes // planes, 2**window_log)
    # Whole floats recur, and are long enough to pay for a far offset. Deflate has a search of its own.
    hashing = itemsize // planes >= 4 and not is_deflate
    shuffle, compress, pack = (
        encoder_kernel(name, hashing, is_deflate=is_deflate) for name in ("shuffle", "compress", "pack")
    )
    teams = count * blocks
    sizes = teams, chunk_bytes, block_bytes
    shuffled = runner.empty(count * stride + 2 * _MARGIN)[_MARGIN:]
    encoded, results = runner.empty(teams * room), runner.empty((count, blocks, 1 + is_deflate), np.uint32)
    runner.launch(shuffle, teams, chunks, *sizes, planes, shuffled, stride)
    arguments = shuffled, *sizes, stride, distances, encoded, room, results
    if is_deflate:
        cells = runner.empty(_cells_shape(teams, room), np.uint16)
        runner.launch(compress, len(cells), *arguments, cells, len(cells))
    else:
        runner.launch(compress, teams, *arguments)

    coded = runner.download(results)[..., 0].astype(np.int64)
    plain = np.diff(np.arange(0, chunk_bytes, block_bytes), append=chunk_bytes)
    lengths = _zlib_lengths(coded, plain) if is_deflate else _zstd_lengths(coded, plain, is_blosc=is_blosc)
    starts = np.concatenate([[0], lengths.cumsum()])
    packed = shuffled[: int(starts[-1])]
    framing = () if is_deflate else (is_blosc * itemsize, window_log)
    runner.launch(pack, teams, chunks, *sizes, encoded, room, results, runner.upload(starts), *framing, packed)
    return _downloaded(runner, packed), lengths.sum(axis=1)


def _zstd_lengths(coded: NDArray[np.int64], plain: NDArray[np.int64], *, is_blosc: bool) -> NDArray[np.int64]:
    """Of each chunk's blocks, with the headers before them."""
    lengths = (coded >> 2) + _BLOCK_HEADER
    lengths[:, 0] += _ZSTD_HEADER + is_blosc * (_BLOSC_HEADER + _BLOSC_SIZES)
    if is_blosc:
        stored = np.concatenate([[plain[0] + _BLOSC_HEADER], plain[1:]])
        lengths[lengths.sum(axis=1) >= stored.sum()] = stored
    return lengths


def _zlib_lengths(coded: NDArray[np.int64], plain: NDArray[np.int64]) -> NDArray[np.int64]:
    lengths = np.where(coded, coded, plain + _STORED_HEADER)
    lengths[:, 0] += _ZLIB_HEADER
    lengths[:, -1] += _ZLIB_CHECKSUM
    return lengths


def _downloaded(runner: Runner, array: Array) -> NDArray[np.uint8]:
    return runner.download(array, runner.host_bytes(len(array)))


def _layout(codec: Codec, chunk_bytes: int, planes: int) -> tuple[int, int, int, int]:
    """A block's bytes, a chunk's blocks, and the room for an encoded block and for a shuffled or packed chunk.

    Blocks end near the planes' ends, since each plane wants codes of its own.
    """
    plane_bytes = -(-chunk_bytes // max(1, min(planes, chunk_bytes // _LEAST_PLANE_BYTES)))
    in_plane = -(-plane_bytes // _MOST_BLOCK_BYTES)
    block_bytes = round_up(-(-plane_bytes // in_plane), 32)
    blocks = -(-chunk_bytes // block_bytes)
    header = _STORED_HEADER if codec.name == "deflate" else _BLOCK_HEADER
    stride = round_up(chunk_bytes + _BLOSC_HEADER + blocks * header, 32)  # no frame takes more than Blosc's
    return block_bytes, blocks, round_up(block_bytes, _SEGMENT_BYTES), stride


def _cells_shape(blocks: int, room: int) -> tuple[int, int]:
    """Of the deflate parser's notes. Teams take several blocks in turn, so that these do not grow with the tile."""
    return min(blocks, _MOST_DEFLATE_TEAMS), round_up(room, _TEAM)


def _distances(value: int, pixel: int, row: int, window: int) -> Shape:
    """Back to a pixel's neighbours, in bytes. The kernel prefers the earlier ones."""
    wanted = pixel, row, row - pixel, row + pixel, row - 2 * pixel, row + 2 * pixel
    return tuple(each if 0 < each <= window else value for each in wanted) + (0,) * (MOST_AXES - len(wanted))
