"""Reads a pipeline file, and finds every mistake that shows without an image."""

import contextlib
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tilepipe import values
from tilepipe.errors import RequestError, require_choice, suggestion
from tilepipe.graph.catalogue import FILTERS
from tilepipe.graph.graph import INPUT
from tilepipe.graph.step_work import DEFAULTS
from tilepipe.graph.steps import KINDS, LINKS, check_step, keys_of
from tilepipe.ops.arguments import read_npy
from tilepipe.options import Option, PipelineOptions, StepOptions, options_of
from tilepipe.pipeline.outputs import Template
from tilepipe.pipeline.yaml_tree import Item, MistakeError, read_tree
from tilepipe.storage.paths import local_path
from tilepipe.values import PathLike, asks_for_cval

FORMAT_VERSION = 1
_MAIN_KEYS = ("version", "inputs", "output", "outputs", "with", "steps")
_STEP_OPTIONS, _SETTINGS = options_of(StepOptions), options_of(PipelineOptions)
_SECTIONS = {
    section: [key for key, each in _SETTINGS.items() if each.section == section and key != "with_"]
    for section in ("", "storage", "cluster")
}
# The checks of options that may be given as lists or mappings.
_OF_SEVERAL = (
    values.integers,
    values.sides,
    values.region,
    values.bbox,
    values.mode,
    values.extents,
    values.spacing,
    values.words,
)


class Pipeline(NamedTuple):
    """The steps' paths are absolute. `inputs` are relative to `folder`."""

    path: Path
    folder: Path
    inputs: tuple[str, ...]
    outputs: Mapping[str | None, Template]
    images: Mapping[str, Template]
    steps: list[dict[str, Any]]
    settings: dict[str, Any]


def load_pipeline(path: PathLike, given: Collection[str] = ()) -> Pipeline:
    """This runs the code of any Python file that a step names. The caller has `given` images of these names."""
    resolved = local_path(path)
    # A link to a shared pipeline serves the folder that it lies in.
    folder = local_path(Path(os.path.expanduser(path)).parent)  # noqa: PTH111  # Path's own raises on odd names
    try:
        return _pipeline(read_tree(resolved), resolved, folder, given)
    except MistakeError as error:
        raise RequestError(f"{os.fspath(path)}, line {error.line}: {error}") from error


def _pipeline(tree: Item, path: Path, folder: Path, given: Collection[str]) -> Pipeline:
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
    inputs = []
    for item in _listed(top.get("inputs")):
        with _at(item.line):
            inputs.append(_text("an input", item))
    images = _templates("with", top.get("with"), folder)
    steps = _steps(top.get("steps", Item([], tree.line)), folder, list({**images, **dict.fromkeys(given)}))
    outputs: dict[str | None, Template] = {**_templates("outputs", top.get("outputs"), folder)}  # type: ignore[dict-item]
    for name in outputs:
        with _at(top["outputs"].value[name].line):
            require_choice("the output's step", name, [step["name"] for step in steps if "name" in step])
    if "output" in top:
        with _at(top["output"].line):
            if outputs:
                raise RequestError("give either output, for the last step, or outputs")
            outputs[None] = Template(_text("output", top["output"]), folder)
    return Pipeline(path, folder, tuple(inputs), outputs, images, steps, settings)


def _text(name: str, item: Item) -> str:
    """As it was spelled, though it may look like a number."""
    if not item.text:
        hint = "; put it in quotes if it starts with {" * isinstance(item.value, dict)
        raise RequestError(f"{name} must be one line of text{hint}")
    return values.text(name, item.text)


def _checked(name: str, option: Option, item: Item) -> Any:
    """An option is read as its flag is, but for YAML's lists and its .nan and .inf."""
    if item.text is None and option.check in _OF_SEVERAL:
        return option.check(name, item.plain())
    is_special = option.check in (values.nodata, values.as_number) and isinstance(item.value, float)
    return option.check(name, item.value if is_special else _text(name, item))


def _templates(key: str, item: Item | None, folder: Path) -> dict[str, Template]:
    if item is not None and not isinstance(item.value, dict):
        raise MistakeError(item.line, f"{key} must map names to paths, as in '{key}: {{flat: flat.tif}}'")
    templates = {}
    for name, each in item.value.items() if item else ():
        with _at(each.line):
            what = "the output" if key == "outputs" else name
            templates[values.identifier("the name", name)] = Template(_text(name, each), folder, what)
    return templates


def _steps(listed: Item, folder: Path, images: Collection[str]) -> list[dict[str, Any]]:
    if not listed.value:
        raise MistakeError(listed.line, "steps are missing; list at least one, as in '- {filter: median, size: 15}'")
    steps, names = [], [INPUT, *images]
    for item in _listed(listed):
        steps.append(step := _step(item, folder, names))
        names += [step["name"]] if "name" in step else []
    return steps


def _step(item: Item, folder: Path, names: Sequence[str]) -> dict[str, Any]:
    """As `process` takes it."""
    given = item.value if isinstance(item.value, dict) else {}
    name = ("filter" in given and given["filter"].text) or ""
    # Beside a name that is absent or wrong, no parameter is the mistake.
    named = [FILTERS[name]] if name in FILTERS else [] if ":" in name else FILTERS.values()
    keys, what = ("filter", *DEFAULTS, *LINKS, *(key for each in named for key in each.parameters())), "a step"
    if "filter" not in given and (kind := next((each for each in KINDS if each in given), None)):
        keys, what = keys_of({kind: ""}), f"a {kind} step"
    items = _known(item, f"a {name} step" if name in FILTERS else what, list(dict.fromkeys([*keys, *KINDS])))
    step = {}
    for key, each in items.items():
        with _at(each.line):
            step[key] = _step_value(key, each, folder, names)
    if "cval" in step and not asks_for_cval(step.get("mode", "")):
        raise MistakeError(items["cval"].line, "cval needs mode constant or interior")
    try:
        check_step(step, names)
    except RequestError as error:
        word = re.match(r"(?:the )?(\w*)", str(error))
        line = items.get("calc" if word and word[1] == "column" else word[1] if word else "", item).line
        raise MistakeError(line, re.sub(r"as in --(?:arg )?(\w+)[ =]", r"as in \1: ", str(error))) from error
    return step


def _step_value(key: str, item: Item, folder: Path, names: Sequence[str]) -> Any:
    if key in _STEP_OPTIONS.keys() - {"footprint", "cval"}:
        return _checked(key, _STEP_OPTIONS[key], item)
    if key == "name" and values.identifier(key, _text(key, item)) in names:
        raise RequestError(f"the name {item.text!r} is taken")
    if key in ("calc", "name", "from"):
        return require_choice(key, _text(key, item), names) if key == "from" else _text(key, item)
    if key in ("filter", "function"):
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
