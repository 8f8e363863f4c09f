import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.codecs.strided import layouts, random_bits, shapes
from tilepipe.backends.cuda.codecs.pyramid import halved, pyramid_kernel
from tilepipe.formats.layouts import pyramid as host

TYPES = [np.dtype(name) for name in ("?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8")]
# Its lanes share nothing, so a second host build of each variant would show nothing.
runners = pytest.mark.parametrize(
    "runner", ["host build", pytest.param("device", marks=pytest.mark.gpu)], indirect=True
)


def assert_as_on_host(runner, whole, axes, nodata, is_categorical, view=lambda whole: whole):
    with np.errstate(all="ignore"):
        expected = host.halved(view(whole), axes, nodata, is_categorical=is_categorical)
    actual = runner.download(halved(runner, view(runner.upload(whole)), axes, nodata, is_categorical=is_categorical))
    assert actual.dtype == expected.dtype
    bits = f"u{whole.itemsize}"
    np.testing.assert_array_equal(actual.view(bits), expected.view(bits), f"with nodata {nodata}", strict=True)


def hard_cases(dtype):
    """Pixels, and values for nodata."""
    if dtype.kind == "b":
        return np.array([False, True]), [0, 1, 1.0, 2, math.nan]
    if dtype.kind == "f":
        info = np.finfo(dtype)
        tiny = info.smallest_subnormal
        sizes = np.array([0, tiny, 3 * tiny, info.tiny, 0.1, 1, 2, 3, info.max, math.inf, math.nan], dtype)
        nodata = [0, -0.0, 2, -2.0, 0.1, -float(tiny), float(info.min), 1e300, math.inf, -math.inf, math.nan]
        return np.concatenate([sizes, -sizes]), nodata
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = {*range(low, low + 3), *range(max(low, -3), 5), high // 2, high - 100, *range(high - 2, high + 1)}
    nodata = [0, 2, 2.0, -1, 0.5, low, high, high - 1, high + 1, float(low), float(high), 1e300, math.nan]
    return np.array(sorted(values), dtype), nodata


@runners
@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("is_categorical", [False, True])
def test_fours_of_hard_values(runner, dtype, is_categorical):
    values, nodatas = hard_cases(dtype)
    fours = values[np.indices([len(values)] * 4).reshape(2, 2, -1)]
    for nodata in None, *nodatas:
        # A stride that shares no factor with the count of values.
        assert_as_on_host(runner, fours if fours.size < 100 else fours[..., ::17], (0, 1), nodata, is_categorical)


@runners
@pytest.mark.parametrize("dtype", TYPES[1:], ids=str)
def test_means_are_rounded_alike(runner, dtype):
    """Neighbours share their high bits, so that each of them counts."""
    bits = f"u{dtype.itemsize}"
    near = random_bits((100, 150), bits).repeat(2, 0).repeat(2, 1) ^ random_bits((200, 300), bits, 1) >> 5
    for pixels in near.view(dtype), random_bits(near.shape, dtype):
        assert_as_on_host(runner, pixels, (0, 1), None, False)
        pixels[random_bits(near.shape, "u1", 2) < 80] = 5
        assert_as_on_host(runner, pixels, (0, 1), 5, False)


@runners
@given(st.data(), shapes(least_axes=2), st.sampled_from(["u1", "i2", "f4", "u8"]), st.booleans())
def test_y_and_x_may_be_any_axes(runner, data, shape, dtype, is_categorical):
    layout, axes = data.draw(layouts(shape)), data.draw(st.permutations(range(-len(shape), 0)))[:2]
    axes[0] += len(shape)
    pixels = (random_bits(layout.whole, "u1") % 5 * 20).astype(dtype)
    assert_as_on_host(runner, pixels, axes, data.draw(st.sampled_from([None, 40])), is_categorical, layout.view)


@runners
@pytest.mark.parametrize("shape", [(1, 1), (2, 1), (1, 2), (2, 2), (3, 1027), (1027, 3), (37, 51, 3)])
def test_odd_and_tiny_sides(runner, shape):
    assert_as_on_host(runner, random_bits(shape, "u2"), (0, 1), None, False)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_it_compiles(assert_compiles, dtype):
    assert_compiles(pyramid_kernel(dtype, 0, is_categorical=False))
    if dtype.name in ("uint8", "int16", "float32", "int64"):
        assert_compiles(pyramid_kernel(dtype, 0, is_categorical=True))
