"""GDAL sees the holes of a geo output of integers, and nothing else as one."""

import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import tilepipe
from tests import oracle
from tests.formats.readers import gdal_open, main_array, write_geotiff, xarray_data
from tests.helpers import InterruptionError, files_in, median, noise, stop_after
from tilepipe.formats.layouts.fill import Draft

PRESENT = noise((48, 48), "u1") > 40
COPY = median(1)


def covering(dtype, free=()):
    """An image whose present pixels have every 8-bit value but the `free` ones."""
    info, image = np.iinfo(dtype), np.zeros(PRESENT.shape, dtype)
    image[PRESENT] = np.resize(np.setdiff1d(np.arange(info.min, info.max + 1), free), PRESENT.sum())
    return image[np.newaxis]


def as_gdal_reads(path):
    with gdal_open(path) as written:
        return np.where(written.read_masks(), written.read(), np.nan), written.dtypes[0], written.nodata


@pytest.mark.parametrize(
    ("dtype", "free", "stored", "nodata"),
    [
        ("u1", [0, 77, 255], "uint8", 255),
        ("u1", [0, 77], "uint8", 0),
        ("u1", [77], "uint8", 77),
        ("u1", [], "uint16", 65535),
        ("i1", [-128, 127], "int8", -128),
        ("i1", [-3], "int8", -3),
        ("i1", [], "int16", -32768),
    ],
)
def test_holes_take_a_free_value_and_the_type_widens_only_without_one(tmp_path, placement, dtype, free, stored, nodata):
    image, out = covering(dtype, free), tmp_path / "out.zarr"
    source = write_geotiff(tmp_path / "in.tif", image, mask=PRESENT)
    tilepipe.process(source, out, COPY, tile=32, pyramid=True, **placement)
    expected = np.where(PRESENT, image, np.nan)
    np.testing.assert_equal(as_gdal_reads(out), (expected, stored, nodata))
    np.testing.assert_array_equal(xarray_data(out), expected[0])
    np.testing.assert_array_equal(np.isnan(as_gdal_reads(out / "1")[0][0]), ~PRESENT.reshape(24, 2, 24, 2).any((1, 3)))
    assert tilepipe.process(source, out, COPY, pyramid=True, **placement)["status"] == "up to date"
    whole = files_in(out)
    assert not any("draft" in name or "mask" in name for name in whole)
    (out / "data/0/1").unlink()
    assert (tilepipe.verify(out, repair=True, samples=20, **placement)["status"], files_in(out)) == ("repaired", whole)


def test_a_result_without_holes_needs_no_value(tmp_path):
    present = np.ones_like(PRESENT)
    present[5, 5] = False
    image = np.arange(256, dtype="u1").repeat(3)[np.newaxis, np.newaxis].repeat(48, 1)
    source = write_geotiff(tmp_path / "in.tif", image, mask=np.tile(present, 16))
    tilepipe.process(source, tmp_path / "out.zarr", median(3), holes="fill", backend="cpu")
    pixels, dtype, nodata = as_gdal_reads(tmp_path / "out.zarr")
    assert (len(np.unique(pixels)), dtype, nodata) == (256, "uint8", None)


@pytest.mark.slow
@settings(max_examples=10)
@given(st.sampled_from(["bool", "u1", "i2", "u4", "i8", "u8"]), st.sets(st.integers(0, 3)), st.booleans())
def test_the_fill_value_of_v3_hides_no_pixel_in_any_level(tmp_path_factory, dtype, ends, is_flat):
    folder, image = tmp_path_factory.mktemp("v3"), noise((32, 32), dtype)
    if dtype != "bool":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        for place, end in enumerate(ends):
            image[place, ::2] = (low, low + 1, high - 1, high)[end]
        image[16:, 16:] = high if is_flat else image[16:, 16:]
    zarr.create_array(folder / "in.zarr", data=image)
    options = {"layout": "geo", "zarr_format": 3, "pyramid": True, "tile": 16, "backend": "cpu"}
    tilepipe.process(folder / "in.zarr", folder / "out.zarr", COPY, **options)
    finest = main_array(folder / "out.zarr")
    np.testing.assert_array_equal(finest[...], image)
    assert finest.dtype == ("u1" if dtype == "bool" else dtype)
    assert "nodata" not in finest.attrs
    for level in finest, main_array(folder / "out.zarr/1"):
        assert not (level[...] == level.fill_value).any()


@pytest.mark.parametrize("during", ["tiles", "copy"])
def test_a_stopped_run_keeps_its_draft(tmp_path, monkeypatch, during):
    def stop(*arguments):
        if len(list(out.glob("*/data/*/*"))) > 1:
            raise tilepipe.RunError("stopped")
        return copy(*arguments)

    image, out, copy = noise((1, 48, 48)), tmp_path / "out.zarr", Draft.copy
    source = write_geotiff(tmp_path / "in.tif", image, mask=PRESENT)
    with monkeypatch.context() as patch, pytest.raises((InterruptionError, tilepipe.RunError)):
        patch.setattr(Draft, "copy", stop)
        tilepipe.process(
            source, out, median(3), tile=16, backend="cpu", progress=stop_after(0 if during == "tiles" else 2)
        )
    assert tilepipe.process(source, out, median(3), backend="cpu")["tiles_kept"] >= (1 if during == "tiles" else 9)
    expected = oracle.rank_filter(np.where(PRESENT, image, np.nan), (1, 3, 3))
    np.testing.assert_array_equal(as_gdal_reads(out)[0], expected)
    assert tilepipe.verify(out)["status"] == "verified"


@pytest.mark.parametrize(("dtype", "bands"), [("u1", 4), ("u2", 4), ("u1", 2)])
def test_an_alpha_band_shows_the_holes_by_itself(tmp_path, placement, dtype, bands):
    image = noise((bands, 48, 48), dtype)
    image[-1] = PRESENT * np.iinfo(dtype).max
    source = write_geotiff(tmp_path / "in.tif", image, alpha="YES", photometric="RGB" if bands == 4 else "MINISBLACK")
    tilepipe.process(source, tmp_path / "out.zarr", median(3), **placement)
    pixels, stored, nodata = as_gdal_reads(tmp_path / "out.zarr")
    np.testing.assert_array_equal(pixels[:-1], oracle.rank_filter(np.where(PRESENT, image, np.nan), (1, 3, 3))[:-1])
    np.testing.assert_array_equal(pixels[-1], image[-1])
    assert (stored, nodata) == (image.dtype.name, None)
