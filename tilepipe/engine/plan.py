"""A job's plan: every decision and every refusal, made before anything is written."""

import hashlib
import json
import math
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilepipe.backends.choice import algorithm_for
from tilepipe.backends.cpu.tile_shape import scratch_bytes
from tilepipe.engine.memory import Schedule, projected_bytes
from tilepipe.engine.resources import Resources, positive
from tilepipe.engine.tiling import Tiler
from tilepipe.errors import RequestError, require_choice
from tilepipe.filters.chain import halo_of
from tilepipe.filters.missing import MissingPolicy, make_missing_policy
from tilepipe.filters.rank import RankFilter
from tilepipe.geometry.axes import WindowAxes
from tilepipe.geometry.axis_names import name_axes, window_axes
from tilepipe.geometry.regions import format_bytes, format_shape
from tilepipe.geometry.windows import whole_numbers
from tilepipe.io.array_layout import ArrayLayout
from tilepipe.io.output import FORMAT_VERSION, nearest_folder
from tilepipe.io.source import Source
from tilepipe.version import __version__

LAYOUTS = ("auto", "array")


@dataclass(frozen=True)
class Plan:
    source: Source
    output: Path
    steps: tuple[RankFilter, ...]
    missing: MissingPolicy
    axes: WindowAxes
    layout: ArrayLayout
    schedule: Schedule
    resources: Resources
    algorithms: tuple[str, ...]
    memory_bytes: int
    notes: tuple[str, ...]

    @property
    def pixels(self) -> int:
        return math.prod(self.source.shape)

    def record(self, fingerprint: str) -> dict[str, Any]:
        """The output's `tilepipe` attribute. `job` covers what decides the result, and not where or how it is run."""
        identity = {
            "steps": [step.to_json() for step in self.steps],
            "missing": self.missing.to_json(),
            "axes": list(self.layout.axis_names),
            "dtype": self.layout.dtype.name,
            "layout": "array",
        }
        return {
            "format": FORMAT_VERSION,
            "version": __version__,
            "job": hashlib.sha256(
                json.dumps([fingerprint, self.source.choice, identity], sort_keys=True).encode()
            ).hexdigest(),
            "input": {"path": str(self.source.path), **self.source.choice, "fingerprint": fingerprint},
            **identity,
        }

    def __str__(self) -> str:
        source, schedule, resources = self.source, self.schedule, self.resources
        nodata = [] if self.missing.nodata is None or math.isnan(self.missing.nodata) else [str(self.missing.nodata)]
        absent = " and ".join(["NaN"] * (source.dtype.kind == "f") + nodata)
        rows = [
            ("input", f"{source.path} ({source.storage})"),
            ("image", f"{format_shape(source.shape)} ({', '.join(self.layout.axis_names)}), {source.dtype}"),
            *(("step", f"{step}; by {algorithm}") for step, algorithm in zip(self.steps, self.algorithms, strict=True)),
            ("missing", f"{absent}; holes: {self.missing.holes}" if absent else "none"),
            ("tiles", f"{len(schedule.tiles):,} of {format_shape(schedule.tiles.cell)}"),
            ("halo", format_shape(schedule.halo)),
            ("batches", f"of {format_shape(schedule.batch)} tiles"),
            ("back end", f"{resources.backend} ({resources.reason})"),
            ("workers", str(resources)),
            ("memory", f"up to {format_bytes(self.memory_bytes)} of {format_bytes(resources.memory_limit)} allowed"),
            ("output", f"{self.output} (Zarr v3, a shard a tile, chunks of {format_shape(self.layout.chunk)}, zstd)"),
            ("disk", f"{format_bytes(self.pixels * source.dtype.itemsize)} before compression"),
            *(("note", note) for note in self.notes),
        ]
        return "\n".join(f"{label:<9} {text}" for label, text in rows)


def make_plan(
    source: Source,
    output: Path,
    steps: tuple[RankFilter, ...],
    resources: Resources,
    *,
    nodata: object,
    holes: object,
    axes: str | None,
    layout: object,
    tile: object,
    batch: object,
) -> Plan:
    require_choice("layout", layout, LAYOUTS)
    missing = make_missing_policy(source.dtype, nodata, holes, source.nodata)
    if source.unread_missing and nodata == "auto":
        raise RequestError(f"{source.path} has {source.unread_missing}, which is not read; give --nodata VALUE or none")
    names, guesses = name_axes(source.shape, source.axis_names, axes)
    is_deep = any(step.window.shape[0] > 1 for step in steps) or (
        tile is not None and len(whole_numbers("tile", tile)) == 3
    )
    spatial, z_guess = window_axes(names, is_deep)

    tiler = Tiler(source.shape, source.grain, spatial.spread(halo_of(steps), 0), spatial)
    schedule, memory = _fit_memory(tiler, source, steps, resources, tile, positive("batch", batch))
    notes = [*source.notes, *guesses, *z_guess]
    if nodata == "auto" and missing.nodata is not None and not math.isnan(missing.nodata):
        notes.append(f"the input declares {missing.nodata} as nodata, so it is left out; --nodata none filters it too")
    repeats = math.prod(max(1, stored / side) for stored, side in zip(source.grain, schedule.tiles.cell, strict=True))
    if repeats >= 4 and source.decoded_grain_bytes:
        remedy = "a higher --memory-limit" if tile is None else "a larger --tile"
        notes.append(f"each stored block is decoded about {repeats:.0f} times; {remedy} would be faster")
    size, free = math.prod(source.shape) * source.dtype.itemsize, shutil.disk_usage(nearest_folder(output)).free
    if size > free:
        notes.append(f"the output may not fit: {format_bytes(size)} before compression, {format_bytes(free)} free")
    return Plan(
        source=source,
        output=output,
        steps=steps,
        missing=missing,
        axes=spatial,
        layout=ArrayLayout(schedule.tiles, tiler.chunk(schedule.tiles.cell), source.dtype, names, missing.nodata),
        schedule=schedule,
        resources=resources,
        algorithms=tuple(algorithm_for(step, source.dtype, missing, resources.device) for step in steps),
        memory_bytes=memory,
        notes=tuple(notes),
    )


def _fit_memory(
    tiler: Tiler, source: Source, steps: tuple[RankFilter, ...], resources: Resources, tile: object, batch: int | None
) -> tuple[Schedule, int]:
    # A thread holds one stored block before and after decoding, and on a CPU the kernel's scratch.
    fixed = 2 * source.decoded_grain_bytes
    if resources.backend == "cpu":
        fixed += max(scratch_bytes(step.window, source.dtype) for step in steps)
    least = math.inf
    for schedule in tiler.schedules(tile, batch, resources.backend, resources.threads):
        memory = projected_bytes(schedule, resources, source.dtype.itemsize, fixed)
        if memory <= resources.memory_limit:
            return schedule, memory
        least = min(least, memory)
    remedy = "use fewer --workers or --streams" if resources.workers else "run on fewer cores"
    if tile is not None or batch:
        remedy = "use a smaller --tile or --batch"
    if 4 * source.decoded_grain_bytes > resources.memory_limit:
        remedy = f"store it in small tiles: it is compressed in pieces of {format_bytes(source.decoded_grain_bytes)}"
    raise RequestError(
        f"filtering {source.path} needs {format_bytes(least)} of memory, but {format_bytes(resources.memory_limit)} "
        f"is allowed; raise --memory-limit, or {remedy}"
    )
