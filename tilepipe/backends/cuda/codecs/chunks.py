"""Copies strided arrays, and moves pixels into and out of chunks. No source may overlap its target."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from tilepipe.backends.cuda.codecs.runner import Array, Kernel, Runner, padded
from tilepipe.backends.cuda.codecs.walk import bits_of, contiguous_strides, item_kernel, launch_walk, reciprocals
from tilepipe.geometry.regions import Shape

_PIECE_ITEMS = 2**13
_MOST_SAMPLES = 4


class _Axis(NamedTuple):
    """Of the pixels and of a grid of chunks. A plain array is a grid of one."""

    size: int  # of the walk
    extent: int  # of the pixels
    stride: int
    side: int
    within: int  # the stride in a chunk
    between: int = 0  # from a chunk to the next
    offset: int = 0
    lag: int = 0  # back to the item that is subtracted

    @property
    def grid_stride(self) -> int:
        return self.within if self.side > 1 else self.between


def chunk_kernel(name: str, item_bytes: int) -> Kernel:
    if name == "find_content":
        return item_kernel("blanks.cu", name, item_bytes, team=32)
    return item_kernel("differences.cu" if name == "cut_differences" else "chunks.cu", name, item_bytes)


def copy(runner: Runner, source: Array, target: Array) -> None:
    """The bits, whatever the two types."""
    if source.shape != target.shape or source.dtype.itemsize != target.dtype.itemsize:
        raise ValueError(f"cannot copy {source.shape} of {source.dtype} to {target.shape} of {target.dtype}")
    shape = target.shape
    _paste(runner, source, map(_Axis, shape, shape, target.strides, shape, source.strides), target, swaps=False)


def fill(runner: Runner, target: Array, value: Any) -> None:
    shape, strides = target.shape, target.strides
    if 0 not in shape:
        axes = _merged(_by_stride(map(_Axis, shape, shape, strides, shape, strides)))
        sizes, _, strides, *_ = zip(*axes, strict=True)
        kernel = chunk_kernel("fill", target.dtype.itemsize)
        launch_walk(runner, kernel, sizes, target, padded(strides, 0), bits_of(value, target.dtype))


def paste(
    runner: Runner, chunks: Array, chunk_shape: Shape, counts: Shape, offset: Shape, target: Array, *, swaps: bool
) -> None:
    """Gives `target` the box at `offset` in a grid of `counts` chunks, each at the start of a row of `chunks`.

    `swaps` reverses each item's bytes.
    """
    shape, item_bytes = target.shape, target.dtype.itemsize
    if len(chunks) < math.prod(counts) or chunks.shape[1] < math.prod(chunk_shape) * item_bytes:
        raise ValueError(f"{chunks.shape} bytes do not hold {counts} chunks of {chunk_shape} of {target.dtype}")
    for first, size, count, side in zip(offset, shape, counts, chunk_shape, strict=True):
        if not 0 <= first <= count * side - size:
            raise ValueError(f"a box of {shape} at {offset} is not within {counts} chunks of {chunk_shape}")
    within, between = contiguous_strides(chunk_shape, item_bytes), contiguous_strides(counts, chunks.strides[0])
    axes = map(_Axis, shape, shape, target.strides, chunk_shape, within, between, offset)
    _paste(runner, chunks, axes, target, swaps=swaps)


def cut(
    runner: Runner, pixels: Array, chunk_shape: Shape, fill: np.generic, differenced: int | None = None
) -> tuple[Array, Array]:
    """A row of bytes for each chunk, padded with `fill`, and whether each has no other bits than those of `fill`.

    Along the axis `differenced`, each item of a padded chunk but the first is less the one before it, as integers wrap.
    """
    bits = bits_of(fill, pixels.dtype)
    if differenced is not None and bits:  # the differences would not tell a blank chunk
        raise ValueError(f"differenced chunks are padded with 0, not {fill}")
    counts = tuple(-(-size // side) for size, side in zip(pixels.shape, chunk_shape, strict=True))
    count, items, item_bytes = math.prod(counts), math.prod(chunk_shape), pixels.dtype.itemsize
    chunks, is_blank = runner.empty((count, items * item_bytes)), runner.empty(count, np.bool_)
    if not count:
        return chunks, is_blank
    whole = (each * side for each, side in zip(counts, chunk_shape, strict=True))
    within, between = contiguous_strides(chunk_shape, item_bytes), contiguous_strides(counts, items * item_bytes)
    axes = list(map(_Axis, whole, pixels.shape, pixels.strides, chunk_shape, within, between))
    if differenced is not None:
        axes[differenced] = axes[differenced]._replace(lag=1)
    axes = _merged(axes)
    if axes[-1].side == 1:  # the chunks' own rows lie along an earlier axis
        axes.sort(key=lambda axis: -axis.grid_stride)
    is_crosswise = _crossed(axes, [axis.stride for axis in axes])
    sizes, extent, strides, *grid, _, lags = zip(*axes, strict=True)
    kernel = chunk_kernel("cut_differences" if any(lags) else "cut", item_bytes)
    values = (padded(lags, 0), sum(axis.lag * axis.stride for axis in axes)) if any(lags) else (bits,)
    arguments = pixels, padded(strides, 0), chunks, *_grid(*grid), padded(extent, 1), *values, is_blank, count
    launch_walk(runner, kernel, sizes, *arguments, is_crosswise=is_crosswise)
    kernel, pieces = chunk_kernel("find_content", item_bytes), -(-items // _PIECE_ITEMS)
    runner.launch(kernel, count * pieces, chunks, count, items, pieces, _PIECE_ITEMS, bits, is_blank)
    return chunks, is_blank


def _paste(runner: Runner, source: Array, given: Iterable[_Axis], target: Array, *, swaps: bool) -> None:
    if 0 in target.shape:
        return
    axes = _by_stride(given)
    start = sum(
        axis.offset // axis.side * axis.between + axis.offset % axis.side * axis.within
        for axis in axes
        if axis.size == 1
    )
    axes = _merged(axes)
    is_crosswise = _crossed(axes, [axis.grid_stride for axis in axes])
    sizes, _, strides, *grid, offset, _ = zip(*axes, strict=True)
    arguments = target, padded(strides, 0), source, *_grid(*grid), padded(offset, 0), start, int(swaps)
    launch_walk(runner, chunk_kernel("paste", target.dtype.itemsize), sizes, *arguments, is_crosswise=is_crosswise)


def _grid(sides: Shape, within: Shape, between: Shape) -> tuple[Shape, ...]:
    return padded(sides, 1), padded(reciprocals(sides), 0), padded(within, 0), padded(between, 0)


def _by_stride(axes: Iterable[_Axis]) -> list[_Axis]:
    return sorted(axes, key=lambda axis: -abs(axis.stride))


def _merged(axes: Iterable[_Axis]) -> list[_Axis]:
    """Without those of size 1, and with one for neighbours that are contiguous on both sides."""
    merged: list[_Axis] = []
    for axis in axes:
        if (size := axis.size) == 1:
            continue
        is_whole = size == axis.extent == axis.side and not axis.offset and not axis.lag
        if merged and is_whole and (merged[-1].stride, merged[-1].within) == (size * axis.stride, size * axis.within):
            outer = merged.pop()
            sizes = outer.size * size, outer.extent * size
            steps = outer.offset * size, outer.lag * size
            axis = _Axis(*sizes, axis.stride, outer.side * size, axis.within, outer.between, *steps)
        merged.append(axis)
    return merged or [_Axis(1, 1, 0, 1, 0)]


def _crossed(axes: list[_Axis], strides: list[int]) -> bool:
    """Whether to walk crosswise. If so, it moves the axis to cross next to the last.

    That is the axis along which the source is densest, or one of a few samples, which would make too short a row.
    """
    if len(axes) > 1 and axes[-1].size <= _MOST_SAMPLES < axes[-2].size:
        axes.insert(-1, axes.pop())
        return True
    densest = min(reversed(range(len(axes))), key=lambda axis: abs(strides[axis]) or math.inf)
    if densest == len(axes) - 1:
        return False
    axes.insert(-1, axes.pop(densest))
    return True
