"""Sorts out what an earlier run left: the tiles that are still whole stay, and everything else goes."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from tilepipe.checkpoint.journal import JOURNAL, Journal, TileRecord
from tilepipe.formats.layouts.levels import Level
from tilepipe.runtime.phases import Phases
from tilepipe.storage.snapshots import snapshot
from tilepipe.storage.urls import Url


@snapshot(is_fresh=True)
def keep_whole_tiles(journal: Journal, known: Sequence[Level], phases: Phases) -> int:
    """Gives the number of recorded tiles that turn out to be damaged. Only those whose files have changed are read."""
    levels, folder, damaged = {level.number: level for level in known}, journal.folder, 0
    for number in journal.levels.keys() - levels.keys():
        del journal.levels[number]
    checks = []
    if isinstance(folder, Url):
        folder.tree()  # one listing then answers for every tile
    for number, records in journal.levels.items():
        level = levels[number]
        for record in list(records.values()):
            phases.executor.check()
            if record.number >= len(level.tiles):
                del records[record.number]
            elif level.stamp(folder, level.tiles.numbered(record.number)) != record.stamp:
                checks.append(partial(level.check, folder, record))

    def keep(verdict: tuple[TileRecord, bool]) -> None:
        nonlocal damaged
        record, is_whole = verdict
        if is_whole:
            journal.add(record)
        else:
            del journal.levels[record.level][record.number]
            damaged += record.level >= 0

    phases.run("check", checks, keep)
    _remove_unrecorded(journal, list(levels.values()))
    return damaged


def _remove_unrecorded(journal: Journal, levels: list[Level]) -> None:
    """Temporary files, and those of tiles that will be written again."""

    def is_recorded(key: str) -> bool:
        owners = ((level.number, array.tile_of(key)) for level in levels for array in level.arrays)
        return key.partition("/")[0] == JOURNAL or any(tile in journal.levels[level] for level, tile in owners)

    if isinstance(journal.folder, Url):
        journal.guard()
        journal.folder.delete(key for key in journal.folder.tree() if not is_recorded(key))
        return
    for parent, folders, names in os.walk(journal.folder, topdown=False):
        prefix = Path(parent).relative_to(journal.folder).parts
        for name in (name for name in names if not is_recorded("/".join((*prefix, name)))):
            Path(parent, name).unlink(missing_ok=True)
        for folder in (Path(parent, name) for name in folders):
            if next(folder.iterdir(), None) is None:
                folder.rmdir()
