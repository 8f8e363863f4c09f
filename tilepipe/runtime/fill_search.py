"""Finds the fill value that a draft leaves free."""

import itertools
from functools import partial
from pathlib import Path

from tilepipe.formats.layouts.fill import Draft, Fill, Usage
from tilepipe.planner.plan import Plan
from tilepipe.runtime.dispatch import as_graphs, dispatch
from tilepipe.runtime.executors import Executor


def find_fill(plan: Plan, draft: Draft, folder: Path, executor: Executor) -> Fill:
    usage, zarr_format = draft.unused, plan.layout.levels[0].zarr_format

    def add(more: Usage) -> None:
        nonlocal usage
        usage |= more

    def is_open(_: object) -> bool:
        return not (usage.taken.all() and (usage.has_missing or draft.layout.sentinel is None))

    tasks = (
        partial(draft.usage_in, folder, tile) for tile in itertools.takewhile(is_open, draft.layout.levels[0].tiles)
    )
    dispatch(executor, as_graphs("survey", tasks), plan.schedule.threads, plan.source.path, add)
    return draft.fill_for(usage, zarr_format)
