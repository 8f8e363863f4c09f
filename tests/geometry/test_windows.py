from fractions import Fraction

import numpy as np
import pytest

from tilepipe import RequestError
from tilepipe.geometry.axis_names import name_axes, window_axes
from tilepipe.geometry.windows import disk, make_window


@pytest.mark.parametrize("shape", [(1, 1), (3, 3), (4, 4), (11, 11), (51, 27), (1, 8), (6, 9), (5, 7, 4)])
def test_disk_in_exact_arithmetic(shape):
    def is_inside(index):
        pairs = [(Fraction(2 * i - side + 1, 2), side // 2) for i, side in zip(index, shape, strict=True) if side > 1]
        return sum((offset / radius) ** 2 for offset, radius in pairs) <= 1

    np.testing.assert_array_equal(disk(shape).ravel(), [is_inside(index) for index in np.ndindex(shape)])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((2, 0, None), "size 0"),
        ((2, 1026, None), "1 to 1025"),
        ((2, 2.5, None), "whole number"),
        ((2, (3, 3, 3), None), "3 numbers for 2 axes"),
        ((2, None, None), "needs a size"),
        ((4, 3, None), "axes="),
        ((3, 1025, None), "past the limit"),
        ((2, 3, None, 2), "origin 2"),
        ((2, 3, None, 1, "corner"), "only one"),
        ((2, 3, "star"), "box, disk"),
        ((2, None, np.zeros((3, 3))), "selects no pixel"),
        ((2, None, np.ones(3)), "1 axes"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(RequestError, match=message):
        make_window(*arguments)


@pytest.mark.parametrize(
    ("shape", "stated", "names", "is_guess"),
    [
        ((9, 9), [None, None], ("y", "x"), False),
        ((9, 9, 3), [None] * 3, ("y", "x", "c"), True),
        ((9, 9, 1), [None] * 3, ("y", "x", "c"), True),
        ((3, 9, 9), [None] * 3, ("dim_0", "y", "x"), True),
        ((9, 9, 3), ["z", "y", "x"], ("z", "y", "x"), False),
        ((9, 9, 7), [None, None, "band"], ("y", "x", "band"), True),
        ((2, 9, 9), ["time", "lat", "lon"], ("time", "lat", "lon"), False),
    ],
)
def test_axis_names_and_whether_they_are_announced(shape, stated, names, is_guess):
    found, notes = name_axes(shape, stated, None)
    assert (found, bool(notes)) == (names, is_guess)


def test_a_deep_window_never_crosses_channels_or_time():
    assert window_axes(("t", "dim_1", "y", "x"), True)[0].zyx == (1, 2, 3)
    with pytest.raises(RequestError, match="needs a z axis"):
        window_axes(("t", "c", "y", "x"), True)
