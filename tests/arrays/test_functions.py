"""The array functions as replacements for SciPy's."""

import inspect

import dask.array
import numpy as np
import pytest
from scipy import ndimage

import tilepipe
from tests import oracle
from tests.helpers import noise

CROSS = np.array([[0, 1, 0], [1, 1, 1], [0, 1, 1]])


@pytest.mark.parametrize("name", ["median_filter", "rank_filter", "percentile_filter"])
def test_arguments_begin_as_scipys_do(name):
    theirs = list(inspect.signature(getattr(ndimage, name)).parameters)
    assert list(inspect.signature(getattr(tilepipe, name)).parameters)[: len(theirs)] == theirs


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((50,), {"size": 5}),
        ((9, 20, 21), {"size": 3}),
        ((20, 21, 3), {"size": (3, 3, 1)}),
        ((20, 21, 3), {"size": (3, 1, 1)}),
        ((20, 21, 3), {"size": 3, "axes": (0, 1)}),
        ((2, 20, 3, 21), {"size": (3, 5), "axes": (1, -1), "origin": (1, -2)}),
        ((20, 21), {"footprint": CROSS, "mode": "grid-wrap"}),
        ((20, 21), {"size": 3, "output": np.float64}),
    ],
    ids=str,
)
def test_equals_scipy(backend, shape, options):
    image = noise(shape)
    result = tilepipe.median_filter(image, backend=backend, **options)
    oracle.assert_same_bits(result, ndimage.median_filter(image, **options))
    assert result.flags.c_contiguous


def test_sizes_and_footprints_follow_the_order_of_axes(backend):
    image, footprint = noise((20, 21)), noise((3, 5), "?")
    result = tilepipe.median_filter(image, footprint=footprint, axes=(1, 0), backend=backend)
    oracle.assert_same_bits(result, oracle.rank_filter(image, footprint=footprint.T))


def test_a_footprint_overrules_a_size_with_a_warning():
    with pytest.warns(UserWarning, match="ignoring size"):
        result = tilepipe.median_filter(noise((9, 9)), 5, CROSS, backend="cpu")
    oracle.assert_same_bits(result, ndimage.median_filter(noise((9, 9)), footprint=CROSS))


def test_remembered_arguments_keep_the_sign_of_zero(backend):
    for cval in 0.0, -0.0:
        result = tilepipe.median_filter(np.ones(1, "f4"), 3, mode="constant", cval=cval, backend=backend)
        oracle.assert_same_bits(result, np.full(1, cval, "f4"))


def test_negative_rank_and_percentile(backend):
    image = noise((20, 21))
    oracle.assert_same_bits(tilepipe.rank_filter(image, -2, 3, backend=backend), ndimage.rank_filter(image, -2, 3))
    for percentile in -20, 0, 100, np.array(20):
        expected = ndimage.percentile_filter(image, percentile, 3)
        oracle.assert_same_bits(tilepipe.percentile_filter(image, percentile, 3, backend=backend), expected)


@pytest.mark.parametrize("size", [3, 21])
def test_views_byte_orders_and_read_only_input(backend, size):
    base = noise((80, 200))
    base.flags.writeable = False
    for image in (
        base.T,
        base[::-1],
        base[::2, ::-3],
        base[3:, 1:],
        base.astype(">u2"),
        np.broadcast_to(base[0], (9, 200)),
    ):
        result = tilepipe.median_filter(image, size, backend=backend)
        assert result.dtype == image.dtype
        oracle.assert_same_bits(result, oracle.rank_filter(image, size))


def test_output_array_and_filtering_in_place(backend):
    image = noise((40, 200))
    expected = oracle.rank_filter(image, 3)
    for out in np.zeros_like(image), np.zeros(image.shape, "f8"), np.zeros((200, 40), "u2").T, image:
        assert tilepipe.median_filter(image, 3, output=out, backend=backend) is out
        np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("mode", oracle.MODES)
def test_an_array_cut_into_pieces_for_threads(backend, mode, monkeypatch):
    monkeypatch.setattr("tilepipe.arrays.eager._MOST_PIECE_PIXELS", 3000)
    image = noise((2, 90, 400))
    result = tilepipe.median_filter(image, (1, 4, 5), mode=mode, origin=(0, 1, -2), backend=backend)
    oracle.assert_same_bits(result, oracle.rank_filter(image, (1, 4, 5), mode=mode, origin=(0, 1, -2)))


def test_lists_empty_arrays_and_scalars(backend):
    assert tilepipe.median_filter([1, 9, 2, 3], 3, backend=backend).tolist() == [1, 2, 3, 3]
    assert tilepipe.median_filter(np.empty((0, 5)), 3, backend=backend).shape == (0, 5)
    assert tilepipe.median_filter(np.float32(4), 3, backend=backend) == 4


def test_dask_stays_lazy_and_handles_chunks_thinner_than_the_halo(backend):
    image, calls = noise((30, 41)), []
    lazy = dask.array.from_array(image, (2, 20)).map_blocks(lambda block: calls.append(1) or block, meta=image[:0, :0])
    result = tilepipe.median_filter(lazy, (9, 101), mode="wrap", backend=backend)
    assert not calls
    assert result.chunks == lazy.chunks
    oracle.assert_same_bits(result.compute(scheduler="threads"), oracle.rank_filter(image, (9, 101), mode="wrap"))


@pytest.mark.parametrize(
    ("image", "options", "message"),
    [
        (np.ones((4, 4), complex), {}, "complex128"),
        (np.ma.ones((4, 4)), {}, "mask"),
        (np.ones((4, 4)), {"axes": (0, 2)}, "axes"),
        (np.ones((4, 4)), {"output": np.ones(3)}, "same kind and shape"),
        (np.ones((4, 4)), {"backend": "tpu"}, "auto, cuda, cpu"),
        (np.ones((4, 4), "f4"), {"mode": "constant", "cval": 1e40}, "does not fit"),
    ],
)
def test_refusals(image, options, message):
    with pytest.raises(ValueError, match=message):
        tilepipe.median_filter(image, 3, **options)
