"""Gives traced arrays their operators, which follow NumPy's rules unless both operands stand for Python's numbers."""

from collections.abc import Callable
from typing import Any

from numpy.lib.mixins import NDArrayOperatorsMixin

from tilepipe.expressions.operations import BOOL
from tilepipe.tracing.array import Traced, as_traced, is_python_number, known


def _with_pythons_rules(name: str) -> Callable[..., Any]:
    """The operator `name`. Between Python's own numbers it gives another, and its bools count as integers."""
    numpys = getattr(NDArrayOperatorsMixin, f"__{name}__")

    def operator(*operands: Any) -> Any:
        if not all(map(is_python_number, operands)):
            return numpys(*operands)
        numbers = [as_traced(each) for each in operands]
        if name.removeprefix("r") not in ("and", "or", "xor"):
            numbers = [each.astype(int).item() if each.dtype == BOOL else each for each in numbers]
        if name in ("pow", "rpow") and not ((power := numbers[name == "pow"]).is_constant and known(power) >= 0):
            numbers = [each.astype(float).item() for each in numbers]
        result = numpys(*numbers)
        return tuple(each.item() for each in result) if isinstance(result, tuple) else result.item()

    return operator


def _in_place(name: str) -> Callable[..., Any]:
    """Numbers never change in place."""
    on_arrays, on_numbers = getattr(NDArrayOperatorsMixin, f"__i{name}__"), getattr(Traced, f"__{name}__")
    return lambda target, other: (on_arrays if target.ndim else on_numbers)(target, other)


for _name in "lt", "le", "eq", "ne", "gt", "ge", "neg", "pos", "abs", "invert", "divmod", "rdivmod":
    setattr(Traced, f"__{_name}__", _with_pythons_rules(_name))
for _name in "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor":
    setattr(Traced, f"__{_name}__", _with_pythons_rules(_name))
    setattr(Traced, f"__r{_name}__", _with_pythons_rules(f"r{_name}"))
    setattr(Traced, f"__i{_name}__", _in_place(_name))
