"""Functions with branches and counts, and those that cannot be traced."""

import contextlib
import logging
import os
import shutil
import threading
import time

import dask.array
import numba
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from tests import oracle
from tests.helpers import noise, read_zarr, steps_of
from tests.sinks.plates import FIELDS, write_plate
from tests.windows import branches, fields
from tests.windows.test_traced import assert_agrees, levels
from tilepipe import RequestError, RunError, generic_filter, process, verify, window_filter
from tilepipe.backends.programs import lowering
from tilepipe.ops.functions import load_function
from tilepipe.planner import resources
from tilepipe.tracing.trace import WindowFunction

untraced = pytest.mark.untraced
CLASSES, MEASUREMENTS = noise((9, 14), "u1") % 8, noise((9, 14), "u1")


def assert_as_generic_filter(function, backend):
    image = (CLASSES if function in fields.ON_CLASSES else MEASUREMENTS).astype("f8")
    result = generic_filter(image, function, 5, backend=backend)
    np.testing.assert_allclose(result, ndimage.generic_filter(image, function, 5), 1e-9, 1e-12)


@pytest.mark.parametrize(
    "function",
    [each for each in fields.ON_CLASSES + fields.ON_MEASUREMENTS if each not in fields.COMPILED + fields.INTERPRETED],
)
def test_the_fields_functions_are_traced(function, backend):
    assert_as_generic_filter(function, backend)


@untraced
@pytest.mark.parametrize("function", fields.COMPILED + fields.INTERPRETED)
def test_the_others_are_called(function, caplog):
    with caplog.at_level(logging.INFO, "tilepipe"):
        assert_as_generic_filter(function, "auto")
    assert ("compiled by Numba" if function in fields.COMPILED else "called in Python") in caplog.text
    assert "fields.py, line" in caplog.text


@pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid value")
@pytest.mark.parametrize("function", branches.ALL)
def test_branches_mean_what_they_do_in_python(function, backend):
    assert_agrees(levels((9, 20), "u1") // 4, function, 3, backend, 1e-7 if "large" in function.__name__ else 2e-5)


def test_unique_takes_all_missing_pixels_as_one(backend):
    assert_agrees(levels((19, 21), "f4", np.nan) // 9, lambda w: np.unique(w, return_counts=True)[1][-1], 3, backend)


def by_python(window, center):
    return float(str(np.nansum(window * np.arange(window.size).reshape(window.shape)))) + np.nan_to_num(center)


@pytest.mark.slow
@untraced
@settings(max_examples=6)
@given(
    size=st.tuples(st.integers(1, 3), st.integers(1, 4), st.integers(2, 5)),
    mode=st.sampled_from(["reflect", "constant", "wrap", "interior"]),
    holes=st.sampled_from(["keep", "fill"]),
    footprint=st.sampled_from([None, "disk"]),
    is_lazy=st.booleans(),
)
def test_calls_see_the_windows_that_kernels_do(size, mode, holes, footprint, is_lazy):
    def traced(window, center):
        return np.nansum(window * np.arange(window.size).reshape(window.shape)) + np.nan_to_num(center)

    image, options = levels((3, 9, 11), "i2", -1), {"mode": mode, "holes": holes, "nodata": -1, "cval": 2}
    given = dask.array.from_array(image, (2, 5, 6)) if is_lazy else image
    result = window_filter(given, by_python, size, footprint, **options)
    np.testing.assert_array_equal(result, window_filter(image, traced, size, footprint, **options))


def loops(window, limit, center):
    value, steps = np.median(window) + center, 0
    while value > limit:
        value, steps = value / 2, steps + 1
    return steps


@pytest.mark.slow
@untraced
def test_numba_takes_arguments_and_leaves_missing_pixels_to_numpy(caplog):
    image = levels((12, 19), "f4", np.nan)
    with caplog.at_level(logging.INFO, "tilepipe"):
        result = window_filter(image, numba.njit(loops), 3, limit=2)
    assert "compiled by Numba" in caplog.text
    np.testing.assert_array_equal(result, oracle.window_by_window(image, lambda w: loops(w, 2, w[1, 1]), 3))


@pytest.mark.slow
@untraced
def test_numbas_median_meets_no_missing_pixel_where_made_up_windows_do_not_lead():
    def halved(window):
        value = np.median(window) if window[1, 1] == 777 else 1.0
        while value > 1:
            value /= 2
        return value

    image = np.full((30, 30), 3.0)
    image[1, :2] = np.nan, 777
    assert np.isnan(window_filter(image, halved, 3)[1, 1])


@untraced
def test_generic_filter_gives_a_called_function_its_extras():
    extras = {"extra_arguments": (10,), "extra_keywords": {"method": "hazen"}}
    expected = ndimage.generic_filter(MEASUREMENTS, np.percentile, 3, **extras)
    np.testing.assert_array_equal(generic_filter(MEASUREMENTS, np.percentile, 3, **extras), expected)


def catches(window):
    try:
        return 1 / int(window[0, 0]) if window[1, 1] > 2 else 5
    except ZeroDivisionError:
        return -1


def hides_a_gap(window):
    try:
        return np.gradient(window, edge_order=2)[0].mean()
    except:  # noqa: E722
        return 2


def suppresses(window):
    with contextlib.suppress(ZeroDivisionError):
        return 1 / int(window[0, 0]) if window[1, 1] > 2 else 5
    return -1


def first_or_none(window):
    try:
        return window[window > 6][0]
    except IndexError:
        return -1


def mode_or_none(window):
    try:
        return np.bincount(window[window > 6].astype(int)).argmax()
    except ValueError:
        return -1


@untraced
@pytest.mark.parametrize("function", [suppresses, first_or_none, mode_or_none])
def test_a_function_that_expects_errors_is_neither_traced_nor_compiled(function, caplog):
    with caplog.at_level(logging.INFO, "tilepipe"):
        assert_agrees(CLASSES, function, 3, "auto")
    assert "called in Python" in caplog.text
    assert "has an `except`" in caplog.text


@untraced
@pytest.mark.parametrize("function", [catches, hides_a_gap, lambda w: np.ma.masked_less(w, 7).mean()])
def test_what_a_kernel_would_get_wrong_is_called(function):
    assert_agrees(CLASSES, function, 3, "auto")


@untraced
def test_a_loop_that_ends_only_for_real_pixels_does_not_hang():
    def settles(window):
        old, new = 0, window[1, 1]
        while abs(new - old) > 0.5:
            old, new = new, window[0, 0]
        return float(str(new))

    assert_agrees(CLASSES, settles, 3, "auto")


@pytest.mark.slow
@untraced
def test_an_error_in_some_window_names_its_line():
    def fails(window):
        if window[1, 1] == 7:
            raise ValueError(f"no {window[1, 1]}")
        return 0

    with pytest.raises(RunError, match=f"test_tiers.py, line {fails.__code__.co_firstlineno + 2}: ValueError: no 7"):
        window_filter(CLASSES, fails, 3)


@untraced
def test_random_numbers_are_drawn_for_each_window_but_state_is_refused():
    random, seen = np.random.default_rng(0), []
    assert len(np.unique(window_filter(CLASSES, lambda w: w[1, 1] + random.random(), 3))) == CLASSES.size
    with pytest.raises(RequestError, match="keeps state"):
        window_filter(CLASSES, lambda w: seen.append(0) or len(seen), 3)


@untraced
def test_cuda_never_falls_back():
    with pytest.raises(RequestError, match=r"cannot run on a GPU.*fields.py, line"):
        generic_filter(CLASSES, fields.skewness, 3, backend="cuda")


SCRIPT = """
import functools, numpy as np
from scipy import stats
GAIN, share = np.load(__file__.replace("trimmed.py", "gain.npy")), functools.cache(lambda: 0.2)

def trimmed(window):  # {comment}
    import neighbour
    return stats.trim_mean(window, share(), None) * GAIN + neighbour.OFFSET
"""


@pytest.mark.slow
@untraced
def test_a_called_function_has_an_identity_and_runs_on_workers(write_tiff, tmp_path):
    source, out, script = write_tiff(MEASUREMENTS), tmp_path / "out.zarr", tmp_path / "trimmed.py"

    def run(comment="", gain=2, offset=1, **options):
        script.write_text(SCRIPT.format(comment=comment))
        np.save(tmp_path / "gain.npy", gain)
        (tmp_path / "neighbour.py").write_text(f"OFFSET = {offset}")
        return process(source, out, {"filter": f"{script}:trimmed", "size": 3}, layout="array", tile=8, **options)

    assert "called in Python for each window" in run(dry_run=True)["plan"]
    assert "trimmed.py, line 8" in run(workers=1)["notes"][0]
    expected = ndimage.generic_filter(MEASUREMENTS.astype("f8"), lambda values: np.sort(values)[1:-1].mean() * 2 + 1, 3)
    np.testing.assert_allclose(read_zarr(out), expected, 1e-6)
    assert run(comment="another")["status"] == "up to date"
    shutil.rmtree(out / "c" / "0")
    assert verify(out, functions=[script], repair=True)["status"] == "repaired"
    np.testing.assert_allclose(read_zarr(out), expected, 1e-6)
    for change in {"gain": 3}, {"offset": 2}:
        with pytest.raises(RequestError, match=r"--update|--overwrite"):
            run(**change)


HIDING_PLACES = {
    "class": "class C:\n  limit = $\nX = C()",
    "static method": "class X:\n  @staticmethod\n  def get(): return $",
    "cached property": "class X:\n  @functools.cached_property\n  def limit(self): return $",
    "enum": "class X(enum.Enum):\n  LIMIT = $",
    "named tuple": "X = collections.namedtuple('X', ['a b', 'b a'][$])(1, 2)",
    "repeated helper": "a, b = (lambda: 1), (lambda: 2)\nX = [a, b, [a, b][$]]",
    "ufunc": "X = np.frompyfunc(lambda value: value + $, 1, 1)",
    "default": "X = collections.defaultdict(lambda: $)",
    "bound method": "X = {1: $}.get, logging.getLogger(__name__)",
    "namesake": "X = [math.sqrt, cmath.sqrt][$]",
    "mask": "X = np.ma.array([999999], mask=[$])",
    "whole module": "import far as X",
    "late import": "def X():\n  import near",
}


@pytest.mark.parametrize("text", HIDING_PLACES.values(), ids=HIDING_PLACES)
def test_an_identity_changes_with_all_that_is_reached_but_not_with_comments(text, tmp_path):
    def identity(number, comment=""):
        imports = "import cmath, collections, enum, functools, logging, math, numpy as np"
        (tmp_path / "near.py").write_text("import far")
        (tmp_path / "far.py").write_text(f"LIMIT = {number}")
        (tmp_path / "own.py").write_text(f"{imports}{comment}\n{text.replace('$', str(number))}\ndef f(w): return X")
        return load_function(f"{tmp_path}/own.py:f", {})._identity()

    assert identity(0) == identity(0, "  # more") != identity(1)


@pytest.mark.slow
@untraced
def test_python_gets_processes_where_they_pay(write_tiff, tmp_path, monkeypatch):
    def process_number(window):
        return float(os.getpid()) + float(str(window[1, 1])) / 256

    monkeypatch.setattr(resources, "_CLUSTER_START_SECONDS", 0)
    monkeypatch.setattr(resources, "CPU_COUNT", 2)
    with dask.config.set(num_workers=2):
        fractions, processes = np.modf(window_filter(MEASUREMENTS, process_number, 3))
    np.testing.assert_array_equal(fractions * 256, MEASUREMENTS)
    assert os.getpid() not in processes

    lock, source = threading.Lock(), write_tiff(MEASUREMENTS)
    for function, where in (
        (process_number, "in 2 workers"),
        (lambda w: lock.locked() + float(str(w[1, 1])), "2 threads\n"),
    ):
        assert where in process(source, tmp_path / "out.zarr", {"filter": function, "size": 3}, dry_run=True)["plan"]
    with pytest.raises(RequestError, match=r"cannot be sent to workers.*lock"):
        process(source, tmp_path / "out.zarr", {"filter": function, "size": 3}, workers=1)


def two_faced(window):
    return window.mean() + (type(window) is np.ndarray) * (window[1, 1] > 5)


@pytest.mark.slow
@untraced
@pytest.mark.parametrize("place", [(50, 60), (21, 18)], ids=str)
def test_one_sample_window_that_differs_leads_to_the_next_tier(place, write_tiff, tmp_path, backend):
    image = np.ones((100, 120), "u1")
    image[place] = 9
    job = write_tiff(image), tmp_path / "out.zarr", {"filter": two_faced, "size": 3}
    if backend == "cuda":
        with pytest.raises(RequestError, match="differs from the function on 1 of 24"):
            process(*job, backend=backend)
        assert not job[1].exists()
    assert "differs from the function on 1 of 24" in process(*job, layout="array")["notes"][0]
    np.testing.assert_allclose(read_zarr(job[1]), oracle.window_by_window(image, two_faced, 3), 1e-6)
    assert process(*job, layout="array")["status"] == "up to date"
    assert verify(job[1], functions=[two_faced])["status"] == "verified"


@pytest.mark.slow
@untraced
@pytest.mark.parametrize("name", ["out.zarr", "out_{series}.zarr"])
def test_the_images_of_a_plate_take_the_next_tier_too(name, tmp_path):
    def differs(window):
        return np.max(window) * (1 + (type(window) is np.ndarray))

    job = write_plate(tmp_path / "plate.zarr"), tmp_path / name, {"filter": differs, "size": (3, 3)}
    assert process(*job)["status"] == "finished"
    field, pixels = next(iter(FIELDS.items()))
    first = tmp_path / name / field if name == "out.zarr" else min(tmp_path.glob("out_*"))
    np.testing.assert_array_equal(read_zarr(first / "0"), ndimage.maximum_filter(pixels, 3, axes=(-2, -1)) * 2.0)
    assert process(*job)["status"] == "up to date"


@untraced
@pytest.mark.parametrize("options", [{}, {"holes": "only", "nodata": 7}], ids=str)
@pytest.mark.parametrize("kind", [np.asarray, dask.array.from_array])
def test_arrays_are_checked_too(kind, options):
    def differs(window):
        return np.nanmax(window) + (type(window) is np.ndarray)

    expected = window_filter(CLASSES, lambda window: np.nanmax(window) + 1, 3, **options)
    np.testing.assert_array_equal(window_filter(kind(CLASSES), differs, 3, **options), expected)


@untraced
def test_a_block_of_a_dask_array_that_differs_fails():
    lazy = window_filter(dask.array.full((9, 9), 999.0), lambda w: (type(w) is np.ndarray) * (w.max() > 500), 3)
    with pytest.raises(RunError, match="differs from the function"):
        lazy.compute()


@untraced
def test_a_function_that_would_take_too_long_to_compile_is_called(monkeypatch, caplog):
    monkeypatch.setattr(lowering, "MOST_OPERATIONS", 20)
    assert_agrees(CLASSES, lambda window: sum(abs(each - window[0, 0]) for each in window.flat), 3, "cpu")
    assert "operations written out" in caplog.text


@untraced
def test_the_time_ahead_counts_the_calls_and_not_the_making_ready_for_them(monkeypatch):
    own = WindowFunction.surroundings
    monkeypatch.setattr(WindowFunction, "surroundings", lambda self: time.sleep(0.005) or own(self))
    monkeypatch.setattr("tilepipe.ops.calls._QUICK_SECONDS", 60)
    (step,) = steps_of({"filter": lambda window: len(set(window.flat)), "size": 3}, "u1")
    assert 0 < step.calls.python_seconds < 0.005
