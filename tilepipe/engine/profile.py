"""Where a run's time went: sums for the report, and a timeline for `--trace`."""

import contextlib
import json
import math
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from tilepipe.backends.timeline import STAGES
from tilepipe.engine.tasks import TileResult
from tilepipe.errors import RequestError, first_line
from tilepipe.io.opening import PathLike, json_path

_TRACE_VERSION = 1


class StageSums:
    def __init__(self) -> None:
        self._seconds = dict.fromkeys(STAGES, 0.0)
        self._created, self._first, self._last, self._tiles = time.time(), math.inf, -math.inf, 0

    def add(self, result: TileResult) -> None:
        self._tiles += 1
        for span in result.spans:
            self._seconds[span.stage] += span.stop - span.start
            self._first, self._last = min(self._first, span.start), max(self._last, span.stop)

    def summary(self, lanes: int) -> dict[str, Any]:
        """`idle` is what the lanes had left between the first tile's start and the last one's end."""
        if not self._tiles:
            return {}
        steady = self._last - self._first
        idle = max(0.0, min(lanes, self._tiles) * steady - sum(self._seconds.values()))
        stages = {**self._seconds, "idle": idle}
        times = {"startup_seconds": max(0.0, self._first - self._created), "steady_seconds": steady}
        return {**times, "stages": stages, "bottleneck": max(stages, key=stages.__getitem__)}


class Trace:
    """Chrome's trace format, which Perfetto reads too. It is written as it comes, so it takes no memory."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._origin, self._lock = file, time.time(), threading.Lock()
        self._workers: dict[str, dict[int, int]] = {}
        about = json.dumps({"format": _TRACE_VERSION, "origin": self._origin})
        file.write(f'{{"displayTimeUnit": "ms", "otherData": {about}, "traceEvents": [')
        self._separator = "\n"

    def add(self, result: TileResult, input: Path) -> None:
        with self._lock:
            is_new, lanes = result.worker not in self._workers, self._workers.setdefault(result.worker, {})
            process = list(self._workers).index(result.worker) + 1
            if is_new:
                self._write(name="process_name", ph="M", pid=process, args={"name": result.worker})
            for span in result.spans:
                if span.lane not in lanes:
                    lanes[span.lane] = len(lanes) + 1
                    self._write(
                        name="thread_name", ph="M", pid=process, tid=len(lanes), args={"name": f"lane {len(lanes)}"}
                    )
                times = {"ts": round((span.start - self._origin) * 1e6), "dur": round((span.stop - span.start) * 1e6)}
                # A read may belong to any tile of the batch.
                about = {"input": input.name, **({} if span.stage == "read" else {"tile": result.record.number})}
                self._write(name=span.stage, ph="X", pid=process, tid=lanes[span.lane], **times, args=about)

    def _write(self, **event: Any) -> None:
        self._file.write(self._separator + json.dumps(event))
        self._separator = ",\n"


@contextlib.contextmanager
def open_trace(name: PathLike | None) -> Iterator[Trace | None]:
    if name is None:
        yield None
        return
    path = json_path("trace", name)
    with contextlib.ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(path.open("w", encoding="ascii"))
        except OSError as error:
            raise RequestError(f"cannot write the trace {path}: {first_line(error)}") from error
        stack.callback(file.write, "\n]}\n")
        yield Trace(file)
