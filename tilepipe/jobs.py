"""The Python interface to files: `open` and `process`."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import dask.array
import numpy as np

from tilepipe.engine.executors import ClusterExecutor, Executor, ThreadExecutor
from tilepipe.engine.plan import Plan, make_plan
from tilepipe.engine.resources import cluster_resources, local_resources
from tilepipe.engine.run import batches_at_once, build_pyramid, check_kernels, input_staged, run_plan
from tilepipe.errors import InputError, RequestError
from tilepipe.filters.steps import StepSpec, parse_steps
from tilepipe.geometry.regions import Region
from tilepipe.io.layouts.choosing import StorageOptions
from tilepipe.io.layouts.describing import describe_output
from tilepipe.io.layouts.layout import TileRecord
from tilepipe.io.masks import with_missing_marked
from tilepipe.io.opening import PathLike, local_path, open_source
from tilepipe.io.output import Output, check_output_path
from tilepipe.io.source import Source

_REPORT_VERSION = 1
_log = logging.getLogger("tilepipe")

Progress = Callable[[int, int], None]


def open(path: PathLike, *, series: int | None = None, level: int = 0, array: str | None = None) -> Any:
    """The stored values of any input as a lazy Dask array, in native byte order and chunked along its own blocks.

    `series` (TIFF), `array` (Zarr group) and `level` (pyramid) choose among the images of one file.
    """
    source = open_source(path, series=series, level=level, array=array)
    limit = max(2**25, math.prod(source.grain) * source.dtype.itemsize)
    chunks = dask.array.core.normalize_chunks("auto", source.shape, limit, source.dtype, previous_chunks=source.grain)
    meta = np.empty((0,) * len(source.shape), source.dtype)
    return dask.array.map_blocks(_read_block, source=source, token="tilepipe-open", chunks=chunks, meta=meta)


def process(
    input: PathLike,
    output: PathLike,
    steps: StepSpec | Sequence[StepSpec],
    *,
    nodata: float | str | None = "auto",
    holes: str = "keep",
    axes: str | None = None,
    series: int | None = None,
    level: int = 0,
    array: str | None = None,
    layout: str = "auto",
    zarr_format: int | None = None,
    codec: str | None = None,
    chunk: int | Sequence[int] | None = None,
    pyramid: bool | None = None,
    backend: str = "auto",
    tile: int | Sequence[int] | None = None,
    batch: int | None = None,
    workers: int | None = None,
    streams: int | None = None,
    memory_limit: int | str | None = None,
    scheduler: Any = None,
    overwrite: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Filter the image at `input` into a Zarr store at `output`, and return a report.

    `steps` is a mapping such as `{"filter": "median", "size": 15}`, or a list of them to apply in turn. A filter is
    a built-in's name, a function of a window, or "file.py:function". The keywords are the command line's options.
    `scheduler` is the address of a running Dask cluster or a `Client` of one, which is left open. `progress` is called
    with the pixels done and the pixels in all.
    """
    started = time.perf_counter()
    source, destination = open_source(input, series=series, level=level, array=array), local_path(output)
    for part in source.parts:
        check_output_path(destination, part)
    source, missing = with_missing_marked(source, nodata, holes)
    parsed = parse_steps(steps, source.dtype, missing)
    with contextlib.ExitStack() as stack:
        client = None
        if scheduler is None:
            resources = local_resources(backend, workers, streams, memory_limit)
        elif workers is not None or streams is not None:
            raise RequestError("--workers and --streams shape a local cluster; leave them out with --scheduler")
        else:
            from tilepipe.engine.cluster import join_cluster

            client = stack.enter_context(join_cluster(scheduler))
            resources = cluster_resources(client, backend, memory_limit)
        storage = StorageOptions(layout, zarr_format, codec, chunk, pyramid)
        plan = make_plan(
            source, destination, parsed, resources, missing=missing, axes=axes, storage=storage, tile=tile, batch=batch
        )
        record = plan.record(_fingerprint(source))
        target = Output(destination, record["job"], overwrite)
        if dry_run:
            status = "up to date" if target.is_done() else "planned"
        else:
            status = _run(plan, target, record, client, progress)
    return {
        "format": _REPORT_VERSION,
        "status": status,
        "input": str(source.path),
        "output": str(destination),
        "backend": resources.backend,
        "pixels": plan.pixels,
        "tiles": len(plan.schedule.tiles),
        "seconds": time.perf_counter() - started,
        "plan": str(plan),
    }


def _run(plan: Plan, target: Output, record: dict[str, Any], client: Any, progress: Progress | None) -> str:
    # Without the lock, so that finding a job done needs no right to write.
    if target.holds_result() and not target.has_leftovers():
        return "up to date"
    with target.claim() as folder:
        if folder is None:
            return "up to date"
        for note in plan.notes:
            _log.warning("note: %s", note)
        _log.info("back end: %s (%s); %s", plan.resources.backend, plan.resources.reason, plan.resources)
        _write_tiles(plan, folder, client, progress or (lambda done, total: None))
        if _fingerprint(plan.source) != record["input"]["fingerprint"]:
            raise InputError(
                f"{plan.source.path} changed while it was read; run again with --overwrite once it is whole"
            )
        target.finish(folder, partial(describe_output, plan.layout, plan.metadata, record))
    return "finished"


def _write_tiles(plan: Plan, folder: Path, client: Any, progress: Progress) -> None:
    done = 0

    def on_tile(tile: TileRecord) -> None:
        nonlocal done
        done += tile.pixels
        progress(done, plan.pixels)

    with _executor(plan, client) as executor:
        check_kernels(plan, executor)
        with input_staged(plan, folder, executor):
            progress(0, plan.pixels)
            run_plan(plan, folder, executor, on_tile)
        assert done == plan.pixels, f"{done} of {plan.pixels} pixels were written"
        build_pyramid(plan, folder, executor)


@contextlib.contextmanager
def _executor(plan: Plan, client: Any) -> Iterator[Executor]:
    with contextlib.ExitStack() as stack:
        if client is None and plan.resources.workers:
            from tilepipe.engine.cluster import start_cluster

            client = stack.enter_context(start_cluster(plan.resources))
        executor = ClusterExecutor(client) if client else ThreadExecutor(plan.resources.threads, batches_at_once(plan))
        yield stack.enter_context(contextlib.closing(executor))


def _fingerprint(source: Source) -> str:
    try:
        return source.fingerprint()
    except OSError as error:
        raise InputError(f"cannot read {error.filename or source.path}: {error.strerror}") from error


def _read_block(source: Source, block_info: Any) -> Any:
    start, stop = zip(*block_info[None]["array-location"], strict=True)
    return source.read(Region(tuple(map(int, start)), tuple(map(int, stop))))
