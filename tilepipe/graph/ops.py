"""The operations of a graph. Each maps a region of its result to the regions of its operands.

Every result has all of the job's axes, with length 1 along those that it lacks, and is repeated along such an axis
where it meets a longer one. A region may reach past the image, which then repeats as it does under `wrap`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilepipe.expressions.graph import DType
from tilepipe.geometry.axes import WindowAxes
from tilepipe.geometry.edges import axis_modes
from tilepipe.geometry.regions import Region, Shape, round_up
from tilepipe.graph.language import Tree
from tilepipe.graph.tile_functions import TileFunction
from tilepipe.ops.missing import MissingPolicy
from tilepipe.ops.passes import Step
from tilepipe.ops.program import Program
from tilepipe.ops.rank import RankRule
from tilepipe.ops.twins import Twin


class Pixels(NamedTuple):
    """Their type as they are held, and how the missing ones are marked."""

    dtype: DType
    missing: MissingPolicy

    @property
    def true_type(self) -> DType:
        return self.missing.true_type(self.dtype)

    @property
    def can_be_missing(self) -> bool:
        return self.dtype.kind == "f" or self.missing.nodata is not None


@dataclass(frozen=True, kw_only=True, eq=False)
class Op:
    """`operands` are keys in its graph. `record` is all that decides its result beside them, as JSON."""

    operands: tuple[str, ...] = ()
    shape: Shape
    pixels: Pixels
    record: Mapping[str, Any]
    text: str = ""  # for the plan
    collapse: str | None = None  # why its type would ruin its result

    @property
    def reach(self) -> Shape:
        return (0,) * len(self.shape)

    @property
    def whole_axes(self) -> Shape:
        """Those along which it needs other pixels than its region's neighbours."""
        return ()

    def need(self, number: int, region: Region, operand: "Op") -> Region | None:
        """The part of that operand from which `region` is computed; None if it takes nothing of it."""
        return fitted(region, operand.shape)


def fitted(region: Region, shape: Shape) -> Region:
    """As much of an image of `shape` as `region` sees of it."""
    spans = ((0, 1) if length == 1 else span for *span, length in zip(region.start, region.stop, shape, strict=True))
    return Region(*zip(*spans, strict=True))


@dataclass(frozen=True, kw_only=True, eq=False)
class Read(Op):
    """An image by its name, or by none a result that an earlier pass has stored."""

    image: str = ""


@dataclass(frozen=True, kw_only=True, eq=False)
class Constant(Op):
    values: NDArray[Any]


@dataclass(frozen=True, kw_only=True, eq=False)
class Windowed(Op):
    """It extends its operand past the image's edge by itself, unless it wraps."""

    @property
    def modes(self) -> tuple[str, ...]:
        return ("nearest",) * len(self.shape)

    def need(self, number: int, region: Region, operand: Op) -> Region:
        spans = []
        for start, stop, reach, length, mode in zip(
            region.start, region.stop, self.reach, self.shape, self.modes, strict=True
        ):
            low, high = start - reach, stop + reach
            is_periodic = mode == "wrap" and length > 1
            spans.append(
                (low, high) if is_periodic else (max(low, start - start % length), min(high, round_up(stop, length)))
            )
        return Region(*zip(*spans, strict=True))

    def parts(self, region: Region) -> Iterator[tuple[Region, Shape]]:
        """`region` cut at every edge that this does not wrap round. Each part has the corner of its own image."""
        cuts = [
            [start, *range(round_up(start + 1, length), stop, length), stop]
            if reach and mode != "wrap"
            else [start, stop]
            for start, stop, reach, length, mode in zip(
                region.start, region.stop, self.reach, self.shape, self.modes, strict=True
            )
        ]
        for spans in product(*map(pairwise, cuts)):
            part = Region(*zip(*spans, strict=True))
            yield part, tuple(start - start % length for start, length in zip(part.start, self.shape, strict=True))


@dataclass(frozen=True, kw_only=True, eq=False)
class Filter(Windowed):
    step: Step
    axes: WindowAxes
    missing: MissingPolicy  # of the operand, with this step's rule for holes
    counts: bool = False  # what its cast does to the values
    is_for_holes: bool = False  # its result is used only where the operand is missing

    @cached_property
    def reach(self) -> Shape:
        return self.axes.spread(self.step.window.reach, 0)

    @cached_property
    def modes(self) -> tuple[str, ...]:
        return self.axes.spread(axis_modes(self.step.mode), "nearest")


@dataclass(frozen=True, kw_only=True, eq=False)
class Function(Windowed):
    """A user's function of a whole tile, which is given the axes `taken`. Of the `entire` ones it is given all."""

    function: TileFunction
    taken: Shape
    halo: Shape
    entire: Shape

    @property
    def reach(self) -> Shape:
        return self.halo

    @property
    def whole_axes(self) -> Shape:
        return self.entire

    def need(self, number: int, region: Region, operand: Op) -> Region:
        needed = super().need(number, region, operand)
        for axis in self.entire:
            length = self.shape[axis]
            needed = needed.along(axis, needed.start[axis] // length * length, round_up(needed.stop[axis], length))
        return needed


@dataclass(frozen=True, kw_only=True, eq=False)
class Arithmetic(Op):
    """Pixel by pixel. The inputs of its program are its operands; `tree` names them by their numbers."""

    tree: Tree
    program: Program
    counting: Program | None  # the same with a last result, as in `ProgramFilter`
    axes: WindowAxes


@dataclass(frozen=True, kw_only=True, eq=False)
class Pick(Op):
    axis: int
    index: int

    @property
    def whole_axes(self) -> Shape:
        return (self.axis,)

    def need(self, number: int, region: Region, operand: Op) -> Region:
        return region.along(self.axis, self.index, self.index + 1)


@dataclass(frozen=True, kw_only=True, eq=False)
class Blend(Op):
    """The first operand in the `chosen` channels, and the second in the others."""

    chosen: NDArray[np.bool_]  # with length 1 along all other axes

    def chosen_in(self, region: Region) -> NDArray[np.bool_]:
        part = fitted(region, self.chosen.shape)
        return np.asarray(self.chosen[np.ix_(*map(np.mod, map(np.arange, part.start, part.stop), self.chosen.shape))])

    def need(self, number: int, region: Region, operand: Op) -> Region | None:
        if not len(places := np.argwhere(self.chosen_in(region) != bool(number))):
            return None
        for axis in np.flatnonzero(np.array(self.chosen.shape) > 1).tolist():
            start = region.start[axis]
            region = region.along(axis, start + int(places[:, axis].min()), start + int(places[:, axis].max()) + 1)
        return fitted(region, operand.shape)


@dataclass(frozen=True, kw_only=True, eq=False)
class Reduction(Op):
    """Of the first `lengths` pixels along `along`: all of them, except in a trial of what follows it."""

    name: str
    along: Shape
    lengths: Shape
    rule: RankRule | None  # for a median or a percentile
    twin: Twin

    @property
    def whole_axes(self) -> Shape:
        return self.along

    @property
    def needs_order(self) -> bool:
        return self.rule is not None or self.name == "majority"

    def need(self, number: int, region: Region, operand: Op) -> Region:
        for axis, length in zip(self.along, self.lengths, strict=True):
            region = region.along(axis, 0, length)
        return region
