import os
import re
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial

import dask
import numpy as np
import psutil
import pytest

import tilepipe
from tests import oracle
from tests.backends.devices import H100
from tests.helpers import ROOT, InterruptionError, command, files_in, median, noise, read_zarr, stop_after, workers_in
from tilepipe.options import ClusterOptions
from tilepipe.planner.resources import Load, local_resources
from tilepipe.runtime import cluster

CORES = os.sched_getaffinity(0)
EXPECTED = oracle.rank_filter(noise((100, 120)), 3)


def listening(process):
    family = [process, *process.children(recursive=True)]
    return {link.laddr for member in family for link in member.net_connections() if link.status == "LISTEN"}


@pytest.mark.slow
def test_our_own_cluster_listens_on_loopback_and_is_stopped(backend, small_tiff, tmp_path):
    this, sockets, environment = psutil.Process(), set(), dict(os.environ)
    earlier = listening(this)

    def look(done, total):
        sockets.update(listening(this) - earlier)

    tilepipe.process(small_tiff, tmp_path / "out.zarr", median(3), backend=backend, workers=1, tile=32, progress=look)
    oracle.assert_same_bits(read_zarr(tmp_path / "out.zarr"), EXPECTED)
    assert {address.ip for address in sockets} == {"127.0.0.1"}
    assert not {address.port for address in sockets} & {address.port for address in listening(this)}
    assert dict(os.environ) == environment


@pytest.mark.slow
def test_a_chain_with_a_function_in_batches_is_resumed_and_repaired(backend, small_tiff, tmp_path):
    """Jobs as small as the other tests' get no cluster."""

    def spread(window):
        return window.max() - window[0, 0]

    out, steps = tmp_path / "out.zarr", [median(21), {"filter": spread, "size": (3, 5)}]
    workers = {"backend": backend, "workers": 1}
    run = partial(tilepipe.process, small_tiff, out, steps, tile=16, batch=2, **workers)
    with pytest.raises(InterruptionError):
        run(progress=stop_after(0.2))
    report = run()
    assert f"in 1 {'dask-cuda ' * (backend == 'cuda')}worker" in report["plan"]
    assert min(report["tiles_kept"], report["tiles_computed"]) >= 10
    expected = oracle.window_by_window(oracle.rank_filter(noise((100, 120)), 21), spread, (3, 5))
    np.testing.assert_array_equal(read_zarr(out), expected)
    whole = files_in(out)
    for name in "0/0", "0/1", "1/0", "1/1", "5/3":  # a whole batch, and a lone tile
        (out / "c" / name).unlink()
    assert tilepipe.verify(out, repair=True, functions=spread, samples=10, **workers)["status"] == "repaired"
    assert files_in(out) == whole


@pytest.mark.slow
def test_a_script_needs_no_main_guard(backend, small_tiff, tmp_path):
    script = tmp_path / "script.py"
    call = f"tilepipe.process('in.tif', 'out.zarr', {median(3)}, backend={backend!r}, workers=1)"
    script.write_text(f"import tilepipe\nprint('once')\n{call}\n")
    result = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert (result.stdout, result.returncode) == ("once\n", 0), result.stderr
    oracle.assert_same_bits(read_zarr(tmp_path / "out.zarr"), EXPECTED)


@pytest.mark.slow
@pytest.mark.parametrize("limit", ["3GB", "8GB"], ids=["spawned", "forked"])
def test_workers_import_what_the_command_does(backend, limit, small_tiff, tmp_path):
    """And nothing from the current folder, which may hold an older clone or anyone's files."""
    shutil.copytree(ROOT / "tilepipe", tmp_path / "own" / "tilepipe")
    with (tmp_path / "own" / "tilepipe" / "runtime" / "host_tiles.py").open("a") as file:
        file.write("_own = _filtered\ndef _filtered(*arguments): return [~each for each in _own(*arguments)]\n")
    (tmp_path / "own" / "start.py").write_text("from tilepipe.cli.main import main\nmain()\n")
    for name in "tilepipe", "yaml", "random", "signal":
        (tmp_path / f"{name}.py").write_text("open('imported', 'w')\n")
    options = "--size", "3", "--workers", "1", "--memory-limit", limit, "--backend", backend
    start = [sys.executable, "own/start.py", "median", small_tiff, "out.zarr", *options]
    subprocess.run(start, cwd=tmp_path, check=True, timeout=300)
    oracle.assert_same_bits(read_zarr(tmp_path / "out.zarr"), ~EXPECTED)
    assert not (tmp_path / "imported").exists()


def test_a_job_plans_for_the_cores_that_it_was_given(small_tiff, tmp_path):
    arguments = "median", small_tiff, tmp_path / "out.zarr", "--size", 3, "--backend", "cpu", "--dry-run"
    plan = subprocess.check_output(["taskset", "-c", str(max(CORES)), *command(*arguments)], text=True)
    assert re.search(r"\b1 thread\b", plan), plan


@pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")
def test_workers_keep_to_the_cores_that_the_job_was_given(backend, monkeypatch):
    """dask-cuda moves them to the cores near their GPU. Without one, a CPU's worker is moved likewise."""
    given = {max(CORES)}

    def cores_of_threads():
        return set().union(*(os.sched_getaffinity(int(name)) for name in os.listdir("/proc/self/task")))  # noqa: PTH208

    resources = local_resources(ClusterOptions(backend=backend, workers=1))[0]
    if backend == "cpu":
        resources = replace(resources, device=H100)
        moving = partial(cluster._cpu_cluster(), preload=[f"import os; os.sched_setaffinity(0, {CORES})\n"])
        monkeypatch.setattr(cluster, "_cuda_cluster", lambda resources: moving)
    os.sched_setaffinity(0, given)
    try:
        with cluster.start_cluster(resources) as client:
            assert client.submit(cores_of_threads).result() == given
    finally:
        os.sched_setaffinity(0, CORES)


@pytest.mark.slow
def test_an_idle_gpu_worker_takes_no_task_from_a_batch(backend, monkeypatch):
    resources = local_resources(ClusterOptions(backend=backend, workers=2, streams=2))[0]
    if backend == "cpu":
        resources = replace(resources, device=H100, threads=2)
        monkeypatch.setattr(cluster, "_cuda_cluster", lambda resources: cluster._cpu_cluster())
    with (
        dask.config.set({"distributed.scheduler.work-stealing-interval": "20ms"}),
        cluster.start_cluster(resources) as client,
    ):
        place = {"workers": [min(client.nthreads())], "allow_other_workers": True}
        tasks = client.map(lambda _: time.sleep(0.1) or os.getpid(), range(8), **place)
        assert len(set(client.gather(tasks))) == 1


@pytest.mark.parametrize(
    ("gigapixels", "streams", "gigabytes", "workers"),
    [(1, 16, 80, 1), (2, 16, 80, 1), (3.5, 16, 80, 3), (5, 16, 80, 4), (99, 16, 80, 4), (99, 9, 80, 2), (99, 16, 9, 2)],
)
def test_only_a_large_image_gets_several_workers_a_gpu(monkeypatch, gigapixels, streams, gigabytes, workers):
    monkeypatch.setattr("tilepipe.backends.cuda.device._probe", lambda: (H100,))
    options = ClusterOptions(streams=streams, memory_limit=gigabytes * 10**9)
    choices = local_resources(options, Load(int(gigapixels * 10**9), images=1000))
    assert (choices[0].workers, choices[-1].workers) == (workers, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 2])
def test_local_workers_share_a_gpu(small_tiff, tmp_path, batch):
    options = {"devices": 0, "workers": 3, "streams": 5, "tile": 8, "batch": batch, "trace": tmp_path / "trace.json"}
    report = tilepipe.process(small_tiff, tmp_path / "out.zarr", median(3), **options)
    oracle.assert_same_bits(read_zarr(tmp_path / "out.zarr"), EXPECTED)
    assert "6 streams in 3 dask-cuda workers" in report["plan"]
    assert workers_in(tmp_path / "trace.json") == 3


@pytest.mark.gpu
def test_each_thread_has_its_own_stream_and_pinned_buffer():
    from concurrent.futures import ThreadPoolExecutor
    from threading import Barrier

    import cupy

    from tilepipe.backends.cuda.streams import current_stream

    everyone = Barrier(4)

    def round_trips(seed):
        lane, image = current_stream(), noise((50, 60), seed=seed)
        with lane.stream:
            first = lane.download(lane.upload(image)).ctypes.data
            everyone.wait()
            again = current_stream().download(lane.upload(image))
        oracle.assert_same_bits(again, image)
        assert again.ctypes.data == first
        assert cupy.cuda.runtime.pointerGetAttributes(first).type == cupy.cuda.runtime.memoryTypeHost
        return lane.stream.ptr

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(round_trips, range(4))) - {0}) == 4
