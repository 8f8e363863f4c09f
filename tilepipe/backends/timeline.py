"""When each stage of a tile began and ended."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

# In a tile's order. `copy` joins a tile and its halo, and on a GPU takes it into pinned memory.
# `decode` and `encode` are the device's, with their copies; the host's are part of `read` and `write`.
STAGES = ("read", "decode", "copy", "upload", "kernel", "download", "encode", "write")

_threads = threading.local()


class Span(NamedTuple):
    """In seconds of the wall clock, which is all that machines have in common. `thread` is the native id."""

    stage: str
    thread: int
    start: float
    stop: float


@contextlib.contextmanager
def recording() -> Iterator[list[Span]]:
    """Of this thread."""
    spans = _threads.spans = list[Span]()
    try:
        yield spans
    finally:
        _threads.spans = None


def is_recording() -> bool:
    return getattr(_threads, "spans", None) is not None


def add_span(stage: str, start: float, stop: float) -> None:
    if is_recording():
        _threads.spans.append(Span(stage, threading.get_native_id(), start, stop))


@contextlib.contextmanager
def timed(stage: str) -> Iterator[None]:
    """But for the time of the stages that are recorded within it."""
    start, known = time.time(), len(_threads.spans) if is_recording() else 0
    yield
    if is_recording():
        inner, _threads.spans[known:] = _threads.spans[known:], []
        for span in inner:
            add_span(stage, start, span.start)
            _threads.spans.append(span)
            start = span.stop
        add_span(stage, start, time.time())
