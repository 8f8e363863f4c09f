"""The Python interface to pipeline files."""

import glob
import logging
import os
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from tilepipe.errors import InputError, RequestError, redacted, suggestion
from tilepipe.formats.file_patterns import root_of
from tilepipe.graph.recipes import Recipe
from tilepipe.options import SERIES, PipelineOptions, Progress, options_of
from tilepipe.pipeline.file import Pipeline, load_pipeline
from tilepipe.pipeline.file_jobs import LISTING_SECONDS, FileJobs
from tilepipe.pipeline.outputs import Task, Template, tasks_for
from tilepipe.pipeline.patterns import find_inputs, placed_under
from tilepipe.pipeline.quiescence import Settling
from tilepipe.planner.small_files import fork_count, seems_small
from tilepipe.runtime import head_start
from tilepipe.runtime.profile import open_trace
from tilepipe.runtime.workers import open_workers
from tilepipe.storage.paths import anonymously, is_there, is_url, scan
from tilepipe.storage.snapshots import snapshot
from tilepipe.storage.urls import Location
from tilepipe.values import PathLike, named_paths


def run_pipeline(
    path: PathLike,
    *,
    inputs: PathLike | Sequence[PathLike] | None = None,
    output: PathLike | Mapping[str, PathLike] | None = None,
    dry_run: bool = False,
    trace: PathLike | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Run the pipeline file at `path` over its inputs, and return a report. A step may name Python code, which runs.

    `inputs`, `output` and `settings` override the file's; the settings are the keywords of `process`, `settle` and
    `allow_empty`. An error with one input does not raise: the report's `status` is then "failed".
    """
    pipeline = load_pipeline(path, named_paths("with", settings.get("with_") or {}))
    options = PipelineOptions(**_merged(pipeline.settings, {**settings, "dry_run": dry_run, "trace": trace}))
    with anonymously(options.anonymous), snapshot(seconds=LISTING_SECONDS):
        outputs = pipeline.outputs if output is None else _overridden(pipeline.outputs, output)
        tasks = _tasks(pipeline, inputs, outputs, options)
        recipe, settling = Recipe(pipeline.steps), Settling(options.settle, [task.input for task in tasks])
        for task in tasks[:1]:
            for name, _ in task.outputs:
                recipe.part(name, [image for image, _ in task.images])  # a mistake here is no one file's
        with open_trace(None if options.dry_run else trace) as timeline:
            ledger, folder = None, next(iter(outputs.values())).bucket_folder
            if tasks and folder is not None and not (options.overwrite or options.dry_run):
                from tilepipe.pipeline.ledger import Ledger

                ledger = Ledger(folder, tasks, recipe, options)
            jobs = FileJobs(tasks, recipe, options, progress, timeline, pipeline.path, ledger)
            _fork_for_small_files(jobs, recipe, options, settling)
            if not all(attempt.has_ended for attempt in jobs.attempts):
                head_start.begin(options)
                with open_workers(options) as workers:
                    jobs.run(workers, settling)
            if ledger is not None:
                ledger.save()
    return jobs.report()


def _fork_for_small_files(jobs: FileJobs, recipe: Recipe, options: PipelineOptions, settling: Settling) -> None:
    """Not for a user's function: once its kernel proves unfit, no file may get it, and forks would not know."""
    if fork_count(options, len(jobs.attempts)) and recipe.is_built_in:
        from tilepipe.pipeline.forks import may_fork, run_in_forks

        with jobs.reported():
            small = [each for each in jobs.attempts if _suits_a_fork(each.task, options)]
            if (count := fork_count(options, len(small))) and may_fork():
                run_in_forks(small, recipe, options, settling, count, jobs.reported)


def _suits_a_fork(task: Task, options: PipelineOptions) -> bool:
    """Most outputs that exist are up to date, and a few new files among them need all the cores."""
    is_new = options.overwrite or not all(os.path.exists(str(path)) for path in task.paths)  # noqa: PTH110
    return is_new and seems_small(task.input, task.others)


def outputs_of(path: PathLike, anonymous: bool | None = None) -> tuple[list[str], list[str]]:
    """Those of the inputs that a pipeline file matches now, made or not; and the functions that its steps name."""
    pipeline, outputs = load_pipeline(path), list[str]()
    options = PipelineOptions(**_merged(pipeline.settings, {"anonymous": anonymous or None}))
    with anonymously(options.anonymous), snapshot():
        for task in _tasks(pipeline, None, pipeline.outputs, options):
            for each in task.paths:
                outputs += _with_any_series(each) if SERIES in str(each) else [str(each)]
    named = (str(step.get("filter") or step.get("function") or "") for step in pipeline.steps)
    return list(dict.fromkeys(outputs)), [each for each in named if ":" in each]


def _with_any_series(output: Location) -> list[str]:
    found, parts = root_of(output)
    paths = [found]
    for part in parts:
        wanted = glob.escape(part).replace(SERIES, "*")
        if SERIES in part:
            names = ((path, entry.name) for path in paths if path.is_dir() for entry in scan(path))
            paths = [path / name for path, name in names if fnmatchcase(name, wanted) and not name.startswith(".")]
        else:
            paths = [path / part for path in paths]
    return sorted(str(path) for path in paths if is_there(path)) or [str(output)]


def _merged(in_file: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    keys = options_of(PipelineOptions)
    for key in given.keys() - keys:
        raise RequestError(f"a pipeline has no setting {key!r}; {suggestion(key, keys)}use one of: {', '.join(keys)}")
    given = {key: value for key, value in given.items() if value is not None}
    # A local cluster and a running one exclude each other, and the caller's choice counts.
    local = {"devices", "workers", "streams"}
    dropped = local if "scheduler" in given else {"scheduler"} if local & given.keys() else set()
    if given.get("backend") == "cpu":
        dropped = dropped | {"devices"}
    return {**{key: value for key, value in in_file.items() if key not in dropped}, **given}


def _tasks(
    pipeline: Pipeline, inputs: Any, outputs: Mapping[str | None, Template], options: PipelineOptions
) -> list[Task]:
    entries, folder = pipeline.inputs, pipeline.folder
    if inputs:
        listed = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
        entries, folder = tuple(os.fsdecode(each) for each in listed), Path.cwd()
    images = {name: Template(os.fspath(path), Path.cwd(), name) for name, path in (options.with_ or {}).items()}
    if not entries or not outputs:
        key, flag = ("output", "--output") if entries else ("inputs", "--input")
        raise RequestError(f"{pipeline.path} names no {key}; add the key '{key}', or give {flag}")
    found = {entry: find_inputs(entry, folder, is_mosaic=options.mosaic) for entry in entries}
    if not any(found.values()) and not options.allow_empty:
        where = f" in {folder}" * (not all(map(is_url, entries)))
        raise InputError(
            f"nothing{where} matches {redacted(' or '.join(entries))}; check that, or set 'allow_empty: true'"
        )
    for entry in (entry for entry, matches in found.items() if not matches):
        logging.getLogger("tilepipe").warning("note: nothing matches %s", redacted(entry))
    matches = (each for listed in found.values() for each in listed)
    if inputs and outputs is pipeline.outputs:
        matches = (placed_under(each, pipeline.inputs, pipeline.folder) for each in matches)
    return tasks_for(matches, outputs, {**pipeline.images, **images})


def _overridden(in_file: Mapping[str | None, Template], given: Any) -> dict[str | None, Template]:
    """By one template, or by one for each name: as a mapping, or as the command line's NAME=TEMPLATE."""
    listed = given if isinstance(given, list | tuple) else [given]
    is_named = isinstance(given, Mapping) or None not in (in_file or [None])
    if is_named and not isinstance(given, Mapping) and not all("=" in os.fspath(each) for each in listed):
        if len(in_file) > 1 or len(listed) > 1:
            raise RequestError(
                f"the pipeline has several outputs; name each, as in --output {next(iter(in_file))}=PATH"
            )
        given = {next(iter(in_file)): listed[0]}
    paths: Mapping[Any, PathLike] = named_paths("output", given) if is_named else {None: listed[-1]}
    return {name: Template(os.fspath(path), Path.cwd()) for name, path in paths.items()}
