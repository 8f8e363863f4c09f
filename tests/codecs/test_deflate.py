import gzip
import io
import struct
import zlib
from functools import partial

import imagecodecs
import numpy as np
import pytest

from tests.codecs.decoding import decoded_by
from tests.codecs.fuzz import KINDS, Format, assert_agrees, content, trials
from tilepipe.backends.cuda.codecs.decoders import decoder_kernel

HEADERS = {"zlib": b"\x78\x9c", "gzip": b"\x1f\x8b\x08" + bytes(7)}
HEADER_ORDER = 16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15
either = pytest.mark.parametrize("codec", HEADERS)


def wrapped(codec, blocks, data):
    trailer = zlib.adler32(data).to_bytes(4) if codec == "zlib" else struct.pack("<II", zlib.crc32(data), len(data))
    return HEADERS[codec] + blocks + trailer


def by_zlib(data, level=6, window=15, memory=8, strategy=0, flush=zlib.Z_NO_FLUSH):
    encoder = zlib.compressobj(level, zlib.DEFLATED, -window, memory, strategy)
    rows = (encoder.compress(data[at : at + 1000]) + encoder.flush(flush) for at in range(0, len(data), 1000))
    return b"".join(rows) + encoder.flush()


# Each gives the blocks, without a wrapper.
ENCODERS = [
    *(partial(by_zlib, level=level) for level in range(10)),
    *(partial(by_zlib, strategy=strategy) for strategy in range(1, 5)),
    *(partial(by_zlib, memory=memory, window=window) for memory, window in ((1, 9), (9, 12))),
    *(partial(by_zlib, flush=flush) for flush in (zlib.Z_PARTIAL_FLUSH, zlib.Z_SYNC_FLUSH, zlib.Z_FULL_FLUSH)),
    *(partial(imagecodecs.deflate_encode, level=level, raw=True) for level in range(13)),
]
# Some builds of imagecodecs lack these.
if imagecodecs.ZLIBNG.available:
    ENCODERS += [lambda data, level=level: imagecodecs.zlibng_encode(data, level=level)[2:-4] for level in range(10)]


def reference(codec, stream, size):
    """TIFF's tiles go to libdeflate, and Zarr's chunks to zlib."""
    by_libdeflate = (imagecodecs.deflate_decode if codec == "zlib" else imagecodecs.gzip_decode)(stream, out=size)
    assert by_libdeflate == (zlib if codec == "zlib" else gzip).decompress(stream)
    return by_libdeflate


def with_its_trailer(codec, stream, size):
    """libdeflate takes more than zlib does, so what it reads may still have to be declined."""
    start = len(HEADERS[codec])
    blocks = stream[start : -4 if codec == "zlib" else -8]
    try:
        data = imagecodecs.deflate_decode(blocks, raw=True, out=2 * size + 1000)
    except (RuntimeError, ValueError):
        return stream, size
    return (stream[:start] + wrapped(codec, blocks, data)[start:], len(data)) if data else (stream, size)


def by_any(codec, random, data):
    return wrapped(codec, ENCODERS[random.integers(len(ENCODERS))](data), data)


FUZZED = {codec: Format(*(partial(each, codec) for each in (by_any, reference, with_its_trailer))) for codec in HEADERS}


def number(value, bits):
    return f"{value:0{bits}b}"[::-1]


def canonical(lengths):
    codes, code = {}, 0
    for length, symbol in sorted((length, symbol) for symbol, length in lengths.items()):
        codes[symbol] = f"{code >> 15 - length:0{length}b}"
        code += 1 << 15 - length
    return codes


def block(lengths, distances, tokens, counts=(286, 30), header=None):
    """A token is a symbol, a distance's symbol in a list, or bits. `header` takes the place of the codes' lengths."""
    header_lengths = {symbol: 4 if symbol < 13 else 5 for symbol in range(19)}
    if header is None:
        header = [
            code.get(at, 0) for code, count in zip((lengths, distances), counts, strict=True) for at in range(count)
        ]
    bits = ["1", number(2, 2), number(counts[0] - 257, 5), number(counts[1] - 1, 5), number(15, 4)]
    bits += [number(header_lengths[symbol], 3) for symbol in HEADER_ORDER]
    header_codes, codes, distance_codes = map(canonical, (header_lengths, lengths, distances))
    bits += [header_codes.get(each, each) for each in header]
    bits += [distance_codes[each[0]] if isinstance(each, list) else codes.get(each, each) for each in tokens]
    return packed("".join(bits))


def packed(bits):
    return int(bits[::-1], 2).to_bytes(-(-len(bits) // 8), "little")


def assert_decodes(runner, codec, streams, contents):
    cases = list(zip(streams, map(len, contents), strict=True))
    assert decoded_by(runner, codec, cases) == [reference(codec, *case) for case in cases] == contents


def test_every_encoder_and_level_decodes(runner):
    random = np.random.default_rng(0)
    pairs = [(encode, content(random, kind, size)) for encode in ENCODERS for kind in KINDS for size in (40, 9001)]
    pairs += [
        (lambda data: imagecodecs.zopfli_encode(data)[2:-4], content(random, "noisy", 3000))
    ] * imagecodecs.ZOPFLI.available
    streams = [wrapped("zlib", encode(data), data) for encode, data in pairs]
    assert_decodes(runner, "zlib", streams, [data for _, data in pairs])


@either
def test_every_kind_and_size_of_content_decodes(runner, codec):
    random = np.random.default_rng(1)
    contents = [content(random, kind, size) for kind in KINDS for size in (1, 2, 15, 16, 17, 511, 513, 70_001)]
    contents += [content(random, kind, 2**19) for kind in KINDS[:4]] + [b"\xff" * 2**21]
    encode = imagecodecs.deflate_encode if codec == "zlib" else imagecodecs.gzip_encode
    assert_decodes(runner, codec, list(map(encode, contents)), contents)


@either
def test_an_empty_stream_decodes_to_nothing(runner, codec):
    stream = wrapped(codec, by_zlib(b""), b"")
    assert decoded_by(runner, codec, [(stream, 0), (stream, 1)]) == [b"", None]


def test_the_extremes_of_the_format_decode(runner):
    long_codes = {symbol: symbol + 1 for symbol in range(13)} | {13: 14, 256: 15, 284: 15}
    long_distances = {symbol: symbol + 1 for symbol in range(14)} | {28: 15, 29: 15}
    longest_token = [284, number(30, 5), [29], number(8191, 13)]
    blocks = [
        block({97: 1, 256: 1}, {}, [97, 97, 256]),
        block({97: 2, 256: 2, 257: 1}, {0: 1}, [97, *[257, [0]] * 20_000, 256]),  # the most matches to a bit
        block(long_codes, long_distances, [*range(14), *[0] * 2**15, *longest_token * 500, 256]),
        block({97: 1, 256: 2, 284: 2}, {0: 1}, [97, 284, number(31, 5), [0], 256]),
        # With codes of one length, no lane falls into step by itself.
        block(dict.fromkeys([*range(7), 256], 3), {}, [*[0, 1, 0, 2] * 5000, 256]),
    ]
    contents = [zlib.decompress(each, -15) for each in blocks]
    assert_decodes(runner, "zlib", list(map(partial(wrapped, "zlib"), blocks, contents)), contents)


def test_unsound_blocks_are_declined(runner):
    """Each has the trailer of what a careless decoder would give."""
    plain, matching, match = {97: 1, 256: 1}, {97: 1, 256: 2, 257: 2}, [97, 257, [0], 256]
    plain_header = [*[0] * 97, 1, *[0] * 158, 1]
    cases = {
        "an incomplete code": block({97: 1, 256: 2}, {}, [97] * 4 + [256]),
        "an overfull code": block({97: 1, 256: 1, 257: 1}, {}, [97] * 4 + [256]),
        "incomplete distances": block(matching, {0: 2}, match),
        "no distances": block(matching, {}, [97, 257, "0", 256]),
        "the unused distance code": block(matching, {0: 1}, [97, 257, "1", 256]),
        "a match before the start": block(matching, {1: 1}, [97, 257, [1], 256]),
        "no end symbol": block({97: 1, 98: 1}, {}, [97] * 4),
        "too many lengths": block(matching, {0: 1}, match, (287, 30)),
        "too many distances": block(matching, {0: 1}, match, (286, 31)),
        "a repeat of nothing": block(plain, {}, [97] * 4 + [256], (257, 1), [16, "00", *plain_header[3:], 0]),
        "a repeat past the end": block(plain, {}, [97] * 4 + [256], (257, 1), [*plain_header, 17, "000"]),
        "a reserved length": packed("110" + "10010001" + "11000110" + "00000" + "0000000"),
        "a reserved distance": packed("110" + "10010001" + "0000001" + "11110" + "0000000"),
        "a reserved type": b"\x07\4\0\xfb\xffaaaa",
        "stored sizes that differ": b"\1\4\0\xfa\xffaaaa",
        "stored past the end": b"\1\4\0\xfb\xffaaa",
        "no last block": b"\0\4\0\xfb\xffaaaa",
        "a byte after the last block": b"\1\4\0\xfb\xffaaaa\0",
        "little but empty blocks": b"\0\0\0\xff\xff" * 1000 + b"\1\4\0\xfb\xffaaaa",
    }
    results = decoded_by(runner, "zlib", [(wrapped("zlib", each, b"aaaa"), 4) for each in cases.values()])
    assert dict(zip(cases, results, strict=True)) == dict.fromkeys(cases)


@either
def test_the_size_and_every_bit_of_the_trailer_are_checked(runner, codec):
    data = content(np.random.default_rng(2), "noisy", 1000)
    stream = wrapped(codec, by_zlib(data), data)
    flipped = [(int.from_bytes(stream) ^ 1 << bit).to_bytes(len(stream)) for bit in range(32 + 32 * (codec == "gzip"))]
    streams = [*flipped, stream + b"\0", stream * 2, stream[:-1], stream[:-8] + bytes(8), b""]
    cases = [*((each, 1000) for each in streams), (stream, 999), (stream, 1001), (stream * 2, 2000)]
    assert decoded_by(runner, codec, cases) == [None] * len(cases)


def test_zlibs_header_is_checked(runner):
    data = np.random.default_rng(3).bytes(600) * 2
    body = zlib.compress(data)[2:]
    # A window of 1 KiB is enough. Then one of 512 bytes, one of 64 KiB, another method, and a dictionary.
    headers = [each + -each % 31 for each in (0x2800, 0x1800, 0x8800, 0x7700, 0x7820)] + [0x789D]
    assert decoded_by(runner, "zlib", [(each.to_bytes(2) + body, 1200) for each in headers]) == [data] + [None] * 5


def test_gzips_header_may_have_a_name(runner):
    with gzip.GzipFile("chunk", "wb", fileobj=(file := io.BytesIO())) as member:
        member.write(b"aaaa")
    named, plain = file.getvalue(), gzip.compress(b"aaaa")
    endless = named[:10] + b"a" * 30 + named[-8:]
    flagged = [plain[:3] + bytes([flag]) + plain[4:] for flag in (2, 4, 16, 32, 64, 128)]
    cases = [(each, 4) for each in (named, plain, endless, *flagged)]
    assert decoded_by(runner, "gzip", cases) == [b"aaaa"] * 2 + [None] * 7


@either
def test_damaged_streams_are_declined_or_read_as_the_host_reads_them(runner, codec):
    *_, cases = trials(np.random.default_rng(0), FUZZED[codec], 100)
    results = decoded_by(runner, codec, cases)
    assert_agrees(FUZZED[codec], cases, results)
    assert 20 < results.count(None) < len(cases) - 20


@either
def test_it_compiles(assert_compiles, codec):
    assert_compiles(decoder_kernel(codec))
