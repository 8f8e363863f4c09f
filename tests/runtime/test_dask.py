"""What the runtime takes for granted of Dask's insides. If any of it changed, jobs would be right but slow.

The fusion of graphs is tested in planner/test_plan.py, and the closing of HTTP in test_private_cluster.py.
"""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from dask.callbacks import Callback
from dask.task_spec import Task
from distributed import Client

import tilepipe
from tests.helpers import median, noise
from tilepipe.planner.resources import Resources
from tilepipe.runtime.executors import ClusterExecutor, Graph, Loads, ThreadExecutor
from tilepipe.runtime.pieces import Pieces
from tilepipe.runtime.tasks import BatchTasks
from tilepipe.runtime.watchdog import Watchdog

events = []


def graph_of(name, *functions):
    tasks = {(name, number): Task((name, number), function) for number, function in enumerate(functions)}
    return Graph(tasks, dict.fromkeys(tasks))


def results_of(executor, *graphs):
    told = queue.SimpleQueue()
    with closing(executor):
        for graph in graphs:
            executor.submit(graph, lambda key, outcome: told.put(outcome))
        return [told.get(timeout=60) for graph in graphs for _ in graph.results]


@pytest.fixture
def on_threads():
    with ThreadPoolExecutor(3) as pool:
        yield ThreadExecutor(int, pool, Resources("cpu", "", None, 0, 3, 10**9))


@pytest.fixture(scope="module")
def client():
    """Its one thread is in this process."""
    loopback = {
        "protocol": "tcp://",
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "worker_dashboard_address": "127.0.0.1:0",
    }
    with Client(n_workers=1, threads_per_worker=1, processes=False, set_as_default=False, **loopback) as client:
        yield client


@pytest.mark.parametrize(("shape", "size"), [((40, 40), 3), ((40, 40, 40), (3, 3, 3))], ids=["2-D", "3-D"])
def test_map_overlap_leaves_the_joining_of_halos_to_the_filter(write_tiff, tmp_path, monkeypatch, shape, size):
    given, own = [], BatchTasks.filter_and_write

    def filter_and_write(self, block, block_id):
        given.append(type(block))
        return own(self, block, block_id)

    monkeypatch.setattr(BatchTasks, "filter_and_write", filter_and_write)
    options = {"backend": "cpu", "tile": (20,) * len(shape), "batch": 2, "axes": "zyx"[-len(shape) :]}
    tilepipe.process(write_tiff(noise(shape)), tmp_path / "out.zarr", median(size), **options)
    assert given == [Pieces] * 2 ** len(shape)


def test_the_tasks_of_one_graph_get_a_thread_each(on_threads):
    everyone = threading.Barrier(3, timeout=20)
    assert set(results_of(on_threads, graph_of("wait", *[everyone.wait] * 3))) == {0, 1, 2}


def test_the_callers_dask_callbacks_are_left_out(on_threads):
    started = []
    with Callback(start=started.append):
        assert (results_of(on_threads, graph_of("zero", int)), started) == ([0], [])


class Counted:
    def __call__(self):
        return "ran"

    def __reduce__(self):
        events.append(threading.get_ident())
        return Counted, ()


def test_the_client_pickles_a_task_only_to_send_it(client):
    events.clear()
    assert results_of(ClusterExecutor(int, client, Loads(), Watchdog()), graph_of("counted", Counted())) == ["ran"]
    assert events.count(threading.get_ident()) == 1
