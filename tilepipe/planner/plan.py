"""A job's plan: every decision and every refusal, made before anything is written."""

import contextlib
import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tilepipe.backends.choice import algorithm_for, check_runs_on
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
from tilepipe.geometry.axis_names import Names
from tilepipe.geometry.regions import Region, format_bytes, format_shape
from tilepipe.ops.chain import Step, pixels_after
from tilepipe.ops.missing import MissingPolicy
from tilepipe.planner import tiff_choice
from tilepipe.planner.codecs import Codecs, codec_choices
from tilepipe.planner.job import Job
from tilepipe.planner.memory import Projection, Schedule
from tilepipe.planner.memory_fit import fit_memory
from tilepipe.planner.rechunking import MOST_DECODES, decodes_of_a_chunk
from tilepipe.planner.resources import Resources

_LEAST_VALUES_A_SECOND = {"cpu": 2e7, "cuda": 1e9}
_OTHER_FORMATS = (".png", ".jpg", ".jpeg", ".jp2", ".nc", ".h5", ".img", ".asc", ".vrt", ".btf")


@dataclass(frozen=True)
class Plan:
    source: Source
    region: Region  # of the input. The tiles count from its corner.
    output: Path
    steps: tuple[Step, ...]
    missing: MissingPolicy
    out_nodata: OutNodata | None
    axes: WindowAxes
    axis_names: Names  # the input's
    layout: Layout  # with a draft, its fill value and its type are still open
    draft: Draft | None
    grid: TileGrid
    tiles_done: int  # by earlier runs
    rechunking: Rechunking | None
    schedule: Schedule
    resources: Resources
    codecs: Codecs
    algorithms: tuple[str, ...]
    memory: Projection
    notes: tuple[str, ...]

    @property
    def pixels(self) -> int:
        return self.region.size

    @property
    def most_tile_seconds(self) -> float:
        """If every step looped over its whole window, slowly."""
        values = self.schedule.block_pixels * sum(step.window.count for step in self.steps)
        return values / _LEAST_VALUES_A_SECOND[self.resources.backend]

    @property
    def tile_layout(self) -> Layout:
        """Where the filtered tiles go."""
        return self.layout if self.draft is None else self.draft.layout

    @property
    def levels(self) -> list[Level]:
        """All that the journal tells of."""
        rechunked = [] if self.rechunking is None else [self.rechunking.level]
        return [*rechunked, *map(self.tile_layout.level, range(len(self.tile_layout.levels)))]

    def __str__(self) -> str:
        source, schedule, resources = self.source, self.schedule, self.resources
        nodata = [] if self.missing.nodata is None or math.isnan(self.missing.nodata) else [str(self.missing.nodata)]
        absent = " and ".join(["NaN"] * (source.dtype.kind == "f") + nodata)
        absent = absent if self.missing.masked_type is None else "the masked pixels"
        array, dtype = self.layout.levels[0], self.missing.true_type(source.dtype)
        if array.is_tiff:
            kind = {"array": "a plain TIFF", "ome": "OME-TIFF", "geo": "a cloud-optimized GeoTIFF"}
            stored = ["TIFF", f"tiles of {format_shape([array.chunk[axis] for axis in self.layout.arrangement.yx])}"]
        else:
            ome = f"OME-Zarr 0.{4 if array.zarr_format == 2 else 5}"
            kind = {"array": "a bare array", "ome": ome, "geo": "a georeferenced group"}
            shards = ["a shard a tile"] * array.is_sharded
            stored = [f"Zarr v{array.zarr_format}", *shards, f"chunks of {format_shape(array.chunk)}"]
        stored.append("uncompressed" if array.codec.name == "none" else str(array.codec))
        levels = f", {len(self.layout.levels)} levels" * (len(self.layout.levels) > 1)
        done = f"; {self.tiles_done:,} are done" * bool(self.tiles_done)
        host, pinned, device = map(format_bytes, self.memory)
        on_gpus = f", {pinned} of it pinned; {device} on each GPU" * (resources.device is not None)
        rows = [
            ("input", f"{source.path} ({source.storage})"),
            ("image", f"{format_shape(source.shape)} ({', '.join(self.axis_names)}), {dtype}"),
            *[("region", f"{self.region}: {format_shape(self.region.shape)}")] * (self.region.shape != source.shape),
            *(("step", f"{step}; by {algorithm}") for step, algorithm in zip(self.steps, self.algorithms, strict=True)),
            ("missing", f"{absent}; holes: {self.missing.holes}" if absent else "none"),
            *([] if self.out_nodata is None else [("nodata", f"{self.out_nodata.value} in the output")]),
            ("tiles", f"{len(schedule.tiles):,} of {format_shape(schedule.tiles.tile_shape)}{done}"),
            ("halo", format_shape(schedule.halo)),
            ("batches", f"of {format_shape(schedule.batch)} tiles"),
            ("back end", f"{resources.backend} ({resources.reason})"),
            ("workers", str(resources)),
            *[("codecs", str(self.codecs))] * (resources.device is not None),
            ("memory", f"up to {host} of {format_bytes(resources.memory_limit)} allowed{on_gpus}"),
            ("output", f"{self.output} ({', '.join(stored)})"),
            ("layout", f"{kind[self.layout.name]} ({', '.join(array.axis_names)}), {array.dtype}{levels}"),
            ("disk", f"{format_bytes(_disk_bytes(self.layout, self.rechunking))} before compression"),
            *(("note", note) for note in self.notes),
        ]
        return "\n".join(f"{label:<9} {text}" for label, text in rows)


def make_plan(job: Job, choices: Sequence[Resources], earlier: Progress | None = None, *, jobs: int = 1) -> Plan:
    """On the first of `choices` that the job fits. It adopts an `earlier` run's grid. `jobs` share the workers."""
    *better, last = (
        (each, codecs) for each in choices for codecs in codec_choices(job, each.backend, each.cores_a_gpu, jobs)
    )
    for resources, codecs in better:
        with contextlib.suppress(RequestError):
            return _plan_on(job, resources, codecs, earlier, jobs)
    return _plan_on(job, *last, earlier, jobs)


def _plan_on(job: Job, offered: Resources, codecs: Codecs, earlier: Progress | None, jobs: int) -> Plan:
    resources = offered.for_device_codecs() if codecs.decode == codecs.encode == "device" else offered
    source, steps, options, tiler, output = job.source, job.steps, job.options, job.tiler, job.output.path
    for step in steps:
        check_runs_on(resources.backend, resources.reason, step)
    # What each step is given, and then what the last one gives.
    pixels = [pixels_after(steps[:done], source.dtype, job.missing) for done in range(len(steps) + 1)]
    dtype, result_missing = job.result
    free, batch = shutil.disk_usage(nearest_folder(output)).free, options.batch
    if earlier is None:
        schedules = tiler.schedules(options.tile, batch, resources, jobs, on_device=codecs.use_device)
        remedy = "use a smaller --tile or --batch, or another --chunk" if options.tile or options.chunk or batch else ""
    else:
        schedules = tiler.schedules_on(earlier.grid.tile, batch, resources)
        remedy = f"delete {output}, which was begun in tiles of {format_shape(earlier.grid.tile)}"
    schedule, rechunking, memory = fit_memory(
        schedules,
        source,
        tiler,
        [(step, pixels[done][0]) for done, step in enumerate(steps)],
        pixels[-1][0],
        resources,
        codecs,
        job.choice.codec,
        may_rechunk=job.pixels * (source.dtype.itemsize + dtype.itemsize) < free,
        remedy=remedy,
        has_pyramid=job.choice.level_count > 1,
    )
    if rechunking is not None and codecs.decode == "device":
        on_host = codecs._replace(decode="host", reason="the input is rechunked first")
        return _plan_on(job, offered, on_host, earlier, jobs)
    chunk, is_asked = tiler.chunk(schedule.tiles.tile_shape), tiler.asked_chunk is not None
    grid = earlier.grid if earlier else job.choice.tile_grid(schedule.tiles, chunk, is_chunk_asked=is_asked)
    is_bool = result_missing.true_type(dtype).kind == "b"
    is_categorical = is_bool or result_metadata.holds_classes(job.metadata, job.output.work["steps"])
    layout = job.choice.layout(schedule.tiles, grid, dtype, result_missing, is_categorical)
    if job.choice.tiff_tile:
        tiff_choice.check_fits(layout)
    draft = Draft.of(layout) if job.choice.seeks_fill else None
    if draft is not None:
        layout = with_fill(layout, Fill(None, draft.true_type.name, False))
    tiles_done = earlier.tiles_done if earlier else 0
    storage_notes = _check_storage(job, output, layout, draft, schedule, rechunking, free, tiles_done)
    return Plan(
        source=source,
        region=job.region,
        output=output,
        steps=steps,
        missing=job.missing,
        out_nodata=job.out_nodata,
        axes=tiler.axes,
        axis_names=job.axis_names,
        layout=layout,
        draft=draft,
        grid=grid,
        tiles_done=tiles_done,
        rechunking=rechunking,
        schedule=schedule,
        resources=resources,
        codecs=codecs,
        algorithms=tuple(algorithm_for(step, *pixels[done], resources.device) for done, step in enumerate(steps)),
        memory=memory,
        notes=(*job.notes, *(tiff_losses if job.choice.tiff_tile else losses)(layout, job.metadata), *storage_notes),
    )


def _disk_bytes(layout: Layout, rechunking: Rechunking | None) -> int:
    size = sum(math.prod(array.shape) * (array.dtype.itemsize + layout.has_mask) for array in layout.levels)
    size *= 1 + layout.levels[0].is_tiff  # its tiles are there twice, during the join
    return size + (0 if rechunking is None else math.prod(rechunking.array.shape) * rechunking.array.dtype.itemsize)


def _check_storage(
    job: Job,
    output: Path,
    layout: Layout,
    draft: Draft | None,
    schedule: Schedule,
    rechunking: Rechunking | None,
    free: int,
    done: int,
) -> list[str]:
    """Refuses what cannot be stored, and gives notes on what may be slow or may not fit."""
    array, notes = layout.levels[0], []
    stored = _disk_bytes(layout, None) // (1 + array.is_tiff) * done // len(schedule.tiles)
    size = _disk_bytes(layout, rechunking) - stored
    if not array.is_tiff and output.suffix.lower() in _OTHER_FORMATS:
        notes.append("the output is a Zarr store, whatever its name says; end that in .tif for a TIFF")
    if draft is not None:
        size += _disk_bytes(draft.layout, None)
        notes.append(
            f"GDAL hides the pixels that have the fill value, so that will be one which the result does not use; "
            f"if it uses all, {array.dtype} is widened"
        )
    if math.prod(array.chunk) * array.dtype.itemsize >= 2**31:
        raise RequestError(
            f"chunks of {format_shape(array.chunk)} pass the codecs' limit of 2 GB; give a smaller --chunk"
        )
    if array.codec.name == "none" and (needed := _disk_bytes(layout, None) - stored) > free:
        raise RequestError(
            f"{output} would take {format_bytes(needed)} uncompressed, but {format_bytes(free)} is free; compress it"
        )
    if size > free:
        notes.append(f"the output may not fit: {format_bytes(size)} before compression, {format_bytes(free)} free")
    repeats, block = decodes_of_a_chunk(job.source, job.region, schedule), format_shape(job.source.chunk_shape)
    if rechunking is not None:
        notes.append(
            f"the input's chunks of {block} would be decoded repeatedly, so it is first copied into small chunks"
        )
    elif repeats > MOST_DECODES:
        notes.append(
            f"each chunk of {block} is decoded about {repeats:.0f} times, for want of disk space to rechunk it"
        )
    return notes
