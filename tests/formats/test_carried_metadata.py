"""What a result keeps of its input's metadata, and what other programs need in it."""

import numpy as np
import pytest
import rasterio.shutil
import zarr

from tests.formats.readers import gdal_open, main_array, write_geotiff, xarray_data
from tests.formats.stores import missing_of, write_dataset
from tests.helpers import noise
from tilepipe import InputError
from tilepipe.formats import result_metadata
from tilepipe.formats.arrangement import as_given
from tilepipe.formats.inputs import open_source
from tilepipe.formats.metadata import Metadata

STEPS = {
    "median": {"filter": "median"},
    "padded": {"filter": "median", "mode": "constant"},
    "max": {"filter": "max", "dtype": "int8"},
    "widened": {"filter": "max", "dtype": "float32"},
    "mean": {"filter": "mean", "dtype": "float32"},
    "std": {"filter": "std", "dtype": "float32"},
    "sum": {"filter": "sum", "dtype": "int64"},
    "function": {"filter": "median", "args": {}, "dtype": "float32"},
}
PICKING = {"median", "padded", "max", "widened"}


def result_of(step, **metadata):
    return result_metadata.of_result(Metadata(**metadata), [STEPS[step]], ("y", "x"), as_given(("y", "x")))[0]


@pytest.mark.parametrize(
    ("attribute", "keeping"),
    [
        *(({key: "3"}, set()) for key in ("STATISTICS_MEAN", "actual_range", "md5", "file:checksum", "_Unsigned")),
        ({"valid_range": [0, 1]}, {"median"}),
        ({"dtype": "bool"}, {"median", "padded", "max"}),
        ({"flag_masks": [1, 2]}, PICKING),
        ({"LAYER_TYPE": "thematic"}, PICKING),
        ({"colorBarMaximum": 30}, {*PICKING, "mean"}),
        ({"institution": "ours"}, set(STEPS)),
    ],
)
def test_attributes_stay_only_while_they_are_true(attribute, keeping):
    prefixed = {f"sst#{key}": value for key, value in attribute.items()}
    for step in STEPS:
        is_kept, band = step in keeping, {"NETCDF_VARNAME": "sst"}
        result = result_of(step, attributes=attribute, group_attributes=attribute)
        assert result.attributes == result.group_attributes == (attribute if is_kept else {})
        result = result_of(step, attributes={"band_metadata": [band | attribute], **prefixed, "time#units": "h"})
        bands = [band | attribute if is_kept else band]
        assert result.attributes == {"band_metadata": bands, **(prefixed if is_kept else {}), "time#units": "h"}


def test_items_that_gdal_does_not_act_on_hide_and_scale_nothing_in_the_output(tmp_path, filter_to):
    items = {"scale_factor": "0.01", "add_offset": "3"}
    with gdal_open(write_geotiff(tmp_path / "in.tif", noise((1, 9, 9), "u1")), "r+") as image:
        image.update_tags(**items, valid_range="0, 100", _FillValue="7")
    source = open_source(filter_to(tmp_path / "in.tif"))
    assert (source.nodata, source.has_mask, source.metadata.scalings) == (None, False, ())
    assert source.metadata.attributes["gdal_metadata"] == items
    assert "gdal_metadata" not in result_of("std", attributes=source.metadata.attributes).attributes


@pytest.mark.parametrize("count", [2, 4])
def test_the_alpha_of_gdals_store_reaches_gdal_again(tmp_path, filter_to, count):
    image = noise((count, 9, 11), "u1") // 2 + 1
    image[-1, :3] = 0
    colors = {"photometric": "rgb" if count == 4 else "minisblack", "alpha": "yes"}
    rasterio.shutil.copy(write_geotiff(tmp_path / "in.tif", image, **colors), tmp_path / "in.zarr", driver="Zarr")
    with gdal_open(filter_to(tmp_path / "in.zarr")) as written:
        assert written.colorinterp[-1].name == "alpha"
        np.testing.assert_array_equal(written.read_masks(1) == 0, image[-1] == 0)


def test_dates_and_spans_of_time():
    dates, spans = {"units": "hours since 2000-1-1", "calendar": "noleap"}, {"units": "days", "dtype": "timedelta64[s]"}
    found = [result_of(step, attributes=dates).attributes for step in ("mean", "std", "sum", "function")]
    assert found == [dates, {"units": "hours"}, {}, {}]
    assert [result_of(step, attributes=spans).attributes for step in ("sum", "function")] == [spans, {}]


def test_the_mean_of_booleans_is_a_fraction_in_xarray(tmp_path, filter_to):
    write_dataset(tmp_path / "in.zarr", np.indices((6, 6))[0] % 3 == 0)
    assert xarray_data(filter_to(tmp_path / "in.zarr", {"filter": "mean", "size": 3}))[2, 2] == pytest.approx(1 / 3)


@pytest.mark.parametrize(("colors", "without"), [("rgba", "rgb"), ("gray-alpha", None)])
def test_a_band_is_alpha_while_its_levels_are_kept(colors, without):
    found = [result_of(step, colors=colors).colors for step in ("median", "mean", "std", "function")]
    assert found == [colors, colors, without, without]


def test_an_alpha_that_the_first_release_left_on_a_range_hides_nothing(tmp_path):
    own = {"format": 1, "shape": [4, 3, 3], "colors": "rgba"}
    for name, is_hidden in ("range", False), ("min", True):
        attributes = {"tilepipe_image": own, "tilepipe": {"format": 1, "steps": [{"filter": name}]}}
        zarr.create_array(
            tmp_path / name, shape=(4, 3, 3), dtype="u1", dimension_names=tuple("cyx"), attributes=attributes
        )
        source = open_source(tmp_path / name)
        assert (missing_of(source).any(), source.reading) == (is_hidden, 1 + is_hidden)


def write_labels(path, described, name=""):
    scale = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [1, 1]}]}
    pyramid = {"axes": [{"name": axis, "type": "space"} for axis in "yx"], "datasets": [scale]}
    group = zarr.create_group(path, path=name, attributes={"ome": {"multiscales": [pyramid], **described}})
    group.create_array("0", data=(noise((10, 10), "u1") % 3 * np.uint16(500)).repeat(3, 0).repeat(3, 1))


@pytest.mark.parametrize(("zarr_format", "between"), [(2, "ome"), (3, "array")])
def test_labels_stay_labels_through_two_passes(tmp_path, filter_to, zarr_format, between):
    from ome_zarr_models import v04, v05

    colors, cell = [{"label-value": 500, "rgba": [255, 0, 0, 255]}], {"label-value": 500, "class": "cell"}
    described = {"colors": colors, "properties": [{**cell, "area": 81}], "source": {"image": "../../"}}
    write_labels(tmp_path / "in.zarr", {"image-label": described})
    assert open_source(tmp_path / "in.zarr").reading == 2
    once = filter_to(tmp_path / "in.zarr", name="once.zarr", layout=between, zarr_format=zarr_format)
    group = zarr.open_group(filter_to(once, pyramid=True, zarr_format=zarr_format), mode="r")
    assert set(group["1"][...].flat) == {0, 500, 1000}
    written = group.attrs.get("ome", group.attrs)["image-label"]
    assert (written["colors"], written["properties"], "source" in written) == (colors, [cell], False)
    (v04 if zarr_format == 2 else v05).ImageLabel.from_zarr(group)


def test_what_is_a_label_image(tmp_path):
    write_labels(tmp_path / "in.zarr", {}, "labels/cells")
    write_labels(tmp_path / "in.zarr", {}, "raw/cells")
    zarr.create_array(tmp_path / "in.zarr/cover", shape=(4, 4), dtype="u1", attributes={"flag_values": [1]})
    zarr.create_array(tmp_path / "in.zarr/soil", shape=(4, 4), dtype="u1", attributes={"LAYER_TYPE": "thematic"})
    sources = [open_source(tmp_path / "in.zarr", array=name) for name in ("labels/cells", "raw/cells", "cover", "soil")]
    assert [(each.metadata.labels, each.reading) for each in sources] == [({}, 2), (None, 1), ({}, 1), ({}, 2)]
    assert {
        step for step in STEPS if result_metadata.holds_classes(result_of(step, labels={}), [STEPS[step]])
    } == PICKING


def test_a_newer_format_of_our_own_attribute_is_refused(tmp_path):
    zarr.create_array(tmp_path / "in.zarr", shape=(4, 4), dtype="u1", attributes={"tilepipe_image": {"format": 2}})
    with pytest.raises(InputError, match="newer tilepipe"):
        open_source(tmp_path / "in.zarr")


@pytest.mark.parametrize(
    ("code", "mapping", "x"),
    [
        (32633, "transverse_mercator", ("projection_x_coordinate", "metre")),
        (4326, "latitude_longitude", ("longitude", "degrees_east")),
    ],
)
def test_a_geo_output_follows_cf_and_geozarr(tmp_path, filter_to, code, mapping, x):
    import rioxarray

    transform = rasterio.Affine(0.5, 0, 10, 0, -0.5, 50)
    tiff = write_geotiff(tmp_path / "in.tif", noise((1, 9, 12)), crs=f"EPSG:{code}", transform=transform)
    data = xarray_data(out := filter_to(tiff, pyramid=True))
    assert (data.spatial_ref.grid_mapping_name, (data.x.standard_name, data.x.units)) == (mapping, x)
    assert data.y.attrs.keys() >= {"standard_name", "units"}
    assert {each["name"] for each in main_array(out).attrs["zarr_conventions"]} == {
        "proj",
        "proj:",
        "spatial",
        "spatial:",
    }
    lower = zarr.open_group(out, mode="r").attrs["multiscales"]["layout"][1]
    assert (lower["spatial:shape"], lower["spatial:transform"]) == ([5, 6], [1, 0, 10, 0, -1, 50])
    with rioxarray.open_rasterio(out / "data") as opened:
        assert (opened.rio.crs.to_epsg(), opened.rio.transform()) == (code, transform)
    assert [open_source(out, level=level).reading for level in (0, 1)] == [1, 1]
