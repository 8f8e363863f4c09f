"""The CPU's paths for missing pixels in small windows, for large footprints and for many classes."""

import numpy as np
import pytest

import tilepipe
from tests import oracle
from tests.helpers import awkward_values, noise

RING = np.pad(np.zeros((1, 2), bool), 1, constant_values=True)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("f4", {"size": 3, "even": "mean"}),
        ("i2", {"footprint": RING, "nodata": 0, "holes": "fill", "percentile": 80, "mode": "constant"}),
        ("u1", {"size": (3, 17), "nodata": 255, "holes": "fill", "rank": 9, "origin": (1, -2)}),
    ],
)
def test_networks_that_leave_out_missing_pixels(dtype, options, monkeypatch):
    monkeypatch.setattr("tilepipe.backends.cpu.backend.LEAST_FOR_GAP_NETWORK", 1)
    random, marker = np.random.default_rng(0), options.get("nodata", np.nan)
    image = np.where(noise((70, 400), "?"), noise((70, 400), dtype), random.choice(awkward_values(dtype), (70, 400)))
    image[(image != image) | (image == marker)] = 1
    # None, a few, and then up to all of a window's pixels.
    image[random.random(image.shape) < np.interp(np.arange(400), [140, 141, 270, 380], [0, 0.04, 0.04, 1])] = marker
    name = next((name for name in ("percentile", "rank") if name in options), "median")
    result = getattr(tilepipe, f"{name}_filter")(image, backend="cpu", **options)
    oracle.assert_same_bits(result, oracle.rank_filter(image, **options))
