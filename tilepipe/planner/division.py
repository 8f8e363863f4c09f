"""How the jobs of one run share their work: one graph, one grid of tiles, and the reductions that come before them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from tilepipe.checkpoint.run_folder import Progress, TileGrid
from tilepipe.formats.aligned import aligned
from tilepipe.formats.source import Source
from tilepipe.geometry.regions import Region, Shape, round_up
from tilepipe.graph.fusion import fused
from tilepipe.graph.graph import Graph
from tilepipe.graph.ops import Pick, Read, Reduction
from tilepipe.planner.job import Job
from tilepipe.planner.tiler import Tiler

# A tile may span an axis, and so spare a reduction along it a second read, if its chunks then hold no more pixels.
_MOST_SPANNED_PIXELS = 2**26
_LEAST_PLANE_PIXELS, _FREE_CHUNK_SIDE = 256**2, 512


@dataclass(frozen=True)
class Division:
    """`whole` is the graph of all the jobs. In `graph`, which the tiles compute, the `stored` reductions are read.

    The tiles lie on the `lead` image, and Dask shares out its halos. Any other is read by each tile for itself.
    """

    jobs: Sequence[Job]
    whole: Graph
    graph: Graph
    stored: tuple[str, ...]
    sources: Mapping[str, Source]  # by the keys that read them
    lead: str | None
    source: Source  # the lead, or something like one
    tiler: Tiler

    @property
    def wanted(self) -> dict[str, Region]:
        return {job.key: job.region for job in self.jobs}

    def grid_of(self, job: Job, tile: Shape) -> tuple[Shape, Shape]:
        """A job's own tile and chunk. Along an axis on which it does not follow the tiles, it has just one."""
        follows = self.followed_by(job)
        own = tuple(
            side if each else length for side, each, length in zip(tile, follows, job.region.shape, strict=True)
        )
        chunk = job.tiler.chunk(own)
        return tuple(
            side if each else round_up(side, its) for side, each, its in zip(own, follows, chunk, strict=True)
        ), chunk

    def followed_by(self, job: Job) -> list[bool]:
        return [own == all_ for own, all_ in zip(job.region.slices, self.tiler.region.slices, strict=True)]

    def tile_from(self, earlier: Sequence[TileGrid | None]) -> Shape | None:
        """The one on which all the jobs can go on from these grids, if there is one."""
        tile = list(self.tiler.plain_tile())
        for job, grid in zip(self.jobs, earlier, strict=True):
            for axis, follows in enumerate(self.followed_by(job) if grid else ()):
                tile[axis] = grid.tile[axis] if grid and follows else tile[axis]
        fits = all(tile[axis] >= self.tiler.shape[axis] for axis in self.tiler.spanned)
        for job, grid in zip(self.jobs, earlier, strict=True):
            own, chunk = self.grid_of(job, tuple(tile))
            fits &= own == grid.tile if grid else not any(map(int.__mod__, own, chunk))
        return tuple(tile) if fits or len(self.jobs) == 1 else None

    def owner_of(self, key: str) -> int:
        """The first job that needs an operation, and so is outdated by all that would change it."""
        return next((number for number, job in enumerate(self.jobs) if key in job.graph.ops), 0)


def divide(jobs: Sequence[Job], earlier: Sequence[Progress | None]) -> Division:
    wanted, images = (
        {job.key: job.region for job in jobs},
        {name: each for job in jobs for name, each in job.sources.items()},
    )
    whole = Graph.joined(job.graph for job in jobs)
    sources = {key: images[op.image] for key, op in whole.of_kind(Read).items()}
    whole = fused(_with_planes_apart(whole, sources, wanted), wanted)
    region = reduce(Region.around, (job.region for job in jobs))
    for job in jobs:  # one that lacks an axis has no say there
        for axis, length in enumerate(job.tiler.image):
            region = region.along(axis, job.region.start[axis], job.region.stop[axis]) if length > 1 else region

    def is_at_hand(op: Reduction) -> bool:
        source = max(sources.values(), key=lambda each: math.prod(each.shape))
        chunk = math.prod(min(side, length) for side, length in zip(source.chunk_shape, op.shape, strict=True))
        grids = [(job, each.grid) for job, each in zip(jobs, earlier, strict=True) if each]
        return math.prod(op.lengths) * max(chunk, _LEAST_PLANE_PIXELS) <= _MOST_SPANNED_PIXELS and all(
            axis not in jobs[0].tiler.axes.zyx[1:]
            and region.shape[axis] == length
            and all(grid.tile[axis] >= job.region.shape[axis] for job, grid in grids)
            for axis, length in zip(op.along, op.lengths, strict=True)
        )

    stored = tuple(key for key, op in whole.of_kind(Reduction).items() if not is_at_hand(op))
    # A pass has pieces, which span nothing.
    stored = tuple(whole.under(stored).of_kind(Reduction))
    graph = reading_stored(whole, stored).under(wanted)
    spans = sorted({axis for op in graph.ops.values() for axis in op.whole_axes})
    shape = tuple(map(max, zip(*(op.shape for op in graph.ops.values()), strict=True)))
    leads = [key for key in graph.of_kind(Read) if key in sources and graph.ops[key].shape == shape]
    lead = min(leads, key=lambda key: (sources[key].is_raw, sources[key].path != jobs[0].source.path), default=None)
    if lead is not None:
        need = graph.needs(wanted)[lead].intersect(Region.whole(shape))
        for axis in spans:
            is_kept = any(job.tiler.image[axis] > 1 for job in jobs)
            both = need.around(region) if is_kept else need
            region = region.along(axis, both.start[axis], both.stop[axis])
        source, halo = sources[lead], graph.halos[lead]
    else:
        chunk = jobs[0].tiler.axes.spread((1, _FREE_CHUNK_SIDE, _FREE_CHUNK_SIDE), 1)
        source = replace(jobs[0].source, shape=shape, chunk_shape=chunk, is_raw=True, encoding=None)
        halo = tuple(map(max, zip(*graph.halos.values(), strict=True)))
    return Division(jobs, whole, graph, stored, sources, lead, source, _tiler(jobs, source, region, halo, spans))


def reading_stored(graph: Graph, keys: Sequence[str]) -> Graph:
    return graph.changed(lambda key, op: Read(shape=op.shape, pixels=op.pixels, record={}) if key in keys else op)


def _with_planes_apart(graph: Graph, sources: dict[str, Source], wanted: Mapping[str, Region]) -> Graph:
    """Where only some channels of an image are picked, and each has its own chunks, those between are not read."""
    ops = dict(graph.ops)
    for key in graph.of_kind(Read):
        source, picks = sources[key], {user: op for user in graph.users[key] if isinstance(op := ops[user], Pick)}
        is_apart = all(source.chunk_shape[op.axis] == 1 for op in picks.values())
        if is_apart and key not in wanted and 1 < len(picks) == len(graph.users[key]):
            for user, op in picks.items():
                sources[user] = aligned(source, range(len(op.shape)), len(op.shape), {op.axis: op.index})
                ops[user] = Read(shape=op.shape, pixels=op.pixels, record=op.record)
    return Graph(ops)


def _tiler(jobs: Sequence[Job], source: Source, region: Region, halo: Shape, spans: Sequence[int]) -> Tiler:
    first = max((job.tiler for job in jobs), key=lambda tiler: tiler.axes.zyx[0] is not None)
    tiffs = [job.choice.tiff_tile for job in jobs if job.choice.tiff_tile]
    return replace(
        first,
        image=source.shape,
        region=region,
        chunk_shape=tuple(
            source.shape[axis] if axis in spans else side for axis, side in enumerate(source.chunk_shape)
        ),
        halo=halo,
        asked_chunk=tuple(math.lcm(*sides) for sides in zip(*tiffs, strict=True)) if tiffs else first.asked_chunk,
        spanned=tuple({*spans, *(axis for job in jobs for axis in job.tiler.spanned)}),
        samples=tuple({axis for job in jobs for axis in job.tiler.samples}),
    )
