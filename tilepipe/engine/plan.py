"""A job's plan: every decision and every refusal, made before anything is written."""

import hashlib
import json
import math
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilepipe.backends.choice import algorithm_for, check_runs_on
from tilepipe.backends.cpu.tile_shape import scratch_bytes
from tilepipe.engine.memory import Schedule, projected_bytes
from tilepipe.engine.resources import Resources, positive
from tilepipe.engine.tiling import Tiler
from tilepipe.errors import RequestError, require_choice
from tilepipe.expressions.graph import DType
from tilepipe.filters.chain import Step, halo_of, pixels_after
from tilepipe.filters.missing import MissingPolicy, make_missing_policy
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
    steps: tuple[Step, ...]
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
            ("disk", f"{format_bytes(self.pixels * self.layout.dtype.itemsize)} before compression"),
            *(("note", note) for note in self.notes),
        ]
        return "\n".join(f"{label:<9} {text}" for label, text in rows)


def make_plan(
    source: Source,
    output: Path,
    steps: tuple[Step, ...],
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
    for step in steps:
        check_runs_on(resources.backend, resources.reason, step)
    # What each step is given, and then what the last one gives.
    pixels = [pixels_after(steps[:done], source.dtype, missing) for done in range(len(steps) + 1)]
    dtype, marked = pixels[-1]
    names, guesses = name_axes(source.shape, source.axis_names, axes)
    is_deep = any(step.window.shape[0] > 1 for step in steps) or (
        tile is not None and len(whole_numbers("tile", tile)) == 3
    )
    spatial, z_guess = window_axes(names, is_deep)

    tiler = Tiler(source.shape, source.grain, spatial.spread(halo_of(steps), 0), spatial)
    schedule, memory = _fit_memory(
        tiler, source, steps, [each for each, _ in pixels], resources, tile, positive("batch", batch)
    )
    notes = [*source.notes, *guesses, *z_guess]
    if nodata == "auto" and missing.nodata is not None and not math.isnan(missing.nodata):
        notes.append(f"the input declares {missing.nodata} as nodata, so it is left out; --nodata none filters it too")
    repeats = math.prod(max(1, stored / side) for stored, side in zip(source.grain, schedule.tiles.cell, strict=True))
    if repeats >= 4 and source.decoded_grain_bytes:
        remedy = "a higher --memory-limit" if tile is None else "a larger --tile"
        notes.append(f"each stored block is decoded about {repeats:.0f} times; {remedy} would be faster")
    size, free = math.prod(source.shape) * dtype.itemsize, shutil.disk_usage(nearest_folder(output)).free
    if size > free:
        notes.append(f"the output may not fit: {format_bytes(size)} before compression, {format_bytes(free)} free")
    return Plan(
        source=source,
        output=output,
        steps=steps,
        missing=missing,
        axes=spatial,
        layout=ArrayLayout(schedule.tiles, tiler.chunk(schedule.tiles.cell), dtype, names, marked.nodata),
        schedule=schedule,
        resources=resources,
        algorithms=tuple(algorithm_for(step, *pixels[done], resources.device) for done, step in enumerate(steps)),
        memory_bytes=memory,
        notes=tuple(notes),
    )


def _fit_memory(
    tiler: Tiler,
    source: Source,
    steps: tuple[Step, ...],
    dtypes: list[DType],
    resources: Resources,
    tile: object,
    batch: int | None,
) -> tuple[Schedule, int]:
    least = math.inf
    for schedule in tiler.schedules(tile, batch, resources.backend, resources.threads):
        # A thread holds one stored block before and after decoding, and on a CPU the kernels' scratch.
        fixed = 2 * source.decoded_grain_bytes
        if resources.backend == "cpu":
            spatial = tiler.axes.pick(schedule.tiles.cell, 1)
            shape = (math.prod(schedule.tiles.cell) // math.prod(spatial), *spatial)
            fixed += max(scratch_bytes(step, dtypes[done], shape) for done, step in enumerate(steps))
        memory = projected_bytes(schedule, resources, max(dtype.itemsize for dtype in dtypes), fixed)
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
