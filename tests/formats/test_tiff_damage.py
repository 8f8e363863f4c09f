"""Byte counts that are lost, streams that end early, absurd claims, and files of very many pages."""

import logging
import sys
import threading

import numpy as np
import pytest
import tifffile

import tilepipe
from tests.formats.readers import gdal_open, write_geotiff
from tests.formats.tiff_files import whole
from tests.helpers import noise
from tests.oracle import assert_same_bits
from tilepipe import InputError
from tilepipe.formats.inputs import open_source
from tilepipe.formats.tiff import series
from tilepipe.formats.tiff.directories import Directories

PIECES = {"one strip": {}, "strips": {"rowsperstrip": 7}, "tiles": {"tile": (16, 16)}}


def count_tag(page):
    return page.tags["TileByteCounts" if page.is_tiled else "StripByteCounts"]


@pytest.mark.parametrize("loss", ["absent", "all zero", "one zero"])
@pytest.mark.parametrize("codec", [None, "zlib", "lzw"])
@pytest.mark.parametrize("pieces", PIECES)
@pytest.mark.parametrize("shape", [(24, 40), (5, 24, 40)], ids=str)
def test_lost_byte_counts_never_give_zeros(write_tiff, shape, pieces, codec, loss):
    path = write_tiff(noise(shape), metadata=None, compression=codec, **PIECES[pieces])
    with tifffile.TiffFile(path, mode="r+") as file:
        for page in list(file.pages):
            counts = page.databytecounts
            count_tag(page).overwrite([0, *(counts[1:] if loss == "one zero" else [0] * len(counts[1:]))])
            if loss == "absent":
                file.filehandle.seek(count_tag(page).offset)
                file.filehandle.write((65000).to_bytes(2, "little"))
    assert_same_bits(whole(open_source(path)), noise(shape))


def test_a_byte_count_without_an_offset_is_refused(write_tiff):
    with tifffile.TiffFile(path := write_tiff(noise((24, 40)), tile=(16, 16)), mode="r+") as file:
        file.pages[0].tags["TileOffsets"].overwrite([*file.pages[0].dataoffsets[:-1], 0])
    with pytest.raises(InputError, match="no offset"):
        open_source(path)


def by_tifffile(codec, **arguments):
    options = {"compression": codec, "compressionargs": arguments, "tile": (64, 64)}
    return lambda path, image: tifffile.imwrite(path, np.moveaxis(image, 0, -1), photometric="rgb", **options)


def by_gdal(codec, **options):
    def write(path, image):
        bands = image[:1] // 128 if "nbits" in options else image
        write_geotiff(path, bands, compress=codec, tiled=True, blockxsize=64, blockysize=64, **options)

    return write


CODECS = {
    **{codec: by_tifffile(codec) for codec in ("jpeg", "png", "zlib", "lzw", "lzma", "zstd", "packbits")},
    **{f"lossless {codec}": by_tifffile(codec) for codec in ("jpeg2000", "jpegxl", "jpegxr", "webp")},
    "jpeg2000": by_tifffile("jpeg2000", level=40, reversible=False),
    "jpegxl": by_tifffile("jpegxl", level=80),
    "jpegxr": by_tifffile("jpegxr", level=0.8),
    "webp": by_tifffile("webp", level=80, lossless=False),
    "jpeg bands": by_gdal("jpeg", photometric="minisblack"),
    "lerc": by_gdal("lerc", max_z_error=2),
    **{codec: by_gdal(codec, nbits=1) for codec in ("ccittrle", "ccittfax3", "ccittfax4")},
}


@pytest.mark.parametrize("damage", ["cut", "zeroed"])
@pytest.mark.parametrize("codec", CODECS)
def test_a_tile_that_ends_early_is_an_error(tmp_path, codec, damage):
    CODECS[codec](path := tmp_path / "in.tif", noise((3, 64, 128), "u1"))
    with tifffile.TiffFile(path) as file:
        offset, (first, length) = file.pages[0].dataoffsets[1], file.pages[0].databytecounts
    sound = path.read_bytes()
    for kept in length // 3, length * 2 // 3:
        path = tmp_path / f"{kept}.tif"
        path.write_bytes(sound)
        with tifffile.TiffFile(path, mode="r+") as file:
            if damage == "cut":
                count_tag(file.pages[0]).overwrite([first, kept])
            else:
                file.filehandle.seek(offset + kept)
                file.filehandle.write(bytes(length - kept))
        with pytest.raises(InputError, match="truncated or damaged"):
            whole(open_source(path))


@pytest.mark.parametrize("content", ["noise", "black", "white", "noise, then black"])
@pytest.mark.parametrize("codec", CODECS)
def test_a_sound_tile_is_not_taken_to_end_early(tmp_path, codec, content):
    image = noise((3, 70, 100), "u1")
    image[:, {"noise": 70, "noise, then black": 40}.get(content, 0) :] = 255 * (content == "white")
    CODECS[codec](path := tmp_path / "in.tif", image)
    if codec.startswith(("jpeg bands", "lerc", "ccitt")):
        with gdal_open(path) as given:
            expected = np.moveaxis(given.read(), 0, -1).squeeze()
    else:
        expected = tifffile.imread(path)
    np.testing.assert_array_equal(whole(open_source(path)), expected)


@pytest.mark.parametrize("codec", [None, "zlib", "jpeg"])
@pytest.mark.parametrize("side", [2**16, 2**31])
def test_an_absurd_tile_is_refused_on_opening(write_tiff, codec, side):
    with tifffile.TiffFile(
        path := write_tiff(noise((16, 16), "u1"), tile=(16, 16), compression=codec), mode="r+"
    ) as file:
        for tag in "TileWidth", "TileLength":
            file.pages[0].tags[tag].overwrite(side)
    with pytest.raises(InputError, match=f"claims {side**2:,} bytes"):
        open_source(path)


def write_pages(path, count, writer):
    planes = np.zeros((count, 8, 8), "u1")
    if writer in ("plain", "ome", "imagej"):
        tifffile.imwrite(path, planes, **{"metadata": None} if writer == "plain" else {writer: True})
        return path
    with tifffile.TiffWriter(path) as file:
        for number, plane in enumerate(planes):
            if writer == "loop":
                file.write(plane)
            else:
                file.write(np.zeros((8, 8 + number), "u1"), metadata=None if writer == "plain, all unlike" else {})
    return path


def calls_to_open(path, **options):
    calls = []
    sys.setprofile(lambda *_: calls.append(None))
    try:
        open_source(path, **options)
    finally:
        sys.setprofile(None)
    return len(calls)


@pytest.mark.parametrize("writer", ["plain", "ome", "imagej", "loop", "plain, all unlike", "loop, all unlike"])
def test_the_work_of_opening_is_in_proportion_to_the_pages(tmp_path, writer):
    options = {"series": 0} if "unlike" in writer else {}
    _, few, more, most = (
        calls_to_open(write_pages(tmp_path / f"{count}.tif", count, writer), **options) for count in (5, 120, 240, 360)
    )
    assert 0 < most - more < 1.02 * (more - few)


def test_a_slow_opening_reports_progress(write_tiff, monkeypatch, caplog):
    def walk_and_wait(directories):
        walk(directories)
        monkeypatch.setattr(caplog.handler, "emit", lambda record: (lines.append(record.getMessage()), is_said.set()))
        assert is_said.wait(30)

    path, walk, lines, is_said = write_tiff(noise((5, 8, 9))), Directories.walk, [], threading.Event()
    with caplog.at_level(logging.INFO, "tilepipe"):
        open_source(path)
        assert not caplog.messages
        monkeypatch.setattr(series, "_PROGRESS_SECONDS", 0.01)
        monkeypatch.setattr(Directories, "walk", walk_and_wait)
        open_source(path)
    assert lines[-1] == f"opening {path}: 5 pages so far"


def test_tifffile_logs_as_ever_for_other_threads_and_afterwards(write_tiff, monkeypatch, caplog):
    def walk_beside_another(directories):
        thread = threading.Thread(target=lambda: tifffile.tifffile.logger().error("corrupted elsewhere"))
        thread.start()
        thread.join()
        walk(directories)

    walk = Directories.walk
    monkeypatch.setattr(Directories, "walk", walk_beside_another)
    open_source(write_tiff(noise((8, 9))))
    assert caplog.messages == ["corrupted elsewhere"]
    assert tifffile.tifffile.logger is tifffile.logger


@pytest.mark.parametrize("options", [{"tile": (16, 16)}, {"rowsperstrip": 16}], ids=["tiles", "strips"])
def test_lzw_needs_no_code_for_its_end(tmp_path, options):
    """Some writers leave it out. Here the last code spans three bytes."""
    codes = [256, 255, 258, *[255] * 253]
    bits = "".join(f"{code:0{9 + (place > 254)}b}" for place, code in enumerate(codes))
    stream = int(bits + "0" * (-len(bits) % 8), 2).to_bytes(-(-len(bits) // 8))
    tifffile.imwrite(tmp_path / "in.tif", iter([stream] * 2), shape=(32, 16), dtype="u1", compression="lzw", **options)
    np.testing.assert_array_equal(tilepipe.open(tmp_path / "in.tif"), np.full((32, 16), 255))
