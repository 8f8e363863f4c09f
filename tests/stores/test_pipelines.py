"""Pipelines over buckets, and what a rerun of one costs."""

import numpy as np
import pytest
from click.testing import CliRunner
from scipy import ndimage

import tilepipe
from benchmarks.faults import pixels_at
from tests.helpers import noise
from tests.manual import blocks_of
from tests.test_manual import (
    folder,  # noqa: F401
    run_command,
)
from tilepipe.cli.main import cli

IMAGES = [noise((20, 30), seed=seed) for seed in range(12)]


@pytest.fixture
def pipeline(bucket, tmp_path, write_tiff):
    """Gives a function that runs it, and gives the inputs that were not up to date."""
    for number, image in enumerate(IMAGES):
        bucket.upload(write_tiff(image), f"raw/{number}.tif")

    def run(output="clean/{stem}.zarr", step="{filter: median, size: 3}", inputs="raw/*.tif", **options):
        text = f"version: 1\ninputs: {bucket.url}/{inputs}\noutput: '{bucket.url}/{output}'\nsteps: [{step}]"
        (tmp_path / "p.yaml").write_text(text)
        bucket.proxy.requests.clear()
        files = tilepipe.run_pipeline(tmp_path / "p.yaml", backend="cpu", **{"settle": 0} | options)["files"]
        return {each["input"].rpartition("/")[2]: each["status"] for each in files if each["status"] != "up to date"}

    return run


@pytest.mark.slow
@pytest.mark.parametrize("output", ["clean/{stem}.zarr", "raw/{stem}-clean.tif"])
def test_a_rerun_costs_listings_and_sees_what_has_changed(bucket, pipeline, tmp_path, write_tiff, output):
    inputs = "raw/*.tif" if output.startswith("clean") else "raw/[0-9].tif"
    assert set(pipeline(output, inputs=inputs).values()) == {"finished"}
    assert pipeline(output, inputs=inputs) == {}
    assert len(bucket.proxy.requests) <= 12
    assert {each.method for each in bucket.proxy.requests} == {"GET"}
    bucket.upload(write_tiff(IMAGES[0]), "raw/3.tif")
    bucket.put("raw/4.tfw", b"2\n0\n0\n-2\n101\n499\n")
    for key in bucket.contents(output.format(stem=5)):
        bucket.delete(key)
    assert pipeline(output, inputs=inputs) == {"3.tif": "failed", "4.tif": "failed", "5.tif": "finished"}
    assert pipeline(output, inputs=inputs, update=True) == {"3.tif": "finished", "4.tif": "finished"}
    for number, image in (3, IMAGES[0]), (5, IMAGES[5]):
        found = pixels_at(bucket, output.format(stem=number), tmp_path)
        np.testing.assert_array_equal(found, ndimage.median_filter(image, 3))


@pytest.mark.slow
def test_a_changed_function_outdates_all_whatever_the_ledger_says(bucket, pipeline, tmp_path):
    for body, scipy in ("min", ndimage.minimum_filter), ("max", ndimage.maximum_filter):
        (tmp_path / "own.py").write_text(f"def own(window):\n    return window.{body}()\n")
        arguments = {"step": "{filter: 'own.py:own', size: 3}", "inputs": "raw/1*.tif", "update": True}
        assert list(pipeline(**arguments).values()) == ["finished"] * 3
        np.testing.assert_array_equal(pixels_at(bucket, "clean/11.zarr", tmp_path), scipy(IMAGES[11], 3))


@pytest.mark.slow
def test_a_pattern_passes_over_its_own_outputs_and_verify_takes_them_all(bucket, pipeline, tmp_path, folder):  # noqa: F811
    for expected in ["finished"] * 3, []:
        assert list(pipeline("raw/{stem}_{series}.zarr", inputs="raw/1*").values()) == expected
    result = CliRunner().invoke(cli, ["verify", str(tmp_path / "p.yaml"), "--samples=4"], standalone_mode=False)
    assert (result.return_value, result.output.count("is verified")) == (0, 3)


@pytest.mark.slow
def test_the_manuals_commands(bucket, folder):  # noqa: F811
    for name in "scene.tif", "planes":
        bucket.upload(folder / name)
    for words in (words for block in blocks_of("docs/stores.md") for words in block.commands):
        run_command([word.replace("s3://lab", bucket.url) for word in words])
    assert {name.partition("/")[0] for name in bucket.names()} == {"scene.tif", "planes", "smooth.tif", "even.ome.zarr"}


def test_a_store_that_is_still_arriving_is_left_for_the_next_run(bucket, pipeline, tmp_path):
    tilepipe.process(
        f"{bucket.url}/raw/1.tif", f"{bucket.url}/raw/new.zarr", {"filter": "max", "size": 1}, backend="cpu"
    )
    assert pipeline(inputs="raw/*.zarr", settle=600) == {"new.zarr": "deferred"}
    assert pipeline(inputs="raw/*.zarr") == {"new.zarr": "finished"}
    np.testing.assert_array_equal(pixels_at(bucket, "clean/new.zarr", tmp_path), ndimage.median_filter(IMAGES[1], 3))
    assert pipeline(inputs="raw/*.zarr") == {}
    bucket.delete(next(key for key in bucket.names("raw/new.zarr/c/")))
    assert pipeline(inputs="raw/*.zarr") == {"new.zarr": "failed"}
