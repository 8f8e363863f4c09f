"""Wraps generated LLVM code in a Numba kernel, which caches it on disk and runs it without the GIL."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic
from numpy.typing import NDArray

from tilepipe.backends.cache import digest
from tilepipe.backends.cpu.compiler import compile_kernel
from tilepipe.backends.cpu.vector_code import VectorCode
from tilepipe.backends.programs.stages import Scan, Stencil
from tilepipe.expressions.graph import DType, Node

Writer = Callable[[VectorCode, "Job"], None]

# An intrinsic can be handed constants only as simple literals, so it finds its writer by name.
_writers: dict[str, tuple[Writer, int]] = {}


class Array:
    """One of a kernel's arrays, with four axes, as its code sees it."""

    def __init__(self, code: VectorCode, dtype: DType, numbers: Sequence[Any]) -> None:
        self._code, self.dtype, self._strides = code, dtype, (*numbers[1:], dtype.itemsize)
        self._start = code.builder.inttoptr(numbers[0], ir.IntType(8).as_pointer())

    def load(self, place: Sequence[Any], count: Any = None) -> Any:
        return self._code.load(self.address(place), self.dtype, count)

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


def compile_generated(stage: Stencil | Scan, write: Writer, lanes: int) -> Callable[..., None]:
    """`write` may depend on nothing but `stage`. The result is called with a shape and a list of arrays."""
    name = digest(lanes, [_identity(getattr(stage, field.name)) for field in fields(stage)])
    _writers[name] = write, lanes

    def program(job: Any) -> None:
        _run(name, job)

    kernel = compile_kernel(program, (numba.int64[::1],))

    def run(shape: Sequence[int], arrays: Sequence[NDArray[Any]]) -> None:
        numbers = [number for array in arrays for number in (array.ctypes.data, *array.strides[:3])]
        kernel(np.array([*shape, *numbers], np.int64))

    return run


def _identity(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_identity(each) for each in value]
    return value.key if isinstance(value, Node) else value


@intrinsic(prefer_literal=True)
def _run(typing: Any, name: Any, job: Any) -> Any:
    if not isinstance(name, numba.types.StringLiteral):
        return None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        write, lanes = _writers[name.literal_value]
        code = VectorCode(builder, lanes)
        write(code, Job(code, context.make_array(job)(context, builder, args[1]).data))

    return numba.types.none(name, job), emit
