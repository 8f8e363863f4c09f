"""Launches the kernels that share an array's items out as walk.cuh does."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tilepipe.backends.cuda.codecs.runner import MOST_AXES, Array, Kernel, Runner, padded
from tilepipe.geometry.regions import Shape

_LANE_ITEMS = 8  # as in walk.cuh


def item_kernel(file: str, name: str, item_bytes: int, team: int = 256, **macros: object) -> Kernel:
    """`ITEM` is the unsigned type of that size."""
    return Kernel(file, name, team, (("ITEM", f"u{8 * item_bytes}"), *macros.items()))


def launch_walk(
    runner: Runner, kernel: Kernel, shape: Shape, *arguments: Array | int | Shape, is_crosswise: bool = False
) -> None:
    """If `is_crosswise`, neighbouring runs lie across the rows, so that a team has a patch of the last two axes."""
    if len(shape) > MOST_AXES:
        raise ValueError(f"the device takes arrays of up to {MOST_AXES} axes, not {len(shape)}")
    *outer, width = shape
    # A short row is left to few lanes, since finding a run costs as much as moving several items.
    lane_bits = min(int((width - 1) // 4).bit_length(), 3 if is_crosswise and outer[-1] >= 16 else 5)
    runs = padded((*outer, -(-width // (_LANE_ITEMS << lane_bits))), 1)
    if lanes := math.prod(runs) << lane_bits:
        walk = lanes, lane_bits, MOST_AXES - len(shape), int(is_crosswise), width, 0, 0, 0
        runner.launch(kernel, -(-lanes // kernel.team), walk, runs, reciprocals(runs), *arguments)


def reciprocals(divisors: Iterable[int]) -> Shape:
    """For `divide`."""
    return tuple((2**63 - 1) // each for each in divisors)


def contiguous_strides(shape: Shape, item_bytes: int) -> Shape:
    return tuple(item_bytes * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def bits_of(value: Any, dtype: DTypeLike) -> int:
    """Signed, as a kernel's integers are."""
    item = np.array(value, dtype)
    return int(item.view(f"i{item.itemsize}"))
