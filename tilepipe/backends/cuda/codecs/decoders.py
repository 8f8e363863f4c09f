"""Decodes many chunks at once."""

import numpy as np
from numpy.typing import NDArray

from tilepipe.backends.cuda.codecs.runner import Array, Kernel, Runner
from tilepipe.geometry.regions import round_up

ALIGNMENT = 16
_ZSTD_BLOCK_BYTES = 2**17


def scratch_bytes(codec: str, chunk_bytes: int) -> int:
    """For each chunk: zstd's literals, and a block of Blosc before its shuffle is undone."""
    literals = min(chunk_bytes, _ZSTD_BLOCK_BYTES) + 64
    return round_up({"zstd": literals, "blosc": literals + chunk_bytes + ALIGNMENT}.get(codec, 0), ALIGNMENT)


def decoder_kernel(codec: str) -> Kernel:
    return Kernel("decode.cu", "decode", macros=(("CODEC", codec),))


def decode_chunks(
    runner: Runner, codec: str, encoded: NDArray[np.uint8], chunks: NDArray[np.int64], decoded: Array
) -> Array:
    """Gives for each chunk whether it was decoded. One that was not may be damaged, or only unusual.

    A row of `chunks` has a start and a length in `encoded`, and then in `decoded`. Starts are multiples of `ALIGNMENT`.
    """
    count, each = len(chunks), scratch_bytes(codec, int(chunks[:, 3].max()))
    scratch, is_decoded = runner.empty(max(1, count * each)), runner.empty(count, np.bool_)
    table = runner.upload(chunks)  # first, since a copy from memory that is not pinned may wait for the stream
    arguments = table, count, runner.upload(encoded), decoded, scratch, each, is_decoded
    runner.launch(decoder_kernel(codec), count, *arguments)
    return is_decoded
