"""What each step of a chain computes so that one tile comes out as it would from the whole image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilepipe.geometry.axes import WindowAxes
from tilepipe.geometry.edges import axis_modes
from tilepipe.geometry.regions import Region, Shape
from tilepipe.ops.missing import MissingPolicy
from tilepipe.ops.program import ProgramFilter
from tilepipe.ops.rank import RankFilter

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


def pixels_after(
    steps: Sequence[Step], dtype: np.dtype[Any], missing: MissingPolicy
) -> tuple[np.dtype[Any], MissingPolicy]:
    """The type of what `steps` make of pixels of `dtype`, and how its missing pixels are marked."""
    for step in reversed(steps):
        if isinstance(step, ProgramFilter):
            return step.dtype, MissingPolicy(step.nodata, missing.holes, step.masked_type)
    return dtype, missing


def is_traced(step: Step) -> bool:
    return isinstance(step, ProgramFilter) and step.parameters.get("language") == "python"


def halo_of(steps: Sequence[Step]) -> Shape:
    """Pixels needed on each side of a tile. Both sides get the longer reach: a reflection takes from the other one."""
    return tuple(sum(step.window.reach[axis] for step in steps) for axis in range(3))


def wrapped_axes(steps: Sequence[Step]) -> list[set[bool]]:
    """For z, y and x, whether the steps wrap along it. A chain's must agree, but a flat window has no say on z."""
    return [
        {axis_modes(step.mode)[axis] == "wrap" for step in steps if axis or step.window.shape[0] > 1}
        for axis in range(3)
    ]


def reading_modes(steps: Sequence[Step], axes: WindowAxes) -> tuple[str, ...]:
    """How each of the input's axes is extended, for a tile's halo."""
    pairs = zip(axis_modes(steps[0].mode), wrapped_axes(steps), strict=True)
    modes = ["wrap" if True in wraps else "nearest" if first == "wrap" else first for first, wraps in pairs]
    return axes.spread(modes, "nearest")


def unblanked(step: Step, image: Shape, region: Region) -> Region:
    """The part of `region` where the step's window stays inside the image along its `interior` axes."""
    fits, window = region, step.window
    for axis, mode in enumerate(axis_modes(step.mode)):
        if mode == "interior" and window.shape[axis] > 1:
            fits = fits.along(axis, window.before[axis], image[axis] - window.after[axis])
    return region.intersect(fits)


def plan_passes(steps: Sequence[Step], image: Shape, block: Region, tile: Region) -> list[Pass]:
    """The passes from `block`, which is the whole image or holds `tile` and its halo, down to `tile`."""
    passes, wrapped = [], wrapped_axes(steps)
    for done, step in enumerate(steps, 1):
        halo = halo_of(steps[done:])
        result = tile.grow(halo, halo)
        # The next step extends this result by its own mode. Only a periodic extension passes through a filter as it is.
        for axis, (wraps, length) in enumerate(zip(wrapped, image, strict=True)):
            if halo[axis] and True not in wraps:
                result = result.along(axis, max(result.start[axis], 0), min(result.stop[axis], length))
        window = step.window
        blanked: tuple[Region, ...] = ()
        if "interior" in axis_modes(step.mode):
            blanked = tuple(piece.relative_to(result.start) for piece in result.without(unblanked(step, image, result)))
        offset = result.grow(window.before, window.after).relative_to(block.start).start
        passes.append(Pass(step, offset, result.shape, blanked))
        block = result
    return passes
