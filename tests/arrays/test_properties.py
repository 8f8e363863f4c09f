"""The rank filters, on any image and with any options. tests/windows/test_limits.py has the other filters."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilepipe
from tests import oracle, strategies
from tests.helpers import TYPES, awkward_values
from tests.watchdog import watched as watched

# Nearly every small window compiles a network of its own, which takes far longer than to run it on a few images.
FEWER_WINDOWS = settings(max_examples=max(2, settings().max_examples * 2 // 5))


@st.composite
def cases(draw, ndim, sides, images=1):
    """Pairs of an image and keywords that both the oracle and tilepipe take. All share a type, a window and a rank."""
    dtype = np.dtype(draw(st.sampled_from(TYPES)))
    nodata = draw(st.none() | st.sampled_from(awkward_values(dtype).tolist()))
    size = draw(st.tuples(*[st.integers(*sides)] * ndim))
    random = np.random.default_rng(draw(st.integers(0, 255)))
    footprint = random.random(size) < draw(st.sampled_from([1, 0.6, 1, 0.03]))
    footprint.flat[random.integers(footprint.size)] = True
    count = int(footprint.sum())
    origins = st.tuples(*(st.integers(-(side // 2), (side - 1) // 2) for side in size))
    place = st.fixed_dictionaries({"origin": origins}) | st.just({"anchor": "corner"})
    selection = st.one_of(
        st.sampled_from([{}, {"even": "mean"}]),
        st.fixed_dictionaries({"rank": st.integers(-count, count - 1)}),
        st.fixed_dictionaries({"percentile": st.floats(0, 100)}),
    )
    shared, pairs = {"footprint": footprint, "nodata": nodata} | draw(place) | draw(selection), []
    for _ in range(images):
        image = draw(strategies.images(dtype, strategies.shapes(*[{1: 700, 2: 70, 3: 14}[ndim]] * ndim), nodata))
        own = {
            "mode": draw(st.sampled_from(oracle.MODES)),
            "holes": draw(st.sampled_from(["keep", "fill"])),
            "cval": draw(strategies.cvals(dtype, nodata)),
        }
        pairs.append((image.astype(dtype.newbyteorder(draw(st.sampled_from("<>")))), shared | own))
    return pairs


def apply(image, **options):
    name = next((name for name in ("rank", "percentile") if name in options), "median")
    return getattr(tilepipe, f"{name}_filter")(image, **options)


def apply_in_chunks(image, chunks, **options):
    import dask.array

    lazy = dask.array.from_array(image, chunks)
    result = apply(lazy, **options)
    assert result.chunks == lazy.chunks
    return result.compute(scheduler="threads")


def assert_equal_the_oracle(watched, backend, pairs):
    for image, options in pairs:
        result = watched(apply, image, backend=backend, **options)
        oracle.assert_same_bits(result, oracle.rank_filter(image, **options))


@pytest.mark.parametrize(("ndim", "sides"), [(1, (1, 89)), (2, (1, 6)), (3, (1, 3))], ids=str)
@FEWER_WINDOWS
@given(st.data())
def test_small_windows_equal_the_oracle(watched, backend, ndim, sides, data):
    assert_equal_the_oracle(watched, backend, data.draw(cases(ndim, sides, images=3)))


@pytest.mark.parametrize(("ndim", "sides"), [(2, (14, 39)), (3, (5, 9))], ids=str)
@given(st.data())
def test_large_windows_equal_the_oracle(watched, backend, ndim, sides, data):
    assert_equal_the_oracle(watched, backend, data.draw(cases(ndim, sides)))


@FEWER_WINDOWS
@given(cases(2, (1, 11), images=3), st.data())
def test_dask_equals_the_oracle_for_any_chunks(watched, backend, pairs, data):
    for image, options in pairs:
        chunks = data.draw(st.tuples(st.integers(5, 40), st.integers(5, 40)))
        result = watched(apply_in_chunks, image, chunks, backend=backend, **options)
        oracle.assert_same_bits(result, oracle.rank_filter(image, **options))
