"""The record of the tiles that an unfinished output holds.

A line is added for each tile after its files are on disk. Every line carries a hash of itself and of the job, so a torn
or foreign line counts for nothing and costs only its own tile.
"""

import contextlib
import os
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import xxhash

from tilepipe.storage.retries import retried

JOURNAL = "tilepipe-journal.txt"
# A killed process loses no line. A power cut loses those of about this long.
_SYNC_SECONDS = 1.0
RECHUNKED_LEVEL = -1


class TileRecord(NamedTuple):
    """`number` is the tile's row-major place. `stamp` covers the sizes and modification times of its files."""

    level: int
    number: int
    checksum: str
    stamp: str


class Journal:
    def __init__(self, folder: Path, job: str) -> None:
        """`folder` holds the journal and the tiles."""
        self.folder, self._job = folder, job
        self.levels: defaultdict[int, dict[int, TileRecord]] = defaultdict(dict)
        self._synced = time.monotonic()
        with contextlib.suppress(FileNotFoundError):
            for line in retried((folder / JOURNAL).read_bytes).decode("ascii", "replace").split("\n"):
                text, _, seal = line.rpartition(" ")
                if seal == self._seal(text):
                    level, number, checksum, stamp = text.split()
                    self._keep(TileRecord(int(level), int(number), checksum, stamp))

    def add(self, record: TileRecord) -> None:
        text = " ".join(map(str, record))
        is_due = time.monotonic() - self._synced >= _SYNC_SECONDS

        def append() -> None:
            with (self.folder / JOURNAL).open("ab") as file:
                # The break comes first, so that a torn line before this one cannot spoil it.
                file.write(f"\n{text} {self._seal(text)}".encode())
                if is_due:
                    file.flush()
                    os.fsync(file.fileno())

        retried(append)
        self._keep(record)
        if is_due:
            self._synced = time.monotonic()

    def forget(self) -> None:
        (self.folder / JOURNAL).unlink(missing_ok=True)
        self.levels.clear()

    def _keep(self, record: TileRecord) -> None:
        before = self.levels[record.level].get(record.number)
        if record.level != RECHUNKED_LEVEL and (before is None or before.checksum != record.checksum):
            # The lower levels were made from other pixels.
            for level in [level for level in self.levels if level > record.level]:
                self.levels[level].clear()
        self.levels[record.level][record.number] = record

    def _seal(self, text: str) -> str:
        return xxhash.xxh3_64_hexdigest(f"{self._job} {text}".encode())
