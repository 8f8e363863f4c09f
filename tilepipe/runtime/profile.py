"""Where a run's time went: sums for the report, and a timeline for `--trace`."""

import contextlib
import json
import logging
import math
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from tilepipe.backends.timeline import STAGES, Span
from tilepipe.errors import RunError
from tilepipe.runtime.reports import Claim
from tilepipe.runtime.tasks import TileResult
from tilepipe.storage.failures import failing_as
from tilepipe.storage.paths import json_path
from tilepipe.values import PathLike

_TRACE_VERSION = 1
_END = "\n]}\n"


class StageSums:
    def __init__(self) -> None:
        self._seconds = dict.fromkeys(STAGES, 0.0)
        self._created, self._first, self._last, self._tiles = time.time(), math.inf, -math.inf, 0

    def add(self, result: TileResult) -> None:
        self._tiles += 1
        for span in result.spans:
            self._seconds[span.stage] += span.stop - span.start
            self._first, self._last = min(self._first, span.start), max(self._last, span.stop)

    def summary(self, threads: int) -> dict[str, Any]:
        """`idle` is what the threads had left between the first tile's start and the last one's end."""
        if not self._tiles:
            return {}
        steady = self._last - self._first
        idle = max(0.0, min(threads, self._tiles) * steady - sum(self._seconds.values()))
        stages = {**self._seconds, "idle": idle}
        times = {"startup_seconds": max(0.0, self._first - self._created), "steady_seconds": steady}
        return {**times, "stages": stages, "bottleneck": max(stages, key=stages.__getitem__)}


class Trace:
    """Chrome's trace format, which Perfetto reads too. The file begins with the first task, and is whole after each."""

    def __init__(self, claim: Claim) -> None:
        self._claim, self._origin, self._lock = claim, time.time(), threading.Lock()
        self._file: BinaryIO | None = None
        self._workers: dict[str, dict[int, int]] = {}

    @property
    def is_empty(self) -> bool:
        return not self._workers

    def add(self, worker: str, spans: list[Span], input: Path, tile: int | None = None) -> None:
        with self._lock, _writing(path := self._claim.path):
            events = ",\n".join(map(json.dumps, self._events(worker, spans, input, tile)))
            if self._file is None:
                about = json.dumps({"format": _TRACE_VERSION, "origin": self._origin})
                head = f'{{"displayTimeUnit": "ms", "otherData": {about}, "traceEvents": ['
                self._claim.take()
                path.unlink(missing_ok=True)  # a run beside this one keeps writing to its own file, and not into ours
                self._file = self._claim.enter_context(path.open("wb"))
            else:
                head = ","
                self._file.seek(-len(_END), os.SEEK_END)
            self._file.write(f"{head}\n{events}{_END}".encode())
            self._file.flush()

    def _events(self, worker: str, spans: list[Span], input: Path, tile: int | None) -> Iterator[dict[str, Any]]:
        is_new, threads = worker not in self._workers, self._workers.setdefault(worker, {})
        process = list(self._workers).index(worker) + 1
        if is_new:
            yield {"name": "process_name", "ph": "M", "pid": process, "args": {"name": worker}}
        for span in spans:
            is_new, thread = span.thread not in threads, threads.setdefault(span.thread, len(threads) + 1)
            place = {"pid": process, "tid": thread}
            if is_new:
                yield {"name": "thread_name", "ph": "M", **place, "args": {"name": f"thread {thread}"}}
            times = {"ts": round((span.start - self._origin) * 1e6), "dur": round((span.stop - span.start) * 1e6)}
            # A read may belong to any tile of the batch.
            about = {"input": input.name, **({} if span.stage == "read" or tile is None else {"tile": tile})}
            yield {"name": span.stage, "ph": "X", **place, **times, "args": about}


@contextlib.contextmanager
def open_trace(name: PathLike | None) -> Iterator[Trace | None]:
    if name is None:
        yield None
        return
    claim = Claim(json_path("trace", name))
    try:
        with _writing(claim.path):
            claim.drop_earlier()
        yield (trace := Trace(claim))
    finally:
        with contextlib.suppress(OSError):  # a full disk has been reported by now
            claim.close()
    if trace.is_empty:
        logging.getLogger("tilepipe").warning("note: no tile was computed, so the trace %s was not written", name)


def _writing(path: Path) -> contextlib.AbstractContextManager[None]:
    return failing_as(RunError, f"cannot write the trace {path}")
