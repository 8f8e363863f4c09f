from functools import cache

import imagecodecs
import numcodecs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

import tilepipe
from tests.codecs.host_build import HostRunner
from tilepipe.backends.cuda.codecs.encoders import can_encode, encode_chunks, encoder_bytes, encoder_kernel
from tilepipe.compression import parse_codec

BLOSC = numcodecs.Blosc("zstd", 1, numcodecs.Blosc.SHUFFLE)
DECODERS = {
    "zstd": [imagecodecs.zstd_decode, numcodecs.Zstd().decode],
    "blosc-zstd": [imagecodecs.blosc_decode, BLOSC.decode],
    "none": [bytes],
}
COMPRESSED = "zstd", "blosc-zstd"


def _skewed(random, size, row):
    """Halving shares make a Huffman tree deeper than the format allows."""
    return random.permutation(256)[(random.geometric(random.uniform(0.02, 0.6), size) - 1) % 256]


def _runs(random, size, row):
    lengths = random.geometric(2 ** -random.uniform(0, 13), size)
    lengths = lengths[: np.searchsorted(lengths.cumsum(), size) + 1]
    return random.integers(0, 2 ** random.integers(1, 33), len(lengths)).repeat(lengths)[:size]


def _drifting(random, size, row):
    """Each row is the one above, moved sideways and with a few changes."""
    rows = [random.integers(0, 256, max(row, size // 200))]
    changes = 2 ** -random.uniform(1, 10)
    while len(rows) * len(rows[0]) < size:
        rows.append(np.roll(rows[-1], random.integers(-2, 3)) + (random.random(len(rows[0])) < changes))
    return np.concatenate(rows)[:size]


def _recurring(random, size, row):
    """Short phrases from a small stock."""
    stock = random.integers(0, 2**32, (int(2 ** random.uniform(0, 12)), random.integers(1, 5)))
    return stock[random.integers(0, len(stock), size)].reshape(-1)[:size]


def _patched(random, size, row):
    ends = np.sort(random.integers(0, size + 1, 4))
    kinds = random.choice([each for each in CONTENTS.values() if each is not _patched], 5)
    lengths = np.diff([0, *ends, size])
    return np.concatenate([kind(random, length + 1, row)[1:] for kind, length in zip(kinds, lengths, strict=True)])


CONTENTS = {
    "random": lambda random, size, row: random.integers(-(2**63), 2**63, size),
    "constant": lambda random, size, row: np.full(size, random.integers(0, 2 ** random.integers(0, 33))),
    "two-valued": lambda random, size, row: random.integers(0, 999, 2)[
        1 * (random.random(size) < random.random() ** 4)
    ],
    "even": lambda random, size, row: random.integers(0, random.integers(1, 257), size),
    "periodic": lambda random, size, row: np.resize(
        random.integers(0, 2**16, random.choice([2, 3, row, row + 1])), size
    ),
    "skewed": _skewed,
    "runs": _runs,
    "drifting": _drifting,
    "recurring": _recurring,
    "patched": _patched,
}


def made_chunks(kinds, chunk_bytes, itemsize, row, seed):
    random, size = np.random.default_rng(seed), -(-chunk_bytes // itemsize)
    return np.stack(
        [CONTENTS[kind](random, size, row).astype(f"<u{itemsize}").view("u1")[:chunk_bytes] for kind in kinds]
    )


def checked_encoding(runner, chunks, name, itemsize, row_bytes):
    encoded, lengths = encode_chunks(runner, runner.upload(chunks), parse_codec(name), itemsize, row_bytes)
    assert lengths.dtype == np.int64 and lengths.shape == (len(chunks),) and lengths.sum() == len(encoded)
    assert lengths.max() <= chunks.shape[1] + 16 + (name == "zstd") * chunks.shape[1] // 5000
    frames = [each.tobytes() for each in np.split(encoded, lengths.cumsum()[:-1])]
    for decode in DECODERS[name]:
        decoded = [bytes(decode(frame)) for frame in frames]
        assert set(map(len, decoded)) == {chunks.shape[1]}
        assert np.array_equal(np.frombuffer(b"".join(decoded), "u1"), chunks.reshape(-1))
    return frames


@settings(max_examples=max(100, settings().max_examples))
@given(
    kinds=st.lists(st.sampled_from(list(CONTENTS)), min_size=1, max_size=4),
    chunk_bytes=st.integers(1, 300) | st.integers(1, 100_000) | st.sampled_from([2**15 - 1, 2**15, 2**15 + 1, 2**17]),
    name=st.sampled_from(COMPRESSED),
    itemsize=st.sampled_from([1, 2, 4, 8]),
    row=st.integers(1, 600),
    seed=st.integers(0, 2**32),
)
def test_any_reader_decodes_the_chunks_and_every_runner_makes_the_same(
    runner, kinds, chunk_bytes, name, itemsize, row, seed
):
    arguments = made_chunks(kinds, chunk_bytes, itemsize, row, seed), name, itemsize, row * itemsize
    assert checked_encoding(runner, *arguments) == checked_encoding(HostRunner(), *arguments)


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize(("count", "chunk_bytes"), [(20_000, 1), (900, 250), (10, 70_001)])
def test_many_chunks_of_every_kind(runner, name, count, chunk_bytes):
    chunks = np.resize(made_chunks(CONTENTS, chunk_bytes, 2, 50, 0), (count, chunk_bytes))
    checked_encoding(runner, chunks, name, 2, 100)


@pytest.mark.parametrize("row_bytes", [2**23, 2**23 + 1])
def test_matches_stay_within_the_window(runner, row_bytes):
    row = np.zeros(row_bytes, "u1")
    row[:50_000] = np.random.default_rng(0).integers(0, 256, 50_000)
    (frame,) = checked_encoding(runner, np.resize(row, (1, row_bytes + 50_000)), "zstd", 1, row_bytes)
    assert (len(frame) < 60_000) == (row_bytes == 2**23)


def test_weights_that_are_all_alike_can_be_described(runner):
    """192 codes of eight bits and then one of two, whose weight the format leaves out."""
    chunk = np.random.default_rng(0).permutation(np.arange(256 * 8) % 256).clip(0, 192).astype("u1")
    (frame,) = checked_encoding(runner, chunk[None], "zstd", 1, 64)
    assert len(frame) < 0.85 * len(chunk)


@cache
def image(kind, dtype):
    random = np.random.default_rng(0)
    y, x = np.mgrid[:512, :512].astype("f4")
    if kind == "labels":
        centres = random.uniform(0, 512, (100, 2)).astype("f4")
        nearest = np.argmin([(y - row) ** 2 + (x - column) ** 2 for row, column in centres], axis=0)
        return random.integers(0, 256 if dtype == "uint8" else 60_000, 100)[nearest].astype(dtype)
    if kind == "specks":
        return (100 + (random.random(y.shape) < 0.01)).astype(dtype)
    if kind == 3:
        return ndimage.median_filter(image("noisy", dtype), 3)
    if kind == 51:  # all through one kernel, which is slow to compile
        return tilepipe.median_filter(image("noisy", dtype).astype("f4"), 51).astype(dtype)
    spots = (np.sin(y / 37 + np.sin(x / 90)) * np.sin(x / 29)) ** 4
    height, noise = {"uint8": (200, 2), "uint16": (1800, 8), "float32": (30, 0.05)}[dtype]
    return (height * (0.1 + spots) + random.normal(0, noise, y.shape)).astype(dtype)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
@pytest.mark.parametrize("kind", ["noisy", 3, 51, "labels", "specks"])
def test_chunks_are_hardly_larger_than_the_hosts(runner, kind, dtype):
    for side in 512, 256:
        chunks = image(kind, dtype).reshape(-1, side, 512 // side, side).swapaxes(1, 2).reshape(-1, side * side)
        for name, host in ("blosc-zstd", BLOSC), ("zstd", numcodecs.Zstd(1)):
            frames = checked_encoding(runner, chunks.view("u1"), name, chunks.itemsize, side * chunks.itemsize)
            assert sum(map(len, frames)) <= 1.05 * sum(len(host.encode(chunk)) for chunk in chunks), (side, name)


def test_floats_that_recur_far_apart_are_found(runner):
    """As in terrain that was measured to the centimetre."""
    chunk = (image("noisy", "float32")[:256] + 250).round(2).reshape(1, -1)
    (frame,) = checked_encoding(runner, chunk.view("u1"), "zstd", 4, 2048)
    assert len(frame) <= 1.05 * len(numcodecs.Zstd(1).encode(chunk))


class Counting(HostRunner):
    allocated = 0

    def empty(self, shape, dtype=np.uint8):
        return self.upload(super().empty(shape, dtype))

    def upload(self, array):
        self.allocated += array.nbytes
        return array

    def host_bytes(self, size):
        return np.empty(size, "u1")


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize("chunk_bytes", [1, 4104, 20_000, 2**15 + 8, 2**19])
def test_the_projected_memory_holds_what_is_allocated(name, chunk_bytes):
    projected = encoder_bytes(parse_codec(name), 20, chunk_bytes)
    assert projected <= 20 * (2.05 * chunk_bytes + 300)
    for itemsize in 1, 2, 4, 8:
        runner = Counting()
        encode_chunks(runner, np.zeros((20, chunk_bytes), "u1"), parse_codec(name), itemsize, 8)
        assert runner.allocated <= projected


def test_other_codecs_and_higher_levels_are_left_to_the_host():
    names = (
        "blosc-zstd",
        "zstd:1",
        "none",
        "deflate",
        "zstd:2",
        "blosc-zstd:5",
        "blosc-lz4",
        "gzip:1",
        "deflate:2",
        "lzw",
    )
    assert [can_encode(parse_codec(name), 1000) for name in names] == [True] * 4 + [False] * 6
    assert not can_encode(parse_codec("blosc-zstd"), 2**30)
    with pytest.raises(ValueError, match="cannot encode chunks of 4 bytes as gzip"):
        encode_chunks(HostRunner(), np.zeros((1, 4), "u1"), parse_codec("gzip"), 1, 4)


@pytest.mark.parametrize("hashing", [False, True])
def test_it_compiles(assert_compiles, hashing):
    assert_compiles(encoder_kernel("compress", hashing))
