"""What a tile's task computes, wherever its pixels are decoded and encoded."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from tilepipe.backends.base import Backend
from tilepipe.backends.evaluation import Block, Casts, Evaluation
from tilepipe.backends.timeline import timed
from tilepipe.checkpoint.journal import TileRecord
from tilepipe.geometry.edges import Reader, read_extended
from tilepipe.geometry.regions import Region, Shape
from tilepipe.planner.plan import Plan, Target
from tilepipe.storage.retries import retried
from tilepipe.storage.urls import Location

# The run folder of each output.
Folders = Sequence[Location]


@dataclass
class Written:
    """Of one tile. `records` and `missing` are by the outputs' numbers."""

    records: dict[int, TileRecord] = field(default_factory=dict)
    casts: Casts = field(default_factory=Casts)
    missing: dict[int, int] = field(default_factory=dict)


def tile_in_input(plan: Plan, index: Shape) -> Region:
    return plan.schedule.tiles.region(index).shifted(plan.region.start)


def reader_of(plan: Plan, folders: Folders, key: str, *, is_for_tiles: bool = True) -> Reader:
    """An image's copy holds only what the tiles need."""
    if (staged := plan.stores.get(key) or (plan.copies.get(key) if is_for_tiles else None)) is not None:
        return partial(staged.read, folders[staged.owner])
    return plan.sources[key].read


def fetched(backend: Backend, read: Reader, shape: Shape, dtype: np.dtype[Any], region: Region) -> Block:
    with timed("read"):
        pixels = retried(partial(read_extended, read, shape, region, "wrap", dtype.type(0)))
    return Block(backend.from_host(pixels), region)


def computed(
    plan: Plan, folders: Folders, backend: Backend, lead: Any, tile: Region, outputs: Sequence[int], casts: Casts
) -> list[Any]:
    """For each of these outputs. `lead` is the block of the tile and its halo, in the back end's memory."""
    held = tile.grow(plan.schedule.halo, plan.schedule.halo)
    assert lead is None or lead.shape == held.shape, f"the tile at {tile.start} was handed a block of {lead.shape}"

    def fetch(key: str, region: Region) -> Block:
        if key == plan.lead and region.intersect(held) == region:
            return Block(lead, held, plan.graph.reading(key))
        op = plan.graph.ops[key]
        return fetched(backend, reader_of(plan, folders, key), op.shape, op.pixels.dtype, region)

    targets = [plan.targets[number] for number in outputs]
    results = Evaluation(backend, plan.graph, fetch, tile, plan.region.start, casts).results(
        {each.key: each.part_of(tile) for each in targets}
    )
    return [results[each.key] for each in targets]


def marked(plan: Plan, number: int, pixels: Any, tile: Region, written: Written) -> Any:
    """As that output stores them."""
    target: Target = plan.targets[number]
    if target.counts_missing:
        nodata, count = plan.graph.ops[target.key].pixels.missing.nodata, 0
        count += int(np.count_nonzero(pixels != pixels)) if pixels.dtype.kind == "f" else 0
        count += int(np.count_nonzero(pixels == nodata)) if nodata is not None else 0
        written.missing[number] = count
    return pixels if target.out_nodata is None else target.out_nodata.marked(pixels, target.part_of(tile))
