"""The formats of bands that GDAL reads, against rasterio."""

import gc
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import numpy as np
import psutil
import pytest
import rasterio.shutil
from PIL import Image
from scipy import ndimage

import tilepipe
from tests.formats.gdal_files import LOSSLESS, convert, read_whole
from tests.formats.gdal_oracle import assert_read_like_gdal, write_sidecar
from tests.formats.readers import gdal_open, write_geotiff
from tests.helpers import median, noise
from tilepipe.errors import InputChangedError, InputError, RequestError
from tilepipe.formats.gdal.raster import RasterSource
from tilepipe.formats.identity import InputIdentity
from tilepipe.formats.inputs import open_image, open_source
from tilepipe.geometry.regions import Grid
from tilepipe.options import ImageOptions

# Name, driver, bands, type and options.
FORMATS = [
    ("a.png", "PNG", 3, "u1", {}),
    ("deep.png", "PNG", 1, "u2", {}),
    ("a.jpg", "JPEG", 3, "u1", {}),
    ("tiled.jp2", "JP2OpenJPEG", 2, "i2", {**LOSSLESS, "blockxsize": 32, "blockysize": 32}),
    ("bare.j2k", "JP2OpenJPEG", 1, "u2", LOSSLESS),
    ("a.bsq", "ENVI", 3, "f4", {"interleave": "BSQ"}),
    ("a.bil", "ENVI", 3, "i2", {"interleave": "BIL"}),
    ("no suffix", "ENVI", 5, "u8", {"interleave": "BIP"}),
    ("a.img", "HFA", 2, "f8", {}),
    ("packed.img", "HFA", 1, "u2", {"compressed": "YES"}),
    ("what? 100%!.asc", "AAIGrid", 1, "i4", {}),
]
each_format = pytest.mark.parametrize(("name", "driver", "bands", "dtype", "options"), FORMATS)
TABLE = (
    "<CategoryNames><Category>water</Category><Category>&lt;trees&gt; &amp; shrubs</Category></CategoryNames>"
    '<GDALRasterAttributeTable tableType="thematic"><FieldDefn index="0"><Name>Class</Name><Type>2</Type>'
    '<Usage>2</Usage></FieldDefn><Row index="0"><F>für</F></Row></GDALRasterAttributeTable>'
)


@each_format
def test_pixels_and_place_are_gdals(tmp_path, name, driver, bands, dtype, options):
    path = convert(tmp_path / name, driver, noise((bands, 45, 70), dtype), options)
    source = assert_read_like_gdal(path, side=32)
    np.testing.assert_array_equal(read_whole(pickle.loads(pickle.dumps(source))), read_whole(source))
    assert source.metadata.georeference.code == "EPSG:32633"


@each_format
@pytest.mark.parametrize("kept", [0.6, 0.98])
def test_a_file_that_is_cut_short_is_an_error(tmp_path, name, driver, bands, dtype, options, kept):
    path = convert(tmp_path / name, driver, noise((bands, 45, 70), dtype), options)
    os.truncate(path, int(path.stat().st_size * kept))
    with pytest.raises(InputError, match=path.stem[:4]):
        read_whole(open_source(path))


@pytest.mark.parametrize(("name", "driver", "bands", "dtype", "options"), [*FORMATS[:5], FORMATS[-1]])
def test_so_is_one_whose_end_never_arrived(tmp_path, name, driver, bands, dtype, options):
    path = convert(tmp_path / name, driver, noise((bands, 45, 70), dtype), options)
    content = path.read_bytes()
    path.write_bytes(content[: len(content) * 3 // 4].ljust(len(content), b"\0"))
    with pytest.raises(InputError):
        read_whole(open_source(path))


def test_erdas_needs_all_of_its_spill_file(tmp_path):
    path = convert(tmp_path / "a.img", "HFA", noise((2, 70, 70)), {"use_spill": "YES"})
    spill = tmp_path / "a.ige"
    assert spill in assert_read_like_gdal(path, side=64).parts
    os.truncate(spill, spill.stat().st_size - 1)
    with pytest.raises(InputError, match=r"a.ige is cut short"):
        open_source(path)
    spill.unlink()
    with pytest.raises(InputError):
        read_whole(open_source(path))


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ("1 2 3\n4 5 6", None),
        ("nan 2.5 3 4\r\n-9 6e1\r\n", None),
        ("1 2 3 4 5 6 7", "7 values"),
        ("1 2 3 4 n/a 6", "'n/a'"),
        ("1.5 2 - 4 5 6", "'-' among"),
        ("1.5 2 3 4-5 6 7", "'4-5' among"),
        ("1.5 2 3 null 5 6", "take 'null'"),
    ],
)
def test_an_ascii_grid_has_a_number_for_each_pixel(tmp_path, values, cause):
    path = tmp_path / "a.txt"
    path.write_text(f"NCOLS 3\nnrows 2\nxllcorner 5\nyllcorner 7\ncellsize 2\nNODATA_value -9\n{values}")
    if cause is None:
        assert assert_read_like_gdal(path).nodata == -9
    else:
        with pytest.raises(InputError, match=cause):
            open_source(path)


@pytest.mark.parametrize("first", ["1", "1.5"])
@pytest.mark.parametrize("word", ["nan", "NaN", "NAN", "-nan", "3000000000", "-2147483648", "+2", "-.5E+1", "5."])
def test_an_ascii_grid_is_read_as_python_reads_it_or_refused(tmp_path, first, word):
    (path := tmp_path / "a.asc").write_text(f"ncols 2\nnrows 1\nxllcorner 5\nyllcorner 7\ncellsize 2\n{first} {word}\n")
    with gdal_open(path) as image:
        is_right = np.array_equal(image.read(1), expected := [[float(first), float(word)]], equal_nan=True)
    if is_right and word not in ("NAN", "-nan"):  # which only some versions of GDAL know
        np.testing.assert_array_equal(read_whole(open_source(path)), expected)
    else:
        with pytest.raises(InputError, match=f"GDAL .*'{word}'"):
            open_source(path)


@pytest.mark.parametrize(
    ("name", "driver", "bands", "dtype", "profile"),
    [
        ("a.png", "PNG", 4, "u1", {"photometric": "RGB", "alpha": "YES"}),
        ("a.png", "PNG", 2, "u2", {"alpha": "YES"}),
        ("a.png", "PNG", 3, "u1", {"nodata": 0}),
        ("a.png", "PNG", 1, "u1", {"nodata": 1}),
        ("a.jpg", "JPEG", 1, "u1", {"mask": noise((20, 30), "?")}),
        ("a.img", "HFA", 2, "i2", {"mask": noise((20, 30), "?")}),
        ("a.img", "HFA", 2, "i2", {"nodata": 1}),
        ("a.dat", "ENVI", 2, "f4", {"nodata": 1}),
    ],
)
def test_missing_pixels_are_gdals(tmp_path, name, driver, bands, dtype, profile):
    pixels = (noise((bands, 20, 30), "u1") % 2).astype(dtype)
    if dtype == "f4":
        pixels[0, 0] = np.nextafter(np.float32(1), 2)
    source = assert_read_like_gdal(convert(tmp_path / name, driver, pixels, **profile), side=16)
    assert source.has_mask or source.nodata == 1


def test_bands_have_their_own_nodata_names_and_scales(tmp_path):
    path = convert(tmp_path / "a.bsq", "ENVI", noise((2, 9, 9), "u1") % 3)
    bands = [
        f"<Description>{name}</Description><NoDataValue>{n}</NoDataValue><Scale>{n}</Scale>"
        for n, name in enumerate(["red", "nir"], 1)
    ]
    write_sidecar(path, *bands)
    metadata = assert_read_like_gdal(path).metadata
    assert ([each.name for each in metadata.channels], metadata.scalings) == (["red", "nir"], ((1, 0), (2, 0)))


def test_pictures_are_as_pillow_has_them(tmp_path):
    picture = Image.fromarray(noise((20, 30, 3), "u1"))
    picture.save(tmp_path / "rgb.png")
    source = open_source(tmp_path / "rgb.png")
    np.testing.assert_array_equal(read_whole(source), picture)
    assert (source.metadata.colors, source.metadata.domain) == ("rgb", None)
    (indexed := picture.quantize(8)).save(tmp_path / "indexed.png")
    source = open_source(tmp_path / "indexed.png")
    np.testing.assert_array_equal(read_whole(source), indexed)
    assert np.ravel(source.metadata.eight_bit_palette).tolist()[:24] == indexed.getpalette()[:24]
    (exif := Image.Exif())[274] = 6
    picture.save(tmp_path / "turned.jpg", exif=exif, progressive=True)
    with (tmp_path / "turned.jpg").open("ab") as file:
        file.write(b"a phone's film \xff\xda")
    assert assert_read_like_gdal(tmp_path / "turned.jpg", side=None).metadata.attributes == {"tiff_orientation": 6}


def test_levels_of_jpeg_2000(tmp_path):
    path = convert(tmp_path / "a.jp2", "JP2OpenJPEG", noise((1, 300, 400), "u1"), LOSSLESS)
    assert assert_read_like_gdal(path, level=1, side=None).levels[:2] == ((300, 400), (150, 200))
    with pytest.raises(RequestError, match="no level 9"):
        open_source(path, level=9)


@pytest.mark.parametrize("driver", ["GTiff", "PNG", "HFA", "VRT"])
def test_class_tables_are_read(tmp_path, driver):
    path = write_geotiff(tmp_path / "a.tif", noise((3, 9, 9), "u1"))
    assert open_source(path).metadata.class_tables == ()
    write_sidecar(path, "", TABLE)
    if driver != "GTiff":
        rasterio.shutil.copy(path, path := tmp_path / "copy", driver=driver)
    first, second, third = open_source(path).metadata.class_tables
    band = ElementTree.fromstring(f"<band>{second}</band>")
    assert (first, third, band.findtext("GDALRasterAttributeTable/Row/F")) == ("", "", "für")
    assert [each.text for each in band.iter("Category")] == ["water", "<trees> & shrubs"]


@pytest.mark.parametrize(("name", "driver", "bands", "dtype", "options"), [FORMATS[1], FORMATS[3], FORMATS[6]])
def test_a_job(tmp_path, filtered, name, driver, bands, dtype, options):
    pixels = noise((bands, 45, 70), dtype)
    result = filtered(convert(tmp_path / name, driver, pixels, options), median(3), tile=32)
    np.testing.assert_array_equal(result, ndimage.median_filter(pixels, (1, 3, 3)).squeeze())


def test_a_large_picture_is_decoded_once(tmp_path, monkeypatch):
    Image.new("L", (2100, 2100)).save(tmp_path / "a.png")
    reads, read_into = [], RasterSource.read_into
    monkeypatch.setattr(RasterSource, "read_into", lambda *arguments: reads.append(read_into(*arguments)))
    tilepipe.process(tmp_path / "a.png", tmp_path / "out.zarr", median(3), backend="cpu", tile=512)
    assert len(reads) == 1


def test_threads_read_at_once_and_leave_nothing_open(tmp_path):
    pixels = noise((2, 128, 128), "i2")
    source = open_source(convert(tmp_path / "a.jp2", "JP2OpenJPEG", pixels, FORMATS[3][4]))
    regions = list(Grid(pixels.shape, (2, 24, 40)))
    with ThreadPoolExecutor(8) as threads:
        for region, read in zip(regions, threads.map(source.read, regions), strict=True):
            np.testing.assert_array_equal(read, pixels[region.slices])
    del source
    gc.collect()
    assert not [each for each in psutil.Process().open_files() if each.path.startswith(str(tmp_path))]


def test_headers_are_part_of_the_identity_and_overviews_are_not(tmp_path):
    path = convert(tmp_path / "a.bil", "ENVI", noise((1, 40, 40)))
    record = InputIdentity(source := open_source(path)).to_json()
    write_geotiff(tmp_path / "a.bil.ovr", noise((1, 20, 20)))
    assert InputIdentity(open_source(path)).is_same(record)
    header = tmp_path / "a.hdr"
    header.write_text(header.read_text().replace("byte order = 0", "byte order = 1"))
    assert not InputIdentity(open_source(path)).is_same(record)
    os.utime(path, (1, 1))
    with pytest.raises(InputChangedError):
        read_whole(source)


def test_what_is_not_read_is_named(tmp_path):
    convert(tmp_path / "a.bil", "ENVI", noise((1, 4, 4)))
    convert(tmp_path / "a.gif", "GIF", noise((1, 4, 4), "u1"))
    convert(tmp_path / "radar.dat", "ENVI", np.ones((1, 4, 4), "c8"))
    with pytest.raises(InputError, match="header of an ENVI image"):
        open_source(tmp_path / "a.hdr")
    with pytest.raises(InputError, match=r"nor in another format.*JPEG 2000"):
        open_source(tmp_path / "a.gif")
    with pytest.raises(RequestError, match="complex64"):
        open_source(tmp_path / "radar.dat")
    for option in {"series": 0}, {"array": "x"}:
        with pytest.raises(RequestError, match=f"--{next(iter(option))} picks"):
            open_source(tmp_path / "a.bil", **option)


def test_all_series_are_not_one_image(tmp_path):
    with pytest.raises(RequestError, match="needs one image"):
        open_image(convert(tmp_path / "a.png", "PNG", noise((1, 4, 4))), ImageOptions(series="all"))


def test_an_animated_png_says_that_frames_are_left_out(tmp_path):
    first, second = map(Image.fromarray, frames := noise((2, 8, 9), "u1"))
    first.save(tmp_path / "a.png", save_all=True, append_images=[second])
    first.save(tmp_path / "still.png")
    np.testing.assert_array_equal(read_whole(source := open_source(tmp_path / "a.png")), frames[0])
    assert ("animated" in source.notes[0], open_source(tmp_path / "still.png").notes) == (True, ())
