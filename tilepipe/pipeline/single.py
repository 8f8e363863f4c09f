"""The course of a command that has one input."""

import os
from pathlib import Path
from typing import Any

from tilepipe.formats.collections import collection_in
from tilepipe.ops.recipes import Recipe
from tilepipe.options import SERIES, JobOptions
from tilepipe.planner.job import make_job
from tilepipe.runtime.attempt import Attempt
from tilepipe.runtime.run import run_job
from tilepipe.runtime.workers import open_workers
from tilepipe.storage.paths import local_path
from tilepipe.values import PathLike


def run_input(input: PathLike, output: PathLike, steps: Any, options: JobOptions, attempt: Attempt) -> None:
    """Most are one image, and load nothing that is for several."""
    recipe, path = Recipe(steps), local_path(output)
    collection = collection_in(local_path(input), options, wants_each=SERIES in os.fspath(output))
    job = make_job(input, output, recipe, options) if collection is None else None
    with open_workers(options) as workers:
        if job is not None and (plan := attempt.prepare(job, workers)) is not None:
            run_job(job, plan, workers, attempt)
        if job is not None and not job.output.labels:
            return
        from tilepipe.pipeline.collections import carry_labels, run_collection
        from tilepipe.pipeline.file_jobs import runner
        from tilepipe.pipeline.outputs import Claims, Pair

        if job is not None:
            carry_labels(job, runner(options, workers, None, attempt.trace), attempt.report)
        elif collection is not None:
            run_all = runner(options, workers, attempt.advanced, attempt.trace)
            run_collection(
                Pair(Path(input), path),
                collection,
                recipe,
                options,
                run_all,
                attempt.report,
                Claims([Pair(Path(input), path)]),
            )
