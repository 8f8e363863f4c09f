"""Georeferenced input, and what GDAL and rioxarray find in its output."""

import json

import numpy as np
import pytest
import tifffile
import zarr

import tilepipe
from tests import oracle
from tests.formats.readers import gdal_open, main_array, write_geotiff, xarray_data
from tests.helpers import median, noise
from tilepipe import RequestError
from tilepipe.formats.inputs import open_source

pytestmark = pytest.mark.filterwarnings("ignore::PendingDeprecationWarning", "ignore:Consolidated metadata")


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    ("dtype", "nodata"), [("u1", None), ("f4", None), ("i2", -9999), ("f4", -3.4e38), ("f8", np.nan)]
)
def test_place_and_nodata_survive_two_passes(tmp_path, filter_to, dtype, nodata, zarr_format):
    expected = (noise((2, 40, 50), "u1") // 2).astype(dtype)
    expected[:, :20, :20] = 0
    if nodata is not None:
        expected[:, 25:30, 10:40] = nodata
    source = write_geotiff(tmp_path / "in.tif", expected, nodata=nodata, described={"descriptions": ("red", "nir")})
    with gdal_open(source) as given:
        crs, transform = given.crs, given.transform
    for name in "once.zarr", "twice.zarr":
        source = filter_to(source, name=name, zarr_format=zarr_format)
        expected = oracle.rank_filter(expected, (1, 3, 3), nodata=nodata)
        is_missing = np.isnan(expected) | (expected == nodata)
        data = xarray_data(source)
        np.testing.assert_array_equal(data, np.where(is_missing, np.nan, expected))
        assert (data.rio.crs, data.dims, data.long_name) == (crs, ("band", "y", "x"), ["red", "nir"])
        np.testing.assert_allclose(data.rio.transform(), transform, 1e-8)
        assert main_array(source).attrs["spatial:transform"] == list(transform[:6])
        if zarr_format == 2:
            with gdal_open(source) as written:
                assert written.crs == crs
                np.testing.assert_allclose(written.transform, transform, 1e-8)
                oracle.assert_same_bits(written.read(), expected)
                np.testing.assert_array_equal(written.read_masks() == 0, is_missing)


def test_a_nodata_near_the_float_minimum_does_not_leak_into_a_mean(tmp_path, filter_to):
    image = np.full((1, 20, 20), 5, "f4")
    image[0, 8:11, 8:11] = -3.4e38
    out = filter_to(
        write_geotiff(tmp_path / "in.tif", image, nodata=-3.4e38), {"filter": "mean", "size": 5}, pyramid=True
    )
    for path, side in (out, 20), (out / "1", 10):
        with gdal_open(path) as written:
            pixels = written.read(1, masked=True)
            assert (written.width, written.res[0] * side) == (side, pytest.approx(6))
        assert (set(pixels.compressed()), np.count_nonzero(pixels.mask)) == ({5}, 9 if side == 20 else 1)
    assert open_source(out, level=1).metadata.georeference.transform == (0.6, 0, 500000.1, 0, -1.4, 4000000.9)


@pytest.mark.parametrize(
    ("step", "scaling"),
    [
        (median(3), (-0.5, 100)),
        ({"filter": "mean", "size": 3}, (-0.5, 100)),
        ({"filter": "std", "size": 3}, (0.5, 0)),
        ({"filter": "convolve", "weights": [[1, 2, -1]]}, (-0.5, 200)),
        ({"filter": "sum", "size": 3}, None),
        ({"filter": "stability", "size": 3}, None),
    ],
    ids=str,
)
def test_scale_and_offset_are_kept_as_far_as_they_apply(tmp_path, filter_to, step, scaling):
    image = noise((1, 20, 30), "u1").astype("i2")
    out = filter_to(write_geotiff(tmp_path / "in.tif", image, described={"scales": [-0.5], "offsets": [100]}), step)
    with gdal_open(out) as written:
        assert (*written.scales, *written.offsets) == (scaling or (1, 0))
    if scaling:
        meant = tilepipe.window_filter(
            image[0] * -0.5 + 100,
            step["filter"],
            step.get("size"),
            args={k: v for k, v in step.items() if k == "weights"},
        )
        np.testing.assert_allclose(xarray_data(out), meant, atol=1e-4)


def test_colours_and_rpcs(tmp_path, filter_to, write_tiff):
    from rasterio.rpc import RPC

    numbers = {f"{name}_{part}": 2.5 for name in ("height", "lat", "long", "line", "samp") for part in ("off", "scale")}
    terms = {f"{axis}_{part}_coeff": [0.125] * 20 for axis in ("line", "samp") for part in ("num", "den")}
    source = write_geotiff(
        tmp_path / "in.tif", noise((4, 9, 9), "u1"), photometric="rgb", alpha="yes", rpcs=RPC(**numbers, **terms)
    )
    with gdal_open(source) as given, gdal_open(filter_to(filter_to(source, name="once.zarr"))) as written:
        assert written.colorinterp == given.colorinterp
        assert json.loads(xarray_data(tmp_path / "out.zarr").spatial_ref.rpcs) == given.rpcs.to_dict()
    palette = noise((3, 256))
    with gdal_open(filter_to(write_tiff(noise((9, 9), "u1"), colormap=palette), layout="geo")) as written:
        assert written.colormap(1)[7] == (*palette[:, 7] >> 8, 255)


def test_gdals_statistics_change_no_job(tmp_path, filter_to):
    source = write_geotiff(tmp_path / "in.tif", noise((1, 9, 9)))
    once = filter_to(source, name="once.zarr")
    twice = filter_to(once)
    for path in source, once, twice:
        with gdal_open(path) as image:
            image.stats()
    assert len(list(tmp_path.rglob("*.aux.xml"))) == 3
    for pair in (source, once), (once, twice):
        assert tilepipe.process(*pair, median(3), backend="cpu")["status"] == "up to date"
    filter_to(once, median(5))


def test_each_bands_own_scale_is_kept(tmp_path, filter_to):
    source = write_geotiff(tmp_path / "in.tif", noise((2, 9, 9)), described={"scales": [1, 2], "offsets": [3, 4]})
    attributes = main_array(filter_to(filter_to(source, name="once.zarr"))).attrs
    assert (attributes["scales"], attributes["offsets"]) == ([1, 2], [3, 4])


def test_a_world_file_and_a_sidecar(tmp_path, filter_to):
    tifffile.imwrite(tmp_path / "in.tif", noise((20, 30)))
    before = open_source(tmp_path / "in.tif").fingerprint()
    (tmp_path / "in.tfw").write_text("2\n0\n0\n-2\n101\n199\n")
    assert open_source(tmp_path / "in.tif").fingerprint() != before
    band = '<PAMRasterBand band="1"><NoDataValue>7</NoDataValue></PAMRasterBand>'
    (tmp_path / "in.tif.aux.xml").write_text(f"<PAMDataset><SRS>EPSG:3857</SRS>{band}</PAMDataset>")
    with gdal_open(filter_to(tmp_path / "in.tif")) as written:
        assert (written.transform[:6], written.crs.to_epsg(), written.nodata) == ((2, 0, 100, 0, -2, 200), 3857, 7)


def test_a_rotated_transform_control_points_and_other_layouts(tmp_path, filter_to):
    from rasterio import Affine
    from rasterio.control import GroundControlPoint

    rotated = Affine(3, 1, 100, 2, -3, 200)
    bare = filter_to(
        write_geotiff(tmp_path / "in.tif", noise((1, 20, 30)), transform=rotated), name="bare.zarr", layout="array"
    )
    data = xarray_data(filter_to(bare))
    assert (data.rio.transform(), data.rio.crs.to_epsg()) == (rotated, 32633)
    with gdal_open(tmp_path / "out.zarr") as written:
        assert [(p.x, p.y) for p in written.gcps[0]] == [(100, 200), (190, 260), (120, 140), (210, 200)]
    points = [GroundControlPoint(row, column, 10.5 * column, row) for row, column in ((0, 0), (20, 0), (4, 30))]
    once = filter_to(
        write_geotiff(tmp_path / "in.tif", noise((1, 20, 30)), transform=None, gcps=points), name="once.zarr"
    )
    data = xarray_data(filter_to(once))
    assert [(p.row, p.col, p.x, p.y) for p in data.rio.get_gcps()] == [(p.row, p.col, p.x, p.y) for p in points]


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_an_xarray_dataset_keeps_its_coordinates(tmp_path, filter_to, zarr_format):
    import rioxarray  # noqa: F401
    import xarray

    days = np.array(["2020-02-28", "2020-03-05"], "datetime64[ns]")
    places = {"time": days, "lon": np.arange(30) / 4, "lat": 50 - np.arange(20.0), "sensor": ("time", ["a", "bb"])}
    rain = xarray.DataArray(noise((2, 30, 20), "u1") / 2, places, ("time", "lon", "lat"), "rain", {"units": "mm"})
    rain = rain.rio.set_spatial_dims("lon", "lat").rio.write_crs(4326).rio.write_transform()[:, 4:]
    rain.to_zarr(tmp_path / "in.zarr", zarr_format=zarr_format)
    out = filter_to(tmp_path / "in.zarr")
    data = xarray_data(out)
    oracle.assert_same_bits(data.values, oracle.rank_filter(rain.values, (1, 3, 3)).swapaxes(1, 2))
    assert (data.units, data.rio.crs.to_epsg()) == ("mm", 4326)
    for name in places:
        np.testing.assert_array_equal(data[name], rain[name])
    # The stated transform is that of the array before it was cut.
    assert main_array(out).attrs["spatial:transform"] == [0.25, 0, 0.875, 0, -1, 50.5]


def test_attributes_that_json_cannot_hold(tmp_path, filter_to):
    zarr.create_array(tmp_path / "in.zarr", data=noise((9, 9)), attributes={"limit": np.nan, "_CRS": 5})
    stored = json.loads((filter_to(tmp_path / "in.zarr") / "zarr.json").read_text(), parse_constant=pytest.fail)
    assert stored["attributes"]["limit"] == "NaN"


@pytest.mark.parametrize(("given", "written"), [(2, 3), (3, 2)])
def test_uneven_coordinates_cf_axes_and_classes(tmp_path, filter_to, given, written):
    import xarray

    classes = np.where(noise((6, 4), "?"), 10, 90).astype("u1")
    places = {"rlon": ("rlon", np.arange(6.0) ** 2, {"axis": "X"}), "rlat": ("rlat", np.arange(4.0), {"axis": "Y"})}
    places["height"] = "rlon", [45.5, np.nan, 1, 2, 3, 4]
    cover = ("rlon", "rlat"), classes, {"flag_values": [10, 90]}
    dataset = xarray.Dataset({"cover": cover}, places, {"license": "CC0", "crs": "our own grid"})
    packed = {"dtype": "int16", "scale_factor": 0.5, "_FillValue": -999}
    dataset.to_zarr(tmp_path / "in.zarr", zarr_format=given, encoding={"height": packed})
    out = filter_to(tmp_path / "in.zarr", median(1), pyramid=True, zarr_format=written)
    data, lower = xarray_data(out), xarray_data(out / "1")
    oracle.assert_same_bits(data.values, classes.T)
    np.testing.assert_array_equal(data.height, dataset.height)
    assert (data.x.values.tolist(), lower.x.values.tolist()) == ([0, 1, 4, 9, 16, 25], [0.5, 6.5, 20.5])
    assert set(lower.values.flat) <= {10, 90}
    assert zarr.open_group(out).attrs["license"] == "CC0"


def test_a_colour_map_that_gdal_added_later(tmp_path, filter_to):
    with gdal_open(write_geotiff(tmp_path / "in.tif", noise((1, 9, 9), "u1")), "r+") as image:
        image.write_colormap(1, {10: (1, 2, 3, 255)})
        image.update_tags(1, wavelength="665")
    with gdal_open(filter_to(tmp_path / "in.tif")) as written:
        assert (written.colorinterp[0].name, written.colormap(1)[10]) == ("palette", (1, 2, 3, 255))
    assert main_array(tmp_path / "out.zarr").attrs["band_metadata"] == [{"wavelength": "665"}]


def test_an_infinite_nodata_in_v3(write_tiff, filter_to):
    out = filter_to(write_tiff(np.array([[1, -np.inf]], "f4")), nodata=-np.inf, layout="geo", zarr_format=3)
    np.testing.assert_array_equal(xarray_data(out), [[1, np.nan]])
    assert open_source(out).nodata == -np.inf


def test_no_part_of_the_input_is_overwritten(tmp_path, filter_to):
    source = write_geotiff(tmp_path / "in.tif", noise((1, 9, 9)))
    for layout, own, other in ("geo", "data", "x"), ("ome", "0", "1"):
        store = filter_to(source, layout=layout, pyramid=True)
        with pytest.raises(RequestError, match="the input"):
            filter_to(store / own, name=f"out.zarr/{other}")
