"""Users' own filters: a Python function, which is traced, or a CUDA device function, which is compiled as it stands."""

import contextlib
import hashlib
import math
import numbers
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tilepipe.errors import RequestError
from tilepipe.expressions.graph import Node
from tilepipe.expressions.operations import pixels
from tilepipe.geometry.windows import Window
from tilepipe.ops.arguments import described
from tilepipe.ops.cuda_tokens import code_hash
from tilepipe.ops.formula import Definition, Formula, Neighbourhood
from tilepipe.ops.program import Original
from tilepipe.ops.scripts import Script, read_code
from tilepipe.ops.twins import Seen, UndecidedError, Value
from tilepipe.tracing.trace import WindowFunction
from tilepipe.values import Number, as_number

_TOLERANCE = 1e-4


class PythonFunction(Definition):
    def __init__(self, function: WindowFunction, source: bytes = b"") -> None:
        self.name = function.name
        if "xp" in function.arguments:
            raise RequestError(f"xp is the array namespace that tilepipe passes to {self.name}; it cannot be given")
        self._function = function
        self._parameters = _parameters("python", source, function.arguments)

    def formula(self, around: Neighbourhood) -> Formula:
        function, spacing = self._function, around.spacing if any(around.spacing) else None
        given = around.floats.values, around.positions.shape, around.floats_at(around.center_position), spacing
        value, again = function.trace(*given), function.trace(*given)
        if value != again:
            raise RequestError(
                f"{self.name} computes something else each time that it is called; one kernel serves all windows, "
                "so it cannot draw random numbers or keep state"
            )
        # The source does not show what the function imports or reads; its trace does.
        parameters = {**self._parameters, "trace": value.key.hex()}
        places = around.positions, around.center_position
        original = Original(partial(function, spacing=spacing), *places, "spacing" in function.wanted)
        return Formula(
            value, True, parameters=parameters, twin=partial(_twin, original, around.window), original=original
        )


def _twin(original: Original, window: Window, seen: Seen) -> Value:
    """The function itself, in float64 and in the working float. Their difference shows what rounding can do to it."""
    box = np.full(math.prod(window.shape), np.nan, seen.float_type)
    box[original.center] = seen.center if seen.is_center_present else np.nan
    box[window.footprint.ravel()] = np.where(seen.present, seen.values.astype(seen.float_type), np.nan)
    with contextlib.suppress(ArithmeticError, LookupError, ValueError):
        wide, narrow = (np.asarray(original(box.astype(each))).item() for each in (float, box.dtype))
        if not isinstance(wide, float) and wide == narrow:
            return Value(wide, 0)
        if math.isfinite(wide) and math.isfinite(narrow):
            return Value(wide, _TOLERANCE * abs(wide) + 8 * abs(wide - narrow))
        if repr(wide) == repr(narrow):
            return Value(wide, 0)
    raise UndecidedError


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
        self._parameters = {**_parameters("cuda", text, arguments), "trace": code_hash(code)}

    def formula(self, around: Neighbourhood) -> Formula:
        box = pixels(np.arange(np.prod(around.window.shape)), around.floats.values.dtype, True)
        call = Node("call", box.dtype, [box], CudaCall(*self._call, around.window))
        return Formula(call, of_floats=True, parameters=self._parameters)


def load_function(reference: str | Callable[..., Any], arguments: Mapping[str, Any]) -> Definition:
    """`reference` is a function, file.py:function or file.cu:function."""
    if callable(reference):
        name = getattr(reference, "__name__", type(reference).__name__)
        return PythonFunction(WindowFunction(reference, name, arguments))
    file, _, name = reference.rpartition(":")
    path = Path(file)
    if path.suffix not in (".py", ".cu") or not name:
        raise RequestError(f"filter {reference!r} must name a file and a function in it, as in windows.py:roughness")
    if path.suffix == ".cu":
        return CudaFunction(path, name, arguments)
    text = read_code(path)
    script = Script(path, text)
    return PythonFunction(WindowFunction(script.function(name), f"{path.name}:{name}", arguments, script.running), text)


def _parameters(language: str, text: bytes, arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "language": language,
        **({"source": f"sha256:{hashlib.sha256(text).hexdigest()}"} if text else {}),
        "args": {name: described(value) for name, value in arguments.items()},
    }
