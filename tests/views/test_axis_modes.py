"""An edge mode for each axis."""

import dask.array
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import tilepipe
from tests import oracle
from tests.helpers import median, noise
from tests.views.test_region import UNWRAPPED, WINDOWS, double_center, spans
from tilepipe import RequestError
from tilepipe.cli.main import cli
from tilepipe.pipeline.file import load_pipeline


@given(st.data())
def test_a_chain_equals_padding_axis_by_axis(filtered, write_tiff, tmp_path, data):
    expected = noise(data.draw(st.tuples(st.integers(1, 30), st.integers(1, 30))))
    source, steps = write_tiff(expected), []
    choices = [st.sampled_from(data.draw(st.sampled_from([UNWRAPPED, UNWRAPPED, ["wrap"]]))) for _ in "yx"]
    for window in data.draw(WINDOWS):
        modes = data.draw(st.tuples(*choices))
        expected = oracle.rank_filter(expected, **window, mode=modes, cval=40000)
        steps.append(median(**window, mode=dict(zip("yx", modes, strict=True)), cval=40000))
    region = data.draw(st.just(np.s_[:, :]) | st.tuples(*map(spans, expected.shape)))
    result = filtered(source, steps, region=region, tile=data.draw(st.sampled_from([None, 7, 16])))
    oracle.assert_same_bits(result, expected[region])
    assert tilepipe.verify(tmp_path / "out.zarr", samples=4)["status"] == "verified"


@pytest.mark.parametrize("modes", [("nearest", "wrap"), ("constant", "mirror"), ("reflect", "nearest")])
def test_programs_equal_scipys_sequence_of_modes(filtered, write_tiff, modes):
    image = noise((30, 40))
    step = {"filter": "max", "size": 5, "mode": f"lon={modes[1]}, lat={modes[0]}", "cval": 65000, "origin": 2}
    expected = image
    for _ in range(2):
        expected = ndimage.maximum_filter(expected, 5, mode=modes, cval=65000, origin=2)
    oracle.assert_same_bits(filtered(write_tiff(image), [step, step], tile=16), expected)


@pytest.mark.parametrize(("flat", "deep"), [("wrap", "z=nearest,y=wrap,x=wrap"), ("interior", "z=wrap,x=mirror")])
def test_a_flat_window_has_no_say_on_z(filtered, write_tiff, flat, deep):
    image, named = noise((5, 14, 18)), dict(part.split("=") for part in deep.split(","))
    expected = oracle.rank_filter(image, (1, 3, 3), mode=flat)
    expected = oracle.rank_filter(expected, 3, mode=[named.get(axis, "reflect") for axis in "zyx"])
    steps = [median(3, mode=flat), median((3, 3, 3), mode=deep)]
    oracle.assert_same_bits(filtered(write_tiff(image), steps, axes="zyx", tile=(2, 8, 8)), expected)


def test_interior_along_one_axis_blanks_a_converted_result(filtered, write_tiff):
    image, modes = noise((14, 18)), ("interior", "wrap")
    expected = oracle.rank_filter(image.astype("f4"), 3, mode=modes, cval=-0.5)
    step = median(3, mode="y=interior,x=wrap", cval=-0.5, dtype="float32")
    oracle.assert_same_bits(filtered(write_tiff(image), step, tile=8), expected)


def test_a_functions_kernel_is_checked_under_its_modes(filtered, write_tiff):
    image = noise((2, 3))
    result = filtered(write_tiff(image), {"filter": double_center, "size": 3, "mode": "x=wrap", "anchor": "corner"})
    np.testing.assert_array_equal(result, 2.0 * np.roll(image, -1, axis=1)[[1, 1]])


def test_equal_modes_are_the_plain_mode(small_tiff, tmp_path, placement):
    def run(mode, **options):
        return tilepipe.process(small_tiff, tmp_path / "out.zarr", median(3, mode=mode), **placement, **options)

    same = ["wrap", {"x": "wrap", "y": "grid-wrap"}, "z=nearest,y=wrap,x=wrap"]
    assert [run(mode)["status"] for mode in same] == ["finished", "up to date", "up to date"]
    assert "mode y=reflect,x=wrap" in run({"x": "wrap"}, update=True)["plan"]
    assert run("x=wrap,y=reflect")["status"] == "up to date"
    assert zarr.open(tmp_path / "out.zarr").attrs["tilepipe"]["steps"][0]["mode"] == "y=reflect,x=wrap"


@pytest.mark.parametrize(
    ("modes", "message"),
    [
        (["t=wrap"], "names the axis 't'"),
        (["x=wrap,lon=wrap"], "at most once"),
        (["x=wrap,nearest"], "at most once"),
        ([{"x": "warp"}], "mode 'warp' is unknown"),
        ([["wrap", "nearest"]], "a mapping of axes to modes"),
    ],
)
def test_bad_modes_are_refused(filtered, small_tiff, modes, message):
    with pytest.raises(RequestError, match=message):
        filtered(small_tiff, [median(3, mode=mode) for mode in modes])


def test_the_flag_and_the_key(small_tiff, tmp_path):
    flags = ["median", str(small_tiff), str(tmp_path / "out.zarr"), "--size", "3", "--cval", "1", "--dry-run", "--mode"]
    cli([*flags, "x=wrap,y=constant"], standalone_mode=False)
    with pytest.raises(RequestError, match="--cval needs"):
        cli([*flags, "x=wrap,y=nearest"], standalone_mode=False)
    (tmp_path / "p.yaml").write_text("version: 1\nsteps: {filter: median, size: 3, mode: {y: constant}, cval: 1}")
    assert load_pipeline(tmp_path / "p.yaml").steps[0]["mode"] == "y=constant"


@pytest.mark.parametrize("modes", [("nearest", "wrap"), ("wrap", "interior"), ("mirror", "constant")])
def test_arrays_take_a_mode_for_each_axis(backend, modes):
    import xarray

    image, options = noise((2, 30, 40)), {"cval": 9, "backend": backend}
    expected = oracle.rank_filter(image, (1, 5, 5), mode=("wrap", *modes), cval=9)
    for array in image, dask.array.from_array(image, (1, 12, 15)):
        result = tilepipe.median_filter(array, 5, mode=modes[::-1], axes=(2, 1), **options)
        oracle.assert_same_bits(np.asarray(result), expected)
    labelled, named = xarray.DataArray(image, dims=("t", "a", "b")), dict(zip("ab", modes, strict=True))
    oracle.assert_same_bits(tilepipe.median_filter(labelled, {"a": 5, "b": 5}, mode=named, **options).data, expected)
    for mode, message in (modes, "2 modes for 3 axes"), (named, "only a DataArray"):
        with pytest.raises(RequestError, match=message):
            tilepipe.median_filter(image, 3, mode=mode)
