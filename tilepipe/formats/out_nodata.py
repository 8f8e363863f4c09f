"""Gives a result's missing pixels the value that the user asked for, and makes sure that no other pixel has it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilepipe.errors import RequestError, RunError
from tilepipe.formats.tiff.nodata import has_tolerance
from tilepipe.geometry.axis_names import Names
from tilepipe.geometry.pixels import as_pixel
from tilepipe.geometry.regions import Region, Shape
from tilepipe.graph.ops import Filter, Op
from tilepipe.ops.passes import unblanked
from tilepipe.values import Number, as_number

# GDAL takes the floats that are within this share of nodata for it.
_NEAR = 4 * float(np.finfo("f4").eps)


@dataclass(frozen=True)
class OutNodata:
    value: Number
    dtype: np.dtype[Any]  # as stored
    sentinel: Number | None  # of the missing pixels as the filters give them
    guarded: Region  # of the input. Beyond it lies the rim of `interior`, which was asked to have this very value.
    axis_names: Names

    def marked(self, pixels: Any, region: Region) -> Any:
        """The result for a `region` of the input, as it is stored. It stays where it is, in NumPy or in CuPy."""
        if self.dtype.kind != "f" and self.sentinel == self.value:
            return pixels
        stored, is_missing = pixels.astype(self.dtype, copy=False), self._missing_among(pixels)
        if not math.isnan(self.value) and (part := self.guarded.intersect(region)).size:
            inside = part.relative_to(region.start).slices
            is_hidden = _among(stored[inside], self.value, _NEAR)
            if is_missing is not None:
                is_hidden &= ~is_missing[inside]
            if is_hidden.any():
                raise self._hiding(np.add(part.start, np.unravel_index(int(is_hidden.argmax()), part.shape)).tolist())
        if is_missing is None:
            return stored
        marker = _bits(np.array(self.value, self.dtype))[()]
        return np.where(is_missing, marker, _bits(stored)).view(self.dtype)

    def guards(self, position: Shape) -> bool:
        return bool(self.guarded.intersect(Region.at(position, [1] * len(position))).size)

    def _missing_among(self, pixels: Any) -> Any:
        found = None if self.sentinel is None or math.isnan(self.sentinel) else _among(pixels, self.sentinel, 0)
        if pixels.dtype.kind != "f":
            return found
        return pixels != pixels if found is None else found | (pixels != pixels)

    def _hiding(self, position: Sequence[int]) -> RunError:
        place = ", ".join(map("{}={}".format, self.axis_names, position))
        near = ", or so near it that GDAL takes it for that" * has_tolerance(self.dtype.type(self.value))
        return RunError(
            f"the result at {place} of the input is {self.value}{near}, so --out-nodata would hide a real pixel; "
            "run again with --update and a value that the result does not use"
        )


def make_out_nodata(value: Number, last: Op, names: Names) -> OutNodata:
    """For the result of `last`."""
    dtype, missing, shape = last.pixels.true_type, last.pixels.missing, last.shape
    pixel = as_pixel(value, dtype)
    # A decimal may round to the nearest float, but no number may become another.
    slack = 0 if isinstance(value, int) else 1e-6
    if pixel is None or (math.isfinite(value) and abs(pixel.item() - value) > slack * abs(value)):
        raise RequestError(
            f"out-nodata {value} does not fit the result's type, {dtype}; give one that it holds, or another --dtype"
        )
    guarded, value = Region.whole(shape), as_number("out-nodata", pixel)
    if isinstance(last, Filter) and last.step.blank == value != missing.nodata:
        axes = last.axes
        inner = unblanked(last.step, axes.pick(shape, 1), axes.pick_region(guarded))
        for axis, start, stop in zip(axes.zyx, inner.start, inner.stop, strict=True):
            guarded = guarded if axis is None else guarded.along(axis, start, stop)
    return OutNodata(value, dtype, missing.nodata, guarded, names)


def _among(pixels: Any, value: Number, share: float) -> Any:
    """Where the pixels are `value`, or floats within a `share` of it. By their bits: CuPy takes denormals for 0."""
    if pixels.dtype.kind != "f":
        return pixels == pixels.dtype.type(value)
    reach = share * has_tolerance(pixels.dtype.type(value))
    with np.errstate(over="ignore"):
        ends = [value * (1 - reach), value * (1 + reach)] if value else [0.0, -0.0]
        low, high = _bits(np.array(ends).astype(pixels.dtype))
    bits = _bits(pixels)
    if not value:
        return (bits == low) | (bits == high)
    infinity = _bits(np.array(math.copysign(math.inf, value), pixels.dtype))[()]
    return (bits >= low) & ((bits < high) if high == infinity and math.isfinite(value) else (bits <= high))


def _bits(pixels: Any) -> Any:
    return pixels.view(f"u{pixels.dtype.itemsize}")
