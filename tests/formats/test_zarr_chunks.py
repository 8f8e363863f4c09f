"""Where a Zarr store's pixels are, and how they are decoded."""

import json
import os
import pickle
import shutil
import subprocess
import sys
import warnings
import zipfile

import imagecodecs
import numpy as np
import pytest
import zarr

import tilepipe
from tests import oracle
from tests.formats.readers import xarray_data
from tests.formats.stores import CORNER, edit_json, pixels_of, write_dataset, zip_up
from tests.helpers import median, noise, read_zarr
from tests.oracle import assert_same_bits
from tilepipe import InputError, RequestError
from tilepipe.formats.inputs import open_source
from tilepipe.formats.zarr.source import open_array
from tilepipe.geometry.regions import Region

IMAGE = noise((2, 20, 30))
NAMINGS = [(name, separator) for name in ("default", "v2") for separator in "/."]


def encoding(name, separator):
    return {"name": name, "configuration": {"separator": separator}}


@pytest.mark.parametrize("stated", NAMINGS, ids=str)
@pytest.mark.parametrize("real", NAMINGS, ids=str)
def test_chunks_of_v3_are_found_under_their_real_names(tmp_path, real, stated):
    zarr.create_array(tmp_path / "in.zarr", data=IMAGE, chunks=(1, 8, 16), chunk_key_encoding=encoding(*real))
    edit_json(tmp_path / "in.zarr/zarr.json", chunk_key_encoding=encoding(*stated))
    source = open_source(tmp_path / "in.zarr")
    assert_same_bits(pixels_of(source), IMAGE)
    assert source.reading == 1 + (real != stated)


@pytest.mark.parametrize("stated", ["/", ".", None])
@pytest.mark.parametrize("real", ["/", "."])
def test_chunks_of_v2_are_found_under_their_real_names(tmp_path, real, stated):
    path, image = tmp_path / "in.zarr", IMAGE.copy()
    image[:, :8] = 0  # so the first chunks are not stored
    zarr.create_array(path, data=image, chunks=(1, 8, 16), zarr_format=2, chunk_key_encoding=encoding("v2", real))
    edit_json(path / ".zarray", dimension_separator=stated)
    for each in path, zip_up(path, tmp_path / "in.zip"):
        assert_same_bits(pixels_of(open_source(each)), image)
    # `verify` must find what other programs would.
    assert pixels_of(open_array(path)).any() == (real == (stated or "."))


def test_both_kinds_of_chunks_at_once(tmp_path):
    path = tmp_path / "in.zarr"
    zarr.create_array(path, data=IMAGE[0], chunks=(10, 30), zarr_format=2)
    (path / "1").mkdir()
    shutil.copy(path / "0.0", path / "1/0")
    assert_same_bits(pixels_of(open_source(path)), IMAGE[0])
    (path / "1.0").unlink()
    with pytest.raises(InputError, match="separator is unclear"):
        open_source(path)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("top", ["", "scan.zarr/", "./", "export\\scan.zarr\\"])
@pytest.mark.parametrize("options", [{"zarr_format": 2}, {"shards": (1, 16, 32)}], ids=str)
def test_zipped_arrays(tmp_path, options, top, compression):
    zarr.create_array(tmp_path / "in.zarr", data=IMAGE, chunks=(1, 8, 8), **options)
    path = zip_up(tmp_path / "in.zarr", tmp_path / "in.zarr.zip", top, compression)
    with zipfile.ZipFile(path, "a") as file:
        file.writestr("__MACOSX/._scan.zarr", b"")
    source, region = pickle.loads(pickle.dumps(open_source(path))), Region((1, 3, 9), (2, 19, 17))
    assert_same_bits(pixels_of(source), IMAGE)
    assert_same_bits(source.read(region), IMAGE[region.slices])
    assert (source.choice, source.pixel_files()) == ({"array": ""}, [path])
    # A deflated shard can be unpacked only whole.
    assert source.chunk_shape == ((1, 16, 30) if compression and "shards" in options else (1, 8, 8))


def test_a_zipped_ome_image_with_rewritten_files(tmp_path):
    levels = [
        {"path": name, "coordinateTransformations": [{"type": "scale", "scale": [n, n]}]}
        for n, name in ((1, "a"), (2, "b"))
    ]
    pyramid = {"axes": [{"name": name, "unit": "micrometer"} for name in "yx"], "datasets": levels}
    with warnings.catch_warnings(action="ignore"), zarr.storage.ZipStore(tmp_path / "in.ozx", mode="w") as store:
        group = zarr.create_group(store)
        group.create_array("a", data=IMAGE[0])
        group.create_array("b", data=IMAGE[0, :10, :15])[...] = IMAGE[1, :10, :15]
        group.attrs["ome"] = {"multiscales": [pyramid]}
    source = open_source(tmp_path / "in.ozx", level=1)
    assert_same_bits(pixels_of(source), IMAGE[1, :10, :15])
    assert (source.metadata.spacings[1].step, source.levels) == (2, ((20, 30), (10, 15)))


def test_a_zipped_dataset_is_filtered_until_it_changes(tmp_path, filter_to):
    write_dataset(tmp_path / "in.zarr", IMAGE[0])
    path = zip_up(tmp_path / "in.zarr", tmp_path / "in.zip", "in.zarr/", zipfile.ZIP_DEFLATED)
    data = xarray_data(filter_to(path, array="image"))
    assert_same_bits(data.values, oracle.rank_filter(IMAGE[0], (3, 3)))
    assert data.rio.transform()[:6] == CORNER
    before, status = open_source(path).fingerprint(), path.stat()
    write_dataset(tmp_path / "in.zarr", IMAGE[1])
    os.utime(zip_up(tmp_path / "in.zarr", path), ns=(status.st_atime_ns, status.st_mtime_ns))
    assert open_source(path).fingerprint() != before
    assert_same_bits(pixels_of(open_source(path)), IMAGE[1])


def test_zip_files_that_are_no_store_or_damaged(tmp_path):
    zarr.create_array(tmp_path / "in.zarr", data=IMAGE, compressors=None)
    content = zip_up(tmp_path / "in.zarr", path := tmp_path / "in.zip").read_bytes()
    path.write_bytes(content.replace(IMAGE.tobytes()[:8], bytes(8)))
    with pytest.raises(InputError, match="may be damaged"):
        pixels_of(open_source(path))
    path.write_bytes(content[: len(content) // 2])
    with pytest.raises(InputError, match="cut short"):
        open_source(path)
    with pytest.raises(InputError, match="no Zarr store"):
        open_source(zip_up(tmp_path / "in.zarr/c", path))


def write_encoded(path, chunk, compressor, filters=None):
    """Of one chunk of 64 x 64 bytes. By hand, so that no codec is registered in this process."""
    path.mkdir(exist_ok=True)
    layout = {"zarr_format": 2, "shape": [64, 64], "chunks": [64, 64], "dtype": "|u1", "fill_value": 0, "order": "C"}
    (path / ".zarray").write_text(json.dumps({**layout, "compressor": compressor, "filters": filters}))
    (path / "0.0").write_bytes(chunk)
    return path


@pytest.mark.parametrize("codec", ["jpeg", "ljpeg", "jpeg2k", "jpegxl", "png", "lzw"])
def test_codecs_of_imagecodecs_and_chunks_that_end_early(tmp_path, codec):
    stream = bytes(getattr(imagecodecs, f"{codec}_encode")(noise((64, 64), "u1")))
    path = write_encoded(tmp_path / "in.zarr", stream, {"id": f"imagecodecs_{codec}"})
    assert pixels_of(open_source(path)).tobytes() == bytes(getattr(imagecodecs, f"{codec}_decode")(stream))
    half = stream[: len(stream) // 2]
    for damaged in half, half.ljust(len(stream), b"\0"):
        (path / "0.0").write_bytes(damaged)
        with pytest.raises(InputError, match="may be damaged"):
            pixels_of(open_source(path))


@pytest.mark.parametrize("shards", [None, (64, 64)])
def test_codecs_of_imagecodecs_in_v3(tmp_path, shards):
    codecs = pytest.importorskip("imagecodecs.zarr")
    path, options = tmp_path / "in.zarr", {"serializer": codecs.Jpeg(), "compressors": None, "shards": shards}
    written = zarr.create_array(path, data=noise((64, 64), "u1"), chunks=(32, 64), **options)
    assert_same_bits(pixels_of(open_source(path)), written[...])
    content = (path / "c/0/0").read_bytes()
    end = content.index(b"\xff\xd9") + 2
    (path / "c/0/0").write_bytes(content[: end - 200] + bytes(200) + content[end:])
    with pytest.raises(InputError, match="ends early"):
        pixels_of(open_source(path))


def test_a_worker_finds_the_codec_for_itself(tmp_path):
    image = noise((64, 64), "u1")
    source = open_source(write_encoded(tmp_path / "in.zarr", imagecodecs.png_encode(image), {"id": "imagecodecs_png"}))
    code = "import pickle, sys; s, r = pickle.load(sys.stdin.buffer); sys.stdout.buffer.write(s.read(r).tobytes())"
    task = pickle.dumps((source, Region.whole(image.shape)))
    assert subprocess.run([sys.executable, "-c", code], input=task, capture_output=True).stdout == image.tobytes()


@pytest.mark.parametrize("codecs", [({"id": "pickle"}, None), (None, [{"id": "pickle"}])], ids=str)
def test_a_pickle_is_never_loaded(tmp_path, codecs):
    class Trace:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "loaded"),)

    path = write_encoded(tmp_path / "in.zarr", pickle.dumps(Trace()), *codecs)
    for opener in open_source, open_array:
        with pytest.raises(InputError, match="pickle codec"):
            pixels_of(opener(path))
    write_dataset(tmp_path / "set.zarr", IMAGE[0])
    edit_json(tmp_path / "set.zarr/x/.zarray", compressor=codecs[0], filters=codecs[1])
    (tmp_path / "set.zarr/x/0").write_bytes(pickle.dumps(Trace()))
    with pytest.raises(InputError, match="pickle codec"):
        open_source(tmp_path / "set.zarr")
    assert not (tmp_path / "loaded").exists()


@pytest.mark.parametrize("chunks", [[0, 8], [-8, 8], [8.5, 8], [10**6, 10**6]], ids=str)
def test_absurd_chunks_are_refused_on_opening(tmp_path, chunks):
    zarr.create_array(tmp_path / "in.zarr", data=IMAGE[0], zarr_format=2)
    edit_json(tmp_path / "in.zarr/.zarray", chunks=chunks)
    with pytest.raises(InputError, match="claims chunks of"):
        tilepipe.open(tmp_path / "in.zarr")


def test_an_absurd_shard_is_refused_on_opening(tmp_path):
    zarr.create_array(tmp_path / "in.zarr", shape=(9, 9), dtype="u1", chunks=(1, 1), shards=(10**6, 10**6))
    with pytest.raises(InputError, match="in shards of"):
        tilepipe.open(tmp_path / "in.zarr")


@pytest.mark.parametrize("attributes", [{}, {"valid_min": 1}], ids=["plain", "masked"])
def test_a_chunk_larger_than_the_array_is_planned_whole(tmp_path, attributes):
    path = tmp_path / "in.zarr"
    zarr.create_array(path, shape=(2, 64, 64), chunks=(2**16, 64, 64), dtype="u2", attributes=attributes)
    assert open_source(path).decoded_chunk_bytes == 2**29
    with pytest.raises(RequestError, match="of memory"):
        tilepipe.process(path, tmp_path / "out.zarr", median(3), backend="cpu", memory_limit="1GB")


def test_a_store_whose_name_is_not_in_utf_8(tmp_path, filter_to):
    zarr.create_array(tmp_path / "in.zarr", data=IMAGE[0])
    path = (tmp_path / "in.zarr").rename(tmp_path / os.fsdecode(b"caf\xe9.zarr"))
    assert_same_bits(read_zarr(filter_to(path)), oracle.rank_filter(IMAGE[0], (3, 3)))


@pytest.mark.parametrize("name", ["a\0b", "~\0", "\ud800", "n" * 300, "n/" * 3000], ids=lambda name: ascii(name[:3]))
def test_names_that_no_file_can_have(tmp_path, name):
    good, bad = tmp_path / "in.zarr", name if name.startswith("~") else f"{tmp_path}/{name}"
    zarr.create_array(good, data=np.zeros((4, 4)))
    for call in (
        lambda: tilepipe.open(bad),
        lambda: tilepipe.open(good, array=name),
        lambda: tilepipe.process(good, bad, median(3), backend="cpu"),
        lambda: tilepipe.verify(bad),
        lambda: tilepipe.run_pipeline(bad),
    ):
        with pytest.raises((InputError, RequestError)):
            call()


@pytest.mark.parametrize(("codec", "level"), [("jpegxr", 0.8), ("webp", 80), ("avif", 80)])
def test_colour_chunks_that_end_early(tmp_path, codec, level):
    for image in np.zeros((64, 64, 3), "u1"), noise((64, 64, 3), "u1"):
        stream = bytes(getattr(imagecodecs, f"{codec}_encode")(image, level))
        path = write_encoded(tmp_path / "in.zarr", b"", {"id": f"imagecodecs_{codec}"})
        edit_json(path / ".zarray", shape=image.shape, chunks=image.shape)
        (path / "0.0").rename(path / "0.0.0").write_bytes(stream)
        assert_same_bits(pixels_of(open_source(path)), getattr(imagecodecs, f"{codec}_decode")(stream))
    half = stream[: len(stream) // 2]
    for damaged in half, half.ljust(len(stream), b"\0"):
        (path / "0.0.0").write_bytes(damaged)
        with pytest.raises(InputError, match="may be damaged"):
            pixels_of(open_source(path))
