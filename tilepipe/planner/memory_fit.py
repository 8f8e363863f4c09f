"""Finds the fastest way to cut up a job that fits the memory limit."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from tilepipe.backends.cpu.tile_shape import scratch_bytes
from tilepipe.backends.cuda.codecs import decoders, encoders
from tilepipe.compression import Codec
from tilepipe.errors import RequestError
from tilepipe.formats.layouts.rechunked_copy import Rechunking
from tilepipe.formats.source import Source, most_decoded_at_once
from tilepipe.formats.tiff.tile_rows import MOST_ROW_BYTES
from tilepipe.geometry.regions import Region, Shape, format_bytes, round_up
from tilepipe.graph.graph import Graph
from tilepipe.graph.ops import Constant, Filter, fitted
from tilepipe.planner.codecs import Codecs
from tilepipe.planner.division import Division
from tilepipe.planner.memory import DEVICE_SHARE, Projection, Schedule, idle_bytes, project, with_device_codecs
from tilepipe.planner.rechunking import COPIES_OF_A_TILE, MOST_DECODES, decodes_of_a_chunk, rechunking_for, tile_bytes
from tilepipe.planner.resources import Resources
from tilepipe.planner.tiler import Tiler

# What the writer keeps for each chunk: its name, its place, and room for it to grow.
_BYTES_A_CHUNK = 1000


class Fit(NamedTuple):
    schedule: Schedule
    rechunking: Rechunking | None
    memory: Projection


def fit_memory(
    schedules: Iterable[Schedule],
    division: Division,
    resources: Resources,
    codecs: Codecs,
    *,
    may_rechunk: bool,
    remedy: str,
) -> Fit:
    """`remedy` is for tiles that were not the planner's choice."""
    source, tiler, graph, jobs = division.source, division.tiler, division.graph, division.jobs
    least, least_on_device, idle = math.inf, math.inf, idle_bytes(resources)
    device_limit = DEVICE_SHARE * resources.device.memory_bytes if resources.device else math.inf
    itemsize = max(op.pixels.dtype.itemsize for op in graph.ops.values() if not isinstance(op, Constant))
    modes = graph.reading(division.lead)[0] if division.lead else ("nearest",) * len(tiler.shape)
    rechunking = rechunking_for(source, tiler, modes, resources.threads, resources.memory_limit - idle)
    others = [division.sources[key] for key in graph.ops if key in division.sources and key != division.lead]
    has_pyramid, codec = any(job.choice.level_count > 1 for job in jobs), jobs[0].choice.codec
    for schedule in schedules:
        is_rechunked = may_rechunk and decodes_of_a_chunk(source, tiler.region, schedule) > MOST_DECODES
        # A thread holds what it reads both before and after decoding.
        fixed = 2 * _decoded_bytes(source, rechunking if is_rechunked else None, schedule, tiler)
        fixed += 2 * max((each.decoded_chunk_bytes for each in others), default=0)
        tile_shape = schedule.tiles.tile_shape
        fixed += _BYTES_A_CHUNK * math.prod(tile_shape) // math.prod(tiler.chunk(tile_shape))
        if resources.backend == "cpu":
            fixed += max((_scratch_bytes(op, graph, tile_shape) for op in graph.of_kind(Filter).values()), default=0)
        # A chain has two blocks at a time, which `project` counts.
        tile = schedule.tiles.region([count // 2 for count in schedule.tiles.counts])
        tile = Region.at(tile.start, tuple(map(min, tile_shape, tiler.shape))).shifted(tiler.region.start)
        peak = graph.peak_bytes({job.key: fitted(tile, job.tiler.image) for job in jobs})
        more = max(0, peak - 2 * schedule.block_pixels * itemsize)
        memory = project(schedule, resources, itemsize, fixed, more, has_pyramid=has_pyramid)
        if codecs.use_device:
            memory = with_device_codecs(
                memory, schedule, resources, itemsize, *_codecs_bytes(source, tiler, schedule, codecs, codec, itemsize)
            )
        if is_rechunked:
            # A chunk that is larger than the image decodes to more than its tile holds.
            each = max(tile_bytes(rechunking.array), COPIES_OF_A_TILE * source.decoded_chunk_bytes)
            at_once = min(rechunking.at_once, len(rechunking.tiles), max(1, (resources.memory_limit - idle) // each))
            rechunking = replace(rechunking, at_once=at_once)
            memory = memory._replace(host=max(memory.host, idle + at_once * each))
        if memory.host <= resources.memory_limit and memory.device <= device_limit:
            return Fit(schedule, rechunking if is_rechunked else None, memory)
        least, least_on_device = min(least, memory.host), min(least_on_device, memory.device)
    if least <= resources.memory_limit:
        raise RequestError(
            f"filtering {source.path} needs {format_bytes(least_on_device)} on each GPU, but "
            f"{format_bytes(device_limit)} may be used; use fewer --streams" + f", or {remedy}" * bool(remedy)
        )
    if resources.workers_room is not None:
        raise RequestError(
            f"filtering {source.path} needs {format_bytes(least)} of memory, but the workers' own limits allow "
            f"{format_bytes(resources.memory_limit)}; start them with a higher --memory-limit, or with 0 for none"
        )
    remedy = remedy or ("use fewer --workers or --streams" if resources.workers else "run on fewer cores")
    if idle < resources.memory_limit < idle + 4 * source.decoded_chunk_bytes:
        remedy = f"store it in small tiles: it is compressed in pieces of {format_bytes(source.decoded_chunk_bytes)}"
    raise RequestError(
        f"filtering {source.path} needs {format_bytes(least)} of memory, but {format_bytes(resources.memory_limit)} "
        f"is allowed; raise --memory-limit, or {remedy}"
    )


def _scratch_bytes(op: Filter, graph: Graph, tile_shape: Shape) -> int:
    spatial = op.axes.pick(tile_shape, 1)
    shape = math.prod(tile_shape) // math.prod(spatial), *spatial
    return scratch_bytes(op.step, graph.ops[op.operands[0]].pixels.dtype, shape)


def _decoded_bytes(source: Source, rechunking: Rechunking | None, schedule: Schedule, tiler: Tiler) -> int:
    """Of the stored chunks that one read holds at once: all that it touches, or a row of small ones, or one."""
    chunk_shape = source.chunk_shape if rechunking is None else rechunking.array.chunk
    touched, wanted = _touched(tiler, chunk_shape, schedule), schedule.block_pixels
    if rechunking is not None:
        return math.prod(touched) * source.dtype.itemsize
    if source.holds_all_chunks:
        blocks = math.prod(touched) // math.prod(chunk_shape)
        several = min(blocks * source.decoded_chunk_bytes, most_decoded_at_once(wanted) * source.dtype.itemsize)
    else:
        x = tiler.axes.order[-1]
        several = min(touched[x] // chunk_shape[x] * source.decoded_chunk_bytes, MOST_ROW_BYTES)
    return max(source.decoded_chunk_bytes, several)


def _codecs_bytes(
    source: Source, tiler: Tiler, schedule: Schedule, codecs: Codecs, codec: Codec, itemsize: int
) -> tuple[int, int]:
    """What a stream's decoder and its encoder take on the device; 0 for one that is the host's."""
    decoding = encoding = 0
    if codecs.decode == "device" and source.encoding is not None:
        shape = source.encoding.chunk_shape
        count, size = (
            math.prod(_touched(tiler, shape, schedule)) // math.prod(shape),
            math.prod(shape) * source.dtype.itemsize,
        )
        # As stored, decoded, and with the predictor undone.
        decoding = count * (
            (2 + (source.encoding.predictor != 1)) * size + decoders.scratch_bytes(source.encoding.codec, size)
        )
    if codecs.encode == "device":
        pixels = math.prod(tiler.chunk(schedule.tiles.tile_shape))
        count = math.prod(schedule.tiles.tile_shape) // pixels
        encoding = count * pixels * itemsize + encoders.encoder_bytes(codec, count, pixels * itemsize)
    return decoding, encoding


def _touched(tiler: Tiler, chunk_shape: Shape, schedule: Schedule) -> list[int]:
    """The sides of the chunks under a tile and its halo."""
    axes = zip(schedule.tiles.tile_shape, schedule.halo, chunk_shape, tiler.image, tiler.region.start, strict=True)
    return [
        min(
            round_up(side + start % chunk, chunk)
            + 2 * round_up(halo, chunk)
            + chunk * bool(side % chunk and chunk % side),
            round_up(length, chunk),
        )
        for side, halo, chunk, length, start in axes
    ]
