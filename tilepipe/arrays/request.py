"""From SciPy-style arguments, whose window may lie along any axes, to a step in z, y, x."""

import math
import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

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


# Checking the arguments takes as long as filtering a few megapixels, so those of recent calls are remembered.
_MOST_REMEMBERED = 256
_PLAIN_TYPES = frozenset({int, float, str, type(None)})


class Arguments(NamedTuple):
    """As the user gave them."""

    name: str
    parameter: object = None
    size: object = None
    footprint: object = None
    origin: object = 0
    anchor: object = "center"
    mode: object = "reflect"
    cval: object = 0
    axes: object = None
    nodata: object = None
    holes: object = "keep"
    even: object = "upper"


@dataclass(frozen=True)
class ArrayRequest:
    step: RankFilter
    missing: MissingPolicy
    axes: WindowAxes
    dtype: np.dtype[Any]  # native
    shape: Shape

    @cached_property
    def passes(self) -> list[Pass]:
        """Those that filter the whole array at once."""
        whole = Region.whole(self.axes.pick(self.shape, 1))
        return plan_passes([self.step], whole.shape, whole, whole)


_remembered: dict[tuple[Shape, np.dtype[Any], str], ArrayRequest] = {}


def make_request(shape: Shape, dtype: np.dtype[Any], arguments: Arguments) -> ArrayRequest:
    if not all(type(each) in _PLAIN_TYPES or _is_plain_tuple(each) for each in arguments):
        return _checked_request(shape, dtype, arguments)
    key = shape, dtype, repr(tuple(arguments))  # equality would take -0.0 for 0.0
    request = _remembered.get(key)
    if request is None:
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        request = _remembered[key] = _checked_request(shape, dtype, arguments)
    return request


def _is_plain_tuple(value: object) -> bool:
    return type(value) is tuple and all(type(each) is int for each in value)


def _checked_request(shape: Shape, dtype: np.dtype[Any], arguments: Arguments) -> ArrayRequest:
    name, parameter, size, footprint, origin, anchor, mode, cval, axes, nodata, holes, even = arguments
    if any(map(math.isnan, shape)):
        raise RequestError("the array's chunk sizes are unknown; call its compute_chunk_sizes() first")
    native = native_type(dtype)
    filtered = _checked_axes(axes, len(shape))
    if size is not None and not isinstance(footprint, str | None):
        warnings.warn("ignoring size because footprint is set", UserWarning, stacklevel=5)  # as SciPy does
        size = None
    window = make_window(len(filtered), size, footprint, origin, anchor)
    moving = [axis for axis, side in zip(filtered, window.shape, strict=True) if side > 1]
    still = sorted(set(range(len(shape))) - set(moving), key=lambda axis: (shape[axis] < _SHORT_AXIS, -axis))
    spatial = sorted(moving + still[: max(0, 2 - len(moving))])
    zyx = (None,) * (3 - len(spatial)) + tuple(spatial)
    window = window.on_axes([filtered.index(axis) if axis in filtered else None for axis in zyx])
    step = make_rank_filter(name, parameter, window, native, mode=mode, cval=cval, even=even)
    return ArrayRequest(step, make_missing_policy(native, nodata, holes), WindowAxes(len(shape), zyx), native, shape)


def _checked_axes(axes: object, ndim: int) -> Shape:
    listed = tuple(range(ndim)) if axes is None else whole_numbers("axes", axes)
    if not all(-ndim <= axis < ndim for axis in listed) or len({axis % ndim for axis in listed}) < len(listed):
        raise RequestError(f"axes {axes!r} must be different axes of an array that has {ndim}")
    return tuple(axis % ndim for axis in listed)
