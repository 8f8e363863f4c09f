import logging
import os

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

import tilepipe
from tests.helpers import noise, sample
from tests.oracle import assert_same_bits
from tilepipe import InputError, RequestError
from tilepipe.formats.inputs import open_source
from tilepipe.geometry.regions import Region

STORAGE = {
    "one strip": {},
    "strips": {"rowsperstrip": 7},
    "big-endian strips": {"rowsperstrip": 7, "byteorder": ">"},
    "lzw strips": {"rowsperstrip": 5, "compression": "lzw", "predictor": True},
    "raw tiles": {"tile": (16, 32), "byteorder": ">"},
    "bigtiff zstd tiles": {"tile": (32, 16), "compression": "zstd", "bigtiff": True},
}
KINDS = {
    "gray": ((45, 70), {}),
    "one row": ((1, 70), {}),
    "rgb": ((45, 70, 3), {"photometric": "rgb"}),
    "planar": ((3, 45, 70), {"photometric": "rgb", "planarconfig": "separate"}),
    "rgb stack": ((2, 45, 70, 3), {"photometric": "rgb"}),
    "hyperstack": ((2, 1, 5, 45, 70), {"photometric": "minisblack"}),
}


def assert_regions_match(source, image):
    random = np.random.default_rng(0)
    assert_same_bits(source.read(Region.whole(image.shape)), image)
    for _ in range(15):
        start = random.integers(0, image.shape)
        region = Region(tuple(start.tolist()), tuple((1 + random.integers(start, image.shape)).tolist()))
        assert_same_bits(source.read(region), image[region.slices])
        margins = random.integers(0, 2, (image.ndim, 2))
        larger = np.pad(np.zeros(region.shape, source.dtype), margins)
        source.read_into(region, larger[Region.at(margins[:, 0], region.shape).slices])
        assert_same_bits(larger, np.pad(image[region.slices], margins))


@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize("kind", KINDS)
def test_any_region_of_any_layout(write_tiff, kind, storage):
    shape, options = KINDS[kind]
    image = noise(shape)
    assert_regions_match(open_source(write_tiff(image, **options, **STORAGE[storage])), image)


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"imagej": True, "truncate": True, "metadata": {"axes": "ZCYX"}}, "zcyx"),
        ({"ome": True, "metadata": {"axes": "TZYX"}}, "tzyx"),
        ({"volumetric": True, "tile": (2, 16, 16), "metadata": {"axes": "TZYX"}}, "tzyx"),
    ],
)
def test_stacks_keep_their_planes_and_axes(write_tiff, options, names):
    image = noise((5, 2, 30, 40))
    source = open_source(write_tiff(image, **options))
    assert source.axis_names == tuple(names)
    assert_regions_match(source, image)


@pytest.mark.parametrize(
    "name",
    [
        "bilevel_strips.tif",
        "caspian_f64_planar_deflate.tif",
        "cog_i16_2band_scale_offset.tif",
        "gray_12bit.tif",
        "gray_f16_pred3.tif",
        "gray_i8_tile_larger_than_image.tif",
        "imagej_hyperstack_cyx_u16.tif",
        "jpeg_ycbcr_strips.tif",
        "ome_tzyx_i8.ome.tif",
        "rgb_f32_lzw_pred3.tif",
        "stack_rgb_tiled_3pages.tif",
    ],
)
def test_real_files(name):
    assert_regions_match(open_source(sample(name)), tifffile.imread(sample(name)))


@pytest.mark.parametrize("storage", ["one strip", "bigtiff zstd tiles"])
def test_only_the_bytes_that_a_region_needs_are_read(write_tiff, storage, monkeypatch):
    source = open_source(write_tiff(noise((512, 512)), **STORAGE[storage]))
    counts, pread, preadv = [], os.pread, os.preadv
    monkeypatch.setattr(os, "pread", lambda *arguments: counts.append(arguments[1]) or pread(*arguments))
    monkeypatch.setattr(os, "preadv", lambda *arguments: counts.extend(map(len, arguments[1])) or preadv(*arguments))
    source.read(Region((64, 64), (96, 96)))
    assert 2048 <= sum(counts) < 2200


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"metadata": None, "rowsperstrip": 4},
        {"metadata": None, "compression": "zlib", "tile": (16, 16)},
        {"imagej": True},
        {"imagej": True, "truncate": True},
        {"ome": True},
    ],
    ids=str,
)
def test_a_file_cut_anywhere_is_refused_or_still_whole(write_tiff, options):
    image = noise((5, 20, 18))
    path = write_tiff(image, **options)
    content, refused = path.read_bytes(), 0
    lengths = range(0, len(content), 13)
    for length in lengths:
        path.write_bytes(content[:length])
        try:
            source = open_source(path)
        except InputError:
            refused += 1
        else:
            assert_same_bits(source.read(Region.whole(source.shape)), image)
    assert refused > 0.9 * len(lengths)


def test_a_damaged_tile_is_named(small_tiff):
    with tifffile.TiffFile(small_tiff) as file:
        offset = file.pages[0].dataoffsets[5]
    with small_tiff.open("r+b") as file:
        file.seek(offset)
        file.write(bytes(40))
    with pytest.raises(InputError, match="tile or strip 5"):
        tilepipe.open(small_tiff).compute(scheduler="threads")


@pytest.mark.parametrize("storage", ["one strip", "lzw strips", "raw tiles"])
@pytest.mark.parametrize("tag", ["ImageLength", "ImageWidth"])
def test_a_header_that_claims_more_than_there_is(write_tiff, storage, tag):
    path = write_tiff(noise((45, 70)), metadata=None, **STORAGE[storage])
    with tifffile.TiffFile(path, mode="r+") as file:
        file.pages[0].tags[tag].overwrite(2_000_000_000)
    with pytest.raises(InputError, match="truncated or damaged"):
        open_source(path).read(Region((0, 0), (45, 70)))


def test_nodata_near_the_float_minimum_and_empty_tiles(tmp_path):
    tiles = iter([np.ones((16, 16), "f4"), None])
    tag = (42113, "s", 0, "-3.39999999999999996e+38", True)
    tifffile.imwrite(tmp_path / "in.tif", tiles, shape=(16, 32), dtype="f4", tile=(16, 16), extratags=[tag])
    source = open_source(tmp_path / "in.tif")
    assert source.nodata == -3.4e38
    assert source.read(Region((0, 15), (1, 17))).tolist() == [[1, np.float32(-3.4e38)]]


def test_several_images_need_a_choice(tmp_path):
    with tifffile.TiffWriter(tmp_path / "in.tif") as writer:
        writer.write(noise((8, 8)))
        writer.write(noise((9, 9), "u1"))
    with pytest.raises(RequestError, match=r"2 images.*--series"):
        tilepipe.open(tmp_path / "in.tif")
    assert_same_bits(tilepipe.open(tmp_path / "in.tif", series=1).compute(scheduler="threads"), noise((9, 9), "u1"))


def test_a_replaced_file_is_not_read_through_a_stale_handle(write_tiff):
    for seed in 0, 1:
        image = noise((20, 20 + seed), seed=seed)
        assert_same_bits(tilepipe.open(write_tiff(image)).compute(scheduler="threads"), image)


def test_a_stack_written_page_by_page(tmp_path):
    image = noise((7, 20, 30))
    with tifffile.TiffWriter(tmp_path / "in.tif") as writer:
        for plane in image:
            writer.write(plane)
    assert_regions_match(open_source(tmp_path / "in.tif"), image)
    assert_regions_match(open_source(tmp_path / "in.tif", series=2), image[2])


def test_a_companion_file_is_read_and_fingerprinted(tmp_path):
    planes = "".join(
        f'<TiffData FirstC="{c}" IFD="0" PlaneCount="1"><UUID FileName="c{c}.ome.tif">urn:uuid:{c}</UUID></TiffData>'
        for c in range(2)
    )
    image = noise((2, 8, 9))
    for c in range(2):
        description = (
            f'<?xml version="1.0"?><OME UUID="urn:uuid:{c}"><Image><Pixels DimensionOrder="XYCZT" Type="uint16" '
            f'SizeX="9" SizeY="8" SizeC="2" SizeZ="1" SizeT="1">{planes}</Pixels></Image></OME>'
        )
        tifffile.imwrite(tmp_path / f"c{c}.ome.tif", image[c], description=description, metadata=None)
    source = open_source(tmp_path / "c0.ome.tif")
    assert_regions_match(source, image)
    before = source.fingerprint()
    os.utime(tmp_path / "c1.ome.tif", (0, 0))
    assert source.fingerprint() != before
    (tmp_path / "c1.ome.tif").unlink()
    with pytest.raises(InputError):
        open_source(tmp_path / "c0.ome.tif")


@pytest.fixture
def silenced_logging():
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


@pytest.mark.parametrize("cut", [{"tile": (16, 16)}, {"rowsperstrip": 16}], ids=str)
@pytest.mark.parametrize("codec", ["zstd", "zlib", "lzw", "packbits"])
def test_a_block_that_decodes_short_is_never_padded(tmp_path, silenced_logging, cut, codec):
    blocks = (getattr(imagecodecs, f"{codec}_encode")(b"\7" * length) for length in (256, 200))
    tifffile.imwrite(tmp_path / "in.tif", blocks, shape=(32, 16), dtype="u1", compression=codec, **cut)
    with pytest.raises(InputError, match="tile or strip 1"):
        open_source(tmp_path / "in.tif").read(Region((0, 0), (32, 16)))


def test_lost_pages_are_noticed_with_logging_silenced(write_tiff, silenced_logging):
    path = write_tiff(noise((5, 20, 18)), metadata=None)
    with tifffile.TiffFile(path) as file:
        end = file.pages[3].offset
    path.write_bytes(path.read_bytes()[:end])
    with pytest.raises(InputError, match="truncated or damaged"):
        open_source(path)


def test_a_short_tile_is_not_made_up_for_by_a_long_one(tmp_path):
    tiles = (imagecodecs.zstd_encode(bytes(length)) for length in (200, 312))
    tifffile.imwrite(tmp_path / "in.tif", tiles, shape=(16, 32), dtype="u1", tile=(16, 16), compression="zstd")
    with pytest.raises(InputError, match="tile or strip 0"):
        open_source(tmp_path / "in.tif").read(Region((0, 0), (16, 32)))


def regions(shape):
    spans = (st.lists(st.integers(0, length), min_size=2, max_size=2, unique=True).map(sorted) for length in shape)
    return st.tuples(*spans).map(lambda spans: Region(*zip(*spans, strict=True)))


@given(
    row_bytes=st.sampled_from([2**22, 2**14, 2**13]),
    dtype=st.sampled_from(["u1", "i2", "u4"]),
    compression=st.sampled_from([None, "zstd", "zlib", "lzw"]),
    predictor=st.booleans(),
    planarconfig=st.sampled_from(["contig", "separate"]),
    byteorder=st.sampled_from("<>"),
    data=st.data(),
)
def test_rows_of_tiles_read_as_tifffile_reads_them(write_tiff, row_bytes, dtype, data, **options):
    image = noise((70, 150, 3) if options["planarconfig"] == "contig" else (3, 70, 150), dtype)
    options["predictor"] &= options["compression"] is not None
    path = write_tiff(image, tile=(16, 16), photometric="rgb", **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tilepipe.formats.tiff.tile_rows.MOST_ROW_BYTES", row_bytes)
        source = open_source(path)
        patch.setattr(os, "pread", lambda *arguments: pytest.fail("a tile was read by itself"))
        for region in Region.whole(image.shape), *data.draw(st.lists(regions(image.shape), min_size=1, max_size=5)):
            assert_same_bits(source.read(region), tifffile.imread(path)[region.slices])
