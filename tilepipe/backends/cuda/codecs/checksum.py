"""A tile's checksum, as `checksum_of` gives it on the host."""

from collections.abc import Callable, Sequence

import numpy as np
import xxhash

from tilepipe.backends.cuda.codecs.chunks import copy
from tilepipe.backends.cuda.codecs.runner import Array, Kernel, Runner

SUM_BLOCKS, SCRAMBLE = Kernel("checksum.cu", "sum_blocks", 256), Kernel("checksum.cu", "scramble", 256)
_MOST_SHORT_BYTES = 240  # up to which XXH3 is another algorithm
_BLOCK_BYTES, _BLOCK_LANES = 1024, 4


def checksum(runner: Runner, parts: Sequence[Array]) -> str:
    """XXH3-64 of the parts' bytes, end to end."""
    return start_checksum(runner, parts)()


def start_checksum(runner: Runner, parts: Sequence[Array]) -> Callable[[], str]:
    """Only the call of the result waits, and belongs on the same thread. Later work may overwrite the parts."""
    length = sum(part.nbytes for part in parts)
    if not length:
        return xxhash.xxh3_64().hexdigest
    if length <= _MOST_SHORT_BYTES:
        joined = _joined(runner, parts)
        return lambda: xxhash.xxh3_64_hexdigest(runner.download(joined).data)
    # The kernel reads two parts where they lie: pixels and their mask.
    head = _contiguous(runner, parts[:1])
    tail = _contiguous(runner, parts[1:]) if head.nbytes < length else head
    blocks = -(-length // _BLOCK_BYTES)
    sums, digest = runner.empty((blocks, 8), np.uint64), runner.empty(1, np.uint64)
    teams = -(-blocks * _BLOCK_LANES // SUM_BLOCKS.team)
    runner.launch(SUM_BLOCKS, teams, head, head.nbytes, tail, length, blocks, sums)
    runner.launch(SCRAMBLE, 1, sums, blocks, length, digest)
    return lambda: f"{int(runner.download(digest)[0]):016x}"


def _contiguous(runner: Runner, parts: Sequence[Array]) -> Array:
    return parts[0] if len(parts) == 1 and parts[0].flags.c_contiguous else _joined(runner, parts)


def _joined(runner: Runner, parts: Sequence[Array]) -> Array:
    joined, start = runner.empty(sum(part.nbytes for part in parts)), 0
    for part in parts:
        if part.nbytes:
            if not part.flags.c_contiguous:
                part, strided = runner.empty(part.shape, part.dtype), part
                copy(runner, strided, part)
            copy(runner, part.reshape(-1).view(np.uint8), joined[start : start + part.nbytes])
            start += part.nbytes
    return joined
