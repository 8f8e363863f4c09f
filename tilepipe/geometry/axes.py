"""Which axes a window moves along, and the (plane, z, y, x) form in which the back ends see every array."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from tilepipe.geometry.regions import Region, Shape

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class WindowAxes:
    """The array axes that play z, y and x, or None for a part that no axis plays. All others count planes."""

    ndim: int
    zyx: tuple[int | None, ...]

    @cached_property
    def order(self) -> tuple[int, ...]:
        spatial = [axis for axis in self.zyx if axis is not None]
        return (*(axis for axis in range(self.ndim) if axis not in spatial), *spatial)

    @cached_property
    def is_in_order(self) -> bool:
        return self.order == tuple(range(self.ndim))

    def pick(self, values: Sequence[int], absent: int) -> Shape:
        """The z, y and x entries of per-axis `values`."""
        return tuple(absent if axis is None else values[axis] for axis in self.zyx)

    def pick_region(self, region: Region) -> Region:
        return Region(self.pick(region.start, 0), self.pick(region.stop, 1))

    def spread(self, zyx_values: Sequence[_Value], others: _Value) -> tuple[_Value, ...]:
        """Per-axis values from those for z, y and x."""
        given = dict(zip(self.zyx, zyx_values, strict=True))
        return tuple(given.get(axis, others) for axis in range(self.ndim))

    def to_planes(self, array: Any) -> Any:
        """`array` as (plane, z, y, x): a view where its strides allow one."""
        ordered = array if self.is_in_order else array.transpose(self.order)
        return ordered.reshape(-1, *self.pick(array.shape, 1))

    def from_planes(self, planes: Any, shape: Shape) -> Any:
        """The inverse of `to_planes`, for an array of `shape`."""
        ordered = planes.reshape([shape[axis] for axis in self.order])
        return ordered if self.is_in_order else ordered.transpose([self.order.index(axis) for axis in range(self.ndim)])
