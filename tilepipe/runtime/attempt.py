"""One input's way to its output, and the report of it, whatever becomes of it."""

import contextlib
import logging
import time
from collections.abc import Iterator
from pathlib import Path

from tilepipe.backends.timeline import Span
from tilepipe.errors import OutputBusyError, message_of
from tilepipe.options import Progress
from tilepipe.planner.job import Job
from tilepipe.planner.plan import Plan, make_plan
from tilepipe.runtime import head_start
from tilepipe.runtime.profile import StageSums, Trace
from tilepipe.runtime.reports import job_report
from tilepipe.runtime.tasks import TileResult
from tilepipe.runtime.workers import Workers

_log = logging.getLogger("tilepipe")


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

    def prepare(self, job: Job, workers: Workers, jobs: int = 1) -> Plan | None:
        """Gives a plan if there is anything to run. Finding a job done needs no right to write."""
        output, report, dry_run, choices = job.output, self.report, job.options.dry_run, workers.choices(job, jobs)
        report.update(input=str(job.source.path), output=str(output.path), pixels=job.pixels)
        report["backend"] = choices[0].backend
        is_done = (not dry_run and output.has_leftovers() and output.recover()) or output.is_done(asks_lock=not dry_run)
        if is_done:
            report["status"] = "up to date"
        if is_done and not dry_run:
            output.drop_dead_lock()
            return None
        plan = make_plan(job, choices, None if is_done else output.progress(), jobs=jobs)
        report.update(tiles=len(plan.schedule.tiles), plan=str(plan), notes=list(plan.notes))
        report.update(decode=plan.codecs.decode, encode=plan.codecs.encode)
        if not is_done:
            workers.keep_to(plan.resources)
            workers.watchdog.expect(plan.most_tile_seconds)
        if dry_run and not is_done:
            report["status"] = "planned"
        if not dry_run and not plan.resources.workers and max(plan.schedule.batch) > 1:
            head_start.import_dask_array()
        return None if dry_run else plan

    def started(self, plan: Plan) -> None:
        for note in plan.notes:
            _log.warning("note: %s", note)
        _log.info("back end: %s (%s); %s", plan.resources.backend, plan.resources.reason, plan.resources)

    def note(self, message: str) -> None:
        _log.info("%s", message)

    def timed(self, result: TileResult) -> None:
        self.sums.add(result)
        if self.trace is not None:
            self.trace.add(result.worker, result.spans, Path(self.report["input"]), result.record.number)

    def worked(self, worker: str, spans: list[Span]) -> None:
        """On something other than a tile of the result. The progress is told again, as a sign of life."""
        self.traced(worker, spans)
        if self._counts is not None:
            self.advanced(*self._counts)

    def traced(self, worker: str, spans: list[Span]) -> None:
        if self.trace is not None:
            self.trace.add(worker, spans, Path(self.report["input"]))

    def advanced(self, done: int, total: int) -> None:
        """In pixels. The first call tells what earlier runs have done."""
        self._counts = done, total
        if self._progress is not None:
            self._progress(done, total)
