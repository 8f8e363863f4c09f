"""What a filter is given, what it returns, and how that becomes a step with a type and a nodata value."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tilepipe.errors import RequestError, require_choice
from tilepipe.expressions.conversions import cast, cast_verdict, computable, saturate, working_float
from tilepipe.expressions.graph import DType, Node
from tilepipe.expressions.operations import (
    BOOL,
    FALSE,
    INT64,
    constant,
    either,
    equal,
    is_nan,
    negate,
    outside_input,
    pixels,
    where,
)
from tilepipe.expressions.reductions import Elements
from tilepipe.geometry.edges import axis_modes
from tilepipe.geometry.pixels import as_pixel, require_pixel
from tilepipe.geometry.windows import Window, make_window
from tilepipe.ops.missing import MissingPolicy
from tilepipe.ops.passes import Step
from tilepipe.ops.program import Original, Pins, Program, ProgramFilter
from tilepipe.ops.twins import Twin
from tilepipe.values import Number, as_number

if TYPE_CHECKING:
    from tilepipe.ops.calls import WindowCalls

# A pixel's size along each axis, or None where that is unknown.
PixelSizes = tuple[float | None, ...]


class WindowOptions(NamedTuple):
    """As the user gave them."""

    size: object
    footprint: Any
    origin: object
    anchor: object


@dataclass(frozen=True)
class Neighbourhood:
    """A window over pixels of `dtype`. `given` has the user's axes, and `axes` says which of them are z, y and x.

    `spacing` goes along the user's axes too, and is empty if nothing is known. With `widens`, an integer result that
    has no sentinel of its own gets one in a wider type, as masked pixels do.
    """

    given: Window
    axes: Sequence[int | None]
    dtype: DType
    missing: MissingPolicy
    spacing: PixelSizes = ()
    widens: bool = False
    pinned: Pins = ()

    @cached_property
    def window(self) -> Window:
        return self.given.on_axes(self.axes)

    @cached_property
    def positions(self) -> NDArray[Any]:
        """The places in the z, y, x box of the window's values, arranged as the user sees them."""
        sides, kept = self.given.shape, [axis for axis in self.axes if axis is not None]
        box = np.arange(math.prod(sides), dtype=np.int32)
        box = box.reshape([sides[axis] for axis in kept] + [1] * (len(sides) - len(kept)))
        arranged = np.moveaxis(box, range(len(kept)), kept)
        return arranged if self.given.is_box else arranged[self.given.footprint]

    @property
    def center_position(self) -> int:
        """The place of the window's own pixel in the z, y, x box, which the footprint need not hold."""
        return int(np.ravel_multi_index(self.window.before, self.window.shape))

    @property
    def center(self) -> Node:
        return outside_input(0, self.dtype)

    @property
    def true_type(self) -> DType:
        return self.missing.true_type(self.dtype)

    @property
    def float_type(self) -> DType:
        return working_float(self.true_type)

    @property
    def nodata(self) -> Number | None:
        """Other than NaN."""
        return None if self.missing.nodata is None or math.isnan(self.missing.nodata) else self.missing.nodata

    def is_missing(self, raw: Node) -> Node:
        is_nodata = FALSE if self.nodata is None else equal(computable(raw), self.nodata)
        return either(is_nan(raw), is_nodata)

    def as_float(self, raw: Node) -> Node:
        value = cast(raw, self.float_type)
        return value if self.nodata is None else where(self.is_missing(raw), np.nan, value)

    @cached_property
    def raw(self) -> Elements:
        """The pixels that are present, in their own type."""
        values = pixels(self.positions, self.dtype, self.dtype.kind == "f")
        return Elements(values, self.window.count, negate(self.is_missing(values)))

    @cached_property
    def floats(self) -> Elements:
        """All the pixels, in the working float, with NaN for the missing ones."""
        return Elements(self.floats_at(self.positions), self.window.count)

    def floats_at(self, positions: ArrayLike) -> Node:
        return pixels(positions, self.float_type, self.is_missing(self.center) != FALSE)


@dataclass(frozen=True)
class Formula:
    """A filter's `value` for any window but an empty one, from a neighbourhood's `floats` or else its `raw` pixels.

    `is_pixel` says that the value is always one of the pixels. `parameters` are whatever else decides it, as JSON.
    """

    value: Node
    of_floats: bool
    is_pixel: bool = False
    is_nan_if_empty: bool = False
    parameters: Mapping[str, Any] = field(default_factory=dict)
    twin: Twin | None = None
    original: Original | None = None
    calls: "WindowCalls | None" = None


class Definition(ABC):
    """A filter with its parameters, before it meets an image."""

    name: str

    @property
    def ndim(self) -> int | None:
        """The window's number of axes, if the parameters tell it."""
        return None

    def window(self, ndim: int, options: WindowOptions) -> Window:
        return make_window(ndim, *options)

    @abstractmethod
    def formula(self, around: Neighbourhood) -> Formula: ...

    def steps(self, around: Neighbourhood, mode: str, cval: object, even: object, dtype: DType | None) -> list[Step]:
        """`mode` has been parsed. `dtype` is the type that the user wants in place of the filter's own."""
        self.check_even(even)
        return [_program_filter(self, around, mode, as_number("cval", cval), dtype)]

    def check_even(self, even: object) -> str:
        if (rule := require_choice("even", even, ("upper", "mean"))) == "mean" and self.name != "median":
            raise RequestError(
                f"even 'mean' averages the two middles of a median; the {self.name} filter has no use for it"
            )
        return rule


def _program_filter(
    definition: Definition, around: Neighbourhood, mode: str, given: Number, dtype: DType | None
) -> ProgramFilter:
    beyond = as_number("cval", require_pixel("cval", given if "constant" in axis_modes(mode) else 0, around.dtype))
    formula = definition.formula(around)
    verdict = None
    if (
        dtype is not None
        and dtype.kind in "iu"
        and dtype != (around.true_type if formula.is_pixel else formula.value.dtype)
    ):
        verdict = cast_verdict(formula.value, dtype, either(_is_hole(formula, around), is_nan(formula.value)))
    # A result in the masked input's own type stays widened, and its mask is written with it.
    masked_type = (
        around.missing.masked_type if (formula.is_pixel if dtype is None else dtype == around.true_type) else None
    )
    if masked_type is not None and around.nodata is not None and not formula.is_pixel:
        value = where(is_nan(formula.value), around.nodata, cast(saturate(formula.value, masked_type), around.dtype))
        formula = replace(formula, value=value, is_pixel=True)
    results, nodata = _with_sentinel(formula, around, dtype if masked_type is None else None, definition.name)
    result_type = formula.value.dtype if dtype is None else dtype
    if around.widens and masked_type is None and results[0].dtype != result_type:
        masked_type = result_type
    blank = _blank(given, around, masked_type or results[0].dtype, nodata) if "interior" in axis_modes(mode) else 0
    seen = around.as_float(around.center) if formula.of_floats else around.center
    program = Program(around.window.shape, around.dtype, seen, results)
    counting = None if verdict is None else replace(program, results=(*results, verdict))
    described = formula.parameters, formula.twin, formula.original, masked_type, counting, formula.calls
    return ProgramFilter(definition.name, around.window, program, mode, beyond, blank, nodata, *described)


def _is_hole(formula: Formula, around: Neighbourhood) -> Node:
    keeps_holes = around.missing.holes == "keep"
    is_hole = around.is_missing(around.center) if keeps_holes else FALSE
    window = around.window
    if formula.is_nan_if_empty or (keeps_holes and (window.is_box or window.footprint[window.before])):
        return is_hole
    return either(is_hole, (around.floats.without_nan() if formula.of_floats else around.raw).is_empty())


def _with_sentinel(
    formula: Formula, around: Neighbourhood, wanted: DType | None, name: str
) -> tuple[tuple[Node, ...], Number | None]:
    """The program's results, and the nodata value of the first."""
    dtype = formula.value.dtype if wanted is None else wanted
    value, is_hole, nodata = saturate(formula.value, dtype), _is_hole(formula, around), around.nodata
    if formula.is_pixel and dtype == around.dtype:
        if is_hole != FALSE:
            sentinel = where(around.is_missing(around.center), around.center, np.nan if nodata is None else nodata)
            value = where(is_hole, sentinel, value)
        return (value,), around.missing.nodata
    if dtype.kind == "f":
        return (where(is_hole, np.nan, value),), None if around.missing.nodata is None else math.nan
    is_hole = either(is_hole, is_nan(formula.value))
    if is_hole == FALSE:
        return (value,), None
    if around.widens and dtype.itemsize < 8:
        wide = np.dtype(f"i{2 * dtype.itemsize}")
        marker = int(np.iinfo(wide).min)
        return (where(is_hole, marker, cast(value, wide)),), marker
    if around.widens:
        marker = int(np.iinfo(dtype).min or np.iinfo(dtype).max)
    elif wanted is not None and dtype != BOOL and nodata is not None and as_pixel(nodata, dtype) is not None:
        marker = int(nodata)
    elif dtype == INT64:
        marker = int(np.iinfo(dtype).min)
    elif nodata is None:
        return (value, is_hole), None
    else:
        what = f"nodata ({nodata})" if around.missing.masked_type is None else "masked"
        name = "the filter" if name == "convert" else name  # a step that the user never named
        raise RequestError(
            f"{name} would give {dtype}, which has no value to mark the pixels that are {what}; "
            "ask for float32 (--dtype, or output= in Python), name a value with --out-nodata, "
            "or filter those pixels too with --nodata none"
        )
    neighbour = marker - 1 if marker == np.iinfo(dtype).max else marker + 1
    return (where(is_hole, marker, where(equal(value, marker), constant(neighbour, dtype), value)),), marker


def _blank(cval: Number, around: Neighbourhood, dtype: DType, nodata: Number | None) -> Number:
    means_missing = math.isnan(cval) or (around.nodata is not None and as_pixel(cval, around.dtype) == around.nodata)
    if means_missing and nodata is not None:
        return nodata
    if (pixel := as_pixel(cval, dtype)) is None:
        raise RequestError(f"cval {cval} does not fit the result's type, {dtype}; give a value that the type holds")
    return as_number("cval", pixel)
