"""Computes regions of a graph's results, in a back end's own memory."""

import collections
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tilepipe.backends.base import Backend
from tilepipe.backends.reducers import columns_of, reducer_for
from tilepipe.errors import RunError
from tilepipe.expressions.conversions import SATURATED
from tilepipe.geometry.axes import WindowAxes
from tilepipe.geometry.edges import read_extended
from tilepipe.geometry.pixels import missing_among
from tilepipe.geometry.regions import Grid, Region, Shape
from tilepipe.graph.graph import Graph
from tilepipe.graph.ops import Arithmetic, Blend, Constant, Filter, Function, Op, Pick, Read, Reduction, fitted
from tilepipe.ops.passes import plan_pass

_VERDICT = np.dtype("u1")
# A CPU looks for holes in areas of this side, and filters only those that have any.
_HOLE_AREA = 128


class Block(NamedTuple):
    """`extension` has the modes and the constant of an image's block, if that reaches past the image."""

    array: Any
    region: Region
    extension: tuple[tuple[str, ...], Any] | None = None

    def part(self, region: Region) -> Any:
        return self.array[region.relative_to(self.region.start).slices]


@dataclass
class Casts:
    """What the casts to integers did to the pixels of a tile."""

    saturated: int = 0
    verdicts: dict[str, int] = field(default_factory=dict)  # the highest for each operation

    def add(self, other: "Casts") -> None:
        self.saturated += other.saturated
        self.verdicts |= {key: max(each, self.verdicts.get(key, 0)) for key, each in other.verdicts.items()}


@dataclass
class Evaluation:
    """`fetch` gives a block that holds a region of what is read.

    Casts are counted within `tile`, if there is one. The first of all tiles starts at `corner`.
    """

    backend: Backend
    graph: Graph
    fetch: Callable[[str, Region], Block]
    tile: Region | None = None
    corner: Shape = ()
    casts: Casts = field(default_factory=Casts)

    def results(self, wanted: Mapping[str, Region]) -> dict[str, Any]:
        needs, blocks, ops = self.graph.needs(wanted), dict[str, Block](), self.graph.ops
        uses = collections.Counter(itertools.chain(wanted, *(ops[key].operands for key in needs)))
        for key, op in ((key, op) for key, op in ops.items() if key in needs):
            if isinstance(op, Read):
                blocks[key] = self.fetch(key, needs[key])
            else:
                blocks[key] = Block(self._computed(key, op, needs[key], blocks), needs[key])
            uses.subtract(op.operands)
            for operand in (each for each in op.operands if not uses[each]):
                blocks.pop(operand, None)
        return {key: blocks[key].part(region) for key, region in wanted.items()}

    def _computed(self, key: str, op: Op, region: Region, blocks: Mapping[str, Block]) -> Any:
        backend = self.backend
        if isinstance(op, Constant):
            table = op.values
            return backend.from_host(
                read_extended(lambda part: table[part.slices], op.shape, region, "wrap", table.flat[0])
            )
        if isinstance(op, Filter | Function):
            return self._windowed(key, op, region, blocks[op.operands[0]])
        needs = [op.need(number, region, self.graph.ops[each]) for number, each in enumerate(op.operands)]
        operands = [need and blocks[each].part(need) for each, need in zip(op.operands, needs, strict=True)]
        if isinstance(op, Pick):
            return operands[0]
        if isinstance(op, Arithmetic):
            inputs = [backend.planes_of(self._repeated(each, region, op.axes), op.axes) for each in operands]
            verdicts = self._verdicts(op.counting is not None, inputs[0].shape)
            result = backend.run_arithmetic(op, inputs, verdicts)
            self._count(key, verdicts, op.axes, region)
            return op.axes.from_planes(result, region.shape)
        if isinstance(op, Reduction):
            reducer = reducer_for(op, self.graph.ops[op.operands[0]].pixels)
            with np.errstate(all="ignore"):
                state = reducer.add(backend, None, columns_of(operands[0], op.along), None)
                return reducer.finish(state, None)[0].reshape(region.shape)
        assert isinstance(op, Blend)
        result, chosen = backend.memory.empty(region.shape, op.pixels.dtype), op.chosen_in(region)
        for channel in Grid(
            region.shape,
            tuple(1 if count > 1 else side for count, side in zip(chosen.shape, region.shape, strict=True)),
        ):
            number = int(not chosen[fitted(channel, chosen.shape).start])
            backend.memory.copy(blocks[op.operands[number]].part(channel.shifted(region.start)), result[channel.slices])
        return result

    def _repeated(self, array: Any, region: Region, axes: WindowAxes) -> Any:
        """Along x its pixels must really be there."""
        x = axes.order[-1]
        if array.shape[x] < region.shape[x]:
            wide = self.backend.memory.empty((*array.shape[:x], region.shape[x], *array.shape[x + 1 :]), array.dtype)
            self.backend.memory.copy(array, array := wide)
        return array if array.shape == region.shape else np.broadcast_to(array, region.shape)

    def _windowed(self, key: str, op: Filter | Function, region: Region, block: Block) -> Any:
        memory, parts = self.backend.memory, list(op.parts(region))
        if isinstance(op, Filter) and op.is_for_holes and self.backend.name == "cpu":
            parts = [(area, corner) for part, corner in parts for area in _areas_with_holes(op, part, block)]
        result = None if [part for part, _ in parts] == [region] else memory.empty(region.shape, op.pixels.dtype)
        for part, corner in parts:
            made = (
                self._filtered(key, op, part, corner, block)
                if isinstance(op, Filter)
                else self._called(op, part, block)
            )
            if result is None:
                return made
            memory.copy(made, result[part.relative_to(region.start).slices])
        return result

    def _filtered(self, key: str, op: Filter, part: Region, corner: tuple[int, ...], block: Block) -> Any:
        axes, backend, held = op.axes, self.backend, part.grow(op.reach, op.reach)
        # A block that is already extended as this step would do it spares the kernel its edges.
        modes, cval = block.extension or (None, None)
        is_extended = modes is not None and repr(cval) == repr(op.step.cval) and held.intersect(block.region) == held
        if (
            not is_extended
            or any(reach and own != its for reach, own, its in zip(op.reach, op.modes, modes or (), strict=True))
            or any(corner)
        ):
            held = op.need(0, part, op)
        places = (axes.pick_region(each.relative_to(corner)) for each in (held, part))
        current, source = plan_pass(op.step, axes.pick(op.shape, 1), *places), backend.planes_of(block.part(held), axes)
        verdicts = self._verdicts(op.counts, (len(source), *current.shape))
        result = backend.run_pass(source, current, op.missing, None, verdicts)
        self._count(key, verdicts, axes, part)
        return axes.from_planes(result, part.shape)

    def _called(self, op: Function, part: Region, block: Block) -> Any:
        held, backend = op.need(0, part, op), self.backend
        result = backend.memory.empty(held.shape, op.pixels.dtype)
        # One call for each image, where the channels are taken round more than once.
        sides = [
            op.shape[axis] if axis in op.entire else side if axis in op.taken else 1
            for axis, side in enumerate(held.shape)
        ]
        for tile in Grid(held.shape, tuple(sides)):
            index = tuple(span if axis in op.taken else span.start for axis, span in enumerate(tile.slices))
            made = op.function(op.function.array(block.part(held)[index]))
            if made.dtype.newbyteorder("=") != result.dtype:
                raise RunError(f"{op.function.name} returns {made.dtype} for some tiles, and {result.dtype} for others")
            backend.memory.copy(backend.from_host(made.astype(result.dtype, copy=False)), result[index])
        return result[part.relative_to(held.start).slices]

    def _verdicts(self, is_counted: bool, shape: tuple[int, ...]) -> Any:
        return self.backend.memory.empty(shape, _VERDICT) if is_counted and self.tile is not None else None

    def _count(self, key: str, verdicts: Any, axes: WindowAxes, region: Region) -> None:
        """A halo's pixels count for their own tile, and those that are repeated along an axis for the first."""
        if verdicts is None or (tile := self.tile) is None:
            return
        for axis, (length, first) in enumerate(zip(self.graph.ops[key].shape, self.corner, strict=True)):
            tile = tile.along(axis, 0, 1) if length == 1 and tile.start[axis] == first else tile
        if not (part := region.intersect(tile)).size:
            return
        own = axes.from_planes(verdicts, region.shape)[part.relative_to(region.start).slices]
        highest = int(own.max())
        self.casts.add(Casts(int(np.count_nonzero(own == SATURATED)) if highest == SATURATED else 0, {key: highest}))


def _areas_with_holes(op: Filter, region: Region, block: Block) -> list[Region]:
    """Or all of the region, if most have any."""
    holes = missing_among(block.part(region), op.missing.nodata)
    sides = [
        max(_HOLE_AREA, 2 * reach) if axis in op.axes.zyx[1:] else length
        for axis, (reach, length) in enumerate(zip(op.reach, region.shape, strict=True))
    ]
    grid, areas = Grid(region.shape, tuple(sides)), []
    for area in grid:
        if (own := holes[area.slices]).any():
            spans = [np.flatnonzero(own.any(tuple(set(range(own.ndim)) - {axis})))[[0, -1]] for axis in range(own.ndim)]
            box = Region(tuple(int(first) for first, _ in spans), tuple(int(last) + 1 for _, last in spans))
            areas.append(box.shifted(area.start).shifted(region.start))
    return [region] if 2 * sum(each.size for each in areas) > region.size else areas
