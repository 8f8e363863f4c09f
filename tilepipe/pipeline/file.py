"""Reads a pipeline file, and finds every mistake that shows without an image."""

import contextlib
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tilepipe import values
from tilepipe.errors import RequestError, suggestion
from tilepipe.geometry.edges import parse_mode, uses_cval
from tilepipe.graph.steps import check_wrapping, parse_steps
from tilepipe.ops.arguments import read_npy
from tilepipe.ops.catalogue import BUILT_IN
from tilepipe.ops.passes import Step
from tilepipe.options import Option, PipelineOptions, StepOptions, options_of
from tilepipe.pipeline.outputs import Template
from tilepipe.pipeline.yaml_tree import Item, MistakeError, read_tree
from tilepipe.storage.paths import local_path
from tilepipe.values import PathLike

FORMAT_VERSION = 1
_MAIN_KEYS = ("version", "inputs", "output", "steps")
_STEP_OPTIONS, _SETTINGS = options_of(StepOptions), options_of(PipelineOptions)
_SECTIONS = {
    section: [key for key, each in _SETTINGS.items() if each.section == section]
    for section in ("", "storage", "cluster")
}


class Pipeline(NamedTuple):
    """The steps' paths are absolute. `inputs` and `output` are relative to `folder`."""

    path: Path
    folder: Path
    inputs: tuple[str, ...]
    output: Template | None
    steps: list[dict[str, Any]]
    settings: dict[str, Any]


def load_pipeline(path: PathLike) -> Pipeline:
    """This runs the code of any Python file that a step names."""
    resolved = local_path(path)
    # A link to a shared pipeline serves the folder that it lies in.
    folder = local_path(Path(os.path.expanduser(path)).parent)  # noqa: PTH111  # Path's own raises on odd names
    try:
        return _pipeline(read_tree(resolved), resolved, folder)
    except MistakeError as error:
        raise RequestError(f"{os.fspath(path)}, line {error.line}: {error}") from error


def _pipeline(tree: Item, path: Path, folder: Path) -> Pipeline:
    if not isinstance(tree.value, dict):
        raise MistakeError(tree.line, f"a pipeline is a mapping with the keys {', '.join(_MAIN_KEYS)}")
    version = tree.value.get("version")
    if version is not None and version.text != str(FORMAT_VERSION):
        raise MistakeError(
            version.line, f"version {version.plain()!r} is unknown; this tilepipe reads version {FORMAT_VERSION}"
        )
    top = _known(tree, "a pipeline", (*_MAIN_KEYS, *_SECTIONS[""], *filter(None, _SECTIONS)))
    if version is None:
        raise MistakeError(tree.line, f"the version is missing; begin with the line 'version: {FORMAT_VERSION}'")
    settings = {}
    for section, keys in _SECTIONS.items():
        items = top if not section else _known(top[section], section, keys) if section in top else {}
        for key in items.keys() & keys:
            with _at(items[key].line):
                settings[key] = _checked(key, _SETTINGS[key], items[key])
    if ":" not in settings.get("scheduler", ":"):
        settings["scheduler"] = Path(_beside(folder, settings["scheduler"]))
    inputs, output = [], None
    for item in _listed(top.get("inputs")):
        with _at(item.line):
            inputs.append(_text("an input", item))
    if "output" in top:
        with _at(top["output"].line):
            output = Template(_text("output", top["output"]))
    steps = _steps(top.get("steps", Item([], tree.line)), folder)
    return Pipeline(path, folder, tuple(inputs), output, steps, settings)


def _text(name: str, item: Item) -> str:
    """As it was spelled, though it may look like a number."""
    if not item.text:
        hint = "; put it in quotes if it starts with {" * isinstance(item.value, dict)
        raise RequestError(f"{name} must be one line of text{hint}")
    return values.text(name, item.text)


def _checked(name: str, option: Option, item: Item) -> Any:
    """An option is read as its flag is, but for YAML's lists and its .nan and .inf."""
    if item.text is None and option.check in (values.integers, values.sides, values.region, values.bbox, values.mode):
        return option.check(name, item.plain())
    is_special = option.check in (values.nodata, values.as_number) and isinstance(item.value, float)
    return option.check(name, item.value if is_special else _text(name, item))


def _steps(listed: Item, folder: Path) -> list[dict[str, Any]]:
    if not listed.value:
        raise MistakeError(listed.line, "steps are missing; list at least one, as in '- {filter: median, size: 15}'")
    steps, chain = [], list[Step]()
    for item in _listed(listed):
        step, parsed = _step(item, folder)
        steps.append(step)
        chain += parsed
        with _at(item.line):
            check_wrapping(chain)
    return steps


def _step(item: Item, folder: Path) -> tuple[dict[str, Any], tuple[Step, ...]]:
    """As `process` takes it, and as it comes out for an image of floats."""
    given = item.value.get("filter") if isinstance(item.value, dict) else None
    name = (given and given.text) or ""
    # Beside a name that is absent or wrong, no parameter is the mistake.
    named = [BUILT_IN[name]] if name in BUILT_IN else [] if ":" in name else BUILT_IN.values()
    keys = ("filter", *_STEP_OPTIONS, "args", *(each.parameter for each in named if each.parameter))
    items = _known(item, f"a {name} step" if name in BUILT_IN else "a step", keys)
    if "filter" not in items:
        raise MistakeError(item.line, "the step names no filter; add one, as in 'filter: median'")
    step = {}
    for key, each in items.items():
        with _at(each.line):
            step[key] = _step_value(key, each, folder)
    with _at(items.get("mode", item).line):
        mode = parse_mode(step.get("mode", "reflect"))
    if "cval" in step and not uses_cval(mode):
        raise MistakeError(items["cval"].line, "cval needs mode constant or interior")
    try:
        return step, parse_steps(step, np.dtype(np.float64))  # which holds any cval
    except RequestError as error:
        word = re.match(r"(?:the )?(\w*)", str(error))
        line = items.get(word[1] if word else "", item).line
        raise MistakeError(line, re.sub(r"as in --(?:arg )?(\w+)[ =]", r"as in \1: ", str(error))) from error


def _step_value(key: str, item: Item, folder: Path) -> Any:
    if key in ("size", "origin", "dtype", "mode", "anchor", "even"):
        return _checked(key, _STEP_OPTIONS[key], item)
    if key == "filter":
        name = _text(key, item)
        return _beside(folder, name) if ":" in name or name.endswith((".py", ".cu")) else name
    if key == "args" and isinstance(item.value, dict):
        return {name: _array_or_plain(name, each, folder) for name, each in item.value.items()}
    if key == "footprint" and isinstance(item.value, str) and item.value not in ("box", "disk"):
        if not item.value.endswith(".npy"):
            hint = suggestion(item.value, ("box", "disk"))
            raise RequestError(f"footprint {item.value!r} is unknown; {hint}use box, disk, FILE.npy or a list of rows")
    elif key == "footprint" and isinstance(item.value, list):
        try:
            return np.array(item.plain())
        except ValueError:
            raise RequestError("the footprint's rows differ in length") from None
    return _array_or_plain(key, item, folder)


def _array_or_plain(name: str, item: Item, folder: Path) -> Any:
    is_file = isinstance(item.value, str) and item.value.endswith(".npy")
    return read_npy(name, _beside(folder, item.value)) if is_file else item.plain()


def _beside(folder: Path, name: str) -> str:
    return str(folder / os.path.expanduser(name))  # noqa: PTH111


def _known(item: Item, what: str, keys: Collection[str]) -> dict[str, Item]:
    """A mapping's items, but for those left empty. A key may be spelled with hyphens, as its flag is."""
    if item.value is None:
        return {}
    if not isinstance(item.value, dict):
        raise MistakeError(item.line, f"{what} must be a mapping with keys among: {', '.join(keys)}")
    items: dict[str, Item] = {}
    for spelled, each in item.value.items():
        if (key := spelled.replace("-", "_")) in items:
            raise MistakeError(each.line, f"{key} is given twice")
        if key not in keys:
            raise MistakeError(each.line, f"{what} has no key {spelled!r}; {_hint(key, keys)}")
        items[key] = each
    return {key: each for key, each in items.items() if each.value is not None}


def _hint(key: str, keys: Collection[str]) -> str:
    for section, settings in _SECTIONS.items():
        if key in settings:
            return f"it belongs under '{section}:'" if section else "it belongs at the top level"
    if key == "overwrite":
        return "that is only a flag, and 'update: true' under 'storage:' replaces outdated outputs"
    return f"{suggestion(key, keys)}use one of: {', '.join(keys)}"


def _listed(item: Item | None) -> list[Item]:
    return [] if item is None else item.value if isinstance(item.value, list) else [item]


@contextlib.contextmanager
def _at(line: int) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise MistakeError(line, str(error)) from error
