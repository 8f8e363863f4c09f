"""Steps that call a function on whole tiles."""

import numpy as np
import pytest
from scipy import ndimage

import tilepipe
from tests.graph import plain
from tests.helpers import noise, read_zarr
from tilepipe import RequestError, RunError

IMAGE = noise((2, 300, 330))
FILE = """
from scipy import ndimage

def blur(tile, sigma):
    result = ndimage.gaussian_filter(tile.astype("f4"), sigma)
    tile[...] = 0
    return result
"""


def blur(tile):
    return ndimage.uniform_filter(tile.astype("f4"), 9)


def test_it_equals_the_function_on_each_whole_plane(calculated, store, tmp_path):
    (file := tmp_path / "f.py").write_text(FILE)
    steps = [{"function": f"{file}:blur", "halo": 8, "args": {"sigma": 2}, "name": "b"}, {"calc": "input - b"}]
    found = calculated(steps, source := store(IMAGE, "zyx"), tile=128, functions=file)
    np.testing.assert_array_equal(found, IMAGE - ndimage.gaussian_filter(IMAGE.astype("f4"), (0, 2, 2)))
    assert tilepipe.verify(calculated.path)["status"] == "intact"
    assert tilepipe.process(source, calculated.path, steps, layout="array")["status"] == "up to date"
    file.write_text(FILE.replace("sigma)\n    tile", "sigma / 2)\n    tile"))
    with pytest.raises(RequestError, match="--update"):
        tilepipe.process(source, calculated.path, steps, layout="array")


def test_it_may_take_the_channels_and_sees_missing_pixels_as_nan(calculated, store):
    def swapped(tile):
        return np.nan_to_num(tile[::-1], nan=77).astype("u1")

    image, floats = plain.holed((2, 20, 30))
    step = {"function": swapped, "halo": {"c": 0, "y": 0, "x": 0}}
    found = calculated(step, store(image, "cyx", chunks=(1, 8, 8), nodata=-1), tile=8, functions=swapped)
    np.testing.assert_array_equal(found, np.where(np.isnan(floats), np.nan, swapped(floats)))


@pytest.mark.parametrize(
    ("function", "message"),
    [(blur, "halo of 3, .* a halo of 6 was enough"), (lambda tile: tile / tile.mean(), "whole tile")],
    ids=["halo", "normalised"],
)
def test_a_result_that_depends_on_the_tiling_fails(function, message, calculated, store):
    with pytest.raises(RunError, match=message):
        calculated({"function": function, "halo": 3}, store(IMAGE, "zyx"), tile=128)
    assert not calculated.path.exists()


def test_one_tile_has_no_seams(calculated, store):
    step = {"function": lambda tile: tile / tile.mean(), "halo": 0}
    np.testing.assert_array_equal(calculated(step, store(IMAGE[0]), samples=0), IMAGE[0] / IMAGE[0].mean())


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"function": blur}, "needs its halo"),
        ({"function": lambda tile: tile[1:], "halo": 0}, "shape that it got"),
        ({"function": lambda tile: 1 / 0, "halo": 0}, "test_functions.py, line .* ZeroDivisionError"),
        ({"function": "median", "halo": 0}, "a file and a function"),
        ({"function": blur, "halo": 4, "size": 3}, "takes no 'size'"),
        ({"function": blur, "halo": 4, "arrays": "cupy"}, "CuPy"),
    ],
)
def test_refusals(step, message, store, tmp_path):
    with pytest.raises(RequestError, match=message):
        tilepipe.process(store(IMAGE[0]), tmp_path / "out.zarr", step, backend="cpu")


@pytest.mark.slow
def test_on_a_cluster(store, tmp_path, placement):
    (file := tmp_path / "f.py").write_text(FILE)
    steps = [{"function": f"{file}:blur", "halo": 4, "args": {"sigma": 1}}, {"function": lambda tile: -tile, "halo": 0}]
    tilepipe.process(store(IMAGE[0]), tmp_path / "out.zarr", steps, tile=128, workers=1, **placement)
    np.testing.assert_array_equal(read_zarr(tmp_path / "out.zarr"), -ndimage.gaussian_filter(IMAGE[0].astype("f4"), 1))


@pytest.mark.gpu
def test_with_cupys_arrays(store, tmp_path):
    step = {"function": lambda tile: tile.device.id + 2.0 * tile, "halo": 0, "arrays": "cupy"}
    tilepipe.process(store(IMAGE[0]), tmp_path / "out.zarr", step, tile=128, backend="cuda")
    np.testing.assert_array_equal(read_zarr(tmp_path / "out.zarr"), 2.0 * IMAGE[0])


def test_a_seam_near_the_edge_gets_the_same_advice(calculated, store):
    with pytest.raises(RunError, match="a halo of 4 was enough"):
        calculated({"function": blur, "halo": 2}, store(IMAGE[0, :70, :70]), tile=64)


@pytest.mark.parametrize("step", [{"function": np.copy, "halo": 0}, {"filter": "sum", "size": 1}])
def test_stored_values_beside_real_ones_are_told_of(step, calculated, store):
    source, steps = (
        store(IMAGE[0, :9, :9], scale_factor=0.5, add_offset=7),
        [{"name": "f", **step}, {"calc": "input - f"}],
    )
    calculated(steps, source, samples=0)
    assert any("--unscale gives it real values" in note for note in calculated.report["notes"])
    assert not calculated(steps, source, samples=0, unscale=True).any()
    assert not any("stored values" in note for note in calculated.report["notes"])


def test_a_masked_result_is_missing(calculated, store):
    def masked(tile):
        return np.ma.masked_less(tile, 99)

    image = noise((20, 30), "u1").astype("f4")
    result = calculated({"function": masked, "halo": 0}, store(image), functions=[masked])
    np.testing.assert_array_equal(result, np.where(image < 99, np.nan, image))
