import itertools
import struct

import imagecodecs
import numcodecs
import numpy as np

from tests.codecs.decoding import decoded_by
from tests.codecs.fuzz import Format, assert_agrees, trials
from tests.codecs.test_zstd import assert_decodes, by_tensorstore, contents, flipped_and_cut
from tilepipe.backends.cuda.codecs.decoders import decoder_kernel

CODECS = "zstd", "lz4", "lz4hc"
SHUFFLES = "noshuffle", "shuffle", "bitshuffle"
ITEM_SIZES = 1, 2, 3, 4, 8, 12, 16, 17, 255
BYTE_SHUFFLE, STORED, BIT_SHUFFLE, RESERVED, UNSPLIT, LZ4, ZSTD = 1, 2, 4, 8, 16, 1 << 5, 4 << 5


def by_imagecodecs(data, codec, level=1, shuffle=1, item_size=2, block_size=0):
    item_size = max(1, min(item_size, len(data)))  # c-blosc refuses less than one item
    settings = {"compressor": codec, "shuffle": shuffle, "typesize": item_size, "blocksize": block_size}
    return bytes(imagecodecs.blosc_encode(data, level, numthreads=1, out=2 * len(data) + 1024, **settings))


def frame(size, *blocks, flags=LZ4, item_size=1, block_size=None, versions=(2, 1), starts=None):
    """A block is a list of its streams."""
    blocks = [b"".join(struct.pack("<I", len(stream)) + stream for stream in block) for block in blocks]
    *usual, total = itertools.accumulate(map(len, blocks), initial=16 + 4 * len(blocks))
    block_size = size if block_size is None else block_size
    header = struct.pack(
        f"<4B{3 + len(blocks)}I", *versions, flags, item_size, size, block_size, total, *starts or usual
    )
    return header + b"".join(blocks)


def framed_here(random, data):
    """c-blosc makes no small split blocks, and splits none for zstd, but reads them."""
    flags, encode = [(LZ4, imagecodecs.lz4_encode), (ZSTD, imagecodecs.zstd_encode)][random.integers(2)]
    item_size = int(random.choice([1, 2, 3, 4]))
    block_size = item_size * int(random.integers(120, 400))
    if block_size > len(data):
        return by_imagecodecs(data, "lz4")
    blocks = [np.frombuffer(data[at : at + block_size], "u1") for at in range(0, len(data), block_size)]
    parts = [np.split(each, item_size if len(each) == block_size >= 128 * item_size else 1) for each in blocks]
    streams = [[min(part.tobytes(), bytes(encode(part)), key=len) for part in block] for block in parts]
    return frame(len(data), *streams, flags=flags, item_size=item_size, block_size=block_size)


def encoded(random, data):
    codec, level, shuffle = str(random.choice(CODECS)), int(random.integers(10)), int(random.integers(3))
    item_size, block_size = int(random.choice(ITEM_SIZES)), int(random.choice([0, 0, 256, 1000, 4096]))
    if not (encoder := random.integers(5)):
        return framed_here(random, data)
    if encoder == 1 and len(data) % item_size == 0:
        return numcodecs.Blosc(codec, level, shuffle, block_size).encode(np.frombuffer(data, f"V{item_size}"))
    return by_imagecodecs(data, codec, level, shuffle, item_size, block_size)


def with_its_length(stream, size):
    return stream[:12] + struct.pack("<I", len(stream)) + stream[16:], size


BLOSC = Format(encoded, lambda stream, _: imagecodecs.blosc_decode(stream, numthreads=1), with_its_length)
FUZZED = {"blosc": BLOSC}


def test_every_codec_and_level(runner):
    settings = itertools.product(CODECS, range(10), contents(0, 5001))
    assert_decodes(runner, "blosc", [(by_imagecodecs(data, codec, level), data) for codec, level, data in settings])


def test_every_shuffle_and_item_size_with_a_leftover_block(runner):
    smooth = contents(1, 70_003)[1]
    settings = itertools.product(CODECS[:2], [1], range(3), ITEM_SIZES, [0, 4096])
    pairs = [(by_imagecodecs(smooth[:size], *each), smooth[:size]) for each in settings for size in (200, 8160, 70_003)]
    assert_decodes(runner, "blosc", pairs)


def test_whole_chunks(runner):
    codecs = numcodecs.Blosc("zstd", 1), numcodecs.Blosc("lz4", 5)
    pairs = [(codec.encode(np.frombuffer(data, "u2")), data) for data in contents(2, 2**19) for codec in codecs]
    assert_decodes(runner, "blosc", pairs)


def test_tensorstores_frames(runner):
    pairs = []
    for codec, shuffle, data in itertools.product(CODECS, SHUFFLES, contents(3, 20_000)[:3]):
        settings = {"cname": codec, "clevel": 3, "shuffle": shuffle, "typesize": 2, "blocksize": 0}
        pairs.append((by_tensorstore(data, {"name": "blosc", "configuration": settings}, "uint16"), data))
    assert_decodes(runner, "blosc", pairs)


def test_any_settings_and_any_damage(runner):
    sound, expected, spoiled = trials(np.random.default_rng(0), BLOSC, 250)
    results = decoded_by(runner, "blosc", sound + spoiled)
    assert results[: len(sound)] == expected
    assert_agrees(BLOSC, spoiled, results[len(sound) :])


def test_every_flipped_bit_and_every_cut(runner):
    sound = [by_imagecodecs(data, codec, 5, 1, 2, 256) for data in contents(4, 400)[1:3] for codec in CODECS[:2]]
    cases = [case for stream in sound for case in flipped_and_cut(stream, 400)]
    cases += [with_its_length(*case) for case in cases if case != with_its_length(*case)]
    assert_agrees(BLOSC, cases, decoded_by(runner, "blosc", cases))


RUN = b"\x1fx\1\0\7\x50tail."  # 32 bytes
DECLINED = {
    "other codec": frame(32, [RUN], flags=0),
    "other version": frame(32, [RUN], versions=(3, 1)),
    "other version of the codec": frame(32, [RUN], versions=(2, 2)),
    "reserved flag": frame(32, [RUN], flags=LZ4 | RESERVED),
    "both shuffles": frame(32, [RUN], flags=LZ4 | BYTE_SHUFFLE | BIT_SHUFFLE),
    "other size": frame(33, [RUN], block_size=32),
    "bytes after": frame(32, [RUN]) + b"\0",
    "items of nothing": frame(32, [RUN], item_size=0),
    "blocks of nothing": frame(32, [RUN], block_size=0),
    "block beyond size": frame(32, [RUN], block_size=33),
    "too few starts": frame(32, [RUN], block_size=1),
    "start in header": frame(32, [RUN], starts=[0]),
    "start beyond end": frame(32, [RUN], starts=[2**32 - 1]),
    "stored short": frame(32, [RUN], flags=LZ4 | STORED),
    "empty stream": frame(32, [b""]),
    "offset of zero": frame(32, [b"\x1fx\0\0\7\x50tail."]),
    "offset before start": frame(32, [b"\x1fx\2\0\7\x50tail."]),
    "too few last literals": frame(32, [b"\x1fx\1\0\x08\x40tail"]),
    "last match too late": frame(32, [b"\x1fx\1\0\2\x01\1\0\x50tail."]),
    "endless length": frame(32, [b"\x1fx\1\0" + b"\xff" * 100]),
    "decodes short": frame(32, [b"\x1fx\1\0\6\x50tail."]),
    "decodes long": frame(32, [b"\x1fx\1\0\7\x60tail.."]),
}


def test_crafted_frames_are_declined(runner):
    sound, *results = decoded_by(runner, "blosc", [(each, 32) for each in (frame(32, [RUN]), *DECLINED.values())])
    assert sound == b"x" * 27 + b"tail."
    assert [name for name, result in zip(DECLINED, results, strict=True) if result is not None] == []


def test_a_block_that_its_streams_do_not_share_evenly_is_declined(runner):
    assert decoded_by(runner, "blosc", [(frame(257, [bytes(128)] * 3, item_size=2), 257)]) == [None]


def test_it_compiles(assert_compiles):
    assert_compiles(decoder_kernel("blosc"))
