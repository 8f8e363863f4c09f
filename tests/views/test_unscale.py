"""The input's scale and offset, applied first."""

import numpy as np
import pytest
import zarr

import tilepipe
from tests import oracle
from tests.formats.readers import gdal_open, main_array, write_geotiff, xarray_data
from tests.helpers import median, noise, read_zarr
from tilepipe import RequestError

SCALED = {"scales": (0.01, -2, 1), "offsets": (273.15, 5, 0)}


@pytest.mark.parametrize("interleave", ["band", "pixel"])
@pytest.mark.parametrize("kind", ["nodata", "mask"])
def test_each_band_has_its_own(placement, tmp_path, interleave, kind):
    image, is_present, out = noise((3, 40, 50)), noise((40, 50), "u1", seed=1) > 30, tmp_path / "out.zarr"
    told = {"nodata": 0} if kind == "nodata" else {"mask": is_present}
    source = write_geotiff(tmp_path / "in.tif", image * is_present, described=SCALED, interleave=interleave, **told)
    with gdal_open(source) as opened:
        scales, offsets = (np.reshape(each, (3, 1, 1)) for each in (opened.scales, opened.offsets))
        real = (opened.read(masked=True) * scales + offsets).filled(np.nan).astype("f4")
    expected = oracle.rank_filter(real, (1, 3, 3), mode="constant", cval=0.5)
    for region, part in (None, ...), ("band=1:,y=3:30", np.s_[1:, 3:30]):
        options = {"unscale": True, "region": region, "tile": 16, "overwrite": True}
        tilepipe.process(source, out, median(3, mode="constant", cval=0.5), **options, **placement)
        with gdal_open(out) as opened:
            np.testing.assert_array_equal(opened.read(masked=True).filled(np.nan), expected[part], strict=True)
        assert main_array(out).attrs.keys().isdisjoint(["scales", "offsets", "scale_factor", "add_offset"])
        assert tilepipe.verify(out, samples=12)["status"] == "verified"


def test_a_packed_variable_reads_in_xarray_as_before(placement, tmp_path):
    import xarray

    values = noise((300, 260), "i2") * 0.01 + 20
    values[5:9, 5:9] = np.nan
    attributes = {"units": "K", "valid_range": [-32767, 32767]}
    array = xarray.DataArray(values, {"y": np.arange(300.0), "x": np.arange(260.0)}, attrs=attributes, name="data")
    packing = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 20, "_FillValue": -32768}
    array.to_zarr(tmp_path / "in.zarr", zarr_format=2, consolidated=False, encoding={"data": packing})
    expected = oracle.rank_filter(xarray_data(tmp_path / "in.zarr").data.astype("f4"), 3)
    options = {"array": "data", "unscale": True, "out_nodata": -9999}
    tilepipe.process(tmp_path / "in.zarr", tmp_path / "out.zarr", median(3), **options, **placement)
    result = xarray_data(tmp_path / "out.zarr")
    np.testing.assert_array_equal(result.data, expected, strict=True)
    assert (result.attrs["units"], "valid_range" in result.attrs) == ("K", False)
    assert main_array(tmp_path / "out.zarr")[6, 6] == -9999


def test_a_large_offset_needs_float64(placement, tmp_path):
    source = write_geotiff(tmp_path / "in.tif", noise((1, 8, 8)), described={"scales": [0.001], "offsets": [1e6]})
    report = tilepipe.process(source, tmp_path / "out.zarr", median(3), unscale=True, dry_run=True, **placement)
    assert "the input's scale and offset are applied first, giving float64" in report["notes"]


def test_it_is_part_of_the_job_only_if_there_is_a_scale(placement, small_tiff, tmp_path):
    def run(source, **options):
        return tilepipe.process(source, tmp_path / "out.zarr", median(3), layout="array", **options, **placement)

    assert "--unscale changes nothing" in run(small_tiff, unscale=True)["notes"][0]
    assert read_zarr(tmp_path / "out.zarr").dtype == np.uint16
    assert run(small_tiff)["status"] == "up to date"
    run(
        scaled := write_geotiff(tmp_path / "scaled.tif", noise((3, 8, 8)), described=SCALED),
        unscale=True,
        overwrite=True,
    )
    assert zarr.open(tmp_path / "out.zarr").attrs["tilepipe"]["unscale"] is True
    with pytest.raises(RequestError, match="already holds"):
        run(scaled)


def test_scales_that_suit_no_axis_are_refused(filtered, tmp_path):
    zarr.create_array(tmp_path / "in.zarr", data=noise((8, 8)), attributes={"scales": [1, 2], "offsets": [0, 0]})
    with pytest.raises(RequestError, match="has 2 scales for 1 bands"):
        filtered(tmp_path / "in.zarr", median(3), unscale=True)
