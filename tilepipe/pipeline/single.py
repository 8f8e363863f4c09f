"""The course of a command that has one input."""

import contextlib
from functools import partial
from pathlib import Path
from typing import Any

from tilepipe.formats.collections import collection_in
from tilepipe.graph.recipes import Recipe
from tilepipe.options import SERIES, JobOptions
from tilepipe.planner.job import Outputs, make_jobs
from tilepipe.runtime.attempt import Attempt
from tilepipe.runtime.preparation import Preparation
from tilepipe.runtime.run import run_jobs
from tilepipe.runtime.workers import open_workers
from tilepipe.storage.paths import is_url, locate, locate_output
from tilepipe.storage.snapshots import snapshot
from tilepipe.values import PathLike


def run_input(input: PathLike, outputs: Outputs, steps: Any, options: JobOptions, attempt: Attempt) -> None:
    """Most are one image, and load nothing that is for several."""
    recipe, wants_each = Recipe(steps), any(SERIES in str(each) for each in outputs.values())
    make = partial(make_jobs, input, outputs, recipe, options)
    with contextlib.ExitStack() as stack:
        with snapshot():
            collection = collection_in(locate(input), options, wants_each=wants_each)
            jobs = make() if collection is None else []
            workers = stack.enter_context(open_workers(options))
            runs = Preparation(recipe, workers).runs(jobs, attempt, make) if jobs else []
        for run in runs:
            run_jobs(*run, workers, attempt)
        if jobs and not any(job.output.labels for job in jobs):
            return
        from tilepipe.pipeline.collections import carry_labels, run_collections
        from tilepipe.pipeline.file_jobs import runner
        from tilepipe.pipeline.outputs import Claims, Task

        for job in jobs:
            carry_labels(job, runner(options, workers, None, attempt.trace), attempt.report)
        if collection is not None:
            task = Task(
                locate(input) if is_url(input) else Path(input),
                tuple((name, locate_output(each)) for name, each in outputs.items()),
            )
            run_all = runner(options, workers, attempt.advanced, attempt.trace)
            run_collections(task, collection, recipe, options, run_all, attempt.report, Claims([task]))
