"""Runs one recipe over many inputs on one set of workers."""

import collections
import contextlib
import time
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilepipe.errors import InputError
from tilepipe.formats.collections import collection_in
from tilepipe.graph.graph import INPUT
from tilepipe.graph.recipes import Recipe
from tilepipe.options import JobOptions, Progress
from tilepipe.pipeline.collections import RunAll, carry_labels, run_collections
from tilepipe.pipeline.file_attempts import FileAttempt, Tally
from tilepipe.pipeline.outputs import Claims, Task
from tilepipe.pipeline.quiescence import Settling
from tilepipe.pipeline.running_jobs import RunningJobs
from tilepipe.planner.job import Job, make_jobs
from tilepipe.runtime.attempt import Run
from tilepipe.runtime.preparation import Preparation
from tilepipe.runtime.profile import Trace
from tilepipe.runtime.reports import Report, batch_report
from tilepipe.runtime.workers import Workers
from tilepipe.storage.paths import is_inside
from tilepipe.storage.snapshots import snapshot
from tilepipe.storage.urls import with_heads

if TYPE_CHECKING:
    from tilepipe.pipeline.ledger import Ledger

# For so long, one listing of a bucket serves all the files that are planned.
LISTING_SECONDS = 60


class FileJobs:
    def __init__(
        self,
        tasks: Sequence[Task],
        recipe: Recipe,
        options: JobOptions,
        progress: Progress | None,
        trace: Trace | None,
        pipeline: Path | None = None,
        ledger: "Ledger | None" = None,
    ) -> None:
        self._ledger = ledger
        self._pipeline, self._started, self._trace = pipeline, time.perf_counter(), trace
        self._recipe, self._options, self._tasks = recipe, options, tasks
        tally = Tally(len(tasks), progress)
        self.attempts = [FileAttempt(task, tally, trace) for task in tasks]
        self._labelled: list[tuple[Job, FileAttempt]] = []

    @cached_property
    def _claims(self) -> Claims:
        return Claims(self._tasks)

    def report(self) -> dict[str, Any]:
        files = [attempt.report for attempt in self.attempts]
        counts = collections.Counter(each["status"] for each in files)
        status = next(
            (each for each in ("stopped", "failed", "busy", "planned", "finished") if counts[each]), "up to date"
        )
        told = {"files": files, "counts": dict(counts), "seconds": time.perf_counter() - self._started}
        return {**batch_report(self._pipeline), "status": status, **told}

    @contextlib.contextmanager
    def reported(self) -> Iterator[None]:
        """Puts the report onto an error."""
        try:
            yield
        except BaseException as error:
            vars(error)["report"] = self.report()
            raise

    def run(self, workers: Workers, settling: Settling | None) -> None:
        """Runs the files that no fork has finished."""
        left = [attempt for attempt in self.attempts if not attempt.has_ended]
        # The report comes before the wait for the jobs, since a slow tile may outlast the process.
        with RunningJobs(workers) as running, self.reported(), snapshot(seconds=LISTING_SECONDS):
            preparation = Preparation(self._recipe, workers, len(left), running.wait_for_all)
            inputs = with_heads(
                None if self._ledger and self._ledger.may_skip(each.task) else each.task.input for each in left
            )
            for attempt, _ in zip(left, inputs, strict=True):
                runs: list[Run] = []
                with attempt.contained():
                    runs = self._prepare(attempt, running, preparation, settling)
                running.add(attempt, runs)
            running.wait_for_all()
            for job, attempt in (each for each in self._labelled if each[1].error is None):
                with attempt.contained():
                    carry_labels(job, runner(self._options, workers, None, self._trace), attempt.report)

    def _prepare(
        self, attempt: FileAttempt, running: RunningJobs, preparation: Preparation, settling: Settling | None
    ) -> list[Run]:
        task = attempt.task
        if self._ledger and (entry := self._ledger.done(task)):
            attempt.report.update(status="up to date", pixels=entry.pixels)
            if task.outputs[0][0] is not None:
                attempt.report["outputs"] = {name: str(path) for name, path in task.outputs}
            return []
        options = task.options_from(self._options)
        with settled(task, settling):
            if task.options is None and (found := collection_in(task.input, options, wants_each=task.wants_each)):
                running.wait_for_all()  # its own images take all the memory that is allowed
                run_all = runner(options, running.workers, attempt.advanced, self._trace)
                run_collections(task, found, self._recipe, options, run_all, attempt.report, self._claims)
                return []
            jobs = (make := partial(make_jobs, task.input, dict(task.outputs), self._recipe, options))()
        check_parts(task, jobs, settling)
        self._labelled += [(job, attempt) for job in jobs if job.output.labels]
        # The jobs of a container's images are part of its record.
        runs = preparation.runs(jobs, attempt, make if task.name is None else None)
        if self._ledger:
            self._ledger.opened(task, jobs, is_done=not runs)
        return runs


@contextlib.contextmanager
def settled(task: Task, settling: Settling | None) -> Iterator[None]:
    """For opening an input. One that seems damaged may be one whose writer has gone on since."""
    check = settling.check if settling else lambda *paths: None
    check(task.input)
    try:
        yield
    except InputError:
        check(task.input)
        for _, path in (each for each in task.images if each[1].exists()):
            check(path)
        raise


def check_parts(task: Task, jobs: Sequence[Job], settling: Settling | None) -> None:
    """That the files have settled too which only opening the input has shown."""
    if settling is None:
        return
    if others := [part for part in jobs[0].source.parts if not is_inside(part, task.input.resolve())]:
        settling.check(task.input, *others)
    for source in {each.path: each for job in jobs for name, each in job.sources.items() if name != INPUT}.values():
        settling.check(source.path, *source.parts[1:])


def runner(options: JobOptions, workers: Workers, progress: Progress | None, trace: Trace | None) -> RunAll:
    """For the images of one input."""

    def run_all(tasks: Sequence[Task], recipe: Recipe) -> list[Report]:
        jobs = FileJobs(tasks, recipe, options, progress, trace)
        jobs.run(workers, None)
        for error in filter(None, (attempt.error for attempt in jobs.attempts)):
            raise error
        return list(jobs.report()["files"])

    return run_all
