"""A job's plan: every decision and every refusal, made before anything is written."""

import contextlib
import math
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from tilepipe.backends.choice import check_compiles, check_runs_on
from tilepipe.checkpoint.run_folder import Progress, TileGrid
from tilepipe.errors import RequestError
from tilepipe.formats import result_metadata
from tilepipe.formats.layouts.documents import losses
from tilepipe.formats.layouts.fill import Draft, Fill, with_fill
from tilepipe.formats.layouts.layout import Layout
from tilepipe.formats.layouts.levels import Level
from tilepipe.formats.layouts.rechunked_copy import Rechunking
from tilepipe.formats.out_nodata import OutNodata
from tilepipe.formats.sinks.sink import nearest_folder
from tilepipe.formats.sinks.tiff.losses import tiff_losses
from tilepipe.formats.source import Source
from tilepipe.geometry.axes import WindowAxes
from tilepipe.geometry.regions import Grid, Region, Shape, ceil_div, format_bytes, format_shape
from tilepipe.graph.graph import Graph
from tilepipe.graph.ops import Filter, Function, Op
from tilepipe.planner import tiff_choice
from tilepipe.planner.codecs import Codecs, codec_choices
from tilepipe.planner.division import Division, divide
from tilepipe.planner.job import Job
from tilepipe.planner.memory import DEVICE_SHARE, Projection, Schedule, idle_bytes
from tilepipe.planner.memory_fit import fit_memory
from tilepipe.planner.plan_text import notes_on_calls, plan_text
from tilepipe.planner.rechunking import plan_copies
from tilepipe.planner.reduction_passes import ReductionPass, plan_reductions
from tilepipe.planner.resources import Resources
from tilepipe.storage.urls import Location

_LEAST_VALUES_A_SECOND = {"cpu": 2e7, "cuda": 1e9}
_TASKS_A_THREAD, _MOST_TILES_A_TASK = 8, 8
_FUNCTION_VALUES = 10_000
_OTHER_FORMATS = (".png", ".jpg", ".jpeg", ".jp2", ".nc", ".h5", ".img", ".asc", ".vrt", ".btf")


@dataclass(frozen=True)
class Target:
    """An output of a plan. Along the axes that it `follows`, its tiles are the plan's; along any other it has one."""

    path: Location
    key: str
    region: Region
    follows: tuple[bool, ...]
    out_nodata: OutNodata | None
    layout: Layout  # with a draft, its fill value and its type are still open
    draft: Draft | None
    grid: TileGrid
    tiles_done: int  # by earlier runs
    counts_missing: bool

    @property
    def tile_layout(self) -> Layout:
        """Where the filtered tiles go."""
        return self.layout if self.draft is None else self.draft.layout

    def is_written_by(self, index: Shape) -> bool:
        """Of the plan's tiles, which then has that index among this output's too."""
        return all(follows or not place for follows, place in zip(self.follows, index, strict=True))

    def part_of(self, tile: Region) -> Region:
        """What a region of the plan's gives of the result."""
        for axis in (axis for axis, follows in enumerate(self.follows) if not follows):
            tile = tile.along(axis, self.region.start[axis], self.region.stop[axis])
        return tile


@dataclass(frozen=True)
class Plan:
    """See `Division` for `graph`, `sources` and `lead`."""

    source: Source  # the input
    graph: Graph
    sources: Mapping[str, Source]
    lead: str | None
    region: Region  # the tiles count from its corner
    targets: tuple[Target, ...]
    axes: WindowAxes
    reductions: tuple[ReductionPass, ...]
    copies: Mapping[str, Rechunking]  # of images, by the keys that read them
    schedule: Schedule
    resources: Resources
    codecs: Codecs
    memory: Projection
    notes: tuple[str, ...]
    text: str = ""

    @property
    def pixels(self) -> int:
        return self.region.size

    @property
    def tiles_a_task(self) -> int:
        """Of those that read their own halos. A wide cluster would wait for its scheduler if each were a task."""
        most = len(self.schedule.tiles) // (_TASKS_A_THREAD * self.schedule.threads)
        return max(1, min(most, _MOST_TILES_A_TASK)) if self.resources.is_wide else 1

    @cached_property
    def stores(self) -> Mapping[str, Rechunking]:
        """Of the reductions' results."""
        return {key: store for each in self.reductions for key, store in each.stores.items()}

    @property
    def most_tile_seconds(self) -> float:
        """If every step looped over its whole window, slowly."""
        tasks = [
            (self.graph, self.schedule.block_pixels),
            *((each.graph, each.pixels // len(each.tiles)) for each in self.reductions),
        ]
        values = self.tiles_a_task * max(
            pixels * sum(map(_values_a_pixel, graph.ops.values())) for graph, pixels in tasks
        )
        # The threads of a process take turns at a function in Python.
        calls = sum(each.python_seconds for graph, _ in tasks for each in graph.calls) * self.resources.threads
        return values / _LEAST_VALUES_A_SECOND[self.resources.backend] + 4 * calls * max(each for _, each in tasks)

    def levels_of(self, number: int) -> list[Level]:
        """All that the journal of that output tells of."""
        layout, staged = self.targets[number].tile_layout, (*self.copies.values(), *self.stores.values())
        return [*(each.level for each in staged if each.owner == number), *map(layout.level, range(len(layout.levels)))]

    def __str__(self) -> str:
        return self.text


class ApartError(Exception):
    """These jobs cannot share their tiles."""


def make_plan(
    jobs: Sequence[Job], choices: Sequence[Resources], earlier: Sequence[Progress | None] = (), *, images: int = 1
) -> Plan:
    """On the first of `choices` that the jobs fit. It adopts `earlier` runs' grids. `images` share the workers."""
    earlier = earlier or [None] * len(jobs)
    if len({job.axis_names for job in jobs}) > 1:
        raise ApartError
    for job, progress in zip(jobs, earlier, strict=True):
        # What a release has begun or made is not refused afterwards.
        for op in (op for op in job.graph.ops.values() if op.collapse and progress is None):
            raise RequestError(op.collapse)
    division = divide(jobs, earlier)
    *better, last = (
        (offered, resources, codecs)
        for offered in choices
        for codecs in codec_choices(division, offered.backend, offered.cores_a_gpu, images)
        for resources in (offered.for_device_codecs() if codecs.decode == codecs.encode == "device" else [offered])
    )
    for each in better:
        with contextlib.suppress(RequestError):
            return _plan_on(division, *each, earlier, images)
    return _plan_on(division, *last, earlier, images)


def _plan_on(
    division: Division,
    offered: Resources,
    resources: Resources,
    codecs: Codecs,
    earlier: Sequence[Progress | None],
    images: int,
) -> Plan:
    """`resources` are those `offered`, as suited to the codecs."""
    jobs, options = division.jobs, division.jobs[0].options
    tiler = replace(division.tiler, pixel_seconds=sum(each.seconds for each in division.graph.calls))
    for op in division.whole.ops.values():
        check_runs_on(resources.backend, resources.reason, op)
        if options.dry_run and resources.device is not None and isinstance(op, Filter):
            with contextlib.suppress(ImportError):  # the client of a cluster needs no CUDA
                check_compiles(op.step, resources.device)
    frees = [_free_bytes(job.output.path) for job in jobs]
    batch = (options.batch or (1 if resources.is_wide else None)) if division.lead else 1
    grids = [each and each.grid for each in earlier]
    if not any(grids):
        schedules = tiler.schedules(options.tile, batch, resources, images, on_device=codecs.use_device)
        is_asked = options.tile or options.chunk or options.batch
        remedy = "use a smaller --tile or --batch, or another --chunk" if is_asked else ""
    elif (tile := division.tile_from(grids)) is not None:
        schedules, begun = (
            tiler.schedules_on(tile, batch, resources),
            next(job for job, grid in zip(jobs, grids, strict=True) if grid),
        )
        remedy = f"delete {begun.output.path}, which was begun in tiles of {format_shape(tile)}"
    else:
        raise ApartError
    size = tiler.region.size * division.source.dtype.itemsize + sum(
        job.pixels * job.result.dtype.itemsize for job in jobs
    )
    may_rechunk = size < min(frees)
    schedule, rechunking, memory = fit_memory(
        schedules, division, resources, codecs, may_rechunk=may_rechunk, remedy=remedy
    )
    if rechunking is not None and codecs.decode == "device":
        on_host = codecs._replace(decode="host", reason="the input is rechunked first")
        return _plan_on(division, offered, offered, on_host, earlier, images)
    copies, read_notes = plan_copies(division, schedule, resources, rechunking, may_rechunk=may_rechunk)
    reductions, memory = _with_reductions(division, resources, memory)
    staged = [*copies.values(), *(store for each in reductions for store in each.stores.values())]
    targets, notes, sizes = [], list[str](), []
    for number, (job, progress, free) in enumerate(zip(jobs, earlier, frees, strict=True)):
        targets.append(target := _target(division, job, schedule, progress))
        sizes.append(_disk_bytes(target.layout, [each for each in staged if each.owner == number]))
        lost = (tiff_losses if job.choice.tiff_tile else losses)(target.layout, job.metadata)
        notes += *job.notes, *lost, *_check_storage(target, sizes[-1], free)
    made = tuple(targets), tiler.axes, reductions, copies, schedule, resources, codecs, memory
    told = tuple(dict.fromkeys([*notes, *read_notes, *notes_on_calls(division, resources)]))
    plan = Plan(jobs[0].source, division.graph, division.sources, division.lead, tiler.region, *made, told)
    outputs = [(each.path, each.layout, each.out_nodata, size) for each, size in zip(targets, sizes, strict=True)]
    done = min(each.tiles_done for each in targets)
    return replace(plan, text=plan_text(division, reductions, schedule, done, resources, codecs, memory, outputs, told))


def _free_bytes(output: Location) -> int:
    return shutil.disk_usage(nearest_folder(output)).free if isinstance(output, Path) else sys.maxsize


def _with_reductions(
    division: Division, resources: Resources, memory: Projection
) -> tuple[tuple[ReductionPass, ...], Projection]:
    idle, threads = idle_bytes(resources), ceil_div(resources.threads, resources.machines)
    room, streams = (resources.memory_limit - idle) // threads, ceil_div(resources.threads, resources.gpus)
    if resources.device is not None:
        room = min(room, int(DEVICE_SHARE * resources.device.memory_bytes) // streams)
    reductions = tuple(plan_reductions(division, room))
    most = max((each.thread_bytes for each in reductions), default=0)
    on_device = max(memory.device, most * streams * (resources.device is not None))
    return reductions, memory._replace(host=max(memory.host, idle + most * threads), device=on_device)


def _target(division: Division, job: Job, schedule: Schedule, earlier: Progress | None) -> Target:
    (tile, chunk), (dtype, missing) = division.grid_of(job, schedule.tiles.tile_shape), job.result
    tiles, is_asked = Grid(job.region.shape, tile), job.tiler.asked_chunk is not None
    grid = earlier.grid if earlier else job.choice.tile_grid(tiles, chunk, is_chunk_asked=is_asked)
    is_categorical = job.result.true_type.kind == "b" or result_metadata.holds_classes(
        job.metadata, job.output.work["steps"]
    )
    layout = job.choice.layout(tiles, grid, dtype, missing, is_categorical)
    if job.choice.tiff_tile:
        tiff_choice.check_fits(layout)
    draft = Draft.of(layout) if job.choice.seeks_fill else None
    if draft is not None:
        layout = with_fill(layout, Fill(None, draft.true_type.name, False))
    fills = any(op.missing.holes == "fill" for op in job.graph.of_kind(Filter).values())
    place = job.output.path, job.key, job.region, tuple(division.followed_by(job))
    return Target(*place, job.out_nodata, layout, draft, grid, earlier.tiles_done if earlier else 0, fills)


def _values_a_pixel(op: Op) -> int:
    """A user's function may be a neural network."""
    return op.step.window.count if isinstance(op, Filter) else _FUNCTION_VALUES if isinstance(op, Function) else 1


def _disk_bytes(layout: Layout, staged: Sequence[Rechunking] = ()) -> int:
    size = sum(math.prod(array.shape) * (array.dtype.itemsize + layout.has_mask) for array in layout.levels)
    size *= 1 + layout.levels[0].is_tiff  # its tiles are there twice, during the join
    return size + sum(math.prod(each.array.shape) * each.array.dtype.itemsize for each in staged)


def _check_storage(target: Target, size: int, free: int) -> list[str]:
    """Refuses what cannot be stored, and gives notes on what may not fit."""
    output, layout, draft = target.path, target.layout, target.draft
    array, notes = layout.levels[0], []
    stored = _disk_bytes(layout) // (1 + array.is_tiff) * target.tiles_done // len(layout.tiles)
    size -= stored
    if not array.is_tiff and output.suffix.lower() in _OTHER_FORMATS:
        notes.append("the output is a Zarr store, whatever its name says; end that in .tif for a TIFF")
    if draft is not None:
        size += _disk_bytes(draft.layout)
        notes.append(
            f"GDAL hides the pixels that have the fill value, so that will be one which the result does not use; "
            f"if it uses all, {array.dtype} is widened"
        )
    if math.prod(array.chunk) * array.dtype.itemsize >= 2**31:
        raise RequestError(
            f"chunks of {format_shape(array.chunk)} pass the codecs' limit of 2 GB; give a smaller --chunk"
        )
    if array.codec.name == "none" and (needed := _disk_bytes(layout) - stored) > free:
        raise RequestError(
            f"{output} would take {format_bytes(needed)} uncompressed, but {format_bytes(free)} is free; compress it"
        )
    if size > free:
        notes.append(f"the output may not fit: {format_bytes(size)} before compression, {format_bytes(free)} free")
    return notes
