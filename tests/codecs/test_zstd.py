import ctypes
import ctypes.util
import io
from functools import cache
from types import SimpleNamespace

import imagecodecs
import numcodecs
import numpy as np
import pytest
import tensorstore
import tifffile

from tests.codecs.decoding import decoded_by
from tests.codecs.fuzz import KINDS, Format, assert_agrees, content, trials
from tilepipe.backends.cuda.codecs.decoders import decoder_kernel
from tilepipe.formats.tiff.stream_ends import early_end_test

MAGIC = b"\x28\xb5\x2f\xfd"
RAW, RUN, COMPRESSED, TREELESS = range(4)


def prose(random, size):
    words = [random.integers(97, 123, length, "u1").tobytes() for length in random.integers(1, 12, 500)]
    return b" ".join(words[each % 500] for each in random.zipf(1.3, size // 2 + 1))[:size].ljust(size)


def contents(seed, size):
    random = np.random.default_rng(seed)
    return [*(content(random, kind, size) for kind in KINDS), prose(random, size)]


@cache
def libzstd():
    """The system's, if it has one, for the settings that no Python package offers."""
    if name := ctypes.util.find_library("zstd"):
        library = ctypes.CDLL(name)
        library.ZSTD_createCCtx.restype = library.ZSTD_compressStream2.restype = ctypes.c_ssize_t
        return library, ctypes.c_void_p(library.ZSTD_createCCtx())
    return None


class Buffer(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_char_p), ("size", ctypes.c_size_t), ("position", ctypes.c_size_t))


def streamed(random, data):
    """With no content size, and flushed into many blocks that share tables."""
    library, context = libzstd()
    level, window_log, hash_log, chain_log, least_match, checksum = 100, 101, 102, 103, 105, 201
    settings = {level: random.integers(-3, 23), window_log: random.integers(10, 20), hash_log: 14, chain_log: 14}
    for name, value in (settings | {least_match: random.integers(3, 6), checksum: random.random() < 0.2}).items():
        library.ZSTD_CCtx_setParameter(context, name, int(value))
    room = bytes(2 * len(data) + 1000)
    source, target = Buffer(data), Buffer(room, len(room))
    for end in [*sorted(random.integers(len(data) + 1, size=random.integers(1, 12))), len(data)]:
        source.size, flush, finish = end, 1, 2
        assert library.ZSTD_compressStream2(context, ctypes.byref(target), ctypes.byref(source), flush) == 0
    assert library.ZSTD_compressStream2(context, ctypes.byref(target), ctypes.byref(source), finish) == 0
    return room[: target.position]


def encoded(random, data):
    level, encoder = int(random.integers(-5, 23)), random.integers(4)
    if encoder > 1 and libzstd():
        return streamed(random, data)
    if encoder:
        return numcodecs.Zstd(level, checksum=random.random() < 0.3).encode(data)
    return imagecodecs.zstd_encode(data, level)


def by_tensorstore(data, codec, dtype="uint8"):
    values = np.frombuffer(data, dtype)
    metadata = {"codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, codec]}
    metadata["chunk_grid"] = {"name": "regular", "configuration": {"chunk_shape": values.shape}}
    specification = {"driver": "zarr3", "kvstore": "memory://", "metadata": metadata}
    specification["store_data_equal_to_fill_value"] = True
    array = tensorstore.open(specification, create=True, shape=values.shape, dtype=values.dtype).result()
    array[...] = values
    return array.kvstore["c/0"]


def reference(stream, size):
    """The two bring different releases of libzstd."""
    data = imagecodecs.zstd_decode(stream, out=size)
    assert numcodecs.Zstd().decode(stream) == data
    return data


FUZZED = {"zstd": Format(encoded, reference)}


def assert_decodes(runner, codec, pairs):
    results = decoded_by(runner, codec, [(bytes(stream), len(data)) for stream, data in pairs])
    assert [number for number, (_, data) in enumerate(pairs) if results[number] != data] == []


def test_every_level(runner):
    levels = [-7, -1, *range(1, 23)]
    pairs = [(imagecodecs.zstd_encode(data, level), data) for level in levels for data in contents(level + 7, 9001)]
    assert_decodes(runner, "zstd", pairs)


def test_chunks_of_several_blocks(runner):
    large = [*contents(0, 2**19), b"".join(contents(1, 50_000))]
    pairs = [(imagecodecs.zstd_encode(data, 1), data) for data in large]
    pairs += [(numcodecs.Zstd(5, checksum=True).encode(data[:300_007]), data[:300_007]) for data in large]
    assert_decodes(runner, "zstd", pairs)


def test_every_small_size_with_its_checksum(runner):
    small = [data[:size] for data in contents(2, 300)[-4:] for size in (*range(1, 70), 255, 256, 257)]
    assert_decodes(runner, "zstd", [(numcodecs.Zstd(3, checksum=True).encode(data), data) for data in small])


def test_tensorstores_streams(runner):
    codecs = [{"name": "zstd", "configuration": {"level": level, "checksum": level == 3}} for level in (1, 3, 12)]
    assert_decodes(
        runner, "zstd", [(by_tensorstore(data, each), data) for each in codecs for data in contents(3, 20_000)]
    )


def test_gdals_streams(runner):
    rasterio = pytest.importorskip("rasterio")
    tiles, pairs = contents(4, 128 * 128), []
    profile = {"width": 128, "height": 128 * len(tiles), "count": 1, "dtype": "uint8", "blockysize": 128}
    for level in 1, 9, 16:
        with rasterio.MemoryFile() as file:
            transform = rasterio.Affine.scale(2)
            with file.open("GTiff", compress="zstd", zstd_level=level, transform=transform, **profile) as image:
                image.write(np.frombuffer(b"".join(tiles), "u1").reshape(1, -1, 128))
            stored = file.read()
        with tifffile.TiffFile(io.BytesIO(stored)) as tiff:
            places = zip(tiff.pages[0].dataoffsets, tiff.pages[0].databytecounts, tiles, strict=True)
            pairs += [(stored[start : start + size], data) for start, size, data in places]
    assert_decodes(runner, "zstd", pairs)


def test_any_settings_and_any_damage(runner):
    sound, expected, spoiled = trials(np.random.default_rng(0), FUZZED["zstd"], 250)
    results = decoded_by(runner, "zstd", sound + spoiled)
    assert results[: len(sound)] == expected
    assert_agrees(FUZZED["zstd"], spoiled, results[len(sound) :])


def frame(*blocks, header=b"\0\x50"):
    """A block is its bytes if compressed, or else a type, a size and bytes. The window is 1 MiB."""
    blocks = [each if isinstance(each, tuple) else (COMPRESSED, len(each), each) for each in blocks]
    headers = [size << 3 | kind << 1 | (at == len(blocks)) for at, (kind, size, _) in enumerate(blocks, 1)]
    return (
        MAGIC
        + header
        + b"".join(each.to_bytes(3, "little") + block[2] for each, block in zip(headers, blocks, strict=True))
    )


def backwards(bits):
    return int("1" + bits, 2).to_bytes(len(bits) // 8 + 1, "little")


def plain(data, kind=RAW, count=None):
    return ((len(data) if count is None else count) << 4 | 12 | kind).to_bytes(3, "little") + data


def coded(count, payload, kind=COMPRESSED, streams=1):
    return (len(payload) << 14 | count << 4 | (streams == 4) << 2 | kind).to_bytes(3, "little") + payload


def alike(count, literal_code, offset_code, match_code, bits=""):
    """Sequences whose three tables each have one symbol."""
    number = bytes([count]) if count < 128 else b"\xff" + (count - 0x7F00).to_bytes(2, "little")
    return number + bytes([0b01010100, literal_code, offset_code, match_code]) + backwards(bits)


START = RAW, 16, bytes(range(16))
TWO_SYMBOLS = b"\x80\x10"  # 0 and 1, of a bit each
ELEVEN_BITS = bytes.fromhex("8a 11 23 45 67 89 a0")  # the symbol 0 is eleven zeros
FOUR_STREAMS = TWO_SYMBOLS + b"\1\0" * 3
RARE = {
    "run of literals": (frame(plain(b"x", RUN, 40) + alike(2, 3, 2, 1, "0001")), 48),
    "run of literals alone": (frame(plain(b"x", RUN, 2**17) + b"\0"), 2**17),
    "empty blocks": (frame((RAW, 0, b""), START, (RUN, 0, b"x"), (RAW, 0, b"")), 16),
    "most sequences": (frame(START, plain(b"") + alike(43_690, 0, 0, 0)), 16 + 3 * 43_690),
    "repeated tables": (frame(START, plain(b"a") + alike(1, 1, 3, 0, "101"), plain(b"b") + b"\1\xfc\x09"), 24),
    "ever smaller offsets": (
        frame(START, plain(b"") + alike(1, 0, 4, 0, "0011"), plain(b"") + alike(15, 0, 1, 0, "1" * 15)),
        64,
    ),
    "longest lengths": (frame(plain(b"x", RUN, 65_536) + alike(1, 35, 16, 51, "0" * 47)), 65_536 + 32_771),
    "longest codes": (frame(coded(700, ELEVEN_BITS + backwards("0" * 7700)) + b"\0", header=b"\0\0"), 700),
    "repeated code": (frame(coded(3, TWO_SYMBOLS + b"\x0d") + b"\0", coded(2, b"\6", TREELESS) + b"\0"), 5),
    "empty fourth stream": (frame(coded(6, FOUR_STREAMS + b"\5\6\7\1", streams=4) + b"\0"), 6),
    "size in eight bytes": (frame(START, header=b"\xe0\x10" + bytes(7)), 16),
    "largest window": (frame(START, header=b"\0\x88"), 16),
}
DECLINED = {
    "nothing": (b"", 1),
    "no block": (frame(), 1),
    "too long": (frame(START), 15),
    "too short": (frame(START), 17),
    "bytes after": (frame(START) + b"\0", 16),
    "two frames": (frame(START) * 2, 32),
    "other size": (frame(START, header=b"\x20\x11"), 16),
    "size beyond 32 bits": (frame(START, header=b"\xc0\x50\x10\0\0\0\1\0\0\0"), 16),
    "reserved flag": (frame(START, header=b"\x08\x50"), 16),
    "dictionary": (frame(START, header=b"\1\x50\7"), 16),
    "huge window": (frame(START, header=b"\0\xff"), 16),
    "wrong checksum": (frame(START, header=b"\4\x50") + bytes(4), 16),
    "reserved block": (frame((3, *START[1:])), 16),
    "block beyond window": (frame((RUN, 1025, b"x"), header=b"\0\0"), 1025),
    "block too large": (frame(START, plain(b"") + alike(43_691, 0, 0, 0)), 16 + 3 * 43_691),
    "literals beyond scratch": (frame(plain(b"x", RUN, 2**18) + alike(1, 1, 0, 0)), 2**18 + 3),
    "half a literals header": (frame(b"\x0e\0\0"), 1),
    "too few literals": (frame(START, plain(b"a") + alike(1, 2, 0, 0)), 21),
    "offset before start": (frame(START, plain(b"") + alike(1, 0, 4, 0, "0100")), 19),
    "largest offset": (frame(START, plain(b"") + alike(1, 0, 31, 0, "1" * 31)), 19),
    "offset of zero": (frame(START, plain(b"") + alike(1, 0, 1, 0, "1")), 19),
    "bits left over": (frame(START, plain(b"") + alike(1, 0, 0, 0, "0")), 19),
    "bits lacking": (frame(START, plain(b"") + alike(127, 35, 31, 52)), 2**17),
    "no such symbol": (frame(START, plain(b"") + alike(1, 0, 0, 53)), 19),
    "no tables to repeat": (frame(START, plain(b"") + b"\1\xfc\1"), 19),
    "no code to repeat": (frame(coded(2, b"\6", TREELESS) + b"\0"), 2),
    "bytes after no sequences": (frame(plain(b"abc") + b"\0\0"), 3),
    "codes left over": (frame(coded(2, TWO_SYMBOLS + b"\x0d") + b"\0"), 2),
    "codes lacking": (frame(coded(1000, ELEVEN_BITS + b"\1") + b"\0"), 1000),
    "incomplete code": (frame(coded(3, b"\x81\x31\x0d") + b"\0"), 3),
    "too few for four streams": (frame(coded(4, FOUR_STREAMS + b"\2\2\2\2", streams=4) + b"\0"), 4),
}


def test_what_encoders_seldom_write(runner):
    results = dict(zip(RARE, decoded_by(runner, "zstd", list(RARE.values())), strict=True))
    assert [name for name, case in RARE.items() if results[name] != reference(*case)] == []


def test_crafted_frames_are_declined(runner):
    results = zip(DECLINED, decoded_by(runner, "zstd", list(DECLINED.values())), strict=True)
    assert [name for name, result in results if result is not None] == []


def test_what_the_tiff_reader_takes_for_cut_short_is_declined(runner):
    ends_early = early_end_test(SimpleNamespace(jpegheader=None, compression=50000))
    tiles = [b"x" * (size - zeros) + bytes(zeros) for size in (300, 1100) for zeros in range(250, 290)]
    streams = [frame((RAW, len(each), each)) for each in tiles]
    expected = [None if ends_early(stream, 0) else tile for stream, tile in zip(streams, tiles, strict=True)]
    assert decoded_by(runner, "zstd", list(zip(streams, map(len, tiles), strict=True))) == expected
    assert None in expected


@pytest.mark.slow
def test_every_flipped_bit_and_every_cut(runner):
    sound = [(bytes(imagecodecs.zstd_encode(data, 19)), len(data)) for data in contents(5, 400)]
    sound += [(stream, size) for stream, size in RARE.values() if size < 100]
    cases = [case for stream, size in sound for case in flipped_and_cut(stream, size)]
    assert_agrees(FUZZED["zstd"], cases, decoded_by(runner, "zstd", cases))


def flipped_and_cut(stream, size):
    number = int.from_bytes(stream, "little")
    yield from (((number ^ 1 << bit).to_bytes(len(stream), "little"), size) for bit in range(8 * len(stream)))
    yield from ((stream[:end], size) for end in range(len(stream)))


def test_it_compiles(assert_compiles):
    assert_compiles(decoder_kernel("zstd"))
