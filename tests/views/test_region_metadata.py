"""A region's place and channels, as other programs read them; and the pixels that a bbox stands for."""

import json

import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st

import tilepipe
from tests import oracle
from tests.formats.readers import assert_valid_ome, gdal_open, main_array, write_geotiff, xarray_data
from tests.helpers import median, noise
from tilepipe import RequestError
from tilepipe.formats.metadata import Georeference
from tilepipe.options import JobOptions
from tilepipe.planner.region_choice import choose_region

rasterio = pytest.importorskip("rasterio")
pytestmark = pytest.mark.filterwarnings("ignore:Use `@` matmul")
Affine = rasterio.Affine
TRANSFORMS = {
    "north-up": Affine(0.3, 0, 500000.1, 0, -0.7, 4000000.9),
    "south-up": Affine(0.3, 0, 500000.1, 0, 0.7, 4000000.9),
    "rotated": Affine(0.24, 0.42, 500000, 0.18, -0.56, 4000000),
}


@pytest.fixture
def run(tmp_path, placement):
    def run(source, **options):
        run.report = tilepipe.process(source, tmp_path / "out.zarr", median(3), overwrite=True, **placement, **options)
        return tmp_path / "out.zarr"

    return run


@pytest.mark.parametrize("name", TRANSFORMS)
def test_the_transform_is_shifted(run, tmp_path, name):
    source = write_geotiff(tmp_path / "in.tif", noise((1, 40, 50)), transform=TRANSFORMS[name])
    out = run(source, region="7:30,11:45", pyramid=True)
    expected = rasterio.windows.transform(rasterio.windows.Window(11, 7, 34, 23), TRANSFORMS[name])
    np.testing.assert_allclose(xarray_data(out).rio.transform(), expected, rtol=1e-9)
    np.testing.assert_allclose(xarray_data(out / "1").rio.transform(), expected * Affine.scale(2), rtol=1e-9)


def test_control_points_and_rpcs_still_name_the_same_pixels(run, tmp_path):
    points = [rasterio.control.GroundControlPoint(y, x, 10 + x, 50 - y) for y, x in [(0, 0), (0, 50), (40, 20)]]
    one, linear = np.eye(20)[0].tolist(), np.eye(20)[1:3].tolist()
    rpcs = rasterio.rpc.RPC(0, 1, 50, 1, one, linear[1], 20, 20, 10, 1, one, linear[0], 25, 25)
    source = write_geotiff(tmp_path / "in.tif", noise((1, 40, 50)), transform=None, gcps=points, rpcs=rpcs)
    out = run(source, region="7:30,11:45")
    with gdal_open(out) as image:
        assert [(each.row, each.col, each.x) for each in image.gcps[0]] == [(-7, -11, 10), (-7, 39, 60), (33, 9, 30)]
    shifted = rasterio.rpc.RPC(**json.loads(zarr.open(out / "spatial_ref").attrs["rpcs"]))
    before, after = (rasterio.transform.rowcol(each, 10.1, 50.1, zs=0, op=float) for each in (rpcs, shifted))
    np.testing.assert_allclose(np.subtract(before, after), (7, 11))
    with pytest.raises(RequestError, match="has only control points or RPCs"):
        run(source, bbox="10,10,20,20")


def test_bands_keep_their_names_and_scales(run, tmp_path):
    described = {"descriptions": ("a", "b", "c"), "scales": (1, 2, 3), "offsets": (4, 5, 6)}
    source = write_geotiff(tmp_path / "in.tif", noise((3, 20, 20)), described=described)
    with gdal_open(source, "r+") as image:
        for band in 1, 2, 3:
            image.update_tags(band, wavelength=400 + band)
    attributes = main_array(run(source, region="band=1:3")).attrs
    assert (attributes["long_name"], attributes["scales"], attributes["offsets"]) == (["b", "c"], [2, 3], [5, 6])
    assert attributes["band_metadata"] == [{"wavelength": "402"}, {"wavelength": "403"}]
    with gdal_open(run(source, region="band=2")) as image:
        assert (image.descriptions, image.scales, image.offsets) == (("c",), (3,), (6,))


def test_ome_has_the_translation_and_the_channels(run, write_tiff):
    channels = {"Name": ["a", "b", "c"], "Color": [-16776961, 16711935, 65535]}
    described = {"axes": "CZYX", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.25, "Channel": channels}
    source = write_tiff(noise((3, 5, 20, 24)), "in.ome.tif", photometric="minisblack", metadata=described)
    levels, shown = assert_valid_ome(run(source, region="c=1:,z=2:4,y=4:,x=6:", pyramid=True))
    assert levels[0].translation == {"c": 0, "z": 2, "y": 1, "x": 3}
    assert levels[1].translation == {"c": 0, "z": 2, "y": 1.125, "x": 3.25}
    assert [(each["label"], each["color"]) for each in shown] == [("b", "00FF00"), ("c", "0000FF")]


@pytest.mark.parametrize(
    ("span", "colors", "shown"), [("0:3", "rgb", ["FF0000", "00FF00", "0000FF"]), ("1:3", None, ["00FF00", "0000FF"])]
)
def test_samples_keep_their_colours(run, write_tiff, span, colors, shown):
    out = run(write_tiff(noise((20, 24, 4)), photometric="rgb"), region=f"s={span}", layout="ome")
    assert [each["color"] for each in assert_valid_ome(out)[1]] == shown
    assert main_array(out).attrs.get("tilepipe_image", {}).get("colors") == colors


def test_coordinates_are_cut_as_xarray_cuts_them(run, tmp_path):
    import xarray

    coordinates = {
        "time": np.arange("2020-01", "2020-06", dtype="M8[M]").astype("M8[ns]"),
        "lat": np.linspace(0, 4, 20) ** 2,
        "lon": np.arange(24.0),
        "area": (("lat", "lon"), noise((20, 24)).astype("f4")),
        "height": 2.0,
    }
    array = xarray.DataArray(noise((5, 20, 24)), coordinates, ("time", "lat", "lon"))
    dataset = xarray.Dataset({"data": array}, attrs={"geospatial_lat_max": 16, "title": "kept"})
    dataset.to_zarr(tmp_path / "in.zarr", zarr_format=2, consolidated=False, encoding={"area": {"chunks": (4, 5)}})
    out = run(tmp_path / "in.zarr", region="time=1:3,lat=5:17,lon=3:20", array="data", pyramid=True)
    expected = array.copy(data=oracle.rank_filter(array.data, (1, 3, 3)))[1:3, 5:17, 3:20]
    xarray.testing.assert_equal(xarray_data(out).drop_vars("spatial_ref", errors="ignore"), expected)
    np.testing.assert_allclose(xarray_data(out / "1").lat, expected.lat.coarsen(lat=2).mean())
    assert zarr.open(out).attrs.keys() & dataset.attrs.keys() == {"title"}


def test_a_bbox_is_gdals_window(run, tmp_path):
    source = write_geotiff(tmp_path / "in.tif", image := noise((2, 40, 50)))
    with gdal_open(source) as opened:
        bounds = opened.window_bounds(((7, 30), (11, 45)))
    with gdal_open(run(source, bbox=bounds, region="band=1")) as out:
        np.testing.assert_allclose(out.bounds, bounds, rtol=1e-12)
        oracle.assert_same_bits(out.read(), oracle.rank_filter(image, (1, 3, 3))[1:, 7:30, 11:45])
    assert not any("bbox" in note for note in run.report["notes"])
    assert main_array(run(source, bbox=(*bounds[:2], 1e30, 1e30))).shape == (2, 30, 39)
    assert any("bbox reaches past the image" in note for note in run.report["notes"])
    assert tilepipe.verify(tmp_path / "out.zarr", samples=10)["status"] == "verified"


@given(st.sampled_from(list(TRANSFORMS)), st.integers(0, 10**6))
def test_a_bbox_holds_the_pixels_that_gdal_finds_touched(name, seed):
    from rasterio.features import geometry_mask

    random, transform = np.random.default_rng(seed), TRANSFORMS[name]
    west, south = transform * (random.uniform(-15, 55), random.uniform(-10, 50))
    east, north = np.add((west, south), random.uniform(0.01, 12, 2))
    ring = [(west, south), (east, south), (east, north), (west, north), (west, south)]
    touched = ~geometry_mask([{"type": "Polygon", "coordinates": [ring]}], (40, 50), transform, all_touched=True)
    asked = JobOptions(bbox=(west, south, east, north)), (40, 50), ("y", "x"), Georeference(transform=transform[:6])
    if touched.any():
        assert choose_region(*asked)[0].slices == tuple(slice(min(at), max(at) + 1) for at in np.nonzero(touched))
    else:
        with pytest.raises(RequestError, match="lies outside the image"):
            choose_region(*asked)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"bbox": "10,45,11,46"},
            "10,45,11,46 lies outside the image, which spans 500000.1,3999972.9,500015.1,4000000.9",
        ),
        ({"bbox": "499990,3999980,500000.1,3999990"}, "lies outside"),
        ({"bbox": "11,45,10,46"}, "its west, 11, must be below its east, 10"),
        ({"bbox": "1,2,3"}, "must be four numbers"),
        ({"bbox": "1,2,3,nan"}, "must be four numbers"),
        ({"bbox": "1,2,3,4", "region": "x=0:5"}, "--region may name only other axes"),
    ],
)
def test_a_bad_bbox_is_refused(run, tmp_path, options, message):
    with pytest.raises(RequestError, match=message):
        run(write_geotiff(tmp_path / "in.tif", noise((1, 40, 50))), **options)


def test_a_bbox_needs_a_georeference(run, small_tiff):
    with pytest.raises(RequestError, match="needs a transform"):
        run(small_tiff, bbox="1,2,3,4")
