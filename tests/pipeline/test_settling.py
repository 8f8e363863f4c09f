"""When an input counts as having rested. Only the clock can make an inode's change time old, so the tests move that."""

import os
import time
from types import SimpleNamespace

import pytest
import tifffile
import zarr
from hypothesis import given
from hypothesis import strategies as st

import tilepipe
from tests.helpers import noise, write_settled
from tilepipe.errors import InputChangedError
from tilepipe.pipeline.quiescence import Settling

HOUR, YEAR = 3600, 365 * 86400
KINDS = ["tiff", "tiff with a sidecar", "folder", "folder of one", "store"]


@pytest.fixture
def clock(monkeypatch, tmp_path):
    """Ours, which is `ahead` of the disk's. Sleeping only moves it on."""

    def sleep(seconds):
        clock.ahead += seconds
        clock.slept += seconds

    clock = SimpleNamespace(ahead=0, slept=0, monotonic=time.monotonic, sleep=sleep)
    clock.time = lambda: time.time() + clock.ahead
    monkeypatch.setattr("tilepipe.pipeline.quiescence.time", clock)
    monkeypatch.setenv("TILEPIPE_CACHE_DIR", str(tmp_path / "cache"))
    return clock


def write(kind, folder, date):
    """As a copy that keeps its times does."""
    path = folder / "in"
    if kind == "store":
        zarr.create_array(path, data=noise((8, 8)), chunks=(4, 4))
    elif kind.startswith("folder"):
        for number in range(1 if kind == "folder of one" else 3):
            write_settled(path / f"z{number}.tif", noise((8, 8)))
    else:
        write_settled(path := folder / "in.tif", noise((8, 8)))
    if kind == "tiff with a sidecar":
        (folder / "in.tfw").write_text("1\n0\n0\n-1\n0\n0\n")
    for each in folder.rglob("*"):
        os.utime(each, (date, date))
    return path


def has_settled(path, seconds=600):
    try:
        Settling(seconds).check(path)
    except InputChangedError:
        return False
    return True


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("date", [0, HOUR, 50 * YEAR, -HOUR], ids=["now", "an hour ahead", "far ahead", "dated back"])
def test_an_input_rests_from_its_arrival_whatever_its_date(clock, tmp_path, kind, date):
    path, verdicts = write(kind, tmp_path / "raw", time.time() + date), []
    for clock.ahead in 0, 500, 700:
        verdicts.append(has_settled(path))
    is_whole_copy = kind == "tiff" and date < 0
    assert verdicts == [is_whole_copy, is_whole_copy, True]


def test_a_file_that_robocopy_has_not_finished_is_left(clock, tmp_path):
    assert not has_settled(write("tiff", tmp_path / "raw", date=315_619_200))  # 1980-01-02


def test_a_new_sidecar_of_an_old_file_counts(clock, tmp_path):
    path = write("tiff", tmp_path / "raw", time.time() - HOUR)
    with (tmp_path / "raw" / "in.tif.aux.xml").open("w"):
        assert not has_settled(path, 0)
    assert not has_settled(path)


def test_a_report_among_the_planes_does_not_count(clock, tmp_path):
    path, clock.ahead = write("folder", tmp_path / "raw", time.time()), 700
    with (path / ".report.json.lock").open("w"):
        assert has_settled(path)


@given(kind=st.sampled_from(KINDS), skew=st.integers(60, 30 * YEAR), pauses=st.lists(st.sampled_from([5, 250, 650])))
def test_under_a_server_whose_clock_is_ahead(clock, tmp_path_factory, kind, skew, pauses):
    """It is never taken before it has been there for `settle`, and is not left for as long as the clock is off."""
    path = write(kind, tmp_path_factory.mktemp("raw"), time.time())
    clock.ahead, waited = -skew, 0
    assert not has_settled(path)
    for pause in pauses:
        clock.ahead, waited = clock.ahead + pause, waited + pause
        if waited < 550:
            assert not has_settled(path)
        elif waited > 600 and not -60 < clock.ahead < 600:
            assert has_settled(path)


def test_a_change_under_such_a_server_starts_the_rest_anew(clock, tmp_path):
    path, clock.ahead = write("tiff", tmp_path / "raw", time.time()), -YEAR
    assert not has_settled(path)
    clock.ahead += 700
    tifffile.imwrite(path, noise((8, 8)), append=True)
    assert not has_settled(path)
    clock.ahead += 700
    assert has_settled(path)


def test_one_wait_serves_all_the_files_of_such_a_server(clock, pipeline):
    for path in pipeline.folder.glob("raw/*"):
        os.utime(path)
    clock.ahead = -YEAR
    assert tilepipe.run_pipeline(pipeline(), backend="cpu", dry_run=True)["counts"] == {"planned": 3}
    assert 1.9 < clock.slept < 2.5


def test_a_pipeline_leaves_a_file_from_the_future(pipeline):
    os.utime(pipeline.folder / "raw" / "a1.tif", (time.time() + HOUR,) * 2)
    report = tilepipe.run_pipeline(pipeline("settle: 600"), backend="cpu", dry_run=True)
    assert [each["status"] for each in report["files"]] == ["deferred", "planned", "planned"]
