"""The parameters that a function gets by declaring them."""

import dask.array
import numpy as np
import pytest
import rasterio
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import ndimage

from tests.formats.readers import write_geotiff
from tests.helpers import noise, steps_of, write_settled
from tilepipe import RequestError, process, verify, window_filter
from tilepipe.graph.recipes import Recipe

RING = np.array([[1, 1, 1, 1], [1, 0, 0, 1], [1, 1, 1, 1]], bool)
IMAGE = noise((9, 11), "u1")


def above_the_least(window, center):
    return center - np.nanmin(window)


@settings(max_examples=8)
@given(st.data())
def test_center_is_the_pixel_that_gets_the_result(backend, data):
    image = noise((4, 5, 6), "u1")
    axes = data.draw(st.permutations(range(3)))[: data.draw(st.integers(1, 3))]
    sides = data.draw(st.tuples(*[st.integers(1, 4)] * len(axes)))
    footprint = data.draw(arrays(bool, sides).filter(np.any))
    origin = [data.draw(st.integers(-(side // 2), (side - 1) // 2)) for side in sides]
    result = window_filter(image, above_the_least, footprint=footprint, origin=origin, axes=axes, backend=backend)
    order = np.argsort(axes)
    place = {"footprint": footprint.transpose(order), "origin": [origin[each] for each in order]}
    least = ndimage.minimum_filter(image, **place, axes=sorted(axes))
    np.testing.assert_array_equal(result, image.astype(float) - least)


def test_a_missing_center_is_nan(backend):
    options = {"footprint": RING, "anchor": "corner", "holes": "fill", "nodata": IMAGE[4, 4], "backend": backend}
    lazy = dask.array.from_array(IMAGE, (4, 5))
    result = window_filter(lazy, lambda window, center: np.where(np.isnan(center), -1, center), **options)
    np.testing.assert_array_equal(result, np.where(IMAGE[4, 4] == IMAGE, -1, IMAGE.astype(int)))


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (lambda center: center[0, 0] + 5, {}),
        (lambda window, center=2, spacing=3: window[0, 0] + center + spacing, {}),
        (lambda window, center, spacing: window[0, 0] + center + spacing, {"center": 2, "spacing": 3}),
        (lambda window, *center, **spacing: window[0, 0] + 5 + len(center) + len(spacing), {}),
        (lambda window, *, center, spacing: center + (5 if spacing is None else 0), {}),
    ],
)
def test_only_an_unfilled_parameter_is_filled(function, arguments):
    np.testing.assert_array_equal(window_filter(IMAGE, function, 1, args=arguments), IMAGE + 5.0)


def steepness(window, center, spacing):
    return (center - np.nanmin(window)) / spacing[0] + spacing[1]


def test_a_job_gives_both_and_verify_does_too(placement, filtered, tmp_path):
    source = write_geotiff(tmp_path / "in.tif", IMAGE[None], transform=rasterio.Affine(2, 0, 100, 0, -8, 900))
    result = filtered(source, {"filter": steepness, "footprint": RING})
    np.testing.assert_array_equal(result, (IMAGE.astype(float) - ndimage.minimum_filter(IMAGE, footprint=RING)) / 8 + 2)
    report = verify(tmp_path / "out.zarr", samples=20, functions=[steepness], **placement)
    assert report["status"] == "verified"


def test_a_stack_gives_its_three_sizes_in_one_unit(filtered, tmp_path):
    sizes = {"PhysicalSizeZ": 2000, "PhysicalSizeZUnit": "nm", "PhysicalSizeY": 0.5, "PhysicalSizeX": 0.25}
    write_settled(tmp_path / "in.ome.tif", noise((5, 6, 7), "u1"), metadata={"axes": "ZYX", **sizes})
    step = {"filter": lambda window, spacing: np.dot(spacing, [10_000, 100, 4]), "size": (3, 1, 1)}
    assert (filtered(tmp_path / "in.ome.tif", step) == 20_051).all()


@pytest.mark.untraced
def test_the_check_before_a_job_looks_at_the_center(small_tiff, tmp_path):
    def two_faced(window, center):
        return center if type(window) is np.ndarray else window[0]

    report = process(small_tiff, tmp_path / "out.zarr", {"filter": two_faced, "footprint": RING}, backend="cpu")
    assert "differs from the function" in report["notes"][0]


def test_a_recipe_traces_again_only_the_steps_that_take_another_spacing():
    recipe = Recipe([{"filter": function, "size": 3} for function in (above_the_least, steepness, above_the_least)])
    fine, coarse, again = (steps_of(recipe, "f4", spacing=(None, side, 1.0)) for side in (1.0, 2.0, 1.0))
    assert [one is other for one, other in zip(fine, coarse, strict=True)] == [True, False, True]
    assert fine[1] is again[1]
    assert fine[1].to_json()["trace"] != coarse[1].to_json()["trace"]


def test_a_positional_only_center_is_refused():
    with pytest.raises(RequestError, match="cannot be called"):
        window_filter(IMAGE, lambda window, center, /: center, 1)
