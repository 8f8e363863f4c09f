import dask.array
import numpy as np
import pytest
from scipy import ndimage

import tilepipe
from tests.helpers import noise
from tilepipe import RequestError, RunError

STACK, FLAT = noise((4, 20, 30)), noise((20, 30), seed=1) | 1
TEXT = "max(median(a, size=3) / flat, along='t') * mean(flat, along=('y', 'x'))"
EXPECTED = (ndimage.median_filter(STACK, (1, 3, 3)) / FLAT).max(0) * FLAT.mean()


def test_numpy_and_dask():
    np.testing.assert_allclose(tilepipe.calc(TEXT, a=STACK.astype(">u2"), flat=FLAT), EXPECTED, 1e-6)
    lazy = tilepipe.calc(TEXT, a=dask.array.from_array(STACK, (1, 7, 11)), flat=FLAT)
    assert (type(lazy), lazy.dtype) == (dask.array.Array, "f4")
    np.testing.assert_allclose(lazy.compute(scheduler="threads"), EXPECTED, 1e-6)


@pytest.mark.gpu
def test_cupy():
    import cupy

    np.testing.assert_allclose(tilepipe.calc(TEXT, a=cupy.array(STACK), flat=cupy.array(FLAT)).get(), EXPECTED, 1e-6)


def test_a_result_is_never_a_view_of_an_input():
    for text in "a", "channel(a, 1)":
        assert not np.shares_memory(tilepipe.calc(text, a=STACK), STACK)
    np.testing.assert_array_equal(tilepipe.calc("a * b", a=np.arange(5, dtype="u1"), b=np.uint8(2)), 2 * np.arange(5))
    assert tilepipe.calc("sum(a, along=(0, 1, 2))", a=STACK) == np.float32(STACK.sum())


def test_data_arrays_bring_their_names_coordinates_scales_and_nodata():
    xr = pytest.importorskip("xarray")
    coordinates = {"band": ["red", "nir"], "x": ("x", 0.5 * np.arange(30), {"units": "um"}), "y": np.arange(20)}
    stored, attributes = STACK[:2] // 4096, {"_FillValue": 0, "scale_factor": 0.5, "add_offset": 1}
    bands = xr.DataArray(stored, coordinates, ("band", "y", "x"), attrs=attributes)
    gain = xr.DataArray(FLAT.T, dims=("x", "y"))
    result = tilepipe.calc("min(band(a, 'nir'), size='x=0.5um') * gain", a=bands.chunk(x=7), gain=gain)
    assert (result.dims, set(result.coords), result.chunks is None) == (("y", "x"), {"y", "x"}, False)
    assert "scale_factor" not in result.attrs
    np.testing.assert_array_equal(result.values, np.where(stored[1], stored[1] * 0.5 + 1, np.nan) * FLAT)
    with pytest.raises(RequestError, match="one grid"):
        tilepipe.calc("a - b", a=bands, b=bands.assign_coords(y=bands.y + 1))


def test_refusals():
    with pytest.raises(RequestError, match="a is 4 x 20 x 30, b is 20 x 29"):
        tilepipe.calc("a - b", a=STACK, b=FLAT[:, 1:])
    with pytest.raises(RequestError, match="'input' is no image"):
        tilepipe.calc("input + 1", a=STACK)
    with pytest.raises(RunError, match="cannot mark"):
        tilepipe.calc("a > 0", a=np.array([np.nan, 1]))


def test_window_filter_has_every_built_in_and_holes_only(backend):
    found = tilepipe.window_filter(STACK, "tophat", (3, 2), axes=(2, 0), mode="nearest", backend=backend)
    np.testing.assert_array_equal(found, ndimage.white_tophat(STACK, (2, 1, 3), mode="nearest"), strict=True)
    row = np.array([1, 9, 0, 5, 2], "u1")
    assert tilepipe.median_filter(row, 3, nodata=0, holes="only", backend=backend).tolist() == [1, 9, 9, 5, 2]
    assert tilepipe.window_filter(row, "fill", radius=1, nodata=0, backend=backend).tolist() == [1, 9, 7, 5, 2]


def test_the_first_and_the_last_channel_are_planes_as_the_others_are():
    for text, index in ("channel(a, 0)", 0), ("band(a, 1)", 0), ("channel(a, -1)", -1):
        np.testing.assert_array_equal(tilepipe.calc(text, a=STACK), STACK[index], strict=True)
    found = tilepipe.calc("median(a, size=3, channels=[0])", a=STACK)
    np.testing.assert_array_equal(found, [ndimage.median_filter(STACK[0], 3), *STACK[1:]])


def test_dataarrays_beside_weights_plain_arrays_and_another_crs():
    xarray, pyproj = pytest.importorskip("xarray"), pytest.importorskip("pyproj")
    days = np.arange(4).astype("M8[D]").astype("M8[ns]")
    stack = xarray.DataArray(STACK, {"time": days}, ("time", "row", "column"))
    found = tilepipe.calc("w * median(a, size=3)", w=stack[:, 0, 0] * 0 + 1, a=stack)
    np.testing.assert_array_equal(found, ndimage.median_filter(STACK, (1, 3, 3)))
    found = tilepipe.calc("median(a, size='t=3d')", a=stack)
    np.testing.assert_array_equal(found, ndimage.median_filter(STACK, (3, 1, 1)))
    for narrow in stack[0], stack[:1]:
        with pytest.raises(RequestError, match="does not fit into"):
            tilepipe.calc("a + b", a=narrow, b=STACK)
    a, b = (stack.assign_coords(spatial_ref=((), 0, pyproj.CRS(code).to_cf())) for code in (32633, 32634))
    with pytest.raises(RequestError, match=r"33N.*34N"):
        tilepipe.calc("a - b", a=a, b=b)


def test_the_advice_for_a_missing_truth_works():
    a = np.array([[1, np.nan]])
    with pytest.raises(RunError, match=r"\(a > 0\) \* 1"):
        tilepipe.calc("a > 0", a=a)
    np.testing.assert_array_equal(tilepipe.calc("(a > 0) * 1", a=a), a)
    np.testing.assert_array_equal(tilepipe.calc("where(missing(a), False, a > 0)", a=a), [[True, False]])
