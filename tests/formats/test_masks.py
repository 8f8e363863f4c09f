"""Pixels under a file's mask."""

import numpy as np
import pytest
import tifffile
import zarr

import tilepipe
from tests import oracle
from tests.formats.readers import gdal_open, main_array, write_geotiff, xarray_data
from tests.helpers import median, noise
from tilepipe import RequestError


def masked_tiff(folder, dtype, *, is_internal=True, **profile):
    import rasterio

    image, present = noise((2, 40, 50), dtype), noise((40, 50), "u1") > 60
    present[10:30, 5:25] = False
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=is_internal):
        return write_geotiff(folder / "in.tif", image, mask=present, **profile), image, present


def read_masked(out):
    inner = main_array(out)
    if (out / "data").exists():
        with gdal_open(out) as written:
            return np.where(written.read_masks(), written.read(), np.nan)
    return np.where(zarr.open_array(inner.store_path / "mask", mode="r")[...], inner[...], np.nan)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "holes"), [("u1", "keep"), ("i2", "fill"), ("u4", "fill")])
def test_masked_pixels_are_missing_and_every_value_is_real(tmp_path, placement, dtype, holes):
    source, image, present = tmp_path / "in.tif", noise((2, 40, 50), dtype), noise((40, 50), "u1") > 60
    present[10:30, 5:25] = False
    with tifffile.TiffWriter(source) as writer:
        writer.write(image, planarconfig="separate", metadata=None)
        writer.write(present, subfiletype=4, photometric="mask", metadata=None)
    expected = np.where(present, image, np.nan)
    for name, layout in ("ome.zarr", "ome"), ("bare.zarr", "array"), ("geo.zarr", "geo"):
        steps = median(3, mode="constant", cval=np.nan)
        tilepipe.process(source, tmp_path / name, steps, holes=holes, tile=16, layout=layout, **placement)
        source = tmp_path / name
        expected = oracle.rank_filter(expected, (1, 3, 3), holes=holes, mode="constant", cval=np.nan)
        assert main_array(source).dtype == dtype
        np.testing.assert_array_equal(read_masked(source), expected)
    tilepipe.process(tmp_path / "in.tif", source, median(3), overwrite=True, nodata="none", **placement)
    oracle.assert_same_bits(main_array(source)[...], oracle.rank_filter(image, (1, 3, 3)))


@pytest.mark.slow
def test_other_filters_and_types_under_a_mask(tmp_path, filter_to):
    source, image, present = masked_tiff(tmp_path, "u2")
    floats = np.where(present, image, np.nan)
    mean = main_array(filter_to(source, {"filter": "mean", "size": 3}))
    assert mean.dtype == "f4"
    np.testing.assert_allclose(mean[0], oracle.window_by_window(floats[0], np.nanmean, 3), 1e-6)
    highest = oracle.rank_filter(floats, (1, 3, 3), rank=-1)
    np.testing.assert_array_equal(
        read_masked(filter_to(source, {"filter": "max", "size": 3, "dtype": "uint16"})), highest
    )
    np.testing.assert_array_equal(
        xarray_data(filter_to(source, {"filter": "rank", "rank": -1, "size": 3, "dtype": "i4"})), highest
    )
    with gdal_open(filter_to(source)) as written:
        assert written.dtypes == ("uint16", "uint16")
    with pytest.raises(RequestError, match=r"no value to mark the pixels that are masked.*--nodata none"):
        filter_to(source, median(3, dtype="uint8"))
    with pytest.raises(RequestError, match="does not fit the image's type, uint16"):
        filter_to(source, median(3, mode="constant", cval=-1))


@pytest.mark.parametrize(("dtype", "nodata"), [("f4", None), ("u1", 7)])
def test_a_mask_becomes_nodata_where_the_type_has_room(tmp_path, filter_to, dtype, nodata):
    source, image, present = masked_tiff(tmp_path, dtype, is_internal=not nodata, nodata=nodata)
    floats = np.where(present & (image != nodata), image, np.nan)
    out = filter_to(source, nodata=nodata or "auto")
    np.testing.assert_array_equal(xarray_data(out), oracle.rank_filter(floats, (1, 3, 3)))


@pytest.mark.parametrize(("name", "holes"), [("mean", "keep"), ("sum", "fill")])
def test_any_filter_can_give_the_masked_inputs_own_type(tmp_path, filter_to, name, holes):
    source, image, present = masked_tiff(tmp_path, "i1")
    out = filter_to(source, {"filter": name, "size": 3, "dtype": "int8"}, holes=holes, layout="ome")
    padded = np.pad(np.where(present, image, np.nan), [(0, 0), (1, 1), (1, 1)], "symmetric")
    windows = np.ma.masked_invalid(np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2)))
    expected = np.rint(getattr(windows, name)((3, 4)).filled(np.nan)).clip(-128, 127)
    assert main_array(out).dtype == "i1"
    np.testing.assert_array_equal(read_masked(out), np.where(present | (holes == "fill"), expected, np.nan))
    assert tilepipe.verify(out)["status"] == "verified"
