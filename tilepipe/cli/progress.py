"""Messages and progress on standard error: a bar on a terminal, and otherwise a plain line now and then."""

import contextlib
import datetime
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from tilepipe.errors import redacted
from tilepipe.runtime.reports import outputs_in

_LINE_SECONDS = 10


@contextlib.contextmanager
def reporting(quiet: bool) -> Iterator[Callable[[int, int], None] | None]:
    """Shows the library's messages, and gives the `progress` callback for a job."""
    logger = logging.getLogger("tilepipe")
    handler = _Handler(logging.ERROR if quiet else logging.NOTSET)
    logger.addHandler(handler)
    logger.propagate = False
    if logger.level != logging.DEBUG:
        logger.setLevel(logging.INFO)
    meter = _Meter()
    try:
        yield None if quiet else meter.update
    finally:
        meter.close()
        logger.removeHandler(handler)


def summary(report: dict[str, Any]) -> str:
    if report["status"] == "up to date":
        return f"{outputs_in(report)} already holds this result; --overwrite computes it again"
    left = f"; {report['missing']:,} pixels are still missing" if report["missing"] else ""
    return f"wrote {outputs_in(report)}: {_pixels(report['pixels'])} in {report['seconds']:.1f} s{left}"


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _say(redacted(self.format(record)))


def _say(line: str) -> None:
    """A log is read long afterwards, so there a line tells its time."""
    now = datetime.datetime.now().astimezone().isoformat(timespec="seconds")
    with contextlib.suppress(OSError):  # a job outlives the reader of its log
        # Looked up each time: while a bar is shown, rich has put its own in place.
        print(line if os.isatty(2) else f"{now} {line}", file=sys.stderr, flush=True)


class _Meter:
    def __init__(self) -> None:
        self._bar: Any = None
        self._started = self._printed = 0.0
        self._first: int | None = None
        self._last: int | None = None

    def update(self, done: int, total: int) -> None:
        now = time.monotonic()
        if self._first is None or done < self._first:
            self._started = self._printed = now
            self._first = done
            if sys.stderr.isatty() and self._bar is None:
                from rich.console import Console
                from rich.progress import BarColumn, Progress, TextColumn

                self._bar = Progress(BarColumn(), TextColumn("{task.description}"), console=Console(stderr=True))
                self._bar.add_task("starting", total=total, completed=done)
                self._bar.start()
        if done == self._first:
            self._started = now  # the time that rechunking takes says nothing of the tiles' rate
        is_news, self._last = done not in (self._first, self._last), done
        if not is_news:
            return
        rate = (done - self._first) / max(now - self._started, 1e-6)
        left = datetime.timedelta(seconds=round((total - done) / rate))
        text = f"{100 * done // total:3d}%  {_pixels(rate)}/s  {left} left"
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=done, total=total, description=text)
        elif done == total or now - self._printed >= _LINE_SECONDS:
            self._printed = now
            _say(text)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()


def _pixels(count: float) -> str:
    if count >= 1e9:
        return f"{count / 1e9:.2f} Gpixel"
    return f"{count / 1e6:.1f} Mpixel" if count >= 1e5 else f"{count:.0f} pixels"
