"""Users' own filters: a Python function, which is traced or else called, or a CUDA device function."""

import contextlib
import hashlib
import math
import numbers
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from tilepipe.errors import RequestError
from tilepipe.expressions.graph import Node
from tilepipe.expressions.operations import FALSE, pixels
from tilepipe.geometry.windows import Window
from tilepipe.ops import cuda_tokens
from tilepipe.ops.arguments import described
from tilepipe.ops.calls import WindowCalls
from tilepipe.ops.code_hash import code_hash
from tilepipe.ops.formula import Definition, Formula, Neighbourhood
from tilepipe.ops.program import CALLS_RESULT, COMPILED, Original
from tilepipe.ops.scripts import Script, read_code
from tilepipe.ops.twins import Seen, Twin, UndecidedError, Value
from tilepipe.tracing.copies import python_source_of
from tilepipe.tracing.trace import NotTracedError, WindowFunction
from tilepipe.values import Number, as_number

_TOLERANCE = 1e-4


class PythonFunction(Definition):
    def __init__(self, function: WindowFunction, source: bytes = b"") -> None:
        self.name = function.name
        if "xp" in function.arguments:
            raise RequestError(f"xp is the array namespace that tilepipe passes to {self.name}; it cannot be given")
        self._function, self._hash = function, cast(str | None, None)
        self._parameters = _parameters("python", source, function.arguments)

    def formula(self, around: Neighbourhood) -> Formula:
        """In the first tier that takes the function."""
        function, spacing = self._function, around.spacing if any(around.spacing) else None
        places = around.positions, around.center_position
        original = Original(partial(function, spacing=spacing), *places, "spacing" in function.wanted, self._identity)
        twin: Twin = partial(_twin, original, around.window)
        pin = next((pin for identity, pin in around.pinned if identity == self._identity()), None)
        try:
            if pin is not None:
                raise NotTracedError(pin.reason)
            given = around.floats.values, around.positions.shape, around.floats_at(around.center_position), spacing
            value = function.trace(*given)
        except NotTracedError as error:
            tier = pin.tier if pin else COMPILED
            calls = WindowCalls(function, spacing, *places, around.float_type, str(error), tier == COMPILED)
            parameters = {**self._parameters, "trace": self._identity(), "tier": tier}
            parameters |= {"spacing": described(spacing)} if original.takes_spacing else {}
            calls = calls.probed(around.true_type, around.is_missing(around.center) != FALSE, error.__cause__)
            twin = _undecided if calls.is_random else twin
            return Formula(CALLS_RESULT, True, False, True, parameters, twin, original, calls)
        # The source does not show what the function imports or reads; its trace does.
        parameters = {**self._parameters, "trace": value.key.hex()}
        return Formula(value, True, parameters=parameters, twin=twin, original=original)

    def _identity(self) -> str:
        """Taken once, since the function may fill a cache as it is called."""
        if self._hash is None:
            self._hash = code_hash(self._function.function, self._function.arguments)
        return self._hash


def _undecided(seen: Seen) -> Value:
    raise UndecidedError


def _twin(original: Original, window: Window, seen: Seen) -> Value:
    """The function itself, in float64 and in the working float. Their difference shows what rounding can do to it."""
    box = np.full(math.prod(window.shape), np.nan, seen.float_type)
    box[original.center] = seen.center if seen.is_center_present else np.nan
    box[window.footprint.ravel()] = np.where(seen.present, seen.values.astype(seen.float_type), np.nan)
    with contextlib.suppress(Exception):
        wide = narrow = _item(original(box.copy()))
        with contextlib.suppress(TypeError):  # compiled code may take one type alone
            wide = _item(original(box.astype(float)))
        if not isinstance(wide, float) and wide == narrow:
            return Value(wide, 0)
        if math.isfinite(wide) and math.isfinite(narrow):
            return Value(wide, _TOLERANCE * abs(wide) + 8 * abs(wide - narrow))
        if repr(wide) == repr(narrow):
            return Value(wide, 0)
    raise UndecidedError


def _item(result: Any) -> Any:
    return math.nan if result is np.ma.masked else np.asarray(result).item()


class CudaCall(NamedTuple):
    """The detail of a `call` node."""

    path: str
    text: str
    function: str
    arguments: tuple[tuple[str, Number], ...]
    window: Window


class CudaFunction(Definition):
    def __init__(self, path: Path, function: str, arguments: Mapping[str, Any]) -> None:
        self.name = f"{path.name}:{function}"
        for name in function, *arguments:
            if not (name.isidentifier() and name.isascii()):
                raise RequestError(f"{name!r} is no name in CUDA C++; use letters, digits and _")
        for name, value in arguments.items():
            if not isinstance(value, numbers.Real) or (isinstance(value, int) and abs(value) >= 2**63):
                raise RequestError(f"{self.name} can take only numbers that fit 64 bits, but {name} is {value!r}")
        text = read_code(path)
        if function.encode() not in re.findall(rb"\w+", text):
            raise RequestError(f"{path} has no function {function!r}")
        constants = tuple(sorted((name, as_number(name, value)) for name, value in arguments.items()))
        code = text.decode("utf-8-sig", errors="replace")
        self._call = str(path), code, function, constants
        self._parameters = {**_parameters("cuda", text, arguments), "trace": cuda_tokens.code_hash(code)}

    def formula(self, around: Neighbourhood) -> Formula:
        box = pixels(np.arange(np.prod(around.window.shape)), around.floats.values.dtype, True)
        call = Node("call", box.dtype, [box], CudaCall(*self._call, around.window))
        return Formula(call, of_floats=True, parameters=self._parameters)


def load_function(reference: str | Callable[..., Any], arguments: Mapping[str, Any]) -> Definition:
    """`reference` is a function, file.py:function or file.cu:function."""
    if callable(reference):
        name = getattr(reference, "__name__", type(reference).__name__)
        return PythonFunction(WindowFunction(python_source_of(reference), name, arguments))
    file, _, name = reference.rpartition(":")
    path = Path(file)
    if path.suffix not in (".py", ".cu") or not name:
        raise RequestError(f"filter {reference!r} must name a file and a function in it, as in windows.py:roughness")
    if path.suffix == ".cu":
        return CudaFunction(path, name, arguments)
    text = read_code(path)
    script = Script(path, text)
    function = python_source_of(script.function(name))
    return PythonFunction(WindowFunction(function, f"{path.name}:{name}", arguments, script.running), text)


def _parameters(language: str, text: bytes, arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "language": language,
        **({"source": f"sha256:{hashlib.sha256(text).hexdigest()}"} if text else {}),
        "args": {name: described(value) for name, value in arguments.items()},
    }
