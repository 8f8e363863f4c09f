"""Every built-in filter, so that a new one is tested by being declared."""

import numpy as np
import pytest
from scipy import ndimage

import tilepipe
from tests.helpers import noise, read_zarr
from tests.manual import first_table_of
from tilepipe.graph.catalogue import FILTERS
from tilepipe.graph.composites.composite import COMPOSITES
from tilepipe.ops.arguments import parse_arguments

ROWS = {row["name"].strip("`"): row for row in first_table_of("docs/results.md")}


@pytest.fixture
def example_step(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def example_step(name):
        declared = FILTERS[name]
        if declared.example.endswith(".npy"):
            np.save(declared.example, np.arange(12).reshape(3, 4) % 5)
        arguments = parse_arguments([f"{declared.parameter}={declared.example}"] if declared.parameter else [])
        return {"filter": name, **arguments, **({} if "Takes no size" in ROWS[name]["meaning"] else {"size": (3, 4)})}

    return example_step


def test_the_manual_lists_them_with_their_parameters():
    listed = {name: row["parameters"].replace("`", "") for name, row in ROWS.items()}
    assert listed == {name: ", ".join(declared.parameters()) for name, declared in FILTERS.items()}


@pytest.mark.parametrize("name", FILTERS)
def test_the_twin_agrees_with_the_kernel_and_the_type_with_the_manual(name, example_step, filtered, write_tiff):
    image = noise((30, 40), "u1").astype("i2") // 40 * 50 - 100  # few levels, so that ties abound
    image[noise((30, 40), "u1", 1) < 20] = image[8:15, 10:20] = -99
    result = filtered(source := write_tiff(image), example_step(name), nodata=-99, holes="fill", tile=16, spacing="30m")
    assert result.dtype == {"Input's": "i2", "Working float": "f4"}.get(kind := ROWS[name]["result type"], kind)
    report = tilepipe.verify(source.with_name("out.zarr"), backend="cpu", samples=60)
    # Rounding on the way decides a few pixels of what has several operations.
    assert (report["status"], report["windows_undecided"] <= 6 * (name in COMPOSITES)) == ("verified", True), report


@pytest.mark.parametrize("sigma", [0.6, (0.6, 0.6, 0.6), (0.4, 0.9, 0.6), (0, 0.6, 0.9), (0.6, 0, 0)], ids=str)
def test_the_twin_of_a_gaussian_on_a_volume(sigma, filtered, write_tiff, tmp_path):
    image = noise((9, 20, 30), "u1")
    filtered(write_tiff(image), {"filter": "gaussian", "sigma": sigma}, axes="zyx", tile=16)
    expected = ndimage.gaussian_filter(image.astype("f8"), sigma if np.ndim(sigma) else (0, sigma, sigma))
    np.testing.assert_allclose(read_zarr(tmp_path / "out.zarr"), expected, 1e-6)
    report = tilepipe.verify(tmp_path / "out.zarr", backend="cpu")
    assert (report["status"], report["windows"], report["windows_undecided"]) == ("verified", 200, 0), report
