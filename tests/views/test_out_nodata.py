"""The output's own value for missing pixels."""

import numpy as np
import pytest
import zarr

import tilepipe
from tests import oracle
from tests.formats.readers import gdal_open, main_array, write_geotiff
from tests.helpers import files_in, median, noise
from tilepipe import RequestError, RunError

HOLES = noise((40, 50), "u1", seed=1) < 40
HOLES[8:20, 8:20] = True


def with_holes(marker, dtype="u2"):
    """No present pixel is below 100."""
    return np.where(HOLES, marker, (100 + noise(HOLES.shape) // 2).astype(dtype))


@pytest.fixture
def run(tmp_path, placement):
    def run(source, steps=None, **options):
        out, options = tmp_path / "out.zarr", {"overwrite": True, "tile": 16, **placement, **options}
        run.report = tilepipe.process(source, out, steps or median(3), **options)
        assert tilepipe.verify(out, samples=12)["status"] == "verified"
        return out

    return run


@pytest.mark.parametrize("layout", ["array", "ome", "geo"])
@pytest.mark.parametrize("kind", ["nodata", "mask", "NaN"])
def test_missing_pixels_get_the_value(run, tmp_path, layout, kind):
    image = with_holes(np.nan, "f4") if kind == "NaN" else with_holes(0)
    told = {"nodata": {"nodata": 0}, "mask": {"mask": ~HOLES}, "NaN": {}}[kind]
    out = run(write_geotiff(tmp_path / "in.tif", image[None], **told), out_nodata=7, layout=layout)
    array, expected = main_array(out), oracle.rank_filter(image, 3, nodata=None if kind == "NaN" else 0)
    expected[HOLES] = 7
    oracle.assert_same_bits(array[...], expected)
    assert (array.fill_value, array.attrs["nodata"]) == (7, 7)
    assert not list(out.rglob("mask"))
    assert "fill" not in zarr.open(out).attrs["tilepipe"]["storage"]
    if layout == "geo":
        with gdal_open(out) as opened:
            np.testing.assert_array_equal(opened.read_masks(1) == 0, HOLES)


def test_nodata_and_nan_together_may_become_nan_or_either(run, write_tiff):
    image = with_holes(-9999, "f4")
    image[30, 30:40] = np.nan
    source, result = write_tiff(image), oracle.rank_filter(image, 3, nodata=-9999)
    for value in np.nan, -9999, 0, -np.inf, float(np.finfo("f4").min):
        expected = np.where(HOLES | np.isnan(image), np.float32(value), result)
        oracle.assert_same_bits(main_array(run(source, nodata=-9999, out_nodata=value))[...], expected)


@pytest.mark.parametrize(("dtype", "value"), [("uint8", 255), ("uint64", 255)])
def test_any_integer_type_can_then_mark_them(run, write_tiff, dtype, value):
    """A true 0 stays 0, though that is the input's nodata value."""
    image = np.where(HOLES, 0, noise(HOLES.shape, "u1") % 3 + 0.25).astype("f4")
    image[30, 30:40] = np.nan
    expected = np.where(HOLES | np.isnan(image), value, oracle.rank_filter(image, 3, nodata=0)).astype(dtype)
    assert (expected == 0).any()
    out = run(write_tiff(image), median(3, dtype=dtype), nodata=0, out_nodata=value)
    oracle.assert_same_bits(main_array(out)[...], expected)


def test_a_pyramid_leaves_them_out_and_is_repaired(run, write_tiff, placement):
    image = with_holes(0)
    out = run(write_tiff(image), nodata=0, out_nodata=65535, pyramid=True, region="2:,4:")
    finest = np.ma.masked_array(oracle.rank_filter(image, 3, nodata=0), HOLES)[2:, 4:]
    expected = finest.reshape(19, 2, 23, 2).mean(axis=(1, 3)).round().filled(65535)
    np.testing.assert_array_equal(zarr.open(out / "1")[...], expected)
    whole = files_in(out / "0/c")
    (out / "0/c/0/0").unlink()
    assert tilepipe.verify(out, repair=True, samples=0, **placement)["status"] == "repaired"
    assert files_in(out / "0/c") == whole


@pytest.mark.parametrize(
    ("dtype", "real", "value"), [("u2", 7, 7), ("f4", -0.0, 0), ("f4", -9999.001, -9999), ("f4", np.inf, np.inf)]
)
def test_a_real_pixel_is_never_hidden(run, write_tiff, tmp_path, dtype, real, value):
    image = np.full((40, 50), 100, dtype)
    image[20:23, 33:35] = real
    with pytest.raises(RunError, match=r"the result at y=21, x=33 of the input is .* would hide a real pixel"):
        run(source := write_tiff(image), out_nodata=value, region="5:,5:")
    run(source, out_nodata=1, update=True, overwrite=False)


def test_a_denormal_is_not_zero(run, write_tiff):
    image = np.full((8, 8), np.finfo("f4").smallest_subnormal)
    oracle.assert_same_bits(main_array(run(write_tiff(image), out_nodata=0))[...], image)


def test_the_rim_of_interior_may_be_the_missing_value(run, write_tiff):
    image = with_holes(100)
    array = main_array(run(write_tiff(image), median(3, mode="interior"), out_nodata=0))
    oracle.assert_same_bits(array[...], oracle.rank_filter(image, 3, mode="interior"))
    assert array.attrs["nodata"] == 0


@pytest.mark.parametrize(
    ("dtype", "value"), [("u2", -1), ("u2", 0.5), ("u2", "nan"), ("f4", 1e39), ("f4", 1e-60), ("f4", 2**24 + 1)]
)
def test_a_value_that_the_type_cannot_hold_is_refused(run, write_tiff, dtype, value):
    with pytest.raises(RequestError, match=f"does not fit the result's type, {np.dtype(dtype)}"):
        run(write_tiff(with_holes(0, dtype)), out_nodata=value)


def test_the_value_is_part_of_the_job(run, write_tiff):
    source = write_tiff(with_holes(100))
    assert zarr.open(run(source, out_nodata=1)).attrs["tilepipe"]["out_nodata"] == 1
    run(source, out_nodata="1.0", overwrite=False)
    assert run.report["status"] == "up to date"
    for other in 2, None:
        with pytest.raises(RequestError, match="already holds"):
            run(source, out_nodata=other, overwrite=False)
