"""Our own chunks and shards, as other programs read them."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import tensorstore
import zarr
from hypothesis import given
from hypothesis import strategies as st

from tests import oracle
from tests.helpers import TYPES, files_in, noise
from tilepipe import RunError
from tilepipe.checkpoint.store_entries import first_addition
from tilepipe.compression import parse_codec
from tilepipe.formats.layouts.chunk_files import write_chunks
from tilepipe.formats.layouts.encoding import HOST_ENCODER, EncodedChunks
from tilepipe.formats.layouts.levels import Level
from tilepipe.formats.layouts.read_back import read_back
from tilepipe.formats.layouts.stored_array import StoredArray
from tilepipe.geometry.regions import Region

CODECS = ["blosc-zstd", "blosc-lz4", "zstd", "gzip", "none"]
KINDS = {"v2": (2, False), "v3": (3, False), "shards": (3, True)}


def array_for(image, tile, chunk, kind="shards", codec="blosc-zstd", fill=0):
    names = tuple("czyx"[-image.ndim :])
    return StoredArray("", image.shape, tile, chunk, image.dtype, names, fill, *KINDS[kind], parse_codec(codec))


def write(folder, array, image):
    for tile in array.tiles:
        Level(0, (array,)).write(folder, tile, [image[tile.slices]])
    for name, document in array.documents({}).items():
        (folder / name).write_text(json.dumps(document))


def opened_by_tensorstore(folder, array):
    spec = {"driver": "zarr3" if array.zarr_format == 3 else "zarr", "kvstore": f"file://{folder}/"}
    return tensorstore.open(spec).result()


@pytest.mark.parametrize("kind", KINDS)
@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(2, 4), st.integers(1, 3)), min_size=2, max_size=3),
    st.sampled_from(TYPES),
    st.sampled_from(CODECS),
    st.sampled_from([0, 1, None]),
)
def test_all_readers_find_the_same_pixels(tmp_path_factory, kind, axes, dtype, codec, fill):
    shape, chunk, tile = zip(*((length, side, side * count) for length, side, count in axes), strict=True)
    folder, image = tmp_path_factory.mktemp("array"), noise(shape, dtype)
    image[:4, 2:] = fill or 0
    array = array_for(image, tile, chunk, kind, codec, fill if kind == "v2" else fill or 0)
    write(folder, array, noise(shape, dtype, 1))
    write(folder, array, image)
    oracle.assert_same_bits(zarr.open_array(folder, mode="r")[...], image)
    oracle.assert_same_bits(opened_by_tensorstore(folder, array).read().result(), image)
    part = Region(tuple(length // 3 for length in shape), shape)
    oracle.assert_same_bits(read_back(folder, array, part), image[part.slices])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("codec", CODECS)
def test_files_and_sizes_are_tensorstores_and_its_files_can_be_read_back(tmp_path_factory, kind, codec):
    image = 1000 + noise((700, 600)) % 9
    image[:256] = image[256:512, :128] = 0
    array = array_for(image, (256, 512), (128, 128), kind, codec)
    ours, theirs = tmp_path_factory.mktemp("ours"), tmp_path_factory.mktemp("theirs")
    write(ours, array, image)
    write(theirs, array, 0 * image)
    opened_by_tensorstore(theirs, array).write(image).result()
    sizes = [{name: len(content) for name, content in files_in(each).items()} for each in (ours, theirs)]
    assert sizes[0] == pytest.approx(sizes[1], rel=0.1 if codec == "gzip" else 0.02)
    oracle.assert_same_bits(read_back(theirs, array, Region.whole(image.shape)), image)


def test_without_a_fill_value_every_chunk_is_stored(tmp_path):
    image = np.zeros((8, 9), "u2")
    write(tmp_path, array_for(image, (8, 8), (4, 4), "v2", fill=None), image)
    assert len(list(tmp_path.glob("*/*"))) == 6


def test_chunks_may_lie_anywhere_in_the_encoders_buffer_and_writes_may_be_short(tmp_path, monkeypatch):
    image, own = noise((80, 80)), os.writev
    array, tile = array_for(image, (80, 80), (2, 2), codec="none"), Region.whole(image.shape)
    data, starts, lengths = HOST_ENCODER.encode(array, image)
    scattered = EncodedChunks(data.reshape(-1, 8)[::-1].ravel(), starts[::-1], lengths)
    for writev in own, lambda descriptor, pieces: os.write(descriptor, b"".join(pieces)[:1001]):
        monkeypatch.setattr(os, "writev", writev)
        write_chunks(tmp_path, array, tile, scattered)
        assert (tmp_path / "c/0/0").read_bytes()[: image.nbytes] == data.tobytes()
        oracle.assert_same_bits(read_back(tmp_path, array, tile), image)


def test_a_file_is_synced_before_it_has_its_name_and_its_folders_after(tmp_path, monkeypatch):
    image, synced, additions = noise((4, 4)), [], []
    array = array_for(image, (4, 4), (2, 2))
    write(tmp_path, array, 0 * image)

    def fsync(descriptor):
        synced.append((os.fstat(descriptor).st_ino, (tmp_path / "c/0/0").exists()))
        additions.append(first_addition(tmp_path, None))

    monkeypatch.setattr(os, "fsync", fsync)
    write(tmp_path, array, image)
    assert sorted(synced) == sorted(
        ((tmp_path / name).stat().st_ino, name != "c/0/0") for name in ("", "c", "c/0", "c/0/0")
    )
    assert not any(additions), "a temporary file passes for someone else's"


@pytest.mark.parametrize("kind", ["v2", "shards"])
@pytest.mark.parametrize("codec", CODECS)
def test_a_file_of_another_length_cannot_be_read_back(tmp_path, kind, codec):
    image = noise((16, 16)) % 5
    array, tile = array_for(image, (16, 16), (16, 16), kind, codec), Region.whole(image.shape)
    write(tmp_path, array, image)
    whole = (path := tmp_path / array.keys(tile)[0]).read_bytes()
    for content in b"", whole[:5], whole[:20], whole[:-9], b"\1" * 2000:
        path.write_bytes(content)
        with pytest.raises(RunError, match="cannot read back"):
            read_back(tmp_path, array, tile)


@pytest.mark.slow
def test_a_job_from_a_tiff_does_without_tensorstore(small_tiff, tmp_path):
    code = (
        "import sys, tilepipe\n"
        "tilepipe.process(*sys.argv[1:], {'filter': 'median', 'size': 3}, backend='cpu', pyramid=True, tile=25)\n"
        "sys.exit('tensorstore' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, small_tiff, tmp_path / "out.zarr"], check=True)
