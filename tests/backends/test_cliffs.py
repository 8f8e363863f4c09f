"""The CPU's paths for missing pixels in small windows, for large footprints and for many classes."""

import numpy as np
import pytest

import tilepipe
from tests import oracle
from tests.helpers import awkward_values, noise
from tilepipe.arrays.request import Arguments, make_request
from tilepipe.backends.choice import algorithm_for
from tilepipe.geometry.windows import disk

RING = np.pad(np.zeros((1, 2), bool), 1, constant_values=True)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("f4", {"size": 3, "even": "mean"}),
        ("i2", {"footprint": RING, "nodata": 0, "holes": "fill", "percentile": 80, "mode": "constant"}),
        ("u1", {"size": (3, 4), "nodata": 255, "holes": "fill", "rank": 7, "origin": (1, -2)}),
    ],
)
def test_networks_that_leave_out_missing_pixels(dtype, options, monkeypatch):
    monkeypatch.setattr("tilepipe.backends.cpu.backend.LEAST_FOR_GAP_NETWORK", 1)
    # So that the last window, though quick to compile, serves only some counts of missing pixels.
    monkeypatch.setattr("tilepipe.backends.algorithms._MOST_WITH_ANY_MISSING", 10)
    random, marker = np.random.default_rng(0), options.get("nodata", np.nan)
    image = np.where(noise((70, 400), "?"), noise((70, 400), dtype), random.choice(awkward_values(dtype), (70, 400)))
    image[(image != image) | (image == marker)] = 1
    # None, a few, and then up to all of a window's pixels.
    image[random.random(image.shape) < np.interp(np.arange(400), [140, 141, 270, 380], [0, 0.04, 0.04, 1])] = marker
    name = next((name for name in ("percentile", "rank") if name in options), "median")
    result = getattr(tilepipe, f"{name}_filter")(image, backend="cpu", **options)
    oracle.assert_same_bits(result, oracle.rank_filter(image, **options))


def algorithm(name, image, **options):
    request = make_request(image.shape, image.dtype, Arguments(name, **options))
    return algorithm_for(request.step, image.dtype, request.missing, None)


@pytest.mark.parametrize(
    ("name", "dtype", "shape", "footprint", "options"),
    [
        ("min", "f4", (70, 270), disk((19, 19)), {"holes": "fill"}),
        ("max", "u1", (3, 9, 70), noise((3, 5, 1), "?") | (np.arange(37) % 30 < 28), {"mode": "wrap", "origin": 1}),
    ],
)
def test_extremes_by_chords(name, dtype, shape, footprint, options):
    image = noise(shape, dtype) if dtype == "f4" else (noise(shape, "u1") / 255) ** 200 * 255
    image = image.astype(dtype)
    if dtype == "f4":
        image[30:60, 240:265] = np.nan
    options = {"footprint": footprint, **options}
    assert algorithm(name, image, **options) == "chords"
    result = tilepipe.window_filter(image, name, backend="cpu", **options)
    oracle.assert_same_bits(result, oracle.rank_filter(image, rank=0 if name == "min" else -1, **options))


def commonest(window):
    values, counts = np.unique(window[~np.isnan(window)], return_counts=True)
    return values[counts.argmax()] + 0.0


@pytest.mark.parametrize(
    ("dtype", "options"),
    [("f4", {"size": (9, 10), "holes": "fill"}), ("i4", {"footprint": disk((11, 11)), "nodata": 3, "origin": (2, -1)})],
)
def test_majority_by_sliding_histograms(dtype, options):
    image = np.random.default_rng(0).choice([-0.0, *range(-20, 20)], (135, 37)).astype(dtype)
    image[60:90], image[20:32, 5:20] = -7, options.get("nodata", np.nan)
    assert "sliding histograms" in algorithm("majority", image, **options)
    expected = np.nan_to_num(oracle.window_by_window(image, commonest, **options), nan=options.get("nodata", np.nan))
    oracle.assert_same_bits(tilepipe.window_filter(image, "majority", backend="cpu", **options), expected.astype(dtype))


@pytest.mark.parametrize("shape", [(21, 21), (20, 20)], ids=str)
def test_circles_in_a_tile_sort(shape):
    image, options = noise((50, 90), "u2"), {"footprint": disk(shape), "nodata": 0}
    image[5:9, 70:] = 0
    oracle.assert_same_bits(
        tilepipe.median_filter(image, backend="cpu", **options), oracle.rank_filter(image, **options)
    )
