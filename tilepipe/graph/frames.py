"""Which axes a step's window lies along, and its sides there in pixels."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilepipe import values
from tilepipe.errors import RequestError
from tilepipe.geometry.axes import WindowAxes
from tilepipe.geometry.axis_names import axis_named, role_of, window_axes
from tilepipe.geometry.regions import Shape
from tilepipe.geometry.windows import make_window, ring
from tilepipe.graph.scene import Scene
from tilepipe.ops.arguments import read_npy
from tilepipe.ops.formula import WindowOptions

# The z of an image that has none, which serves for a window of three sides that is flat.
_ABSENT = -1


@dataclass(frozen=True)
class Frame:
    """`own` are the axes of the window as the user sees it, and `axes` those that play z, y and x for the kernels."""

    scene: Scene
    own: Shape
    axes: WindowAxes
    is_by_place: bool = True

    @classmethod
    def of(cls, scene: Scene, ndim: int) -> "Frame":
        """For sides that are known by their place."""
        if ndim not in (2, 3):
            raise RequestError(f"the window has {ndim} axes; it must have two (y, x) or three (z, y, x), or name them")
        axes = scene.plane
        if ndim == 3 and axis_named("z", scene.names) is not None:
            axes, _ = window_axes(scene.names, True)
        return cls(scene, tuple(_ABSENT if axis is None else axis for axis in axes.zyx[-ndim:]), axes)

    @classmethod
    def along(cls, scene: Scene, named: Sequence[int]) -> "Frame":
        if len(set(named)) < len(named) or len(named) > 3:
            raise RequestError("a window lies along up to three axes, each named once")
        _, y, x = scene.plane.zyx
        others = sorted(set(named) - {y, x})
        zyx: tuple[int | None, ...] = (others[0] if others else None, y, x)
        zyx = (*others, y if y in named else x)[:3] if others[1:] else zyx
        return cls(
            scene,
            tuple(axis for axis in zyx if axis is not None and axis in named),
            WindowAxes(len(scene.names), zyx),
            False,
        )

    @classmethod
    def for_lengths(cls, scene: Scene, option: str, given: Any, ndim: int = 2) -> "Frame":
        """The one that a size, a sigma or a halo implies. A lone number goes along `ndim` axes."""
        extents = values.extents_in(option, given)
        if extents[0].axis is None:
            return cls.of(scene, len(extents) if len(extents) > 1 else ndim)
        return cls.along(scene, [scene.axis(option, str(each.axis)) for each in extents])

    @property
    def places(self) -> tuple[int | None, ...]:
        """Which of the window's own axes are z, y and x."""
        zyx = (_ABSENT if axis is None else axis for axis in self.axes.zyx)
        return tuple(self.own.index(axis) if axis in self.own else None for axis in zyx)

    def notes_on_z(self) -> tuple[str, ...]:
        """For a window that is not flat."""
        is_guessed = self.axes.zyx[0] is None or (self.is_by_place and self.has_usual_axes)
        return window_axes(self.scene.names, True)[1] if is_guessed else ()

    def in_pixels(self, option: str, given: Any, absent: float = 0) -> list[float]:
        """For each of its own axes."""
        if _ABSENT in self.own and values.extents_in(option, given)[0].unit:
            self.notes_on_z()
        return [self.scene.in_pixels(option, each, axis) for axis, each in self._by_axis(option, given, absent).items()]

    def sides(self, option: str, given: Any, absent: int = 1) -> int | Shape | None:
        """A length with a unit becomes the nearest odd side."""
        if given is None or not isinstance(given := values.extents(option, given), str):
            return given and (given[0] if len(given) == 1 else given)
        sides = []
        for axis, extent in self._by_axis(option, given, absent).items():
            pixels = self.scene.in_pixels(option, extent, axis)
            if (extent.unit is None and not isinstance(pixels, int)) or (extent.unit and (not absent or pixels <= 0)):
                raise RequestError(f"{option} {extent} must be a whole number" + ", or a length above 0" * absent)
            sides.append(pixels if isinstance(pixels, int) else 2 * math.floor(pixels / 2) + 1)
        return tuple(sides)

    def window_options(self, given: Mapping[str, Any]) -> WindowOptions:
        size, footprint = self.sides("size", given["size"]), load_footprint(given["footprint"])
        if given["inner"] is not None:
            outer = make_window(len(self.own), size, footprint)
            inner = values.whole_numbers("inner", self.sides("inner", given["inner"]), len(self.own))
            footprint = ring(outer, inner, is_disk=isinstance(footprint, str) and footprint == "disk")
        return WindowOptions(size, footprint, self.sides("origin", given["origin"], 0), given["anchor"])

    def mode(self, given: object) -> str:
        """With its axes called by the parts that they play."""
        text, parts = values.mode("mode", given), []
        if "=" not in text:
            return text
        for name, equals, word in (map(str.strip, part.partition("=")) for part in text.split(",")):
            is_spatial = role_of(name) in ("z", "y", "x")
            if not equals or (is_spatial and self.has_usual_axes):
                parts.append(f"{name}{equals}{word}")
            elif (axis := self.scene.axis("mode", name)) in self.axes.zyx:
                parts.append(f"{'zyx'[self.axes.zyx.index(axis)]}={word}")
            elif not is_spatial:
                raise RequestError(f"mode {text!r} names {name}, which the window does not lie along")
        return ",".join(parts) or "reflect"

    @property
    def has_usual_axes(self) -> bool:
        z, *plane = self.axes.zyx
        roles = list(map(role_of, self.scene.names))
        is_z = z is None or roles[z] == "z" or (roles[z] is None and "z" not in roles and roles.count(None) == 1)
        return is_z and tuple(plane) == self.scene.plane.zyx[1:]

    def _by_axis(self, option: str, given: Any, absent: float) -> dict[int, values.Extent]:
        extents = values.extents_in(option, given)
        if extents[0].axis is None:
            if len(extents) not in (1, len(self.own)):
                raise RequestError(
                    f"{option} {given!r} has {len(extents)} numbers for {len(self.own)} axes; give one, or one an axis"
                )
            return dict(zip(self.own, extents * len(self.own), strict=False))
        named = {self.scene.axis(option, str(each.axis)): each for each in extents}
        for axis in named.keys() - set(self.own):
            raise RequestError(f"{option} names {self.scene.names[axis]}, which the window does not lie along")
        return {axis: named.get(axis, values.Extent(None, absent, None)) for axis in self.own}


def frame_of(scene: Scene, given: Mapping[str, Any], ndim: int | None) -> Frame:
    """Of a step with a size or a footprint. `ndim` is what its parameter says, if anything."""
    ndim = ndim or np.ndim(load_footprint(given["footprint"]))
    if given["size"] is not None and (isinstance(size := values.extents("size", given["size"]), str) or not ndim):
        return Frame.for_lengths(scene, "size", size, ndim or 2)
    return Frame.of(scene, ndim or 2)


def load_footprint(footprint: Any) -> Any:
    if not isinstance(footprint, str | os.PathLike) or footprint in ("box", "disk"):
        return footprint
    return read_npy("footprint", footprint, "'box', 'disk' or ")
