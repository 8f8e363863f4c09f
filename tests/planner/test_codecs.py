from dataclasses import replace

import pytest
import zarr

import tilepipe
from tests.backends.devices import H100
from tests.helpers import median
from tilepipe import RequestError
from tilepipe.geometry.regions import Grid
from tilepipe.planner.memory import Schedule, project, with_device_codecs
from tilepipe.planner.resources import Resources


@pytest.fixture
def planned(tmp_path, monkeypatch):
    monkeypatch.setattr("tilepipe.backends.cuda.device._probe", lambda: (H100,))
    monkeypatch.setattr("tilepipe.planner.resources.CPU_COUNT", 16)

    def plan(side=65536, stored=None, **options):
        stored = {"chunks": (512, 512), **(stored or {})}
        zarr.create_array(tmp_path / "in.zarr", shape=(side, side), dtype="u2", overwrite=True, **stored)
        options = {"memory_limit": "60GB", "dry_run": True, **options}
        return tilepipe.process(tmp_path / "in.zarr", tmp_path / "out.zarr", median(3), **options)

    return plan


@pytest.mark.parametrize(
    ("case", "places", "reason"),
    [
        ({}, ("device", "device"), "in 2 dask-cuda workers"),
        ({"side": 2048}, ("host", "host"), "so small an image"),
        ({"codec": "gzip"}, ("device", "host"), "only the host writes gzip"),
        ({"codec": "zstd:9"}, ("device", "host"), "only the host writes zstd:9"),
        ({"stored": {"chunks": (16, 16)}}, ("host", "device"), "chunks are too small"),
        ({"stored": {"chunks": (128, 128)}}, ("host", "device"), "files are too small"),
        ({"stored": {"chunks": (128, 128), "shards": (1024, 1024)}}, ("device", "device"), "only compressed bytes"),
        ({"stored": {"chunks": (4096, 4096)}}, ("host", "device"), "chunks are too large"),
        ({"stored": {"zarr_format": 2, "order": "F"}}, ("host", "device"), "only the host reads"),
    ],
)
def test_the_plan_says_where_and_why(planned, case, places, reason):
    report = planned(**case)
    assert (report["decode"], report["encode"]) == places
    assert reason in report["plan"]


@pytest.mark.parametrize(
    ("cores", "gigabytes", "options", "expected"),
    [
        (16, 80, {}, "16 streams in 2 "),
        (8, 80, {}, "8 streams in 2 "),
        (4, 80, {}, "8 streams in 2 "),
        (2, 80, {}, "4 streams in 1 "),
        (4, 80, {"workers": 1}, "8 streams in 1 "),
        (4, 80, {"memory_limit": "7GB"}, "8 streams in 1 "),
        (16, 80, {"streams": 32}, "32 streams in 4 "),
        (16, 80, {"streams": 1}, "1 stream in 1 "),
        (16, 16, {}, "8 streams in 2 "),
        (16, 23.6, {}, "10 streams in 2 "),
        (4, 15.6, {}, "6 streams in 2 "),
        (16, 80, {"memory_limit": "3.5GB"}, "5 streams in 1 "),
        (16, 8, {}, "4 streams in 2 "),
        (16, 6, {}, "3 streams in 1 "),
    ],
)
def test_streams_and_workers_suit_the_cores_and_the_card(planned, monkeypatch, cores, gigabytes, options, expected):
    card = replace(H100, memory_bytes=int(gigabytes * 10**9))
    monkeypatch.setattr("tilepipe.backends.cuda.device._probe", lambda: (card,))
    monkeypatch.setattr("tilepipe.planner.resources.CPU_COUNT", cores)
    plan = planned(**options)["plan"]
    assert f" {expected}" in plan and (" of 8192 x " in plan or "streams" in options)


@pytest.mark.parametrize(("tile", "limit", "expected"), [(16384, "12GB", " 5 streams"), (16384, "7GB", " 3 streams")])
def test_a_large_tile_gets_fewer_streams_before_the_hosts_codecs(planned, monkeypatch, tile, limit, expected):
    monkeypatch.setattr("tilepipe.planner.resources.CPU_COUNT", 4)
    report = planned(tile=tile, memory_limit=limit)
    assert report["decode"] == "device" and expected in report["plan"]


def test_several_gpus_get_enough_batches_to_end_together(planned, monkeypatch):
    monkeypatch.setattr("tilepipe.backends.cuda.device._probe", lambda: (H100,) * 4)
    assert "of 2 x 2 tiles" in planned(side=47000, tile=4096)["plan"]


def test_a_users_workers_have_room_for_the_blocks_that_wait():
    schedule = Schedule(Grid((65536, 65536), (8192, 8192)), (1, 1), (4, 4), 8)
    theirs = Resources("cuda", "", H100, 1, 8, 10**11, scheduler="tls://127.0.0.1:1")
    plain = project(schedule, theirs, 2, 0, 0)
    assert with_device_codecs(plain, schedule, theirs, 2, 1, 1).host > schedule.tiles_in_flight * 2 * 8192**2


def test_the_streams_that_are_asked_for_stand_on_a_small_card(planned, monkeypatch):
    monkeypatch.setattr("tilepipe.backends.cuda.device._probe", lambda: (replace(H100, memory_bytes=16 * 10**9),))
    assert "16 streams" in planned(streams=16)["plan"]


def test_the_variable_forces_one_or_refuses(planned, monkeypatch):
    monkeypatch.setenv("TILEPIPE_CODECS", "host")
    assert planned()["decode"] == "host"
    monkeypatch.setenv("TILEPIPE_CODECS", "device")
    assert planned(side=100)["encode"] == "device"
    for options, reason in ({"codec": "gzip"}, "only the host writes"), ({"backend": "cpu"}, "back end is cpu"):
        with pytest.raises(RequestError, match=reason):
            planned(**options)
