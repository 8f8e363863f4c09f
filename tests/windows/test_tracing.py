"""What tracing refuses, what it remembers, and the check of a kernel against its function."""

import logging
import math
import types

import dask.array
import numpy as np
import pytest

from tests.helpers import noise
from tests.windows import functions
from tilepipe import RequestError, RunError, window_filter

IMAGE = noise((6, 7), "u1")
GAIN = 1.0


def has_a_typo(window):
    return window.meen()


@pytest.mark.untraced
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda window: window, "must return one number"),
        (lambda window: None, "returns None"),
        (lambda window, gain: gain, "--arg NAME=VALUE"),
        (has_a_typo, f"test_tracing.py, line {has_a_typo.__code__.co_firstlineno + 1}: .*meen"),
    ],
)
def test_a_function_of_the_wrong_form(function, message):
    with pytest.raises(RequestError, match=message):
        window_filter(IMAGE, function, 3)


def test_a_changed_function_is_traced_again(monkeypatch):
    settings, table, scale = types.SimpleNamespace(gain=1.0), np.ones(2), 1.0
    readers = [
        lambda window: window[0, 0] * GAIN,
        lambda window: window[0, 0] * settings.gain,
        lambda window: window[0, 0] * float(table[1]),
        lambda window: window[0, 0] * math.sqrt(scale),
    ]
    for reader in readers:
        np.testing.assert_array_equal(window_filter(IMAGE, reader, 1), IMAGE)
    monkeypatch.setitem(globals(), "GAIN", 2.0)
    settings.gain, table[1], scale = 2.0, 2.0, 4.0
    for reader in readers:
        np.testing.assert_array_equal(window_filter(IMAGE, reader, 1), IMAGE * 2.0)


def test_a_function_that_reads_a_file_is_traced_again(tmp_path):
    path = str(tmp_path / "gain.txt")

    def scaled(window):
        return window[0, 0] * np.genfromtxt(path)

    for gain in 2, 3:
        np.savetxt(path, [gain])
        np.testing.assert_array_equal(window_filter(IMAGE, scaled, 1), IMAGE * float(gain))


def test_tracing_leaves_nothing_in_a_users_cache():
    cache = {}
    window_filter(IMAGE, lambda window: np.sum(window * cache.setdefault(window.shape, np.ones(window.shape))), 3)
    assert all(type(each) is np.ndarray for each in cache.values())


def test_dask_fails_only_for_missing_results_that_it_keeps(backend):
    image = np.ones((20, 20), "f4")
    image[:, 8:10] = np.nan
    lazy, options = dask.array.from_array(image, (20, 9)), {"output": "u1", "backend": backend}
    np.testing.assert_array_equal(window_filter(lazy, "mean", 3, holes="fill", **options).compute(), 1)
    with pytest.raises(RunError, match="cannot mark"):
        window_filter(lazy, "mean", 3, **options).compute()


@pytest.mark.parametrize("function", [functions.z_score, functions.skewness, lambda w: w[2, 2] - w.sum() / w.size])
def test_a_flat_float64_image_raises_no_alarm(function, filtered, write_tiff, caplog):
    result = filtered(write_tiff(np.full((20, 20), 271.3)), {"filter": function, "size": 7})
    assert not (abs(result) > 1e-12).any()
    assert "differs" not in caplog.text


def test_arguments_by_keyword_or_in_args():
    result = window_filter(IMAGE, lambda window, size, gain: size + gain * window[0, 0], 1, args={"size": 5}, gain=2)
    np.testing.assert_array_equal(result, 5 + 2.0 * IMAGE)


def test_an_output_array_takes_the_result(backend):
    out = np.zeros(IMAGE.shape, "u1")
    assert window_filter(IMAGE, lambda window: window[0, 0] * 2, 1, output=out, backend=backend) is out
    np.testing.assert_array_equal(out, np.minimum(IMAGE * 2.0, 255))


@pytest.mark.parametrize("mode", ["reflect", "wrap", "interior"])
def test_a_dask_array_gives_the_same_in_the_new_type(mode, backend):
    image = noise((40, 50), "u1") // 32
    lazy = window_filter(
        dask.array.from_array(image, (13, 17)), functions.stability, (4, 7), mode=mode, backend=backend
    )
    assert (lazy.dtype, lazy.chunks[0]) == (np.float64, (13, 13, 13, 1))
    np.testing.assert_array_equal(lazy.compute(), window_filter(image, functions.stability, (4, 7), mode=mode))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_threshold_that_a_plateau_lies_on_is_not_refused(filtered, write_tiff, dtype):
    image = np.full((40, 40), 0.2, dtype)
    image[:5] = 1
    assert filtered(write_tiff(image), {"filter": lambda window: window.mean() > 0.2, "size": 15})[:10].all()


def test_rounding_alone_raises_no_alarm(filtered, write_tiff, caplog):
    def cancels(window):
        return np.nanmean(window * window) - np.nanmean(window) ** 2

    image = np.random.default_rng(0).normal(3000, 1, (40, 40)).astype("f4")
    image[::3, ::4] = np.nan
    with caplog.at_level(logging.WARNING, "tilepipe"):
        assert filtered(write_tiff(image), {"filter": cancels, "size": 5}).dtype == "f4"
    assert "differs" not in caplog.text
