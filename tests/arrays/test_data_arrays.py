"""xarray's DataArrays in the array functions."""

import subprocess
import sys
from functools import partial

import dask
import numpy as np
import pyproj
import pytest
import rioxarray
import xarray
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from tests import oracle
from tests.formats.readers import gdal_open, write_geotiff
from tests.helpers import noise
from tilepipe import RequestError, median_filter, percentile_filter, rank_filter, window_filter

HOLES = noise((8, 10), "u1", seed=1) < 60
VALUES = noise((8, 10), "u1").astype("i2")
MARKED = np.where(HOLES, np.int16(-99), VALUES)
MEDIAN = oracle.rank_filter(MARKED, 3, nodata=-99)
MEAN = oracle.window_by_window(MARKED, np.nanmean, 3, nodata=-99)


def labelled(values=MARKED, **attributes):
    coordinates = {"y": 900 - 30.0 * np.arange(8), "x": 10.0 * np.arange(10), "day": 3}
    return xarray.DataArray(values, coordinates, ("y", "x"), "height", attributes)


@pytest.mark.parametrize(
    "function",
    [
        median_filter,
        partial(rank_filter, rank=4),
        partial(percentile_filter, percentile=50),
        partial(window_filter, function="median"),
    ],
)
def test_each_function_keeps_the_labels_and_stays_lazy(function, backend):
    def refuse(*_, **__):
        raise AssertionError("something was computed")

    array = labelled(VALUES, units="m").assign_coords(area=(("y", "x"), VALUES))
    expected = array.copy(data=ndimage.median_filter(VALUES, 3))
    xarray.testing.assert_identical(function(array, size=3, backend=backend), expected)
    with dask.config.set(scheduler=refuse):
        lazy = function(array.chunk(y=3), size=3, backend=backend)
    assert lazy.chunks == ((3, 3, 2), (10,))
    xarray.testing.assert_identical(lazy.compute(), expected)


@pytest.mark.parametrize("key", ["_FillValue", "missing_value", "fill_value", "nodata"])
def test_the_nodata_value_is_left_out_and_marks_the_result(key, backend):
    array = labelled(**{key: -99})
    xarray.testing.assert_identical(median_filter(array, 3, backend=backend), labelled(MEDIAN, **{key: -99}))
    mean = window_filter(array, "mean", 3, backend=backend)
    np.testing.assert_allclose(mean, MEAN, 1e-6)
    assert np.isnan(mean.rio.nodata)
    assert array.attrs == {key: -99}


def test_other_ways_to_declare_it():
    two_marks = np.where(HOLES & (VALUES % 2 == 0), np.int16(-7), MARKED)
    for array in (
        labelled(nodatavals=(-99.0,)),
        labelled().rio.set_nodata(-99),
        labelled(missing_value="-99", nodata=1e20),
        labelled(two_marks, missing_value=[-99, -7]),
        labelled(two_marks, _FillValue=-99, missing_value=-7).chunk(),
    ):
        result = median_filter(array, 3)
        oracle.assert_same_bits(result.to_numpy(), MEDIAN)
        assert set(result.attrs.values()) == {-99}


def test_a_given_nodata_value_overrules_the_attribute():
    xarray.testing.assert_identical(median_filter(labelled(nodata=5), 3, nodata=-99), labelled(MEDIAN, nodata=-99))
    plain = labelled(ndimage.median_filter(MARKED, 3))
    xarray.testing.assert_identical(median_filter(labelled(nodata=-99), 3, nodata="none"), plain)


@pytest.mark.parametrize(("encoded", "expected"), [(-99, ndimage.median_filter(MARKED, 3)), (np.nan, MEDIAN)])
def test_a_value_that_xarray_has_masked_already_is_a_real_one(encoded, expected):
    array = labelled(MARKED.astype("f4"), nodata=-99)
    array.encoding["_FillValue"] = encoded
    np.testing.assert_array_equal(median_filter(array, 3), expected)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("opening", [{}, {"masked": True}, {"mask_and_scale": True, "chunks": 4}])
@pytest.mark.parametrize("name", ["median", "mean", "range"])
def test_a_geotiff_makes_the_round_trip(name, opening, tmp_path):
    source = write_geotiff(tmp_path / "in.tif", MARKED[None], nodata=-99, described={"scales": [0.5], "offsets": [9]})
    with gdal_open(source, "r+") as image:
        image.update_tags(1, STATISTICS_MAXIMUM=255)
    with rioxarray.open_rasterio(source, **opening) as array:
        window_filter(array, name, {"y": 3, "x": 3}).rio.to_raster(tmp_path / "out.tif")
    spread = oracle.window_by_window(MARKED, lambda window: np.nanmax(window) - np.nanmin(window), 3, nodata=-99)
    expected = {"median": MEDIAN / 2 + 9, "mean": MEAN / 2 + 9, "range": spread / 2}[name]
    with gdal_open(source) as before, gdal_open(tmp_path / "out.tif") as after:
        assert (after.crs, after.transform.almost_equals(before.transform)) == (before.crs, True)
        assert "STATISTICS_MAXIMUM" not in after.tags(1) | after.tags()
        real = after.read(1, masked=True) * after.scales[0] + after.offsets[0]
    np.testing.assert_array_equal(real.mask, HOLES)
    np.testing.assert_allclose(real[~HOLES], expected[~HOLES], 1e-6)


def test_attributes_that_a_filter_outdates_go():
    def mean(window):  # no built-in, whatever its name
        return window.sum()

    array = labelled(VALUES, source="lidar", units="m", long_name="height", actual_range=(0, 255), scale_factor=2)
    assert set(median_filter(array, 3).attrs) == {"source", "units", "long_name", "scale_factor"}
    assert set(window_filter(array, mean, 3).attrs) == {"source"}


def test_the_result_of_another_type_has_a_mark_of_that_type():
    array = labelled(_FillValue=-99)
    count = window_filter(array, lambda window: np.sum(window > 9), 3)
    for result in count, median_filter(array, 3, output="f4"), window_filter(array, "median", 3, output="f4"):
        assert result.attrs["_FillValue"].dtype == result.dtype
        np.testing.assert_array_equal(xarray.decode_cf(result.to_dataset())["height"].isnull(), HOLES)


def test_an_output_data_array_takes_the_result():
    out = labelled(np.zeros(MARKED.shape, "f4"))
    assert window_filter(labelled(_FillValue=-99), "mean", 3, output=out) is out
    np.testing.assert_allclose(out, MEAN, 1e-6)
    assert np.isnan(out.attrs["_FillValue"])


@given(st.permutations("tyx"), st.sampled_from([{"t": 3, "y": 2}, {"y": 2, "t": 3}]))
def test_sizes_and_axes_by_name_hold_in_any_order(order, size):
    array = xarray.DataArray(noise((4, 5, 6), "u1"), dims=tuple("tyx"))
    sides, shifts = [size.get(name, 1) for name in "tyx"], [-(size.get(name) == 3) for name in "tyx"]
    expected = array.copy(data=ndimage.median_filter(array.data, sides, origin=shifts)).transpose(*order)
    origin = {name: -1 for name in size if size[name] == 3}
    for window in {"size": size}, {"size": list(size.values()), "axes": list(size)}, {"size": size, "axes": order}:
        xarray.testing.assert_identical(median_filter(array.transpose(*order), **window, origin=origin), expected)


def spacing_seen(array, **options):
    seen = []

    def function(window, spacing, note=partial(seen.append)):  # noqa: B008
        note(spacing)
        return 1.0

    window_filter(array.chunk(), function, 1, **options)
    return seen[0]


def test_coordinates_give_the_spacing():
    array = labelled()
    assert spacing_seen(array) == (30, 10)
    assert spacing_seen(array[:, ::2], axes=("x", "y")) == (20, 30)
    assert spacing_seen(array.isel(x=[0, 1, 3])) == (30, None)
    assert spacing_seen(array.drop_vars(["x", "y"])) is None
    array.y.attrs["units"], array.x.attrs["units"] = "km", "m"
    assert spacing_seen(array.T) == (10, 30_000)
    array.x.attrs["units"] = "km"
    assert spacing_seen(array.rio.write_crs(32633)) == (30_000, 10_000)


def test_degrees_give_metres_or_nothing():
    array = labelled().assign_coords(y=60 - 0.001 * np.arange(8), x=0.001 * np.arange(10))
    geod = pyproj.Geod(ellps="WGS84")
    metres = geod.inv(0, 60, 0, 59.999)[2], geod.inv(0, 60, 0.001, 60)[2]
    by_units = array.rename(y="j", x="i").copy()
    by_units.j.attrs["units"], by_units.i.attrs["units"] = "degrees_north", "degrees_east"
    for each in array.rio.write_crs(4326), array.rename(y="lat", x="lon"), by_units:
        assert spacing_seen(each) == pytest.approx(metres, 1e-3)
    assert spacing_seen(array.assign_coords(y=np.arange(50, 58)).rio.write_crs(4326)) is None


def test_another_spacing_is_another_trace():
    for step in 1, 2:
        assert (window_filter(labelled()[:, ::step][:, :4], lambda window, spacing: spacing[1], 1) == 10 * step).all()


@pytest.mark.parametrize(
    ("array", "options", "message"),
    [
        (labelled().to_dataset(), {}, "a Dataset holds several arrays"),
        (labelled(), {"size": {"lat": 3}}, "size names 'lat', but the dimensions are y, x"),
        (labelled(), {"size": {"x": 3}, "axes": "y"}, "not among the dimensions that are filtered"),
        (MARKED, {"size": {0: 3, 1: 3}}, "only a DataArray"),
        (labelled(nodata=-99), {"output": "u1"}, "cannot hold the nodata value -99"),
        (labelled(nodata="sea"), {}, "the attribute nodata 'sea' is not a number"),
        (labelled(nodatavals=(1, 2)), {}, "different nodata values"),
        (labelled(_Unsigned="true"), {}, "mask_and_scale"),
        (labelled(), {"output": labelled().T}, "dimensions in their order"),
    ],
)
def test_refusals(array, options, message):
    with pytest.raises(RequestError, match=message):
        median_filter(array, **{"size": 3} | options)


def test_other_inputs_do_not_load_xarray():
    code = "import sys, tilepipe; tilepipe.median_filter([[]], 3, backend='cpu'); assert 'xarray' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=300)
