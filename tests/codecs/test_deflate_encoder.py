"""`python -m tests.codecs.test_deflate_encoder COUNT [SEED]` tries that many more cases under the sanitizers."""

import io
import os
import subprocess
import sys
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.codecs.decoding import SANITIZERS
from tests.codecs.host_build import HostRunner
from tests.codecs.test_encoders import CONTENTS, Counting, image, made_chunks
from tests.helpers import ROOT
from tilepipe.backends.cuda.codecs.encoders import encode_chunks, encoder_bytes, encoder_kernel
from tilepipe.backends.cuda.codecs.memory import DeviceMemory
from tilepipe.backends.cuda.codecs.tile_encoder import DeviceEncoder
from tilepipe.compression import Codec, parse_codec
from tilepipe.formats.layouts.stored_array import StoredArray

DEFLATE, BLOCK_BYTES = Codec("deflate", 1), 2**15


def checked_streams(runner, chunks, itemsize=1, row_bytes=512, samples=1):
    encoded, lengths = encode_chunks(runner, runner.upload(chunks), DEFLATE, itemsize, row_bytes, samples)
    assert lengths.dtype == np.int64 and lengths.sum() == len(encoded)
    assert lengths.max() <= chunks.shape[1] + 6 + 5 * -(-chunks.shape[1] // BLOCK_BYTES)
    streams = [each.tobytes() for each in np.split(encoded, lengths.cumsum()[:-1])]
    for chunk, stream in zip(chunks, streams, strict=True):
        inflater = zlib.decompressobj()
        assert inflater.decompress(stream) == chunk.tobytes() and inflater.eof and not inflater.unused_data
        assert imagecodecs.deflate_decode(stream, out=len(chunk)) == chunk.tobytes()  # libdeflate
    return streams


def code_lengths(stream):
    """Of the first block's three codes: the header's, the literals' and lengths', and the distances'."""
    bits = iter(np.unpackbits(np.frombuffer(stream[2:400], "u1"), bitorder="little").tolist())
    take = lambda count: sum(next(bits) << place for place in range(count))  # noqa: E731
    assert take(3) >> 1 == 2
    literals, distances, listed = 257 + take(5), 1 + take(5), 4 + take(4)
    order = 16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15
    header, symbols, code, lengths = {symbol: take(3) for symbol in order[:listed]}, {}, 0, []
    for length, symbol in sorted((length, symbol) for symbol, length in header.items() if length):
        symbols[(code + 2**7) >> (7 - length)] = symbol
        code += 2 ** (7 - length)
    while len(lengths) < literals + distances:
        code = 1
        while code not in symbols:
            code = 2 * code + take(1)
        if (symbol := symbols[code]) < 16:
            lengths.append(symbol)
        else:
            lengths += (
                lengths[-1:] * (3 + take(2)) if symbol == 16 else [0] * (3 + take(3) if symbol == 17 else 11 + take(7))
            )
    return list(header.values()), lengths[:literals], lengths[literals:]


def assert_complete(stream):
    for lengths in code_lengths(stream):
        assert sum(2.0**-length for length in lengths if length) == 1


@settings(max_examples=max(60, settings().max_examples))
@given(
    kinds=st.lists(st.sampled_from(list(CONTENTS)), min_size=1, max_size=3),
    chunk_bytes=st.integers(1, 300) | st.integers(1, 100_000) | st.sampled_from([2**15 - 1, 2**15, 2**15 + 1, 2**17]),
    itemsize=st.sampled_from([1, 2, 4, 8]),
    row=st.integers(1, 600),
    samples=st.sampled_from([1, 1, 3, 5000]),
    seed=st.integers(0, 2**32),
)
def test_any_reader_inflates_the_chunks_and_every_runner_makes_the_same(
    runner, kinds, chunk_bytes, itemsize, row, samples, seed
):
    arguments = made_chunks(kinds, chunk_bytes, itemsize, row, seed), itemsize, row * itemsize, samples
    streams = checked_streams(runner, *arguments)
    assert streams == checked_streams(HostRunner(), *arguments)
    for stream in streams:
        if stream[2] & 6:  # not stored
            assert_complete(stream)


@pytest.mark.parametrize(("count", "chunk_bytes"), [(1100, 1), (2100, 256), (10, 70_001)])
def test_many_chunks_of_every_kind(runner, count, chunk_bytes):
    """More than there are teams."""
    checked_streams(runner, np.resize(made_chunks(CONTENTS, chunk_bytes, 2, 50, 0), (count, chunk_bytes)), 2, 100)


def test_a_large_chunk_of_high_bytes_has_its_checksum(runner):
    chunk = np.full((1, 2**24), 255, "u1")
    chunk[0, 10**7 : 10**7 + 10**5] = made_chunks(["random"], 10**5, 1, 1, 0)
    (stream,) = checked_streams(runner, chunk)
    assert len(stream) < 10**5 + 2**24 // 500


def test_what_cannot_be_compressed_is_stored(runner):
    (stream,) = checked_streams(runner, made_chunks(["random"], 3 * BLOCK_BYTES, 1, 1, 0))
    assert len(stream) == 2 + 3 * (5 + BLOCK_BYTES) + 4


def test_runs_of_any_length_are_split_into_matches(runner):
    """What is left after the longest matches must not be too short for one."""
    chunks = 1 * (np.arange(800) < np.arange(1, 790)[:, None])
    assert max(map(len, checked_streams(runner, chunks.astype("u1")))) < 40


@pytest.mark.parametrize("row_bytes", [2**15, 2**15 + 1])
def test_matches_stay_within_the_window(runner, row_bytes):
    (stream,) = checked_streams(runner, np.tile(made_chunks(["random"], row_bytes, 1, 1, 0), 3), 1, row_bytes)
    assert (len(stream) < 1.1 * row_bytes) == (row_bytes == 2**15)


def test_codes_are_cut_to_fifteen_bits(runner):
    """Fibonacci's counts make the deepest tree. Noise among them keeps matches away."""
    counts = [1, 2]
    while len(counts) < 12:
        counts.append(sum(counts[-2:]))
    counts += [170] * 180
    chunk = np.random.default_rng(0).permutation(np.arange(len(counts), dtype="u1").repeat(counts))
    (stream,) = checked_streams(runner, chunk[None])
    assert max(code_lengths(stream)[1]) == 15
    assert_complete(stream)


def tiles_of(runner, pixels, chunk, codec, is_differenced):
    names = tuple("yxs"[: pixels.ndim])
    array = StoredArray(
        "", pixels.shape, pixels.shape, chunk, pixels.dtype, names, None, 2, False, codec, is_differenced
    )
    data, starts, lengths = DeviceEncoder(DeviceMemory(runner)).encode(array, runner.upload(pixels))
    return [data[start : start + length].tobytes() for start, length in zip(starts, lengths, strict=True)]


@pytest.mark.parametrize("name", ["deflate", "zstd"])
@pytest.mark.parametrize(
    ("dtype", "samples", "is_differenced"),
    [("u1", (3,), True), ("i2", (), True), ("u4", (3,), True), ("i8", (), True), ("f4", (), False)],
)
def test_libtiff_reads_the_tiles(runner, name, dtype, samples, is_differenced):
    shape = (150, 200, *samples)
    pixels = np.resize(image(3, "uint16").astype("i8") - 500, shape).astype(dtype)
    tiles = tiles_of(runner, pixels, (128, 144, *samples), parse_codec(name), is_differenced)
    options = {"compression": {"deflate": "zlib"}.get(name, name), "photometric": "rgb" if samples else "minisblack"}
    file = io.BytesIO()
    tifffile.imwrite(
        file, iter(tiles), shape=shape, dtype=dtype, tile=(128, 144), predictor=1 + is_differenced, **options
    )
    assert np.array_equal(imagecodecs.tiff_decode(file.getvalue()), pixels)


@pytest.mark.parametrize("kind", ["noisy", 3, "labels"])
@pytest.mark.parametrize(
    ("dtype", "is_differenced"),
    [("uint8", False), ("uint8", True), ("uint16", False), ("uint16", True), ("float32", False)],
)
def test_tiles_are_hardly_larger_than_the_hosts(runner, kind, dtype, is_differenced):
    pixels = image(kind, dtype)
    plain = np.diff(pixels, prepend=pixels.dtype.type(0)) if is_differenced else pixels
    for name in "deflate", "zstd":
        (tile,) = tiles_of(runner, pixels, pixels.shape, parse_codec(name), is_differenced)
        assert getattr(imagecodecs, f"{name}_decode")(tile) == plain.tobytes()
        assert len(tile) <= 1.05 * len(getattr(imagecodecs, f"{name}_encode")(plain, level=1)), name


@pytest.mark.parametrize(("count", "chunk_bytes"), [(20, 1), (1500, 256), (5, 20_000), (3, 2**15 + 8), (2, 2**19)])
def test_the_projected_memory_is_what_is_allocated(count, chunk_bytes):
    runner = Counting()
    encode_chunks(runner, np.zeros((count, chunk_bytes), "u1"), DEFLATE, 2, 8)
    assert 0 <= encoder_bytes(DEFLATE, count, chunk_bytes) - runner.allocated <= 4096


def test_the_parsers_memory_does_not_grow_with_the_tile():
    assert encoder_bytes(DEFLATE, 2048, 2**19) <= 2.01 * 2**30 + 2**26


@pytest.mark.slow
def test_no_access_is_out_of_bounds_or_undefined():
    assert "tried 30" in under_sanitizers(30, 0)


def under_sanitizers(count, seed):
    """In a Python of its own, whose arrays the address sanitizer allocates."""
    asked = subprocess.run(["c++", "-print-file-name=libasan.so"], capture_output=True, text=True, check=True)
    HostRunner(*SANITIZERS).library(
        encoder_kernel("compress", False, is_deflate=True)
    )  # the compiler needs no watching
    environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0", "LD_PRELOAD": asked.stdout.strip()}
    command = [sys.executable, "-c", f"import {__spec__.name} as tests; tests.try_random_chunks({count}, {seed})"]
    ran = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, env=environment)
    assert ran.returncode == 0, ran.stderr[:3000]
    return ran.stdout


def try_random_chunks(count, seed):
    random = np.random.default_rng(seed)
    for _ in range(count):
        chunk_bytes = int(random.choice([2 ** random.uniform(0, 17), 256 * random.integers(1, 200), BLOCK_BYTES]))
        itemsize, row = 2 ** int(random.integers(4)), int(2 ** random.uniform(0, 14))
        kinds = random.choice(list(CONTENTS), random.integers(1, 3))
        chunks = made_chunks(kinds, chunk_bytes, itemsize, row, random.integers(2**32))
        checked_streams(HostRunner(*SANITIZERS), chunks, itemsize, row * itemsize, int(random.integers(1, 5)))
    print("tried", count)


if __name__ == "__main__":
    print(under_sanitizers(int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 1))
