"""Wraps generated LLVM code in a Numba kernel."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numba
from llvmlite import ir
from numba.extending import intrinsic

from tilepipe.backends.cpu.compiler import Kernel
from tilepipe.backends.cpu.vector_code import VectorCode
from tilepipe.expressions.graph import DType


class Array:
    """One of a kernel's arrays, with four axes, as its code sees it."""

    def __init__(self, code: VectorCode, dtype: DType, numbers: Sequence[Any]) -> None:
        self._code, self.dtype, self._strides = code, dtype, (*numbers[1:], dtype.itemsize)
        self._start = code.builder.inttoptr(numbers[0], ir.IntType(8).as_pointer())

    def load(self, place: Sequence[Any], count: Any = None) -> Any:
        return self._code.load(self.address(place), self.dtype, count)

    def load_listed(self, place: Sequence[Any], row: Any, rows: int, count: Any) -> Any:
        """From an array that has a list of `rows` in place of each row."""
        code, pitch = self._code, self._code.total(self._strides[2])
        address = code.address(self.address(place), (row, code.builder.udiv(pitch, pitch.type(rows))))
        return code.load(address, self.dtype, count)

    def store(self, place: Sequence[Any], value: Any, count: Any = None) -> None:
        self._code.store(self.address(place), value, self.dtype, count)

    def address(self, place: Sequence[Any]) -> Any:
        return self._code.address(self._start, *zip(place, self._strides, strict=True))


class Job:
    """Reads what a kernel is called with: a shape, and then its arrays in turn."""

    def __init__(self, code: VectorCode, numbers: Any) -> None:
        self._code, self._numbers = code, self._read(code.builder, numbers)
        self.shape = self._next_four()

    def arrays(self, dtypes: Sequence[DType]) -> list[Array]:
        return [Array(self._code, dtype, self._next_four()) for dtype in dtypes]

    def _next_four(self) -> list[Any]:
        return [next(self._numbers) for _ in range(4)]

    @staticmethod
    def _read(builder: Any, pointer: Any) -> Iterator[Any]:
        while True:
            yield builder.load(pointer)
            pointer = builder.gep(pointer, [ir.IntType(64)(1)])


def generated_kernel(write: Callable[[VectorCode, Job], None], lanes: int) -> Kernel:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        code = VectorCode(builder, lanes)
        write(code, Job(code, context.make_array(signature.args[0])(context, builder, args[0]).data))

    run = intrinsic(lambda typing, job: (numba.types.none(job), emit))

    def program(job: Any) -> None:
        run(job)

    return program
