"""A job's steps as the user gave them: parsed once for each type of pixel, and stored so that they can be redone."""

import base64
import io
import math
import os
import zlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tilepipe.errors import RequestError
from tilepipe.graph.steps import StepSpec, load_footprint, parse_steps
from tilepipe.ops.arguments import read_npy
from tilepipe.ops.catalogue import BUILT_IN
from tilepipe.ops.formula import PixelSizes
from tilepipe.ops.missing import MissingPolicy
from tilepipe.ops.passes import Step

Function = str | os.PathLike[str] | Callable[..., Any]


class Recipe:
    def __init__(self, specs: StepSpec | Sequence[StepSpec]) -> None:
        self.specs = [specs] if isinstance(specs, Mapping) else specs
        self._parsed: dict[Hashable, list[Step]] = {}

    def steps(
        self,
        dtype: np.dtype[Any],
        missing: MissingPolicy,
        spacing: PixelSizes = (None, None, None),
        *,
        is_marked: bool = False,
    ) -> tuple[Step, ...]:
        """`spacing` is the pixels' size in z, y and x. `is_marked` is as for `parse_steps`."""
        return parse_steps(self.specs, dtype, missing, spacing, self._parsed, is_marked=is_marked)

    @cached_property
    def stored(self) -> list[dict[str, Any]]:
        """As JSON. It holds arrays, but of a function only the name."""
        return [{key: to_stored(value) for key, value in _standing_alone(spec).items()} for spec in self.specs]

    @classmethod
    def restored(cls, stored: Sequence[Mapping[str, Any]], functions: Sequence[Function]) -> "Recipe":
        """A store is data, and cannot choose the code that runs: that must be among `functions`."""
        specs = [{key: from_stored(value) for key, value in spec.items()} for spec in stored]
        return cls([{**spec, "filter": _function_named(spec["filter"], functions)} for spec in specs])


def to_stored(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        content = io.BytesIO()
        np.save(content, value, allow_pickle=False)
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return {kind: base64.b64encode(zlib.compress(content.getvalue())).decode()}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return list(map(to_stored, value))
    if isinstance(value, tuple | range):
        return {"tuple": list(map(to_stored, value))}
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {"mapping": {key: to_stored(each) for key, each in value.items()}}
    return {"unstored": type(value).__name__}


def from_stored(value: Any) -> Any:
    if not isinstance(value, dict):
        return list(map(from_stored, value)) if isinstance(value, list) else value
    ((kind, content),) = value.items()
    if kind in ("array", "scalar"):
        array = np.load(io.BytesIO(zlib.decompress(base64.b64decode(content))), allow_pickle=False)
        return array if kind == "array" else array[()]
    if kind == "mapping":
        return {key: from_stored(each) for key, each in content.items()}
    if kind in ("float", "tuple"):
        return float(content) if kind == "float" else tuple(map(from_stored, content))
    raise RequestError(f"a step was given a {content}, which an output cannot record")


def _standing_alone(spec: StepSpec) -> dict[str, Any]:
    """Without paths."""
    stored, function = dict(spec), spec["filter"]
    if callable(function):
        stored["filter"] = f":{_name_of(function)}"
    elif function not in BUILT_IN:
        file, _, name = os.fspath(function).rpartition(":")
        stored["filter"] = f"{Path(file).name}:{name}"
    elif (key := BUILT_IN[function].parameter) and BUILT_IN[function].example.endswith(".npy"):
        array = stored.pop(key) if key in stored else stored.pop("args")[key]
        stored[key] = read_npy(key, array) if isinstance(array, str | os.PathLike) else array
    if stored.get("dtype") is not None:
        stored["dtype"] = np.dtype(stored["dtype"]).name
    if "footprint" in stored:
        stored["footprint"] = load_footprint(stored["footprint"])
    return stored


def _function_named(stored: str, functions: Sequence[Function]) -> Any:
    if stored in BUILT_IN:
        return stored
    file, _, name = stored.rpartition(":")
    for function in functions:
        if callable(function):
            if not file and _name_of(function) == name:
                return function
        elif Path(path := os.fspath(function).removesuffix(f":{name}")).name == file:
            return f"{path}:{name}"
    if not file:
        raise RequestError(f"the Python function {name} is needed; pass it to tilepipe.verify in functions=")
    raise RequestError(f"{stored} is needed, and its code runs only if you name it; add --function FOLDER/{file}")


def _name_of(function: object) -> str:
    return getattr(function, "__name__", type(function).__name__)
