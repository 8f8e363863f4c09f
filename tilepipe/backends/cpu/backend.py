"""Hands each part of a block to the right CPU kernel."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.backends import algorithms
from tilepipe.backends.base import Backend
from tilepipe.backends.cpu.histogram import run_histogram
from tilepipe.backends.cpu.network import CELL, least_shape, run_network
from tilepipe.backends.cpu.pixels import make_selection
from tilepipe.backends.cpu.tile_sort import run_tile_sort
from tilepipe.backends.keys import bits_of, bits_type, missing_bits
from tilepipe.filters.chain import Pass
from tilepipe.filters.missing import MissingPolicy
from tilepipe.filters.rank import RankFilter, RankRule
from tilepipe.geometry.edges import read_extended
from tilepipe.geometry.regions import Region, Shape


class CpuBackend(Backend):
    name = "cpu"

    def filter_block(self, block: NDArray[Any], passes: Sequence[Pass], missing: MissingPolicy) -> NDArray[Any]:
        if block.strides[-1] != block.itemsize:
            block = np.ascontiguousarray(block)
        result: NDArray[Any] = self.run_passes(block, passes, missing)
        return result

    def _empty(self, shape: Shape, dtype: np.dtype[Any]) -> Any:
        return np.empty(shape, dtype)

    def _fill(self, array: Any, value: float) -> None:
        array.fill(value)

    def _select(
        self, source: Any, out: Any, step: RankFilter, rule: RankRule, offset: Shape, missing: MissingPolicy
    ) -> None:
        selector = _Selector(source, out, step, rule, offset, missing)
        if algorithms.cpu_algorithm(step.window, source.dtype) == algorithms.NETWORK:
            selector.by_network()
        else:
            selector.by_general_kernel(Region.whole(out.shape))

    def _average(self, lower: Any, upper: Any, missing: MissingPolicy) -> None:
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


class _Selector:
    """One selection over one block. Regions are those of the result, with the axes (plane, z, y, x)."""

    def __init__(
        self, source: Any, out: Any, step: RankFilter, rule: RankRule, offset: Shape, missing: MissingPolicy
    ) -> None:
        self.dtype, self.step, self.rule, self.missing = source.dtype, step, rule, missing
        self.source, self.out = source.view(bits_type(self.dtype)), out.view(bits_type(self.dtype))
        self.before = (0, *(-start for start in offset))
        self.after = (0, *(start + side - 1 for start, side in zip(offset, step.window.shape, strict=True)))

    def by_general_kernel(self, region: Region) -> None:
        window = self.step.window
        is_histogram = algorithms.cpu_general_algorithm(window, self.dtype) == algorithms.HISTOGRAM
        selection = make_selection(window, self.rule, self.dtype, self.missing)
        run = run_histogram if is_histogram else run_tile_sort
        run(self._pixels_under(region), self.out[region.slices], window, selection)

    def by_network(self) -> None:
        """A network is so fast that padding the block would double the time, so only its rim is copied."""
        whole = Region.whole(self.out.shape)
        inner = Region.whole(self.source.shape).grow([-n for n in self.before], [-n for n in self.after])
        inner = whole.intersect(inner)
        for region in [inner, *whole.without(inner)] if inner.size else [whole]:
            for spoiled in _flagged_regions(self._run_network(region), region):
                self.by_general_kernel(spoiled)

    def _run_network(self, region: Region) -> NDArray[np.bool_]:
        window = self.step.window
        pixels, out = self._pixels_under(region), self.out[region.slices]
        arguments = window, self.rule.among(window.count), self.dtype, missing_bits(self.dtype, self.missing)
        lacking = [
            max(0, least - has) for least, has in zip(least_shape(window, self.dtype), out.shape[2:], strict=True)
        ]
        if not any(lacking):
            return run_network(pixels, out, *arguments)
        # The kernel reads on past the end of a short row, into the next; `spare` covers the last one.
        spare = lacking[0] * pixels.shape[3] + lacking[1]
        flat = np.empty(pixels.size + spare, pixels.dtype)
        flat[: pixels.size].reshape(pixels.shape)[...] = pixels
        flat[pixels.size :] = flat[0]
        roomy = np.empty((*out.shape[:2], out.shape[2] + lacking[0], out.shape[3] + lacking[1]), out.dtype)
        flags = run_network(flat[: pixels.size].reshape(pixels.shape), roomy, *arguments)
        out[...] = roomy[:, :, : out.shape[2], : out.shape[3]]
        return flags

    def _pixels_under(self, region: Region) -> NDArray[Any]:
        cval = self.source.dtype.type(bits_of(self.step.cval, self.dtype))
        needed = region.grow(self.before, self.after)
        return read_extended(lambda part: self.source[part.slices], self.source.shape, needed, self.step.mode, cval)


def _flagged_regions(flags: NDArray[np.bool_], region: Region) -> list[Region]:
    """The flagged cells of `region`, joined along x; or all of it, if most are flagged."""
    flagged = np.count_nonzero(flags)
    if 2 * flagged > flags.size:
        return [region]
    if not flagged:
        return []
    edges = np.argwhere(np.diff(flags, prepend=False, append=False)).tolist()
    runs = []
    for (plane, z, row, first), (*_, stop) in zip(edges[::2], edges[1::2], strict=True):
        start = np.add(region.start, (plane, z, row * CELL[0], first * CELL[1])).tolist()
        runs.append(Region.at(start, (1, 1, CELL[0], (stop - first) * CELL[1])).intersect(region))
    return runs
