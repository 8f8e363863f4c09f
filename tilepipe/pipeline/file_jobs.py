"""Runs one recipe over many inputs on one set of workers, small files side by side.

This thread opens and plans each file in turn, since tracing a user's function is not safe in two threads. Each job then
runs in a thread of its own, which only waits: for its tiles, and for the disk.
"""

import collections
import concurrent.futures
import contextlib
import logging
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilepipe.errors import ClusterLostError, InputChangedError, InputError
from tilepipe.formats.collections import collection_in
from tilepipe.graph.graph import INPUT
from tilepipe.graph.recipes import Recipe
from tilepipe.options import SERIES, JobOptions, Progress
from tilepipe.pipeline.collections import RunAll, carry_labels, run_collections
from tilepipe.pipeline.outputs import Claims, Task
from tilepipe.pipeline.quiescence import Settling
from tilepipe.planner.job import Job, make_jobs
from tilepipe.planner.memory import idle_bytes
from tilepipe.planner.plan import Plan
from tilepipe.runtime.attempt import Attempt, Run
from tilepipe.runtime.preparation import Preparation
from tilepipe.runtime.profile import Trace
from tilepipe.runtime.reports import Report, batch_report, outputs_in
from tilepipe.runtime.run import run_jobs
from tilepipe.runtime.workers import Workers
from tilepipe.storage.paths import is_inside, spelled
from tilepipe.storage.snapshots import snapshot
from tilepipe.storage.urls import with_heads

if TYPE_CHECKING:
    from tilepipe.pipeline.ledger import Ledger

# A small job spends much of its time on its metadata, so the threads need more of them than they can run at once.
_TILES_A_THREAD = 3
_MOST_JOBS = 128
# For so long, one listing of a bucket serves all the files that are planned.
LISTING_SECONDS = 60
# The system may hand a signal to another thread, and then Python notices it only when this one wakes.
_WAKE_SECONDS = 0.25
_log = logging.getLogger("tilepipe")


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
        self._tally = _Tally(len(tasks), progress)
        self._attempts = [_FileAttempt(task, self._tally, trace) for task in tasks]
        self._running: dict[Future[None], Plan] = {}
        self._labelled: list[tuple[Job, _FileAttempt]] = []

    @cached_property
    def _claims(self) -> Claims:
        return Claims(self._tasks)

    def report(self) -> dict[str, Any]:
        files = [attempt.report for attempt in self._attempts]
        counts = collections.Counter(each["status"] for each in files)
        status = next(
            (each for each in ("stopped", "failed", "busy", "planned", "finished") if counts[each]), "up to date"
        )
        told = {"files": files, "counts": dict(counts), "seconds": time.perf_counter() - self._started}
        return {**batch_report(self._pipeline), "status": status, **told}

    def run(self, workers: Workers, settling: Settling | None) -> None:
        preparation = Preparation(self._recipe, workers, len(self._tasks), self._wait_for_all)
        with ThreadPoolExecutor(_MOST_JOBS, "tilepipe-job") as threads, snapshot(seconds=LISTING_SECONDS):
            try:
                inputs = with_heads(
                    None if self._ledger and self._ledger.may_skip(task) else task.input for task in self._tasks
                )
                for task, attempt, _ in zip(self._tasks, self._attempts, inputs, strict=True):
                    runs: list[Run] = []
                    with attempt.contained():
                        runs = self._prepare(task, attempt, workers, preparation, settling)
                    self._tally.opened(attempt, sum(run.plan.pixels for run in runs))
                    if not runs:
                        attempt.tell()
                        continue
                    self._make_room(largest := max((run.plan for run in runs), key=lambda plan: plan.memory.host))
                    workers.start(largest.resources)
                    attempt.report["status"] = "stopped"  # unless it gets further
                    self._running[threads.submit(attempt.carry_out, runs, workers)] = largest
                self._wait_for_all()
                for job, attempt in (each for each in self._labelled if each[1].error is None):
                    with attempt.contained():
                        carry_labels(job, runner(self._options, workers, None, self._trace), attempt.report)
            except BaseException as error:
                workers.stop_jobs()
                # Now, since a slow tile may outlast the process.
                vars(error)["report"] = self.report()
                raise

    def _prepare(
        self, task: Task, attempt: "_FileAttempt", workers: Workers, preparation: Preparation, settling: Settling | None
    ) -> list[Run]:
        if self._ledger and (entry := self._ledger.done(task)):
            attempt.report.update(status="up to date", pixels=entry.pixels)
            if task.outputs[0][0] is not None:
                attempt.report["outputs"] = {name: str(path) for name, path in task.outputs}
            return []
        check, options = settling.check if settling else lambda *paths: None, task.options or self._options
        options = (
            replace(options, with_={name: spelled(path) for name, path in task.images}) if task.images else options
        )
        check(task.input)
        try:
            wants_each = any(SERIES in str(path) for path in task.paths)
            if task.options is None and (found := collection_in(task.input, options, wants_each=wants_each)):
                self._wait_for_all()  # its own images take all the memory that is allowed
                run_all = runner(options, workers, partial(self._tally.advance, attempt), self._trace)
                run_collections(task, found, self._recipe, options, run_all, attempt.report, self._claims)
                return []
            jobs = (make := partial(make_jobs, task.input, dict(task.outputs), self._recipe, options))()
        except InputError:
            check(task.input)  # its writer may have gone on since
            for _, path in (each for each in task.images if each[1].exists()):
                check(path)
            raise
        if others := [part for part in jobs[0].source.parts if not is_inside(part, task.input.resolve())]:
            check(task.input, *others)
        for source in {each.path: each for job in jobs for name, each in job.sources.items() if name != INPUT}.values():
            check(source.path, *source.parts[1:])
        self._labelled += [(job, attempt) for job in jobs if job.output.labels]
        # The jobs of a container's images are part of its record.
        runs = preparation.runs(jobs, attempt, make if task.name is None else None)
        if self._ledger:
            self._ledger.opened(task, jobs, is_done=not runs)
        return runs

    def _wait_for_all(self) -> None:
        while self._running:
            self._wait()

    def _make_room(self, plan: Plan) -> None:
        resources, idle = plan.resources, idle_bytes(plan.resources)
        while self._running:
            others = self._running.values()
            memory = idle + sum(each.memory.host - idle for each in (plan, *others))
            # One large job alone never keeps the next from being made ready.
            tiles = sum(min(each.schedule.tiles_in_flight, 2 * resources.threads) for each in others)
            if memory <= resources.memory_limit and tiles < min(_MOST_JOBS, _TILES_A_THREAD * resources.threads):
                return
            self._wait()

    def _wait(self) -> None:
        for future in concurrent.futures.wait(self._running, _WAKE_SECONDS, concurrent.futures.FIRST_COMPLETED).done:
            del self._running[future]
            future.result()


def runner(options: JobOptions, workers: Workers, progress: Progress | None, trace: Trace | None) -> RunAll:
    """For the images of one input."""

    def run_all(tasks: Sequence[Task], recipe: Recipe) -> list[Report]:
        jobs = FileJobs(tasks, recipe, options, progress, trace)
        jobs.run(workers, None)
        for error in filter(None, (attempt.error for attempt in jobs._attempts)):
            raise error
        return list(jobs.report()["files"])

    return run_all


class _Tally:
    """What all the files have done and said so far."""

    def __init__(self, files: int, progress: Progress | None) -> None:
        self._files, self._progress, self._lock = files, progress, threading.Lock()
        self._counts: dict[Attempt, tuple[int, int]] = {}
        self._pixels = self._pixels_done = self._told = 0
        self._said: set[str] = set()

    def opened(self, attempt: Attempt, pixels: int) -> None:
        with self._lock:
            if attempt not in self._counts:
                self._counts[attempt], self._pixels = (0, pixels), self._pixels + pixels

    def advance(self, attempt: Attempt, done: int, total: int) -> None:
        """The files that are not open yet are taken to be like those that are."""
        with self._lock:
            done_before, total_before = self._counts.get(attempt, (0, 0))
            self._pixels_done, self._pixels = (
                self._pixels_done + done - done_before,
                self._pixels + total - total_before,
            )
            self._counts[attempt] = done, total
            if self._progress is not None:
                self._progress(self._pixels_done, self._pixels * self._files // len(self._counts))

    def is_new(self, message: str) -> bool:
        with self._lock:
            is_new = message not in self._said
            self._said.add(message)
            return is_new

    def place(self) -> str:
        with self._lock:
            self._told += 1
            return f"[{self._told}/{self._files}]"


class _FileAttempt(Attempt):
    def __init__(self, task: Task, tally: _Tally, trace: Trace | None) -> None:
        super().__init__(task.input, task.output, trace=trace)
        self._name, self._tally = task.input.name + f", image {task.name}" * bool(task.name), tally
        self._is_member = task.name is not None
        self.error: Exception | None = None

    @contextlib.contextmanager
    def contained(self) -> Iterator[None]:
        """No file's error reaches the others."""
        try:
            with self.recorded():
                yield
        except ClusterLostError:
            raise
        except Exception as error:
            self.error = error
            if isinstance(error, InputChangedError):
                self.report["status"] = "deferred"
            elif isinstance(error, CancelledError):
                self.report.update(status="stopped", error="the run was stopped")
            else:
                _log.debug("%s failed", self._name, exc_info=True)

    def carry_out(self, runs: Sequence[Run], workers: Workers) -> None:
        with self.contained():
            for run in runs:
                run_jobs(*run, workers, self)
        self.tell()

    def tell(self) -> None:
        report, place = self.report, self._tally.place()
        if report["status"] == "finished":
            _log.info("%s %s", place, f"filtered {self._name}" if self._is_member else f"wrote {outputs_in(report)}")
        elif report["status"] == "deferred":
            _log.warning("%s left for the next run: %s", place, report["error"])
        elif report["status"] in ("failed", "busy"):
            outcome = "failed" if report["status"] == "failed" else "is skipped"
            _log.error("%s %s %s: %s", place, self._name, outcome, report["error"])

    def started(self, plan: Plan) -> None:
        resources = plan.resources
        if self._tally.is_new(""):
            _log.info("back end: %s (%s); %s", resources.backend, resources.reason, resources)
        for note in filter(self._tally.is_new, plan.notes):
            _log.warning("note, first for %s: %s", self._name, note)

    def note(self, message: str) -> None:
        _log.info("%s: %s", self._name, message)

    def warn(self, note: str) -> None:
        self.report["notes"].append(note)
        _log.warning("note, for %s: %s", self._name, note)

    def advanced(self, done: int, total: int) -> None:
        self._tally.advance(self, done, total)
