"""Filters Dask arrays through `map_overlap`."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import dask.array
import numpy as np
from dask.array.overlap import ensure_minimum_chunksize

from tilepipe.arrays.eager import check_kernel, filter_cupy, filter_numpy, is_cupy
from tilepipe.arrays.request import ArrayRequest
from tilepipe.errors import RequestError
from tilepipe.geometry.edges import axis_modes
from tilepipe.geometry.regions import Region, Shape
from tilepipe.ops.program import ProgramFilter


def filter_dask(array: Any, request: ArrayRequest, backend: str) -> Any:
    """Each block is filtered as an image of its own: where it ends the image, its edge is the true one, and elsewhere
    the results that its edge spoils are trimmed. Only `wrap` needs pixels from afar."""
    dtype = array.dtype if request.result_type == request.dtype else request.result_type
    if not array.size:
        return array.astype(dtype)
    if request.awaits_check:
        # Its own pixels are not there yet. This can still lead to another tier; a block's check can only fail.
        check_kernel(_made_up(request), request, backend)
    reach = request.axes.spread(request.step.window.reach, 0)
    chunks, depth = _overlap(array, reach)
    of_block = partial(_filter_block, request=request, backend=backend, depth=depth, counts=tuple(map(len, chunks)))
    return overlapped(of_block, array, reach, _wraps(request), dtype, f"{request.step.name}-filter")


def overlapped(of_block: Any, array: Any, reach: Shape, wraps: Sequence[bool], dtype: Any, name: str) -> Any:
    """In the array's own chunks."""
    chunks, depth = _overlap(array, reach)
    result = dask.array.map_overlap(
        of_block,
        array.rechunk(chunks),
        depth=depth,
        boundary=tuple("periodic" if each else "none" for each in wraps),
        allow_rechunk=False,
        token=name,
        meta=array._meta.astype(dtype),
    )
    return result.rechunk(array.chunks)


def _overlap(array: Any, reach: Shape) -> tuple[tuple[Shape, ...], Shape]:
    """Chunks that are no shorter than their halos, and those."""
    chunks = tuple(
        (length,) if halo >= length else ensure_minimum_chunksize(max(1, halo), sizes)
        for halo, length, sizes in zip(reach, array.shape, array.chunks, strict=True)
    )
    return chunks, tuple(halo if len(sizes) > 1 else 0 for halo, sizes in zip(reach, chunks, strict=True))


def _made_up(request: ArrayRequest) -> Any:
    sides = request.axes.spread([side + 8 * (side > 1) for side in request.step.window.shape], 1)
    shape = tuple(map(min, request.shape, sides))
    return np.random.default_rng(0).integers(0, 2 if request.dtype == bool else 100, shape).astype(request.dtype)


def _wraps(request: ArrayRequest) -> tuple[bool, ...]:
    return request.axes.spread([mode == "wrap" for mode in axis_modes(request.step.mode)], False)


def _filter_block(block: Any, block_id: Shape, request: ArrayRequest, backend: str, depth: Shape, counts: Shape) -> Any:
    request = dataclasses.replace(request, shape=block.shape)
    if isinstance(request.step, ProgramFilter) and len(request.step.program.results) > 1:
        places = list(zip(depth, _wraps(request), block_id, counts, strict=True))
        before = [-halo if wraps or index > 0 else 0 for halo, wraps, index, _ in places]
        after = [-halo if wraps or index < count - 1 else 0 for halo, wraps, index, count in places]
        request.used = request.axes.pick_region(Region.whole(block.shape).grow(before, after))
    if isinstance(block, np.ma.MaskedArray):
        raise RequestError("a masked array's mask would be ignored; pass dask.array.ma.filled(array, value) and nodata")
    # Another process has only the kernel.
    if request.awaits_check and request.step.twin is not None and block.size:
        check_kernel(block, request, backend)
    if is_cupy(block):
        return filter_cupy(block, request, backend)
    # Dask is running the blocks side by side already.
    return filter_numpy(np.asarray(block), request, backend, threads=1)
