"""Generated expressions, against NumPy. Their arithmetic is exact on whole numbers, so nothing hangs on rounding."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests import oracle
from tests.watchdog import watched as watched
from tilepipe import window_filter

VIEWS = ["w", "w", "w[::-1]", "w[:, ::-1]", "np.roll(w, 1, 1)", "np.arange(w.size).reshape(w.shape) % 5"]
ELEMENTWISE = [
    *("{} + {}", "{} - {}", "abs({}) * 2 - {}", "np.minimum({}, {})", "np.fmax({}, {})", "({} > {}) * 3.0"),
    *("np.where({} <= 4, {}, -1.0)", "np.clip({}, 1, 6) * np.sign({})", "{} // 2 + {} % 3", "np.isnan({}) + 1.0 * {}"),
]
REDUCTIONS = [
    *(f"np.{nan}{name}({{}})" for nan in ("", "nan") for name in ("sum", "min", "max", "median")),
    *(f"np.{name}({{}})" for name in ("ptp", "argmin", "argmax", "count_nonzero")),
    *("np.nanpercentile({}, 25)", "np.any({} == 3)", "np.all({} < 9)", "({})[-1, 0]", "np.sum(({})[w > 2])"),
    *("np.sum({0} == np.max({0}))", "np.nansum(np.nanmax({}, axis=0))", "np.min(({})[1:].sum(1), 0)"),
]


def arrays(depth):
    if not depth:
        return st.sampled_from(VIEWS).map("({})".format)
    others = st.one_of(arrays(depth - 1), numbers(depth - 1))
    return st.builds(
        lambda form, *both: f"({form.format(*both)})", st.sampled_from(ELEMENTWISE), arrays(depth - 1), others
    )


def numbers(depth):
    return st.builds(
        lambda form, array: f"np.float64({form.format(array)})", st.sampled_from(REDUCTIONS), arrays(depth)
    )


@given(
    expression=st.integers(1, 2).flatmap(numbers),
    size=st.sampled_from([(2, 2), (3, 3), (2, 5), (6, 7), (9, 10)]),
    dtype=st.sampled_from(["u1", "i2", "f4", "f8"]),
    nodata=st.sampled_from([None, 0]),
    holes=st.sampled_from(["keep", "fill"]),
    mode=st.sampled_from(oracle.MODES),
)
def test_generated_expressions_agree_with_numpy(expression, size, dtype, watched, backend, nodata, holes, mode):
    function = eval(f"lambda w: {expression}", {"np": np})
    image = np.random.default_rng(0).integers(1 if dtype == "u1" else -9, 10, (12, 19)).astype(dtype)
    image[:2, :3] = image[9, 15] = 0
    options = {"nodata": nodata, "holes": holes, "mode": mode}
    expected = oracle.window_by_window(image, function, size, **options)
    np.testing.assert_array_equal(watched(window_filter, image, function, size, backend=backend, **options), expected)
