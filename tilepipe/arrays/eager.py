"""Filters arrays that are in memory: NumPy's and CuPy's."""

import math
import sys
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.arrays.request import ArrayRequest
from tilepipe.backends.choice import check_runs_on, choose_backend, load_backend
from tilepipe.backends.halves import whole_or_in_halves
from tilepipe.errors import RequestError
from tilepipe.geometry.edges import axis_modes, read_extended
from tilepipe.geometry.regions import Grid, Region, Shape, ceil_div
from tilepipe.graph.graph import Graph
from tilepipe.graph.ops import Filter, Pixels, Read
from tilepipe.ops.passes import calls_of, pixels_after

# Bounds a thread's buffers and the CPU's padded copies, whatever the array's size.
_MOST_PIECE_PIXELS = 2**25
# Pixels times window side below which handing a piece to another thread costs more than it gains.
_LEAST_PIECE_WORK = 2**22
# The first upload and the last download overlap with nothing, so the pieces must be many; but each costs a launch.
_PIECES_A_STREAM, _LEAST_STREAMED_PIXELS = 8, 2**22
# Three keep both copy engines and the kernels busy. Pageable memory needs more, for its copies on the host.
_MOST_STREAMS = 8


def is_cupy(array: object) -> bool:
    return "cupy" in sys.modules and isinstance(array, sys.modules["cupy"].ndarray)


def is_lazy(array: object) -> bool:
    return not isinstance(array, np.ndarray) and not is_cupy(array)


def is_instance(value: object, module: str, *classes: str) -> bool:
    """Imports nothing."""
    return module in sys.modules and isinstance(
        value, tuple(getattr(sys.modules[module], name, ()) for name in classes)
    )


def as_array(array: Any) -> Any:
    if isinstance(array, np.ma.MaskedArray):
        raise RequestError("a masked array's mask would be ignored; pass array.filled(value) and nodata=value")
    return array if is_cupy(array) or is_instance(array, "dask.array", "Array") else np.asarray(array)


def filter_any(array: Any, request: ArrayRequest, backend: str, target: Any) -> Any:
    if (calls := calls_of(request.step)) is not None:
        if backend == "cuda" or is_cupy(getattr(array, "_meta", array)):
            check_runs_on("cuda", "", request.step)
        backend = "cpu"
    if is_lazy(array):
        # Which loads `dask.array`, and calls this module for each block.
        return import_module("tilepipe.arrays.lazy").filter_dask(array, request, backend)
    if request.awaits_check:
        check_kernel(array, request, backend)
        request.awaits_check = False
    if calls is not None and array.size:
        from tilepipe.arrays.processes import filter_by_calls

        return filter_by_calls(array, request, _thread_count(), partial(filter_numpy, array, request, backend, target))
    return (filter_cupy if is_cupy(array) else filter_numpy)(array, request, backend, target)


def check_kernel(array: Any, request: ArrayRequest, backend: str) -> None:
    from tilepipe.runtime.spot_check import check_length, compare, take_samples

    def read(region: Region) -> NDArray[Any]:
        part = array[region.slices]
        return np.asarray(part.get() if is_cupy(array) else part, request.dtype)

    name, _ = choose_backend("cuda" if is_cupy(array) else backend)
    pixels, step = Pixels(request.dtype, request.missing), request.step
    check_length(step, name)
    both: dict[str, Any] = {"shape": array.shape, "record": {}}
    result = Pixels(*pixels_after(step, *pixels))
    filtered = Filter(operands=("",), pixels=result, step=step, axes=request.axes, missing=request.missing, **both)
    graph = Graph({"": Read(pixels=pixels, **both), step.name: filtered})
    compare(take_samples(graph, {"": read}, Region.whole(array.shape), name), graph)


def filter_cupy(array: Any, request: ArrayRequest, backend: str, out: Any = None) -> Any:
    if backend == "cpu":
        raise RequestError("a CuPy array is filtered on its device; for backend='cpu' pass array.get()")
    job = array, request.axes, request.whole_pass, request.missing, request.result_type, out
    if array.size and request.axes.is_in_order and array.flags.c_contiguous:
        return _cuda_arrays().filter_repeatedly(*job, request.recordings)
    return _cuda_arrays().filter_on_device(*job)


@cache
def _cuda_arrays() -> Any:
    choose_backend("cuda")
    from tilepipe.backends.cuda import arrays

    return arrays


def filter_numpy(array: NDArray[Any], request: ArrayRequest, backend: str, out: Any = None, *, threads: int = 0) -> Any:
    """Writes straight into `out` where it can. A result of the array's type has its byte order too."""
    name, reason = choose_backend(backend)
    check_runs_on(name, reason, request.step)
    dtype = array.dtype if request.result_type == request.dtype else request.result_type
    if not array.size:
        return np.empty_like(array, dtype)
    axes = request.axes
    source = axes.to_planes(array.astype(request.dtype, copy=False))
    if source.strides[-1] != source.itemsize or not source.flags.aligned:
        source = source.copy()
    is_direct = (
        isinstance(out, np.ndarray)
        and out.dtype == request.result_type
        and out.flags.carray
        and axes.is_in_order
        and not np.may_share_memory(out, array)
    )
    result = out.reshape(source.shape) if is_direct else np.empty(source.shape, request.result_type)
    threads = threads or _thread_count()
    pieces = _pieces(source.shape, request.step.window.shape, threads, name)
    if name == "cpu" and pieces.tile_shape == source.shape:
        load_backend(name).run_pass(source, request.whole_pass, request.missing, result)
    else:
        filter_piece = partial(_filter_on_cpu if name == "cpu" else _filter_through_stream, source, result, request)
        _run_all(partial(whole_or_in_halves, filter_piece), list(pieces), threads, name)
    return out if is_direct else axes.from_planes(result, array.shape).astype(dtype, order="C", copy=False)


def _thread_count() -> int:
    """Dask's `num_workers` setting, or else the cores that this process may use."""
    import dask.system

    return int(dask.config.get("num_workers", None) or dask.system.CPU_COUNT)


def _pieces(shape: Shape, window: Shape, threads: int, backend: str) -> Grid:
    pixels = share = math.prod(shape)
    if threads > 1 and backend == "cpu":
        share = max(ceil_div(pixels, 2 * threads), _LEAST_PIECE_WORK // max(window))
    elif threads > 1:
        share = max(ceil_div(pixels, _PIECES_A_STREAM * min(threads, _MOST_STREAMS)), _LEAST_STREAMED_PIXELS)
    wanted = min(_MOST_PIECE_PIXELS, share)
    sides = list(shape)
    for axis, side in enumerate((1, *window)):
        fitting = wanted * sides[axis] // math.prod(sides)
        parts = ceil_div(sides[axis], max(1, fitting, 4 * (side - 1)))
        sides[axis] = ceil_div(sides[axis], parts)
        if math.prod(sides) <= 2 * wanted:
            break
    return Grid(shape, tuple(sides))


def _run_all(function: Callable[[Region], None], pieces: list[Region], threads: int, backend: str) -> None:
    if threads == 1 or len(pieces) == 1:
        for piece in pieces:
            function(piece)
        return
    import dask.threaded

    if backend == "cuda":
        from tilepipe.backends.cuda.arrays import on_current_device

        function, threads = on_current_device(function), min(threads, _MOST_STREAMS)
    graph = {f"piece-{number}": (partial(function, piece),) for number, piece in enumerate(pieces)}
    dask.threaded.get(graph, list(graph), num_workers=threads)


def _filter_on_cpu(source: NDArray[Any], result: NDArray[Any], request: ArrayRequest, piece: Region) -> None:
    image, tile = Region.whole(source.shape[1:]), Region(piece.start[1:], piece.stop[1:])
    current = request.pass_between(image, tile)
    load_backend("cpu").run_pass(source[piece.slices[0]], current, request.missing, result[piece.slices])


def _filter_through_stream(source: NDArray[Any], result: NDArray[Any], request: ArrayRequest, piece: Region) -> None:
    step = request.step
    # Along an axis that the piece spans, the kernel extends the image by itself.
    halo = [
        0 if side == whole else reach
        for side, whole, reach in zip(piece.shape, source.shape, (0, *step.window.reach), strict=True)
    ]
    held = piece.grow(halo, halo)
    modes = ("nearest", *axis_modes(step.mode))
    for axis, (mode, length) in enumerate(zip(modes, source.shape, strict=True)):
        if mode != "wrap":
            # So it does at the image's edge, and the block stays a view, which may be pinned.
            held = held.along(axis, max(held.start[axis], 0), min(held.stop[axis], length))
    block = read_extended(lambda part: source[part.slices], source.shape, held, modes, source.dtype.type(step.cval))
    spatial = [Region(region.start[1:], region.stop[1:]) for region in (held, piece)]
    current = request.pass_between(*spatial)
    load_backend("cuda").filter_block(block, current, request.missing, result[piece.slices])
