"""A program's operations as LLVM vector instructions. A vector's lanes are neighbouring windows of a row."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numpy.typing import NDArray

from tilepipe.backends.cpu.series import SERIES
from tilepipe.backends.programs.emitter import Index, Target, emit
from tilepipe.expressions.graph import DType, Node
from tilepipe.expressions.operations import BOOL, MATH_FUNCTIONS, outside_input

_BYTE, _INT, _WORD = (ir.IntType(bits) for bits in (8, 32, 64))
_INTRINSICS = ("sqrt", "floor", "ceil", "trunc", "rint", "fabs", "copysign")
_COMPARISONS = {"less": "<", "less_equal": "<=", "equal": "==", "not_equal": "!="}
# For floats, signed integers, and unsigned ones or bool.
_INSTRUCTIONS = {
    "add": ("fadd", "add", "add"),
    "subtract": ("fsub", "sub", "sub"),
    "multiply": ("fmul", "mul", "mul"),
    "divide": ("fdiv", "", ""),
    "quotient": ("", "sdiv", "udiv"),
    "negative": ("fneg", "neg", "neg"),
    "and": ("", "and_", "and_"),
    "or": ("", "or_", "or_"),
    "xor": ("", "xor", "xor"),
    "left_shift": ("", "shl", "shl"),
    "right_shift": ("", "ashr", "lshr"),
}


class VectorCode(Target):
    """Addresses are pointers to bytes, and counters are 64-bit integers."""

    def __init__(self, builder: Any, lanes: int) -> None:
        self.builder, self.lanes = builder, lanes
        self.lanes_in_row: Any = lanes  # the others lie past its end

    def total(self, *terms: Any) -> Any:
        """The sum of `terms`: numbers, counters, or pairs of them to be multiplied."""
        result = _WORD(0)
        for term in terms:
            factors = map(_word, term if isinstance(term, tuple) else (term, 1))
            result = self.builder.add(result, self.builder.mul(*factors))
        return result

    def address(self, start: Any, *terms: Any) -> Any:
        return self.builder.gep(start, [self.total(*terms)])

    def first_lane(self, numbers: Any) -> Any:
        """As a counter."""
        return self.builder.sext(self.builder.extract_element(numbers, _INT(0)), _WORD)

    def least(self, first: Any, second: Any) -> Any:
        first, second = _word(first), _word(second)
        return self.builder.select(self.builder.icmp_signed("<", first, second), first, second)

    @contextmanager
    def stepping(self, stop: Any, step: int = 1) -> Iterator[tuple[Any, Any]]:
        """A loop; it gives its position, and how much of the step from there lies before `stop`."""
        with cgutils.for_range_slice(self.builder, _WORD(0), _word(stop), _WORD(step), _WORD) as (position, _):
            yield position, self.least(step, self.total(stop, (position, -1)))

    def room(self, vectors: int, dtype: DType) -> Any:
        """On the stack."""
        with self.builder.goto_entry_block():
            space = self.builder.alloca(ir.ArrayType(_BYTE, vectors * self.lanes * dtype.itemsize))
            space.align = 64
            return self.builder.bitcast(space, _BYTE.as_pointer())

    def load(self, address: Any, dtype: DType, count: Any = None) -> Any:
        """Only `count` lanes are read, if it is given."""
        if count is not None:
            source = cgutils.alloca_once_value(self.builder, address)
            with self.builder.if_then(self._is_partial(count), likely=False):
                self.builder.store(spare := self.room(1, dtype), source)
                cgutils.memset(self.builder, spare, _WORD(self.lanes * dtype.itemsize), 0)
                cgutils.raw_memcpy(self.builder, spare, address, count, dtype.itemsize)
            address = self.builder.load(source)
        stored = self.builder.load(self.builder.bitcast(address, self._stored(dtype).as_pointer()), align=1)
        return self._from_stored(stored, dtype)

    def store(self, address: Any, value: Any, dtype: DType, count: Any = None) -> None:
        if count is None:
            stored = self.builder.zext(value, self._stored(dtype)) if dtype == BOOL else value
            self.builder.store(stored, self.builder.bitcast(address, stored.type.as_pointer()), align=1)
            return
        with self.builder.if_else(self._is_partial(count), likely=False) as (partial, whole):
            with partial:
                self.store(spare := self.room(1, dtype), value, dtype)
                cgutils.raw_memcpy(self.builder, address, spare, count, dtype.itemsize)
            with whole:
                self.store(address, value, dtype)

    def transposed(self, rows: Sequence[Any]) -> list[Any]:
        """Of as many vectors as there are lanes. Each round of perfect shuffles moves one bit of the index."""
        half = self.lanes // 2
        picks = [[start + lane // 2 + lane % 2 * self.lanes for lane in range(self.lanes)] for start in (0, half)]
        masks = [ir.VectorType(_INT, self.lanes)([_INT(each) for each in pick]) for pick in picks]
        for _ in range(half.bit_length()):
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [self.builder.shuffle_vector(*pair, mask) for pair in pairs for mask in masks]
        return list(rows)

    def constant(self, value: NDArray[Any]) -> Any:
        bits = ir.IntType(8 * value.itemsize)(int(value.view(f"u{value.itemsize}")))
        return self._from_bits(bits, value.dtype)

    def looked_up(self, table: NDArray[Any], index: Index) -> Any:
        return self._from_bits(self._entry(table, self.total(index.start, *index.terms)), table.dtype)

    def counter_from(self, table: NDArray[np.int32], counter: Any) -> Any:
        return self.builder.sext(self._entry(table, counter), _WORD)

    def variable(self, dtype: DType, first: Any) -> Any:
        return cgutils.alloca_once_value(self.builder, first)

    def read(self, variable: Any, dtype: DType) -> Any:
        return self.builder.load(variable)

    def write(self, variable: Any, value: Any) -> None:
        self.builder.store(value, variable)

    @contextmanager
    def counting(self, count: int) -> Iterator[Any]:
        with cgutils.for_range(self.builder, _WORD(count)) as loop:
            yield loop.index

    @contextmanager
    def repeating(self, most: int) -> Iterator[Callable[[Any], None]]:
        builder = self.builder
        rest, end = builder.append_basic_block(), builder.append_basic_block()

        def stop_unless(condition: Any) -> None:
            bits = builder.zext(builder.bitcast(condition, ir.IntType(self.lanes)), _WORD)
            bits = builder.and_(bits, self.total(builder.shl(_WORD(1), _word(self.lanes_in_row)), -1))
            builder.cbranch(builder.icmp_unsigned("!=", bits, bits.type(0)), rest, end)
            builder.position_at_end(rest)

        with self.counting(most):
            yield stop_unless
        builder.branch(end)
        builder.position_at_end(end)

    def operation(self, node: Node, operands: Sequence[Any]) -> Any:
        builder, op, dtype = self.builder, node.op, node.operands[-1].dtype
        if op == "quotient":
            # A division by 0 kills the process. The graph rules it out, but not in the lanes past a staged row's end.
            zero, one = (self.constant(np.array(number, dtype)) for number in (0, 1))
            operands = operands[0], builder.select(self._compare("==", dtype, operands[1], zero), one, operands[1])
        if op in _INSTRUCTIONS:
            return getattr(builder, _INSTRUCTIONS[op]["fiub".index(dtype.kind) - (dtype == BOOL)])(*operands)
        if op in _COMPARISONS:
            return self._compare(_COMPARISONS[op], dtype, *operands)
        if op in SERIES:
            return emit(self, [SERIES[op](outside_input(0, dtype))], operands.__getitem__)[0]
        if op in MATH_FUNCTIONS:
            return builder.call(self._math_function(op, dtype, len(operands)), operands)
        if op == "where":
            return builder.select(*operands)
        if op == "reinterpret":
            return builder.bitcast(operands[0], self._stored(node.dtype))
        if op == "cast":
            return self._cast(operands[0], dtype, node.dtype)
        # x86 has this in one instruction. It gives the second operand if either is NaN.
        first, second = operands
        order = {"minimum": "<", "fmin": "<", "maximum": ">", "fmax": ">"}[op]
        extreme = builder.select(self._compare(order, dtype, first, second), first, second)
        if dtype.kind != "f":
            return extreme
        tested = second if op in ("fmin", "fmax") else first
        return builder.select(self._compare("!=", dtype, tested, tested), first, extreme)

    def _compare(self, symbol: str, dtype: DType, *operands: Any) -> Any:
        if dtype.kind == "f":
            return (self.builder.fcmp_unordered if symbol == "!=" else self.builder.fcmp_ordered)(symbol, *operands)
        return (self.builder.icmp_signed if dtype.kind == "i" else self.builder.icmp_unsigned)(symbol, *operands)

    def _cast(self, value: Any, old: DType, new: DType) -> Any:
        if old.kind == "f":
            name = {"i": "fptosi", "u": "fptoui"}.get(new.kind, "fpext" if new.itemsize == 8 else "fptrunc")
        elif new.kind == "f":
            name = "sitofp" if old.kind == "i" else "uitofp"
        else:
            name = "trunc" if new.itemsize < old.itemsize else "sext" if old.kind == "i" else "zext"
        return getattr(self.builder, name)(value, self._stored(new))

    def _math_function(self, name: str, dtype: DType, arity: int) -> Any:
        module, vector = self.builder.module, self._stored(dtype)
        full_name = f"{'llvm' if name in _INTRINSICS else 'each'}.{name}.v{self.lanes}f{8 * dtype.itemsize}"
        function = cgutils.get_or_insert_function(module, ir.FunctionType(vector, [vector] * arity), full_name)
        if name in _INTRINSICS or function.blocks:
            return function
        # The C library's, lane by lane.
        signature = ir.FunctionType(vector.element, [vector.element] * arity)
        scalar = cgutils.get_or_insert_function(module, signature, name + "f" * (dtype.itemsize == 4))
        function.linkage = "internal"
        function.attributes.add("noinline")
        builder = ir.IRBuilder(function.append_basic_block())
        copies = [cgutils.alloca_once_value(builder, each) for each in function.args]
        spaces = [builder.bitcast(each, vector.element.as_pointer()) for each in copies]
        with cgutils.for_range(builder, _WORD(self.lanes)) as loop:
            places = [builder.gep(space, [loop.index]) for space in spaces]
            builder.store(builder.call(scalar, [builder.load(place) for place in places]), places[0])
        builder.ret(builder.load(copies[0]))
        return function

    def _stored(self, dtype: DType) -> Any:
        is_float = dtype.kind == "f" and dtype.itemsize > 2
        element = (ir.FloatType, ir.DoubleType)[dtype.itemsize == 8]() if is_float else ir.IntType(8 * dtype.itemsize)
        return ir.VectorType(element, self.lanes)

    def _from_stored(self, stored: Any, dtype: DType) -> Any:
        return self.builder.icmp_unsigned("!=", stored, stored.type(None)) if dtype == BOOL else stored

    def _from_bits(self, bits: Any, dtype: DType) -> Any:
        """The same in every lane."""
        vector = self._stored(dtype)
        first = self.builder.insert_element(vector(None), self.builder.bitcast(bits, vector.element), _INT(0))
        everywhere = self.builder.shuffle_vector(first, first, ir.VectorType(_INT, self.lanes)(None))
        return self._from_stored(everywhere, dtype)

    def _entry(self, table: NDArray[Any], index: Any) -> Any:
        content = cgutils.make_bytearray(table.tobytes())
        stored = cgutils.global_constant(self.builder, self.builder.module.get_unique_name("table"), content)
        entries = self.builder.bitcast(stored, ir.IntType(8 * table.itemsize).as_pointer())
        return self.builder.load(self.builder.gep(entries, [index]), align=1)

    def _is_partial(self, count: Any) -> Any:
        return self.builder.icmp_signed("<", count, _WORD(self.lanes))


def _word(value: Any) -> Any:
    return _WORD(value) if isinstance(value, int) else value
