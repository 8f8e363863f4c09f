"""What becomes of each file of a batch, and how that is told."""

import contextlib
import logging
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError

from tilepipe.errors import ClusterLostError, InputChangedError
from tilepipe.options import Progress
from tilepipe.pipeline.outputs import Task
from tilepipe.planner.plan import Plan
from tilepipe.runtime.attempt import Attempt, Run
from tilepipe.runtime.profile import Trace
from tilepipe.runtime.reports import outputs_in
from tilepipe.runtime.run import run_jobs
from tilepipe.runtime.workers import Workers

_log = logging.getLogger("tilepipe")


class Tally:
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
            self._pixels_done += done - done_before
            self._pixels += total - total_before
            self._counts[attempt] = done, total
            if self._progress is not None:
                self._progress(self._pixels_done, self._pixels * self._files // len(self._counts))

    def is_new(self, topic: str) -> bool:
        with self._lock:
            is_new = topic not in self._said
            self._said.add(topic)
            return is_new

    def place(self) -> str:
        with self._lock:
            self._told += 1
            return f"[{self._told}/{self._files}]"


class FileAttempt(Attempt):
    def __init__(self, task: Task, tally: Tally, trace: Trace | None) -> None:
        super().__init__(task.input, task.output, trace=trace)
        self.task, self._tally = task, tally
        self._name = task.input.name + f", image {task.name}" * bool(task.name)
        self.error: Exception | None = None
        self.has_ended = False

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

    def opened(self, pixels: int) -> None:
        """`pixels` are those left to compute."""
        self._tally.opened(self, pixels)
        if pixels:
            self.report["status"] = "stopped"  # unless it gets further

    def carry_out(self, runs: Sequence[Run], workers: Workers) -> None:
        with self.contained():
            for run in runs:
                run_jobs(*run, workers, self)
        self.end()

    def end(self) -> None:
        report, place, self.has_ended = self.report, self._tally.place(), True
        if report["status"] == "finished":
            is_member = self.task.name is not None
            _log.info("%s %s", place, f"filtered {self._name}" if is_member else f"wrote {outputs_in(report)}")
        elif report["status"] == "deferred":
            _log.warning("%s left for the next run: %s", place, report["error"])
        elif report["status"] in ("failed", "busy"):
            outcome = "failed" if report["status"] == "failed" else "is skipped"
            _log.error("%s %s %s: %s", place, self._name, outcome, report["error"])

    def started(self, plan: Plan) -> None:
        resources = plan.resources
        topic = "forks" if resources.forks else "workers"
        self.say_once(topic, logging.INFO, f"back end: {resources.backend} ({resources.reason}); {resources}")
        for note in plan.notes:
            self.say_once(note, logging.WARNING, f"note, first for {self._name}: {note}")

    def say_once(self, topic: str, level: int, message: str) -> None:
        if self._tally.is_new(topic):
            _log.log(level, "%s", message)

    def note(self, message: str) -> None:
        _log.info("%s: %s", self._name, message)

    def warn(self, note: str) -> None:
        self.report["notes"].append(note)
        _log.warning("note, for %s: %s", self._name, note)

    def advanced(self, done: int, total: int) -> None:
        self._tally.advance(self, done, total)
