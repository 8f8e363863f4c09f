"""SciPy's filters other than the ranks, with SciPy as the oracle. Each new type or window compiles a kernel."""

import ctypes
import inspect

import dask.array
import numpy as np
import pytest
import scipy
import xarray
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

import tilepipe
from tests import oracle
from tests.backends.devices import T4
from tests.backends.hasty import optimising
from tests.helpers import noise
from tests.windows.test_cuda import variants_of
from tilepipe.arrays import linear

NAMES = "convolve correlate minimum_filter maximum_filter uniform_filter gaussian_filter generic_filter"
MODES = ["reflect", "mirror", "nearest", "wrap", "constant"]
WEIGHTS = np.array([[0.1, 0.2, 0.0, 0.1], [0.3, 0.1, 0.1, 0.1]])
CROSS = ndimage.generate_binary_structure(2, 1)
# In a flat part, the order of a sum decides whether its cast drops by one.
IMAGE = np.hstack([noise((24, 20), "u1"), np.kron(noise((2, 3), "u1", seed=1), np.ones((12, 12), "u1"))])
HOLES = noise(IMAGE.shape, "u1", seed=2) < 8


def spread(values, gain, *, offset):
    assert (values.ndim, values.dtype) == (1, np.float64)
    return (values[0] - values[-2]) * gain + offset


CALLS = [
    ("minimum_filter", {"size": 3}),
    ("maximum_filter", {"footprint": CROSS}),
    ("uniform_filter", {"size": 3}),
    ("gaussian_filter", {"sigma": 1.1}),
    ("convolve", {"weights": WEIGHTS}),
    (
        "generic_filter",
        {"function": spread, "size": (2, 3), "extra_arguments": (0.7,), "extra_keywords": {"offset": 1}},
    ),
]


def assert_equals_scipy(name, image, backend, **options):
    expected = getattr(ndimage, name)(image, **options)
    oracle.assert_same_bits(getattr(tilepipe, name)(image, backend=backend, **options), expected)


@pytest.mark.parametrize("name", NAMES.split())
def test_arguments_begin_as_scipys_do(name):
    theirs, ours = (list(inspect.signature(getattr(each, name)).parameters.values()) for each in (ndimage, tilepipe))
    assert [(each.name, each.kind, each.default) for each in ours[: len(theirs)]] == [
        (each.name, each.kind, each.default) for each in theirs
    ]


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        *((name, "u1", options) for name, options in CALLS),
        ("minimum_filter", "u1", {"size": 3, "mode": "constant", "cval": np.inf, "output": "i2"}),
        ("maximum_filter", "u1", {"size": 3, "mode": "constant", "cval": 200.5, "output": "f4"}),
        ("uniform_filter", "u1", {"size": (0, 40), "origin": (5, -7), "mode": "constant", "cval": -0.5}),
        ("uniform_filter", ">u2", {"size": 1}),
        ("gaussian_filter", "f4", {"sigma": (1, 2), "order": (1, 2), "radius": (None, 3), "axes": (1, 0)}),
        ("gaussian_filter", "u1", {"sigma": (0, 3), "truncate": 0.4, "output": float}),
        ("correlate", "u1", {"weights": [1, -2.5], "axes": 0, "origin": -1, "output": "u8"}),
        ("correlate", "u1", {"weights": [[0, 1e-20]]}),
        ("generic_filter", "u1", {"function": lambda v, *k: v[k[0]], "footprint": CROSS, "extra_arguments": (1,)}),
    ],
)
def test_equals_scipy(backend, name, dtype, options):
    assert_equals_scipy(name, IMAGE.astype(dtype), backend, **options)


@settings(max_examples=min(20, settings().max_examples))
@given(st.sampled_from(CALLS), st.sampled_from(MODES), st.integers(0, 255), st.data())
def test_any_image_edge_and_chunks(backend, call, mode, cval, data):
    (name, options), sides = call, st.tuples(st.integers(5, 24), st.integers(5, 56))
    image = IMAGE[tuple(slice(-side, None) for side in data.draw(sides))]
    options = options | {"mode": mode, "cval": cval}
    if name != "gaussian_filter":
        options["origin"] = data.draw(st.tuples(st.integers(-1, 0), st.integers(-1, 1)))
    assert_equals_scipy(name, image, backend, **options)
    lazy = dask.array.from_array(image, data.draw(sides))
    result = getattr(tilepipe, name)(lazy, backend=backend, **options)
    assert (result.chunks, result.dtype) == (lazy.chunks, image.dtype)
    oracle.assert_same_bits(result.compute(scheduler="threads"), getattr(ndimage, name)(image, **options))


@pytest.mark.parametrize("name", ["minimum_filter", "uniform_filter"])
def test_a_box_spans_any_number_of_axes(backend, name):
    assert_equals_scipy(name, noise((4, 5, 6, 7), "u1"), backend, size=3, mode=MODES[:4])


@pytest.mark.parametrize("name", ["uniform_filter", "convolve"])
def test_missing_pixels_are_left_out_of_sums(backend, name):
    ours, theirs, options = getattr(tilepipe, name), getattr(ndimage, name), dict(CALLS)[name]
    image = np.where(HOLES, np.nan, IMAGE)
    expected = theirs(np.nan_to_num(image), **options) / theirs(1.0 - HOLES, **options)
    np.testing.assert_allclose(ours(image, holes="fill", backend=backend, **options), expected)
    np.testing.assert_allclose(ours(image, backend=backend, **options), np.where(HOLES, np.nan, expected))
    np.testing.assert_allclose(ours(image, holes="only", backend=backend, **options), np.where(HOLES, expected, IMAGE))


def test_integers_keep_their_nodata_value_and_scipys_pixels_away_from_it(backend):
    marked = np.where(HOLES, -1, IMAGE.astype("i2"))
    result, is_near = tilepipe.uniform_filter(marked, nodata=-1, backend=backend), ndimage.maximum_filter(HOLES, 3)
    np.testing.assert_array_equal(result == -1, HOLES)
    np.testing.assert_array_equal(result[~is_near], ndimage.uniform_filter(marked)[~is_near])
    means = ndimage.generic_filter(np.where(HOLES, np.nan, IMAGE), np.nanmean, 3).astype("i2")
    np.testing.assert_array_equal(result[is_near & ~HOLES], means[is_near & ~HOLES])
    lazy = tilepipe.uniform_filter(dask.array.from_array(marked, 13), nodata=-1, backend=backend)
    oracle.assert_same_bits(lazy.compute(scheduler="threads"), result)


@pytest.mark.parametrize("holes", ["keep", "fill", "only"])
def test_missing_pixels_are_left_out_of_extremes_and_shown_to_functions(backend, holes):
    marked, options = np.where(HOLES, -1, IMAGE.astype("i2")), {"nodata": -1, "holes": holes, "backend": backend}
    least = ndimage.minimum_filter(np.where(HOLES, 999, marked), 3)
    expected = {"keep": np.where(HOLES, marked, least), "fill": least, "only": np.where(HOLES, least, marked)}[holes]
    oracle.assert_same_bits(tilepipe.minimum_filter(marked, 3, **options), expected)
    oracle.assert_same_bits(tilepipe.generic_filter(marked, np.nanmin, 3, **options), expected)


def test_negative_weights_spread_missing_pixels(backend):
    image = np.where(HOLES, np.nan, IMAGE)
    result = tilepipe.correlate(image, [[1, -1]], backend=backend)
    np.testing.assert_array_equal(result, ndimage.correlate(image, [[1, -1]]))


def test_output_may_be_the_input_and_the_result_never_is(backend):
    image = IMAGE.copy()
    assert not np.shares_memory(tilepipe.gaussian_filter(image, 0, backend=backend), image)
    assert tilepipe.uniform_filter(image, output=image, backend=backend) is image
    oracle.assert_same_bits(image, ndimage.uniform_filter(IMAGE))


def test_data_arrays_name_their_dimensions(backend):
    array = xarray.DataArray(np.stack([IMAGE] * 2), {"band": [1, 2]}, ("band", "y", "x"), "height", {"units": "m"})
    result = tilepipe.gaussian_filter(array.chunk(x=20), {"x": 1.1, "y": 1.1}, mode={"x": "wrap"}, backend=backend)
    assert result.chunks
    expected = ndimage.gaussian_filter(array.data, (0, 1.1, 1.1), mode=("reflect", "reflect", "wrap"))
    xarray.testing.assert_identical(result, array.copy(data=expected))
    marked = xarray.DataArray(np.where(HOLES, -1, IMAGE.astype("i2")), dims=("y", "x"), attrs={"_FillValue": -1})
    result = tilepipe.uniform_filter(marked, {"y": 3, "x": 3}, output=float, backend=backend)
    assert np.isnan(result.attrs["_FillValue"])
    np.testing.assert_array_equal(result.isnull(), HOLES)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("median_filter", {}),
        ("rank_filter", {"rank": 0.5, "size": 3}),
        ("percentile_filter", {"percentile": 101, "size": 3}),
        ("minimum_filter", {}),
        ("maximum_filter", {"size": 3, "axes": (0.5,)}),
        ("uniform_filter", {"size": (3, 3, 3)}),
        ("uniform_filter", {"origin": 2}),
        ("gaussian_filter", {"sigma": 1, "order": -1}),
        ("gaussian_filter", {"sigma": 1, "mode": "interior"}),
        ("convolve", {"weights": [1, 2]}),
        ("correlate", {"weights": WEIGHTS, "output": np.ones(3)}),
        ("generic_filter", {"function": "mean", "size": 3}),
    ],
)
def test_errors_are_scipys_too(name, options):
    with pytest.raises((RuntimeError, TypeError, ValueError)) as theirs:
        getattr(ndimage, name)(IMAGE, **options)
    with pytest.raises(theirs.type) as ours:
        getattr(tilepipe, name)(IMAGE, **options)
    assert isinstance(ours.value, tilepipe.RequestError)


def test_what_would_be_wrong_is_refused():
    with pytest.raises(tilepipe.RequestError, match="no value to mark"):
        tilepipe.uniform_filter(np.full(3, np.nan), 1, output="u1")
    with pytest.raises(tilepipe.RequestError, match="cannot hold the nodata"):
        tilepipe.uniform_filter(IMAGE, nodata=255, output="i1")
    compiled = scipy.LowLevelCallable(ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 1))
    with pytest.raises(tilepipe.RequestError, match="LowLevelCallable"):
        tilepipe.generic_filter(IMAGE, compiled, 3)


def test_the_sums_compile_for_a_gpu(monkeypatch):
    requests = []
    monkeypatch.setattr(linear, "filter_numpy", lambda array, request, *_, **__: requests.append(request) or array)
    tilepipe.gaussian_filter(IMAGE, (0, 3), output="u8")
    tilepipe.uniform_filter(IMAGE, (15, 1))
    tilepipe.convolve(IMAGE, WEIGHTS, nodata=0, output="i2", holes="fill")
    with optimising(False) as compiler:
        for variant in (each for request in requests[:3] for each in variants_of(request.step, T4)):
            assert compiler.cubin_for(variant, T4.architecture).startswith(b"\x7fELF")


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "options"), CALLS)
@pytest.mark.parametrize("nodata", [None, 7])
def test_cupy_arrays_stay_on_their_device(name, options, nodata):
    import cupy

    function = getattr(tilepipe, name)
    result = function(cupy.asarray(IMAGE), nodata=nodata, **options)
    oracle.assert_same_bits(result.get(), function(IMAGE, nodata=nodata, backend="cpu", **options))
