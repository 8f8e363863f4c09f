"""What the general CPU kernels share: keys, ranks, and the result at a missing pixel."""

from typing import Any

import numpy as np

from tilepipe.backends.cpu.compiler import helper
from tilepipe.backends.cpu.launch import Selection


@helper
def key_of(bits: Any, selection: Selection) -> Any:
    wide = np.uint64(bits)
    return wide ^ selection.flip ^ (selection.negative_flip if wide & selection.flip else np.uint64(0))


@helper
def is_missing(bits: Any, selection: Selection) -> Any:
    wide = np.uint64(bits)
    is_nan = wide & selection.negative_flip > selection.infinity
    return is_nan | (wide & selection.nodata_mask == selection.nodata_value)


@helper
def rank_among(present: int, selection: Selection) -> int:
    rule = selection.rule
    return min(present - 1, int((present * rule.times - rule.minus) / rule.over))


@helper
def address_of(array: Any, plane: int, z: int, y: int, x: int) -> int:
    steps = array.strides
    return int(np.int64(array.ctypes.data) + plane * steps[0] + z * steps[1] + y * steps[2] + x * array.itemsize)
