"""Finds out whether a function of whole tiles gives other pixels where the tiles are cut otherwise."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.errors import RunError
from tilepipe.geometry.edges import Reader
from tilepipe.geometry.regions import Region, Shape
from tilepipe.graph.graph import Graph
from tilepipe.graph.ops import Function, Reduction, fitted
from tilepipe.runtime.spot_check import PLACES, tried

# Of the tiles that are tried. A network that pools needs its tiles to start at multiples of its stride.
_SIDE, _DEPTH = 128, 8
_MOST_TRIED_HALO = 512
# Of the result's range: what another order of summing may do.
_TOLERANCE = 1e-5


def check_seams(graph: Graph, readers: Mapping[str, Reader], region: Region, tile: Shape, backend: str) -> None:
    """At a few seams of the real tiles, and where `region` ends inside the image. Runs where the tiles do."""
    graph = graph.for_trials()
    reduced, run = graph.under(graph.of_kind(Reduction)).ops, partial(tried, readers=readers, backend=backend)
    for key, op in graph.of_kind(Function).items():
        inside, sides = fitted(region, op.shape), [_side(op, axis) for axis in range(len(op.shape))]
        for axis, shares in itertools.product(set(op.taken) - set(op.entire), PLACES):
            # A reduction cuts the image in its own way.
            step = sides[axis] // 2 if key in reduced and tile[axis] >= inside.shape[axis] else tile[axis]
            ends = [*range(inside.start[axis], inside.stop[axis], step), inside.stop[axis]]
            if seams := [each for each in ends if 0 < each < op.shape[axis]]:
                room = (max(0, length - side) for length, side in zip(inside.shape, sides, strict=True))
                start = [inside.start[each] + int(shares[1] * free) for each, free in enumerate(room)]
                start[axis] = (seam := seams[int(shares[0] * len(seams))]) - sides[axis] // 2
                _check(key, op, axis, seam, Region.at(start, sides).intersect(Region.whole(op.shape)), graph, run)


def _side(op: Function, axis: int) -> int:
    if axis not in op.taken or axis in op.entire:
        return op.shape[axis] if axis in op.entire else 1
    return 2 * (_SIDE if axis in op.taken[-2 - len(op.entire) :] else _DEPTH)


def _check(key: str, op: Function, axis: int, seam: int, patch: Region, graph: Graph, run: Callable[..., Any]) -> None:
    def gap_under(halo: Shape) -> float:
        changed = Graph({**graph.ops, key: replace(op, halo=halo)})
        parts = patch, patch.along(axis, patch.start[axis], seam), patch.along(axis, seam, patch.stop[axis])
        across, *halves = (run(changed, wanted={key: part})[key] for part in parts)
        return _gap(across, np.concatenate(halves, axis))

    if not (gap := gap_under(op.halo)):
        return
    reach, advice = op.halo[axis], "give it a greater halo"
    # A halo that takes in the whole image would cure anything.
    while (reach := max(1, 2 * reach)) <= min(_MOST_TRIED_HALO, max(seam, op.shape[axis] - seam) // 2):
        advice = f"no halo up to {reach} cures that, so it may use the whole tile, as a normalisation does"
        if not gap_under(tuple(max(own, reach) if each == axis else own for each, own in enumerate(op.halo))):
            advice = f"a halo of {reach} was enough here"
            break
    raise RunError(
        f"the result of {op.function.name} depends on the tiling: with its halo of {op.halo[axis]}, pixels beside "
        f"the seam at {seam} of the axis {list(op.record['halo'])[op.taken.index(axis)]} change by up to {gap:.3g} "
        f"when the tile is shifted; {advice}"
    )


def _gap(one: NDArray[Any], other: NDArray[Any]) -> float:
    """0 if rounding explains it."""
    one, other, is_float = one.astype(float), other.astype(float), one.dtype.kind == "f"
    with np.errstate(invalid="ignore"):
        gaps = np.where(
            (one == other) | (np.isnan(one) & np.isnan(other)), 0, np.nan_to_num(abs(one - other), nan=np.inf)
        )
    if not is_float:
        return 0 if gaps.max() <= 1 < np.ptp(one) / 16 and np.count_nonzero(gaps) <= gaps.size // 10_000 else gaps.max()
    return 0 if gaps.max() <= _TOLERANCE * np.abs(one[np.isfinite(one)]).max(initial=0) else gaps.max()
