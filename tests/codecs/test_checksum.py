import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from tests.codecs.strided import random_bits
from tilepipe.backends.cuda.codecs.checksum import SCRAMBLE, SUM_BLOCKS, checksum, start_checksum
from tilepipe.backends.cuda.codecs.chunks import fill
from tilepipe.formats.layouts.levels import checksum_of


def test_lengths_around_stripes_blocks_and_batches(runner):
    edges = [1, 16, 128, 240, *range(256, 2200, 64), *(1024 * blocks for blocks in (256, 257, 258, 513, 514, 2000))]
    data = random_bits((edges[-1] + 1,), "u1")
    uploaded = runner.upload(data)
    for length in (edge + step for edge in edges for step in (-1, 0, 1)):
        assert checksum(runner, [uploaded[:length]]) == xxhash.xxh3_64_hexdigest(data[:length]), length


def test_two_parts_may_meet_anywhere(runner):
    data = random_bits((3100,), "u1")
    for split in *range(10), *range(1015, 1034), *range(3030, 3101, 3):
        parts = [runner.upload(data[:split]), runner.upload(data[split:])]
        assert checksum(runner, parts) == xxhash.xxh3_64_hexdigest(data), split


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["u1", "u2", "f4", "i8"]), st.integers(0, 3000), st.integers(0, 3), st.integers(1, 2)
        ),
        max_size=4,
    )
)
def test_it_is_the_hosts_checksum(runner, parts):
    wholes = [(random_bits((size,), dtype, size), slice(skip, None, step)) for dtype, size, skip, step in parts]
    expected = checksum_of(whole[taken] for whole, taken in wholes)
    assert checksum(runner, [runner.upload(whole)[taken] for whole, taken in wholes]) == expected


@pytest.mark.parametrize("side", [5, 101])
def test_the_parts_may_change_once_it_has_started(runner, side):
    pixels = random_bits((side, side), "u2")
    parts = [runner.upload(pixels), runner.upload(pixels > 9999)]
    finish = start_checksum(runner, parts)
    fill(runner, parts[0], 0)
    assert finish() == checksum_of([pixels, pixels > 9999])


def test_it_compiles(assert_compiles):
    assert_compiles(SUM_BLOCKS)
    assert_compiles(SCRAMBLE)
