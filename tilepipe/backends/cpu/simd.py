"""Explicit vectors and bit operations for Numba kernels. LLVM splits a vector into the registers that a CPU has.

Vectors are unsigned and wrap around. Nothing here checks bounds.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, bits: int, lanes: int) -> None:
        self.bits, self.lanes = bits, lanes
        self.llvm = ir.VectorType(ir.IntType(bits), lanes)
        super().__init__(f"Vector(u{bits} x {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


def splat(builder: Any, scalar: Any, vector_type: Any) -> Any:
    element = vector_type.element
    scalar = builder.trunc(scalar, element) if scalar.type.width > element.width else builder.zext(scalar, element)
    first = builder.insert_element(vector_type(ir.Undefined), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), vector_type.count)(None))


def _address(context: Any, builder: Any, array_type: Any, array: Any, index: Any, vector: Vector) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), vector.llvm.as_pointer())


def _is_literal(*values: Any) -> bool:
    return all(isinstance(value, types.IntegerLiteral) for value in values)


@intrinsic(prefer_literal=True)
def load(typing: Any, array: Any, index: Any, lanes: Any) -> Any:
    """array[index : index + lanes]"""
    if not _is_literal(lanes):
        return None
    vector = Vector(array.dtype.bitwidth, lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, array, args[0], args[1], vector), align=1)

    return vector(array, types.int64, lanes), emit


@intrinsic
def store(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _address(context, builder, array, args[0], args[1], vector), align=1)

    return types.none(array, types.int64, vector), emit


@intrinsic(prefer_literal=True)
def widen(typing: Any, vector: Any, bits: Any) -> Any:
    if not _is_literal(bits):
        return None
    wide = Vector(bits.literal_value, vector.lanes)
    return wide(vector, bits), lambda context, builder, signature, args: builder.zext(args[0], wide.llvm)


@intrinsic
def ones_from(typing: Any, like: Any, first: Any) -> Any:
    """A vector of the same type as `like` with 0 in the lanes before `first` and 1 in the rest."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = like.llvm([like.llvm.element(lane) for lane in range(like.lanes)])
        return builder.zext(builder.icmp_unsigned(">=", lanes, splat(builder, args[1], like.llvm)), like.llvm)

    return like(like, types.int64), emit


@intrinsic
def last_lane(typing: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.zext(builder.extract_element(args[0], ir.IntType(32)(vector.lanes - 1)), ir.IntType(64))

    return types.int64(vector), emit


def _lanes_below(builder: Any, vector: Vector, value: Any, limit: Any) -> Any:
    below = builder.icmp_unsigned("<", value, splat(builder, limit, vector.llvm))
    return builder.bitcast(below, ir.IntType(vector.lanes))


@intrinsic
def mask_below(typing: Any, vector: Any, limit: Any) -> Any:
    """Bit i says whether lane i, of at most 64, is below `limit`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.zext(_lanes_below(builder, vector, *args), ir.IntType(64))

    return types.int64(vector, types.int64), emit


@intrinsic
def count_below(typing: Any, vector: Any, limit: Any) -> Any:
    """How many lanes, of 64 or more, are below `limit`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.trunc(builder.ctpop(_lanes_below(builder, vector, *args)), ir.IntType(64))

    return types.int64(vector, types.int64), emit


@intrinsic
def where_below(typing: Any, vector: Any, limits: Any, then: Any, otherwise: Any) -> Any:
    """np.where(vector < limits, then, otherwise)"""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.icmp_unsigned("<", args[0], args[1]), args[2], args[3])

    return then(vector, vector, then, then), emit


def _overload_arithmetic(operation: Any, instruction: str) -> None:
    @intrinsic
    def apply(typing: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            other = args[1] if isinstance(right, Vector) else splat(builder, args[1], left.llvm)
            return getattr(builder, instruction)(args[0], other)

        return left(left, left if isinstance(right, Vector) else types.int64), emit

    @overload(operation)
    def _(left, right):  # type: ignore[no-untyped-def]  # Numba wants the lambda's very signature
        return (lambda left, right: apply(left, right)) if isinstance(left, Vector) else None


_overload_arithmetic(operator.add, "add")
_overload_arithmetic(operator.sub, "sub")
_overload_arithmetic(operator.mul, "mul")


@intrinsic
def on_stack(typing: Any, shape: Any, scalar_type: Any) -> Any:
    """As np.empty, for a small array that is made outside any loop."""
    array = types.Array(scalar_type.instance_type, len(shape), "C")

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lengths, element = cgutils.unpack_tuple(builder, args[0]), context.get_data_type(array.dtype)
        steps = [context.get_constant(types.intp, context.get_abi_sizeof(element))]
        for length in reversed(lengths):
            steps.insert(0, builder.mul(length, steps[0]))
        room = builder.alloca(ir.IntType(8), steps[0])
        room.align = 64
        made = context.make_array(array)(context, builder)
        data = builder.bitcast(room, element.as_pointer())
        context.populate_array(made, data=data, shape=lengths, strides=steps[1:], itemsize=steps[-1], meminfo=None)
        return made._getvalue()

    return array(types.UniTuple(types.intp, len(shape)), scalar_type), emit


@intrinsic
def copy_bytes(typing: Any, target: Any, source: Any, count: Any) -> Any:
    """memcpy, between addresses."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointers = (builder.inttoptr(address, cgutils.voidptr_t) for address in args[:2])
        cgutils.raw_memcpy(builder, *pointers, args[2], 1)

    return types.none(types.int64, types.int64, types.int64), emit


@intrinsic
def popcount(typing: Any, word: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, signature, args: builder.ctpop(args[0])


@intrinsic
def lowest_bit(typing: Any, word: Any) -> Any:
    """The place of the lowest set bit."""
    return types.int64(types.int64), lambda context, builder, signature, args: builder.cttz(args[0], cgutils.true_bit)


@intrinsic
def bit_length(typing: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.sub(args[0].type(64), builder.ctlz(args[0], cgutils.false_bit))

    return types.int64(types.uint64), emit


@intrinsic
def nth_bit(typing: Any, word: Any, skip: Any) -> Any:
    """The place of the set bit that has `skip` set bits below it."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits, wanted = args
        number = bits.type
        if "+bmi2" in context.codegen().magic_tuple()[2].split(","):
            deposit = cgutils.get_or_insert_function(
                builder.module, ir.FunctionType(number, [number, number]), "llvm.x86.bmi.pdep.64"
            )
            return builder.cttz(builder.call(deposit, [builder.shl(number(1), wanted), bits]), cgutils.true_bit)
        place = number(0)
        for step in 32, 16, 8, 4, 2, 1:
            further = builder.add(place, number(step))
            passed = builder.ctpop(builder.and_(bits, builder.sub(builder.shl(number(1), further), number(1))))
            place = builder.select(builder.icmp_unsigned("<=", passed, wanted), further, place)
        return place

    return types.int64(types.int64, types.int64), emit
