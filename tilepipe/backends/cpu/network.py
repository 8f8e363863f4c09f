"""Selection networks on a CPU, written straight into LLVM vector instructions.

A vector's lanes are neighbouring pixels of a row, and the network's block is a few rows tall. Going around Numba's
type inference and LLVM's vectoriser keeps the compile time of thousands of operations to seconds.
"""

from functools import lru_cache
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic
from numpy.typing import NDArray

from tilepipe.backends.cache import digest
from tilepipe.backends.cpu.compiler import Kernel, compile_kernel, planes_type
from tilepipe.backends.cpu.simd import splat
from tilepipe.backends.keys import MissingBits, bits_type, key_format
from tilepipe.backends.networks import build_network
from tilepipe.geometry.regions import Shape, ceil_div
from tilepipe.geometry.windows import Window

_VECTOR_BYTES = 64
# Results are flagged in cells of this many rows and columns where a window holds a missing pixel.
CELL = (32, 128)

# What `_filter_vector` is to emit, by name: an intrinsic can be handed constants only as simple literals.
_variants: dict[str, tuple[Window, int, np.dtype[Any], bool]] = {}


def least_shape(window: Window, dtype: np.dtype[Any]) -> Shape:
    """The rows and columns that the kernel computes at once."""
    rows = 1 if window.shape[1] == 1 else 2 if window.shape[1] == 2 else 4 if window.count <= 25 else 8
    return min(rows, 4 if window.shape[1] < 5 else 8), _VECTOR_BYTES // dtype.itemsize


def run_network(
    source: NDArray[Any], out: NDArray[Any], window: Window, rank: int, dtype: np.dtype[Any], nodata: MissingBits
) -> NDArray[np.bool_]:
    """Fill `out`, of `least_shape` or more, and return which cells must be done again because of missing pixels."""
    flags = np.zeros((*out.shape[:2], *map(ceil_div, out.shape[2:], CELL)), bool)
    _kernel(window, rank, dtype, nodata.mask != 0)(source, out, flags, np.uint64(nodata.mask), np.uint64(nodata.value))
    return flags


@lru_cache(maxsize=256)
def _kernel(window: Window, rank: int, dtype: np.dtype[Any], has_nodata: bool) -> Kernel:
    variant = digest(window.shape, window.packed_footprint, rank, dtype.kind, has_nodata, dtype.itemsize)
    _variants[variant] = window, rank, dtype, has_nodata
    rows, lanes = least_shape(window, dtype)

    def network(source: Any, out: Any, flags: Any, nodata_mask: Any, nodata_value: Any) -> None:
        planes, depth, height, width = out.shape
        for plane in range(planes):
            for z in range(depth):
                for top in range(0, height, rows):
                    # The last block of an axis steps back to fit, and so repeats some results.
                    y = min(top, height - rows)
                    for left in range(0, width, lanes):
                        x = min(left, width - lanes)
                        if _filter_vector(variant, source, out, (plane, z, y, x), nodata_mask, nodata_value):
                            for row in y // CELL[0], (y + rows - 1) // CELL[0]:
                                flags[plane, z, row, x // CELL[1]] = True
                                flags[plane, z, row, (x + lanes - 1) // CELL[1]] = True

    bits = bits_type(dtype)
    arrays = planes_type(bits, readonly=True), planes_type(bits, readonly=False), numba.boolean[:, :, :, ::1]
    return compile_kernel(network, (*arrays, numba.uint64, numba.uint64))


@intrinsic(prefer_literal=True)
def _filter_vector(typing: Any, variant: Any, source: Any, out: Any, at: Any, mask: Any, value: Any) -> Any:
    """Compute one block, and tell whether a missing pixel lies under its windows."""
    if not isinstance(variant, numba.types.StringLiteral):
        return None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        window, rank, dtype, has_nodata = _variants[variant.literal_value]
        rows, lanes = least_shape(window, dtype)
        vector = ir.VectorType(ir.IntType(8 * dtype.itemsize), lanes)
        corner = numba.core.cgutils.unpack_tuple(builder, args[3])
        source_at = _addresses(builder, context.make_array(source)(context, builder, args[1]), corner, vector)
        out_at = _addresses(builder, context.make_array(out)(context, builder, args[2]), corner, vector)
        keys = key_format(dtype)

        def constant(number: int) -> Any:
            return vector([vector.element(number)] * lanes)

        def signed_order(bits: Any) -> Any:
            """Floats as signed integers of the same order, and back."""
            if dtype.kind != "f":
                return bits
            negative = builder.ashr(bits, constant(vector.element.width - 1))
            return builder.xor(bits, builder.and_(negative, constant(keys.negative_flip)))

        found = ir.VectorType(ir.IntType(1), lanes)(None)
        last = window.shape[2] - 1
        for z, y in np.ndindex(window.shape[0], window.shape[1] + rows - 1):
            for x in {*range(0, last, lanes), last}:
                bits = builder.load(source_at(z, y, x), align=1)
                if dtype.kind == "f":
                    magnitude = builder.and_(bits, constant(keys.negative_flip))
                    found = builder.or_(found, builder.icmp_signed(">", magnitude, constant(keys.infinity)))
                if has_nodata:
                    masked = builder.and_(bits, splat(builder, args[4], vector))
                    found = builder.or_(found, builder.icmp_unsigned("==", masked, splat(builder, args[5], vector)))

        compare = builder.icmp_signed if dtype.kind in "if" else builder.icmp_unsigned
        nodes: list[Any] = []
        for kind, *operands in build_network(window, rank, (1, rows, 1)).operations:
            if kind == "load":
                nodes.append(signed_order(builder.load(source_at(*operands), align=1)))
            elif kind == "store":
                nodes.append(builder.store(signed_order(nodes[operands[0]]), out_at(*operands[1:]), align=1))
            else:
                first, second = (nodes[operand] for operand in operands)
                nodes.append(builder.select(compare("<" if kind == "min" else ">", first, second), first, second))
        return builder.icmp_unsigned("!=", builder.bitcast(found, ir.IntType(lanes)), ir.IntType(lanes)(0))

    return numba.boolean(variant, source, out, at, mask, value), emit


def _addresses(builder: Any, array: Any, corner: list[Any], vector: Any) -> Any:
    """A function from z, y, x past `corner` to the address of the vector that starts there."""
    strides = numba.core.cgutils.unpack_tuple(builder, array.strides)
    number = strides[0].type
    strides[3] = number(vector.element.width // 8)
    start = builder.bitcast(array.data, ir.IntType(8).as_pointer())
    for index, stride in zip(corner, strides, strict=True):
        start = builder.gep(start, [builder.mul(index, stride)])

    def address(*offset: int) -> Any:
        pointer = start
        for distance, stride in zip(offset, strides[1:], strict=True):
            pointer = builder.gep(pointer, [builder.mul(number(distance), stride)])
        return builder.bitcast(pointer, vector.as_pointer())

    return address
