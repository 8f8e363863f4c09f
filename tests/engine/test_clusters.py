import os
import subprocess
import sys

import psutil
import pytest
from distributed import Client, LocalCluster

import tilepipe
from tests import oracle
from tests.helpers import median, noise, read_zarr, run_cli

EXPECTED = oracle.rank_filter(noise((100, 120)), 3)


def listening(process):
    family = [process, *process.children(recursive=True)]
    return {link.laddr for member in family for link in member.net_connections() if link.status == "LISTEN"}


def test_our_own_cluster_listens_on_loopback_and_is_stopped(backend, small_tiff, tmp_path):
    this, sockets, environment = psutil.Process(), set(), dict(os.environ)
    earlier = listening(this)
    workers = 2 if backend == "cpu" else None

    def look(done, total):
        sockets.update(listening(this) - earlier)

    tilepipe.process(
        small_tiff, tmp_path / "out.zarr", median(3), backend=backend, workers=workers, tile=32, progress=look
    )
    oracle.assert_same_bits(read_zarr(tmp_path / "out.zarr"), EXPECTED)
    assert {address.ip for address in sockets} == {"127.0.0.1"}
    assert not {address.port for address in sockets} & {address.port for address in listening(this)}
    assert dict(os.environ) == environment


def test_a_script_needs_no_main_guard(backend, small_tiff, tmp_path):
    script = tmp_path / "script.py"
    call = f"tilepipe.process('in.tif', 'out.zarr', {median(3)}, backend={backend!r}, workers=1)"
    script.write_text(f"import tilepipe\nprint('once')\n{call}\n")
    result = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert (result.stdout, result.returncode) == ("once\n", 0), result.stderr
    oracle.assert_same_bits(read_zarr(tmp_path / "out.zarr"), EXPECTED)


def test_a_running_cluster_is_used_and_left_running(small_tiff, tmp_path):
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    options = {"n_workers": 2, "threads_per_worker": 1, "env": {"CUDA_VISIBLE_DEVICES": ""}, **loopback}
    with LocalCluster(**options) as cluster, Client(cluster, set_as_default=False) as client:
        arguments = "--size", 3, "--tile", 32, "--scheduler", cluster.scheduler_address
        result = run_cli("median", "in.tif", "a.zarr", *arguments, cwd=tmp_path)
        assert (result.returncode, "in 2 workers" in result.stderr) == (0, True), result.stderr
        tilepipe.process(small_tiff, tmp_path / "b.zarr", median(3), tile=32, scheduler=client)
        with pytest.raises(tilepipe.RequestError, match="cuda back end cannot run: on tcp"):
            tilepipe.process(small_tiff, tmp_path / "c.zarr", median(3), backend="cuda", scheduler=client)
        assert len(client.nthreads()) == 2
    for name in "a.zarr", "b.zarr":
        oracle.assert_same_bits(read_zarr(tmp_path / name), EXPECTED)


@pytest.mark.gpu
def test_each_thread_has_its_own_stream_and_pinned_buffers():
    from concurrent.futures import ThreadPoolExecutor
    from threading import Barrier

    import cupy

    from tilepipe.backends.cuda.lanes import current_lane

    everyone = Barrier(4)

    def round_trips(seed):
        lane, image = current_lane(), noise((50, 60), seed=seed)
        with lane.stream:
            first = lane.download(lane.upload(image)).ctypes.data
            everyone.wait()
            again = current_lane().download(lane.upload(image))
        oracle.assert_same_bits(again, image)
        assert again.ctypes.data == first
        assert cupy.cuda.runtime.pointerGetAttributes(first).type == cupy.cuda.runtime.memoryTypeHost
        return lane.stream.ptr

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(round_trips, range(4))) - {0}) == 4
