"""Undoes TIFF's predictors."""

from typing import Any

import numpy as np

from tilepipe.backends.cuda.codecs.runner import Array, Kernel, Runner, padded
from tilepipe.backends.cuda.codecs.walk import item_kernel, launch_walk

_DIFFERENCES, _FLOATING_POINT = 2, 3
_SEGMENT = 17  # as in predictors.cu


def predictor_kernel(name: str, item_bytes: int) -> Kernel:
    return item_kernel("predictors.cu", name, item_bytes)


def undo_predictor(
    runner: Runner, chunks: Array, predictor: int, dtype: np.dtype[Any], rows: int, width: int, samples: int
) -> Array:
    """Each row of `chunks` begins with a chunk, and `dtype` has the file's byte order.

    The result is laid out alike, in native order. `chunks` is overwritten, and may be the result.
    """
    count, size = len(chunks), dtype.itemsize
    if predictor != _DIFFERENCES and (predictor != _FLOATING_POINT or dtype.kind != "f"):
        raise ValueError(f"the device cannot undo predictor {predictor} on {dtype}")
    if not 0 < rows * width * samples * size <= chunks.shape[1] or chunks.shape[1] % size:
        raise ValueError(f"{chunks.shape[1]} bytes are no room for {rows} x {width} x {samples} of {dtype}")
    if predictor == _DIFFERENCES:
        _accumulate(runner, chunks, size, rows, width, samples, swaps=not dtype.isnative)
        return chunks
    # The planes of bytes are in the same order whatever the file's.
    _accumulate(runner, chunks, 1, rows, width * size, samples, swaps=False)
    result, strides = runner.empty(chunks.shape), padded((chunks.shape[1], width * samples * size, 0), 0)
    launch_walk(runner, predictor_kernel("interleave", size), (count, rows, width * samples), chunks, result, strides)
    return result


def _accumulate(runner: Runner, chunks: Array, size: int, rows: int, width: int, samples: int, *, swaps: bool) -> None:
    count, kernel = len(chunks), predictor_kernel("accumulate", size)
    arguments = chunks, *chunks.shape, rows, width, samples
    if samples > kernel.team:
        teams = -(-count * rows * samples // kernel.team)
        runner.launch(predictor_kernel("accumulate_samples", size), teams, *arguments, int(swaps))
        return
    # A row of several pieces takes more than half of the lanes, so it is alone in its batch.
    segments = min(-(-width // _SEGMENT), kernel.team // samples)
    batch_rows = kernel.team // (segments * samples)
    runner.launch(kernel, count * -(-rows // batch_rows), *arguments, batch_rows, segments, int(swaps))
