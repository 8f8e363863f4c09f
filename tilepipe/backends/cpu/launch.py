"""What each CPU kernel is called with, its scratch memory included. None of this loads Numba.

A general kernel's `source` and `out` are unsigned views, and its `source` holds every window whole.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tilepipe.backends.algorithms import COUNTING_TILES
from tilepipe.backends.cpu.loader import run_kernel
from tilepipe.backends.cpu.tile_shape import chords_span, counting_span, largest_tile, stencil_span
from tilepipe.backends.keys import bits_of, bits_type, key_format, missing_bits
from tilepipe.backends.moves import changed_pixels
from tilepipe.backends.programs.chords import runs_covering
from tilepipe.backends.programs.stages import Chords, Scan, Stencil
from tilepipe.geometry.edges import MODES
from tilepipe.geometry.regions import Shape, ceil_div, round_up
from tilepipe.geometry.windows import Window
from tilepipe.ops.missing import MissingPolicy
from tilepipe.ops.rank import UPPER_MIDDLE, RankFilter, RankRule

VECTOR_BYTES = 64
# Rows and columns of the areas in which a network flags windows that hold a missing pixel. Its blocks divide them.
FLAG_AREA = (32, 128)
BISECTION_LANES = 64  # results of a row that are found together
BINS = 256
STRIPE = 1024  # results across; the histograms of a stripe stay in the second-level cache
WORD = 64  # sorted pixels that are tested at once
MOVE_LANES = 32  # entering or leaving pixels that are compared at once
MAX_DIGIT_BITS = 12
SCAN_LANES = 16  # results are finished, and turned, in squares of this side
SORTED_LINE_STRETCH = 8192  # results after which a window is sorted anew
_LEAST_LANES_SHARE = 1 / 4


class Selection(NamedTuple):
    """Run-time values, so that one compiled kernel serves every type of a width, every window and every rank."""

    flip: np.uint64
    negative_flip: np.uint64
    infinity: np.uint64
    nodata_mask: np.uint64
    nodata_value: np.uint64
    sentinel: np.uint64
    keep_holes: bool
    rule: RankRule
    pixels: int
    shape: Shape
    before: Shape


def make_selection(window: Window, rule: RankRule, dtype: np.dtype[Any], missing: MissingPolicy) -> Selection:
    bits = map(np.uint64, (*key_format(dtype), *missing_bits(dtype, missing)))
    return Selection._make((*bits, missing.holes == "keep", rule, window.count, window.shape, window.before))


class Layout(NamedTuple):
    """A pixel's place in a tile is z << z_shift | y << y_shift | x. Runs are rows of (offset, mask of pixels)."""

    tile: Shape
    z_shift: int
    y_shift: int
    runs: NDArray[np.int64]
    run_starts: Shape  # where the runs for a move along z, y and x, and those of the whole window, begin and end
    footprint: NDArray[np.uint8]
    step_down: NDArray[np.int64]  # rows of the offsets of a pixel that enters and one that leaves
    circle: int  # if not 0, the footprint is the pixels whose doubled distance from the middle, squared, is below it


class Gaps(NamedTuple):
    """How a network leaves out missing pixels. `ranks` has one for each count of them that it serves, from 0."""

    ranks: Shape
    center: Shape
    keep_holes: bool


def run_network(
    source: NDArray[Any],
    out: NDArray[Any],
    step: RankFilter,
    rank: int,
    rows: int,
    offset: Shape,
    missing: MissingPolicy,
    gaps: Gaps | None = None,
    areas: NDArray[np.bool_] | None = None,
) -> NDArray[np.bool_]:
    """Fill `out`, or those `areas` of it, and return the areas that were left unfinished because of missing pixels."""
    dtype, bits = source.dtype, bits_type(source.dtype)
    # The kernel passes over the areas that are flagged already.
    flags = np.zeros((*out.shape[:2], *map(ceil_div, out.shape[2:], FLAG_AREA)), bool) if areas is None else ~areas
    constants = tuple(map(np.uint64, (bits_of(step.cval, dtype), *missing_bits(dtype, missing))))
    # Windows that differ only in their origin share a kernel.
    variant = replace(step.window, before=(0, 0, 0)), rank, rows, dtype, missing.nodata is not None, gaps
    run_kernel(".network", variant, source.view(bits), out.view(bits), flags, offset, MODES.index(step.mode), constants)
    return flags if areas is None else flags & areas


def run_bisection(source: NDArray[Any], out: NDArray[Any], window: Window, selection: Selection) -> None:
    offsets = np.ascontiguousarray(np.argwhere(window.footprint))
    keys = _aligned((len(offsets), BISECTION_LANES), source.dtype)
    run_kernel(".bisection", (source.dtype,), source, out, selection, offsets, keys)


def run_histogram(source: NDArray[Any], out: NDArray[Any], window: Window, selection: Selection) -> None:
    columns = _aligned(((STRIPE + window.shape[2]) * BINS,), np.uint8 if window.shape[1] < 2**8 else np.uint16)
    window_bits = 16 if window.count < 2**16 else 32
    run_kernel(".histogram", (window_bits, bool(selection.nodata_mask)), source, out, selection, columns)


def run_sorted_line(source: NDArray[Any], out: NDArray[Any], window: Window, selection: Selection) -> None:
    side, lanes = window.count, VECTOR_BYTES // source.itemsize
    if _LEAST_LANES_SHARE * lanes > out.shape[3]:
        run_tile_sort(source, out, window, selection)
        return
    if window.shape[0] == 1:
        source, out = source.swapaxes(1, 2), out.swapaxes(1, 2)
        selection = selection._replace(shape=(side, 1, 1), before=(window.before[1], 0, 0))
    rows = min(out.shape[1], SORTED_LINE_STRETCH) + side - 1
    raw, keys, order = (_aligned((count, lanes), source.dtype) for count in (rows, rows + 1, side + 1))
    raw.fill(0)
    run_kernel(".sorted_line", (source.dtype,), source, out, selection, raw, keys, order)


def run_tile_sort(source: NDArray[Any], out: NDArray[Any], window: Window, selection: Selection) -> None:
    if window.shape[2] == 1 < window.count:
        # The kernel works row by row, and this window's tile would have rows of one pixel.
        axes = (2, 1, 0) if window.shape[1] == 1 else (0, 2, 1)
        source, out = (each.transpose(0, *(axis + 1 for axis in axes)) for each in (source, out))
        window = window.on_axes(axes)
        selection = selection._replace(shape=window.shape, before=window.before)
    largest = largest_tile(window)
    span = [tile + side - 1 for tile, side in zip(largest, window.shape, strict=True)]
    coordinate = np.uint8 if max(span) <= 255 else np.uint16
    ordinal = np.uint16 if math.prod(span) <= 65535 else np.uint32
    # Tiles of equal size, so that no thin last tile pays for a whole halo.
    tile = tuple(ceil_div(length, ceil_div(length, most)) for length, most in zip(out.shape[1:], largest, strict=True))
    layout = _layout(window)._replace(tile=tile)
    span = [length + side - 1 for length, side in zip(tile, window.shape, strict=True)]
    count, places = round_up(math.prod(span) + WORD, WORD), span[0] << layout.z_shift
    sorting = (
        np.empty((2, count), np.uint64),
        np.empty(1 << MAX_DIGIT_BITS, np.uint32),
        _aligned((3, count), coordinate),
    )
    by_place = np.empty(places, source.dtype), np.empty(places + MOVE_LANES, ordinal)
    lanes = round_up(tile[2], MOVE_LANES)
    by_column = _aligned((4, lanes), ordinal), np.empty((3, lanes), np.int64)
    variant = source.itemsize, window.shape[0] > 1, window.is_box, layout.circle > 0
    run_kernel(".tile_sort", variant, source, out, selection, layout, (*sorting, *by_place, *by_column))


def run_stencil(stencil: Stencil, source: Any, inputs: Sequence[Any], outs: Sequence[NDArray[Any]]) -> None:
    """`source` holds every pixel under the windows' boxes."""
    planes = [np.zeros((1, *stencil_span(stencil)), plane.dtype) for plane in stencil.planes]
    run_kernel(".stencil", (stencil,), _job(outs[0].shape, [source, *planes, *inputs, *outs]))


def run_scan(scan: Scan, sources: Sequence[Any], inputs: Sequence[Any], outs: Sequence[NDArray[Any]]) -> None:
    """The sources hold every window, and each of their rows may be read up to the next multiple of SCAN_LANES."""
    run_kernel(".scan", (scan,), _job(scan.unturned(outs[0].shape), [*sources, *inputs, *outs]))


def run_chords(chords: Chords, source: NDArray[Any], out: NDArray[Any]) -> None:
    table = _aligned((1, *chords_span(chords.window)), chords.dtype)
    plan, offsets = _chords_plan(chords.window, chords.may_overlap, table.strides[1:])
    variant = source.dtype, chords.element, chords.identity, chords.combined
    run_kernel(".chords", variant, _job(out.shape, [source, table, out, plan, offsets]))


def run_classes(
    source: NDArray[Any], window: Window, missing: MissingPolicy, room: int, counts: Any, values: Any
) -> None:
    """Fills the arrays of `Classes`; or with no `room`, `values` with the commonest."""
    selection = make_selection(window, UPPER_MIDDLE, source.dtype, missing)  # the kernel has no use for a rank
    span, (shifts, offsets), bits = counting_span(window), _counting_moves(window), bits_type(source.dtype)
    count, places, variant = math.prod(span), span[0] << shifts[0], (room > 0, values is not None)
    sorting = np.empty((2, count), np.uint64), np.empty(1 << MAX_DIGIT_BITS, np.uint32), np.empty(places, bits)
    names, bins = np.zeros(count + 1, bits), np.zeros(places, np.uint32)
    histograms = _aligned(((count + 1) * COUNTING_TILES["cpu"][0][2],), np.uint16)
    unused = np.empty((0,) * 4, bits)
    outs = np.empty((0,) * 4, np.uint16) if counts is None else counts, unused if values is None else values.view(bits)
    scratch = *sorting, names, bins, histograms
    run_kernel(
        ".classes",
        variant,
        source.view(bits),
        outs,
        room + 1,
        selection,
        (span[1] - window.shape[1] + 1, *shifts),
        offsets,
        scratch,
    )


def run_tally(
    keys: NDArray[Any], present: NDArray[Any] | None, lows: NDArray[Any], shift: int, counts: NDArray[Any]
) -> None:
    flags = np.broadcast_to(np.uint8(1), keys.shape) if present is None else present.view(np.uint8)
    run_kernel(".tally", (), keys[None, None], flags[None, None], lows, np.uint64(shift), counts)


def _job(shape: Shape, arrays: Sequence[NDArray[Any]]) -> NDArray[np.int64]:
    """As `Job` in generated.py reads it."""
    numbers = [number for array in arrays for number in (array.ctypes.data, *array.strides[:3])]
    return np.array([*shape, *numbers], np.int64)


def _aligned(shape: Shape, dtype: DTypeLike) -> NDArray[Any]:
    """So that no vector straddles two cache lines."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    room = np.empty(size + VECTOR_BYTES, np.uint8)
    return room[-room.ctypes.data % VECTOR_BYTES :][:size].view(dtype).reshape(shape)


@lru_cache(maxsize=16)
def _chords_plan(window: Window, may_overlap: bool, strides: Shape) -> tuple[NDArray[Any], NDArray[Any]]:
    """The window's shape, the number of lengths of runs, and where each length's begin among the runs' offsets."""
    runs = runs_covering(window, may_overlap)
    levels = runs[-1, 0] + 1
    plan = np.array([*window.shape, levels, *np.searchsorted(runs[:, 0], np.arange(levels + 1))], np.int64)
    return plan.reshape(1, 1, 1, -1), (runs[:, 1:] @ np.array(strides)).reshape(1, 1, 1, -1)


@lru_cache(maxsize=16)
def _counting_moves(window: Window) -> tuple[Shape, tuple[NDArray[np.int64], ...]]:
    """The shifts of z and y in a place; the offsets of all pixels, and of those that enter and leave in a step down."""
    _, height, width = counting_span(window)
    y_shift = (width - 1).bit_length()
    z_shift = y_shift + (height - 1).bit_length()
    strides = (1 << z_shift, 1 << y_shift, 1)
    whole = np.argwhere(window.footprint) @ np.array(strides)
    return (z_shift, y_shift), (whole, *changed_pixels(window, 1, strides))


@lru_cache(maxsize=16)
def _layout(window: Window) -> Layout:
    tile = largest_tile(window)
    y_shift = (tile[2] + window.shape[2] - 2).bit_length()
    z_shift = y_shift + (tile[1] + window.shape[1] - 2).bit_length()
    strides = (1 << z_shift, 1 << y_shift, 1)
    moves = [changed_pixels(window, axis, strides) for axis in range(3)]
    whole = np.argwhere(window.footprint) @ np.array(strides)
    tables = []
    for entering, leaving in [*moves, (whole, whole[:0])]:
        added, removed = _runs(entering), _runs(leaving)
        table = np.zeros((max(len(added), len(removed)), 4), np.int64)
        table[: len(added), :2], table[: len(removed), 2:] = added, removed
        tables.append(table)
    footprint = np.zeros(1 if window.is_box else window.shape[0] << z_shift, np.uint8)
    if not window.is_box:
        footprint[whole] = 1
    starts = tuple(np.cumsum([0, *map(len, tables)]).tolist())
    return Layout(
        tile, z_shift, y_shift, np.concatenate(tables), starts, footprint, np.stack(moves[1], axis=1), _circle(window)
    )


def _circle(window: Window) -> int:
    depth, height, width = window.shape
    if window.is_box or depth > 1 or height**2 + width**2 >= 2**16:
        return 0
    distances = np.add.outer(np.arange(1 - height, height, 2) ** 2, np.arange(1 - width, width, 2) ** 2)
    limit = int(distances[window.footprint[0]].max()) + 1
    return limit if np.array_equal(distances < limit, window.footprint[0]) else 0


def _runs(offsets: NDArray[np.int64]) -> NDArray[np.int64]:
    if not len(offsets):
        return np.empty((0, 2), np.int64)
    groups, lanes = np.divmod(offsets - offsets[0], MOVE_LANES)
    numbers, firsts = np.unique(groups, return_index=True)
    return np.stack([offsets[0] + numbers * MOVE_LANES, np.add.reduceat(1 << lanes, firsts)], axis=1)
