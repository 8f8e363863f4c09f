"""Views with all kinds of strides, laid out alike on the host and in a runner's memory."""

import math
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

ITEM_TYPES = "u1", "u2", "u4", "u8"


class Layout(NamedTuple):
    whole: tuple
    order: tuple
    slices: tuple

    def view(self, whole):
        return whole.transpose(self.order)[(*self.slices, ...)]


@st.composite
def shapes(draw, least_axes=0, most_items=20_000):
    shape = []
    for _ in range(draw(st.integers(least_axes, 8))):
        sides = st.integers(1, 5) | st.sampled_from([17, 32, 70, 257, 600])
        shape.append(min(draw(sides), most_items // math.prod(shape)))
    return tuple(draw(st.permutations(shape)))


@st.composite
def layouts(draw, shape):
    axes = range(len(shape))
    order = draw(st.just(axes) | st.permutations(axes))
    loose = draw(st.sets(st.sampled_from(axes), max_size=3)) if shape else ()
    whole, slices = list(shape), []
    for axis, size in enumerate(shape):
        step, margin = draw(st.tuples(st.sampled_from([1, -1, 2, -2]), st.integers(0, 1))) if axis in loose else (1, 0)
        whole[order[axis]] = size * abs(step) + margin
        slices.append(slice(margin if step > 0 else -1 - margin, None, step))
    return Layout(tuple(whole), tuple(order), tuple(slices))


def random_bits(shape, dtype, seed=0):
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.frombuffer(np.random.default_rng(seed).bytes(size), dtype).reshape(shape).copy()
