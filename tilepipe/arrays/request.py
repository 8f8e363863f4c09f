"""From SciPy-style arguments, whose window may lie along any axes, to a step in z, y, x."""

import math
import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tilepipe.errors import RequestError
from tilepipe.geometry.axes import WindowAxes
from tilepipe.geometry.edges import joined_mode, one_mode
from tilepipe.geometry.pixels import native_type, parse_type
from tilepipe.geometry.regions import Region, Shape
from tilepipe.ops.catalogue import BUILT_IN, define
from tilepipe.ops.formula import Neighbourhood, PixelSizes, WindowOptions
from tilepipe.ops.missing import MissingPolicy, make_missing_policy
from tilepipe.ops.passes import Pass, Step, calls_of, has_kernel_to_check, pixels_after, plan_pass
from tilepipe.ops.program import Pins
from tilepipe.tracing.state import state_of
from tilepipe.values import whole_numbers

# An axis shorter than this, such as colour, makes poor rows.
_SHORT_AXIS = 16


# Checking the arguments takes as long as filtering a few megapixels, so those of recent calls are remembered.
_MOST_REMEMBERED = 256


class Arguments(NamedTuple):
    """As the user gave them."""

    function: object
    parameters: tuple[tuple[str, Any], ...] = ()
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
    dtype: object = None
    spacing: PixelSizes | None = None  # along `axes`
    pinned: Pins = ()


@dataclass
class ArrayRequest:
    step: Step
    missing: MissingPolicy
    axes: WindowAxes
    dtype: np.dtype[Any]  # native
    shape: Shape
    awaits_check: bool = False
    # What gives a rank filter's result the type that was asked for.
    conversion: "ArrayRequest | None" = None
    # The part, in z, y, x, whose results will be used. Missing ones elsewhere must not fail the call.
    used: Region | None = None

    @cached_property
    def result_type(self) -> np.dtype[Any]:
        return pixels_after(self.step, self.dtype, self.missing)[0]

    @cached_property
    def recordings(self) -> dict[Any, Any]:
        """What the CUDA back end keeps from one call to the next."""
        return {}

    @cached_property
    def whole_pass(self) -> Pass:
        whole = Region.whole(self.axes.pick(self.shape, 1))
        return self.pass_between(whole, whole)

    def pass_between(self, block: Region, tile: Region) -> Pass:
        planned = plan_pass(self.step, self.axes.pick(self.shape, 1), block, tile)
        if self.used is None:
            return planned
        unused = (region.relative_to(tile.start) for region in tile.without(self.used))
        return replace(planned, blanked=(*planned.blanked, *unused))


_remembered: dict[tuple[Shape, np.dtype[Any], Hashable], ArrayRequest] = {}


def make_request(shape: Shape, dtype: np.dtype[Any], arguments: Arguments) -> ArrayRequest:
    state = None if _names_file(arguments) else state_of(*arguments)
    if state is None:
        return _checked_request(shape, dtype, arguments)
    key = shape, dtype, state
    request = _remembered.get(key)
    # The function that it would call may no longer have the globals of this one.
    calls = request and calls_of(request.step)
    if request is None or request.awaits_check or (calls and calls.function.function is not arguments.function):
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        request = _remembered[key] = _checked_request(shape, dtype, arguments)
    return request


def _names_file(arguments: Arguments) -> bool:
    function, parameters = arguments[:2]
    return isinstance(function, str) and (function not in BUILT_IN or any(type(each) is str for _, each in parameters))


def _checked_request(shape: Shape, dtype: np.dtype[Any], arguments: Arguments) -> ArrayRequest:
    function, parameters, size, footprint, origin, anchor, mode, cval, axes, nodata, holes, even, output, *_ = arguments
    if any(isinstance(each, Mapping) for each in (size, origin, mode)):
        raise RequestError("only a DataArray has dimensions to name; give sizes, origins and modes in the axes' order")
    if any(map(math.isnan, shape)):
        raise RequestError("the array's chunk sizes are unknown; call its compute_chunk_sizes() first")
    native, wanted = native_type(dtype), None if output is None else parse_type("output", output)
    missing = make_missing_policy(native, nodata, holes)
    filtered = checked_axes(axes, len(shape))
    if size is not None and not isinstance(footprint, str | None):
        warnings.warn("ignoring size because footprint is set", UserWarning, stacklevel=5)  # as SciPy does
        size = None
    definition = define(function, dict(parameters))
    window = definition.window(len(filtered), WindowOptions(size, footprint, origin, anchor))
    moving = [axis for axis, side in zip(filtered, window.shape, strict=True) if side > 1]
    still = sorted(set(range(len(shape))) - set(moving), key=lambda axis: (shape[axis] < _SHORT_AXIS, -axis))
    spatial = sorted(moving + still[: max(0, 2 - len(moving))])
    zyx = (None,) * (3 - len(spatial)) + tuple(spatial)
    places = [filtered.index(axis) if axis in filtered else None for axis in zyx]
    around = Neighbourhood(window, places, native, missing, arguments.spacing or (), pinned=arguments.pinned)
    image = missing, WindowAxes(len(shape), zyx), native, shape
    step, *converting = definition.steps(around, _mode_along(mode, len(filtered), places), cval, even, wanted)
    is_checked = has_kernel_to_check(step) and all(shape)
    return ArrayRequest(step, *image, is_checked, ArrayRequest(converting[0], *image) if converting else None)


def _mode_along(mode: object, count: int, places: Sequence[int | None]) -> str:
    """From one, or one for each of `count` filtered axes. `places` says which of those are z, y and x."""
    if not isinstance(mode, list | tuple):
        return one_mode(mode)
    if len(mode) != count:
        raise RequestError(f"mode {mode!r} has {len(mode)} modes for {count} axes; give one, or one an axis")
    modes = list(map(one_mode, mode))
    used = [modes[place] for place in places if place is not None] or ["reflect"]
    return joined_mode([used[0] if place is None else modes[place] for place in places][places[0] is None :])


def checked_axes(axes: object, ndim: int) -> Shape:
    listed = tuple(range(ndim)) if axes is None else whole_numbers("axes", axes)
    if not all(-ndim <= axis < ndim for axis in listed) or len({axis % ndim for axis in listed}) < len(listed):
        raise RequestError(f"axes {axes!r} must be different axes of an array that has {ndim}")
    return tuple(axis % ndim for axis in listed)
