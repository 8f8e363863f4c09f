"""From SciPy-style arguments, whose window may lie along any axes, to a step in z, y, x."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilepipe.errors import RequestError
from tilepipe.filters.chain import Pass, plan_passes
from tilepipe.filters.missing import MissingPolicy, make_missing_policy
from tilepipe.filters.rank import RankFilter, make_rank_filter
from tilepipe.geometry.axes import WindowAxes
from tilepipe.geometry.pixels import native_type
from tilepipe.geometry.regions import Region, Shape
from tilepipe.geometry.windows import make_window, whole_numbers

# An axis shorter than this, such as colour, makes poor rows.
_SHORT_AXIS = 16


@dataclass(frozen=True)
class ArrayRequest:
    step: RankFilter
    missing: MissingPolicy
    axes: WindowAxes
    dtype: np.dtype[Any]  # native

    def whole_passes(self, shape: Shape) -> list[Pass]:
        whole = Region.whole(self.axes.pick(shape, 1))
        return plan_passes([self.step], whole.shape, whole, whole)


def make_request(
    shape: Shape,
    dtype: np.dtype[Any],
    name: str,
    parameter: object,
    size: object,
    footprint: object,
    origin: object,
    anchor: object,
    mode: object,
    cval: object,
    axes: object,
    nodata: object,
    holes: object,
    even: object,
) -> ArrayRequest:
    if any(map(math.isnan, shape)):
        raise RequestError("the array's chunk sizes are unknown; call its compute_chunk_sizes() first")
    native = native_type(dtype)
    filtered = _checked_axes(axes, len(shape))
    if size is not None and not isinstance(footprint, str | None):
        warnings.warn("ignoring size because footprint is set", UserWarning, stacklevel=4)  # as SciPy does
        size = None
    window = make_window(len(filtered), size, footprint, origin, anchor)
    moving = [axis for axis, side in zip(filtered, window.shape, strict=True) if side > 1]
    still = sorted(set(range(len(shape))) - set(moving), key=lambda axis: (shape[axis] < _SHORT_AXIS, -axis))
    spatial = sorted(moving + still[: max(0, 2 - len(moving))])
    zyx = (None,) * (3 - len(spatial)) + tuple(spatial)
    window = window.on_axes([filtered.index(axis) if axis in filtered else None for axis in zyx])
    step = make_rank_filter(name, parameter, window, native, mode=mode, cval=cval, even=even)
    return ArrayRequest(step, make_missing_policy(native, nodata, holes), WindowAxes(len(shape), zyx), native)


def _checked_axes(axes: object, ndim: int) -> Shape:
    listed = tuple(range(ndim)) if axes is None else whole_numbers("axes", axes)
    if not all(-ndim <= axis < ndim for axis in listed) or len({axis % ndim for axis in listed}) < len(listed):
        raise RequestError(f"axes {axes!r} must be different axes of an array that has {ndim}")
    return tuple(axis % ndim for axis in listed)
