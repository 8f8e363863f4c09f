import math
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import dask
import pytest
import zarr

import tilepipe
from tests.backends.devices import H100
from tests.helpers import median
from tilepipe import RequestError
from tilepipe.backends.cuda.device import Device
from tilepipe.checkpoint.run_folder import Progress, TileGrid
from tilepipe.graph.recipes import Recipe
from tilepipe.options import JobOptions
from tilepipe.planner.job import make_job
from tilepipe.planner.plan import make_plan
from tilepipe.planner.resources import Resources
from tilepipe.runtime.dispatch import as_graphs, dispatch
from tilepipe.runtime.executors import Executor, ThreadExecutor
from tilepipe.runtime.graph import tile_graphs
from tilepipe.runtime.tasks import Work


def plan_for(path, size=15, memory=10**10, earlier=None, **options):
    job = make_job(path, path.with_name("out.zarr"), Recipe(median(size)), JobOptions(**options))
    return make_plan([job], [Resources("cpu", "", None, 0, 8, memory)], [earlier])


@pytest.fixture
def empty_zarr(tmp_path):
    def create(shape, chunks):
        zarr.create_array(tmp_path / "in.zarr", shape=shape, chunks=chunks, dtype="u2")
        return tmp_path / "in.zarr"

    return create


@pytest.mark.parametrize(
    ("shape", "chunks"),
    [
        ((10**6, 10**6), (1000, 1000)),
        ((500, 4000, 4000), (64, 64, 64)),
        ((10**5, 50, 60), (1, 50, 60)),
        ((9000, 40009), (3, 40009)),
    ],
)
def test_default_tiles_follow_the_input_and_hold_whole_chunks(empty_zarr, shape, chunks):
    plan = plan_for(empty_zarr(shape, chunks))
    own = plan.targets[0].layout.levels[0].chunk
    for tile, stored, length, chunk in zip(plan.schedule.tiles.tile_shape, chunks, shape, own, strict=True):
        assert tile % stored == 0 or tile >= length
        assert tile % chunk == 0
    assert 2**20 <= math.prod(plan.schedule.tiles.tile_shape) <= 2**23
    assert 2**15 <= math.prod(own) <= 2**20
    assert not plan.copies


def test_a_memory_limit_shrinks_the_plan_or_refuses_it(empty_zarr):
    path = empty_zarr((10**5, 10**5), (256, 256))
    assert plan_for(path, memory=45 * 10**7).memory.host <= 45 * 10**7 < plan_for(path).memory.host
    with pytest.raises(RequestError, match=r"needs .* but 100 MB is allowed"):
        plan_for(path, memory=10**8)
    with pytest.raises(RequestError, match="smaller --tile"):
        plan_for(path, tile=50_000)


def test_large_stored_blocks_are_split_no_more_than_memory_demands(empty_zarr):
    path = empty_zarr((500, 4096, 4096), (1, 4096, 4096))
    assert plan_for(path, (5, 5, 5), memory=10**11).schedule.tiles.tile_shape[1:] == (4096, 4096)
    tight = plan_for(path, (5, 5, 5), memory=2 * 10**9)
    assert min(tight.schedule.tiles.tile_shape[1:]) >= 1024
    assert tight.copies


def test_the_projection_counts_what_a_deep_window_sorts(empty_zarr):
    path = empty_zarr((12, 512, 570), (12, 512, 570))
    assert plan_for(path, (2, 1025, 127)).memory.host > plan_for(path, (1, 1025, 127)).memory.host + 15 * 10**7


def test_the_projection_counts_the_chunks_that_a_read_holds(empty_zarr):
    small = plan_for(path := empty_zarr((10**5, 10**5), (256, 256)), tile=2048, batch=1)
    shutil.rmtree(path)
    large = plan_for(empty_zarr((10**5, 10**5), (1024, 1024)), tile=2048, batch=1)
    # With its halo a tile touches 10 x 10 or 4 x 4 chunks, and each is held encoded and decoded.
    extra = 2 * large.source.dtype.itemsize * (4096**2 - 2560**2)
    assert large.memory.host - small.memory.host == large.schedule.threads * extra


def test_a_smaller_machine_takes_over_large_tiles_a_few_at_a_time(empty_zarr):
    path, earlier = empty_zarr((10**5, 10**5), (256, 256)), Progress(TileGrid((8192, 8192), (512, 512)), 169, 1)
    plan = plan_for(path, memory=25 * 10**8, earlier=earlier, tile=256)
    assert (plan.targets[0].grid, plan.schedule.tiles_in_flight) == (earlier.grid, 2)
    with pytest.raises(RequestError, match="begun in tiles of 8192 x 8192"):
        plan_for(path, memory=5 * 10**8, earlier=earlier)


def test_tiles_shrink_to_fit_a_small_gpu(empty_zarr):
    def plan_on(memory_bytes, **options):
        job = make_job(path, path.with_name("out.zarr"), Recipe(median(3)), JobOptions(**options))
        return make_plan([job], [Resources("cuda", "", Device("small", 75, 2**16, 40, memory_bytes), 1, 16, 10**11)])

    path = empty_zarr((10**5, 10**5), (256, 256))
    assert plan_on(10**9).memory.device <= 8 * 10**8 < plan_on(10**11).memory.device
    assert "of it pinned" in str(plan_on(10**9))
    with pytest.raises(RequestError, match="on each GPU, but 800 MB may be used"):
        plan_on(10**9, tile=4096)


def test_workers_share_a_gpu_only_if_the_job_then_fits(empty_zarr, tmp_path, monkeypatch):
    monkeypatch.setenv("TILEPIPE_CODECS", "host")
    monkeypatch.setattr("tilepipe.backends.cuda.device._probe", lambda: (H100,))
    path = empty_zarr((70_000, 70_000), (512, 512))

    def plan(gigabytes):
        options = {"streams": 16, "tile": 8192, "batch": 1, "memory_limit": gigabytes * 10**9, "dry_run": True}
        return tilepipe.process(path, tmp_path / "out.zarr", median(3), **options)["plan"]

    assert "16 streams in 4 dask-cuda workers" in plan(40)
    assert "16 streams in 1 dask-cuda worker" in plan(19)


@pytest.mark.parametrize(
    ("side", "step", "options", "expected"),
    [
        (5120, median(51), {}, "4 streams in this process, as one GPU is done before a cluster would start"),
        (5120, median(51), {"workers": 2}, "8 streams in 2 dask-cuda workers"),
        (30_000, median(1001), {}, "in this process"),
        (30_000, {"filter": "majority", "size": 101}, {}, "8 streams in 2 dask-cuda workers"),
        (50_000, median(3), {}, "8 streams in 2 dask-cuda workers"),
    ],
)
def test_only_a_job_that_outlasts_its_start_gets_a_cluster(empty_zarr, monkeypatch, side, step, options, expected):
    monkeypatch.setattr("tilepipe.backends.cuda.device._probe", lambda: (H100, H100))
    path = empty_zarr((side, side), (512, 512))
    options = {"streams": 4, "memory_limit": "40GB", "dry_run": True, **options}
    assert expected in tilepipe.process(path, path.with_name("out.zarr"), step, **options)["plan"]


def test_only_a_small_job_does_without_map_overlap(empty_zarr):
    path = empty_zarr((5120, 5120), (512, 512))
    assert plan_for(path).schedule.batch == (1, 1)
    assert plan_for(path, tile=1024).schedule.batch == (4, 4)
    shutil.rmtree(path)
    assert plan_for(empty_zarr((40_000, 40_000), (512, 512))).schedule.batch == (4, 4)


def test_a_pipeline_is_planned_for_the_workers_of_its_first_image(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEPIPE_CODECS", "host")
    monkeypatch.setattr("tilepipe.backends.cuda.device._probe", lambda: (H100,))
    for name, side in ("a", 512), ("b", 70_000):
        zarr.create_array(tmp_path / f"{name}.zarr", shape=(side, side), chunks=(512, 512), dtype="u2")
    (tmp_path / "p.yaml").write_text("version: 1\nsteps: [{filter: median, size: 3}]")
    options = {"output": tmp_path / "out/{stem}.zarr", "streams": 16, "memory_limit": "40GB", "settle": 0}
    for names, workers in ("ab", "in this process"), ("ba", "in 4 dask-cuda workers"):
        inputs = [tmp_path / f"{name}.zarr" for name in names]
        report = tilepipe.run_pipeline(tmp_path / "p.yaml", inputs=inputs, dry_run=True, **options)
        assert [workers in each["plan"] for each in report["files"]] == [True] * len(names)


def test_on_threads_a_tile_that_ends_after_its_sibling_failed_is_kept(tmp_path):
    has_begun, kept = threading.Event(), []

    def fail():
        assert has_begun.wait(60)
        raise RequestError("no")

    def slow():
        has_begun.set()
        time.sleep(0.2)
        return "stored"

    executor = ThreadExecutor(int, pool := ThreadPoolExecutor(2), Resources("cpu", "", None, 0, 2, 10**9))
    with pool, pytest.raises(RequestError):
        dispatch(executor, as_graphs("tile", [fail, slow], 2), 2, tmp_path, kept.append)
    assert kept == ["stored"]


def test_a_dry_run_writes_nothing(small_tiff, tmp_path):
    report = tilepipe.process(small_tiff, tmp_path / "new" / "out.zarr", median(51), backend="cpu", dry_run=True)
    assert (report["status"], "tile sort" in report["plan"]) == ("planned", True)
    assert list(tmp_path.iterdir()) == [small_tiff]


def test_lone_tiles_share_graphs_and_none_is_lost(empty_zarr, tmp_path):
    plan = plan_for(empty_zarr((80, 80), (8, 8)), size=3, tile=8, batch=1)
    (tmp_path / "out.zarr").mkdir()
    graphs = list(tile_graphs(Work(plan, [tmp_path / "out.zarr"]), lambda _, number: number % 5 > 0))
    assert [len(graph.tasks) for graph in graphs] == [8] * 10
    numbers = [result.number for graph in graphs for result in dask.get(graph.tasks, [*graph.results])]
    assert numbers == [number for number in range(100) if number % 5]


def test_batches_are_overlap_graphs_and_few_are_under_way(empty_zarr, tmp_path):
    plan = plan_for(empty_zarr((160, 160), (8, 8)), size=3, tile=8)
    submitted, finished = [], []

    class Watcher(Executor):
        def submit(self, graph, listener):
            submitted.extend(graph.results)
            assert len(submitted) - len(finished) <= plan.schedule.tiles_in_flight < 100
            # A read and a filter for each tile, and the inner ones take their halos from eight neighbours.
            assert len(graph.tasks) == 2 * len(graph.results) == 32
            assert max(len(task.dependencies) for task in graph.tasks.values()) == 9
            for key, result in zip(graph.results, dask.get(graph.tasks, list(graph.results)), strict=True):
                listener(key, result.written.records[0])

        def close(self):
            pytest.fail("the caller owns the executor")

    (tmp_path / "out.zarr").mkdir()
    graphs = tile_graphs(Work(plan, [tmp_path / "out.zarr"]), lambda _, number: True)
    dispatch(Watcher(lambda: None), graphs, plan.schedule.tiles_in_flight, tmp_path, finished.append)
    assert sorted(record.number for record in finished) == list(range(400))


def test_a_pyramid_takes_a_third_of_a_tile_more_for_each_thread(empty_zarr):
    path = empty_zarr((10**5, 10**5), (256, 256))
    without, with_levels = (plan_for(path, layout="ome", tile=1536, pyramid=each) for each in (False, True))
    assert with_levels.memory.host - without.memory.host == 8 * 1536**2 * 2 // 3
