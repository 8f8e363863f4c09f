"""The files under pipelines/, as they are."""

import configparser
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import tifffile
import zarr
from scipy import ndimage

import tilepipe
from tests import oracle
from tests.formats.readers import gdal_open, main_array, write_geotiff
from tests.helpers import ROOT, noise, read_zarr, write_settled

EXAMPLES = ROOT / "pipelines"


def despiked(image, size, threshold, **options):
    middle = oracle.rank_filter(image, size, **options)
    return np.where(abs(image.astype(float) - middle) > threshold, middle, image)


@pytest.mark.slow
@pytest.mark.parametrize("is_in_counts", [True, False])
def test_microscopy(is_in_counts, tmp_path, placement):
    stack = noise((4, 2, 20, 30)) // 32
    stack = stack if is_in_counts else stack.astype("f4") / 2048
    write_settled(tmp_path / "stacks" / "cells.ome.tif", stack, metadata={"axes": "ZCYX"})
    report = tilepipe.run_pipeline(shutil.copy(EXAMPLES / "microscopy.yaml", tmp_path), **placement)
    smooth = oracle.rank_filter(despiked(stack, (1, 1, 3, 3), 500), (3, 1, 5, 5))
    expected = ndimage.gaussian_filter(smooth.astype(float), (0, 0, 1, 1)).swapaxes(0, 1)
    result = main_array(tmp_path / "denoised" / "cells.ome.zarr")[...]
    np.testing.assert_allclose(result, expected, 1e-6)
    assert tilepipe.verify(report["files"][0]["output"], samples=5)["status"] == "verified"


def test_elevation(tmp_path):
    heights = (noise((30, 40), "u1") // 8).astype("f4")
    heights[10:12, 20:23] = -9999
    (tmp_path / "dems").mkdir()
    write_geotiff(tmp_path / "dems" / "hill.tif", heights[None], nodata=-9999)
    tilepipe.run_pipeline(shutil.copy(EXAMPLES / "elevation.yaml", tmp_path), backend="cpu", settle=0)
    disk = ((np.indices((5, 5)) - 2) ** 2).sum(axis=0) <= 4
    clean = oracle.rank_filter(despiked(heights, 5, 15, nodata=-9999, holes="fill"), footprint=disk)
    with gdal_open(tmp_path / "stability" / "hill.zarr") as result:
        assert result.crs.to_epsg() == 32633
        np.testing.assert_allclose(
            result.read(1), oracle.window_by_window(clean, lambda w: np.mean(w == w.max()), (4, 7))
        )


@pytest.fixture
def run_example(tmp_path, placement):
    def run(name, **settings):
        report = tilepipe.run_pipeline(shutil.copy(EXAMPLES / name, tmp_path), settle=0, **placement, **settings)
        assert report["counts"] == {"finished": 1}, report["files"][0]["error"]

    return run


def test_slide(run_example, tmp_path):
    cells, flat = noise((2, 30, 40)) // 16, noise((30, 40), seed=1) // 64 + 2000
    write_settled(
        tmp_path / "slides/a.ome.tif", cells, metadata={"axes": "CYX", "PhysicalSizeY": 5, "PhysicalSizeX": 5}
    )
    write_settled(tmp_path / "flat.tif", flat)
    run_example("slide.yaml")
    even = cells / flat * flat.mean()
    expected = np.maximum(even - ndimage.median_filter(even, (1, 5, 5)), 0)
    np.testing.assert_allclose(tifffile.imread(tmp_path / "clean/a.ome.tif"), expected, atol=0.501)


def test_calcium(run_example, tmp_path):
    frames = noise((50, 6, 40)) | 1
    write_settled(tmp_path / "recordings/a.ome.tif", frames, metadata={"axes": "TYX", "TimeIncrement": 1.5})
    run_example("calcium.yaml")
    baseline = ndimage.percentile_filter(frames, 8, (41, 1, 1)).astype(float)
    np.testing.assert_allclose(main_array(tmp_path / "dff/a.ome.zarr")[...], frames / baseline - 1, 1e-6, 1e-7)
    np.testing.assert_allclose(tifffile.imread(tmp_path / "peaks/a.ome.tif"), (frames / baseline - 1).max(0), 1e-6)


def test_composite(run_example, tmp_path):
    scenes, classes = noise((6, 2, 20, 30)), noise((6, 20, 30), "u1") % 8
    classes[0] = 5
    (tmp_path / "scenes").mkdir()
    for day, bands in enumerate(scenes, 1):
        write_geotiff(tmp_path / f"scenes/2026060{day}_bands.tif", bands)
    zarr.create_array(tmp_path / "classes.zarr", data=classes, dimension_names=["time", "y", "x"])
    run_example("composite.yaml")
    with gdal_open(tmp_path / "composite.tif") as result:
        assert result.crs.to_epsg() == 32633
        clear = np.where(np.isin(classes, [4, 5, 6])[:, None], scenes, np.nan)
        np.testing.assert_array_equal(result.read(), np.nanmedian(clear, 0))


@pytest.fixture
def site(tmp_path):
    """A folder with the nightly pipeline and one input; and the command under bin/."""
    shutil.copy(EXAMPLES / "nightly.yaml", tmp_path)
    write_settled(tmp_path / "incoming" / "monday" / "a.tif", noise((40, 50)))
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "tilepipe").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m tilepipe "$@" --backend cpu\n')
    (tmp_path / "bin" / "scontrol").write_text('#!/bin/sh\necho "$@" >> requeued\n')
    for tool in (tmp_path / "bin").iterdir():
        tool.chmod(0o755)
    return tmp_path


@pytest.mark.slow
def test_nightly_from_cron_and_then_from_systemd(site):
    def run(line):
        line = line.replace("/opt/tilepipe", str(site)).replace("/srv/images", str(site))
        result = subprocess.run(line, shell=True, capture_output=True, text=True, timeout=300)
        return (
            result.returncode,
            bool(result.stderr),
            json.loads((site / "reports" / "last.json").read_text())["counts"],
        )

    cron = (EXAMPLES / "scheduling" / "crontab").read_text().splitlines()[-1]
    assert run(cron.split(maxsplit=5)[5]) == (0, False, {"finished": 1})
    write_settled(site / "incoming" / "monday" / "a.tif", noise((40, 51)))
    (site / "incoming" / "b.tif").write_bytes(b"II*\0")
    units = configparser.ConfigParser()
    units.read(EXAMPLES.glob("scheduling/tilepipe-nightly.*"))
    assert units["Timer"]["OnCalendar"].endswith("02:30")
    assert run(units["Service"]["ExecStart"]) == (0, True, {"deferred": 1, "finished": 1})
    oracle.assert_same_bits(read_zarr(site / "filtered" / "monday" / "a.zarr"), oracle.rank_filter(noise((40, 51)), 15))


@pytest.mark.slow
def test_the_slurm_script_requeues_and_the_next_start_resumes(site):
    write_settled(site / "incoming" / "monday" / "a.tif", noise((400, 400)))
    environment = os.environ | {"PATH": f"{site / 'bin'}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    script = ["bash", EXAMPLES / "scheduling" / "requeue.sbatch", "nightly.yaml", "--tile", "16", "-q"]
    job = subprocess.Popen(script, cwd=site, env=environment)
    while not any(site.glob("filtered/monday/*/*/tilepipe-journal.txt")):
        assert job.poll() is None
        time.sleep(0.01)
    job.send_signal(signal.SIGUSR1)
    assert (job.wait(60), (site / "requeued").read_text()) == (143, "requeue 7\n")
    assert subprocess.run(script, cwd=site, env=environment, timeout=300).returncode == 0
    (report,) = json.loads((site / "tilepipe-7.json").read_text())["files"]
    assert (report["status"], report["tiles_kept"] > 0) == ("finished", True)
    assert (site / "requeued").read_text() == "requeue 7\n"


@pytest.mark.slow
def test_the_slurm_script_for_several_nodes(site, backend):
    node = f'dask {"cuda" * (backend == "cuda")} worker "${{@:7}}" &\n'
    tools = {
        "srun": f"trap 'kill $(jobs -p); wait' TERM\n{node * 2}wait",  # both nodes are this machine
        "python": f'exec "{sys.executable}" "$@"',
        "dask": 'exec python -m dask "$@"',
        "tilepipe": 'exec python -m tilepipe "$@"',
    }
    for name, text in tools.items():
        (site / "bin" / name).write_text(f"#!/usr/bin/env bash\n{text}\n")
        (site / "bin" / name).chmod(0o755)
    slurm = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2", "SLURM_GPUS_ON_NODE": "1", "SLURM_CPUS_PER_TASK": "2"}
    environment = os.environ | slurm | {"PATH": f"{site / 'bin'}:{os.environ['PATH']}"}
    script = ["bash", EXAMPLES / "scheduling" / "nodes.sbatch", "lo", "nightly.yaml", "--backend", backend]
    assert subprocess.run(script, cwd=site, env=environment, timeout=400).returncode == 0
    (report,) = json.loads((site / "tilepipe-7.json").read_text())["files"]
    assert ("4 threads in 2 " if backend == "cpu" else "4 streams in 2 ") in report["plan"]
    assert ("of tls://" in report["plan"], list(site.glob("scheduler-*"))) == (True, [])
    oracle.assert_same_bits(read_zarr(site / "filtered" / "monday" / "a.zarr"), oracle.rank_filter(noise((40, 50)), 15))
