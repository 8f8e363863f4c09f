"""Clusters that the user has started, with Dask's own commands, on loopback."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
from distributed import Client

import tilepipe
from benchmarks.scheduler import costs_on, idle_cluster
from tests import oracle
from tests.helpers import InterruptionError, command, median, noise, read_zarr, run_cli, stop_after, workers_in
from tilepipe import RequestError
from tilepipe.planner.resources import Resources, choose_devices

IMAGE = noise((250, 260))
EXPECTED = oracle.rank_filter(IMAGE, 5)
LOOPBACK = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]


@contextlib.contextmanager
def started(folder, environment=None):
    """Gives a function that starts a Dask command."""
    processes = []

    def start(*arguments):
        command = [sys.executable, "-m", "dask", *arguments, "--scheduler-file", folder / "scheduler.json", *LOOPBACK]
        options = {"env": os.environ | (environment or {}), "stderr": subprocess.DEVNULL, "start_new_session": True}
        processes.append(subprocess.Popen(command, **options))

    try:
        yield start
    finally:
        for process in processes:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    with started(folder, {"CUDA_VISIBLE_DEVICES": ""}) as start:
        start("scheduler", "--port", "0")
        for _ in range(2):
            start("worker", "--nthreads", "1", "--no-nanny")
        with Client(scheduler_file=str(folder / "scheduler.json"), set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
            yield client


@pytest.mark.slow
def test_separate_workers_give_the_same_bits_and_keep_running(cluster, write_tiff, tmp_path):
    arguments = "--size", 5, "--tile", 32, "--scheduler", cluster.scheduler_file, "--trace", "trace.json"
    result = run_cli("median", write_tiff(IMAGE).name, "a.zarr", *arguments, cwd=tmp_path)
    assert (result.returncode, "in 2 workers" in result.stderr) == (0, True), result.stderr
    assert workers_in(tmp_path / "trace.json") == 2
    tilepipe.process(tmp_path / "in.tif", tmp_path / "b.zarr", median(5), tile=64, scheduler=cluster.scheduler.address)
    for name in "a.zarr", "b.zarr":
        oracle.assert_same_bits(read_zarr(tmp_path / name), EXPECTED)
    assert tilepipe.verify(tmp_path / "b.zarr", scheduler=cluster)["status"] == "verified"
    assert len(cluster.nthreads()) == 2


def test_a_wide_cluster_takes_several_tiles_in_a_task(cluster, write_tiff, tmp_path, monkeypatch):
    def tasks():
        return sum(cluster.run(lambda dask_worker: dask_worker.state.executed_count).values())

    monkeypatch.setattr(Resources, "is_wide", True)
    arguments, before = (write_tiff(IMAGE), tmp_path / "out.zarr", median(5)), tasks()
    with pytest.raises(InterruptionError):
        tilepipe.process(*arguments, tile=20, scheduler=cluster, progress=stop_after(0.3))
    report = tilepipe.process(*arguments, scheduler=cluster)
    assert (report["tiles_kept"] > 50, report["tiles_kept"] + report["tiles_computed"]) == (True, 169)
    assert tasks() - before < 169 / 4
    oracle.assert_same_bits(read_zarr(tmp_path / "out.zarr"), EXPECTED)


@pytest.mark.slow
def test_every_one_of_many_workers_gets_tiles(tmp_path):
    with idle_cluster(tmp_path, 16, 32, 1) as cluster:
        assert costs_on(*cluster, tmp_path, 40, None)[:2] == (1600, 16)


def test_a_batch_stays_on_one_worker(cluster, write_tiff, tmp_path):
    def transfers():
        return sum(cluster.run(lambda dask_worker: dask_worker.state.transfer_incoming_count_total).values())

    # Otherwise a worker that has run dry may take a few tasks over.
    cluster.run_on_scheduler(lambda dask_scheduler: dask_scheduler.periodic_callbacks["stealing"].stop())
    before = transfers()
    tilepipe.process(write_tiff(IMAGE), tmp_path / "out.zarr", median(5), tile=32, scheduler=cluster)
    assert transfers() == before


@pytest.mark.parametrize(
    ("owner", "name", "value", "message"),
    [
        ("tilepipe.runtime.survey", "build", lambda: "0.0.1", "has tilepipe 0.0.1, and this is"),
        ("tilepipe.runtime.survey", "load_backend", lambda name: 1 / 0, "cannot run tilepipe .division by zero"),
        ("os", "access", lambda path, mode: "in.tif" not in str(path), "does not see .*in.tif"),
        ("os", "access", lambda path, mode: "out.zarr" not in str(path), "cannot write to .*out.zarr"),
    ],
    ids=["version", "back end", "input", "output"],
)
def test_an_unfit_worker_is_named_before_any_tile(cluster, small_tiff, tmp_path, owner, name, value, message):
    def swap(new):
        import importlib

        importlib.import_module("tilepipe.runtime.survey")._SIGHT_SECONDS = 0.3
        module = importlib.import_module(owner)
        own = vars(module).setdefault(f"own_{name}", getattr(module, name))
        setattr(module, name, new or own)

    unfit = sorted(cluster.nthreads())[1]
    cluster.run(swap, value, workers=[unfit])
    try:
        with pytest.raises(RequestError, match=f"the worker {unfit} {message}"):
            tilepipe.process(small_tiff, tmp_path / "out.zarr", median(3), scheduler=cluster)
    finally:
        cluster.run(swap, None, workers=[unfit])
    assert list(tmp_path.iterdir()) == [small_tiff]


def test_the_plan_keeps_to_the_workers_own_limits(cluster, small_tiff, tmp_path):
    def limit(size, dask_worker):
        dask_worker.memory_manager.memory_limit = size

    def plan():
        return tilepipe.process(small_tiff, tmp_path / "out.zarr", median(3), scheduler=cluster, dry_run=True)["plan"]

    try:
        cluster.run(limit, 10**9)
        assert "of 1.75 GB allowed" in plan()  # 70% of each, and the client
        cluster.run(limit, 490 * 10**6)
        with pytest.raises(RequestError, match="the workers' own limits allow"):
            plan()
    finally:
        cluster.run(limit, None)


@pytest.mark.slow
def test_paused_workers_end_the_run(cluster, small_tiff, tmp_path, monkeypatch):
    def become(status, dask_worker):
        dask_worker.memory_manager.memory_pause_fraction = False
        dask_worker.status = type(dask_worker.status)[status]

    monkeypatch.setattr("tilepipe.runtime.workers._WORKERLESS_SECONDS", 0.5)
    options = {"tile": 4, "scheduler": cluster, "progress": lambda done, total: cluster.run(become, "paused")}
    try:
        with pytest.raises(tilepipe.RunError, match="all workers paused"):
            tilepipe.process(small_tiff, tmp_path / "out.zarr", median(3), **options)
    finally:
        cluster.run(become, "running")


def test_single_tiles_leave_no_trail_on_the_scheduler(cluster, write_tiff, tmp_path):
    def groups(dask_scheduler):
        return sum(len(span.groups) for span in dask_scheduler.extensions["spans"].spans.values())

    before = cluster.run_on_scheduler(groups)
    report = tilepipe.process(write_tiff(IMAGE), tmp_path / "out.zarr", median(5), tile=32, batch=1, scheduler=cluster)
    assert cluster.run_on_scheduler(groups) - before < report["tiles"] / 4


@pytest.mark.slow
def test_a_scheduler_that_cannot_be_used_gets_one_line(write_tiff, tmp_path):
    arguments = "median", write_tiff(noise((2000, 2000))), "out.zarr", "--size", 3, "--tile", 16, "-q", "--scheduler"
    with started(tmp_path) as start:
        start("scheduler", "--port", "0")
        start("worker", "--no-nanny")
        running = subprocess.Popen(command(*arguments, "scheduler.json"), cwd=tmp_path, stderr=subprocess.PIPE)
        while not any(tmp_path.glob("out.zarr/*/c")):
            assert running.poll() is None
            time.sleep(0.05)
        address = json.loads((tmp_path / "scheduler.json").read_text())["address"]
        without_keys = run_cli(*arguments, address.replace("tcp:", "tls:"), cwd=tmp_path).stderr
    assert without_keys.endswith("tls settings\n") and without_keys.count("\n") == 1
    lost = running.communicate(timeout=120)[1].decode()
    assert (running.returncode, lost.count("\n")) == (1, 1), lost


def test_cuda_is_not_given_up_in_silence(cluster, small_tiff, tmp_path):
    with pytest.raises(RequestError, match="cuda back end cannot run: on tcp"):
        tilepipe.process(small_tiff, tmp_path / "out.zarr", median(3), backend="cuda", scheduler=cluster)


@pytest.mark.slow
def test_tls_follows_dasks_settings(write_tiff, tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    pem = str(tmp_path / "own.pem")
    request = f"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -keyout {pem} -out {pem}"
    subprocess.run(request.split(), check=True, capture_output=True)
    names = "CA_FILE", "SCHEDULER__CERT", "WORKER__CERT", "CLIENT__CERT"
    environment = {f"DASK_DISTRIBUTED__COMM__TLS__{name}": pem for name in names}
    environment["DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION"] = "True"
    with started(tmp_path, environment) as start:
        start("scheduler", "--port", "0", "--protocol", "tls")
        start("worker", "--no-nanny", "--protocol", "tls")
        arguments = "--size", 5, "--scheduler", "scheduler.json", "--backend", "cpu"
        result = run_cli(
            "median", write_tiff(IMAGE), "out.zarr", *arguments, cwd=tmp_path, env=os.environ | environment
        )
    assert (result.returncode, "of tls://127.0.0.1" in result.stderr) == (0, True), result.stderr
    oracle.assert_same_bits(read_zarr(tmp_path / "out.zarr"), EXPECTED)


@pytest.mark.gpu
def test_one_two_and_four_workers_on_one_gpu(write_tiff, tmp_path):
    source, file = write_tiff(IMAGE), str(tmp_path / "scheduler.json")
    with started(tmp_path) as start:
        start("scheduler", "--port", "0")
        with Client(scheduler_file=file, set_as_default=False) as client:
            for count, names in (1, "a"), (2, "b"), (4, "cd"):
                for name in names:
                    start("cuda", "worker", "--name", name, "--nthreads", "2")
                client.wait_for_workers(count, timeout=120)
                options = {"tile": 16, "backend": "cuda", "scheduler": file, "trace": tmp_path / "trace.json"}
                tilepipe.process(source, tmp_path / f"{count}.zarr", median(5), **options)
                oracle.assert_same_bits(read_zarr(tmp_path / f"{count}.zarr"), EXPECTED)
                assert workers_in(tmp_path / "trace.json") == count


def test_choosing_devices():
    assert [choose_devices(*case) for case in [(None, 3, None), (None, 3, 2), ([2, 0], 3, None)]] == [
        (0, 1, 2),
        (0, 1),
        (2, 0),
    ]
    assert choose_devices((2, 0), 3, 4) == (2, 0)
    for case in (3, 3, None), ((1, 1), 3, None), (-1, 3, None), ((0, 1), 3, 3):
        with pytest.raises(RequestError):
            choose_devices(*case)
