"""A job's plan: every decision and every refusal, made before anything is written."""

import hashlib
import json
import math
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilepipe.backends.choice import algorithm_for, check_runs_on
from tilepipe.engine.fitting import fit_memory
from tilepipe.engine.memory import Schedule
from tilepipe.engine.resources import Resources, positive
from tilepipe.engine.staging import MOST_DECODES, decodes_of_a_block
from tilepipe.engine.tiling import Tiler
from tilepipe.errors import RequestError
from tilepipe.filters.chain import Step, halo_of, pixels_after
from tilepipe.filters.missing import MissingPolicy
from tilepipe.geometry.axes import WindowAxes
from tilepipe.geometry.axis_names import Names, name_axes, role_of, window_axes
from tilepipe.geometry.regions import format_bytes, format_shape
from tilepipe.geometry.windows import whole_numbers
from tilepipe.io.layouts import carrying
from tilepipe.io.layouts.choosing import StorageOptions, choose_layout
from tilepipe.io.layouts.describing import losses
from tilepipe.io.layouts.layout import Layout
from tilepipe.io.metadata import Metadata
from tilepipe.io.output import FORMAT_VERSION, nearest_folder
from tilepipe.io.source import Source
from tilepipe.io.staging import Staging
from tilepipe.version import __version__


@dataclass(frozen=True)
class Plan:
    source: Source
    output: Path
    steps: tuple[Step, ...]
    missing: MissingPolicy
    axes: WindowAxes
    axis_names: Names  # the input's
    layout: Layout
    asked_chunk: bool
    metadata: Metadata  # the result's
    staging: Staging | None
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
        array = self.layout.levels[0]
        identity = {
            "steps": [step.to_json() for step in self.steps],
            "missing": self.missing.to_json(),
            "axes": list(self.axis_names),
            "dtype": array.dtype.name,
            "layout": self.layout.name,
            "storage": {
                "axes": self.layout.arrangement.groups,
                "zarr_format": array.zarr_format,
                "codec": str(array.codec),
                "levels": len(self.layout.levels),
                **({"chunk": array.chunk} if self.asked_chunk else {}),
            },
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
        absent = absent if self.missing.masked_type is None else "the masked pixels"
        array, dtype = self.layout.levels[0], self.missing.true_type(source.dtype)
        kind = {"array": "a bare array", "ome": f"OME-Zarr 0.{array.zarr_format + 2}", "geo": "a georeferenced group"}
        stored = [
            f"Zarr v{array.zarr_format}",
            *["a shard a tile"] * array.is_sharded,
            f"chunks of {format_shape(array.chunk)}",
            str(array.codec) if array.codec.level else "uncompressed",
        ]
        levels = f", {len(self.layout.levels)} levels" * (len(self.layout.levels) > 1)
        rows = [
            ("input", f"{source.path} ({source.storage})"),
            ("image", f"{format_shape(source.shape)} ({', '.join(self.axis_names)}), {dtype}"),
            *(("step", f"{step}; by {algorithm}") for step, algorithm in zip(self.steps, self.algorithms, strict=True)),
            ("missing", f"{absent}; holes: {self.missing.holes}" if absent else "none"),
            ("tiles", f"{len(schedule.tiles):,} of {format_shape(schedule.tiles.cell)}"),
            ("halo", format_shape(schedule.halo)),
            ("batches", f"of {format_shape(schedule.batch)} tiles"),
            ("back end", f"{resources.backend} ({resources.reason})"),
            ("workers", str(resources)),
            ("memory", f"up to {format_bytes(self.memory_bytes)} of {format_bytes(resources.memory_limit)} allowed"),
            ("output", f"{self.output} ({', '.join(stored)})"),
            ("layout", f"{kind[self.layout.name]} ({', '.join(array.axis_names)}), {array.dtype}{levels}"),
            ("disk", f"{format_bytes(_disk_bytes(self.layout, self.staging))} before compression"),
            *(("note", note) for note in self.notes),
        ]
        return "\n".join(f"{label:<9} {text}" for label, text in rows)


def make_plan(
    source: Source,
    output: Path,
    steps: tuple[Step, ...],
    resources: Resources,
    *,
    missing: MissingPolicy,
    axes: str | None,
    storage: StorageOptions,
    tile: object,
    batch: object,
) -> Plan:
    for step in steps:
        check_runs_on(resources.backend, resources.reason, step)
    # What each step is given, and then what the last one gives.
    pixels = [pixels_after(steps[:done], source.dtype, missing) for done in range(len(steps) + 1)]
    dtype, marked = pixels[-1]
    names, guesses = name_axes(source.shape, source.axis_names, axes)
    sizes = [
        whole_numbers(name, sides) for name, sides in (("tile", tile), ("chunk", storage.chunk)) if sides is not None
    ]
    spatial, z_guess = window_axes(names, any(step.window.shape[0] > 1 for step in steps) or 3 in map(len, sizes))
    metadata, contradicted = carrying.named(source.metadata, source.shape, source.axis_names, names)
    choice = choose_layout(storage, metadata.domain, source.shape, names)
    records = [step.to_json() for step in steps]
    metadata, outdated = carrying.of_result(metadata, records, source.axis_names, choice.arrangement)

    # Viewers fetch one channel at one time.
    apart = tuple(axis for axis, name in enumerate(names) if role_of(name) in ("t", "c") and choice.name != "array")
    halo = spatial.spread(halo_of(steps), 0)
    tiler = Tiler(source.shape, source.grain, halo, spatial, storage.chunk, choice.arrangement.inner_axes, apart)
    free = shutil.disk_usage(nearest_folder(output)).free
    schedule, staging, memory = fit_memory(
        tiler.schedules(tile, positive("batch", batch), resources.backend, resources.threads),
        source,
        tiler,
        [(step, pixels[done][0]) for done, step in enumerate(steps)],
        dtype,
        resources,
        may_stage=math.prod(source.shape) * (source.dtype.itemsize + dtype.itemsize) < free,
        is_users_choice=bool(sizes or batch),
    )
    is_categorical = carrying.holds_classes(metadata, records) or marked.true_type(dtype).kind == "b"
    layout = choice.layout(schedule.tiles, tiler.chunk(schedule.tiles.cell), dtype, marked, is_categorical)
    notes = [*source.notes, *guesses, *z_guess, *choice.notes, *contradicted, *outdated, *losses(layout, metadata)]
    return Plan(
        source=source,
        output=output,
        steps=steps,
        missing=missing,
        axes=spatial,
        axis_names=names,
        layout=layout,
        asked_chunk=storage.chunk is not None,
        metadata=metadata,
        staging=staging,
        schedule=schedule,
        resources=resources,
        algorithms=tuple(algorithm_for(step, *pixels[done], resources.device) for done, step in enumerate(steps)),
        memory_bytes=memory,
        notes=(*notes, *_check_storage(source, output, layout, schedule, staging, free)),
    )


def _disk_bytes(layout: Layout, staging: Staging | None) -> int:
    size = sum(math.prod(array.shape) * (array.dtype.itemsize + layout.has_mask) for array in layout.levels)
    return size + (0 if staging is None else math.prod(staging.array.shape) * staging.array.dtype.itemsize)


def _check_storage(
    source: Source, output: Path, layout: Layout, schedule: Schedule, staging: Staging | None, free: int
) -> list[str]:
    """Refuses what cannot be stored, and gives notes on what may be slow or may not fit."""
    array, size, notes = layout.levels[0], _disk_bytes(layout, staging), []
    if math.prod(array.chunk) * array.dtype.itemsize >= 2**31:
        raise RequestError(
            f"chunks of {format_shape(array.chunk)} pass the codecs' limit of 2 GB; give a smaller --chunk"
        )
    if array.codec.name == "none" and (own := _disk_bytes(layout, None)) > free:
        raise RequestError(
            f"{output} would take {format_bytes(own)} uncompressed, but {format_bytes(free)} is free; compress it"
        )
    if size > free:
        notes.append(f"the output may not fit: {format_bytes(size)} before compression, {format_bytes(free)} free")
    repeats, block = decodes_of_a_block(source, schedule), format_shape(source.grain)
    if staging is not None:
        notes.append(
            f"the input's blocks of {block} would be decoded repeatedly, so it is first copied into small chunks"
        )
    elif repeats > MOST_DECODES:
        notes.append(f"each block of {block} is decoded about {repeats:.0f} times, for want of disk space to stage it")
    return notes
