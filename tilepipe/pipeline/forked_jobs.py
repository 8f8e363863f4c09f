"""What a fork does with its share of a batch. All that it has to tell goes to the command, which tells the user."""

import contextlib
import itertools
import logging
import os
import threading
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from multiprocessing.connection import Connection
from typing import Any

from tilepipe.backends.timeline import Span
from tilepipe.errors import RequestError
from tilepipe.formats.collections import collection_in
from tilepipe.graph.recipes import Recipe
from tilepipe.options import JobOptions
from tilepipe.pipeline.file_attempts import FileAttempt, Tally
from tilepipe.pipeline.file_jobs import check_parts, settled
from tilepipe.pipeline.quiescence import Settling
from tilepipe.pipeline.running_jobs import RunningJobs
from tilepipe.planner.job import make_jobs
from tilepipe.planner.small_files import SMALL_PIXELS, resources_of_fork
from tilepipe.runtime import head_start
from tilepipe.runtime.attempt import Run
from tilepipe.runtime.preparation import Preparation
from tilepipe.runtime.reports import Report
from tilepipe.runtime.workers import Workers

# Has the command call a function with its own attempt at the file, and with any more arguments.
Send = Callable[..., None]


class ForkedJobs:
    def __init__(
        self,
        attempts: Sequence[FileAttempt],
        recipe: Recipe,
        options: JobOptions,
        settling: Settling,
        rank: int,
        count: int,
        pipe: Connection,
    ) -> None:
        self._attempts, self._recipe, self._options, self._settling = attempts, recipe, options, settling
        self._rank, self._count, self._pipe, self._sending = rank, count, pipe, threading.Lock()
        self._workers = Workers(options, contextlib.ExitStack())
        self._preparation = Preparation(recipe, self._workers, len(attempts))
        self._is_idle, self._is_ending, self._is_cancelled = True, False, False
        logging.getLogger("tilepipe").handlers = [_LogRelay(partial(self._send, 0))]
        head_start.open_context(options, None)

    def run(self, numbers: range) -> None:
        if not self.has_resources:
            return
        self._is_idle = False
        try:
            with RunningJobs(self._workers) as running:
                for number in itertools.takewhile(lambda _: not self._is_ending, numbers):
                    attempt = _Relay(self._attempts[number], partial(self._send, number), lambda: self._is_cancelled)
                    if (runs := self._prepare(attempt)) is not None:
                        running.add(attempt, runs)
                running.wait_for_all()
        finally:
            self._is_idle = True
            if self._is_ending:
                self.finish()

    def finish(self, *_: object) -> None:
        """Takes no more files, and ends this process as soon as it holds no output."""
        if self._is_idle:
            os._exit(0)
        self._is_ending = True

    def cancel(self, *_: object) -> None:
        self.finish()
        if not self._is_cancelled:  # a second signal may interrupt the handler of the first, which holds a lock
            self._is_cancelled = True
            self._workers.stop_jobs()

    @cached_property
    def has_resources(self) -> bool:
        with contextlib.suppress(RequestError):  # the command will meet it too, and tell of it
            if (resources := resources_of_fork(self._options, self._rank, self._count)) is not None:
                self._workers.keep_to(resources)
                head_start.open_context(self._options, resources.ordinal)
                return True
        return False

    def _prepare(self, attempt: FileAttempt) -> list[Run] | None:
        """None for a file that the command had better run: with all the cores, or to tell of its error."""
        task = attempt.task
        with contextlib.suppress(Exception), attempt.recorded():
            options = task.options_from(self._options)
            with settled(task, self._settling):
                if collection_in(task.input, options, wants_each=task.wants_each):
                    return None
                jobs = make_jobs(task.input, dict(task.outputs), self._recipe, options)
            if not any(job.output.labels or job.load(1).pixels > SMALL_PIXELS for job in jobs):
                check_parts(task, jobs, self._settling)
                return self._preparation.runs(jobs, attempt, None)
        return None

    def _send(self, *event: Any) -> None:
        with self._sending:
            self._pipe.send(event)


class _Relay(FileAttempt):
    def __init__(self, original: FileAttempt, send: Send, is_cancelled: Callable[[], bool]) -> None:
        super().__init__(original.task, Tally(0, None), original.trace)
        self._send, self._is_cancelled = send, is_cancelled

    def opened(self, pixels: int) -> None:
        self._send(FileAttempt.opened, pixels)

    def advanced(self, done: int, total: int) -> None:
        self._send(FileAttempt.advanced, done, total)

    def say_once(self, topic: str, level: int, message: str) -> None:
        self._send(FileAttempt.say_once, topic, level, message)

    def note(self, message: str) -> None:
        self._send(FileAttempt.note, message)

    def warn(self, note: str) -> None:
        self.report["notes"].append(note)
        self._send(FileAttempt.warn, note)

    def traced(self, worker: str, spans: list[Span], tile: int | None = None) -> None:
        if self.trace is not None:
            self._send(FileAttempt.traced, worker, spans, tile)

    def end(self) -> None:
        """Tells of no failure. The command retries that file, which may have needed more than a share of memory."""
        status = self.report["status"]
        if status in ("finished", "up to date") or (status == "stopped" and self._is_cancelled()):
            self._send(_end, self.report)


class _LogRelay(logging.Handler):
    """For messages about no one file, such as that kernels are compiled. Every fork has them, so each is shown once."""

    def __init__(self, send: Send) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        message = self.format(record)
        self._send(FileAttempt.say_once, message, record.levelno, message)


def _end(attempt: FileAttempt, report: Report) -> None:
    attempt.report.update(report)
    attempt.end()
