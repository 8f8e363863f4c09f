"""One input's way to its output, and the report of it, whatever becomes of it."""

import contextlib
import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tilepipe.backends.timeline import Span
from tilepipe.errors import OutputBusyError, message_of
from tilepipe.options import Progress
from tilepipe.planner.job import Job
from tilepipe.planner.plan import ApartError, Plan, make_plan
from tilepipe.runtime import head_start
from tilepipe.runtime.profile import StageSums, Trace
from tilepipe.runtime.reports import job_report
from tilepipe.runtime.tasks import TileResult
from tilepipe.runtime.workers import Workers
from tilepipe.storage.snapshots import snapshot

_log = logging.getLogger("tilepipe")


class Run(NamedTuple):
    jobs: Sequence[Job]
    plan: Plan


class Attempt:
    def __init__(
        self, input: object, output: object, progress: Progress | None = None, trace: Trace | None = None
    ) -> None:
        self._progress, self.trace, self.sums = progress, trace, StageSums()
        self.report = job_report(input, output)
        self._counts: tuple[int, int] | None = None

    @contextlib.contextmanager
    def recorded(self) -> Iterator[None]:
        """Puts the time and any error into the report, and the report onto the error."""
        started = time.perf_counter()
        try:
            yield
        except BaseException as error:
            status = "busy" if isinstance(error, OutputBusyError) else "failed"
            self.report.update(status=status if isinstance(error, Exception) else "stopped", error=message_of(error))
            vars(error)["report"] = self.report
            raise
        finally:
            self.report["seconds"] += time.perf_counter() - started

    @snapshot()
    def prepare(self, jobs: Sequence[Job], workers: Workers, images: int = 1) -> list[Run]:
        """What there is to run: all that is not done, together if it can be. Finding that needs no right to write."""
        first, report, dry_run = jobs[0], self.report, jobs[0].options.dry_run
        choices = workers.choices(max(jobs, key=lambda job: job.load(1)), images)
        report.update(input=str(first.source.path), output=str(first.output.path), backend=choices[0].backend)
        report["pixels"] = sum(job.pixels for job in jobs)
        if first.name is not None:
            report["outputs"] = {job.name: str(job.output.path) for job in jobs}
        left = [job for job in jobs if not _is_done(job)]
        if not left:
            report["status"] = "up to date"
        if not left and not dry_run:
            return []
        earlier = [job.output.progress() for job in left]
        try:
            runs = [Run(left or jobs, make_plan(left or jobs, choices, earlier, images=images))]
        except ApartError:
            runs = []
            for number, job in enumerate(left or jobs):
                runs.append(Run([job], make_plan([job], choices, earlier[number : number + 1], images=images)))
                choices = [replace(runs[0].plan.resources, left_open=())]
        plans = [run.plan for run in runs]
        report.update(tiles=sum(len(plan.schedule.tiles) for plan in plans), plan="\n\n".join(map(str, plans)))
        report["notes"] = list(dict.fromkeys(note for plan in plans for note in plan.notes))
        report.update(decode=plans[0].codecs.decode, encode=plans[0].codecs.encode)
        if left:
            workers.keep_to(plans[0].resources)
            workers.watchdog.expect(max(plan.most_tile_seconds for plan in plans))
        if dry_run and left:
            report["status"] = "planned"
        if not dry_run and not plans[0].resources.workers and max(plans[0].schedule.batch) > 1:
            head_start.import_dask_array()
        return [] if dry_run else runs

    def started(self, plan: Plan) -> None:
        for note in plan.notes:
            _log.warning("note: %s", note)
        _log.info("back end: %s (%s); %s", plan.resources.backend, plan.resources.reason, plan.resources)

    def note(self, message: str) -> None:
        _log.info("%s", message)

    def warn(self, note: str) -> None:
        """Of what only the pixels have shown."""
        self.report["notes"].append(note)
        _log.warning("note: %s", note)

    def timed(self, result: TileResult) -> None:
        self.sums.add(result)
        self.traced(result.worker, result.spans, result.number)

    def worked(self, worker: str, spans: list[Span]) -> None:
        """On something other than a tile of the result. The progress is told again, as a sign of life."""
        self.traced(worker, spans)
        if self._counts is not None:
            self.advanced(*self._counts)

    def traced(self, worker: str, spans: list[Span], tile: int | None = None) -> None:
        if self.trace is not None:
            self.trace.add(worker, spans, Path(self.report["input"]), tile)

    def advanced(self, done: int, total: int) -> None:
        """In pixels. The first call tells what earlier runs have done."""
        self._counts = done, total
        if self._progress is not None:
            self._progress(done, total)


def _is_done(job: Job) -> bool:
    output, may_write = job.output, not job.options.dry_run
    is_done = (may_write and output.has_leftovers() and output.recover()) or output.is_done(asks_lock=may_write)
    if is_done and may_write:
        output.drop_dead_lock()
    return is_done
