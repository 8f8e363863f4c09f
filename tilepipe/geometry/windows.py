"""The neighbourhood that a filter looks at."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.errors import RequestError, require_choice
from tilepipe.geometry.regions import Region, Shape, format_shape
from tilepipe.values import whole_numbers

MAX_SIDE, MAX_LINE = 1025, 16385  # the latter for a window along one axis alone
# Keeps ranks exact in the kernels' double arithmetic, and a sorted tile within a few gigabytes.
MAX_BOX_PIXELS = 2**24
ANCHORS = ("center", "corner")
# As a footprint: all of the box, but not known as one, so that a function gets its values flat.
FLAT_BOX = "flat box"


@dataclass(frozen=True)
class Window:
    """A box of `shape`, or part of one, that begins `before` pixels ahead of the pixel that it filters."""

    shape: Shape
    before: Shape
    packed_footprint: bytes | None = None

    @property
    def is_box(self) -> bool:
        return self.packed_footprint is None

    @cached_property
    def after(self) -> Shape:
        return tuple(side - 1 - before for side, before in zip(self.shape, self.before, strict=True))

    @cached_property
    def reach(self) -> Shape:
        return tuple(map(max, self.before, self.after))

    @cached_property
    def count(self) -> int:
        return math.prod(self.shape) if self.is_box else int(self.footprint.sum())

    @property
    def footprint(self) -> NDArray[np.bool_]:
        if self.packed_footprint is None:
            return np.ones(self.shape, bool)
        bits = np.unpackbits(np.frombuffer(self.packed_footprint, np.uint8), count=math.prod(self.shape))
        return bits.reshape(self.shape).astype(bool)

    def on_axes(self, axes: Sequence[int | None]) -> "Window":
        """The window whose axis i is this one's `axes[i]`, or one pixel thick for None. Thin axes may be left out."""
        shape = tuple(1 if axis is None else self.shape[axis] for axis in axes)
        before = tuple(0 if axis is None else self.before[axis] for axis in axes)
        if self.is_box:
            return Window(shape, before)
        kept = [axis for axis in axes if axis is not None]
        return Window(shape, before, np.packbits(np.moveaxis(self.footprint, kept, range(len(kept)))).tobytes())

    @property
    def mirrored(self) -> "Window":
        packed = None if self.is_box else np.packbits(np.flip(self.footprint)).tobytes()
        return Window(self.shape, self.after, packed)

    def to_json(self) -> dict[str, Any]:
        packed = self.packed_footprint
        return {
            "size": list(self.shape),
            "origin": [before - side // 2 for before, side in zip(self.before, self.shape, strict=True)],
            "footprint": "box" if packed is None else f"sha256:{hashlib.sha256(packed).hexdigest()}",
        }

    def __str__(self) -> str:
        sides = format_shape(self.shape[1:] if len(self.shape) == 3 and self.shape[0] == 1 else self.shape)
        return f"{sides} box" if self.is_box else f"{sides} footprint of {self.count} pixels"


def make_window(ndim: int, size: object, footprint: object, origin: object = 0, anchor: object = "center") -> Window:
    """Check and combine a user's arguments. `footprint` is None, "box", "disk" or an array of truth values."""
    if isinstance(footprint, str) and footprint == FLAT_BOX:
        box = make_window(ndim, size, None, origin, anchor)
        return Window(box.shape, box.before, np.packbits(box.footprint).tobytes())
    if footprint is None or isinstance(footprint, str):
        kind = require_choice("footprint", "box" if footprint is None else footprint, ("box", "disk"))
        if size is None:
            raise RequestError("the window needs a size, as in --size 15, or a footprint array")
        shape = _checked_shape(whole_numbers("size", size, ndim))
        selected = disk(shape) if kind == "disk" else None
    else:
        selected = checked_footprint(footprint, ndim)
        shape = _checked_shape(selected.shape)
        if size is not None and whole_numbers("size", size, ndim) != shape:
            raise RequestError(f"size {size} differs from the footprint's {format_shape(shape)}; leave the size out")
    packed = None if selected is None or selected.all() else np.packbits(selected).tobytes()
    return Window(shape, _before(shape, whole_numbers("origin", origin, ndim), anchor), packed)


def ring(outer: Window, inner: Shape, *, is_disk: bool) -> NDArray[np.bool_]:
    """The footprint of `outer` without a central disk or box."""
    for side, hole in zip(outer.shape, inner, strict=True):
        if not 1 <= hole <= side or (side - hole) % 2:
            raise RequestError(
                f"inner {hole} cannot lie in the middle of a side of {side}; make it smaller by an even number"
            )
    selected = outer.footprint
    middle = Region.at([(side - hole) // 2 for side, hole in zip(outer.shape, inner, strict=True)], inner)
    selected[middle.slices] &= ~disk(inner) if is_disk else False
    if not selected.any():
        raise RequestError(f"inner {format_shape(inner)} leaves no pixel of the window; make it smaller than the size")
    return selected


def disk(shape: Shape) -> NDArray[np.bool_]:
    """The ellipse or ellipsoid that fits `shape`, in integers so that pixels on its rim are decided exactly."""
    # Offsets and radii are doubled to keep those of even sides whole.
    diameters = [max(1, side - side % 2) for side in shape]
    scale = math.prod(diameters) ** 2
    offsets = np.ogrid[tuple(slice(1 - side, side, 2) for side in shape)]
    distance = sum(offset**2 * (scale // diameter**2) for offset, diameter in zip(offsets, diameters, strict=True))
    return np.asarray(distance <= scale)


def _checked_shape(shape: Shape) -> Shape:
    most = MAX_LINE if sum(side > 1 for side in shape) == 1 else MAX_SIDE
    for side in shape:
        if not 1 <= side <= most:
            raise RequestError(
                f"size {side} is out of range; each side of the window must be from 1 to {MAX_SIDE}, "
                f"or to {MAX_LINE} along one axis alone"
            )
    if sum(side > 1 for side in shape) > 3:
        raise RequestError(f"a window of {format_shape(shape)} spans over three axes; pick at most three with axes=")
    if math.prod(shape) > MAX_BOX_PIXELS:
        raise RequestError(f"a window of {format_shape(shape)} is past the limit of {MAX_BOX_PIXELS:,} pixels")
    return shape


def checked_footprint(footprint: Any, ndim: int) -> NDArray[np.bool_]:
    values = np.asarray(footprint.get() if hasattr(footprint, "__cuda_array_interface__") else footprint)
    if values.dtype.kind not in "biuf":
        raise RequestError(f"the footprint holds {values.dtype} values; it must hold truth values or numbers")
    if values.ndim != ndim:
        raise RequestError(f"the footprint has {values.ndim} axes, but {ndim} are filtered")
    if not values.any():
        raise RequestError("the footprint selects no pixel; at least one of its values must be true")
    return values.astype(bool)


def _before(shape: Shape, origin: Shape, anchor: object) -> Shape:
    if require_choice("anchor", anchor, ANCHORS) == "corner":
        if any(origin):
            raise RequestError("anchor 'corner' and an origin both place the window; give only one of them")
        return (0,) * len(shape)
    for side, shift in zip(shape, origin, strict=True):
        if not 0 <= side // 2 + shift < side:
            raise RequestError(
                f"origin {shift} lies outside a window of size {side}; use {-(side // 2)} to {(side - 1) // 2}"
            )
    return tuple(side // 2 + shift for side, shift in zip(shape, origin, strict=True))
