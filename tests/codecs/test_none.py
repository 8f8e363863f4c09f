import numpy as np

from tests.codecs.decoding import decoded_by
from tilepipe.backends.cuda.codecs.decoders import decoder_kernel


def test_a_plain_chunk_must_have_just_its_size(runner):
    streams = [np.random.default_rng(size).bytes(size) for size in (1, 15, 16, 1000, 70_001)]
    assert decoded_by(runner, "none", [(each, len(each)) for each in streams]) == streams
    assert decoded_by(runner, "none", [(streams[3], 999), (streams[3], 1001)]) == [None, None]


def test_it_compiles(assert_compiles):
    assert_compiles(decoder_kernel("none"))
