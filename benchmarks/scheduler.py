"""Runs a job on many workers whose tiles cost nothing, and tells what a tile costs the scheduler and the command.

All share this machine, so the figure is each process's CPU time: alone on a core, it could not go faster than that.
"""

import argparse
import asyncio
import contextlib
import logging
import multiprocessing
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import zarr
from distributed import Client, Scheduler, Worker

import tilepipe
from benchmarks.commands import temporary_folder
from tilepipe.checkpoint.journal import TileRecord
from tilepipe.runtime import host_tiles
from tilepipe.runtime.tile_work import Written

_TILE = 1024
_LOOPBACK = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}


class Costs(NamedTuple):
    tiles: int
    workers: int  # that were given a tile
    # For each tile, in seconds.
    scheduler: float
    client: float
    wall: float


def _read_nothing(plan: Any, folders: Any, region: Any, is_lone: bool) -> Any:
    return np.broadcast_to(np.uint16(0), region.shape)


def _write_nothing(plan: Any, folders: Any, index: Any, outputs: Any, block: Any) -> Written:
    return Written({0: TileRecord(0, plan.targets[0].layout.tile_number(index), "0" * 16, "0" * 16)})


def _serve(file: Path, workers: int, threads: int) -> None:
    """The scheduler, or else so many workers."""
    logging.disable(logging.WARNING)
    host_tiles.read_block, host_tiles.filter_and_write = _read_nothing, _write_nothing
    options = {"scheduler_file": str(file), **_LOOPBACK}

    async def serve() -> None:
        own = {"nthreads": threads, "memory_limit": 0, "local_directory": str(file.parent)}
        nodes = [Worker(**own, **options) for _ in range(workers)] or [Scheduler(port=0, **options)]
        await asyncio.gather(*nodes)
        await nodes[0].finished()

    asyncio.run(serve())


@contextlib.contextmanager
def idle_cluster(folder: Path, workers: int, threads: int, processes: int) -> Iterator[tuple[Client, psutil.Process]]:
    """With the scheduler's process."""
    file, spawn = folder / "scheduler.json", multiprocessing.get_context("spawn")
    counts = [0, *(len(range(first, workers, processes)) for first in range(processes))]
    started = [spawn.Process(target=_serve, args=(file, count, threads), daemon=True) for count in counts]
    try:
        for each in started:
            each.start()
        with Client(scheduler_file=str(file), set_as_default=False, timeout=120) as client:
            client.wait_for_workers(workers, timeout=300)
            yield client, psutil.Process(started[0].pid)
    finally:
        for each in reversed(started):
            each.kill()
            each.join()


def costs_on(client: Client, scheduler: psutil.Process, folder: Path, side: int, batch: int | None) -> Costs:
    """Of `side` x `side` tiles, from the first that is stored to the last."""
    source, out, marks = folder / f"{side}-{batch}.zarr", folder / f"{side}-{batch}-out.zarr", list[Any]()
    zarr.create_array(source, shape=(side * _TILE,) * 2, chunks=(_TILE, _TILE), dtype="u2")

    def mark(done: int, total: int) -> None:
        if done == total or (done and not marks):
            marks.append(np.array([sum(scheduler.cpu_times()[:2]), time.process_time(), time.perf_counter()]))

    def executed() -> dict[str, int]:
        return client.run(lambda dask_worker: dask_worker.state.executed_count)

    before, options = executed(), {"tile": _TILE, "batch": batch, "memory_limit": "1TB", "backend": "cpu"}
    report = tilepipe.process(source, out, {"filter": "median", "size": 15}, scheduler=client, progress=mark, **options)
    busy = sum(count > before[worker] + 1 for worker, count in executed().items())
    return Costs(report["tiles_computed"], busy, *((marks[-1] - marks[0]) / report["tiles_computed"]).tolist())


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workers", type=int, default=64)
    parser.add_argument("--threads", type=int, default=8, help="of each worker")
    parser.add_argument("--processes", type=int, default=4, help="that hold the workers")
    parser.add_argument("--side", type=int, default=192, help="of the image, in tiles")


def run(arguments: argparse.Namespace) -> None:
    shape = arguments.workers, arguments.threads, arguments.processes
    with temporary_folder() as folder, idle_cluster(folder, *shape) as cluster:
        print(
            "| batch | tiles | workers | scheduler, ms | command, ms | tiles a second | here |\n" + "| --- " * 7 + "|"
        )
        for batch in None, 4:
            costs = costs_on(*cluster, folder, arguments.side, batch)
            each = f"{costs.scheduler * 1e3:.2f} | {costs.client * 1e3:.2f}"
            rates = f"{1 / max(costs.scheduler, costs.client):,.0f} | {1 / costs.wall:,.0f}"
            print(f"| {batch or 'planned'} | {costs.tiles:,} | {costs.workers} | {each} | {rates} |", flush=True)
