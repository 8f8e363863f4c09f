"""Loads kernels and starts them on the current stream."""

import math
import threading
from typing import Any, NamedTuple

import cupy
import numpy as np

from tilepipe.backends.cuda.commands import JobFormat, allocate, start
from tilepipe.backends.cuda.compiler import cubin_for
from tilepipe.backends.cuda.device import Device
from tilepipe.backends.cuda.variant import Variant
from tilepipe.backends.keys import bits_of, missing_bits
from tilepipe.errors import RequestError
from tilepipe.geometry.edges import MODES
from tilepipe.geometry.regions import Shape, ceil_div
from tilepipe.ops.missing import MissingPolicy
from tilepipe.ops.rank import RankFilter, RankRule

# `Job` in job.cuh.
_JOB = JobFormat("2P 12q 6q 2q 4Q 3d 4q 2P 6q 4P")
# The share of the device's memory that one launch may take as scratch.
_SCRATCH_SHARE = 1 / 32


class Selection(NamedTuple):
    source: Any
    out: Any
    step: RankFilter
    rule: RankRule
    offset: Shape
    missing: MissingPolicy
    counts: Any = None  # for classes.cu


class Holes(NamedTuple):
    """Flags on the device: whether any tile of `variant` has a missing pixel under it, and then one for each tile."""

    variant: Variant
    flags: Any


class _Loaded(NamedTuple):
    function: Any
    tables: tuple[Any, ...]


_lock = threading.Lock()
_loaded: dict[tuple[Variant, int], _Loaded] = {}


def _tile_counts(out: Any, variant: Variant) -> Shape:
    """Along z, y and x, and in all."""
    counts = tuple(map(ceil_div, out.shape[1:], variant.tile))
    return *counts, len(out) * math.prod(counts)


def no_holes_yet(variant: Variant, out: Any) -> Holes:
    return Holes(variant, allocate(1 + _tile_counts(out, variant)[3], zeroed=True))


def launch(
    variant: Variant, selection: Selection, device: Device, *, marking: Holes | None = None, only: Holes | None = None
) -> None:
    """The kernel flags the missing pixels that it meets in `marking`, and skips the tiles not flagged in `only`."""
    source, out, step, rule, offset, missing, counts = selection
    loaded = _load(variant, device)
    tiles = _tile_counts(out, variant)
    blocks = tiles[3]
    if blocks >= 2**31:
        raise RequestError(f"an array of shape {out.shape} has too many planes for one call; filter it in parts")
    if only is not None:
        blocks = min(blocks, device.multiprocessors * variant.blocks_at_once)
    blocks, scratch = scratch_for(variant, blocks, device)
    job = _JOB.pack(
        source.data.ptr,
        out.data.ptr,
        *[stride // array.itemsize for array in (source, out) for stride in array.strides[:3]],
        *source.shape[1:],
        *out.shape[1:],
        *offset,
        *step.window.before,
        MODES.index(step.mode),
        missing.holes == "keep",
        bits_of(step.cval, source.dtype),
        *missing_bits(source.dtype, missing),
        *rule,
        *tiles,
        0 if only is None else only.flags.ptr,
        *((marking.flags.ptr, *marking.variant.tile, *_tile_counts(out, marking.variant)[:3]) if marking else (0,) * 7),
        0 if scratch is None else scratch.ptr,
        *[*(table.data.ptr for table in loaded.tables), 0, 0][:2],
        0 if counts is None else counts.data.ptr,
    )
    start(loaded.function, variant, blocks, _JOB, job)


def scratch_for(variant: Variant, blocks: int, device: Device) -> tuple[int, Any]:
    """As many of `blocks` as should run, and their memory if they need any."""
    if not variant.scratch_bytes:
        return blocks, None
    if variant.blocks_at_once:
        fitting = int(device.memory_bytes * _SCRATCH_SHARE) // variant.scratch_bytes
        blocks = max(1, min(blocks, device.multiprocessors * variant.blocks_at_once, fitting))
    return blocks, allocate(blocks * variant.scratch_bytes)


def load_function(variant: Variant, device: Device) -> Any:
    """For a kernel that needs no tables."""
    return _load(variant, device).function


def _load(variant: Variant, device: Device) -> _Loaded:
    key = variant, cupy.cuda.runtime.getDevice()
    if key not in _loaded:
        # Sixteen threads meet the same new kernel at once; one compiles it.
        with _lock:
            if key not in _loaded:
                _loaded[key] = _Loaded(_load_function(variant, device), _upload_tables(variant))
    return _loaded[key]


def _load_function(variant: Variant, device: Device) -> Any:
    cupy.cuda.runtime.free(0)  # makes the device's context current in this thread
    module = cupy.cuda.Module()
    module.load(cubin_for(variant, device.architecture))
    function = module.get_function(variant.kernel)
    driver = cupy.cuda.driver
    driver.funcSetAttribute(function.ptr, driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, variant.shared_bytes)
    return function


def _upload_tables(variant: Variant) -> tuple[Any, ...]:
    tables = tuple(cupy.asarray(np.ascontiguousarray(table)) for table in variant.tables)
    if tables:
        cupy.cuda.get_current_stream().synchronize()  # other streams will read them
    return tables
