"""Streams, their timeline, and memory that runs out."""

import itertools
import json

import dask
import numpy as np
import pytest

import tilepipe
from tests import oracle
from tests.helpers import median, noise, read_zarr
from tilepipe.backends.cpu.backend import CpuBackend


def test_the_trace_and_the_report_account_for_every_tile(write_tiff, tmp_path, placement):
    options = {"tile": 64, "batch": 2, "trace": tmp_path / "trace.json", **placement}
    report = tilepipe.process(write_tiff(noise((256, 320))), tmp_path / "out.zarr", median(3), **options)
    spans = [each for each in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if each["ph"] == "X"]
    stages = ["copy", *(["kernel"] if placement["backend"] == "cpu" else ["upload", "kernel", "download"]), "write"]
    for tile in range(20):
        assert [each["name"] for each in spans if each["args"].get("tile") == tile] == stages
    assert sum(each["name"] == "read" for each in spans) == 20
    for stage in "read", *stages:
        seconds = sum(each["dur"] for each in spans if each["name"] == stage) / 1e6
        assert 0 < report["stages"][stage] == pytest.approx(seconds, abs=1e-4)
    assert report["stages"][report["bottleneck"]] == max(report["stages"].values())
    assert report["startup_seconds"] + report["steady_seconds"] <= report["seconds"]


def test_the_trace_is_whole_at_all_times_and_never_an_earlier_runs(small_tiff, tmp_path, caplog):
    trace, counts = tmp_path / "trace.json", []

    def look(done, total):
        if done:
            counts.append(sum(each["name"] == "write" for each in json.loads(trace.read_text())["traceEvents"]))

    for _ in range(2):
        tilepipe.process(
            small_tiff, tmp_path / "out.zarr", median(3), backend="cpu", tile=64, trace=trace, progress=look
        )
    assert (counts, trace.exists()) == ([1, 2, 3, 4], False)
    assert "was not written" in caplog.text


def test_a_tile_that_does_not_fit_is_filtered_in_pieces(write_tiff, tmp_path, monkeypatch):
    image, sizes, own = noise((200, 210)), [], CpuBackend.run_pass

    def frugal(self, block, *arguments):
        sizes.append(block.size)
        if block.size > most:
            raise MemoryError
        return own(self, block, *arguments)

    monkeypatch.setattr(CpuBackend, "run_pass", frugal)
    steps, most = [median(3, mode="mirror"), median(4, mode="interior")], 9000
    tilepipe.process(write_tiff(image), tmp_path / "a.zarr", steps, backend="cpu", tile=256)
    expected = oracle.rank_filter(oracle.rank_filter(image, 3, mode="mirror"), 4, mode="interior")
    oracle.assert_same_bits(read_zarr(tmp_path / "a.zarr"), expected)
    assert sum(size <= most for size in sizes) == 2 * 8
    most = 0
    with pytest.raises(tilepipe.RunError, match="smaller --tile"):
        tilepipe.process(write_tiff(image), tmp_path / "b.zarr", steps, backend="cpu", tile=256)


@pytest.mark.gpu
def test_a_gpu_with_too_little_free_memory(write_tiff, tmp_path):
    import cupy
    from distributed import Client, LocalCluster

    image, pool = noise((2000, 2100)), cupy.get_default_memory_pool()
    expected = tilepipe.median_filter(image, 3, backend="cpu")
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with LocalCluster(1, 1, processes=True, **loopback) as cluster, Client(cluster, set_as_default=False) as client:
        client.run(lambda: cupy.get_default_memory_pool().set_limit(size=image.nbytes // 2))
        tilepipe.process(
            write_tiff(image), tmp_path / "out.zarr", median(3), tile=(2000, 1100), backend="cuda", scheduler=client
        )
    oracle.assert_same_bits(read_zarr(tmp_path / "out.zarr"), expected)
    pool.free_all_blocks()
    pool.set_limit(size=pool.total_bytes() + image.nbytes // 2)
    try:
        with dask.config.set(num_workers=1):
            oracle.assert_same_bits(tilepipe.median_filter(image, 3, backend="cuda"), expected)
    finally:
        pool.set_limit(size=0)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", oracle.MODES)
def test_arrays_stream_from_and_to_any_host_memory(mode, monkeypatch):
    import cupyx

    monkeypatch.setattr("tilepipe.arrays.eager._LEAST_STREAMED_PIXELS", 500)
    for shape, size in ((150, 90), (4, 7)), ((9, 700), (4, 7)), ((20, 30, 40), (3, 3, 3)):
        image = noise(shape)
        expected = oracle.rank_filter(image, size, mode=mode, cval=7)
        for empty, empty_out in itertools.product([np.empty, cupyx.empty_pinned], repeat=2):
            source, out = empty(shape, "u2"), empty_out(shape, "u2")
            source[...], out[...] = image, 0
            with dask.config.set(num_workers=4):
                tilepipe.median_filter(source, size, output=out, mode=mode, cval=7, backend="cuda")
            oracle.assert_same_bits(out, expected)


@pytest.mark.gpu
def test_pinned_arrays_are_not_copied_on_the_host():
    import cupyx

    from tilepipe.backends.timeline import recording

    source, out = cupyx.zeros_pinned((100, 100), "u2"), cupyx.empty_pinned((100, 100), "u2")
    for image, stages in (source, ["upload", "kernel", "download"]), (np.array(source), ["copy", "upload"]):
        with recording() as spans:
            tilepipe.median_filter(image, 3, output=out, backend="cuda")
        assert [span.stage for span in spans][: len(stages)] == stages


@pytest.mark.slow
@pytest.mark.parametrize("batch", [1, 2])
def test_a_result_that_is_larger_than_its_block(batch, filtered, write_tiff):
    # Tiles that no other test's lanes have had room for.
    image = noise((2100 + 200 * batch, 2100), "u1")
    result = filtered(write_tiff(image), {**median(1), "dtype": "float64"}, tile=1900 + 100 * batch, batch=batch)
    oracle.assert_same_bits(result, image.astype("f8"))
