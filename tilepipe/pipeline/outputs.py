"""Gives each input its output, and refuses a batch in which they would get in each other's way."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tilepipe.checkpoint.collection import finished_collection
from tilepipe.checkpoint.record import finished_record
from tilepipe.checkpoint.run_folder import CHECKPOINT
from tilepipe.errors import RequestError, suggestion
from tilepipe.formats.file_patterns import check_outputs_are_no_members
from tilepipe.formats.sinks.sink import check_output_path
from tilepipe.formats.tiff.ome import file_set
from tilepipe.formats.tiff.stack import tiff_files
from tilepipe.options import SERIES, JobOptions
from tilepipe.pipeline.patterns import Found
from tilepipe.storage.atomic_files import read_json
from tilepipe.storage.paths import is_zarr, local_path

_FIELDS = ("stem", "name", "parent", "folders", "series")
_FIELD = re.compile(r"\{([^{}]*)\}")
_SUFFIX = re.compile(r"(?<=.)(\.companion)?(\.ome)?\.(tf[28]|jp2|j2k|nc4|h[de]?f?5|[a-z]{2,5})$", re.IGNORECASE)


class Pair(NamedTuple):
    input: Path
    output: Path
    # For one of several images in the input.
    options: JobOptions | None = None
    name: str | None = None


class Template:
    def __init__(self, text: str) -> None:
        local_path(text)  # refuses a URL
        for field in _FIELD.findall(text):
            if field not in _FIELDS:
                known = ", ".join(f"{{{each}}}" for each in _FIELDS)
                raise RequestError(f"the output has no field {{{field}}}; {suggestion(field, _FIELDS)}use {known}")
        if re.search("[{}]", _FIELD.sub("", text)):
            raise RequestError(f"the output {text!r} has a brace without its partner")
        self._text = os.path.expanduser(text)  # noqa: PTH111  # Path's own raises on odd names

    def output_of(self, found: Found, folder: Path) -> Path:
        # The series waits until the file is open.
        path = Path(os.path.normpath(found.alias or found.path))
        values = _SUFFIX.sub("", path.name), path.name, path.parent.name, str(found.between), SERIES
        fields = dict(zip(_FIELDS, values, strict=True))
        return local_path(folder / _FIELD.sub(lambda field: fields[field[1]], self._text))


class Claims:
    """The paths that a batch reads and writes, for outputs whose names are known only once their input is open."""

    def __init__(self, pairs: Sequence[Pair]) -> None:
        self._inputs = {part for pair in pairs for part in (local_path(pair.input), *file_set(pair.input))}
        self._outputs = {pair.output for pair in pairs}

    def add(self, pairs: Iterable[Pair]) -> None:
        for output in (pair.output for pair in pairs):
            if output in self._outputs or not self._inputs.isdisjoint((output, *output.parents)):
                raise RequestError(
                    f"the output {output} is part of this batch already; give the outputs a folder of their own"
                )
            self._outputs.add(output)


def pair_up(found: Iterable[Found], template: Template, folder: Path) -> list[Pair]:
    """A pattern may also match what earlier runs have written. Those are left out, as is an input's second mention."""
    pairs: dict[Pair, Found] = {}
    for each in _one_for_each_image(found):
        pairs.setdefault(Pair(local_path(each.path), template.output_of(each, folder)), each)
    outputs = {pair.output for pair in pairs if pair.output != pair.input}
    folders = {parent for output in outputs for parent in output.parents}
    for pair, each in list(pairs.items()):
        with contextlib.suppress(OSError):
            origin = _made_from(pair.input) if each.is_match else None
            if origin is not None:
                its_output = str(template.output_of(each._replace(path=origin), folder))
                pattern = re.escape(its_output).replace(re.escape(SERIES), "[^/]+")
                is_ours = pair.input in outputs or re.fullmatch(pattern, str(pair.input)) is not None
            else:
                is_ours = each.is_match and pair.input in folders and _holds_no_image(pair.input)
            if is_ours:
                del pairs[pair]
    _refuse_clashes(list(pairs))
    return [Pair(each.path, pair.output) for pair, each in pairs.items()]


def _one_for_each_image(found: Iterable[Found]) -> Iterator[Found]:
    """Each file of an OME-TIFF opens as the whole image, so the first stands for the others."""
    covered = set[Path]()
    for each in found:
        if each.path not in covered:
            covered |= file_set(each.path) - {each.path} if each.is_match else set()
            yield each


def _made_from(store: Path) -> Path | None:
    made_from = (finished_record(store) or finished_collection(store) or read_json(store / CHECKPOINT)).get("input")
    return Path(made_from["path"]) if isinstance(made_from, dict) and isinstance(made_from.get("path"), str) else None


def _holds_no_image(folder: Path) -> bool:
    return folder.is_dir() and not is_zarr(folder) and not tiff_files(folder)


def _refuse_clashes(pairs: list[Pair]) -> None:
    writers: dict[Path, Path] = {}
    for input, output, *_ in pairs:
        check_output_path(output, input)
        if writers.setdefault(output, input) != input:
            raise RequestError(
                f"{writers[output]} and {input} would both be written to {output}; "
                "tell them apart in the output with {stem}, {name}, {parent} or {folders}"
            )
    inputs = {pair.input for pair in pairs}
    check_outputs_are_no_members(inputs, writers)
    for input, output, *_ in pairs:
        for holder in (path for path in (input, *input.parents) if path in writers):
            raise RequestError(f"the output of {writers[holder]} would take the place of the input {input}")
        for holder in (path for path in output.parents if path in writers or path in inputs):
            raise RequestError(f"the output {output} would lie inside {holder}, which is part of this batch too")
