"""The CPU kernel that visits the pixels of each window, a vector of windows at a time."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from tilepipe.backends.cpu.compiler import Kernel
from tilepipe.backends.cpu.generated import Array, Job, generated_kernel
from tilepipe.backends.cpu.tile_shape import STENCIL_TILE, stencil_span
from tilepipe.backends.cpu.vector_code import VectorCode
from tilepipe.backends.programs.emitter import Index, Staged, emit
from tilepipe.backends.programs.stages import Stencil
from tilepipe.expressions.graph import walk


def kernel(stencil: Stencil) -> Kernel:
    # Two vectors at once hide the latency of a loop's running total, but a long function needs the registers.
    lanes = 32 if len(walk(stencil.results)) < 150 else 16
    return generated_kernel(partial(_write, stencil), lanes)


def _write(stencil: Stencil, code: VectorCode, job: Job) -> None:
    (source,), planes = job.arrays([stencil.source_type]), job.arrays([plane.dtype for plane in stencil.planes])
    inputs, outs = job.arrays(stencil.inputs), job.arrays([result.dtype for result in stencil.results])
    span = stencil_span(stencil)
    assert math.prod(span) < 2**31, "offsets are 32-bit"
    with (
        code.stepping(job.shape[0]) as (plane, _),
        code.stepping(job.shape[1]) as (z, _),
        code.stepping(job.shape[2], STENCIL_TILE[1]) as (top, height),
        code.stepping(job.shape[3], STENCIL_TILE[2]) as (left, width),
    ):
        if planes:
            _stage(stencil, code, source, planes, (plane, z, top, left), (1, height, width))
        with code.stepping(height) as (y, _), code.stepping(width, code.lanes) as (x, count):
            place = plane, z, code.total(top, y), code.total(left, x)
            code.lanes_in_row = count
            corners = [each.address((0, 0, y, x)) for each in planes]

            def pixel(number: int, index: Index) -> Any:
                dtype, offset = planes[number].dtype, code.total(index.start, *index.terms)
                return code.load(code.address(corners[number], (offset, dtype.itemsize)), dtype)

            def listed(number: int, row: Any, rows: int) -> Any:
                return inputs[number].load_listed(place, code.first_lane(row), rows, count)

            staged = Staged(stencil, span, pixel, listed)
            values = emit(code, stencil.results, lambda number: inputs[number].load(place, count), staged)
            for out, value in zip(outs, values, strict=True):
                out.store(place, value, count)


def _stage(
    stencil: Stencil, code: VectorCode, source: Array, planes: list[Array], corner: Sequence[Any], tile: Sequence[Any]
) -> None:
    depth, height, width = (code.total(length, side - 1) for length, side in zip(tile, stencil.box.shape, strict=True))
    with (
        code.stepping(depth) as (z, _),
        code.stepping(height) as (y, _),
        code.stepping(width, code.lanes) as (x, count),
    ):
        place = 0, z, y, x
        pixel = source.load([code.total(*each) for each in zip(corner, place, strict=True)], count)
        for plane, value in zip(planes, emit(code, stencil.planes, lambda _: pixel), strict=True):
            plane.store(place, value)
