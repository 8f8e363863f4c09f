"""The built-in filters other than ranks, against NumPy and SciPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from tests import oracle
from tests.helpers import TYPES, awkward_values, noise
from tilepipe import RequestError, RunError, window_filter


def _majority(window):
    values, counts = np.unique(window[~np.isnan(window)], return_counts=True)
    return values[counts.argmax()]


IN_NUMPY = {
    "min": np.nanmin,
    "max": np.nanmax,
    "majority": _majority,
    "range": lambda window: np.nanmax(window) - np.nanmin(window),
    "sum": np.nansum,
    "mean": np.nanmean,
    "std": np.nanstd,
    "stability": lambda window: np.sum(window == np.nanmax(window)) / np.sum(~np.isnan(window)),
}


def with_holes(shape, dtype, missing, seed=0):
    random = np.random.default_rng(seed)
    image = random.integers(1, 12, shape).astype(dtype)
    if missing is not None:
        image[random.random(shape) < 0.1] = image[..., 2:11, 3:14] = missing
    return image


def assert_as_defined(name, image, size, backend, **options):
    result = window_filter(image, name, size, backend=backend, **options)
    expected = oracle.window_by_window(image, IN_NUMPY[name], size, **options)
    if name in ("min", "max", "majority"):
        assert result.dtype == image.dtype
        np.testing.assert_array_equal(result, np.nan_to_num(expected, nan=options.get("nodata") or np.nan))
    else:
        assert result.dtype == ("f4" if image.dtype == "f4" or image.itemsize <= 2 else "f8")
        np.testing.assert_allclose(result, expected, 2e-7)


@pytest.mark.parametrize("name", IN_NUMPY)
def test_each_leaves_out_missing_pixels(name, backend):
    assert_as_defined(name, with_holes((18, 40), "u2", 99), (4, 5), backend, nodata=99)
    assert_as_defined(name, with_holes((40, 37), "f4", np.nan), (7, 9), backend, holes="fill", mode="wrap")
    ring = np.pad(np.zeros((3, 3), bool), 1, constant_values=True)
    assert_as_defined(name, with_holes((18, 20), "i8", -5), None, backend, footprint=ring, nodata=-5)


@given(
    name=st.sampled_from(["max", "mean", "stability"]),
    shape=st.tuples(st.integers(1, 4), st.integers(1, 40), st.integers(1, 40)),
    size=st.tuples(st.sampled_from([1, 1, 3]), st.sampled_from([1, 2, 7, 16, 37]), st.sampled_from([1, 6, 19, 50])),
    mode=st.sampled_from(oracle.MODES),
    anchor=st.sampled_from(["center", "corner"]),
)
def test_any_box_on_any_image(name, shape, size, mode, anchor, backend):
    assert_as_defined(name, with_holes(shape, "u1", None), size, backend, mode=mode, cval=11, anchor=anchor)


@pytest.mark.parametrize("size", [(17, 3), (31, 65), (48, 66), (5, 333), (180, 400)])
def test_large_boxes_over_many_bands_and_strips(size, backend):
    image = with_holes((400, 1100), "f4", np.nan) * noise((400, 1100), "u1")
    present = ~np.isnan(image)
    highest = ndimage.maximum_filter(np.where(present, image, -np.inf), size)
    total, count = (ndimage.uniform_filter(each.astype("f8"), size) for each in (np.nan_to_num(image), present))
    for name, expected in ("max", highest), ("mean", total / np.where(present, count, 1)):
        result = window_filter(image, name, size, backend=backend)
        np.testing.assert_allclose(result, np.where(present, expected, np.nan), 2e-7)


@pytest.mark.parametrize("dtype", TYPES)
def test_extremes_are_exact_for_every_type(dtype, backend):
    image = np.random.default_rng(0).choice(awkward_values(dtype), (9, 20))
    oracle.assert_same_bits(window_filter(image, "min", 2, backend=backend), oracle.rank_filter(image, 2, rank=0))
    image = np.sort(image)
    oracle.assert_same_bits(
        window_filter(image, "max", (19, 2), backend=backend), oracle.rank_filter(image, (19, 2), rank=-1)
    )


def test_integers_past_float64_are_told_apart(backend):
    image = 2**62 + np.array([[0, 1, 1, 3, 0]])
    assert window_filter(image, "range", (1, 3), backend=backend).tolist() == [[1, 1, 2, 3, 3]]
    assert (3 * window_filter(image, "stability", (1, 3), backend=backend)).tolist() == [[1, 2, 1, 1, 1]]


def test_an_image_in_many_pieces(backend):
    image = noise((2, 700, 900), "u2")
    for name, reference in ("max", ndimage.maximum_filter), ("mean", ndimage.uniform_filter):
        for size in (1, 3, 3), (1, 45, 70):
            expected = reference(image.astype(float), size)
            np.testing.assert_allclose(window_filter(image, name, size, backend=backend), expected, 1e-7)


@pytest.mark.parametrize("name", ["sum", "std"])
def test_a_huge_value_disturbs_only_its_own_windows(name, backend):
    image = np.random.default_rng(0).random((30, 50), "f4")
    image[7, 9], image[20, 30] = 3e36, np.inf
    expected = oracle.window_by_window(image, IN_NUMPY[name], (7, 9))
    np.testing.assert_allclose(window_filter(image, name, (7, 9), backend=backend), expected, 2e-7)


@pytest.mark.parametrize(("dtype", "nodata", "holes"), [("u1", 0, "keep"), ("i2", 0, "fill"), ("f4", None, "fill")])
def test_despike_replaces_only_outliers(dtype, nodata, holes, backend):
    image = with_holes((20, 30), dtype, np.nan if nodata is None else nodata)
    median = oracle.rank_filter(image, 3, nodata=nodata, holes=holes)
    stays = (abs(image.astype(float) - median) <= 3) & (image != nodata)
    result = window_filter(image, "despike", 3, threshold=3, nodata=nodata, holes=holes, backend=backend)
    oracle.assert_same_bits(result, np.where(stays, image, median))


@pytest.mark.parametrize(("shape", "origin", "mode"), [((3, 3), 0, "reflect"), ((4, 7), (1, -2), "constant")])
def test_convolve_is_scipys(shape, origin, mode, backend):
    image, weights = noise((20, 40), "u2"), np.random.default_rng(0).integers(-3, 4, shape) / 4
    result = window_filter(image, "convolve", weights=weights, origin=origin, mode=mode, cval=7, backend=backend)
    np.testing.assert_array_equal(result, ndimage.convolve(image, weights, "f4", mode, 7, origin))


def test_convolve_over_missing_pixels(backend):
    image, weights = with_holes((20, 30), "f8", np.nan), np.array([[1.0, 2, 0], [0, 4, 3]])
    present = ~np.isnan(image)
    with np.errstate(invalid="ignore"):
        scaled = 10 * ndimage.convolve(np.nan_to_num(image), weights) / ndimage.convolve(1.0 * present, weights)
    result = window_filter(image, "convolve", weights=weights, holes="fill", backend=backend)
    np.testing.assert_allclose(result, scaled, 1e-14)
    result = window_filter(image, "convolve", weights=weights - 2, holes="fill", backend=backend)
    np.testing.assert_allclose(result, ndimage.convolve(image, weights - 2), 1e-14)


@pytest.mark.parametrize(("sigma", "mode"), [(1.3, "reflect"), ((0, 3, 0.6), "constant"), (0, "wrap")])
def test_gaussian_is_scipys(sigma, mode, backend):
    image = noise((4, 20, 40), "u2")
    result = window_filter(image, "gaussian", sigma=sigma, mode=mode, cval=9, backend=backend)
    np.testing.assert_allclose(result, ndimage.gaussian_filter(image.astype(float), sigma, mode=mode, cval=9), 1e-7)


def test_gaussian_over_missing_pixels(backend):
    image = with_holes((20, 30), "i2", -1)
    with np.errstate(invalid="ignore"):
        expected = ndimage.gaussian_filter(image.clip(0.0), 0.7) / ndimage.gaussian_filter(1.0 * (image > 0), 0.7)
    result = window_filter(image, "gaussian", sigma=0.7, nodata=-1, holes="fill", backend=backend)
    np.testing.assert_allclose(result, expected, 1e-7)
    assert np.isnan(result).any()


def test_an_output_type_rounds_and_saturates(backend):
    image = np.array([-1e30, -0.6, 0.5, 1.5, 2.5, 254.6, 65519, 1e30, np.inf])

    def converted(dtype):
        return window_filter(image, "max", 1, output=dtype, backend=backend).tolist()

    assert converted("u1") == [0, 0, 0, 2, 2, 255, 255, 255, 255]
    assert converted("u8") == [0, 0, 0, 2, 2, 255, 65519, 2**64 - 1, 2**64 - 1]
    assert converted("f2") == [-65504, *image[1:6].astype("f2").tolist(), 65504, 65504, np.inf]
    assert window_filter(image, "median", 1, output="i1", backend=backend).tolist() == [-128, -1, 0, 2, 2, *[127] * 4]


def test_an_interior_cval_is_of_a_rank_filters_output_type(backend):
    image = noise((9, 12), "u2")
    result = window_filter(image, "median", (3, 4), output="f4", mode="interior", cval=np.nan, backend=backend)
    oracle.assert_same_bits(result, oracle.rank_filter(image.astype("f4"), (3, 4), mode="interior", cval=np.nan))


def test_a_true_result_never_reads_as_nodata(backend):
    image = np.array([4, 0, 6, 5, 7, 7], "u2")
    assert window_filter(image, "range", 2, output="u1", nodata=0, backend=backend).tolist() == [1, 0, 1, 1, 2, 1]
    np.testing.assert_array_equal(window_filter(image, "range", 2, nodata=0, backend=backend), [0, np.nan, 0, 1, 2, 0])


def test_a_type_that_cannot_mark_missing_pixels_is_refused(backend):
    with pytest.raises(RequestError, match=r"uint8.*nodata \(-9999\)"):
        window_filter(np.zeros(5, "i2"), "mean", 3, output="u1", nodata=-9999, backend=backend)
    with pytest.raises(RunError, match="uint8 cannot mark"):
        window_filter(np.array([1, np.nan, 3]), "mean", 3, output="u1", backend=backend)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("mode", {"size": 3}, "unknown.*majority"),
        ("mean", {"size": 3, "sigma": 1}, "takes no 'sigma'"),
        ("mean", {"size": 3, "even": "mean"}, "no use for it"),
        ("max", {"size": 3, "mode": "interior", "cval": 0.5}, "does not fit the result's type"),
        ("despike", {"size": 3}, "needs its threshold"),
        ("despike", {"size": 3, "threshold": np.nan}, "out of range"),
        ("gaussian", {"sigma": 1, "size": 3}, "leave size and footprint out"),
        ("gaussian", {"sigma": 200}, "0 to 128"),
        ("gaussian", {"sigma": (1, 2, 3)}, "3 numbers for 2 axes"),
        ("convolve", {"weights": [1, 2]}, "1 axes, but 2"),
        ("convolve", {"weights": [[1, 2], [3]]}, "differ in length"),
        ("convolve", {"weights": [[np.inf]]}, "finite"),
        ("convolve", {"weights": "nowhere.npy"}, "nowhere.npy.*readable"),
    ],
)
def test_bad_requests(name, options, message):
    with pytest.raises(RequestError, match=message):
        window_filter(np.zeros((5, 5), "u1"), name, **options)
