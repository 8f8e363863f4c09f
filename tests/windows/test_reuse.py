"""A trace is reused only while all that its function can reach stays the same."""

import functools
import math
import types

import dask.array
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tilepipe import window_filter
from tilepipe.arrays.request import Arguments, make_request

GAIN = 2.0
ONES = np.ones((1, 1))


def global_gain(value=1.0):
    return value * GAIN


def times(factor):
    return lambda value=1.0: value * factor


def traced(function):
    window_filter(ONES, function, 1)
    return make_request(ONES.shape, ONES.dtype, Arguments(function, size=1))


class Amplifier:
    def gain(self):
        return GAIN


WAYS = {
    "helper": global_gain,
    "closure": (lambda inner: lambda: inner())(global_gain),
    "default": lambda inner=global_gain: inner(),
    "keyword default": lambda *, inner=global_gain: inner(),
    "nested lists": lambda held=([global_gain],): held[0][0](),
    "dict": lambda held={"gain": global_gain}: held["gain"](),
    "object array": lambda held=np.array([global_gain]): held[0](),  # noqa: B008
    "partial": functools.partial(global_gain, 1.0),
    "method": Amplifier().gain,
    "class": lambda: Amplifier().gain(),
    "vectorize": lambda inner=np.vectorize(global_gain): float(inner(1.0)),  # noqa: B008
    "frompyfunc": lambda inner=np.frompyfunc(global_gain, 1, 1): inner(1.0),  # noqa: B008
    "namespace": lambda: times.__globals__["GAIN"],
    "frame": lambda: (each for each in ()).gi_frame.f_globals["GAIN"],
}


@pytest.mark.parametrize("way", WAYS)
def test_a_global_is_followed(way, monkeypatch):
    def function(window, gain=WAYS[way]):
        return window[0, 0] * gain()

    for gain in 2.0, 3.0:
        monkeypatch.setitem(globals(), "GAIN", gain)
        assert window_filter(ONES, function, 1, backend="cpu") == gain


@pytest.mark.parametrize("holder", [times(1), type("Settings", (), {}), types.ModuleType("numpy"), np, math])
def test_an_attribute_is_followed(holder, monkeypatch):
    for gain in 2.0, 3.0, 2.0:
        monkeypatch.setattr(holder, "own_gain", gain, raising=False)
        assert window_filter(ONES, lambda window: window[0, 0] * holder.own_gain, 1, backend="cpu") == gain


@given(st.lists(st.lists(st.integers(0, 2), max_size=4), min_size=2, max_size=4))
def test_lists_of_closures_share_a_trace_only_if_they_are_alike(choices):
    closures, chain = [times(factor) for factor in (2.0, 3.0, 5.0)], []

    def function(window):
        return window[0, 0] * math.prod([link() for link in chain])

    for choice in choices:
        chain[:] = [closures[each] for each in choice]
        product = math.prod((2.0, 3.0, 5.0)[each] for each in choice)
        assert traced(function).step.program == traced(lambda window, by=product: window[0, 0] * by).step.program


def test_one_list_twice_is_not_two_equal_lists():
    lists = []
    for second_is_first, gain in (True, 2), (False, 3):
        lists[:] = [first := [], first if second_is_first else []]
        assert window_filter(ONES, lambda w: w[0, 0] * (2.0 if lists[0] is lists[1] else 3.0), 1) == gain


def test_an_unchanged_function_keeps_its_trace():
    table, loop = np.ones(3), []
    loop.append(loop)

    def function(window, center, helpers=(global_gain, global_gain)):
        return np.hypot(center, math.pi) * helpers[1]() * table.sum() * len(loop)

    first = traced(function)
    assert traced(function) is first
    table[1] = 2
    assert traced(function).step.program != first.step.program


def test_a_quick_edit_of_a_module_beside_the_file_is_seen(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", False)
    (tmp_path / "f.py").write_text("from gains import GAIN\ndef f(window): return window[0, 0] * GAIN\n")
    results = []
    for gain in 2, 3, 2:
        (tmp_path / "gains.py").write_text(f"GAIN = {gain}.0\n")
        results.append(window_filter(ONES, f"{tmp_path / 'f.py'}:f", 1).item())
    assert results == [2, 3, 2]


def test_the_check_of_a_large_array_calls_the_function_of_that_call():
    image, first, second = np.ones((2048, 2048), "u1"), np.array(2.0), np.array(2.0)

    def scaled(window, gain):
        return window[0, 0] * gain

    window_filter(dask.array.from_array(image), scaled, 1, gain=first)
    first += 1
    assert (window_filter(image, scaled, 1, gain=second) == 2).all()


def test_the_array_behind_a_view_is_followed():
    view = np.ones(2)[:1]
    for gain in 2.0, 3.0:
        view.base[1] = gain
        assert window_filter(ONES, lambda window: window[0, 0] * float(view.base[1]), 1, backend="cpu") == gain
