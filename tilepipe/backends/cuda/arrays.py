"""Filters CuPy arrays where they are, on the caller's stream."""

from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

from tilepipe.backends.cuda.backend import CudaBackend
from tilepipe.backends.cuda.commands import recording_on
from tilepipe.geometry.axes import WindowAxes
from tilepipe.ops.missing import MissingPolicy
from tilepipe.ops.passes import Pass

_backend = CudaBackend()


def filter_on_device(
    array: Any, axes: WindowAxes, current: Pass, missing: MissingPolicy, dtype: np.dtype[Any], out: Any
) -> Any:
    """Returns `out` if the kernels could write straight into it, and otherwise a new array."""
    with array.device:
        if not array.size:
            return cupy.empty_like(array, dtype)
        source = axes.to_planes(array)
        if source.strides[-1] != source.itemsize or min(source.strides) < 0:
            source = source.copy()
        if out is not None and axes.is_in_order and _takes_result(out, array, dtype):
            _backend.run_pass(source, current, missing, out.reshape(source.shape))
            return out
        result = axes.from_planes(_backend.run_pass(source, current, missing), array.shape)
        return result if result.flags.c_contiguous else result.copy()


def filter_repeatedly(
    array: Any,
    axes: WindowAxes,
    current: Pass,
    missing: MissingPolicy,
    dtype: np.dtype[Any],
    out: Any,
    kept: dict[Any, Any],
) -> Any:
    """For a contiguous array whose axes are in order. `kept` belongs to the calls that differ only in their pixels."""
    with array.device as device:
        result = out if out is not None and _takes_result(out, array, dtype) else cupy.empty(array.shape, dtype)
        key = device.id, _backend
        if key in kept:
            kept[key].replay(array, result)
            return result
        with recording_on(array, result) as recording:
            _backend.run_pass(axes.to_planes(array), current, missing, axes.to_planes(result))
        if recording.is_whole:
            kept[key] = recording
        return result


def _takes_result(out: Any, array: Any, dtype: np.dtype[Any]) -> bool:
    if out.dtype != dtype or not out.flags.c_contiguous or out.data.device_id != array.data.device_id:
        return False
    if array.flags.c_contiguous:  # CuPy's own test takes as long as a launch
        return bool(not -out.nbytes < out.data.ptr - array.data.ptr < array.nbytes)
    return not cupy.may_share_memory(out, array)


def on_current_device(function: Callable[[Any], None]) -> Callable[[Any], None]:
    """`function` for other threads, which would start out on device 0."""
    device = cupy.cuda.runtime.getDevice()

    def bound(argument: Any) -> None:
        with cupy.cuda.Device(device):
            function(argument)

    return bound
