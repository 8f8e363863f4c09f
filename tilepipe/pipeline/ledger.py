"""Spares a rerun over a bucket the opening of every input and output.

A ledger beside the outputs notes each task that was found done, with a hash of what listings said of its files. It is
only a hint: without it, or for a task whose files are listed otherwise, the files are opened as usual. Listings cannot
tell whether a user's function has changed, so of the tasks that do the same work, one is always opened.
"""

import contextlib
import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import xxhash

from tilepipe.checkpoint.record import finished_record
from tilepipe.errors import TilepipeError
from tilepipe.formats.file_patterns import FilePattern
from tilepipe.graph.recipes import Recipe, to_stored
from tilepipe.options import JobOptions, options_of
from tilepipe.pipeline.outputs import Task
from tilepipe.planner.job import Job
from tilepipe.runtime.survey import build
from tilepipe.storage.atomic_files import read_json, write_json
from tilepipe.storage.lanes import in_lanes
from tilepipe.storage.paths import is_inside, is_zarr
from tilepipe.storage.snapshots import snapshot
from tilepipe.storage.store import Status
from tilepipe.storage.urls import Location, Url

_FORMAT_VERSION = 1


class Entry(NamedTuple):
    work: str
    pixels: int
    roots: Sequence[str]  # the object of each output that has its record
    inputs: str
    outputs: str


class _Seen(NamedTuple):
    entry: Entry
    jobs: list[str]


class Ledger:
    def __init__(self, folder: Url, tasks: Sequence[Task], recipe: Recipe, options: JobOptions) -> None:
        """`folder` holds the outputs."""
        given = {key: to_stored(getattr(options, key)) for key, each in options_of(options).items() if each.is_recorded}
        self._folder, self._path = folder, folder / f".tilepipe-ledger-{_hash([recipe.stored, given | {'with_': 0}])}"
        stored, self._entries = read_json(self._path), dict[str, Entry]()
        with contextlib.suppress(TypeError, KeyError, AttributeError):
            if (stored["format"], stored["build"]) == (_FORMAT_VERSION, build()):
                self._entries = {key: Entry(*each) for key, each in stored["tasks"].items()}
        listed, self._inputs, self._unchanged = _Listed(folder), dict[Task, str](), dict[Task, Entry]()
        tasks = sorted(filter(_is_in_buckets, tasks), key=lambda task: str(task.output))
        for parent in {task.input.parent for task in tasks}:
            assert isinstance(parent, Url)
            parent.list_widely()
        for task in tasks:
            with contextlib.suppress(TilepipeError):  # which opening the task will meet, and report
                self._inputs[task] = listed.inputs_of(task)
                entry = self._entries.get(_key(task))
                if entry and (entry.inputs, entry.outputs) == (
                    self._inputs[task],
                    listed.outputs_of(task, entry.roots),
                ):
                    self._unchanged[task] = entry
        self._confirmed, self._seen = set[str](), dict[Task, _Seen]()

    def may_skip(self, task: Task) -> bool:
        return task in self._unchanged

    def done(self, task: Task) -> Entry | None:
        """If it need not be opened."""
        return entry if (entry := self._unchanged.get(task)) and entry.work in self._confirmed else None

    def opened(self, task: Task, jobs: Sequence[Job], *, is_done: bool) -> None:
        """Only images that lie wholly under their own names are noted."""
        sources = [source for job in jobs for source in job.sources.values()]
        is_plain = not any(job.output.labels for job in jobs) and all(
            is_inside(part, source.path)
            or (part.parent == source.path.parent and part.name.startswith(source.path.name))
            for source in sources
            for part in source.parts
        )
        if task not in self._inputs or not is_plain or any(_lies_in_a_group(source.path) for source in sources):
            return
        work = _hash([[job.output.work for job in jobs], [source.dtype.name for source in sources]])
        if is_done and task in self._unchanged and self._unchanged[task].work == work:
            self._confirmed.add(work)
            return
        versions = (job.output.work["storage"]["zarr_format"] for job in jobs)
        roots = [{2: ".zattrs", 3: "zarr.json"}.get(each, "") for each in versions]
        entry = Entry(work, sum(job.pixels for job in jobs), roots, self._inputs[task], "")
        self._seen[task] = _Seen(entry, [job.output.job for job in jobs])

    def save(self) -> None:
        """With the tasks that were opened and are done now. Of runs that overlap, the last one's ledger stays."""
        with contextlib.suppress(TilepipeError), snapshot(is_fresh=True):
            listed, tasks = _Listed(self._folder), sorted(self._seen, key=lambda task: str(task.output))
            # Listed first, so that an output that is replaced meanwhile does not pass for the one that is read.
            stamps = [listed.outputs_of(task, self._seen[task].entry.roots) for task in tasks]
            entries = dict(self._entries)
            for task, outputs, is_done in zip(tasks, stamps, in_lanes(self._is_done, tasks), strict=True):
                entries.pop(_key(task), None)
                if is_done and outputs:
                    entries[_key(task)] = self._seen[task].entry._replace(outputs=outputs)
            if entries != self._entries:
                write_json(self._path, {"format": _FORMAT_VERSION, "build": build(), "tasks": entries}, indent=None)

    def _is_done(self, task: Task) -> bool:
        with snapshot(is_fresh=True, lists=False):
            return [(finished_record(path) or {}).get("job") for path in task.paths] == self._seen[task].jobs


class _Listed:
    """Hashes of what listings say."""

    def __init__(self, outputs: Url) -> None:
        outputs.list_widely()
        self._families: dict[Url, Mapping[str, list[Any]]] = {}
        self._trees: dict[Url, str] = {}

    def inputs_of(self, task: Task) -> str:
        paths = (path for path in (task.input, *(path for _, path in task.images)) if isinstance(path, Url))
        return _hash(
            [[str(path), self._family(path, path.stem), self._tree(FilePattern.of(path).folder)] for path in paths]
        )

    def outputs_of(self, task: Task, roots: Sequence[str]) -> str:
        """Empty for one beside which a run is at work, or has left something."""
        told = list[object]()
        for path, root in zip(task.paths, roots, strict=False):
            assert isinstance(path, Url)
            if self._family(path, f".{path.name}") or not (path / root).is_file():
                return ""
            told += self._family(path, path.name), _stamp((path / root).stat())
        return _hash(told)

    def _family(self, path: Url, stem: str) -> list[Any]:
        """What lies beside `path` under a name that is `stem` with an ending."""
        if (folder := path.parent) not in self._families:
            self._families[folder] = families = defaultdict(list)
            for name, status in sorted(folder.entries().items()):
                for end in re.finditer(r"\.|_rpc|$", name, re.IGNORECASE):
                    families[name[: end.start()]].append([name, status and _stamp(status)])
        return self._families[folder].get(stem, [])

    def _tree(self, folder: Location) -> str:
        assert isinstance(folder, Url)
        if folder not in self._trees:
            files = {} if folder.is_file() else folder.tree()
            self._trees[folder] = _hash([[name, _stamp(status)] for name, status in files.items()])
        return self._trees[folder]


def _is_in_buckets(task: Task) -> bool:
    paths = task.input, *task.paths, *(path for _, path in task.images)
    return all(isinstance(path, Url) and not path.bucket.is_web for path in paths)


def _lies_in_a_group(path: Location) -> bool:
    """Whose attributes then describe it."""
    return path.is_dir() and any(map(is_zarr, path.parents[:2]))


def _key(task: Task) -> str:
    return " ".join(f"{name or ''}={path}" for name, path in (*task.outputs, *task.images))


def _stamp(status: Status) -> list[object]:
    return [status.st_size, status.tag, int(status.st_mtime)]


def _hash(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())
