import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tilepipe
from tests import oracle
from tests.helpers import TYPES, awkward_values, noise


@st.composite
def cases(draw, ndim, sides):
    """An image, and keywords that both the oracle and tilepipe take."""
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    dtype = np.dtype(random.choice(TYPES))
    shape = tuple(random.integers(1, {1: 700, 2: 70, 3: 14}[ndim], ndim))
    size = tuple(random.integers(*sides, ndim).tolist())
    awkward = awkward_values(dtype)
    image = np.where(
        random.random(shape) < random.choice([0, 0.3, 1]), random.choice(awkward, shape), noise(shape, dtype)
    )
    markers = [np.nan] if dtype.kind == "f" else []
    options = {"mode": random.choice(oracle.MODES), "holes": random.choice(["keep", "fill"])}
    if random.random() < 0.4:
        options["nodata"] = random.choice(awkward).item()
        markers.append(options["nodata"])
    for marker in markers:
        image[random.random(shape) < random.choice([0, 0.02, 0.7])] = marker
    options["cval"] = random.choice(np.array([*awkward, *markers], dtype)).item()
    options["footprint"] = random.random(size) < random.choice([0.03, 0.6, 1, 1])
    options["footprint"].flat[random.integers(np.prod(size))] = True
    if random.random() < 0.2:
        options["anchor"] = "corner"
    else:
        options["origin"] = tuple(random.integers(0, size) - np.array(size) // 2)
    count = int(options["footprint"].sum())
    choices = [
        {},
        {"even": "mean"},
        {"rank": int(random.integers(-count, count))},
        {"percentile": random.uniform(0, 100)},
    ]
    return image.astype(dtype.newbyteorder(random.choice(["<", ">"]))), options | choices[random.integers(4)]


def apply(image, **options):
    name = next((name for name in ("rank", "percentile") if name in options), "median")
    return getattr(tilepipe, f"{name}_filter")(image, **options)


@pytest.mark.parametrize(
    ("ndim", "sides"), [(1, (1, 90)), (2, (1, 7)), (2, (14, 40)), (3, (1, 4)), (3, (5, 10))], ids=str
)
@given(st.data())
def test_equals_the_oracle(backend, ndim, sides, data):
    image, options = data.draw(cases(ndim, sides))
    oracle.assert_same_bits(apply(image, backend=backend, **options), oracle.rank_filter(image, **options))


@given(cases(2, (1, 12)), st.integers(5, 40), st.integers(5, 40))
def test_dask_equals_the_oracle_for_any_chunks(backend, case, rows, columns):
    import dask.array

    image, options = case
    lazy = dask.array.from_array(image, (rows, columns))
    result = apply(lazy, backend=backend, **options)
    assert result.chunks == lazy.chunks
    oracle.assert_same_bits(result.compute(scheduler="threads"), oracle.rank_filter(image, **options))
