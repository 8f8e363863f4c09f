"""A job's steps as the user gave them: built into a graph for each image, and stored so that they can be redone."""

import base64
import io
import math
import os
import zlib
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tilepipe.errors import RequestError, require_choice, suggestion
from tilepipe.graph.builder import Builder, Value
from tilepipe.graph.catalogue import FILTERS, PARAMETERS
from tilepipe.graph.frames import load_footprint
from tilepipe.graph.graph import INPUT, Graph
from tilepipe.graph.language import Name, Tree, parse, walk
from tilepipe.graph.scene import Scene
from tilepipe.graph.step_work import StepWork
from tilepipe.graph.steps import StepSpec, applied, check_keys, kind_of
from tilepipe.ops.arguments import read_npy
from tilepipe.ops.program import Pin
from tilepipe.values import identifier

Function = str | os.PathLike[str] | Callable[..., Any]


class Built(NamedTuple):
    graph: Graph
    result: Value
    notes: tuple[str, ...]


class Recipe:
    """Its result is that of its last step."""

    def __init__(self, specs: StepSpec | Sequence[StepSpec]) -> None:
        listed = [specs] if isinstance(specs, Mapping) else specs
        if not isinstance(listed, Sequence) or not listed or not all(isinstance(spec, Mapping) for spec in listed):
            raise RequestError(f"steps {specs!r} must be a list of mappings, like [{{'filter': 'median', 'size': 15}}]")
        self.specs, self._numbers = list(listed), dict[str, int]()
        for number, spec in enumerate(self.specs):
            check_keys(spec)
            if (name := spec.get("name")) is not None and self._numbers.setdefault(
                identifier("name", name), number
            ) != number:
                raise RequestError(f"two steps have the name {name!r}")
        self._known: list[dict[Hashable, Any]] = [{} for _ in self.specs]
        self.pinned: dict[str, Pin] = {}  # its parts have the same
        self._parts: dict[Hashable, Recipe] = {}
        self.images: list[str] = []  # of a part: those beside the input that it needs

    def part(self, name: str | None, images: Collection[str]) -> "Recipe":
        """The steps that the one of this name needs, or else the last one. `images` are those beside the input."""
        if (key := (name, *images)) in self._parts:
            return self._parts[key]
        for both in self._numbers.keys() & set(images):
            raise RequestError(f"{both!r} is the name of a step and of an image; rename one")
        if name is not None and name not in self._numbers:
            known = f"{suggestion(name, self._numbers)}use one of: {', '.join(self._numbers)}"
            raise RequestError(
                f"the output {name!r} is no step's name; {known if self._numbers else 'give one that name'}"
            )
        sources = [self._sources(number, images) for number in range(len(self.specs))]
        kept: set[int | str] = {len(self.specs) - 1 if name is None else self._numbers[name]}
        for number in reversed(range(len(self.specs))):
            kept.update(sources[number] if number in kept else ())
        numbers = [number for number in range(len(self.specs)) if number in kept]
        part = self._parts[key] = Recipe([self.specs[number] for number in numbers])
        part._known, part.images = (
            [self._known[number] for number in numbers],
            [each for each in images if each in kept],
        )
        part.pinned = self.pinned
        return part

    def build(self, scene: Scene, *, is_marked: bool = False, holds_mask: bool | None = True) -> Built:
        """`is_marked` says that missing results will get a value of the user's choice.

        `holds_mask` says whether the output has room for a mask without more ado, and is None if it never has.
        """
        builder = Builder(scene)
        named = {name: builder.image(name) for name in scene.images}
        result = named.get(INPUT) or next(iter(named.values()))
        for number, spec in enumerate(self.specs):
            tree = None if spec.get("calc") is None else parse(spec["calc"], named, PARAMETERS)
            step = StepWork(builder, spec, is_marked and number == len(self.specs) - 1, self._known[number])
            result = applied(step, named[spec["from"]] if spec.get("from") else result, named, tree)
            if spec.get("name") is not None:
                result = named[spec["name"]] = replace(result, label=spec["name"])
        if result.key in (named[name].key for name in scene.images):
            result = replace(builder.calc("a", {"a": result}, name="convert"), scalings=result.scalings)
        # Where NaN is all that could be missing, most images have none, and should not get a mask for it.
        is_masked = result.pixels.missing.masked_type is not None and not is_marked
        needs_mask = result.is_declared or (holds_mask and result.pixels.true_type.kind == "b")
        if is_masked and (holds_mask is None or not needs_mask):
            result = builder.narrowed(result)
        return Built(builder.graph(result), result, tuple(dict.fromkeys(builder.notes)))

    @property
    def is_built_in(self) -> bool:
        """Whether no step names a user's code."""
        return all(kind_of(spec) == "calc" or spec.get("filter") in FILTERS for spec in self.specs)

    @cached_property
    def stored(self) -> list[dict[str, Any]]:
        """As JSON. It holds arrays, but of a function only the name."""
        return [{key: to_stored(value) for key, value in _standing_alone(spec).items()} for spec in self.specs]

    @classmethod
    def restored(cls, stored: Sequence[Mapping[str, Any]], functions: Sequence[Function]) -> "Recipe":
        """A store is data, and cannot choose the code that runs: that must be among `functions`."""
        specs = [{key: from_stored(value) for key, value in spec.items()} for spec in stored]
        for spec in specs:
            if (kind := kind_of(spec)) != "calc":
                spec[kind] = _function_named(spec[kind], functions, FILTERS if kind == "filter" else ())
        return cls(specs)

    def _names_before(self, number: int, images: Collection[str]) -> list[str]:
        return [INPUT, *images, *(name for name, its in self._numbers.items() if its < number)]

    def _tree(self, number: int, images: Collection[str]) -> Tree | None:
        text = self.specs[number].get("calc")
        return None if text is None else parse(text, self._names_before(number, images), PARAMETERS)

    def _sources(self, number: int, images: Collection[str]) -> set[int | str]:
        """Steps by their numbers, and images by their names."""
        spec, tree = self.specs[number], self._tree(number, images)
        names = set() if tree is None else {str(each.name) for each in walk(tree) if isinstance(each, Name)}
        if spec.get("from") is not None:
            names.add(require_choice("from", spec["from"], self._names_before(number, images)))
        takes_last = spec.get("from") is None and (tree is None or spec.get("channels") is not None)
        return {self._numbers.get(name, name) for name in names} | ({number - 1} if takes_last else set())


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
    stored, function = dict(spec), spec[kind := kind_of(spec)]
    if callable(function):
        stored[kind] = f":{_name_of(function)}"
    elif kind != "calc" and function not in FILTERS:
        file, _, name = os.fspath(function).rpartition(":")
        stored[kind] = f"{Path(file).name}:{name}"
    elif kind == "filter" and (key := FILTERS[function].parameter) and FILTERS[function].example.endswith(".npy"):
        array = stored.pop(key) if key in stored else stored.pop("args")[key]
        stored[key] = read_npy(key, array) if isinstance(array, str | os.PathLike) else array
    if stored.get("dtype") is not None:
        stored["dtype"] = np.dtype(stored["dtype"]).name
    if "footprint" in stored:
        stored["footprint"] = load_footprint(stored["footprint"])
    return stored


def _function_named(stored: str, functions: Sequence[Function], built_in: Collection[str]) -> Any:
    if stored in built_in:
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
