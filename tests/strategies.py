"""Images and steps for Hypothesis. Only the places of an image's values come from a seed, so all else can shrink."""

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import from_dtype

from tests.helpers import awkward_values, noise
from tests.oracle import MODES

# Rows that end just inside or just past a vector.
ODD_WIDTHS = [1, 7, 15, 17, 31, 33, 50, 63, 65]


def values(dtype):
    """The type's limits, labels on both sides of 0, and any other but NaN."""
    labels = np.arange(-3, 5).astype(dtype)
    finite = {"allow_nan": False} if dtype.kind == "f" else {}
    return st.sampled_from(awkward_values(dtype)) | st.sampled_from(labels) | from_dtype(dtype, **finite)


def shapes(*most):
    widths = st.sampled_from([width for width in ODD_WIDTHS if width <= most[-1]]) | st.integers(1, most[-1])
    return st.tuples(*(st.integers(1, length) for length in most[:-1]), widths)


@st.composite
def images(draw, dtype, shapes, nodata=None):
    """A few values that repeat, among noise and missing pixels."""
    shape, seed = draw(shapes), draw(st.integers(0, 255))
    random = np.random.default_rng(seed)
    image = random.choice(np.array(draw(st.lists(values(dtype), min_size=1, max_size=8)), dtype), shape)
    image = np.where(random.random(shape) < draw(st.sampled_from([0, 0.7, 1])), noise(shape, dtype, seed), image)
    for marker in markers(dtype, nodata):
        image[random.random(shape) < draw(st.sampled_from([0, 0.02, 0.7, 0.02, 0, 0.98]))] = marker
    return image


def markers(dtype, nodata):
    return [*([np.nan, -np.nan] if dtype.kind == "f" else []), *([] if nodata is None else [nodata])]


def cvals(dtype, nodata):
    return st.sampled_from(np.array([*awkward_values(dtype), *markers(dtype, nodata)], dtype).tolist())


@st.composite
def chains(draw, sizes, **options):
    """The keywords of one to three medians. `wrap` must apply to all of them or to none."""
    modes, steps = draw(st.sampled_from([[mode for mode in MODES if mode != "wrap"]] * 3 + [["wrap"]])), []
    for size in draw(st.lists(st.sampled_from(sizes), min_size=1, max_size=3)):
        # Each origin compiles a network, so there are few: the halo on both sides, and all of it on either.
        (top, bottom), (left, right) = ((-(side // 2), (side - 1) // 2) for side in size)
        origin = st.sampled_from([(0, 0), (top, right), (bottom, left)])
        drawn = draw(st.fixed_dictionaries({"mode": st.sampled_from(modes), "origin": origin, **options}))
        steps.append({"size": size, **drawn})
    return steps
