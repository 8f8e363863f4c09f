"""Starts the kernels of a program on the current stream."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from tilepipe.backends.cuda.commands import JobFormat, start
from tilepipe.backends.cuda.device import Device
from tilepipe.backends.cuda.launch import load_function, scratch_for
from tilepipe.backends.cuda.variant import Variant
from tilepipe.backends.keys import bits_of
from tilepipe.backends.programs.runner import Reading
from tilepipe.errors import RequestError
from tilepipe.geometry.edges import MODES
from tilepipe.geometry.regions import Shape, ceil_div


def launch_program(variant: Variant, reading: Reading, others: Sequence[Any], shape: Shape, device: Device) -> None:
    """`others` are the inputs and the results. `shape` is that of the results, before any turn."""
    blocks = shape[0] * shape[1] * ceil_div(shape[2], variant.tile[1]) * ceil_div(shape[3], variant.tile[2])
    if blocks >= 2**31:
        raise RequestError(f"an array of shape {shape} has too many planes for one call; filter it in parts")
    if variant.kernel == "scan":
        blocks = ceil_div(blocks, variant.threads // 32)  # each warp has a tile of its own
    blocks, scratch = scratch_for(variant, blocks, device)
    source, arrays = reading.arrays[0], (*reading.arrays, *others)
    form = _job_format(len(arrays))
    job = form.pack(
        *shape,
        *source.shape[1:],
        *reading.offset,
        MODES.index(reading.mode),
        bits_of(reading.cval, source.dtype) if reading.mode == "constant" else 0,
        0 if scratch is None else scratch.ptr,
        *[number for array in arrays for number in (array.data.ptr, *array.strides[:3])],
    )
    start(load_function(variant, device), variant, blocks, form, job)


@cache
def _job_format(arrays: int) -> JobFormat:
    """`Job` in program.cuh."""
    return JobFormat("11q Q P" + " P3q" * arrays)
