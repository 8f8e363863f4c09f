"""What each step of a chain computes so that one tile comes out as it would from the whole image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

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


def plan_passes(steps: Sequence[Step], image: Shape, block: Region, tile: Region) -> list[Pass]:
    """The passes from `block`, which is the whole image or holds `tile` and its halo, down to `tile`."""
    whole = Region.whole(image)
    passes = []
    for done, step in enumerate(steps, 1):
        halo = halo_of(steps[done:])
        result = tile.grow(halo, halo)
        # The next step extends this result by its own mode. Only a periodic extension passes through a filter as it is.
        if step.mode != "wrap":
            result = result.intersect(whole)
        window = step.window
        blanked: tuple[Region, ...] = ()
        if step.mode == "interior":
            fits = whole.grow([-side for side in window.before], [-side for side in window.after])
            blanked = tuple(piece.relative_to(result.start) for piece in result.without(fits))
        offset = result.grow(window.before, window.after).relative_to(block.start).start
        passes.append(Pass(step, offset, result.shape, blanked))
        block = result
    return passes
