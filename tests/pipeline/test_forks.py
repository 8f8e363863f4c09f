"""Batches of many small files, which forks of the command share out."""

import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import oracle
from tests.backends.devices import H100
from tests.helpers import noise, read_zarr, write_settled
from tilepipe.options import JobOptions
from tilepipe.planner.small_files import fork_count, groups_of, resources_of_fork

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only there does the command fork")

FILES = 16
# The command, on four cores, for which a few tiny files are many small ones.
LAUNCHER = """
import os, time
from tilepipe.runtime import head_start
head_start.take_over_process()
from tilepipe.formats.layouts.layout import Layout
from tilepipe.planner import resources, small_files
resources.CPU_COUNT, small_files._FILES_A_FORK, small_files.SMALL_PIXELS = 4, 4, 5000
command, write = os.getpid(), Layout.write_tile
def write_tile(*arguments, **keywords):
    if os.getpid() != command:
        {in_forks}
    return write(*arguments, **keywords)
Layout.write_tile = write_tile
{before}
from tilepipe.cli.main import main
main()
"""


@pytest.fixture
def batch(tmp_path):
    for number in range(FILES):
        write_settled(tmp_path / "raw" / f"{number}.tif", noise((40, 50), seed=number))

    def start(*flags, steps="{filter: median, size: 3}", in_forks="pass", before="", backend="cpu"):
        (tmp_path / "p.yaml").write_text(f"version: 1\ninputs: raw/*.tif\noutput: out/{{stem}}.zarr\nsteps: {steps}")
        words = "run", "p.yaml", "--memory-limit", "8GB", "--report", "r.json", "--backend", backend, *flags
        launcher = sys.executable, "-c", LAUNCHER.format(in_forks=in_forks, before=before)
        return psutil.Popen(
            [*launcher, *words], cwd=tmp_path, stderr=subprocess.PIPE, text=True, start_new_session=True
        )

    return start


def begun(running, folder):
    while not (folder / "begun").exists():
        assert running.poll() is None
        time.sleep(0.01)
    return running


def ended(running, folder):
    said = running.communicate(timeout=120)[1]
    report = json.loads((folder / "r.json").read_text())
    return said, report, {each["input"].rpartition("/")[2]: each for each in report["files"]}


def assert_all_right(folder):
    for number in range(FILES):
        expected = oracle.rank_filter(noise((40, 50), seed=number), 3)
        oracle.assert_same_bits(read_zarr(folder / "out" / f"{number}.zarr"), expected)
    assert not list(folder.glob("out/.*"))


def test_forks_run_the_small_files_and_the_command_the_rest(backend, batch, tmp_path):
    write_settled(tmp_path / "raw" / "large.tif", large := noise((90, 90)))
    write_settled(bad := tmp_path / "raw" / "bad.tif", large, compression="zlib")
    bad.write_bytes(bad.read_bytes()[:-5000] + bytes(5000))
    os.utime(bad, (time.time() - 3600,) * 2)
    said, report, files = ended(running := batch("--trace", "t.json", backend=backend), tmp_path)
    assert (running.returncode, report["counts"]) == (1, {"finished": FILES + 1, "failed": 1}), said
    assert list(files) == [*(f"{number}.tif" for number in range(FILES)), "bad.tif", "large.tif"]
    assert [name for name, each in files.items() if "each of 2 processes" not in each["plan"]] == list(files)[-2:]
    assert {each["backend"] for each in files.values()} == {backend}
    assert [said.count(words) for words in ("back end:", "] wrote", "bad.tif failed")] == [2, FILES + 1, 1]
    assert f"[{FILES + 2}/{FILES + 2}]" in said
    for number in range(FILES):
        expected = oracle.rank_filter(noise((40, 50), seed=number), 3)
        oracle.assert_same_bits(read_zarr(tmp_path / "out" / f"{number}.zarr"), expected)
    oracle.assert_same_bits(read_zarr(tmp_path / "out" / "large.zarr"), oracle.rank_filter(large, 3))
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert {each["args"]["input"] for each in events if each["name"] == "write"} == files.keys() - {"bad.tif"}
    assert ended(batch(backend=backend), tmp_path)[1]["counts"] == {"up to date": FILES + 1, "failed": 1}


@pytest.mark.slow
def test_a_users_function_stays_in_the_command(batch, tmp_path):
    (tmp_path / "f.py").write_text(
        "import os, numpy as np\nprint(os.getpid(), file=open('loads', 'a'))\nf = lambda w: np.sort(w.flat)[4]"
    )
    said, report, files = ended(batch(steps="{filter: 'f.py:f', size: 3}"), tmp_path)
    assert report["counts"] == {"finished": FILES}, said
    assert not any("which share out" in each["plan"] for each in files.values())
    assert len(set((tmp_path / "loads").read_text().split())) == 1


@pytest.mark.slow
@pytest.mark.parametrize("working", [1, 0])
def test_a_fork_without_resources_takes_no_files(batch, tmp_path, working):
    before = f"""
whole = small_files.resources_of_fork
small_files.resources_of_fork = lambda options, rank, count: whole(options, rank, count) if rank < {working} else None
"""
    said, report, files = ended(batch(before=before), tmp_path)
    assert report["counts"] == {"finished": FILES}, said
    assert {"which share out" in each["plan"] for each in files.values()} == {bool(working)}
    assert_all_right(tmp_path)


@pytest.mark.slow
def test_the_forks_let_go_of_their_outputs_when_the_command_fails(batch, tmp_path):
    before = "from tilepipe.runtime.profile import Trace\ndef add(*_): raise OSError(28, 'full')\nTrace.add = add"
    said, report, _ = ended(running := batch("--trace", "t.json", before=before, in_forks="time.sleep(0.1)"), tmp_path)
    assert (running.returncode, "full" in said, len(report["files"])) == (1, True, FILES), said
    assert not list(tmp_path.glob("out/.*"))


@pytest.mark.slow
def test_a_report_lists_the_files_though_a_tile_outlasts_the_command(batch, tmp_path):
    before = "from tilepipe.cli import signals; signals._GRACE_SECONDS = 0.5"
    running = begun(batch(before=before, in_forks="open('begun', 'w'); time.sleep(60)"), tmp_path)
    running.terminate()
    _, report, files = ended(running, tmp_path)
    assert (report["status"], len(files)) == ("stopped", FILES)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["os.kill(os.getpid(), 9)", "raise MemoryError"])
def test_the_command_does_what_a_fork_could_not(batch, tmp_path, fault):
    said, report, _ = ended(running := batch(in_forks=fault), tmp_path)
    assert (running.returncode, report["counts"]) == (0, {"finished": FILES}), said
    assert ("goes on alone" in said, "Traceback" in said) == ("kill" in fault, False)
    assert_all_right(tmp_path)


@pytest.mark.slow
def test_when_one_fork_is_lost_the_other_finishes_its_files(batch, tmp_path):
    before = "from tilepipe.pipeline import forks"
    fault = "time.sleep(0.02) if forks._jobs._rank else (time.sleep(0.1), os.kill(os.getpid(), 9))"
    said, report, _ = ended(batch("--tile", "16", before=before, in_forks=fault), tmp_path)
    assert report["counts"] == {"finished": FILES}, said
    assert {each["tiles_kept"] for each in report["files"]} == {0}  # a resumed file would lack its counts


@pytest.mark.slow
def test_a_stall_in_a_fork_ends_the_run(batch, tmp_path):
    before = "from tilepipe.errors import StalledError"
    said, report, _ = ended(running := batch(before=before, in_forks="raise StalledError('it stalled')"), tmp_path)
    assert (running.returncode, said.splitlines()[-1], report["counts"].get("finished")) == (
        1,
        "tilepipe: it stalled",
        None,
    )


@pytest.mark.slow
def test_a_few_new_files_get_all_the_cores_and_a_closed_log_stops_nothing(batch, tmp_path):
    (running := batch()).stderr.close()
    running.wait()
    assert_all_right(tmp_path)
    write_settled(tmp_path / "raw" / "new.tif", noise((40, 50)))
    said, report, files = ended(batch(), tmp_path)
    assert report["counts"] == {"up to date": FILES, "finished": 1}, said
    assert "4 threads" in files["new.tif"]["plan"]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_fork_outlives_the_command(batch, tmp_path, number):
    running = begun(batch("-q", in_forks="open('begun', 'w'); time.sleep(0.5)"), tmp_path)
    forks = running.children()
    # A terminal sends Ctrl-C to the whole group; `kill` reaches the command alone.
    (os.killpg if number == signal.SIGINT else os.kill)(running.pid, number)
    said, report, _ = ended(running, tmp_path)
    assert len(forks) == 2
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(forks, timeout=0.3)[1])
    if number != signal.SIGKILL:
        assert (said, report["status"]) == (f"tilepipe: stopped by {number.name}\n", "stopped")
        assert report["counts"]["stopped"] and not list(tmp_path.glob("out/.*"))
        assert {each["backend"] for each in report["files"] if each["status"] == "stopped"} == {"cpu"}
    assert ended(batch(), tmp_path)[1]["status"] == "finished"
    assert_all_right(tmp_path)


@given(st.integers(0, 5000), st.integers(2, 8))
def test_the_groups_hold_each_file_once_and_never_grow(files, forks):
    groups = list(groups_of(files, forks))
    assert [number for group in groups for number in group] == list(range(files))
    assert list(map(len, groups)) == sorted(map(len, groups), reverse=True)


@pytest.mark.parametrize(
    ("cores", "files", "options", "count"),
    [
        (16, 200, {}, 4),
        (64, 10**5, {}, 8),
        (4, 200, {}, 2),
        (2, 200, {}, 0),
        (16, 90, {}, 0),
        (16, 200, {"memory_limit": "7GB"}, 3),
        (16, 200, {"memory_limit": "4GB"}, 0),
        (16, 200, {"workers": 1}, 0),
        (16, 200, {"dry_run": True}, 0),
    ],
)
def test_how_many_forks_there_are(monkeypatch, cores, files, options, count):
    monkeypatch.setattr("tilepipe.planner.resources.CPU_COUNT", cores)
    assert fork_count(JobOptions(**{"memory_limit": "64GB"} | options), files) == count


@pytest.mark.parametrize(
    ("gpus", "devices", "ordinals"),
    [
        ([H100], None, [0, 0, 0, 0]),
        ([H100] * 4, (3, 1), [3, 1, 3, 1]),
        ([H100] * 8, None, [0, 1, 2, 3]),
        ([replace(H100, is_exclusive=True)], None, []),
        ([replace(H100, is_exclusive=True)] * 2, None, [0, 1]),
        ([replace(H100, is_exclusive=True)] * 4, None, [0, 1, 2, 3]),
        ([replace(H100, memory_bytes=5 * 10**9)], None, [0, 0]),
        ([replace(H100, memory_bytes=3 * 10**9)], None, []),
    ],
)
def test_forks_share_the_gpus_and_the_limits(monkeypatch, gpus, devices, ordinals):
    monkeypatch.setattr("tilepipe.backends.cuda.device._probe", lambda: tuple(gpus))
    monkeypatch.setattr("tilepipe.planner.resources.CPU_COUNT", 16)
    forks = [resources_of_fork(JobOptions(memory_limit="20GB", devices=devices), rank, 4) for rank in range(4)]
    assert [each and each.ordinal for each in forks] == [*ordinals, *[None] * 4][:4]
    if forks := forks[: len(ordinals)]:
        assert sum(each.threads for each in forks) == 16
        assert sum(each.memory_limit for each in forks) < 20 * 10**9
        assert sum(each.device.memory_bytes for each in forks) <= len(set(ordinals)) * gpus[0].memory_bytes
