"""Filters an array by a function that is called for each window: in worker processes, if it holds Python's lock."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.arrays.request import ArrayRequest
from tilepipe.backends.choice import load_backend
from tilepipe.geometry.edges import axis_modes, read_extended
from tilepipe.geometry.regions import Grid, Region, ceil_div
from tilepipe.ops.missing import MissingPolicy
from tilepipe.ops.passes import Pass, calls_of
from tilepipe.options import ClusterOptions
from tilepipe.planner.resources import Load, local_resources

_PIECES_A_WORKER, _MOST_PIECE_SECONDS = 8, 10
# A shorter wait needs no explanation.
_TOLD_SECONDS = 2


def filter_by_calls(array: NDArray[Any], request: ArrayRequest, cores: int, here: Callable[..., Any]) -> Any:
    """`here` does it in this process, with so many `threads`."""
    calls = calls_of(request.step)
    assert calls is not None
    seconds = array.size * calls.seconds
    load = Load(python_seconds=seconds * (not calls.is_compiled and calls.can_travel))
    resources = local_resources(ClusterOptions(backend="cpu"), load)[0]
    workers = min(cores, resources.workers)
    level = logging.WARNING if seconds > _TOLD_SECONDS else logging.INFO
    note = calls.note(array.size, cores if calls.is_compiled else max(1, workers))
    logging.getLogger("tilepipe").log(level, "note: %s", note)
    if workers < 2:
        return here(threads=cores if calls.is_compiled else 1)
    from tilepipe.runtime.cluster import start_cluster

    step, source = request.step, request.axes.to_planes(array.astype(request.dtype, copy=False))
    result, sides = np.empty(source.shape, request.result_type), list(source.shape)
    while math.prod(sides) > max(1, array.size / max(_PIECES_A_WORKER * workers, seconds / _MOST_PIECE_SECONDS)):
        sides[sides.index(max(sides))] = ceil_div(max(sides), 2)
    halo, modes = (0, *step.window.reach), ("nearest", *axis_modes(step.mode))
    with start_cluster(replace(resources, workers=workers, threads=workers)) as client:
        pieces = {}
        for piece in Grid(source.shape, tuple(sides)):
            held, cval = piece.grow(halo, halo), source.dtype.type(step.cval)
            block = np.ascontiguousarray(
                read_extended(lambda part: source[part.slices], source.shape, held, modes, cval)
            )
            current = request.pass_between(*(Region(each.start[1:], each.stop[1:]) for each in (held, piece)))
            pieces[
                client.submit(_filtered, client.scatter(block, hash=False), current, request.missing, pure=False)
            ] = piece
        for future, piece in pieces.items():
            result[piece.slices] = future.result()
    return np.ascontiguousarray(request.axes.from_planes(result, array.shape))


def _filtered(block: NDArray[Any], current: Pass, missing: MissingPolicy) -> Any:
    return load_backend("cpu").run_pass(block, current, missing)
