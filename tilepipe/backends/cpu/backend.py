"""Hands each part of a block to the right CPU kernel."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.backends import algorithms
from tilepipe.backends.base import Backend
from tilepipe.backends.cpu.launch import (
    FLAG_AREA,
    SCAN_LANES,
    Gaps,
    make_selection,
    run_bisection,
    run_chords,
    run_classes,
    run_histogram,
    run_network,
    run_scan,
    run_sorted_line,
    run_stencil,
    run_tally,
    run_tile_sort,
)
from tilepipe.backends.cpu.tile_shape import piece_pixels
from tilepipe.backends.keys import bits_type
from tilepipe.backends.programs.runner import Reading
from tilepipe.backends.programs.stages import Chords, Classes, Commonest, Scan, Stages, Stencil
from tilepipe.backends.timeline import timed
from tilepipe.geometry.edges import read_extended
from tilepipe.geometry.pixels import missing_among
from tilepipe.geometry.regions import Region, Shape, ceil_div
from tilepipe.ops.missing import MissingPolicy
from tilepipe.ops.passes import Pass
from tilepipe.ops.rank import LOWER_MIDDLE, RankFilter, RankRule

_GENERAL_KERNELS = {
    algorithms.BISECTION: run_bisection,
    algorithms.HISTOGRAM: run_histogram,
    algorithms.SORTED_LINE: run_sorted_line,
    algorithms.TILE_SORT: run_tile_sort,
}
# For fewer results beside missing pixels, a second network is not worth compiling.
LEAST_FOR_GAP_NETWORK = 2**16


class CpuBackend(Backend):
    name = "cpu"

    def filter_block(self, block: NDArray[Any], current: Pass, missing: MissingPolicy, out: Any = None) -> NDArray[Any]:
        if block.strides[-1] != block.itemsize:
            block = np.ascontiguousarray(block)
        with timed("kernel"):
            result: NDArray[Any] = self.run_pass(block, current, missing, out)
        return result

    def tally(self, keys: Any, present: Any, lows: Any, shift: int, counts: Any) -> None:
        run_tally(keys, present, lows, shift, counts)

    def _empty(self, shape: Shape, dtype: np.dtype[Any]) -> Any:
        return np.empty(shape, dtype)

    def _fill(self, array: Any, value: float) -> None:
        array.fill(value)

    def _piece_pixels(self, stages: Stages) -> int:
        return piece_pixels(stages)

    def _temporary(self, shape: Shape, dtype: np.dtype[Any]) -> Any:
        # Rows an odd number of vectors apart spread over all of the cache's sets.
        return np.empty((*shape[:3], SCAN_LANES * (ceil_div(shape[3], SCAN_LANES) | 1)), dtype)[..., : shape[3]]

    def _chords(self, chords: Chords, reading: Reading, out: Any) -> None:
        run_chords(chords, _pixels_under(reading, Region.whole(out.shape), chords.window.shape), out)

    def _commonest(self, field: Commonest, reading: Reading, out: Any) -> None:
        pixels = _pixels_under(reading, Region.whole(out.shape), field.window.shape)
        run_classes(pixels, field.window, MissingPolicy(field.nodata), 0, None, out)

    def _classes(self, field: Classes, reading: Reading, counts: Any, values: Any) -> None:
        run_classes(reading.arrays[0], field.window, field.missing, field.room, counts, values)

    def _stencil(self, stencil: Stencil, reading: Reading, inputs: Sequence[Any], outs: Sequence[Any]) -> None:
        run_stencil(stencil, _pixels_under(reading, Region.whole(outs[0].shape), stencil.box.shape), inputs, outs)

    def _scan(self, scan: Scan, reading: Reading, inputs: Sequence[Any], outs: Sequence[Any]) -> None:
        sources = reading.arrays
        if not reading.is_temporary:
            pixels = _pixels_under(reading, Region.whole(scan.unturned(outs[0].shape)), (1, scan.side, 1))
            sources = [self._temporary(pixels.shape, pixels.dtype)]
            sources[0][...] = pixels
        run_scan(scan, sources, inputs, outs)

    def _filter(self, source: Any, out: Any, step: RankFilter, offset: Shape, missing: MissingPolicy) -> None:
        flags = _select(source, out, step, step.rule, offset, missing)
        if step.even != "mean":
            return
        whole = Region.whole(out.shape)
        if step.window.count % 2 == 0:
            _select(source, lower := np.empty_like(out), step, LOWER_MIDDLE, offset, missing)
            _average(lower, out, missing)
        # An odd window has two middles only where pixels are missing.
        elif flags is None:
            reading = Reading([source], offset, step.mode, step.cval)
            if missing_among(_pixels_under(reading, whole, step.window.shape), missing.nodata).any():
                _run_general_kernel(source, lower := np.empty_like(out), whole, step, LOWER_MIDDLE, offset, missing)
                _average(lower, out, missing)
        elif flags.any():
            _finish_flagged(source, lower := out.copy(), flags, step, LOWER_MIDDLE, offset, missing)
            for region in _flagged_regions(flags, whole):
                _average(lower[region.slices], out[region.slices], missing)


def _select(
    source: Any, out: Any, step: RankFilter, rule: RankRule, offset: Shape, missing: MissingPolicy
) -> NDArray[np.bool_] | None:
    """Put the value that `rule` picks from each window into `out`. Returns a network's flags, if one ran."""
    rank = rule.among(step.window.count)
    rows = algorithms.cpu_network_rows(
        step.window, rank, source.dtype, algorithms.compile_share(step.window, step.even)
    )
    if not rows:
        _run_general_kernel(source, out, Region.whole(out.shape), step, rule, offset, missing)
        return None
    flags = run_network(source, out, step, rank, rows, offset, missing)
    _finish_flagged(source, out, flags, step, rule, offset, missing)
    return flags


def _finish_flagged(
    source: Any,
    out: Any,
    flags: NDArray[np.bool_],
    step: RankFilter,
    rule: RankRule,
    offset: Shape,
    missing: MissingPolicy,
) -> None:
    window, flagged = step.window, min(out.size, int(np.count_nonzero(flags)) * math.prod(FLAG_AREA))
    if flagged >= LEAST_FOR_GAP_NETWORK and (network := algorithms.cpu_gap_network(window, rule, source.dtype)):
        rows, ranks = network
        gaps = Gaps(ranks, window.before, missing.holes == "keep")
        flags = run_network(source, out, step, ranks[0], rows, offset, missing, gaps, flags)
    for region in _flagged_regions(flags, Region.whole(out.shape)):
        _run_general_kernel(source, out, region, step, rule, offset, missing)


def _average(lower: Any, upper: Any, missing: MissingPolicy) -> None:
    """Replace `upper` by its mean with `lower`, unless that mean would read as a missing pixel."""
    if upper.dtype.kind == "f":
        with np.errstate(over="ignore", invalid="ignore", under="ignore"):
            mean = np.add(lower, upper, dtype=np.float64) / 2
            if upper.itemsize == 8:
                mean = np.where(np.isinf(mean), lower / 2 + upper / 2, mean)
            mean = mean.astype(upper.dtype)
        usable = ~np.isnan(mean)
    else:
        if upper.dtype.kind == "b":
            lower, upper = lower.view(np.uint8), upper.view(np.uint8)
        # The floor of the mean without overflow; then halves go to the even side.
        mean = (lower & upper) + ((lower ^ upper) >> 1)
        mean += (lower ^ upper) & mean & 1
        usable = np.True_
    np.copyto(upper, mean, where=usable if missing.nodata is None else usable & (mean != missing.nodata))


def _pixels_under(reading: Reading, region: Region, window: Shape) -> NDArray[Any]:
    (source,), offset = reading.arrays, reading.offset
    after = [start + side - 1 for start, side in zip(offset, window, strict=True)]
    needed = region.grow([0, *(-start for start in offset)], [0, *after])
    return read_extended(
        lambda part: source[part.slices], source.shape, needed, reading.mode, source.dtype.type(reading.cval)
    )


def _run_general_kernel(
    source: Any, out: Any, region: Region, step: RankFilter, rule: RankRule, offset: Shape, missing: MissingPolicy
) -> None:
    window, dtype, bits = step.window, source.dtype, bits_type(source.dtype)
    pixels = _pixels_under(Reading([source], offset, step.mode, step.cval), region, window.shape)
    run = _GENERAL_KERNELS[algorithms.cpu_general_algorithm(window, dtype)]
    run(pixels.view(bits), out[region.slices].view(bits), window, make_selection(window, rule, dtype, missing))


def _flagged_regions(flags: NDArray[np.bool_], region: Region) -> list[Region]:
    """The flagged areas of `region`, joined along x; or all of it, if most are flagged."""
    flagged = np.count_nonzero(flags)
    if 2 * flagged > flags.size:
        return [region]
    if not flagged:
        return []
    edges = np.argwhere(np.diff(flags, prepend=False, append=False)).tolist()
    runs = []
    for (plane, z, row, first), (*_, stop) in zip(edges[::2], edges[1::2], strict=True):
        start = np.add(region.start, (plane, z, row * FLAG_AREA[0], first * FLAG_AREA[1])).tolist()
        runs.append(Region.at(start, (1, 1, FLAG_AREA[0], (stop - first) * FLAG_AREA[1])).intersect(region))
    return runs
