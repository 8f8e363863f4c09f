"""The paths for missing pixels in small windows, for large footprints, for wide boxes and for many classes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import tilepipe
from tests import oracle
from tests.backends.devices import H100
from tests.helpers import awkward_values, noise
from tests.windows import fields
from tilepipe.arrays.request import Arguments, make_request
from tilepipe.backends.choice import algorithm_for
from tilepipe.geometry.windows import disk

COUNTING = {"cpu": "sliding histograms", "cuda": "runs in a sorted tile"}
RING = np.pad(np.zeros((1, 2), bool), 1, constant_values=True)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("f4", {"size": 3, "even": "mean"}),
        ("i2", {"footprint": RING, "nodata": 0, "holes": "fill", "percentile": 80, "mode": "constant"}),
        ("u1", {"size": (3, 4), "nodata": 255, "holes": "fill", "rank": 7, "origin": (1, -2)}),
        ("u2", {"size": 5, "nodata": 0, "even": "mean", "origin": (-2, 1)}),
    ],
)
def test_networks_that_leave_out_missing_pixels(backend, dtype, options, monkeypatch):
    monkeypatch.setattr("tilepipe.backends.cpu.backend.LEAST_FOR_GAP_NETWORK", 1)
    if backend == "cpu":
        # So that the last windows, though quick to compile, serve only some counts of missing pixels.
        monkeypatch.setattr("tilepipe.backends.algorithms.MOST_WITH_ANY_MISSING", 10)
    random, marker = np.random.default_rng(0), options.get("nodata", np.nan)
    image = np.where(noise((70, 400), "?"), noise((70, 400), dtype), random.choice(awkward_values(dtype), (70, 400)))
    image[(image != image) | (image == marker)] = 1
    # None, a few, and then up to all of a window's pixels.
    image[random.random(image.shape) < np.interp(np.arange(400), [140, 141, 270, 380], [0, 0.04, 0.04, 1])] = marker
    name = next((name for name in ("percentile", "rank") if name in options), "median")
    result = getattr(tilepipe, f"{name}_filter")(image, backend=backend, **options)
    oracle.assert_same_bits(result, oracle.rank_filter(image, **options))


def algorithm(backend, name, image, **options):
    request = make_request(image.shape, image.dtype, Arguments(name, **options))
    return algorithm_for(request.step, image.dtype, request.missing, H100 if backend == "cuda" else None)


@pytest.mark.parametrize(
    ("name", "dtype", "shape", "footprint", "options"),
    [
        ("min", "f4", (70, 270), disk((41, 41)), {"holes": "fill"}),
        ("max", "u1", (3, 9, 70), noise((3, 5, 1), "?") | (np.arange(97) % 80 < 78), {"mode": "wrap", "origin": 1}),
    ],
)
def test_extremes_by_chords(backend, name, dtype, shape, footprint, options):
    image = noise(shape, dtype) if dtype == "f4" else (noise(shape, "u1") / 255) ** 200 * 255
    image = image.astype(dtype)
    if dtype == "f4":
        image[20:64, 222:266] = np.nan
    options = {"footprint": footprint, **options}
    assert algorithm(backend, name, image, **options) == "chords"
    result = tilepipe.window_filter(image, name, backend=backend, **options)
    oracle.assert_same_bits(result, oracle.rank_filter(image, rank=0 if name == "min" else -1, **options))


def commonest(window):
    values, counts = np.unique(window[~np.isnan(window)], return_counts=True)
    return values[counts.argmax()] + 0.0


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("f4", {"size": (13, 14), "holes": "fill"}),
        ("i4", {"footprint": disk((17, 17)), "nodata": 3, "origin": (2, -1)}),
    ],
)
def test_majority_of_many_classes(backend, dtype, options):
    image = np.random.default_rng(0).choice([-0.0, *range(-20, 20)], (135, 37)).astype(dtype)
    image[60:90], image[20:38, 5:25] = -7, options.get("nodata", np.nan)
    assert COUNTING[backend] in algorithm(backend, "majority", image, **options)
    expected = np.nan_to_num(oracle.window_by_window(image, commonest, **options), nan=options.get("nodata", np.nan))
    oracle.assert_same_bits(
        tilepipe.window_filter(image, "majority", backend=backend, **options), expected.astype(dtype)
    )


@pytest.mark.parametrize("shape", [(21, 21), (20, 20)], ids=str)
def test_circles_in_a_tile_sort(backend, shape):
    image, options = noise((50, 90), "u2"), {"footprint": disk(shape), "nodata": 0}
    image[5:9, 70:] = 0
    oracle.assert_same_bits(
        tilepipe.median_filter(image, backend=backend, **options), oracle.rank_filter(image, **options)
    )


@given(
    slope=st.tuples(st.integers(-300, 300), st.integers(-300, 300)),
    step=st.integers(0, 20000),
    spread=st.integers(1, 2000),
    percentile=st.sampled_from([0, 3, 50, 90, 100]),
)
def test_a_disk_over_slopes_and_steps(backend, slope, step, spread, percentile):
    """Neighbouring windows' answers then lie far apart in a tile's sorted order."""
    y, x = np.indices((45, 100))
    image = (slope[0] * y + slope[1] * x + step * (x + y > 70) + noise(y.shape, "u2") % spread).astype("u2")
    result = tilepipe.percentile_filter(image, percentile, footprint=disk((21, 21)), backend=backend)
    np.testing.assert_array_equal(result, ndimage.percentile_filter(image, percentile, footprint=disk((21, 21))))


@pytest.mark.parametrize(
    ("shape", "size"), [((1300, 70), (511, 511)), ((9, 8000), (3, 1025)), ((900, 40), (201, 9))], ids=str
)
def test_wide_boxes(backend, shape, size):
    image = noise(shape, "u2").astype("f4")
    image[::5, ::7] = np.nan
    total, count = (ndimage.uniform_filter(each.astype(float), size) for each in (np.nan_to_num(image), image == image))
    np.testing.assert_allclose(
        tilepipe.window_filter(image, "mean", size, holes="fill", backend=backend), total / count, 2e-7
    )


def last_count(values):
    return 1.0 * np.unique(values, return_counts=True)[1][-1]


def weighted_classes(values):
    classes, counts = np.unique(values[values > 3] // 4, return_counts=True)
    return np.sum(classes * counts**2) + np.median(counts) + counts.var() if classes.size else 0


def greatest_integers(values):
    """The greatest of their type, which the kernels use for those that are not selected."""
    classes, counts = np.unique(np.minimum(values[values > 1] * 9, 255).astype("u1"), return_counts=True)
    return np.sum(counts * (classes == 255)) + 1000.0 * classes.size


@pytest.mark.parametrize(
    ("function", "dtype", "options"),
    [
        (fields.entropy, "u1", {"footprint": disk((21, 21))}),
        (fields.minority, "f8", {"footprint": disk((41, 41)), "mode": "constant"}),
        (fields.modal_class, "u2", {"footprint": disk((7, 7)), "origin": (1, -2)}),
        (last_count, "u1", {"footprint": disk((7, 7)), "nodata": 3, "holes": "fill"}),
        (weighted_classes, "f4", {"footprint": disk((11, 11))}),
        (greatest_integers, "u1", {"footprint": disk((7, 7)), "nodata": 3}),
    ],
    ids=lambda each: getattr(each, "__name__", None),
)
def test_functions_of_lists_of_classes(backend, function, dtype, options):
    image = np.random.default_rng(0).choice([-0.0, *range(40)], (135, 37)).astype(dtype)
    image[60:90], image[20:32, 5:20] = 7, 3
    assert COUNTING[backend] in algorithm(backend, function, image, **options)
    result = tilepipe.window_filter(image, function, backend=backend, **options)
    np.testing.assert_allclose(result, oracle.window_by_window(image, function, **options), 1e-6, 1e-12)


def test_a_deep_window_has_lists_too(backend):
    image = noise((45, 20, 37), "u1") // 16
    assert COUNTING[backend] in algorithm(backend, fields.minority, image, size=(40, 3, 3))
    result = tilepipe.generic_filter(image, fields.minority, (40, 3, 3), backend=backend)
    np.testing.assert_array_equal(result, ndimage.generic_filter(image, fields.minority, (40, 3, 3)))


def test_a_list_keeps_the_sign_of_zero(backend):
    def signed_count(window):
        classes, counts = np.unique(window, return_counts=True)
        return np.copysign(counts.max(), classes.max())

    # In planes of their own: of both zeros together, NumPy may give either.
    image = np.zeros((2, 20, 40), "f4") * np.float32([-1, 1]).reshape(2, 1, 1)
    result = tilepipe.window_filter(image, signed_count, (1, 7, 7), backend=backend)
    assert (result[0] == -49).all() and (result[1] == 49).all()
    image[0, :, 20:] = 0
    most = tilepipe.window_filter(
        image, lambda w: np.unique(w, return_counts=True)[1].max(), (1, 7, 7), backend=backend
    )
    assert (most == 49).all()


@pytest.mark.slow
def test_classes_that_depend_on_the_center_take_the_next_tier_in_a_large_window(caplog):
    def brighter(values, center):
        return np.unique(values[values > center]).size

    image = noise((20, 24), "u1")
    expected = ndimage.generic_filter(image, lambda values: brighter(values, values[144]), 17, output=float)
    np.testing.assert_array_equal(tilepipe.window_filter(image, brighter, 17), expected)
    assert "follows from one pixel" in caplog.text


@pytest.mark.parametrize("mode", ["reflect", "mirror", "nearest", "wrap", "constant"])
@pytest.mark.parametrize("height", [20, 70, 300])
def test_a_tall_box_beyond_the_edges(backend, mode, height):
    image = noise((height, 40), "u1")
    result = tilepipe.window_filter(image, "sum", (201, 5), mode=mode, cval=7, backend=backend)
    np.testing.assert_array_equal(
        result, oracle.windows_of(image, (201, 5), None, mode, 7, 0, "center")[0].sum((-2, -1))
    )
