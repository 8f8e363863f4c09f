"""The record of the tiles that an unfinished output holds.

A line is added for each tile after its files are on disk. Every line carries a hash of itself and of the job, so a torn
or foreign line counts for nothing and costs only its own tile.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import xxhash

from tilepipe.checkpoint.journal_lines import FileLines, SegmentLines
from tilepipe.storage.urls import Location, Url

JOURNAL = "tilepipe-journal.txt"
RECHUNKED_LEVEL = -1


class TileRecord(NamedTuple):
    """`number` is the tile's row-major place. `stamp` covers the sizes of its files, and their times or ETags."""

    level: int
    number: int
    checksum: str
    stamp: str
    lower: tuple["TileRecord", ...] = ()  # of the levels that were written with it


class Journal:
    def __init__(self, folder: Location, job: str, levels_at_hand: int = 0) -> None:
        """`folder` holds the journal and the tiles. A tile of a level at hand is made of just the one above it."""
        self.folder, self._job, self._levels_at_hand = folder, job, levels_at_hand
        self.levels: defaultdict[int, dict[int, TileRecord]] = defaultdict(dict)
        self._lines = SegmentLines(folder / JOURNAL) if isinstance(folder, Url) else FileLines(folder / JOURNAL)
        self.guard: Callable[[], None] = lambda: None  # raises once another run has taken over
        for line in self._lines.read().decode("ascii", "replace").split("\n"):
            text, _, seal = line.rpartition(" ")
            if seal == self._seal(text):
                level, number, checksum, stamp = text.split()
                self._keep(TileRecord(int(level), int(number), checksum, stamp))

    def add(self, record: TileRecord) -> None:
        self.guard()
        records = [record._replace(lower=()), *record.lower]
        texts = [f"{each.level} {each.number} {each.checksum} {each.stamp}" for each in records]
        # The break comes first, so that a torn line before this one cannot spoil it.
        self._lines.append("".join(f"\n{text} {self._seal(text)}" for text in texts).encode())
        for each in records:
            self._keep(each)

    def flush(self) -> None:
        self._lines.flush()

    def forget(self) -> None:
        self.guard()
        self._lines.clear()
        self.levels.clear()

    def _keep(self, record: TileRecord) -> None:
        before = self.levels[record.level].get(record.number)
        if record.level >= 0 and (before is None or before.checksum != record.checksum):
            # The lower levels were made from other pixels.
            for level in [level for level in self.levels if level > record.level]:
                if level <= self._levels_at_hand:
                    self.levels[level].pop(record.number, None)
                else:
                    self.levels[level].clear()
        self.levels[record.level][record.number] = record

    def _seal(self, text: str) -> str:
        return xxhash.xxh3_64_hexdigest(f"{self._job} {text}".encode())
