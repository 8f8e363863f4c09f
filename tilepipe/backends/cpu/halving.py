"""The mean of each 2 x 2 block of integers, of which none is missing."""

from typing import Any

import numpy as np

from tilepipe.backends.cpu.compiler import Kernel


def kernel() -> Kernel:
    def halve(source: Any, target: Any) -> None:
        for y in range(target.shape[0]):
            upper, lower, means = source[2 * y], source[2 * y + 1], target[y]
            for x in range(len(means)):
                total = np.int64(upper[2 * x]) + upper[2 * x + 1] + lower[2 * x] + lower[2 * x + 1]
                means[x] = (total + 1 + (total >> 2 & 1)) >> 2  # halves go to the even side

    return halve
