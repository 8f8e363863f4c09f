"""The CPU kernel that takes a selection network over an image, block by block."""

from typing import Any

import numpy as np

from tilepipe.backends.cpu.compiler import Kernel, helper
from tilepipe.backends.cpu.launch import FLAG_AREA, VECTOR_BYTES, Gaps
from tilepipe.backends.cpu.network_block import block_filter
from tilepipe.backends.cpu.pixels import address_of
from tilepipe.backends.cpu.simd import copy_bytes, on_stack
from tilepipe.backends.keys import bits_type
from tilepipe.geometry.edges import MODES
from tilepipe.geometry.regions import Shape
from tilepipe.geometry.windows import Window

_REFLECT, _NEAREST, _WRAP, _CONSTANT = map(MODES.index, ("reflect", "nearest", "wrap", "constant"))


@helper
def _source_index(position: int, length: int, mode: int) -> int:
    """As `source_indices` in edges.py."""
    if 0 <= position < length:
        return position
    if mode >= _CONSTANT:
        return -1
    if mode == _NEAREST or length == 1:
        return 0 if position < 0 else length - 1
    period = length if mode == _WRAP else 2 * length if mode == _REFLECT else 2 * length - 2
    position %= period
    return position if position < length else period - position - (mode == _REFLECT)


@helper
def _stage(source: Any, plane: int, corner: Shape, columns: Any, mode: int, cval: Any, staged: Any) -> None:
    """Copy the pixels from `corner` of the extended source. `columns` holds the source's column for each."""
    _, depth, height, width = staged.shape
    first = min(width, max(0, -corner[2]))
    stop = max(first, min(width, source.shape[3] - corner[2]))
    for layer in range(depth):
        z = _source_index(corner[0] + layer, source.shape[1], mode)
        for row in range(height):
            y = _source_index(corner[1] + row, source.shape[2], mode)
            if z < 0 or y < 0:
                for x in range(width):
                    staged[0, layer, row, x] = cval
                continue
            inside = address_of(source, plane, z, y, corner[2] + first)
            copy_bytes(address_of(staged, 0, layer, row, first), inside, (stop - first) * source.itemsize)
            for outside in range(width - (stop - first)):
                x = outside if outside < first else outside + stop - first
                staged[0, layer, row, x] = cval if columns[x] < 0 else source[plane, z, y, columns[x]]


def kernel(window: Window, rank: int, rows: int, dtype: np.dtype[Any], has_nodata: bool, gaps: Gaps | None) -> Kernel:
    filter_block = block_filter(window, rank, rows, dtype, has_nodata, gaps)
    lanes = VECTOR_BYTES // dtype.itemsize
    span = window.shape[0], window.shape[1] + rows - 1, window.shape[2] + lanes - 1
    pixel = bits_type(dtype).type

    def network(source: Any, out: Any, flags: Any, offset: Shape, mode: int, constants: Any) -> None:
        """A network is so fast that padding the source would double the time, so only blocks at its edge are copied."""
        planes, depth, height, width = out.shape
        cval, nodata = pixel(constants[0]), (pixel(constants[1]), pixel(constants[2]), pixel(constants[3]))
        staged, results = on_stack((1, span[0], span[1], span[2]), pixel), on_stack((1, 1, rows, lanes), pixel)
        columns = on_stack((span[2],), np.int64)
        for layer in range(planes * depth):
            plane, z = layer // depth, layer % depth
            for y in range(0, height, rows):
                z0, y0 = z + offset[0], y + offset[1]
                has_rows = 0 <= z0 <= source.shape[1] - span[0] and 0 <= y0 <= source.shape[2] - span[1]
                source_row, out_row = address_of(source, plane, z0, y0, offset[2]), address_of(out, plane, z, y, 0)
                flagged = flags[plane, z, y // FLAG_AREA[0]]
                for x in range(0, width, lanes):
                    area = np.uint64(x) // np.uint64(FLAG_AREA[1])
                    if flagged[area]:
                        continue
                    x0 = x + offset[2]
                    reading = source_row + x * out.itemsize, source.strides[1], source.strides[2]
                    if not (has_rows and 0 <= x0 <= source.shape[3] - span[2]):
                        for column in range(min(span[2], max(0, -x0))):
                            columns[column] = _source_index(x0 + column, source.shape[3], mode)
                        for column in range(max(0, source.shape[3] - x0), span[2]):
                            columns[column] = _source_index(x0 + column, source.shape[3], mode)
                        _stage(source, plane, (z0, y0, x0), columns, mode, cval, staged)
                        reading = address_of(staged, 0, 0, 0, 0), staged.strides[1], staged.strides[2]
                    writing = out_row + x * out.itemsize, 0, out.strides[2]
                    is_cut = y + rows > height or x + lanes > width
                    if is_cut:
                        writing = address_of(results, 0, 0, 0, 0), 0, results.strides[2]
                    if filter_block(reading, writing, nodata):
                        flagged[area] = True
                    for row in range(min(rows, height - y) if is_cut else 0):
                        size = min(lanes, width - x) * out.itemsize
                        copy_bytes(address_of(out, plane, z, y + row, x), address_of(results, 0, 0, row, 0), size)

    return network
