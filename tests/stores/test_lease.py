"""Leases on a disk and in buckets. Another machine is a holder that names another boot, or has no lock in common."""

import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import ndimage

import tilepipe
from tests.helpers import median, noise, read_zarr
from tilepipe import OutputBusyError
from tilepipe.storage import lease, locks
from tilepipe.storage.lease import check_lease, hold_lease
from tilepipe.storage.paths import locate

pytestmark = pytest.mark.usefixtures("brief_leases")


@pytest.fixture(params=["disk", "s3", "gs", pytest.param("az", marks=pytest.mark.slow)])
def place(request, tmp_path, new_bucket):
    return tmp_path / "lease" if request.param == "disk" else locate(f"{new_bucket(request.param).url}/lease")


def hold(place):
    return hold_lease(place, place.with_name("out"))


def test_of_many_that_ask_at_once_one_holds_it(place):
    refused, gate = threading.Semaphore(0), threading.Barrier(6)

    def ask(_):
        gate.wait()
        try:
            with hold(place):
                return all(refused.acquire(timeout=30) for _ in range(5))
        except OutputBusyError:
            refused.release()
            return False

    with ThreadPoolExecutor(6) as pool:
        assert sum(pool.map(ask, range(6))) == 1
    assert not place.exists()


@pytest.mark.slow
def test_another_machines_is_taken_over_only_once_it_has_lapsed(place):
    with hold(place):
        left = json.dumps(json.loads(place.read_bytes() or "{}") | {"boot": "another", "nonce": "its"}).encode()
    place.write_bytes(left)
    began = time.monotonic()
    with hold(place):
        assert time.monotonic() - began >= lease.LAPSE_SECONDS
        check_lease(place.with_name("out"))


def test_a_dead_process_of_this_machine_blocks_nothing(place, monkeypatch):
    code = "import os, sys; from tilepipe.storage import lease, paths; place = paths.locate(sys.argv[1])\n"
    subprocess.run(
        [sys.executable, "-c", f"{code}with lease.hold_lease(place, place): os._exit(0)", str(place)], check=True
    )
    monkeypatch.setattr(lease.Lease, "_watch", lambda *_: pytest.fail("it waits"))
    dead = place.read_bytes()
    with hold(place):
        assert place.read_bytes() != dead


@pytest.mark.parametrize("is_gone", [False, True])
def test_a_holder_learns_that_it_has_lost_it(place, monkeypatch, is_gone):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 60)  # as if it had been suspended
    monkeypatch.setattr(lease, "LAPSE_SECONDS", 0)
    with hold(place):
        place.unlink() if is_gone else place.write_bytes(b"another's")
        with pytest.raises(OutputBusyError, match="taken over"):
            check_lease(place.with_name("out"))
    assert not place.exists() if is_gone else place.read_bytes() == b"another's"


def test_a_write_whose_reply_is_lost_is_known_for_ones_own(bucket):
    fates, place = iter(["lost", None] * 3), locate(f"{bucket.url}/lease")
    bucket.proxy.watch = lambda request: next(fates, None) if request.method == "PUT" else None
    with hold(place):
        while json.loads(bucket.get("lease"))["count"] < 5:
            check_lease(place.with_name("out"))
            time.sleep(0.05)
    assert (bucket.proxy.faults["lost"], bucket.names()) == (3, [])


def test_runs_on_machines_that_share_no_locks_do_not_mix(small_tiff, tmp_path, monkeypatch):
    monkeypatch.setattr(locks.fcntl, "flock", lambda *_: None)
    out, outcomes = tmp_path / "out.zarr", []

    def elsewhere(done, total):
        if not outcomes:
            with monkeypatch.context() as machine, pytest.raises(OutputBusyError) as caught:
                machine.setattr(lease.Lease, "_has_died", lambda *_: False)
                tilepipe.process(small_tiff, out, median(5), backend="cpu", overwrite=True)
            outcomes.append(caught.value)

    tilepipe.process(small_tiff, out, median(3), backend="cpu", progress=elsewhere)
    np.testing.assert_array_equal(read_zarr(out), ndimage.median_filter(noise((100, 120)), 3))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.tif", "out.zarr"]
