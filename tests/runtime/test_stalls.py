"""A tile that never ends."""

import contextlib
import os
import re
import subprocess
import sys
import time
from functools import partial

import pytest
from distributed import Client, LocalCluster

import tilepipe
from tests import oracle
from tests.helpers import command, median, noise, read_zarr
from tilepipe.errors import StalledError
from tilepipe.options import ClusterOptions
from tilepipe.runtime.dispatch import as_graphs, dispatch
from tilepipe.runtime.watchdog import Watchdog
from tilepipe.runtime.workers import Workers

# Every process of the run imports this. The tile at 32, 64 hangs once for each file named hang*.
SITE = """
import pathlib, threading
from tilepipe.runtime import host_tiles, watchdog

def filtered(plan, folders, block, tile, *rest, sound=host_tiles._filtered):
    if tile.start == (32, 64) and (hang := next(pathlib.Path().glob("hang*"), None)):
        hang.unlink()
        threading.Event().wait()
    return sound(plan, folders, block, tile, *rest)

host_tiles._filtered, watchdog.LEAST_SECONDS, watchdog._TIMES_THE_SLOWEST = filtered, 4, 1
"""


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "hangs", "status"), [(None, 1, 1), (1, 1, 0), (1, 2, 1)])
def test_its_worker_is_restarted_and_then_the_run_fails_with_its_name(small_tiff, tmp_path, workers, hangs, status):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(SITE)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), *sys.path])}
    arguments = "median", small_tiff, "out.zarr", "--size", 3, "--backend", "cpu", "--tile", 32, "--batch", 1
    tilepipe.process(small_tiff, tmp_path / "warm.zarr", median(3), backend="cpu", tile=32)
    for number in range(hangs):
        (tmp_path / f"hang{number}").touch()
    run = partial(subprocess.run, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=200)
    ran = run(command(*arguments, *["--workers", workers] * bool(workers)))
    assert (ran.returncode, "was restarted" in ran.stderr) == (status, bool(workers)), ran.stderr
    assert re.search(r"the tile \[32:64, 64:96\] of \S+in.tif has not ended", ran.stderr)
    assert run(command(*arguments)).returncode == 0
    oracle.assert_same_bits(read_zarr(tmp_path / "out.zarr"), oracle.rank_filter(noise((100, 120)), 3))


@pytest.fixture
def users_cluster(monkeypatch):
    monkeypatch.setattr("tilepipe.runtime.watchdog.LEAST_SECONDS", 0.1)
    monkeypatch.setattr("tilepipe.runtime.watchdog._TIMES_THE_SLOWEST", 1)
    with LocalCluster(1, 1, host="127.0.0.1", dashboard_address=None) as cluster, Client(cluster) as client:
        workers = Workers(ClusterOptions(backend="cpu", scheduler=client), contextlib.ExitStack())
        with workers.executor(workers.choices()[0]) as executor:
            yield client, lambda task: dispatch(executor, as_graphs("own", [task]), 1, "in.tif", lambda _: None)


@pytest.mark.slow
def test_on_a_users_cluster_the_queue_does_not_count_and_no_worker_is_restarted(users_cluster):
    client, run = users_cluster
    processes, others = client.run(os.getpid), client.submit(time.sleep, 4)
    while not client.call_stack():
        time.sleep(0.01)
    run(int)
    assert others.result() is None
    with pytest.raises(StalledError, match="has not ended"):
        run(partial(time.sleep, 3))
    assert client.run(os.getpid) == processes


def test_a_slow_tile_is_waited_for():
    watchdog = Watchdog()
    assert [watchdog.is_overdue(seconds) for seconds in (1000, 2000)] == [False, True]
    watchdog.count(0.5)
    assert [watchdog.is_overdue(seconds) for seconds in (200, 400)] == [False, True]
    watchdog.expect(1000)
    assert not watchdog.is_overdue(1200)
    watchdog.count(100)
    assert [watchdog.is_overdue(seconds) for seconds in (4000, 6000)] == [False, True]
