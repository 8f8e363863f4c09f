"""Whose result `--report` and `--trace` show, while a run is under way, beside another, and after a kill."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from datetime import UTC, datetime

import pytest

from tests.helpers import command, run_cli
from tilepipe import OutputBusyError
from tilepipe.cli.reports import report_kept
from tilepipe.runtime.reports import batch_report, job_report, verification_report

STALE = '{"status": "finished"}'
ABOUT_THE_RUN = {"host", "pid", "started", "updated", "progress"}
# A function whose file holds up the second tile, for as long as `hold` exists.
HELD_UP = """
import itertools, os, time
from tilepipe.formats.layouts.layout import Layout

def write_tile(*arguments, own=Layout.write_tile, calls=itertools.count()):
    while next(calls) and os.path.exists("hold"):
        time.sleep(0.02)
    return own(*arguments)

Layout.write_tile = write_tile

def top(window):
    return window.max()
"""


@pytest.fixture
def folder(small_tiff, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "r.json", "t.json":
        (tmp_path / name).write_text(STALE)
    return tmp_path


def read(folder):
    return json.loads((folder / "r.json").read_text())


@pytest.mark.parametrize(
    ("words", "keys"),
    [
        ("median in.tif out.zarr --size 3 --trace t.json", job_report("", "")),
        ("filter max in.tif out.zarr --size 3 --trace t.json", job_report("", "")),
        ("run p.yaml --trace t.json", batch_report("")),
        ("verify out.zarr", verification_report("")),
    ],
    ids=["median", "filter", "run", "verify"],
)
def test_it_says_running_before_numpy_is_loaded(folder, words, keys):
    dies = (
        "sys.addaudithook(lambda event, about: event == 'import' and about[0] == 'numpy' and os.kill(os.getpid(), 9))"
    )
    start = f"import os, sys; {dies}; from tilepipe.cli.main import main; main()"
    run = subprocess.Popen([sys.executable, "-c", start, *words.split(), "--report", "r.json"])
    assert run.wait(60) == -signal.SIGKILL
    report = read(folder)
    assert report.keys() == keys.keys() | ABOUT_THE_RUN
    assert [report[key] for key in ("format", "status", "host", "pid")] == [2, "running", socket.gethostname(), run.pid]
    started, updated = (datetime.fromisoformat(report[key]) for key in ("started", "updated"))
    assert started <= updated <= datetime.now(UTC) and time.time() - started.timestamp() < 60
    assert (folder / "t.json").exists() == ("--trace" not in words)


@pytest.mark.parametrize(
    ("words", "key"),
    [
        ("median in.tif out.zarr --size three --report r.json --trace t.json", "input"),
        ("median in.tif out.zarr --sizes 3 --report=r.json --trace=t.json", "input"),
        ("medain in.tif --trace t.json --report r.json --size", "input"),
        ("--debug run a.yaml b.yaml --report r.json --trace t.json", "files"),
        ("verify --report r.json --trace t.json", "problems"),
    ],
)
def test_a_line_that_does_not_parse_is_reported(folder, words, key):
    result, report = run_cli(*words.split()), read(folder)
    assert (result.returncode, report["status"], key in report) == (2, "failed", True)
    assert result.stderr.endswith(f"tilepipe: {report['error']}\n")
    assert sorted(each.name for each in folder.iterdir()) == ["in.tif", "r.json"]


def test_such_a_line_costs_no_other_file(folder):
    before = (folder / "in.tif").read_bytes()
    for words in "median --report in.tif --trace in.tif", "median --report":
        result = run_cli(*words.split())
        assert (result.returncode, result.stderr.count("\n"), (folder / "in.tif").read_bytes()) == (2, 1, before)


@pytest.mark.parametrize(("trace", "message"), [("r.json", "both name r.json"), ("t.txt", "ends in .json")])
def test_a_bad_trace_is_reported(folder, trace, message):
    result = run_cli("median", "in.tif", "out.zarr", "--size", 3, "--report", "r.json", "--trace", trace)
    assert (result.returncode, message in read(folder)["error"]) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize("words", ["filter held.py:top in.tif out.zarr --size 3", "run p.yaml --settle 0"])
def test_a_busy_run_leaves_the_holders_files_and_a_killed_holder_blocks_nothing(folder, words):
    (folder / "held.py").write_text(HELD_UP)
    (folder / "p.yaml").write_text(
        "version: 1\ninputs: in.tif\noutput: out.zarr\nsteps: {filter: 'held.py:top', size: 3}"
    )
    (folder / "hold").touch()
    arguments = *words.split(), "--tile", 64, "--backend", "cpu", "--report", "r.json", "--trace", "t.json", "-q"

    def files():
        return [((folder / name).stat().st_ino, (folder / name).read_text()) for name in ("r.json", "t.json")]

    holder = subprocess.Popen(command(*arguments))
    try:
        while not any(folder.glob("out.zarr/*/c")) or not (folder / "t.json").exists():
            assert holder.poll() is None
            time.sleep(0.02)
        time.sleep(0.3)  # for the first tile's progress
        before, second = files(), subprocess.Popen(command(*arguments))
        while second.poll() is None:
            assert files() == before
            time.sleep(0.002)
        assert (second.returncode, files(), read(folder)["pid"]) == (75, before, holder.pid)
    finally:
        holder.kill()
        holder.wait()
    assert read(folder)["status"] == "running"
    (folder / "hold").unlink()
    assert (run_cli(*arguments).returncode, read(folder)["status"]) == (0, "finished")
    assert not list(folder.glob(".*.json*"))


class Run(contextlib.ExitStack):
    """A command's dealings with its report, one step at a time."""

    def __init__(self, name):
        super().__init__()
        self.file = self.enter_context(report_kept("r.json", batch_report(name)))

    def work(self):
        self.file.watching(None)(0, 1)

    def end(self, status, **counts):
        self.file.report.update(status=status, counts=counts)
        self.close()


def shown(folder):
    return read(folder)["pipeline"], read(folder)["status"]


@pytest.mark.parametrize(("status", "counts"), [("busy", {"busy": 1}), ("failed", {"busy": 1, "failed": 1})])
@pytest.mark.parametrize("goes_on", [False, True])
def test_a_busy_run_that_outlasts_the_holder_leaves_its_result(folder, status, counts, goes_on):
    holder, second = Run("holder"), Run("second")
    second.work()
    assert shown(folder) == ("holder", "running")
    holder.end("finished")
    if goes_on:
        second.work()
        assert shown(folder) == ("second", "running")
    second.end(status, **counts)
    assert shown(folder) == ("holder", "finished")


@pytest.mark.parametrize("ends_first", ["busy", "holder"])
def test_the_run_that_got_the_report_may_lose_the_race_for_the_output(folder, ends_first):
    busy, holder = Run("busy"), Run("holder")
    holder.work()
    if ends_first == "busy":
        busy.end("busy")
        holder.work()
        assert shown(folder) == ("holder", "running")
    holder.end("finished")
    if ends_first == "holder":
        busy.end("busy")
    assert shown(folder) == ("holder", "finished")


def test_a_run_that_did_nothing_leaves_a_live_report(folder):
    holder = Run("holder")
    Run("second").end("failed")
    assert shown(folder) == ("holder", "running")
    holder.end("finished")


def test_a_busy_run_replaces_the_report_of_one_that_has_ended(folder):
    with pytest.raises(OutputBusyError), Run("alone"):
        raise OutputBusyError("held")
    assert shown(folder) == ("alone", "busy")


def test_progress_renews_the_report(folder, monkeypatch):
    monkeypatch.setattr("tilepipe.cli.reports._RENEW_SECONDS", 0.01)
    with Run("slow") as run:
        first = read(folder)
        time.sleep(0.02)
        run.work()
        assert (read(folder)["started"], read(folder)["updated"] > first["updated"]) == (first["started"], True)


def test_a_file_system_without_locks_gets_its_report_in_silence(folder, monkeypatch, caplog):
    def unsupported(*arguments):
        raise OSError(37, os.strerror(37))

    monkeypatch.setattr("fcntl.flock", unsupported)
    Run("alone").end("finished")
    assert (shown(folder), caplog.text) == (("alone", "finished"), "")
