"""The pixels that enter and leave a window as it moves, for the kernels that slide one over a sorted tile."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tilepipe.geometry.windows import Window


def changed_pixels(window: Window, axis: int, strides: Sequence[int]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Rising offsets, from the moved window's corner, of the pixels that one step along `axis` adds and removes."""
    footprint = np.pad(window.footprint, [(1, 1) if other == axis else (0, 0) for other in range(3)])
    change = np.diff(footprint.view(np.int8), axis=axis)
    return tuple(np.argwhere(change == sign) @ np.array(strides) - strides[axis] for sign in (-1, 1))  # type: ignore[return-value]
