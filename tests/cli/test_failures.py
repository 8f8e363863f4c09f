"""Real processes that are killed, crowded out or left without a disk."""

import json
import shlex
import shutil
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

import tilepipe
from benchmarks.kills import KINDS, run_trials
from tests import oracle
from tests.helpers import command, median, noise, read_zarr, run_cli


@pytest.mark.slow
def test_kills_at_random_moments(backend, tmp_path):
    kills, finishers = len(KINDS), [backend, "cpu"]  # one of the kinds has a cluster
    trials = list(run_trials(tmp_path, kills, 3, backend, finishers, side=1100 if backend == "cpu" else 2100))
    assert len(trials) == kills
    assert sum(trial.kept > 0 and trial.state != "finished" for trial in trials) >= 2


def worker_processes():
    return [child for child in psutil.Process().children(recursive=True) if "spawn_main" in " ".join(child.cmdline())]


@pytest.mark.slow
def test_a_killed_worker_is_replaced(backend, write_tiff, tmp_path):
    image, others, killed = noise((300, 320)), set(worker_processes()), []

    def kill_once(done, total):
        if done > total / 4 and not killed:
            killed.extend(set(worker_processes()) - others)
            killed[0].kill()

    options = {"backend": backend, "workers": 1, "tile": 32, "progress": kill_once}
    report = tilepipe.process(write_tiff(image), tmp_path / "out.zarr", median(3), **options)
    assert (len(killed), report["tiles_computed"]) == (1, 100)
    oracle.assert_same_bits(read_zarr(tmp_path / "out.zarr"), oracle.rank_filter(image, 3))
    assert tilepipe.verify(tmp_path / "out.zarr")["status"] == "verified"


@pytest.mark.slow
def test_a_full_disk(write_tiff, tmp_path):
    image, disk = noise((500, 500)), tmp_path / "disk"
    disk.mkdir()
    private = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c"]
    mount = "mount -t tmpfs -o size=300k none disk"
    if not shutil.which("unshare") or subprocess.run([*private, mount], cwd=tmp_path).returncode:
        pytest.skip("no small file system can be mounted here")
    arguments = "median", write_tiff(image), "disk/out.zarr", "--size", 3, "--tile", 64, "--backend", "cpu", "-q"
    run = shlex.join(command(*arguments))
    script = f"{mount}; {run}; echo $?; mount -o remount,size=9m disk; {run} --report r.json; cp -r disk/out.zarr ."
    result = subprocess.run([*private, script], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert (result.stdout, len(result.stderr.splitlines())) == ("1\n", 1), result.stderr
    assert "No space left on device" in result.stderr
    assert json.loads((tmp_path / "r.json").read_text())["tiles_kept"] >= 15
    oracle.assert_same_bits(read_zarr(tmp_path / "out.zarr"), oracle.rank_filter(image, 3))


@pytest.mark.slow
def test_of_two_runs_started_at_once_one_exits_75(write_tiff, tmp_path):
    image, out = noise((600, 600)), tmp_path / "out.zarr"
    arguments = command("median", write_tiff(image), out, "--size", 3, "--tile", 32, "--backend", "cpu", "-q")
    runs = [subprocess.Popen(arguments) for _ in range(2)]
    # The first is held up, so that it cannot finish before a slow second one has begun.
    while not any(out.glob("*/c")):
        assert None in [run.poll() for run in runs]
        time.sleep(0.005)
    locks = [line.split() for line in Path("/proc/locks").read_text().splitlines()]
    (holder,) = [run for run in runs if any(str(run.pid) in lock and "FLOCK" in lock for lock in locks)]
    holder.send_signal(signal.SIGSTOP)
    try:
        assert next(run for run in runs if run is not holder).wait(60) == 75
    finally:
        holder.send_signal(signal.SIGCONT)
    assert holder.wait(120) == 0
    oracle.assert_same_bits(read_zarr(out), oracle.rank_filter(image, 3))


@pytest.mark.slow
def test_a_doubled_signal_does_not_wait_for_a_slow_tile_and_is_reported(small_tiff, tmp_path):
    stuck = "tilepipe.formats.layouts.layout.Layout.write_tile = lambda *_: (open('begun', 'w'), time.sleep(600))"
    (tmp_path / "stuck.py").write_text(f"import time, tilepipe.formats.layouts.layout\n{stuck}\nf = lambda w: w.max()")
    steps = "steps: {filter: 'stuck.py:f', size: 3}"
    (tmp_path / "p.yaml").write_text(f"version: 1\ninputs: [absent.tif, in.tif]\noutput: '{{stem}}.zarr'\n{steps}")
    arguments = "run", "p.yaml", "--backend", "cpu", "--report", "r.json", "-q"
    running = subprocess.Popen(command(*arguments), cwd=tmp_path, stderr=subprocess.PIPE, text=True)
    try:
        while not (tmp_path / "begun").exists():
            assert running.poll() is None
            time.sleep(0.05)
        for _ in range(2):
            running.terminate()
            time.sleep(0.1)
        assert running.communicate(timeout=60)[1].splitlines()[1:] == ["tilepipe: stopped by SIGTERM"]
    finally:
        running.kill()
    report = json.loads((tmp_path / "r.json").read_text())
    assert (running.returncode, report["status"], report["counts"]) == (143, "stopped", {"failed": 1, "stopped": 1})


def test_a_report_replaces_the_last_one_on_failure_and_never_another_file(small_tiff, tmp_path):
    (tmp_path / "r.json").write_text('{"status": "finished"}')
    result = run_cli("median", "absent.tif", "out.zarr", "--size", 3, "--report", "r.json", cwd=tmp_path)
    report = json.loads((tmp_path / "r.json").read_text())
    assert (result.returncode, report["format"], report["status"]) == (2, 2, "failed")
    assert f"tilepipe: {report['error']}\n" == result.stderr
    result = run_cli("median", "in.tif", "out.zarr", "--size", 3, "--report", "in.tif", cwd=tmp_path)
    assert (result.returncode, "ends in .json" in result.stderr) == (2, True)
