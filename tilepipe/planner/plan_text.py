"""A plan as `--dry-run` prints it."""

import math
from collections.abc import Iterator, Sequence

from tilepipe.backends.choice import algorithm_for
from tilepipe.formats.layouts.layout import Layout
from tilepipe.formats.out_nodata import OutNodata
from tilepipe.geometry.regions import format_bytes, format_shape
from tilepipe.graph.graph import INPUT, Graph
from tilepipe.graph.ops import Arithmetic, Filter, Reduction
from tilepipe.ops.passes import calls_of, is_python
from tilepipe.planner.codecs import Codecs
from tilepipe.planner.division import Division
from tilepipe.planner.memory import Projection, Schedule
from tilepipe.planner.reduction_passes import ReductionPass
from tilepipe.planner.resources import Resources
from tilepipe.storage.urls import Location

Rows = Iterator[tuple[str, str]]


def plan_text(
    division: Division,
    reductions: Sequence[ReductionPass],
    schedule: Schedule,
    tiles_done: int,
    resources: Resources,
    codecs: Codecs,
    memory: Projection,
    outputs: Sequence[tuple[Location, Layout, OutNodata | None, int]],
    notes: Sequence[str],
) -> str:
    """Each output comes with its size on the disk."""
    job, done = division.jobs[0], f"; {tiles_done:,} are done" * bool(tiles_done)
    source, nodata = job.source, outputs[0][2]
    missing, dtype = job.input_pixels.missing, job.input_pixels.true_type
    marks = ["NaN"] * (dtype.kind == "f") + (
        [] if missing.nodata is None or math.isnan(missing.nodata) else [str(missing.nodata)]
    )
    absent = " and ".join(marks) if missing.masked_type is None else "the masked pixels"
    others = {name: each for its in division.jobs for name, each in its.sources.items() if name != INPUT}
    host, pinned, device = map(format_bytes, memory)
    on_gpus = f", {pinned} of it pinned; {device} on each GPU" * (resources.device is not None)
    rows = [
        ("input", f"{source.path} ({source.storage})"),
        ("image", f"{format_shape(source.shape)} ({', '.join(job.axis_names)}), {dtype}"),
        *(("with", f"{name}: {each.path}, {format_shape(each.shape)}") for name, each in others.items()),
        *[("region", f"{job.region}: {format_shape(job.region.shape)}")] * (job.region.shape != job.tiler.image),
        *_steps(division, reductions, resources),
        ("missing", f"{absent}; holes: {job.options.holes}" if absent else "none"),
        *([] if nodata is None else [("nodata", f"{nodata.value} in the output")]),
        ("tiles", f"{len(schedule.tiles):,} of {format_shape(schedule.tiles.tile_shape)}{done}"),
        ("halo", format_shape(schedule.halo)),
        ("batches", f"of {format_shape(schedule.batch)} tiles"),
        ("back end", f"{resources.backend} ({resources.reason})"),
        ("workers", str(resources)),
        *[("codecs", str(codecs))] * (resources.device is not None),
        ("memory", f"up to {host} of {format_bytes(resources.memory_limit)} allowed{on_gpus}"),
        *(row for path, layout, _, size in outputs for row in _output(path, layout, size)),
        *(("note", note) for note in notes),
    ]
    return "\n".join(f"{label:<9} {text}" for label, text in rows)


def notes_on_calls(division: Division, resources: Resources) -> Iterator[str]:
    needs = division.whole.needs(division.wanted)
    for key, op in division.whole.of_kind(Filter).items():
        if key in needs and (calls := calls_of(op.step)) is not None:
            yield calls.note(needs[key].size, resources.threads if calls.is_compiled else max(1, resources.workers))


def _steps(division: Division, reductions: Sequence[ReductionPass], resources: Resources) -> Rows:
    graph, passes = (
        Graph.joined(job.graph for job in division.jobs),
        {key: each for each in reductions for key in each.stores},
    )
    for key, op in ((key, op) for key, op in graph.ops.items() if op.text):
        how = ""
        if isinstance(op, Filter) and (calls := calls_of(op.step)) is not None:
            how = f"; {calls.manner}"
        elif isinstance(op, Filter):
            algorithm = algorithm_for(op.step, graph.ops[op.operands[0]].pixels.dtype, op.missing, resources.device)
            how = "; traced" * is_python(op.step) + f"; by {algorithm}"
        elif isinstance(op, Arithmetic):
            is_fused = key not in division.whole.ops or division.whole.ops[key].operands != op.operands
            how = "; in one kernel with its neighbour" * is_fused
        elif isinstance(op, Reduction) and key in passes:
            rounds = passes[key].rounds
            how = "; in a pass of its own" + f", which reads its image {rounds} times" * (rounds > 1)
        yield "step", op.text + how


def _output(path: Location, layout: Layout, size: int) -> Rows:
    array = layout.levels[0]
    if array.is_tiff:
        kind = {"array": "a plain TIFF", "ome": "OME-TIFF", "geo": "a cloud-optimized GeoTIFF"}
        stored = ["TIFF", f"tiles of {format_shape([array.chunk[axis] for axis in layout.arrangement.yx])}"]
    else:
        ome = f"OME-Zarr 0.{4 if array.zarr_format == 2 else 5}"
        kind = {"array": "a bare array", "ome": ome, "geo": "a georeferenced group"}
        shards = ["a shard a tile"] * array.is_sharded
        stored = [f"Zarr v{array.zarr_format}", *shards, f"chunks of {format_shape(array.chunk)}"]
    stored.append("uncompressed" if array.codec.name == "none" else str(array.codec))
    levels = f", {len(layout.levels)} levels" * (len(layout.levels) > 1)
    yield "output", f"{path} ({', '.join(stored)})"
    yield "layout", f"{kind[layout.name]} ({', '.join(array.axis_names)}), {array.dtype}{levels}"
    yield "disk", f"{format_bytes(size)} before compression"
