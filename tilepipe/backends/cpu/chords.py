"""The CPU kernel for `Chords`. One table holds a tile's results for runs of pixels, whose length doubles in place."""

from functools import partial
from typing import Any

from llvmlite import ir

from tilepipe.backends.cpu.compiler import Kernel
from tilepipe.backends.cpu.generated import Array, Job, generated_kernel
from tilepipe.backends.cpu.tile_shape import CHORD_LANES, STENCIL_TILE
from tilepipe.backends.cpu.vector_code import VectorCode
from tilepipe.backends.programs.emitter import emit
from tilepipe.expressions.graph import DType, Node
from tilepipe.expressions.operations import INT64


def kernel(source_type: DType, element: Node, identity: Node, combined: Node) -> Kernel:
    lanes = CHORD_LANES if element.dtype.itemsize <= 2 else CHORD_LANES // 2
    return generated_kernel(partial(_write, source_type, element, identity, combined), lanes)


def _write(source_type: DType, element: Node, identity: Node, combined: Node, code: VectorCode, job: Job) -> None:
    dtype = element.dtype
    source, table, out, plan, offsets = job.arrays([source_type, dtype, dtype, INT64, INT64])
    depth, rows, columns, levels = (_number(code, plan, index) for index in range(4))

    def combine(*pair: Any) -> Any:
        return emit(code, [combined], pair.__getitem__)[0]

    with (
        code.stepping(job.shape[0]) as (plane, _),
        code.stepping(job.shape[1]) as (layer, _),
        code.stepping(job.shape[2], STENCIL_TILE[1]) as (top, height),
        code.stepping(job.shape[3], STENCIL_TILE[2]) as (left, width),
    ):
        span = code.total(height, rows, -1), code.total(width, columns, -1)
        with code.stepping(depth) as (z, _), code.stepping(span[0]) as (y, _):  # noqa: SIM117
            with code.stepping(span[1], code.lanes) as (x, count):
                pixel = source.load((plane, code.total(layer, z), code.total(top, y), code.total(left, x)), count)
                table.store((0, z, y, x), emit(code, [element], lambda _: pixel)[0])
        with code.stepping(height) as (y, _), code.stepping(width, code.lanes) as (x, count):
            out.store((plane, layer, code.total(top, y), code.total(left, x)), code.constant(identity.values), count)

        with code.stepping(levels) as (level, _):
            first, stop = (_number(code, plan, code.total(level, index)) for index in (4, 5))
            taken, run = code.total(stop, (first, -1)), code.builder.shl(code.total(1), level)
            # No rows, if no run has this length.
            with code.stepping(code.least(height, code.total((taken, height)))) as (y, _):  # noqa: SIM117
                with code.stepping(width, code.lanes) as (x, count):
                    place, corner = (plane, layer, code.total(top, y), code.total(left, x)), table.address((0, 0, y, x))
                    total = code.variable(dtype, out.load(place, count))
                    with code.stepping(taken) as (index, _):
                        address = code.address(corner, _number(code, offsets, code.total(first, index)))
                        code.write(total, combine(code.read(total, dtype), code.load(address, dtype)))
                    out.store(place, code.read(total, dtype), count)
            with (
                code.builder.if_then(code.builder.icmp_signed("<", code.total(level, 1), levels)),
                code.stepping(depth) as (z, _),
                code.stepping(span[0]) as (y, _),
                code.stepping(code.total(span[1], (run, -2), 1), code.lanes) as (x, _),
            ):
                table.store((0, z, y, x), combine(table.load((0, z, y, x)), table.load((0, z, y, code.total(x, run)))))


def _number(code: VectorCode, numbers: Array, index: Any) -> Any:
    return code.builder.load(code.builder.bitcast(numbers.address((0, 0, 0, index)), ir.IntType(64).as_pointer()))
