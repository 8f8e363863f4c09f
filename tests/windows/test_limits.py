"""Every filter but the ranks ends, and agrees with NumPy: on negative values, each type's limits, and odd widths.

A kernel takes far longer to compile than to run, so each test keeps to one, and Hypothesis draws the images.
TILEPIPE_EXAMPLES adds kernels.
"""

import contextlib
import itertools
import os
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from tests import oracle, strategies
from tests.helpers import awkward_values
from tests.watchdog import KernelFailure, Watchdog
from tests.watchdog import watched as watched
from tilepipe import window_filter
from tilepipe.expressions.loops import repeat
from tilepipe.expressions.operations import add, less
from tilepipe.ops import statistics
from tilepipe.ops.formula import Formula

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# The lists' lengths share no factor, so stepping through all of them together meets every combination.
TYPES = ["i2", "f4", "i1", "u8", "f8", "i8", "u1", "f2", "i4", "bool", "u4", "u2"]
RING = np.pad(np.zeros((3, 5), bool), 1, constant_values=True)
# On both sides of the sizes at which loops give way to scans, and sorting networks to bisection.
WINDOWS = [np.ones((9, 11), bool), np.ones((3, 3), bool), np.ones((7, 7), bool), RING, np.tri(13, dtype=bool)]
NODATA = [None, 0, None, 2, None, 4, 3]  # which of the type's awkward values
KERNELS_EACH = max(2, settings().max_examples // 12)
FEW_IMAGES = settings(max_examples=15)


def kernels(filters):
    def kernel(number, name):
        dtype, choice = np.dtype(TYPES[number % len(TYPES)]), NODATA[number % len(NODATA)]
        nodata = None if choice is None else awkward_values(dtype).take(choice, mode="wrap").item()
        footprint, holes = WINDOWS[number % len(WINDOWS)], "fill" if number % 11 % 2 else "keep"
        label = f"{getattr(name, '__name__', name)}-{dtype}-{footprint.sum()}-{nodata}-{holes}"
        return pytest.param(name, dtype, {"footprint": footprint, "nodata": nodata, "holes": holes}, id=label)

    numbers = itertools.count()
    cases = [kernel(next(numbers), name) for name in filters for _ in range(KERNELS_EACH)]
    return pytest.mark.parametrize(("name", "dtype", "options"), cases)


def draw_case(data, dtype, options):
    image = data.draw(strategies.images(dtype, strategies.shapes(11, 70), options["nodata"]))
    mode = data.draw(st.sampled_from([mode for mode in oracle.MODES if mode != "interior"]))
    return image, options | {"mode": mode, "cval": data.draw(strategies.cvals(dtype, options["nodata"]))}


def working_float(dtype):
    return np.dtype("f4" if dtype == "f4" or dtype.itemsize <= 2 else "f8")


def windows_of(image, footprint, nodata, holes, mode, cval):
    """Each window's values, with the missing ones masked; and which pixels have no result."""
    values = oracle.windows_of(image, None, footprint, mode, cval, 0, "center")[0][..., footprint]
    absent, own = ((each != each) | (nodata is not None and each == nodata) for each in (values, image))
    return np.ma.array(values, mask=absent), absent.all(-1) | (own & (holes == "keep"))


def commonest(values):
    different, counts = np.unique(values, return_counts=True)
    return different[counts.argmax()]


EXACT = {
    "majority": commonest,
    "min": np.min,
    "max": np.max,
    "range": lambda values: float(values.max().item() - values.min().item()),
    "stability": lambda values: np.mean(values == values.max()),
}


@kernels(EXACT)
@FEW_IMAGES
@given(data=st.data())
def test_exact_statistics(watched, backend, name, dtype, options, data):
    image, options = draw_case(data, dtype, options)
    result = watched(window_filter, image, name, backend=backend, **options)
    windows, is_hole = windows_of(image, **options)
    is_pixel = name in ("majority", "min", "max")
    assert result.dtype == (dtype if is_pixel else working_float(dtype))
    pairs = zip(windows.data[~is_hole], windows.mask[~is_hole], strict=True)
    expected = np.array([EXACT[name](values[~absent]) for values, absent in pairs], result.dtype)
    np.testing.assert_array_equal(result[~is_hole], expected)
    marks = result[is_hole]
    assert np.all((marks != marks) | (is_pixel and marks == options["nodata"]))


@kernels(["despike"])
@FEW_IMAGES
@given(data=st.data())
def test_despike(watched, backend, name, dtype, options, data):
    image, options = draw_case(data, dtype, options)
    result = watched(window_filter, image, name, threshold=2.5, backend=backend, **options)
    median = oracle.rank_filter(image, **options)
    is_spike = abs(image.astype(object) - median.astype(object)) > 2.5
    is_missing = (image != image) | (image == options["nodata"])
    np.testing.assert_array_equal(result, np.where(is_spike | is_missing, median, image))


@kernels(["sum", "mean", "std", "convolve", "gaussian"])
@FEW_IMAGES
@given(data=st.data())
def test_sums(watched, backend, name, dtype, options, data):
    image, options = draw_case(data, dtype, options)
    footprint = options.pop("footprint")
    shape, weights = {"footprint": footprint}, 1.0 * footprint
    if name == "convolve":
        weights *= np.arange(weights.size).reshape(weights.shape) % 4 + 1
        shape = {"weights": np.flip(weights)}
    elif name == "gaussian":
        shape = {"sigma": [side // 2 / 4 for side in footprint.shape]}
        weights = ndimage.gaussian_filter(
            np.pad([[1.0]], [[side // 2] for side in footprint.shape]), mode="constant", **shape
        )
    result = watched(window_filter, image, name, backend=backend, **shape, **options)

    windows, is_hole = windows_of(image, weights > 0, **options)
    values, weights = windows.filled(0).astype("f8"), weights[weights > 0]
    expected, covered = (values * weights).sum(-1), (~windows.mask * weights).sum(-1)
    largest = np.abs(values, where=np.isfinite(values), out=np.zeros_like(values)).max(-1)
    if name == "std":
        expected = np.std(values, -1, where=~windows.mask)
    elif name != "sum":
        expected = expected / covered * (1 if name == "mean" else weights.sum())
    expected = np.where(is_hole, np.nan, expected).astype(working_float(dtype))
    assert result.dtype == expected.dtype
    # Where float64 itself may overflow, the order of the terms decides.
    is_safe = is_hole | (largest < (1e150 if name == "std" else 1e300))
    slack = 1e-13 * weights.sum() * largest + (1e-150 if dtype == "f8" else np.finfo(result.dtype).smallest_subnormal)
    is_close = np.isclose(result, expected, 2 * np.finfo(result.dtype).eps, slack, equal_nan=True)
    assert is_close[is_safe].all(), (result[~is_close & is_safe], expected[~is_close & is_safe])


def above_the_least(window):
    return np.nanpercentile(window[window > np.nanmin(window)], 30, method="lower")


def of_negated(window):
    return np.nanpercentile(-window, 60, method="higher")


def of_small_integers(window):
    return 1.0 * np.percentile(np.nan_to_num(window).clip(-128, 127).astype("i1"), 50, method="lower")


def second_greatest(window):
    return np.sort(window, axis=None)[-2]


@pytest.mark.slow
@kernels([above_the_least, of_negated, of_small_integers, second_greatest])
@settings(max_examples=8)
@given(data=st.data())
def test_functions_that_select(watched, backend, name, dtype, options, data):
    image, options = draw_case(data, dtype, options)
    result = watched(window_filter, image, name, backend=backend, **options)
    np.testing.assert_array_equal(result, oracle.window_by_window(image, name, dtype=working_float(dtype), **options))


@pytest.mark.parametrize("size", [7, 9])
def test_majority_ends_beside_the_last_row_and_column(watched, backend, size):
    """A scan finds these windows' least values, but not for the windows past the edge that share their loop."""
    labels = np.random.default_rng(0).integers(-1, 5, (1003, 1000), "i2")
    votes = [ndimage.correlate((labels == label).astype("u1"), np.ones((size, size))) for label in range(-1, 5)]
    result = watched(window_filter, labels, "majority", size, backend=backend)
    np.testing.assert_array_equal(result, np.argmax(votes, axis=0) - 1)


def counted_up(images, backend):
    def formula(self, around):
        (count,) = repeat((around.center,), lambda state: (add(*state, 1),), lambda state: less(*state, 200), 100, [])
        return Formula(count, of_floats=False)

    statistics.Majority.formula = formula
    return [window_filter(image, "majority", 1, backend=backend) for image in images]


@pytest.mark.slow
def test_a_loop_ends_at_its_bound_or_when_the_real_windows_are_done(backend):
    with contextlib.closing(Watchdog()) as watchdog:
        bounded, done = watchdog(counted_up, [np.full((3, 33), first, "i4") for first in (-7, 150)], backend)
    assert (bounded == 93).all()
    assert (done == 200).all()


def test_nothing_is_divided_by_zero_past_a_rows_end(watched, backend):
    def remainders(window):
        whole = np.rint(window).astype("u4")
        return np.sum(np.fmod(whole[1, 1], whole))

    image = np.random.default_rng(0).integers(0, 50, (5, 50), "i2")
    result = watched(window_filter, image, remainders, 5, backend=backend)
    np.testing.assert_array_equal(result, oracle.window_by_window(image, remainders, 5))


def test_the_watchdog_outlives_a_hang_and_a_crash():
    with contextlib.closing(Watchdog(seconds=0.2)) as watchdog:
        for call in (time.sleep, 1000), (os._exit, 1):
            with pytest.raises(KernelFailure):
                watchdog(*call)
