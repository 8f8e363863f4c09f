"""The Python interface to files: `open` and `process`."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tilepipe.formats.inputs import open_source
from tilepipe.formats.source import Source
from tilepipe.geometry.regions import Region
from tilepipe.ops.recipes import Recipe
from tilepipe.ops.steps import StepSpec
from tilepipe.planner.job import JobOptions, make_job
from tilepipe.runtime.attempt import Attempt, Progress
from tilepipe.runtime.profile import open_trace
from tilepipe.runtime.workers import Placement, open_workers
from tilepipe.storage.paths import PathLike


def open(path: PathLike, *, series: int | None = None, level: int = 0, array: str | None = None) -> Any:
    """The stored values of any input as a lazy Dask array, in native byte order and chunked along its own blocks.

    `series` (TIFF), `array` (Zarr group) and `level` (pyramid) choose among the images of one file.
    """
    import dask.array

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
    devices: int | Sequence[int] | None = None,
    workers: int | None = None,
    streams: int | None = None,
    memory_limit: int | str | None = None,
    scheduler: Any = None,
    overwrite: bool = False,
    update: bool = False,
    dry_run: bool = False,
    trace: PathLike | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Filter the image at `input` into a Zarr store at `output`, and return a report.

    `steps` is a mapping such as `{"filter": "median", "size": 15}`, or a list of them to apply in turn. A filter is
    a built-in's name, a function of a window, or "file.py:function". The keywords are the command line's options.
    `scheduler` is the address or scheduler file of a running Dask cluster, or a `Client`, which is left open.
    `progress` is called with the pixels done and the pixels in all. An unfinished output of the job is resumed.
    """
    image, storage = (axes, series, level, array), (layout, zarr_format, codec, chunk, pyramid)
    options = JobOptions(nodata, holes, *image, *storage, tile, batch, overwrite, update)
    with (
        open_trace(None if dry_run else trace) as timeline,
        (attempt := Attempt(input, output, progress, timeline)).recorded(),
    ):
        job = make_job(input, output, Recipe(steps), options)
        with open_workers(Placement(backend, workers, streams, memory_limit, scheduler, devices)) as pool:
            if (plan := pool.sized_for(job.pixels, partial(attempt.prepare, job, dry_run=dry_run))) is not None:
                attempt.run(job, plan, pool)
    return attempt.report


def _read_block(source: Source, block_info: Any) -> Any:
    start, stop = zip(*block_info[None]["array-location"], strict=True)
    return source.read(Region(tuple(map(int, start)), tuple(map(int, stop))))
