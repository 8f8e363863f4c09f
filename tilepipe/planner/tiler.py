"""Chooses tiles, batches and the chunks inside a shard."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tilepipe.geometry.axes import WindowAxes
from tilepipe.geometry.regions import Grid, Region, Shape, ceil_div, round_up
from tilepipe.planner.memory import Schedule
from tilepipe.planner.resources import Resources
from tilepipe.values import whole_numbers

# A GPU needs large tiles to outweigh the scheduling of each; on a CPU smaller ones keep a stop and the progress prompt.
_TILE_PIXELS = {"cuda": 4096**2, "cpu": 2048**2, "device codecs": 8192**2}
_LEAST_TILE_PIXELS = 512**2
_TILES_PER_THREAD = 4
# For functions that are called for each window, a long tile is split further, so that all threads end together.
_CALLED_TILE_SECONDS, _MOST_SPLITS = 10, 8
# Beside such a function, decoding a halo again costs less than a batch that keeps one worker at it after the others.
_SLOW_PIXEL_SECONDS = 1e-6
_TILES_PER_BATCH = 16
_CHUNK_PIXELS = 512**2
# A thread decodes this many sooner than `map_overlap` is imported.
_BRIEF_PIXELS = 2**25
# A tile that follows a larger chunk would leave the other threads idle.
_MOST_CHUNK_PIXELS = 2**26


@dataclass(frozen=True)
class Tiler:
    image: Shape
    region: Region  # of the image, which is cut into tiles from its own corner
    chunk_shape: Shape
    halo: Shape
    axes: WindowAxes
    asked_chunk: object = None
    spanned: Shape = ()  # axes that no tile may cut
    apart: Shape = ()  # axes along which a chunk is one pixel long
    samples: Shape = ()  # axes that a chunk spans
    pixel_seconds: float = 0  # in functions that are called for each window

    @property
    def shape(self) -> Shape:
        return self.region.shape

    @property
    def _unit(self) -> Shape:
        """As much of one of the input's chunks as the region can hold."""
        return tuple(map(min, self.chunk_shape, self.shape))

    def schedules(
        self, tile: object, batch: int | None, resources: Resources, jobs: int, *, on_device: bool = False
    ) -> Iterator[Schedule]:
        """Ways to run the job that keep to the user's `tile` and `batch`, from the fastest to the most frugal.

        The threads have this many `jobs` to keep them busy.
        """
        least_tiles = ceil_div(_TILES_PER_THREAD * resources.threads, jobs)
        kind = "device codecs" if on_device else resources.backend
        for tile_shape in [self._asked_tile(tile)] if tile is not None else self._default_tiles(kind, least_tiles):
            tiles = Grid(self.shape, self._whole_chunks(tile_shape))
            is_free = tile is None and batch is None and not resources.workers
            if is_free and jobs * self._decoded_alone(tiles) <= _BRIEF_PIXELS * resources.threads:
                yield Schedule(tiles, self.halo, self._batch(tiles, 1), resources.threads, is_brief=True)
            yield from self._batched(tiles, batch, resources)

    def _decoded_alone(self, tiles: Grid) -> int:
        """The pixels that are decoded if each tile reads its own halo."""
        axes = zip(tiles.tile_shape, self.halo, self.chunk_shape, self.image, self.region.start, strict=True)
        return len(tiles) * math.prod(
            min(round_up(side + start % chunk, chunk) + 2 * round_up(halo, chunk), length)
            for side, halo, chunk, length, start in axes
        )

    def schedules_on(self, tile_shape: Shape, batch: int | None, resources: Resources) -> Iterator[Schedule]:
        """Likewise for tiles that an earlier run has settled, perhaps on a larger machine."""
        tiles, threads = Grid(self.shape, tile_shape), resources.threads
        yield from self._batched(tiles, batch, resources)
        while threads := threads // 2:
            yield Schedule(tiles, self.halo, self._batch(tiles, 1), threads, is_throttled=True)

    def _batched(self, tiles: Grid, batch: int | None, resources: Resources) -> Iterator[Schedule]:
        workers, batch = max(1, resources.workers), batch or (1 if self.pixel_seconds > _SLOW_PIXEL_SECONDS else None)
        for side in [batch] if batch else [None, 2, 1]:
            shape = self._batch(tiles, side)
            # A batch stays on one worker, so there must be enough to go round; and more, where a whole GPU would idle.
            least = workers * (4 if resources.device and resources.gpus > 1 else 2)
            if batch or side == 1 or workers == 1 or len(Grid(tiles.counts, shape)) >= least:
                yield Schedule(tiles, self.halo, shape, resources.threads, workers)

    def chunk(self, tile_shape: Shape) -> Shape:
        """Near the size that viewers like, and dividing the tile, as Zarr's shards demand."""
        if self.asked_chunk is not None:
            others = [length if axis in self.samples else 1 for axis, length in enumerate(self.shape)]
            return self._sides("chunk", self.asked_chunk, others)
        sides = [1] * len(tile_shape)
        room = _CHUNK_PIXELS
        _, y, x = self.axes.zyx
        assert y is not None and x is not None
        sides[y] = _nearest_divisor(tile_shape[y], math.isqrt(room))
        # A flat tile, as strips make, gets wider chunks.
        sides[x] = _nearest_divisor(tile_shape[x], 2048 if sides[y] <= 128 else math.isqrt(room))
        room //= sides[y] * sides[x]
        for axis in reversed(range(len(tile_shape))):
            if axis in self.apart:
                continue
            if axis > max(y, x) and tile_shape[axis] <= 4:
                sides[axis] = tile_shape[axis]  # the samples of a pixel stay together
            elif axis not in (y, x):
                sides[axis] = _nearest_divisor(tile_shape[axis], max(1, room), least=1)
                room //= sides[axis]
        return tuple(sides)

    def plain_tile(self) -> Shape:
        """For the axes that the user, or an earlier run, has not settled."""
        sides = list(self._unit)
        for axis, halo in enumerate(self.halo):
            if axis == self.axes.zyx[0] or (halo and axis not in self.axes.zyx):
                sides[axis] = max(sides[axis], 16, 4 * halo)
        return tuple(
            length if axis in self.spanned else side
            for axis, (side, length) in enumerate(zip(sides, self.shape, strict=True))
        )

    def _asked_tile(self, tile: object) -> Shape:
        return self._sides("tile", tile, list(self.plain_tile()))

    def _sides(self, name: str, asked: object, others: list[int]) -> Shape:
        sides = whole_numbers(name, asked)
        for axis, side in zip(reversed(self.axes.zyx), reversed(sides * 2 if len(sides) == 1 else sides), strict=False):
            assert axis is not None
            others[axis] = side
        return tuple(others)

    def _default_tiles(self, kind: str, least_tiles: int) -> Iterator[Shape]:
        """Multiples of the input's own chunks, so that none is decoded twice; then of ever smaller parts of them."""
        share = math.prod(self.shape) // least_tiles
        if self.pixel_seconds:
            # Decoding a chunk again costs nothing beside such calls.
            a_second = int(1 / self.pixel_seconds)
            share = min(share, max(share // _MOST_SPLITS, a_second), _CALLED_TILE_SECONDS * a_second)
            share = max(share, a_second // 10, 1)
            if share < max(_LEAST_TILE_PIXELS, math.prod(self._unit)):
                yield self._grown((1,) * len(self.shape), share)
        pixels = max(_LEAST_TILE_PIXELS, min(_TILE_PIXELS[kind], share))
        while pixels >= _LEAST_TILE_PIXELS and math.prod(self._unit) <= _MOST_CHUNK_PIXELS:
            yield self._grown(self._unit, pixels)
            pixels //= 2
        part = list(self._unit)
        while max(part) > 1:
            part[part.index(max(part))] = ceil_div(max(part), 2)
            if math.prod(self._unit) <= _MOST_CHUNK_PIXELS or math.prod(part) <= _TILE_PIXELS[kind]:
                yield self._grown(tuple(part), _LEAST_TILE_PIXELS)

    def _grown(self, chunk_shape: Shape, pixels: int) -> Shape:
        tile_shape = list(chunk_shape)
        spatial = [*self.axes.order[-2:], *(axis for axis, halo in enumerate(self.halo) if halo)]
        for axis in spatial:
            least = max(32, 4 * self.halo[axis]) if axis in self.axes.order[-2:] else 2 * self.halo[axis]
            while tile_shape[axis] < min(self.shape[axis], least):
                tile_shape[axis] = min(2 * tile_shape[axis], self.shape[axis])
        while 2 * math.prod(tile_shape) <= pixels:
            short = [axis for axis in reversed(self.axes.order) if tile_shape[axis] < self.shape[axis]]
            if not short:
                break
            axis = min((axis for axis in short if axis in spatial), key=tile_shape.__getitem__, default=short[0])
            tile_shape[axis] = min(2 * tile_shape[axis], self.shape[axis])
        return tuple(tile_shape)

    def _whole_chunks(self, tile_shape: Shape) -> Shape:
        """A tile that spans an axis may end past it, where that lets it be cut into chunks of a good size."""
        tile_shape = tuple(self.shape[axis] if axis in self.spanned else given for axis, given in enumerate(tile_shape))
        if self.asked_chunk is not None:
            return tuple(map(round_up, map(min, tile_shape, self.shape), self.chunk(tile_shape)))
        side = math.isqrt(_CHUNK_PIXELS)
        spanning = [
            round_up(length, ceil_div(length, side)) if axis in self.axes.zyx[1:] else length
            for axis, length in enumerate(self.shape)
        ]
        return tuple(
            whole if given >= length else given
            for given, length, whole in zip(tile_shape, self.shape, spanning, strict=True)
        )

    def _batch(self, tiles: Grid, side: int | None) -> Shape:
        # `map_overlap` takes a halo from the next chunk only, so a tile thinner than the halo reads its own.
        shared = [
            0 < halo <= tile_shape and count > 1
            for halo, tile_shape, count in zip(self.halo, tiles.tile_shape, tiles.counts, strict=True)
        ]
        side = side or {1: 8, 2: math.isqrt(_TILES_PER_BATCH)}.get(sum(shared), 3)
        return tuple(
            min(side, count) if is_shared else 1 for is_shared, count in zip(shared, tiles.counts, strict=True)
        )


def _nearest_divisor(length: int, wanted: int, least: int = 64) -> int:
    """By ratio. A length with only tiny divisors stays whole."""
    small = [divisor for divisor in range(1, math.isqrt(length) + 1) if length % divisor == 0]
    divisors = [divisor for divisor in (*small, *(length // each for each in small)) if divisor >= min(least, length)]
    return min(divisors, key=lambda divisor: max(divisor / wanted, wanted / divisor))
