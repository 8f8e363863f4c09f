"""Users' functions, against the same functions run by NumPy window by window."""

import inspect
from functools import partial

import numpy as np
import pytest

from tests import oracle
from tests.helpers import TYPES, awkward_values, noise
from tests.windows import functions, idioms
from tilepipe import window_filter


def levels(shape, dtype, missing=None):
    """Few values, so that windows hold ties; with a few missing pixels, and a hole."""
    random = np.random.default_rng(1)
    image = (random.integers(0, 160, shape) / (4 if np.dtype(dtype).kind == "f" else 1) % 40).astype(dtype)
    if missing is not None:
        image[random.random(shape) < 0.01] = missing
        image[..., :6, -7:] = missing
    return image


def as_floats(result):
    return np.where(result == np.iinfo("i8").min, np.nan, result) if result.dtype == "i8" else result.astype(float)


def assert_agrees(image, function, size, backend, tolerance=2e-5, **options):
    result = window_filter(image, function, size, backend=backend, **options)
    if "xp" in inspect.signature(function).parameters:
        function = partial(function, xp=np)
    expected = oracle.window_by_window(image, function, size, **options)
    np.testing.assert_allclose(as_floats(result), expected, tolerance, tolerance)
    assert np.isfinite(expected).any()


@pytest.mark.parametrize("function", functions.ALL)
def test_functions_agree_with_numpy(function, backend):
    assert_agrees(levels((9, 35), "u2"), function, 5, backend)
    assert_agrees(levels((12, 19), "i4", -1), function, (5, 6), backend, nodata=-1, mode="mirror")
    for missing in None, np.nan:
        assert_agrees(levels((19, 21), "f4", missing), function, 7, backend)


@pytest.mark.parametrize("function", idioms.ALL)
def test_idioms_mean_what_they_do_in_python(function, backend):
    assert_agrees(levels((9, 20), "u1") // 4, function, 3, backend)


@pytest.mark.parametrize("size", [5, 7])
def test_the_mean_of_a_flat_window_is_its_value(size, backend):
    image = np.repeat(np.random.default_rng(0).uniform(0, 999, (50, 1, 1)), 9, axis=2)
    result = window_filter(image, lambda w: w[abs(w - w.mean()) <= w.std()].mean(), size, axes=(1, 2), backend=backend)
    np.testing.assert_array_equal(result, image)


@pytest.mark.parametrize(("size", "footprint"), [(3, None), ((33, 5), None), (19, "disk")])
def test_sums_of_distances_keep_their_digits_and_do_not_overflow(size, footprint, backend):
    def distance(window):
        return np.abs(window - window.flat[0]).mean()

    image = np.random.default_rng(0).lognormal(0, 4, (150, 140)).astype("f4")
    image[20, 30] = image[100, 100] = -3.4e38
    selected = np.ones(np.broadcast_to(size, 2), bool) if footprint is None else np.hypot(*np.ogrid[-9:10, -9:10]) <= 9
    padded = np.pad(image.astype("f8"), [(side // 2,) * 2 for side in selected.shape], "symmetric")
    values = np.lib.stride_tricks.sliding_window_view(padded, selected.shape)[:, :, selected]
    result = window_filter(image, distance, size, footprint, backend=backend)
    np.testing.assert_allclose(result, np.abs(values - values[..., :1]).mean(-1), 6e-7)


@pytest.mark.parametrize("size", [5, 9])
def test_sums_of_squares_near_underflow(size, backend):
    def spread(window):
        return ((window - window[2, 2]) ** 2).sum()

    image = (np.random.default_rng(0).random((20, 20)) * 1e-21).astype("f4")
    expected = oracle.window_by_window(image, spread, size, dtype="f4")
    np.testing.assert_allclose(window_filter(image, spread, size, backend=backend), expected, 5e-7)


@pytest.mark.parametrize("mode", oracle.MODES)
def test_every_stage_extends_the_image_and_fills_holes(mode, backend):
    def mixed(window):
        return np.nanmedian(window[1:]) + np.nanmean(window[:, 2:]) - np.nansum(window[::2, 1])

    image = levels((21, 37), "f4", np.nan)
    assert_agrees(image, mixed, (6, 9), backend, mode=mode, cval=3, origin=(-3, 2), holes="fill")
    assert_agrees(image[:2, :3], mixed, (6, 9), backend, mode="mirror" if mode == "interior" else mode)


@pytest.mark.parametrize("method", ["lower", "higher", "midpoint"])
def test_percentiles_at_whole_positions_round_as_in_numpy(method, backend):
    signal = np.random.default_rng(0).normal(size=150)
    signal[70] = np.nan
    assert_agrees(signal, lambda w: np.nanpercentile(w, [0, 7, 29, 100], method=method).sum(), 101, backend, 1e-12)


def test_a_deep_window_has_three_axes(backend):
    def layers(window):
        return np.nanmax(window) - np.nanmean(window[0]) * window[2, 1, 3] + np.nanmedian(window)

    assert_agrees(levels((6, 9, 20), "f8", np.nan), layers, (3, 4, 5), backend, 1e-12)


def test_a_footprint_gives_its_values_flat(backend):
    footprint = noise((7, 9), bool)
    weights = np.arange(footprint.sum())

    def flat(window):
        return np.nansum(window * weights) + np.nanmedian(window) + np.nanmax(window[3:11])

    assert_agrees(levels((15, 33), "u1", 0), flat, None, backend, footprint=footprint, nodata=0)


def test_the_window_follows_the_order_of_axes(backend):
    image = levels((12, 3, 20), "f4")
    result = window_filter(image, lambda window: window[0, 2] - 2 * window[1, 0], (2, 3), axes=(2, 0), backend=backend)
    turned = window_filter(image.T, lambda window: window[0, 0, 2] - 2 * window[1, 0, 0], (2, 1, 3), backend=backend)
    np.testing.assert_array_equal(result, turned.T)
    assert result[5, 1, 5] == image[6, 1, 4] - 2 * image[4, 1, 5]


def test_order_statistics_of_long_computed_vectors(backend):
    image = np.random.default_rng(0).normal(size=(14, 18))
    image[3, 4] = np.nan
    assert_agrees(image, functions.deviation_from_median, (10, 11), backend, 1e-12)


def test_a_window_too_large_for_fast_memory(backend):
    image = levels((5, 70), "f8")
    assert_agrees(image, lambda window: np.abs(window - window[0, 0]).sum(), 171, backend, 1e-12, mode="wrap")


@pytest.mark.parametrize("size", [5, 21])
@pytest.mark.parametrize("function", ["std", np.std])
@pytest.mark.parametrize(("dtype", "spread"), [("f4", 3), ("f8", 1e-4)])
def test_a_small_spread_around_a_large_mean_keeps_its_digits(function, size, dtype, spread, backend):
    image = (1e7 + np.random.default_rng(0).normal(0, spread, (30, 40))).astype(dtype)
    expected = oracle.window_by_window(image, lambda window: np.std(window - 1e7), size)
    np.testing.assert_allclose(window_filter(image, function, size, backend=backend), expected, 2e-7)


@pytest.mark.parametrize("dtype", TYPES)
def test_the_window_is_the_working_float(dtype, backend):
    image = np.resize(awkward_values(dtype), (3, 20))
    result = window_filter(image, lambda window: window[0, 0], 1, backend=backend)
    oracle.assert_same_bits(result, image.astype("f4" if dtype == "f4" or image.itemsize <= 2 else "f8"))


@pytest.mark.parametrize(
    "function",
    [
        np.mean,
        np.argmax,
        lambda window: window.any(),
        lambda window: (window > 3).mean(),
        lambda window: window.sum() * 0.5,
        lambda window: window.max() * np.float64(0.5),
        lambda window: window.astype(np.uint8).max() + 1,
        lambda window: window.astype(np.float16).min(),
    ],
)
def test_the_result_has_the_type_that_numpy_gives(function, backend):
    image = levels((4, 5), "u1")
    result = window_filter(image, function, 3, backend=backend)
    expected = function(image[:3, :3].astype("f4"))
    assert result.dtype == expected.dtype
    assert result[1, 1] == pytest.approx(expected)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_mathematical_functions_over_the_whole_range(dtype, backend):
    random = np.random.default_rng(0)
    values = np.r_[awkward_values(dtype), noise(999, dtype), random.uniform(-110, 110, 999), random.normal(1, 0.3, 999)]
    values = values.astype(dtype)
    for function in np.exp, np.exp2, np.log, np.log2, np.log10, np.sin, np.cbrt:
        result = window_filter(values, lambda window, apply: apply(window[0]), 1, apply=function, backend=backend)
        with np.errstate(all="ignore"):
            expected = function(values.astype(np.longdouble)).astype(dtype)
        info = np.finfo(dtype)
        np.testing.assert_allclose(
            result, expected, 3 * info.eps, 2 * info.smallest_subnormal, err_msg=function.__name__
        )
