import json
import os
import shutil
import threading
import time

import numpy as np
import pytest
import tifffile
import zarr

import tilepipe
from tests import oracle
from tests.helpers import InterruptionError, median, noise, read_zarr, run_cli, stop_after, write_settled
from tilepipe import InputError, RequestError
from tilepipe.formats.sinks.sink import held
from tilepipe.formats.tiff.source import TiffSource


def statuses(report):
    return {os.path.basename(each["input"]): each["status"] for each in report["files"]}  # noqa: PTH119


def times_in(folder):
    return {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))}


def run(path, **options):
    return tilepipe.run_pipeline(path, **{"backend": "cpu"} | options)


@pytest.mark.parametrize("mode", oracle.MODES)
def test_three_steps_equal_three_runs(pipeline, placement, mode):
    edge = {"mode": mode, **({"cval": 77} if mode in ("constant", "interior") else {})}
    steps = [median(4, **edge), {"filter": "range", "size": [3, 4], **edge}, {"filter": "max", "size": 7, **edge}]
    run(pipeline(inputs="raw/a1.tif", steps=json.dumps(steps)), tile=16, **placement)
    source = pipeline.folder / "raw" / "a1.tif"
    for number, step in enumerate(steps):
        source = tilepipe.process(source, pipeline.folder / f"{number}.zarr", step, **placement)["output"]
    oracle.assert_same_bits(read_zarr(pipeline.folder / "clean" / "a1.zarr"), read_zarr(source))


@pytest.mark.slow
def test_one_cluster_serves_all_files_and_a_second_run_writes_nothing(backend, pipeline, monkeypatch):
    from tilepipe.runtime import cluster

    starts, own = [], cluster.start_cluster
    monkeypatch.setattr(cluster, "start_cluster", lambda resources: starts.append(resources) or own(resources))
    path = pipeline(f"cluster: {{backend: {backend}, workers: 1}}")
    assert list(statuses(tilepipe.run_pipeline(path)).items()) == [(f"a{n}.tif", "finished") for n in (1, 2, 10)]
    for seed, name in enumerate(["a1", "a2", "a10"]):
        expected = oracle.rank_filter(noise((40, 50), seed=seed), 3)
        oracle.assert_same_bits(read_zarr(pipeline.folder / "clean" / f"{name}.zarr"), expected)
    before = times_in(pipeline.folder)
    assert tilepipe.run_pipeline(path)["counts"] == {"up to date": 3}
    assert (times_in(pipeline.folder), len(starts)) == (before, 1)


def test_small_files_run_side_by_side(pipeline, monkeypatch):
    monkeypatch.setattr("tilepipe.planner.resources.CPU_COUNT", 3)
    together, own = threading.Barrier(3, timeout=60), TiffSource.read_into
    monkeypatch.setattr(TiffSource, "read_into", lambda *arguments: (together.wait(), own(*arguments))[1])
    assert run(pipeline())["counts"] == {"finished": 3}


def test_a_bad_file_is_reported_while_the_rest_go_on(pipeline):
    raw = pipeline.folder / "raw"
    (raw / "a0.tif").write_text("no image")
    write_settled(raw / "a3.tif", noise((64, 64)), compression="zlib")
    (raw / "a3.tif").write_bytes((raw / "a3.tif").read_bytes()[:-99] + bytes(99))
    path = pipeline(inputs="[raw/*.tif, absent.tif]")
    result = run_cli("run", path, "-q", "--backend", "cpu", "--settle", 0, "--report", raw / "r.json")
    report = json.loads((raw / "r.json").read_text())
    assert (result.returncode, report["format"], report["status"]) == (1, 2, "failed")
    failed = [name for name, status in statuses(report).items() if status == "failed"]
    assert (failed, report["counts"]["finished"]) == (["a0.tif", "a3.tif", "absent.tif"], 3)
    assert all(each["error"] in result.stderr for each in report["files"] if each["error"])
    assert len(result.stderr.splitlines()) == 4
    assert sorted(each.name for each in (pipeline.folder / "clean").iterdir()) == ["a1.zarr", "a10.zarr", "a2.zarr"]


def test_a_held_output_is_skipped_and_exits_75(pipeline):
    with held(pipeline.folder / "clean" / "a2.zarr"):
        result = run_cli("run", pipeline(), "--backend", "cpu")
    assert (result.returncode, "2 written, 1 held by another run" in result.stderr) == (75, True), result.stderr


@pytest.mark.slow
def test_an_interrupted_batch_resumes(pipeline):
    def stop(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        run(pipeline(), tile=8, progress=stop)
    assert "stopped" in statuses(caught.value.report).values()
    assert sum(each["tiles_computed"] for each in run(pipeline())["files"]) < 3 * 35 / 2
    assert all(tilepipe.verify(out)["status"] == "verified" for out in (pipeline.folder / "clean").iterdir())


@pytest.mark.parametrize(
    ("inputs", "output", "message"),
    [
        ("raw/*.tif", "one.zarr", r"a1\.tif and .*a2\.tif would both be written to"),
        ("'**/*.tif'", "clean/{stem}.zarr", "would both be written to"),
        ("[raw/a1.tif, a1.zarr]", "'{stem}.zarr'", "the input itself"),
        ("[raw/a1.tif, raw]", "raw/{name}.zarr", "inside"),
    ],
)
def test_clashes_are_refused_before_anything_is_written(pipeline, inputs, output, message):
    write_settled(pipeline.folder / "other" / "a1.ome.tif", noise((9, 9)))
    path = pipeline(inputs=inputs, output=output)
    before = times_in(pipeline.folder)
    with pytest.raises(RequestError, match=message):
        run(path, overwrite=True)
    assert times_in(pipeline.folder) == before


def test_folders_are_mirrored_and_own_outputs_are_no_inputs(pipeline):
    zarr.create_array(pipeline.folder / "raw" / "day 1" / "b.zarr", data=noise((9, 9)))
    path = pipeline(inputs="[raw/**/*.zarr, raw/*.tif, raw/a1.tif]", output="raw/{folders}/{stem}-clean.zarr")
    assert [run(path, settle=0)["counts"] for _ in range(2)] == [{"finished": 4}, {"up to date": 4}]
    assert (pipeline.folder / "raw" / "day 1" / "b-clean.zarr" / "zarr.json").exists()
    assert run(path, inputs=pipeline.folder / "raw" / "day 1" / "b.zarr", settle=0)["counts"] == {"up to date": 1}
    shutil.rmtree(pipeline.folder / "raw" / "day 1" / "b.zarr")
    assert run(path, settle=0)["counts"] == {"up to date": 3}


def test_no_match_is_an_error_unless_it_is_allowed(pipeline):
    with pytest.raises(InputError, match="allow_empty"):
        run(pipeline(inputs="raw/*.tiff"))
    assert run(pipeline("allow_empty: true", inputs="raw/*.tiff"))["files"] == []
    with pytest.raises(InputError, match="No such file"):
        run(pipeline("allow_empty: true", inputs="unmounted/*.tif"))


def test_files_that_are_still_being_written_are_left(pipeline):
    raw, path = pipeline.folder / "raw", pipeline("settle: 600")
    os.utime(raw / "a2.tif")
    with (raw / "a1.tif").open("ab"):
        report = run(path)
    assert statuses(report) == {"a1.tif": "deferred", "a2.tif": "deferred", "a10.tif": "finished"}
    assert report["status"] == "finished"
    assert run(path, settle=0)["counts"] == {"finished": 2, "up to date": 1}


@pytest.mark.slow
def test_a_file_that_grows_now_and_then_is_left(pipeline):
    path, done = pipeline.folder / "raw" / "a1.tif", threading.Event()

    def append():
        while not done.wait(0.1):
            tifffile.imwrite(path, noise((40, 50)), append=True)

    (writer := threading.Thread(target=append)).start()
    try:
        time.sleep(0.3)
        assert statuses(run(pipeline()))["a1.tif"] == "deferred"
    finally:
        done.set()
        writer.join()


def test_a_file_that_changes_during_its_run_is_left_and_needs_no_overwrite(pipeline):
    source, path = pipeline.folder / "raw" / "a1.tif", pipeline(inputs="raw/a1.tif")
    report = run(path, progress=lambda done, total: done and write_settled(source, np.ones((9, 9), "u2")))
    assert (report["counts"], run(path)["counts"]) == ({"deferred": 1}, {"finished": 1})


def test_an_unfinished_output_is_left_as_an_input(pipeline):
    source = pipeline.folder / "raw" / "a1.tif"
    with pytest.raises(InterruptionError):
        tilepipe.process(source, source.with_suffix(".zarr"), median(3), backend="cpu", progress=stop_after(1))
    assert run(pipeline(inputs="raw/*.zarr"))["counts"] == {"deferred": 1}


def test_a_dry_run_lists_the_files_and_writes_nothing(pipeline):
    path = pipeline()
    before = times_in(pipeline.folder)
    result = run_cli("run", path, "--dry-run", "--backend", "cpu")
    assert [line.split()[0] for line in result.stdout.splitlines()[:3]] == ["planned"] * 3, result.stderr
    assert ("halo" in result.stdout, times_in(pipeline.folder)) == (True, before)


def test_a_folder_that_cannot_be_read_fails_alone(pipeline, monkeypatch):
    def guarded(path, own=os.scandir):
        if str(path).endswith(("private", "lost+found")):
            raise PermissionError(13, "Permission denied", str(path))
        return own(path)

    for name in "private", "lost+found":
        (pipeline.folder / "raw" / name).mkdir()
    monkeypatch.setattr(os, "scandir", guarded)  # root may read anything
    assert run(pipeline(inputs="raw/**/*.tif"))["counts"] == {"finished": 3, "failed": 1}


@pytest.mark.slow
def test_a_lost_scheduler_ends_the_batch_once(pipeline):
    from distributed import LocalCluster

    for number in range(20):
        write_settled(pipeline.folder / "raw" / f"b{number}.tif", noise((40, 50)))
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with LocalCluster(1, 1, **loopback) as cluster, pytest.raises(tilepipe.RunError, match="went away") as caught:
        run(pipeline(), scheduler=cluster.scheduler_address, progress=lambda done, total: done and cluster.close())
    assert caught.value.report["counts"]["not started"] > 10


@pytest.mark.slow
def test_verify_takes_a_pipeline_and_further_outputs(pipeline):
    path, raw = pipeline(), pipeline.folder
    assert run_cli("run", path, "-q", "--backend", "cpu", "--settle", 0, "--report", raw / "r.json").returncode == 0
    progress = json.loads((raw / "r.json").read_text())["progress"]
    assert progress["done"] == progress["total"] > 0
    shutil.rmtree(pipeline.folder / "clean" / "a2.zarr")
    result = run_cli("verify", path, pipeline.folder / "clean" / "a1.zarr", "--samples", 2, "--report", raw / "r.json")
    report = json.loads((raw / "r.json").read_text())
    assert (result.returncode, report["status"], "a2.zarr" in result.stderr) == (1, "failed", True)
    assert [each["status"] for each in report["outputs"]] == ["verified", "failed", "verified", "verified"]
