"""What is at the output path before, during and after a job."""

import shutil

import numpy as np
import pytest
import xxhash
import zarr

import tilepipe
from tests import oracle
from tests.helpers import InterruptionError, median, noise, read_zarr, stop_after
from tilepipe import InputError, OutputBusyError, RequestError
from tilepipe.checkpoint.run_folder import TileGrid
from tilepipe.formats.metadata import Metadata
from tilepipe.geometry.regions import Grid
from tilepipe.ops.missing import MissingPolicy
from tilepipe.options import JobOptions
from tilepipe.planner.layout_choice import choose_layout


@pytest.fixture
def out(tmp_path):
    return tmp_path / "results" / "out.zarr"


@pytest.fixture
def run(small_tiff, out):
    return lambda size=3, **options: tilepipe.process(
        small_tiff, out, median(size), backend="cpu", **{"tile": 32} | options
    )


def bare_layout(tiles, chunk):
    choice = choose_layout(JobOptions(), Metadata(), tiles.shape, ("y", "x"))
    return choice.layout(tiles, TileGrid(tiles.tile_shape, chunk), np.dtype("u2"), MissingPolicy(), False)


def expected(size):
    return oracle.rank_filter(noise((100, 120)), size)


def test_the_output_is_sharded_compressed_and_says_what_made_it(run, out, small_tiff):
    assert run(tile=64)["status"] == "finished"
    array = zarr.open_array(out, mode="r")
    assert (array.shards, array.metadata.dimension_names) == ((64, 64), ("y", "x"))
    assert array.compressors[0].to_dict()["configuration"]["cname"] == "zstd"
    record = array.attrs["tilepipe"]
    assert (record["format"], record["version"]) == (2, tilepipe.__version__)
    assert (record["input"]["path"], record["steps"][0]["size"]) == (str(small_tiff), [1, 3, 3])
    assert sorted(path.name for path in out.iterdir()) == ["c", "tilepipe-manifest.json", "zarr.json"]
    assert list(out.parent.iterdir()) == [out]


def test_a_write_returns_its_tile_and_checksum(tmp_path):
    layout = bare_layout(Grid((10, 20), (8, 8)), (4, 4))
    pixels = noise((2, 8))
    assert layout.write_tile(tmp_path, (1, 1), pixels)[:3] == (0, 4, xxhash.xxh3_64_hexdigest(pixels.tobytes()))


@pytest.mark.parametrize(("value", "nodata"), [(-0.0, None), (-np.nan, np.nan)])
def test_pixels_that_only_resemble_the_fill_value_are_stored(write_tiff, out, value, nodata):
    image = np.full((8, 8), value, "f4")
    tilepipe.process(write_tiff(image), out, median(3), nodata=nodata, backend="cpu")
    oracle.assert_same_bits(read_zarr(out), image)


def test_the_same_job_does_nothing_and_another_needs_overwrite(run, out, write_tiff):
    run()
    written = (out / "zarr.json").stat().st_mtime_ns
    assert run(tile=50)["status"] == "up to date"
    with pytest.raises(RequestError, match="--overwrite"):
        run(5)
    assert (out / "zarr.json").stat().st_mtime_ns == written
    run(5, overwrite=True, tile=50)
    oracle.assert_same_bits(read_zarr(out), expected(5))
    assert list(out.parent.iterdir()) == [out]
    write_tiff(noise((100, 120), seed=1))
    with pytest.raises(RequestError, match="another input"):
        run(5)


def test_an_unfinished_output_is_no_image_and_a_rerun_finishes_it(run, out):
    with pytest.raises(InterruptionError):
        run(progress=stop_after(0))
    with pytest.raises(FileNotFoundError):
        zarr.open_array(out, mode="r")
    zarr.open(out)  # leaves an empty group, as a careless look does
    with pytest.raises(InputError, match="unfinished"):
        tilepipe.open(out)
    with pytest.raises(RequestError, match="another job"):
        run(5)
    run(tile=50)
    oracle.assert_same_bits(read_zarr(out), expected(3))


def test_the_old_result_outlives_a_failed_overwrite(run, out):
    run()
    with pytest.raises(InterruptionError):
        run(5, overwrite=True, progress=stop_after(0))
    oracle.assert_same_bits(read_zarr(out), expected(3))


def test_a_rerun_completes_an_interrupted_swap(run, out):
    run()
    shutil.copytree(out, out.with_name("kept"))
    run(5, overwrite=True)
    out.rename(out.with_name(".out.zarr.tilepipe-new"))
    out.with_name("kept").rename(out.with_name(".out.zarr.tilepipe-old"))
    assert run(5)["status"] == "up to date"
    assert list(out.parent.iterdir()) == [out]
    oracle.assert_same_bits(read_zarr(out), expected(5))


def test_a_second_run_is_turned_away(run, out):
    def intrude(done, total):
        for size in 3, 5:
            with pytest.raises(OutputBusyError):
                run(size)

    run(tile=100, progress=intrude)
    oracle.assert_same_bits(read_zarr(out), expected(3))


def test_an_input_that_changes_during_the_run_fails_it(run, out, small_tiff):
    with pytest.raises(InputError, match="changed"):
        run(progress=lambda done, total: done == total and small_tiff.write_bytes(b"other"))
    assert not (out / "zarr.json").exists()


def test_a_worker_that_outlives_its_run_cannot_touch_the_next_result(run, out):
    with pytest.raises(InterruptionError):
        run(5, progress=stop_after(0))
    (stale,) = out.glob("tilepipe-run-*")
    run(overwrite=True)
    layout = bare_layout(Grid((100, 120), (32, 32)), (32, 32))
    with pytest.raises(tilepipe.RunError):
        layout.write_tile(stale, (0, 0), noise((32, 32)))
    stale.mkdir()  # as a write does that was already past the check
    layout.write_tile(stale, (0, 0), noise((32, 32)))
    oracle.assert_same_bits(read_zarr(out), expected(3))


def test_two_arrays_of_one_group_are_different_jobs(tmp_path, out):
    group = zarr.create_group(tmp_path / "in.zarr")
    group.create_array("red", data=noise((9, 9)))
    shutil.copytree(tmp_path / "in.zarr" / "red", tmp_path / "in.zarr" / "green")
    tilepipe.process(tmp_path / "in.zarr", out, median(3), array="red", backend="cpu")
    assert zarr.open_array(out).attrs["tilepipe"]["input"]["array"] == "red"
    with pytest.raises(RequestError, match="another input"):
        tilepipe.process(tmp_path / "in.zarr", out, median(3), array="green", backend="cpu")


def test_a_link_does_not_hide_an_output_inside_the_input(tmp_path):
    zarr.create_array(tmp_path / "in.zarr", data=noise((9, 9)))
    (tmp_path / "link").symlink_to(tmp_path / "in.zarr")
    with pytest.raises(RequestError, match="inside the input"):
        tilepipe.process(tmp_path / "in.zarr", tmp_path / "link" / "out.zarr", median(3))
