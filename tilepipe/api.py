"""The Python interface to files. Each function imports what it needs, so that a command can get a head start."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from tilepipe.errors import RequestError
from tilepipe.options import ImageOptions, JobOptions, Progress, VerifyOptions, takes_fields_of
from tilepipe.runtime import head_start
from tilepipe.storage.paths import anonymously
from tilepipe.values import PathLike, named_paths


@dataclass(frozen=True)
class ProcessRequest(JobOptions):
    input: PathLike
    output: PathLike | Mapping[str, PathLike]
    steps: Mapping[str, Any] | Sequence[Mapping[str, Any]]
    _: KW_ONLY
    progress: Progress | None = None


@dataclass(frozen=True)
class VerifyRequest(VerifyOptions):
    output: PathLike
    _: KW_ONLY
    functions: PathLike | Callable[..., Any] | Sequence[PathLike | Callable[..., Any]] = ()
    progress: Progress | None = None


def open(
    path: PathLike,
    *,
    series: int | None = None,
    level: int = 0,
    array: str | None = None,
    mosaic: bool = False,
    anonymous: bool = False,
) -> Any:
    """The stored values of any input as a lazy Dask array, in native byte order and chunked along its own chunks.

    `series` (TIFF), `array` (Zarr group, netCDF, HDF5) and `level` (pyramid) choose among the images of one file.
    With `mosaic`, a folder or pattern of map tiles is one image, whose gaps hold its nodata value, or else NaN or 0.
    `path` may be a URL, and `anonymous` is for a public bucket.
    """
    import dask.array
    import numpy as np

    from tilepipe.formats.inputs import open_image

    options = ImageOptions(series=series, level=level, array=array, mosaic=mosaic, anonymous=anonymous)
    with anonymously(options.anonymous):
        source = open_image(path, options)
    limit = max(2**25, math.prod(source.chunk_shape) * source.dtype.itemsize)
    chunks = dask.array.core.normalize_chunks(
        "auto", source.shape, limit, source.dtype, previous_chunks=source.chunk_shape
    )
    meta = np.empty((0,) * len(source.shape), source.dtype)
    return dask.array.map_blocks(_read_block, source=source, token="tilepipe-open", chunks=chunks, meta=meta)


@takes_fields_of(ProcessRequest)
def process(request: ProcessRequest) -> dict[str, Any]:
    """Filter the image at `input` into a Zarr store or a TIFF at `output`, and return a report.

    `steps` is a mapping such as `{"filter": "median", "size": 15}`, or a list of them to apply in turn. A filter is
    a built-in's name, a function of a window, or "file.py:function". A step may instead be `{"calc": expression}`,
    and `output` a mapping from steps' names to paths. The keywords are the command line's options.
    `scheduler` is the address or scheduler file of a running Dask cluster, or a `Client`, which is left open.
    `progress` is called with the pixels done and the pixels in all. An unfinished output of the job is resumed.
    """
    head_start.begin(request, request.input)
    from tilepipe.pipeline.single import run_input
    from tilepipe.runtime.attempt import Attempt
    from tilepipe.runtime.profile import open_trace

    outputs: Mapping[Any, PathLike] = {None: request.output}  # type: ignore[dict-item]
    if isinstance(request.output, Mapping) and not (outputs := named_paths("output", request.output)):
        raise RequestError("output is an empty mapping; give a path, or one for each of some steps' names")
    with (
        anonymously(request.anonymous),
        open_trace(None if request.dry_run else request.trace) as timeline,
        (attempt := Attempt(request.input, next(iter(outputs.values())), request.progress, timeline)).recorded(),
    ):
        run_input(request.input, outputs, request.steps, request, attempt)
    return attempt.report


@takes_fields_of(VerifyRequest)
def verify(request: VerifyRequest) -> dict[str, Any]:
    """Check an output's tiles against their checksums and sampled windows against its input, and return a report.

    Its `status` is "verified", "intact" (no window could be recomputed), "repaired", "damaged" or "unfinished".
    `functions` are the files or callables of any steps that are the user's own, since a store cannot name code to run.
    """
    from tilepipe.verification.verifier import verify_output

    with anonymously(request.anonymous):
        return verify_output(request.output, request, request.functions, request.progress)


def _read_block(source: Any, block_info: Any) -> Any:
    from tilepipe.geometry.regions import Region

    start, stop = zip(*block_info[None]["array-location"], strict=True)
    return source.read(Region(tuple(map(int, start)), tuple(map(int, stop))))
