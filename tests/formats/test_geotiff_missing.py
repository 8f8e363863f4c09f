"""Which pixels of a GeoTIFF are missing, against GDAL's masks."""

import pickle
import struct
from pathlib import Path

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from rasterio.enums import ColorInterp

import tilepipe
from tests import oracle
from tests.formats.gdal_oracle import assert_read_like_gdal, nodata_element, read_in_pieces, write_sidecar
from tests.formats.readers import gdal_open, write_geotiff
from tests.helpers import median, noise
from tilepipe.formats.inputs import open_source
from tilepipe.formats.sinks import sink
from tilepipe.formats.tiff import missing_pixels

LIMIT_32, LIMIT_64 = float(np.finfo("f4").max), float(np.finfo("f8").max)


def write_tagged(folder, pixels, text):
    tags = [(42113, "s", 0, text)] if text else []
    tifffile.imwrite(folder / "in.tif", np.stack([pixels] * 2), metadata=None, extratags=tags)
    return folder / "in.tif"


def hidden(path):
    pixels, is_missing = read_in_pieces(open_source(path))
    return sorted(set(pixels[is_missing].tolist()))


def few_values(shape, dtype="u1"):
    return (noise(shape, "u1") % 3).astype(dtype)


@pytest.mark.parametrize("sign", [-1, 1])
@pytest.mark.parametrize(
    ("dtype", "hole", "text", "reading"),
    [
        ("f4", LIMIT_32, "3.40282e+38", 2),
        ("f4", LIMIT_32, "3.402823e+38", 2),
        ("f4", LIMIT_32, "3.4e38", 2),
        ("f8", LIMIT_32, "3.402823e+38", 2),
        ("f8", LIMIT_64, "1.79769e+308", 2),
        ("f8", float(np.float32(9999.9)), "9999.9", 2),
        ("f4", np.inf, "1.7e308", 2),
        ("f4", LIMIT_32, repr(LIMIT_32), 2),
        ("f8", LIMIT_64, repr(LIMIT_64), 2),
        ("f4", float(np.float32(9999.9)), "9999.9", 1),
        ("f4", 9999, "9999", 1),
        ("f8", 9999, "9999", 1),
        ("f4", np.inf, "inf", 1),
        ("i2", 7, "7.9", 2),
        ("i2", 7, "7.0", 1),
        ("i8", 2**53 + 1, str(2**53 + 1), 1),
    ],
)
def test_nodata_as_writers_print_it(tmp_path, sign, dtype, hole, text, reading):
    pixels = np.array([sign * hole, -sign * hole, 0, 8, -8, sign * 2**13], dtype)
    path = write_tagged(tmp_path, pixels, "-" * (sign < 0) + text)
    assert assert_read_like_gdal(path).reading == reading
    assert hidden(path) == [sign * hole]


@given(st.sampled_from([32, 64]).flatmap(lambda width: st.tuples(st.just(width), st.floats(width=width))))
def test_floats_close_to_nodata(tmp_path_factory, drawn):
    width, nodata = drawn
    dtype, limit = np.dtype(f"f{width // 8}"), LIMIT_32 if width == 32 else LIMIT_64
    with np.errstate(all="ignore"):
        close = nodata * (1 + np.arange(-20, 21) * 2.0**-24)
        pixels = np.array([*close, *(limit * 0.5 ** np.arange(70)), *(-limit * 0.5 ** np.arange(70)), np.inf], dtype)
    assert_read_like_gdal(write_tagged(tmp_path_factory.mktemp("close"), pixels, repr(nodata)), side=None)


@pytest.mark.parametrize(("dtype", "text"), [("f8", "-1.79769313486232E+308"), ("f4", "-3.403e38")])
def test_a_limit_that_was_rounded_to_beyond_the_type(tmp_path, dtype, text):
    path = write_tagged(tmp_path, np.array([np.finfo(dtype).min, -1, 0], dtype), text)
    assert (hidden(path), open_source(path).reading) == ([np.finfo(dtype).min], 2)


@pytest.mark.parametrize(
    ("dtype", "tag", "beside", "holes", "reading"),
    [
        ("f4", "1", "2", [2], 2),
        ("u1", "1", "nan", [], 2),
        ("u1", "1", "", [1], 1),
        ("u1", "1", "1.00000000000000E+00", [1], 1),
        ("u1", "", "2", [2], 1),
        ("u1", "n/a", "2", [2], 2),
        ("u8", "1", str(2**64 - 1), [2**64 - 1], 2),
    ],
)
def test_a_sidecar_overrules_the_tag(tmp_path, dtype, tag, beside, holes, reading):
    path = write_tagged(tmp_path, np.array([0, 1, 2, *holes, *(hole - 1 for hole in holes)], dtype), tag)
    write_sidecar(path, nodata_element(beside))
    assert (assert_read_like_gdal(path).reading, hidden(path)) == (reading, holes)


def test_a_sidecar_with_exact_bits_or_damage(tmp_path):
    path = write_tagged(tmp_path, np.array([1 / 3, 1]), "1")
    write_sidecar(path, f'<NoDataValue le_hex_equiv="{struct.pack("<d", 1 / 3).hex()}">0.333</NoDataValue>')
    assert assert_read_like_gdal(path).nodata == 1 / 3
    write_sidecar(path, "<NoDataValue>2")
    assert "damaged file in.tif.aux.xml" in open_source(path).unread_missing


@pytest.mark.parametrize("interleave", ["pixel", "band"])
def test_a_value_for_each_band_and_a_colour(tmp_path, interleave):
    path = write_geotiff(tmp_path / "in.tif", few_values((3, 9, 20), "i2"), interleave=interleave, nodata=2)
    write_sidecar(path, nodata_element(0), "", nodata_element(1))
    assert assert_read_like_gdal(path).reading == 2
    write_sidecar(path, rest='<Metadata><MDI key="NODATA_VALUES">0 1 1</MDI></Metadata>')
    source = assert_read_like_gdal(path)
    assert (source.reading, source.nodata, hidden(path)) == (2, None, [0, 1])
    assert "NODATA_VALUES" not in source.metadata.attributes
    assert pickle.loads(pickle.dumps(source)).mask == source.mask


def test_tiles_that_were_never_written_cannot_hold_a_value_for_each_band(tmp_path):
    path = write_geotiff(tmp_path / "in.tif", np.zeros((2, 9, 20), "u1"), sparse_ok=True)
    write_sidecar(path, nodata_element(1), nodata_element(2))
    assert "never written" in open_source(path).unread_missing


def write_msk(path, masks, flags, suffix=".msk", **profile):
    with gdal_open(write_geotiff(Path(f"{path}{suffix}"), masks, photometric="minisblack", **profile), "r+") as image:
        image.update_tags(**{f"INTERNAL_MASK_FLAGS_{band}": flag for band, flag in enumerate(flags, 1)})


@pytest.mark.parametrize("interleave", ["pixel", "band"])
@pytest.mark.parametrize("own_interleave", ["pixel", "band"])
def test_a_mask_for_each_band(tmp_path, interleave, own_interleave):
    path = write_geotiff(tmp_path / "in.tif", noise((3, 3, 3)), interleave=interleave)
    write_msk(path, few_values((3, 3, 3)), [0, 0, 0], interleave=own_interleave)
    assert assert_read_like_gdal(path, side=2).has_mask


@pytest.mark.parametrize(
    ("suffix", "flags", "nodata", "reading"),
    [(".msk", [2, 2], None, 1), (".MSK", [2, 2], None, 2), (".msk", [2, 2], 1, 2), (".msk", [], None, 2)],
)
def test_masks_beside_the_file(tmp_path, suffix, flags, nodata, reading):
    path = write_geotiff(tmp_path / "in.tif", few_values((2, 9, 20)), nodata=nodata)
    write_msk(path, few_values((1, 20, 9)).transpose(0, 2, 1), flags, suffix)
    source = assert_read_like_gdal(path)
    assert (source.reading, source.has_mask, len(source.pixel_files())) == (reading, bool(flags), 1 + bool(flags))


@pytest.mark.parametrize(("shape", "flags"), [((2, 9, 20), [0]), ((1, 9, 19), [2, 2])])
def test_a_mask_that_does_not_fit_is_named(tmp_path, shape, flags):
    path = write_geotiff(tmp_path / "in.tif", noise((2, 9, 20)))
    write_msk(path, few_values(shape), flags)
    assert "a mask" in open_source(path).unread_missing


@pytest.mark.parametrize(
    ("count", "dtype", "nodata", "is_mask"),
    [
        *((count, dtype, None, True) for count in (2, 4) for dtype in ("u1", "u2")),
        (4, "u1", 1, False),
        (4, "f4", None, False),
        (5, "u1", None, False),
    ],
)
@pytest.mark.filterwarnings("ignore::rasterio.errors.NodataShadowWarning")
def test_alpha(tmp_path, count, dtype, nodata, is_mask):
    colors = "minisblack" if count == 2 else "rgb"
    pixels = few_values((count, 9, 20), dtype)
    source = assert_read_like_gdal(
        write_geotiff(tmp_path / "in.tif", pixels, alpha="yes", photometric=colors, nodata=nodata)
    )
    assert (source.has_mask, source.reading) == (is_mask, 1 + is_mask)
    assert not is_mask or source.metadata.colors == ("rgba" if count == 4 else "gray-alpha")


def test_a_fourth_band_that_is_declared_to_be_data_or_alpha(tmp_path):
    path = write_geotiff(tmp_path / "in.tif", few_values((4, 9, 20)))
    write_sidecar(path, "", "", "", "<ColorInterp>Gray</ColorInterp>")
    assert not assert_read_like_gdal(path).has_mask
    with gdal_open(path := write_geotiff(tmp_path / "other.tif", few_values((4, 9, 20))), "r+") as image:
        image.colorinterp = [ColorInterp.red, ColorInterp.green, ColorInterp.blue, ColorInterp.undefined]
    assert not assert_read_like_gdal(path).has_mask
    write_sidecar(path, "", "", "", "<ColorInterp>Alpha</ColorInterp>")
    assert assert_read_like_gdal(path).has_mask


@pytest.mark.parametrize("options", [{}, {"metadata": None}, {"ome": True}, {"imagej": True}], ids=str)
def test_the_fourth_channel_of_a_scientists_array_is_data(tmp_path, options):
    tifffile.imwrite(path := tmp_path / "in.tif", few_values((9, 20, 4)), photometric="rgb", **options)
    with gdal_open(path) as image:
        assert not image.read_masks().all()
        image.stats()
    assert (hidden(path), open_source(path).reading, open_source(path).metadata.colors) == ([], 1, "rgb")
    (tmp_path / "in.tfw").write_text("2\n0\n0\n-2\n101\n199\n")
    assert assert_read_like_gdal(path).has_mask


def test_a_pictures_transparent_pixels_are_missing(tmp_path):
    from PIL import Image

    for bands in 2, 4:
        Image.fromarray(few_values((9, 20, bands))).save(tmp_path / "in.tif")
        assert assert_read_like_gdal(tmp_path / "in.tif").has_mask


def test_an_overview_has_the_nodata_of_the_sidecar(tmp_path):
    with gdal_open(path := write_geotiff(tmp_path / "in.tif", few_values((1, 20, 30)), nodata=1), "r+") as image:
        image.build_overviews([2])
    write_sidecar(path, nodata_element(2))
    assert open_source(path, level=1).nodata == 2


def test_floats_close_to_an_ordinary_nodata_value_need_no_mask(tmp_path, filtered):
    pixels = noise((1, 20, 30), "u1").astype("f4")
    pixels[0, ::3, ::2], pixels[0, 1::3, ::5] = -9999, -9998.999
    path = write_geotiff(tmp_path / "dem.tif", pixels, nodata=-9999)
    assert (open_source(path).has_mask, open_source(path).reading) == (False, 1)
    expected = oracle.rank_filter(np.where(pixels[0] < 0, np.float32(-9999), pixels[0]), 3, nodata=-9999)
    oracle.assert_same_bits(filtered(path, median(3), tile=16), expected)
    oracle.assert_same_bits(filtered(path, median(3), nodata="none"), oracle.rank_filter(pixels[0], 3))


def test_jobs_leave_out_what_gdal_hides(tmp_path, filtered):
    pixels = noise((4, 20, 30), "u1").astype("f4")
    pixels[few_values(pixels.shape) == 0] = -LIMIT_32
    path = write_geotiff(tmp_path / "dem.tif", pixels, interleave="band", nodata=-3.40282e38)
    result = filtered(path, median(3), tile=16)
    expected = oracle.rank_filter(np.where(pixels < 0, np.nan, pixels), (1, 3, 3))
    np.testing.assert_array_equal(np.where(result < 0, np.nan, result), expected)

    pixels = np.maximum(pixels, 0).astype("u1")
    path = write_geotiff(tmp_path / "photo.tif", pixels, interleave="band")
    result = filtered(path, median(3, dtype="f4"), tile=16)
    np.testing.assert_array_equal(result, oracle.rank_filter(np.where(pixels[3], pixels, np.nan), (1, 3, 3)))


@pytest.mark.parametrize(("nodata", "near"), [(-9999, -9998.999), (-LIMIT_32, -3.4028230607e38)])
def test_a_record_of_format_1_verifies_without_the_floats_near_nodata(tmp_path, filter_to, monkeypatch, nodata, near):
    pixels = noise((1, 9, 9), "u1").astype("f4")
    pixels[0, 2:5, 2:5] = near
    path, step = write_geotiff(tmp_path / "in.tif", pixels, nodata=nodata), {"filter": "min", "size": 3}
    with monkeypatch.context() as then:
        then.setattr(sink, "FORMAT_VERSION", 1)
        then.setattr(missing_pixels, "has_tolerance", lambda _: False)
        then.setattr(missing_pixels, "may_be_rounded", lambda _: False)
        out = filter_to(path, step)
    assert tilepipe.verify(out)["status"] == "verified"
    status = tilepipe.process(path, out, step, backend="cpu", update=True)["status"]
    assert status == ("up to date" if nodata == -9999 else "finished")


def test_the_black_of_cmyk_is_no_alpha(tmp_path):
    path = write_geotiff(tmp_path / "in.tif", few_values((4, 9, 20)), photometric="cmyk")
    with gdal_open(path) as image:
        assert image.read_masks().all()
    assert (hidden(path), open_source(path).reading) == ([], 1)
