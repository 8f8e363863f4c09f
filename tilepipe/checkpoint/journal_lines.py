"""Where a journal's lines are kept: in a file that grows, or in a bucket as objects that never change."""

import contextlib
import os
import threading
import time
from pathlib import Path

from tilepipe.errors import InputChangedError, StoreError
from tilepipe.storage.atomic_files import remove_tree
from tilepipe.storage.ranges import fetch_once
from tilepipe.storage.retries import retried
from tilepipe.storage.snapshots import snapshot
from tilepipe.storage.urls import Url

# A power cut loses the lines of about this long. In a bucket, so does a killed process.
SYNC_SECONDS = 1.0
_MOST_SEGMENTS = 64


class FileLines:
    def __init__(self, path: Path) -> None:
        self._path, self._synced = path, time.monotonic()

    def read(self) -> bytes:
        with contextlib.suppress(FileNotFoundError):
            return retried(self._path.read_bytes)
        return b""

    def append(self, lines: bytes) -> None:
        is_due = time.monotonic() - self._synced >= SYNC_SECONDS

        def append() -> None:
            with self._path.open("ab") as file:
                file.write(lines)
                if is_due:
                    file.flush()
                    os.fsync(file.fileno())

        retried(append)
        if is_due:
            self._synced = time.monotonic()

    def flush(self) -> None:
        """The system has them already."""

    def clear(self) -> None:
        self._path.unlink(missing_ok=True)


class SegmentLines:
    """No tile waits for the server: a thread stores the lines that have gathered."""

    def __init__(self, folder: Url) -> None:
        self._folder, self._count, self._token = folder, 0, os.urandom(4).hex()
        self._waiting: list[bytes] = []
        self._timer: threading.Timer | None = None
        self._lock, self._writing = threading.Lock(), threading.Lock()
        self._merged: tuple[bytes, list[str]] = b"", []

    @snapshot()
    def read(self) -> bytes:
        names = [name for name in self._folder.tree() if name[:10].isdecimal()]
        pins = ((self._folder / name).pinned() for name in names)
        try:
            lines = b"".join(fetch_once([(each, 0, each.size) for each in pins]))
        except InputChangedError:
            return b""  # the run that holds the output has just removed them
        self._count = max((int(name[:10]) for name in names), default=0)
        # The next one stands for them all, so that a rerun need not fetch a long run's thousands again.
        self._merged = (lines, names) if len(names) > _MOST_SEGMENTS else (b"", [])
        return lines

    def append(self, lines: bytes) -> None:
        with self._lock:
            self._waiting.append(lines)
            if self._timer is None:
                self._timer = threading.Timer(SYNC_SECONDS, self._flush_quietly)
                self._timer.daemon = True
                self._timer.start()

    def flush(self) -> None:
        with self._writing:
            if waiting := self._take():
                self._count, (earlier, names) = self._count + 1, self._merged
                try:
                    (self._folder / f"{self._count:010}-{self._token}").write_bytes(b"".join([earlier, *waiting]))
                except StoreError:
                    with self._lock:
                        self._waiting[:0] = waiting
                    raise
                self._merged = b"", []
                self._folder.delete(names)

    def clear(self) -> None:
        with self._writing:
            self._take()
            self._merged = b"", []
            remove_tree(self._folder)

    def _take(self) -> list[bytes]:
        with self._lock:
            if self._timer is not None:
                self._timer.cancel()
            waiting, self._waiting, self._timer = self._waiting, [], None
        return waiting

    def _flush_quietly(self) -> None:
        with contextlib.suppress(StoreError):  # the tiles' own writes will tell
            self.flush()
