"""The kernels that a program becomes. Fields come first, each an array or several of the result's shape."""

import math
from dataclasses import dataclass
from functools import cached_property

from tilepipe.expressions.graph import DType, Node
from tilepipe.expressions.operations import UINT16
from tilepipe.geometry.regions import Region, Shape
from tilepipe.geometry.windows import Window
from tilepipe.ops.missing import MissingPolicy
from tilepipe.ops.rank import RankFilter, RankRule
from tilepipe.values import Number


@dataclass(frozen=True, eq=False)
class Stencil:
    """A kernel that visits the pixels of each window.

    For a tile of windows it first works out `planes` from each source pixel, input 0, under `box`. Pixel leaves read
    those, at positions that count through the window's `shape`. Other inputs are arrays of the results' shape.
    """

    source_type: DType
    planes: tuple[Node, ...]
    shape: Shape
    box: Region
    inputs: tuple[DType, ...]
    results: tuple[Node, ...]

    def span(self, tile: Shape) -> Shape:
        return tuple(length + side - 1 for length, side in zip(tile, self.box.shape, strict=True))

    def staged_bytes(self, tile: Shape) -> int:
        return math.prod(self.span(tile)) * sum(plane.dtype.itemsize for plane in self.planes)


@dataclass(frozen=True, eq=False)
class Scan:
    """A kernel that combines each run of `side` states along axis 2, in about three steps a result for any `side`.

    It is van Herk's, and Gil and Werman's, method with the cuts at multiples of a fixed `chunk`. Each of a chunk's
    windows is a suffix of the chunk, a middle that all share, and a prefix of what follows. The middle is a few odd
    states and the totals of earlier prefixes. Nothing is subtracted, so no value disturbs a window that it is not in.

    `element` makes a state of the sources, and `combined` one of two. `results` take the inputs, and then the state.
    Inputs and results have axes 2 and 3 swapped if the scan `turns`, so that the next one can run along the other.
    """

    sources: tuple[DType, ...]
    element: tuple[Node, ...]
    identity: tuple[Node, ...]
    combined: tuple[Node, ...]
    side: int
    turns: bool
    inputs: tuple[DType, ...]
    results: tuple[Node, ...]

    def unturned(self, result: Shape) -> Shape:
        return (*result[:2], result[3], result[2]) if self.turns else result

    def cuts(self, most: int) -> tuple[int, int, int]:
        """The chunk's length, a power of two up to `most`; and the odd states and the totals in a middle."""
        chunk = min(most, 1 << self.side.bit_length() - 1)
        return chunk, self.side % chunk, self.side // chunk - 1


@dataclass(frozen=True)
class Sweep:
    """A reduction over `box`: a scan along z if the box is deep, and then along y and x."""

    box: Region
    scans: tuple[Scan, ...]


@dataclass(frozen=True)
class Separable:
    """Stencils that are each one line long, and read the result of the one before."""

    lines: tuple[Stencil, ...]


@dataclass(frozen=True)
class RuledRank(RankFilter):
    fixed_rule: RankRule = RankRule(1.0, 0.0, 2.0)  # noqa: RUF009  # a tuple

    @property
    def rule(self) -> RankRule:
        return self.fixed_rule


@dataclass(frozen=True)
class Ranking:
    """A rank filter, whose window begins at `start` in the program's."""

    start: Shape
    step: RuledRank


@dataclass(frozen=True)
class Chords:
    """A reduction over a footprint that begins at `start`, with parts as a `Scan` has."""

    start: Shape
    window: Window
    element: Node
    identity: Node
    combined: Node
    may_overlap: bool  # a pixel that is taken twice changes nothing

    @property
    def dtype(self) -> DType:
        return self.element.dtype


@dataclass(frozen=True)
class Commonest:
    """The least of the commonest present pixels of a window that begins at `start`."""

    start: Shape
    window: Window
    dtype: DType
    nodata: Number | None


@dataclass(frozen=True)
class Classes:
    """For each window that begins at `start`, the different results of `keys` that are not `missing`, in order.

    Its arrays are the counts and perhaps the values. They have `room` + 1 rows for each row of results: the first of
    the counts is the length of the list in the others.
    """

    start: Shape
    window: Window
    keys: Stencil  # of one pixel
    missing: MissingPolicy
    room: int
    has_values: bool

    @property
    def dtypes(self) -> list[DType]:
        return [UINT16, self.keys.results[0].dtype][: 1 + self.has_values]


Field = Sweep | Separable | Ranking | Chords | Commonest | Classes


@dataclass(frozen=True)
class Stages:
    """The inputs of the `last` stage are the windows' centers, and then each array of each field."""

    fields: tuple[Field, ...]
    last: Stencil | Sweep

    @cached_property
    def kernels(self) -> list[Stencil | Scan]:
        every = [each.keys if isinstance(each, Classes) else each for each in (*self.fields, self.last)]
        stages = [stage for stage in every if isinstance(stage, Sweep | Separable | Stencil)]
        lists = [s.scans if isinstance(s, Sweep) else s.lines if isinstance(s, Separable) else (s,) for s in stages]
        return [kernel for kernels in lists for kernel in kernels]

    @cached_property
    def bytes_between(self) -> int:
        """For each pixel, in the arrays that pass from one kernel to another, other than lists."""
        passed = [result.dtype for kernel in self.kernels[:-1] for result in kernel.results]
        passed += [field.dtype for field in self.fields if isinstance(field, Chords | Commonest)]
        ranked = sum(isinstance(field, Ranking) for field in self.fields) * self.kernels[-1].inputs[0].itemsize
        return ranked + sum(dtype.itemsize for dtype in passed)

    @cached_property
    def list_bytes(self) -> int:
        lists = [field for field in self.fields if isinstance(field, Classes)]
        return sum((each.room + 1) * dtype.itemsize for each in lists for dtype in each.dtypes)
