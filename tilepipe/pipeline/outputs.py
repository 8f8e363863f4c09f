"""Gives each input its outputs, and refuses a batch in which they would get in each other's way."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tilepipe.checkpoint.collection import finished_collection
from tilepipe.checkpoint.record import finished_record
from tilepipe.checkpoint.run_folder import CHECKPOINT
from tilepipe.errors import RequestError, redacted, suggestion
from tilepipe.formats.file_patterns import check_outputs_are_no_members
from tilepipe.formats.sinks.sink import check_output_path
from tilepipe.formats.tiff.ome import file_set
from tilepipe.formats.tiff.stack import tiff_files
from tilepipe.options import SERIES, JobOptions
from tilepipe.pipeline.patterns import Found
from tilepipe.storage.atomic_files import read_json
from tilepipe.storage.paths import is_url, is_zarr, locate, locate_output, normalized, spelled
from tilepipe.storage.urls import Location, Url

_OUTPUT = "the output"
_FIELDS = ("stem", "name", "parent", "folders", "series")
_FIELD = re.compile(r"\{([^{}]*)\}")
_SUFFIX = re.compile(r"(?<=.)(\.companion)?(\.ome)?\.(tf[28]|jp2|j2k|nc4|h[de]?f?5|[a-z]{2,5})$", re.IGNORECASE)


class Task(NamedTuple):
    """An input with its outputs, each with the name of its step or None, and with the images that it may need."""

    input: Location
    outputs: tuple[tuple[str | None, Location], ...]
    images: tuple[tuple[str, Location], ...] = ()
    # For one of several images in the input.
    options: JobOptions | None = None
    name: str | None = None

    @classmethod
    def of(
        cls, input: Location, output: Location, options: JobOptions | None = None, name: str | None = None
    ) -> "Task":
        return cls(input, ((None, output),), (), options, name)

    @property
    def output(self) -> Location:
        return self.outputs[0][1]

    @property
    def paths(self) -> list[Location]:
        """Of all its outputs."""
        return [path for _, path in self.outputs]

    @property
    def others(self) -> list[Location]:
        """All that it names beside the input."""
        return [path for _, path in (*self.outputs, *self.images)]

    @property
    def wants_each(self) -> bool:
        """Whether each image of the input gets outputs of its own."""
        return any(SERIES in str(path) for path in self.paths)

    def options_from(self, batch: JobOptions) -> JobOptions:
        options = self.options or batch
        return replace(options, with_={name: spelled(path) for name, path in self.images}) if self.images else options


class Template:
    """A path for each input, relative to `folder`. `what` names it in messages."""

    def __init__(self, text: str, folder: Path, what: str = _OUTPUT) -> None:
        self._locate = locate_output if what == _OUTPUT else locate
        self._locate(text)  # for its refusals
        for field in _FIELD.findall(text):
            if field not in _FIELDS:
                known = ", ".join(f"{{{each}}}" for each in _FIELDS)
                raise RequestError(f"{what} has no field {{{field}}}; {suggestion(field, _FIELDS)}use {known}")
        if re.search("[{}]", _FIELD.sub("", text)):
            raise RequestError(f"{what} {redacted(text)!r} has a brace without its partner")
        self._folder = folder
        self._text = os.path.expanduser(text)  # noqa: PTH111  # Path's own raises on odd names

    @property
    def bucket_folder(self) -> Url | None:
        """That all its paths lie under, if they are in a bucket."""
        if not isinstance(whole := self._locate(self._text), Url):
            return None
        return next(each for each in whole.parents if not _FIELD.search(each.key))

    def may_give(self, path: Location) -> bool:
        """For some input or other."""
        if not isinstance(path, Url):
            return not is_url(self._text)
        start, *fixed = _FIELD.split(str(self._locate(self._text)))[::2]
        return str(path).startswith(start.rstrip("/")) and str(path).endswith("".join(fixed[-1:]).lstrip("/"))

    def path_for(self, found: Found) -> Location:
        # The series waits until the file is open.
        path = normalized(found.alias or found.path)
        values = _SUFFIX.sub("", path.name), path.name, path.parent.name, str(found.between), SERIES
        fields = dict(zip(_FIELDS, values, strict=True))
        text = _FIELD.sub(lambda field: fields[field[1]], self._text)
        return self._locate(text if is_url(self._text) else self._folder / text)


class Claims:
    """The paths that a batch reads and writes, for outputs whose names are known only once their input is open."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self._inputs = {part for task in tasks for part in (locate(task.input), *file_set(task.input))}
        self._inputs.update(path for task in tasks for _, path in task.images)
        self._outputs = {path for task in tasks for path in task.paths}

    def add(self, tasks: Iterable[Task]) -> None:
        for output in (path for task in tasks for path in task.paths):
            if output in self._outputs or not self._inputs.isdisjoint((output, *output.parents)):
                raise RequestError(
                    f"the output {output} is part of this batch already; give the outputs a folder of their own"
                )
            self._outputs.add(output)


def tasks_for(
    found: Iterable[Found], outputs: Mapping[str | None, Template], images: Mapping[str, Template]
) -> list[Task]:
    """A pattern may also match what earlier runs have written. Those are left out, as is an input's second mention."""
    tasks: dict[Task, Found] = {}
    for each in _one_for_each_image(found):
        paths = tuple((name, template.path_for(each)) for name, template in outputs.items())
        others = tuple((name, template.path_for(each)) for name, template in images.items())
        tasks.setdefault(Task(locate(each.path), paths, others), each)
    written = {path for task in tasks for path in task.paths if path != task.input}
    folders, read = (
        {parent for path in written for parent in path.parents},
        {path for task in tasks for _, path in task.images},
    )
    for task, each in list(tasks.items()):
        with contextlib.suppress(OSError):
            may_be_ours = each.is_match and any(template.may_give(task.input) for template in outputs.values())
            origin = _made_from(task.input) if may_be_ours else None
            if origin is not None:
                its_outputs = (str(template.path_for(each._replace(path=origin))) for template in outputs.values())
                pattern = "|".join(re.escape(path).replace(re.escape(SERIES), "[^/]+") for path in its_outputs)
                is_ours = task.input in written or re.fullmatch(pattern, str(task.input)) is not None
            else:
                is_ours = each.is_match and task.input in folders and _holds_no_image(task.input)
            # A flat field often lies among the images that it corrects.
            if is_ours or (each.is_match and task.input in read and len(tasks) > 1 and _serves_others(task, tasks)):
                del tasks[task]
    _refuse_clashes(list(tasks))
    return [task._replace(input=each.path) for task, each in tasks.items()]


def _serves_others(task: Task, tasks: Iterable[Task]) -> bool:
    return any(path == task.input for other in tasks if other != task for _, path in other.images)


def _one_for_each_image(found: Iterable[Found]) -> Iterator[Found]:
    """Each file of an OME-TIFF opens as the whole image, so the first stands for the others."""
    covered = set[Location]()
    for each in found:
        if each.path not in covered:
            covered |= file_set(each.path) - {each.path} if each.is_match else set()
            yield each


def _made_from(store: Location) -> Location | None:
    made_from = (finished_record(store) or finished_collection(store) or read_json(store / CHECKPOINT)).get("input")
    if not isinstance(made_from, dict) or not isinstance(path := made_from.get("path"), str):
        return None
    return locate(path) if is_url(path) else Path(path)


def _holds_no_image(folder: Location) -> bool:
    return folder.is_dir() and not is_zarr(folder) and not tiff_files(folder)


def _refuse_clashes(tasks: list[Task]) -> None:
    writers: dict[Location, Location] = {}
    pairs = [(task.input, output) for task in tasks for output in task.paths]
    for input, output in pairs:
        check_output_path(output, input)
        if writers.setdefault(output, input) != input:
            raise RequestError(
                f"{writers[output]} and {input} would both be written to {output}; "
                "tell them apart in the output with {stem}, {name}, {parent} or {folders}"
            )
    inputs = {path for task in tasks for path in (task.input, *(path for _, path in task.images))}
    check_outputs_are_no_members(inputs, writers)
    for input in inputs:
        for holder in (path for path in (input, *input.parents) if path in writers):
            raise RequestError(f"the output of {writers[holder]} would take the place of the input {input}")
    for _, output in pairs:
        for holder in (path for path in output.parents if path in writers or path in inputs):
            raise RequestError(f"the output {output} would lie inside {holder}, which is part of this batch too")
