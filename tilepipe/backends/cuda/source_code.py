"""A program's operations as CUDA C++. A thread works on one window at a time, and a value is a variable's name."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.backends.programs.emitter import Index, Target
from tilepipe.expressions.graph import DType, Node
from tilepipe.expressions.operations import BOOL

_TYPES = {
    **{"b1": "bool", "i1": "signed char", "i2": "short", "i4": "int", "i8": "i64"},
    **{"u1": "u8", "u2": "u16", "u4": "u32", "u8": "u64", "f2": "u16", "f4": "float", "f8": "double"},
}
_WRAPPING = {"add": "+", "subtract": "-", "multiply": "*", "left_shift": "<<"}
_FORMS = {
    **{op: f"wrapping({{}}) {symbol} wrapping({{}})" for op, symbol in _WRAPPING.items()},
    **{"less": "{} < {}", "less_equal": "{} <= {}", "equal": "{} == {}", "not_equal": "{} != {}"},
    **{"and": "{} & {}", "or": "{} | {}", "xor": "{} ^ {}", "right_shift": "{} >> {}"},
    **{"divide": "{} / {}", "quotient": "{} / {}", "negative": "-wrapping({})", "where": "{} ? {} : {}", "cast": "{}"},
    **{op: f"{op}({{}}, {{}})" for op in ("minimum", "maximum")},
    "call": "users_function(Window(planes.p0 + at))",
}


def c_type(dtype: DType) -> str:
    return _TYPES[f"{dtype.kind}{dtype.itemsize}"]


def stored_type(dtype: DType) -> str:
    """Any byte but 0 is true for NumPy, and undefined as a bool for C++."""
    return "u8" if dtype == BOOL else c_type(dtype)


def literal(value: NDArray[Any]) -> str:
    return f"from_bits<{c_type(value.dtype)}>({int(value.view(f'u{value.itemsize}')):#x}ull)"


def table_definition(name: str, values: NDArray[Any]) -> str:
    """As bits, which need no care for infinities and NaN."""
    bits = values.view(f"u{values.itemsize}")
    return f"__device__ const {c_type(bits.dtype)} {name}[] = {{{','.join(map(hex, bits.tolist()))}}};"


def index_text(index: Index) -> str:
    return " + ".join([str(index.start), *(f"{counter} * {step}" for counter, step in index.terms)])


class SourceCode(Target):
    """Collects one file: its tables, and then its functions."""

    def __init__(self) -> None:
        self._tables: list[str] = []
        self._lines: list[str] = []
        self._depth = 0
        self._numbers = itertools.count()

    def __str__(self) -> str:
        return "\n".join([*self._tables, *self._lines, ""])

    def line(self, text: str) -> None:
        self._lines.append("  " * self._depth + text)

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(f"{head} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    def named(self, dtype: DType, expression: str, qualifier: str = "const ") -> str:
        name = self._new_name("v")
        self.line(f"{qualifier}{c_type(dtype)} {name} = {expression};")
        return name

    def constant(self, value: NDArray[Any]) -> str:
        return literal(value)

    def looked_up(self, table: NDArray[Any], index: Index) -> str:
        name = self._new_name("table")
        self._tables.append(table_definition(name, table))
        return self.named(table.dtype, f"from_bits<{c_type(table.dtype)}>({name}[{index_text(index)}])")

    def counter_from(self, table: NDArray[np.int32], counter: str) -> str:
        return self.looked_up(table, Index(0, ((counter, 1),)))

    def operation(self, node: Node, operands: Sequence[str]) -> str:
        op, dtype = node.op, node.dtype
        if op in ("fmin", "fmax") and dtype.kind != "f":
            op = f"{op[1:]}imum"
        if op == "reinterpret":
            return self.named(dtype, f"from_bits<{c_type(dtype)}>({operands[0]})")
        if op in _FORMS:
            return self.named(dtype, _FORMS[op].format(*operands))
        return self.named(dtype, f"{op}{'f' * (dtype.itemsize == 4)}({', '.join(operands)})")

    def variable(self, dtype: DType, first: str) -> str:
        return self.named(dtype, first, qualifier="")

    def read(self, variable: str, dtype: DType) -> str:
        return self.named(dtype, variable)

    def write(self, variable: str, value: str) -> None:
        self.line(f"{variable} = {value};")

    @contextmanager
    def counting(self, count: int) -> Iterator[str]:
        counter = self._new_name("i")
        with self.block(f"for (int {counter} = 0; {counter} < {count}; {counter}++)"):
            yield counter

    @contextmanager
    def repeating(self) -> Iterator[Callable[[str], None]]:
        with self.block("while (true)"):
            yield lambda condition: self.line(f"if (!{condition}) break;")

    def _new_name(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"
