"""What a step computes of one block, so that a tile comes out as it would from the whole image."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tilepipe.geometry.edges import axis_modes
from tilepipe.geometry.regions import Region, Shape
from tilepipe.ops.missing import MissingPolicy
from tilepipe.ops.program import ProgramFilter
from tilepipe.ops.rank import RankFilter

if TYPE_CHECKING:
    from tilepipe.ops.calls import WindowCalls

Step = RankFilter | ProgramFilter


@dataclass(frozen=True)
class Pass:
    """One step over one block, in z, y, x.

    The first result's window begins at `offset` in the block, and the step's mode supplies what windows need from
    beyond the block. The `blanked` regions of the result, which has `shape`, are set to the step's `blank`.
    """

    step: Step
    offset: Shape
    shape: Shape
    blanked: tuple[Region, ...] = ()


def pixels_after(step: Step, dtype: np.dtype[Any], missing: MissingPolicy) -> tuple[np.dtype[Any], MissingPolicy]:
    """The type of what `step` makes of pixels of `dtype`, and how its missing pixels are marked."""
    if isinstance(step, ProgramFilter):
        return step.dtype, MissingPolicy(step.nodata, missing.holes, step.masked_type)
    return dtype, missing


def is_python(step: Step) -> bool:
    return isinstance(step, ProgramFilter) and step.parameters.get("language") == "python"


def calls_of(step: Step) -> "WindowCalls | None":
    return step.calls if isinstance(step, ProgramFilter) else None


def has_kernel_to_check(step: Step) -> bool:
    """Whether a user's function was made into code that might differ from it."""
    return is_python(step) and ((calls := calls_of(step)) is None or calls.is_compiled)


def unblanked(step: Step, image: Shape, region: Region) -> Region:
    """The part of `region` where the step's window stays inside the image along its `interior` axes."""
    fits, window = region, step.window
    for axis, mode in enumerate(axis_modes(step.mode)):
        if mode == "interior" and window.shape[axis] > 1:
            fits = fits.along(axis, window.before[axis], image[axis] - window.after[axis])
    return region.intersect(fits)


def plan_pass(step: Step, image: Shape, block: Region, tile: Region) -> Pass:
    """`block` holds all that the windows of `tile` take of the image."""
    window, blanked = step.window, tuple[Region, ...]()
    if "interior" in axis_modes(step.mode):
        blanked = tuple(piece.relative_to(tile.start) for piece in tile.without(unblanked(step, image, tile)))
    return Pass(step, tile.grow(window.before, window.after).relative_to(block.start).start, tile.shape, blanked)
