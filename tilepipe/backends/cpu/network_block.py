"""Selection networks on a CPU, written straight into LLVM vector instructions.

A vector's lanes are neighbouring pixels of a row, and the network's block is a few rows tall. Going around Numba's
type inference and LLVM's vectoriser keeps the compile time of thousands of operations to seconds.

To leave out missing pixels, a network sorts them last and finds several ranks; each window's count of them picks one.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from tilepipe.backends.cpu.launch import VECTOR_BYTES, Gaps
from tilepipe.backends.cpu.simd import splat
from tilepipe.backends.keys import key_format
from tilepipe.backends.networks import build_network
from tilepipe.geometry.regions import Shape
from tilepipe.geometry.windows import Window


def block_filter(
    window: Window, rank: int, rows: int, dtype: np.dtype[Any], has_nodata: bool, gaps: Gaps | None
) -> Any:
    """An intrinsic that computes one block, and tells whether more missing pixels lie under a window than it serves.

    Its `source` and `out` are each an address and the strides along z and y; `nodata` is a `MissingBits`.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        block = _Block(builder, window, rows, dtype, has_nodata, args)
        found = block.write_plain(rank) if gaps is None else block.write_with_gaps(gaps)
        lanes = ir.IntType(found.type.count)
        return builder.icmp_unsigned("!=", builder.bitcast(found, lanes), lanes(0))

    return intrinsic(lambda typing, source, out, nodata: (numba.boolean(source, out, nodata), emit))


class _Block:
    def __init__(
        self, builder: Any, window: Window, rows: int, dtype: np.dtype[Any], has_nodata: bool, args: Any
    ) -> None:
        self._builder, self._window, self._rows, self._dtype = builder, window, rows, dtype
        self._has_nodata, self._keys = has_nodata, key_format(dtype)
        self._vector = ir.VectorType(ir.IntType(8 * dtype.itemsize), VECTOR_BYTES // dtype.itemsize)
        self._nowhere = ir.VectorType(ir.IntType(1), self._vector.count)(None)
        self._reading, self._writing, nodata = (cgutils.unpack_tuple(builder, each) for each in args)
        self._mask, self._value, self._sentinel = (splat(builder, each, self._vector) for each in nodata)
        self._loaded: dict[Shape, Any] = {}
        self._row_counts: dict[tuple[Shape, ...], Any] = {}

    def write_plain(self, rank: int) -> Any:
        """Gives the lanes in which a missing pixel was seen."""
        found, (depth, height, width) = self._nowhere, self._window.shape
        for z, y in np.ndindex(depth, height + self._rows - 1):
            for x in {*range(0, width - 1, self._vector.count), width - 1}:
                found = self._builder.or_(found, self._is_missing(self._load((z, y, x))))
        for place, (key,) in self._ranked(rank, 0, lambda place: self._signed_order(self._load(place))):
            self._store(place, self._signed_order(key))
        return found

    def write_with_gaps(self, gaps: Gaps) -> Any:
        """Gives the lanes in which a window had too few pixels."""
        builder, found, ranks, count = self._builder, self._nowhere, gaps.ranks, self._window.count
        for place, keys in self._ranked(ranks[0], ranks[0] - ranks[-1], self._key_or_greatest):
            absent, key = self._absent(place[1]), keys[-1]
            for fewer in range(1, len(ranks)):
                if ranks[fewer] != ranks[fewer - 1]:
                    key = builder.select(self._at_least(absent, fewer), keys[ranks[fewer] - ranks[-1]], key)
            center = self._pixel((gaps.center[0], gaps.center[1] + place[1], gaps.center[2]))
            is_hole, is_empty = self._is_missing(center), builder.icmp_unsigned("==", absent, self._constant(count))
            result, is_blank = self._signed_order(key), is_hole if gaps.keep_holes else self._nowhere
            if self._window.footprint[gaps.center]:
                is_blank, blank = is_hole if gaps.keep_holes else is_empty, center
            else:
                is_blank, blank = builder.or_(is_blank, is_empty), builder.select(is_hole, center, self._sentinel)
            self._store(place, builder.select(is_blank, blank, result))
            if len(ranks) < count:
                found = builder.or_(found, builder.and_(self._at_least(absent, len(ranks)), builder.not_(is_blank)))
        return found

    def _ranked(self, rank: int, lower: int, key_at: Callable[[Shape], Any]) -> Iterator[tuple[Shape, list[Any]]]:
        """Each result's place, and the keys of its window from `lower` ranks below `rank` up to it."""
        builder = self._builder
        compare = builder.icmp_signed if self._dtype.kind in "if" else builder.icmp_unsigned
        nodes: list[Any] = []
        stored: dict[Shape, list[Any]] = defaultdict(list)
        for kind, *operands in build_network(self._window, rank, (1, self._rows, 1), lower).operations:
            if kind == "load":
                nodes.append(key_at(tuple(operands)))
            elif kind == "store":
                nodes.append(None)
                stored[place := tuple(operands[1:])].append(nodes[operands[0]])
                if len(stored[place]) > lower:
                    yield place, stored[place]
            else:
                first, second = (nodes[operand] for operand in operands)
                nodes.append(builder.select(compare("<" if kind == "min" else ">", first, second), first, second))

    def _key_or_greatest(self, place: Shape) -> Any:
        bits, width = self._pixel(place), self._vector.element.width
        greatest = self._constant(2 ** (width - (self._dtype.kind in "if")) - 1)
        return self._builder.select(self._is_missing(bits), greatest, self._signed_order(bits))

    def _absent(self, top: int) -> Any:
        """The count of missing pixels in the window that begins at row `top`. Windows share their rows' counts."""
        builder, counts = self._builder, []
        for z, y in np.argwhere(self._window.footprint.any(axis=2)).tolist():
            row = tuple((z, top + y, x) for x in np.flatnonzero(self._window.footprint[z, y]).tolist())
            if row not in self._row_counts:
                ones = [builder.zext(self._is_missing(self._pixel(place)), self._vector) for place in row]
                self._row_counts[row] = reduce(builder.add, ones)
            counts.append(self._row_counts[row])
        return reduce(builder.add, counts)

    def _at_least(self, counts: Any, least: int) -> Any:
        # Before AVX-512, x86 compares only signed lanes in one instruction.
        fits = self._window.count < 2 ** (self._vector.element.width - 1)
        return (self._builder.icmp_signed if fits else self._builder.icmp_unsigned)(">=", counts, self._constant(least))

    def _is_missing(self, bits: Any) -> Any:
        builder, found = self._builder, self._nowhere
        if self._dtype.kind == "f":
            magnitude = builder.and_(bits, self._constant(self._keys.negative_flip))
            found = builder.icmp_signed(">", magnitude, self._constant(self._keys.infinity))
        if self._has_nodata:
            found = builder.or_(found, builder.icmp_unsigned("==", builder.and_(bits, self._mask), self._value))
        return found

    def _signed_order(self, bits: Any) -> Any:
        """Floats as signed integers of the same order, and back."""
        if self._dtype.kind != "f":
            return bits
        negative = self._builder.ashr(bits, self._constant(self._vector.element.width - 1))
        return self._builder.xor(bits, self._builder.and_(negative, self._constant(self._keys.negative_flip)))

    def _pixel(self, place: Shape) -> Any:
        """Loaded once: LLVM must assume that a store in between has changed it."""
        if place not in self._loaded:
            self._loaded[place] = self._load(place)
        return self._loaded[place]

    def _load(self, place: Shape) -> Any:
        return self._builder.load(self._pointer(self._reading, place), align=1)

    def _store(self, place: Shape, bits: Any) -> None:
        self._builder.store(bits, self._pointer(self._writing, place), align=1)

    def _pointer(self, array: list[Any], place: Shape) -> Any:
        builder, (start, *strides) = self._builder, array
        address = builder.inttoptr(start, ir.IntType(8).as_pointer())
        for count, stride in zip(place, (*strides, start.type(self._dtype.itemsize)), strict=True):
            address = builder.gep(address, [builder.mul(start.type(count), stride)])
        return builder.bitcast(address, self._vector.as_pointer())

    def _constant(self, number: int) -> Any:
        return self._vector([self._vector.element(number)] * self._vector.count)
