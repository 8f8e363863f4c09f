"""A program's operations as CUDA C++. A value is the name of a variable, or of an array's element."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.backends.programs.emitter import Index, Target
from tilepipe.expressions.graph import DType, Node
from tilepipe.expressions.operations import BOOL, FLOAT32, FLOAT64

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
    "call": "users_function(Window(planes.p0 + at + row * SPAN_X))",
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


def _is_count(node: Node) -> bool:
    return node.op == "constant" and node.length is None and bool(1 <= node.values < 2**31 and node.values % 1 == 0)


def _is_exact_scale(node: Node) -> bool:
    """Whether multiplying by it neither rounds nor overflows, but for denormals."""
    return node.op == "constant" and node.length is None and float(node.values) in (1 / 2, 1 / 4, 1 / 8, 1 / 16)


class SourceCode(Target):
    """Collects one file: its tables, and then its functions. A thread works on one window at a time."""

    def __init__(self) -> None:
        self._tables: list[str] = []
        self._lines: list[str] = []
        self._depth = 0
        self._windows = 1
        # The factors of exact products, which a later addition takes in at no cost.
        self._scaled: dict[str, str] = {}
        self._numbers = itertools.count()

    def files(self, **constants: int) -> dict[str, str]:
        lines = (f"constexpr auto {name} = {str(value).lower()};\n" for name, value in constants.items())
        return {"constants.cuh": "".join(lines), "body.cuh": "\n".join([*self._tables, *self._lines, ""])}

    def line(self, text: str) -> None:
        self._lines.append("  " * self._depth + text)

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(f"{head} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    def function(self, head: str) -> AbstractContextManager[None]:
        return self.block(f"__device__ __forceinline__ {head}")

    def for_each_window(self, statement: str) -> None:
        self.line(statement if self._windows == 1 else f"EACH_ROW {statement}")

    @contextmanager
    def on_rows(self, count: int) -> Iterator[None]:
        """The thread works on `count` windows together, one below the other. Expressions may use their `row`.

        The function's argument `rows` says how many of them have a result.
        """
        self._windows = count
        if count == 1:
            self.line("constexpr int row = 0;")
        yield
        self._windows = 1

    def named(self, dtype: DType, expression: str, qualifier: str = "const ") -> str:
        name = self._new_name("v")
        if self._windows == 1:
            self.line(f"{qualifier}{c_type(dtype)} {name} = {expression};")
            return name
        self.line(f"{c_type(dtype)} {name}[ROWS];")
        self.write(f"{name}[row]", expression)
        return f"{name}[row]"

    def constant(self, value: NDArray[Any]) -> str:
        return literal(value)

    def looked_up(self, table: NDArray[Any], index: Index) -> str:
        name, value, kind = self._new_name("table"), self._new_name("v"), c_type(table.dtype)
        self._tables.append(table_definition(name, table))
        self.line(f"const {kind} {value} = from_bits<{kind}>({name}[{index_text(index)}]);")
        return value

    def counter_from(self, table: NDArray[np.int32], counter: str) -> str:
        return self.looked_up(table, Index(0, ((counter, 1),)))

    def operation(self, node: Node, operands: Sequence[str]) -> str:
        op, dtype = node.op, node.dtype
        if op in ("fmin", "fmax") and dtype.kind != "f":
            op = f"{op[1:]}imum"
        if op == "reinterpret":
            return self.named(dtype, f"from_bits<{c_type(dtype)}>({operands[0]})")
        if op == "divide" and dtype == FLOAT64 and _is_count(node.operands[1]):
            return self.named(dtype, f"over_count({operands[0]}, {float(node.operands[1].values)})")
        if op == "add" and operands[1] in self._scaled:
            return self.named(dtype, f"fmaf({self._scaled[operands[1]]}, {operands[0]})")
        if op == "multiply" and dtype == FLOAT32 and _is_exact_scale(node.operands[1]):
            name = self.named(dtype, f"{operands[0]} * {operands[1]}")
            self._scaled[name] = f"{operands[0]}, {operands[1]}"
            return name
        if op in _FORMS:
            return self.named(dtype, _FORMS[op].format(*operands))
        return self.named(dtype, f"{op}{'f' * (dtype.itemsize == 4)}({', '.join(operands)})")

    def variable(self, dtype: DType, first: str) -> str:
        return self.named(dtype, first, qualifier="")

    def read(self, variable: str, dtype: DType) -> str:
        return self.named(dtype, variable)

    def write(self, variable: str, value: str) -> None:
        self.for_each_window(f"{variable} = {value};")

    @contextmanager
    def counting(self, count: int) -> Iterator[str]:
        counter = self._new_name("i")
        with self.block(f"for (int {counter} = 0; {counter} < {count}; {counter}++)"):
            yield counter

    @contextmanager
    def repeating(self, most: int) -> Iterator[Callable[[str], None]]:
        self.line("#pragma unroll 1")
        with self.counting(most):
            yield self._stop_unless

    def _stop_unless(self, condition: str) -> None:
        goes_on = self._new_name("v")
        self.line(f"bool {goes_on} = false;")
        self.for_each_window(f"{goes_on} |= (row < rows) & {condition};")
        self.line(f"if (!{goes_on}) break;")

    def _new_name(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"
