"""Keeps a TIFF of several images open while each is taken in turn. Opening it takes time in proportion to them all."""

import contextlib
import threading
from collections.abc import Hashable, Iterator
from typing import Any

from tilepipe.storage.paths import Stamp
from tilepipe.storage.store import Status
from tilepipe.storage.urls import Location

_MOST_KEPT = 2  # an input and an output
_lock = threading.Lock()
_keepers: list[object] = []
_kept: dict[Hashable, tuple[Any, contextlib.ExitStack]] = {}


@contextlib.contextmanager
def keeping_open() -> Iterator[None]:
    _keepers.append(keeper := object())
    try:
        yield
    finally:
        with _lock:
            _keepers.remove(keeper)
            _close_down_to(_MOST_KEPT * bool(_keepers))


def take(key: Hashable, stack: contextlib.ExitStack) -> Any:
    """For one thread, whose `stack` then closes it. None if there is none, or its files have changed."""
    with _lock:
        file, closing = _kept.pop(key, (None, contextlib.ExitStack()))
    stack.enter_context(closing)
    return file if file is not None and all(stamp_of(name) == each for name, each in file.stamps.items()) else None


def put(key: Hashable, file: Any, stack: contextlib.ExitStack) -> None:
    with _lock:
        if _keepers and key not in _kept and file.stamps:
            _kept[key] = file, stack.pop_all()
            _close_down_to(_MOST_KEPT)


def stamp_of(path: Location) -> Stamp:
    status = path.stat()
    return (status.st_size, status.tag) if isinstance(status, Status) else (status.st_ino, status.st_ctime_ns)


def _close_down_to(count: int) -> None:
    while len(_kept) > count:
        _kept.pop(next(iter(_kept)))[1].close()
