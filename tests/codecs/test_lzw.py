import io
from types import SimpleNamespace

import imagecodecs
import numpy as np
import pytest
import tifffile

from tests.codecs.decoding import decoded_by
from tests.codecs.fuzz import KINDS, Format, assert_agrees, content, trials
from tilepipe.backends.cuda.codecs.decoders import decoder_kernel
from tilepipe.formats.tiff.stream_ends import early_end_test

CLEAR, END = 256, 257
# Of the codes after a clear code, in bits.
WIDTHS = 9 + np.searchsorted([254, 766, 1790], np.arange(5000), "right")
PLACES = np.cumsum(WIDTHS) - WIDTHS
ends_early = early_end_test(SimpleNamespace(jpegheader=None, compression=5))


def only_strip(tiff):
    (page,) = tifffile.TiffFile(io.BytesIO(tiff)).pages
    (start,), (length,) = page.dataoffsets, page.databytecounts
    return tiff[start : start + length]


HAS_LIBTIFF = imagecodecs.TIFF.available


def by_libtiff(data):
    return only_strip(imagecodecs.tiff_encode(np.frombuffer(data, "u1")[None], compression="lzw"))


def packed(*codes):
    bits, entries = "", 257
    for code in codes:
        bits += f"{code:0{min((entries + 1).bit_length(), 12)}b}"
        entries = 257 if code == CLEAR else entries + 1
    bits += "0" * (-len(bits) % 8)
    return int(bits, 2).to_bytes(len(bits) // 8)


def may_crash_the_host(stream):
    """imagecodecs 2026.3.6 does not check the code after a clear code, and follows a string that is not there."""
    data, start = np.frombuffer(stream + bytes(8000), "u1"), 9
    while stream[:1] == b"\x80":
        at, bit = np.divmod(start + PLACES[: len(stream) + 1], 8)
        widths, threes = WIDTHS[: len(at)], data[at[:, None] + [0, 1, 2]] @ [1 << 16, 1 << 8, 1]
        codes = threes >> 24 - bit - widths & (1 << widths) - 1
        codes[8 * at + bit + widths > 8 * len(stream)] = END
        stop = np.argmax((codes == CLEAR) | (codes == END))
        if codes[0] > END or codes[stop] != CLEAR:
            return codes[0] > END
        start += widths[: stop + 1].sum()
    return True  # not checked: it is in the old style, or refused anyway


def reference(stream, size):
    """Zeros that pad a stream without an end code come out as more bytes, which a reader drops."""
    assert not may_crash_the_host(stream)
    whole = imagecodecs.lzw_decode(stream)
    assert not ends_early(stream, 0) and whole[size:] in [bytes(count) for count in range(6)]
    return imagecodecs.lzw_decode(stream, out=size)


def with_its_size(stream, size):
    try:
        return stream, size if may_crash_the_host(stream) else len(imagecodecs.lzw_decode(stream)) or size
    except RuntimeError:
        return stream, size


LZW = Format(
    lambda random, data: imagecodecs.lzw_encode(data) if random.integers(8) or not HAS_LIBTIFF else by_libtiff(data),
    reference,
    with_its_size,
)
FUZZED = {"lzw": LZW}


def assert_decodes(runner, streams, contents):
    assert decoded_by(runner, "lzw", list(zip(streams, map(len, contents), strict=True))) == contents


def test_every_kind_of_content_decodes(runner):
    random = np.random.default_rng(0)
    contents = [content(random, kind, size) for kind in KINDS for size in (1, 2, 3, 33, 1000, 40_001)]
    contents += [content(random, kind, 2**19) for kind in KINDS[:4]]
    for encode in imagecodecs.lzw_encode, *[by_libtiff] * HAS_LIBTIFF:
        assert_decodes(runner, list(map(encode, contents)), contents)


def test_pillows_streams_decode(runner):
    image = pytest.importorskip("PIL.Image")
    data, file = content(np.random.default_rng(1), "noisy", 60_000), io.BytesIO()
    image.frombytes("L", (300, 200), data).save(file, "tiff", compression="tiff_lzw")
    assert_decodes(runner, [only_strip(file.getvalue())], [data])


def test_the_longest_strings_decode(runner):
    stream = packed(CLEAR, 7, *range(258, 4096), 4095, CLEAR, 8, END)
    assert_decodes(runner, [stream], [bytes([7]) * (3839 * 3840 // 2 + 3839) + bytes([8])])


@pytest.mark.parametrize("end", [[END], [], [CLEAR, END]], ids=["end code", "no end code", "clear first"])
def test_a_stream_may_end_at_any_width_and_be_padded(runner, end):
    counts = [1, 2, 31, 32, 33, *(edge + step for edge in (254, 766, 1790, 3839) for step in (-1, 0, 1))]
    contents = [bytes(np.random.default_rng(count).integers(1, 256, count, "u1")) for count in counts]
    cases = [(packed(CLEAR, *each, *end) + bytes(zeros), len(each)) for each in contents for zeros in range(5)]
    contents = [each for each in contents for _ in range(5)]
    for case, result, data in zip(cases, decoded_by(runner, "lzw", cases), contents, strict=True):
        # imagecodecs 2026.3.6 misreads a last code that has only its lowest bits in the stream's last byte.
        may_be_misread = not end and len(data) in (255, 767, 1791, 3839) and case[0] == packed(CLEAR, *data)
        assert result == reference(*case) == data or (may_be_misread and result is None)


def test_anything_may_follow_the_end_code(runner):
    streams = [packed(CLEAR, CLEAR, 1, 2, 258, END) + tail for tail in (bytes(100), b"\xff\x01")]
    assert_decodes(runner, streams, [b"\1\2\1\2"] * 2)


def test_a_stream_that_ends_in_zeros_is_declined_at_any_size(runner):
    stream = imagecodecs.lzw_encode(content(np.random.default_rng(2), "noisy", 200))[:-6] + bytes(6)
    size = len(imagecodecs.lzw_decode(stream))
    assert ends_early(stream, 0)
    assert not any(decoded_by(runner, "lzw", [(stream, size - less) for less in range(10)]))


def test_odd_streams_are_declined(runner):
    cases = {
        "empty": (b"", 1),
        "no codes": (packed(CLEAR, END), 1),
        "no clear code": (packed(1, 2, END), 2),
        "old style": ((CLEAR | 1 << 9 | 2 << 18 | END << 27).to_bytes(5, "little"), 2),
        "a string first": (packed(CLEAR, 258, END), 2),
        "a string first, and then its successor": (packed(CLEAR, 428, 258, END), 3),
        "a string from the future": (packed(CLEAR, 1, 259, END), 3),
        "a string from before the clear code": (packed(CLEAR, 1, 2, CLEAR, 258, END), 4),
        "an early end code": (packed(CLEAR, 1, END, 2, END), 2),
        "a code too many": (packed(CLEAR, 1, 2, 0, END), 2),
        "a string too long": (packed(CLEAR, 1, 2, 258, END), 3),
        "a full table": (packed(CLEAR, *[1] * 6000, END), 6000),
        "little but clear codes": (packed(*[CLEAR] * 1000, 1, END), 1),
    }
    results = decoded_by(runner, "lzw", list(cases.values()))
    assert dict(zip(cases, results, strict=True)) == dict.fromkeys(cases)


def test_damaged_streams_are_declined_or_read_as_the_host_reads_them(runner):
    *_, cases = trials(np.random.default_rng(0), LZW, 200)
    results = decoded_by(runner, "lzw", cases)
    assert_agrees(LZW, cases, results)
    assert 100 < results.count(None) < len(cases) - 100


def test_it_compiles(assert_compiles):
    assert_compiles(decoder_kernel("lzw"))
