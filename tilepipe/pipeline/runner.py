"""`run_pipeline`."""

import logging
import os
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from tilepipe.errors import InputError, RequestError, suggestion
from tilepipe.ops.recipes import Recipe
from tilepipe.pipeline.file import Pipeline, load_pipeline
from tilepipe.pipeline.file_jobs import Batch
from tilepipe.pipeline.outputs import Pair, Template, pair_up
from tilepipe.pipeline.patterns import find_inputs, placed_under
from tilepipe.pipeline.quiescence import DEFAULT_SECONDS, Settling
from tilepipe.pipeline.settings import check_overrides, seconds
from tilepipe.planner.job import JobOptions
from tilepipe.runtime.attempt import Progress
from tilepipe.runtime.profile import open_trace
from tilepipe.runtime.workers import Placement, open_workers
from tilepipe.storage.paths import PathLike

_JOB_KEYS = tuple(field.name for field in fields(JobOptions))
_KEYS = (*_JOB_KEYS, *Placement._fields, "settle", "allow_empty")


def run_pipeline(
    path: PathLike,
    *,
    inputs: PathLike | Sequence[PathLike] | None = None,
    output: PathLike | None = None,
    dry_run: bool = False,
    trace: PathLike | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Run the pipeline file at `path` over its inputs, and return a report. A step may name Python code, which runs.

    `inputs`, `output` and `settings` override the file's; the settings are the keywords of `process`, `settle` and
    `allow_empty`. An error with one input does not raise: the report's `status` is then "failed".
    """
    pipeline = load_pipeline(path)
    settings = _merged(pipeline.settings, settings)
    rest = seconds("settle", settings.get("settle", DEFAULT_SECONDS))
    pairs = _pairs(pipeline, inputs, output, allows_empty=settings.get("allow_empty", False))
    options = JobOptions(**{key: settings[key] for key in _JOB_KEYS if key in settings})
    placement = Placement(**{key: settings[key] for key in Placement._fields if key in settings})
    with open_trace(None if dry_run else trace) as timeline:
        batch = Batch(pairs, Recipe(pipeline.steps), options, progress, timeline, pipeline.path)
        if pairs:
            with open_workers(placement) as workers:
                batch.run(workers, Settling(rest, [pair.input for pair in pairs]), dry_run=dry_run)
    return batch.report()


def _merged(own: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    for key in given.keys() - _KEYS:
        raise RequestError(f"a pipeline has no setting {key!r}; {suggestion(key, _KEYS)}use one of: {', '.join(_KEYS)}")
    given = {key: value for key, value in given.items() if value is not None}
    check_overrides(given)
    # A local cluster and a running one exclude each other, and the caller's choice counts.
    local = {"devices", "workers", "streams"}
    dropped = local if "scheduler" in given else {"scheduler"} if local & given.keys() else set()
    if given.get("backend") == "cpu":
        dropped = dropped | {"devices"}
    return {**{key: value for key, value in own.items() if key not in dropped}, **given}


def _pairs(pipeline: Pipeline, inputs: Any, output: PathLike | None, *, allows_empty: bool) -> list[Pair]:
    entries, folder = pipeline.inputs, pipeline.folder
    if inputs:
        listed = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
        entries, folder = tuple(os.fsdecode(each) for each in listed), Path.cwd()
    template = pipeline.output if output is None else Template(os.fspath(output))
    if not entries or template is None:
        key, flag = ("output", "--output") if entries else ("inputs", "--input")
        raise RequestError(f"{pipeline.path} names no {key}; add the key '{key}', or give {flag}")
    found = {entry: find_inputs(entry, folder) for entry in entries}
    if not any(found.values()) and not allows_empty:
        raise InputError(f"nothing in {folder} matches {' or '.join(entries)}; check that, or set 'allow_empty: true'")
    for entry in (entry for entry, matches in found.items() if not matches):
        logging.getLogger("tilepipe").warning("note: nothing matches %s", entry)
    matches = (each for listed in found.values() for each in listed)
    if inputs and output is None:
        matches = (placed_under(each, pipeline.inputs, pipeline.folder) for each in matches)
    return pair_up(matches, template, pipeline.folder if output is None else Path.cwd())
