"""Finds the fill value that a draft leaves free."""

import itertools
from functools import partial

from tilepipe.formats.layouts.fill import Draft, Fill, Usage
from tilepipe.runtime.phases import Phases
from tilepipe.storage.urls import Location


def find_fill(draft: Draft, zarr_format: int | None, folder: Location, phases: Phases) -> Fill:
    usage = draft.unused

    def add(more: Usage) -> None:
        nonlocal usage
        usage |= more

    def is_open(_: object) -> bool:
        return not (usage.taken.all() and (usage.has_missing or draft.layout.sentinel is None))

    tasks = (
        partial(draft.usage_in, folder, tile) for tile in itertools.takewhile(is_open, draft.layout.levels[0].tiles)
    )
    phases.run("survey", tasks, add)
    return draft.fill_for(usage, zarr_format)
