import contextlib
import json
import os
import shutil
import subprocess
import sys
import time

import psutil
import pytest

import tilepipe
from tests import oracle
from tests.helpers import ROOT, command, median, noise, read_zarr
from tilepipe.planner.resources import workers_sharing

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


@pytest.mark.parametrize("limit", ["3GB", "8GB"], ids=["spawned", "forked"])
def test_workers_import_what_the_command_does(backend, limit, small_tiff, tmp_path):
    """And nothing from the current folder, which may hold an older clone or anyone's files."""
    shutil.copytree(ROOT / "tilepipe", tmp_path / "own" / "tilepipe")
    with (tmp_path / "own" / "tilepipe" / "runtime" / "host_tiles.py").open("a") as file:
        file.write("_own = _filtered\ndef _filtered(*arguments): return ~_own(*arguments)\n")
    (tmp_path / "own" / "start.py").write_text("from tilepipe.cli.main import main\nmain()\n")
    for name in "tilepipe", "yaml", "random", "signal":
        (tmp_path / f"{name}.py").write_text("open('imported', 'w')\n")
    options = "--size", "3", "--workers", "1", "--memory-limit", limit, "--backend", backend
    start = [sys.executable, "own/start.py", "median", small_tiff, "out.zarr", *options]
    subprocess.run(start, cwd=tmp_path, check=True, timeout=300)
    oracle.assert_same_bits(read_zarr(tmp_path / "out.zarr"), ~EXPECTED)
    assert not (tmp_path / "imported").exists()


def test_workers_keep_to_the_cores_that_the_job_was_given(backend, small_tiff, tmp_path):
    core, seen = max(os.sched_getaffinity(0)), set()
    devices = ["--devices", 0] if backend == "cuda" else []
    arguments = "median", small_tiff, tmp_path / "out.zarr", "--size", 3, "--tile", 8, "--workers", 1, *devices
    running = psutil.Popen(["taskset", "-c", str(core), *command(*arguments, "--backend", backend)])
    while running.poll() is None:
        if any(tmp_path.glob("out.zarr/*/c")):
            with contextlib.suppress(psutil.Error, OSError):
                threads = [thread for child in running.children(recursive=True) for thread in child.threads()]
                seen.update(*(os.sched_getaffinity(thread.id) for thread in threads))
        time.sleep(0.05)
    assert (running.returncode, seen) == (0, {core})


@pytest.mark.parametrize(
    ("gigapixels", "streams", "gigabytes", "workers"),
    [(0, 16, 80, 1), (2, 16, 80, 1), (3.5, 16, 80, 3), (5, 16, 80, 4), (99, 16, 80, 4), (99, 9, 80, 2), (99, 16, 9, 2)],
)
def test_only_a_large_image_gets_several_workers_a_gpu(gigapixels, streams, gigabytes, workers):
    assert workers_sharing(int(gigapixels * 10**9), streams, gigabytes * 10**9) == workers


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 2])
def test_local_workers_share_a_gpu(small_tiff, tmp_path, batch):
    options = {"devices": 0, "workers": 3, "streams": 5, "tile": 8, "batch": batch, "trace": tmp_path / "trace.json"}
    report = tilepipe.process(small_tiff, tmp_path / "out.zarr", median(3), **options)
    oracle.assert_same_bits(read_zarr(tmp_path / "out.zarr"), EXPECTED)
    assert "6 streams in 3 dask-cuda workers" in report["plan"]
    assert len({each["pid"] for each in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]}) == 3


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
