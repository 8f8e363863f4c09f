"""The window functions under pipelines/, against their definitions."""

import numpy as np
import pytest
import rasterio
from scipy import ndimage

from tests import oracle
from tests.formats.readers import write_geotiff
from tests.helpers import ROOT, noise
from tilepipe import RequestError, window_filter

RING = np.array([[0, 1, 1, 0], [1, 0, 0, 1], [1, 0, 0, 1], [0, 1, 1, 0]], bool)
HEIGHTS = (noise((12, 14), "u1") // 16 / 16).astype("f4")
HEIGHTS[noise(HEIGHTS.shape, "u1", seed=1) < 40] = np.nan


def example(name):
    return f"{ROOT / 'pipelines' / name}"


def hampel(values, own, _):
    median = np.median(values)
    return own if abs(own - median) <= 3 * 1.4826 * np.median(abs(values - median)) else median


def bilateral(values, own, nearness):
    return np.average(values, weights=nearness * np.exp(-2 * (values - own) ** 2))


DEFINITIONS = {
    "robust.py:hampel": hampel,
    "robust.py:bilateral": bilateral,
    "stability.py:stability": lambda values, own, _: np.mean(values == values.max()),
    "terrain.py:position": lambda values, own, _: (own - values.mean()) / values.std() if np.ptp(values) else None,
    "terrain.py:ruggedness": lambda values, own, _: np.mean(abs(values - own)),
}


@pytest.mark.parametrize(("footprint", "origin"), [(np.ones((4, 4), bool), (-1, 1)), (RING, 0)], ids=["box", "ring"])
@pytest.mark.parametrize("name", DEFINITIONS)
def test_at_an_even_size_with_missing_pixels(name, footprint, origin, backend):
    arguments = {"contrast": 0.5} if "bilateral" in name else {}
    result = window_filter(HEIGHTS, example(name), None, footprint, origin=origin, args=arguments, backend=backend)
    windows = oracle.windows_of(HEIGHTS.astype(float), None, footprint, "reflect", 0, origin, "center")[0]
    nearness = np.exp(-0.5 * ((np.indices((4, 4)) - 2) ** 2).sum(axis=0) * footprint.all())
    np.testing.assert_array_equal(np.isnan(result), np.isnan(HEIGHTS))
    for place in zip(*np.nonzero(~np.isnan(HEIGHTS)), strict=True):
        used = footprint & ~np.isnan(windows[place])
        if (expected := DEFINITIONS[name](windows[place][used], HEIGHTS[place], nearness[used])) is not None:
            assert result[place] == pytest.approx(expected, 1e-5, 1e-6)


def test_a_peak_inside_a_level_ring(backend):
    peak = np.pad(np.float32([[1000]]), 5, constant_values=0.1)
    position = window_filter(peak, example("terrain.py:position"), footprint=RING, backend=backend)
    assert (position[5, 5], position[0, 0]) == (np.inf, 0)
    smooth = window_filter(peak, example("robust.py:bilateral"), footprint=RING, contrast=0.5, backend=backend)
    assert smooth[5, 5] == pytest.approx(0.1)


def horn(heights, height, width):
    south, east = (ndimage.sobel(heights.astype(float), axis, mode="nearest") / 8 for axis in range(2))
    return np.where(np.isnan(heights), np.nan, np.degrees(np.arctan(np.hypot(south / height, east / width))))


@pytest.mark.parametrize(
    ("crs", "sides", "arguments", "metres"),
    [
        ("EPSG:32633", (2, 0.5), {}, (2, 0.5)),
        ("EPSG:4326", (1, 1), {"cell": [2, 0.5]}, (2, 0.5)),
        ("EPSG:4326", (1e-5, 1e-5), {}, (1.11412, 0.558)),
    ],
)
def test_slope_on_real_cells(crs, sides, arguments, metres, filtered, tmp_path):
    transform = rasterio.Affine(sides[1], 0, 10, 0, -sides[0], 60)
    source = write_geotiff(tmp_path / "dem.tif", HEIGHTS[None], crs=crs, transform=transform)
    result = filtered(source, {"filter": example("terrain.py:slope"), "size": 3, "mode": "nearest", "args": arguments})
    np.testing.assert_allclose(result, horn(HEIGHTS, *metres), 1e-4)


def test_slope_does_not_take_scaled_heights_for_metres(filtered, tmp_path):
    source = write_geotiff(tmp_path / "dem.tif", HEIGHTS[None], transform=rasterio.Affine(2, 0, 10, 0, -2, 60))
    with rasterio.open(source, "r+") as image:
        image.scales = [0.1]
    step = {"filter": example("terrain.py:slope"), "size": 3, "mode": "nearest"}
    with pytest.raises(RequestError, match="heights that have a scale"):
        filtered(source, step)
    np.testing.assert_allclose(filtered(source, step | {"args": {"cell": 20}}), horn(HEIGHTS * 0.1, 2, 2), 1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 3}, "--arg cell=30"),
        ({"size": 4, "cell": 1}, "3 x 3 box"),
        ({"size": 3, "footprint": "disk", "cell": 1}, "3 x 3 box"),
    ],
)
def test_slope_refuses_what_it_cannot_know(options, message):
    with pytest.raises(RequestError, match=message):
        window_filter(HEIGHTS, example("terrain.py:slope"), **options)
