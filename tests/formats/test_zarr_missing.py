"""Which pixels of a Zarr array are missing."""

import numpy as np
import pytest
import rasterio.shutil
import zarr
from hypothesis import given
from hypothesis import strategies as st

from tests import oracle
from tests.formats.readers import gdal_open, main_array, write_geotiff, xarray_data
from tests.formats.stores import epsg_of, missing_of, write_dataset
from tests.helpers import noise
from tilepipe import RequestError
from tilepipe.formats.inputs import open_source
from tilepipe.geometry.regions import Region

PACKED = {"scale_factor": 0.01, "add_offset": 200.0}


def row(path, dtype, values, attributes):
    zarr.create_array(path, data=np.array([values], dtype), attributes=attributes, overwrite=True)
    return open_source(path)


@pytest.mark.parametrize(
    ("dtype", "attributes", "present", "missing"),
    [
        ("i2", {"valid_range": [0, 100]}, [0, 100], [-1, 101]),
        ("i2", {"valid_range": "0, 100"}, [0, 100], [-1, 101]),
        ("i2", {"valid_min": [3], "_FillValue": 7}, [3, 32767], [2, 7]),
        ("u1", {"valid_max": 99.5}, [0, 99], [100]),
        ("u8", {"valid_max": 2**63 + 1}, [2**63 + 1], [2**63 + 2, 2**64 - 1]),
        ("i8", {"valid_min": -(2**62) - 1}, [-(2**62) - 1], [-(2**62) - 2]),
        ("f4", {"valid_range": [-0.1, 0.1]}, [-0.1, 0.1], [0.1000001, -np.inf, np.nan]),
        ("f4", {"valid_range": [0, 1e300]}, [0, 3e38], [-1]),
        ("f4", {"missing_value": [-999.9, 1e20]}, [-999.8], [-999.9, 1e20]),
        ("i2", {"missing_value": -999, "_FillValue": -9999}, [0], [-999, -9999]),
        ("i1", {"_Unsigned": "true", "valid_range": [2, -6]}, [2, 127, -128, -6], [1, -5]),
        ("i1", {"_Unsigned": "true", "valid_max": 250}, [0, -6], [-5]),
        ("u1", {"_Unsigned": "false", "valid_range": [251, 5]}, [251, 0, 5], [250, 6]),
        ("i2", {**PACKED, "valid_range": [150, 300]}, [150, 300], [149, 301]),
        ("i2", {**PACKED, "valid_range": [150.0, 300.0]}, [-5000, 10000], [-5001, 10001]),
        ("i2", {"scale_factor": -0.5, "valid_min": 10.0}, [-20, -900], [-19]),
        ("i2", {"scale_factor": 1e-4, "valid_range": [0.0, 10000.0]}, [0, 10000], [-1, 10001]),
        ("i8", {"units": "seconds since 2001-01-01"}, [0, -5], [-(2**63)]),
        ("i8", {"units": "days", "_FillValue": -1}, [0], [-1, -(2**63)]),
    ],
    ids=str,
)
def test_ranges_and_several_values(tmp_path, dtype, attributes, present, missing):
    source = row(tmp_path / "in.zarr", dtype, present + missing, attributes)
    assert missing_of(source)[0].tolist() == [False] * len(present) + [True] * len(missing)
    assert source.reading == 2


@pytest.mark.parametrize(
    ("dtype", "attributes", "nodata"),
    [
        ("u1", {"valid_range": [0, 255]}, None),
        ("u1", {"valid_range": [0, 254], "_FillValue": 255}, 255),
        ("f4", {"valid_min": "-Infinity"}, None),
        ("f4", {"nodata": None, "_FillValue": -9999}, -9999),
        ("f4", {"nodata": "NaN", "missing_value": 5}, 5),
        ("f4", {"_FillValue": 1e20, "missing_value": float(np.float32(1e20))}, 1e20),
        ("i8", {"units": "m"}, None),
    ],
    ids=str,
)
def test_what_hides_nothing_more_needs_no_mask(tmp_path, dtype, attributes, nodata):
    source = row(tmp_path / "in.zarr", dtype, [1], attributes)
    assert (source.nodata, source.has_mask, source.reading) == (nodata, False, 1)


@given(st.data(), st.sampled_from(["i1", "i2", "i4", "i8"]), st.booleans())
def test_any_range_of_integers(tmp_path_factory, data, stored, is_unsigned):
    meant = np.dtype(stored.replace("i", "u") if is_unsigned else stored)
    numbers = st.integers(int(np.iinfo(meant).min), int(np.iinfo(meant).max))
    values, bounds = (
        data.draw(st.lists(numbers, min_size=1, max_size=9)),
        sorted(data.draw(st.tuples(numbers, numbers))),
    )
    attributes = {"valid_range": np.array(bounds, meant).view(stored).tolist(), "_Unsigned": str(is_unsigned).lower()}
    source = row(tmp_path_factory.mktemp("range"), stored, np.array(values, meant).view(stored), attributes)
    assert missing_of(source)[0].tolist() == [not bounds[0] <= each <= bounds[1] for each in values]


@pytest.mark.parametrize(
    ("stated", "cause"),
    [([7500, 65535], "values lie outside"), ([9, 1], "empty"), ([1], "not two"), (["low", "high"], "no numbers")],
)
def test_a_range_that_cannot_be_meant_is_refused(tmp_path, stated, cause):
    source = row(tmp_path / "in.zarr", "f4", np.linspace(270, 300, 40), {"valid_range": stated})
    with pytest.raises(RequestError, match=f"valid_range.*{cause}.*--nodata"):
        missing_of(source)
    assert not source.has_mask and "valid_range" not in source.metadata.attributes


def test_a_range_stays_true_from_pass_to_pass(tmp_path, filter_to):
    image = noise((20, 30), "u1")
    write_dataset(tmp_path / "in.zarr", image.view("i1"), attrs={"_Unsigned": "true", "valid_range": [20, -26]})
    once = filter_to(tmp_path / "in.zarr", name="once.zarr")
    expected = oracle.rank_filter(np.where((image < 20) | (image > 230), np.nan, image), (3, 3))
    assert main_array(once).attrs["valid_range"] == [20, 230]
    np.testing.assert_array_equal(missing_of(open_source(once)), np.isnan(expected))
    np.testing.assert_array_equal(main_array(once)[...][~np.isnan(expected)], expected[~np.isnan(expected)])


@pytest.mark.parametrize(("version", "is_hidden"), [(1, False), (2, True)])
def test_a_range_that_the_first_release_left_on_a_sharpened_image(tmp_path, version, is_hidden):
    record = {"format": version, "steps": [{"filter": "convolve", "total": 1, "dtype": "float32"}]}
    source = row(tmp_path / "out.zarr", "f4", [5, 12], {"valid_max": 10, "tilepipe": record})
    assert missing_of(source)[0].tolist() == [False, is_hidden]
    assert ("valid_max" in source.metadata.attributes) == is_hidden


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_times_read_back_as_dates_or_spans(tmp_path, filter_to, zarr_format):
    days = noise((6, 7), "u1").astype(float)
    days[2, 3:5] = np.nan
    write_dataset(
        tmp_path / "in.zarr", np.datetime64("2021-03-04", "ns") + days * np.timedelta64(1, "D").astype("m8[ns]")
    )
    low, high = (oracle.rank_filter(days, (3, 3), percentile=each) for each in (0, 100))
    earliest = xarray_data(filter_to(tmp_path / "in.zarr", {"filter": "min", "size": 3}, zarr_format=zarr_format))
    np.testing.assert_array_equal((earliest - np.datetime64("2021-03-04")) / np.timedelta64(1, "D"), low)
    spread = filter_to(tmp_path / "in.zarr", {"filter": "range", "size": 3}, zarr_format=zarr_format)
    np.testing.assert_array_equal(xarray_data(spread, decode_timedelta=True) / np.timedelta64(1, "D"), high - low)


@pytest.mark.parametrize("interleave", ["pixel", "band"])
@pytest.mark.parametrize(("count", "dtype"), [(2, "u1"), (4, "u2"), (4, "i2")])
def test_alpha_in_gdals_stores(tmp_path, count, dtype, interleave):
    image = noise((count, 9, 11), dtype)
    image[-1, noise((9, 11), "?")] = 0
    colors = {"photometric": "rgb" if count == 4 else "minisblack", "alpha": "yes", "interleave": interleave}
    rasterio.shutil.copy(write_geotiff(tmp_path / "in.tif", image, **colors), tmp_path / "in.zarr", driver="Zarr")
    with gdal_open(tmp_path / "in.zarr") as written:
        is_hidden = written.read_masks(1) == 0
    source = open_source(tmp_path / "in.zarr")
    axis = source.axis_names.index("Band")
    np.testing.assert_array_equal(np.moveaxis(missing_of(source), axis, 0), [is_hidden] * count)
    assert is_hidden.any() == (dtype != "i2") and epsg_of(source) == 32633
    first = Region.whole([1 if each == axis else side for each, side in enumerate(source.shape)])
    hidden_there = np.broadcast_to(source.read_mask(first, source.read(first)), first.shape)
    np.testing.assert_array_equal(hidden_there.squeeze(), is_hidden)


def test_the_fill_value_of_v3_is_nodata_only_for_gdal(tmp_path):
    path = write_geotiff(tmp_path / "in.tif", noise((1, 9, 9)), nodata=7, crs=None)
    rasterio.shutil.copy(path, tmp_path / "in.zarr", driver="Zarr", FORMAT="ZARR_V3")
    source = open_source(tmp_path / "in.zarr")
    assert (source.nodata, source.reading) == (7, 2)
    zarr.create_array(tmp_path / "other.zarr", shape=(9, 9), dtype="u2", fill_value=7, dimension_names=("Y", "X"))
    assert open_source(tmp_path / "other.zarr").nodata is None


@pytest.mark.parametrize(
    ("least", "stated", "is_refused"), [(-1, [0, 254], True), (-1, [0.0, 254.0], False), (-20, [0.0, 254.0], True)]
)
def test_a_range_that_cuts_through_floats(tmp_path, least, stated, is_refused):
    values = np.linspace(least, 30, 1000)
    source = row(tmp_path / "in.zarr", "f4", values, {"valid_range": stated})
    if is_refused:
        with pytest.raises(RequestError, match="values lie outside, as after unpacking"):
            missing_of(source)
    else:
        np.testing.assert_array_equal(missing_of(source)[0], values < 0)


@pytest.mark.parametrize(
    ("nodata", "fill", "hidden", "reading"),
    [(0, -9999, [-9999, 0], 2), ("NaN", -9999, [-9999], 2), (5, 0, [5], 1), (5, 5, [5], 1)],
)
def test_a_nodata_attribute_beside_xarrays_fill_value(tmp_path, nodata, fill, hidden, reading):
    values, attributes = np.array([[-9999, 0, 5, 7]], "i2"), {"nodata": nodata, "_ARRAY_DIMENSIONS": ["y", "x"]}
    zarr.create_array(tmp_path / "in.zarr", data=values, attributes=attributes, fill_value=fill, zarr_format=2)
    source = open_source(tmp_path / "in.zarr")
    assert (values[missing_of(source)].tolist(), source.reading) == (hidden, reading)
