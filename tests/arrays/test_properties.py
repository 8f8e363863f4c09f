"""The rank filters, on any image and with any options. tests/windows/test_limits.py has the other filters."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tilepipe
from tests import oracle, strategies
from tests.helpers import TYPES, awkward_values
from tests.watchdog import watched as watched


@st.composite
def cases(draw, ndim, sides):
    """An image, and keywords that both the oracle and tilepipe take."""
    dtype = np.dtype(draw(st.sampled_from(TYPES)))
    nodata = draw(st.none() | st.sampled_from(awkward_values(dtype).tolist()))
    image = draw(strategies.images(dtype, strategies.shapes(*[{1: 700, 2: 70, 3: 14}[ndim]] * ndim), nodata))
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
    options = {
        "footprint": footprint,
        "nodata": nodata,
        "mode": draw(st.sampled_from(oracle.MODES)),
        "holes": draw(st.sampled_from(["keep", "fill"])),
        "cval": draw(strategies.cvals(dtype, nodata)),
    }
    return image.astype(dtype.newbyteorder(draw(st.sampled_from("<>")))), options | draw(place) | draw(selection)


def apply(image, **options):
    name = next((name for name in ("rank", "percentile") if name in options), "median")
    return getattr(tilepipe, f"{name}_filter")(image, **options)


def apply_in_chunks(image, chunks, **options):
    import dask.array

    lazy = dask.array.from_array(image, chunks)
    result = apply(lazy, **options)
    assert result.chunks == lazy.chunks
    return result.compute(scheduler="threads")


@pytest.mark.parametrize(
    ("ndim", "sides"), [(1, (1, 89)), (2, (1, 6)), (2, (14, 39)), (3, (1, 3)), (3, (5, 9))], ids=str
)
@given(st.data())
def test_equals_the_oracle(watched, backend, ndim, sides, data):
    image, options = data.draw(cases(ndim, sides))
    oracle.assert_same_bits(watched(apply, image, backend=backend, **options), oracle.rank_filter(image, **options))


@given(cases(2, (1, 11)), st.tuples(st.integers(5, 40), st.integers(5, 40)))
def test_dask_equals_the_oracle_for_any_chunks(watched, backend, case, chunks):
    image, options = case
    result = watched(apply_in_chunks, image, chunks, backend=backend, **options)
    oracle.assert_same_bits(result, oracle.rank_filter(image, **options))
