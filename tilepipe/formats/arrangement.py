"""The order of an output's axes, which OME-Zarr, GDAL and TIFF each prescribe."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from tilepipe.errors import RequestError
from tilepipe.geometry.axis_names import Names, role_of
from tilepipe.geometry.regions import Region, Shape


@dataclass(frozen=True)
class Arrangement:
    """Each axis of the output is made of one of the input's, or of several, as channels and their samples are."""

    groups: tuple[Shape, ...]
    names: Names
    samples: Shape = ()  # the input's axis, if any, whose values a TIFF keeps together for each pixel

    @property
    def inner_axes(self) -> Shape:
        """The input's axes that a tile must span, if it is to be a box of whole chunks in the output too."""
        return (*(axis for group in self.groups for axis in group[1:]), *self.samples)

    @property
    def yx(self) -> tuple[int, int]:
        roles = list(map(role_of, self.names))
        return roles.index("y"), roles.index("x")

    def shape(self, shape: Sequence[int]) -> Shape:
        return tuple(math.prod(shape[axis] for axis in group) for group in self.groups)

    def pixels(self, pixels: NDArray[Any]) -> NDArray[Any]:
        order = [axis for group in self.groups for axis in group]
        dropped = [axis for axis in range(pixels.ndim) if axis not in order]
        return pixels.transpose([*dropped, *order]).reshape(self.shape(pixels.shape))

    def among(self, axes: Sequence[int]) -> "Arrangement":
        """For an input whose `axes` are the ones that this knows. The output lacks the others."""
        *groups, samples = (tuple(axes[axis] for axis in group) for group in (*self.groups, self.samples))
        return Arrangement(tuple(groups), self.names, samples)

    def region(self, region: Region) -> Region:
        start = [region.start[first] * math.prod(region.shape[axis] for axis in inner) for first, *inner in self.groups]
        return Region.at(start, self.shape(region.shape))

    def input_position(self, position: Sequence[int], input_shape: Shape) -> Shape:
        """Where a pixel of the output lies in the input."""
        found = [0] * len(input_shape)
        for group, along in zip(self.groups, position, strict=True):
            for axis in reversed(group):
                along, found[axis] = divmod(along, input_shape[axis])
        return tuple(found)


def as_given(names: Names) -> Arrangement:
    return Arrangement(tuple((axis,) for axis in range(len(names))), names)


def for_geo(names: Names) -> Arrangement:
    """Bands and all else come before y and x."""
    roles = list(map(role_of, names))
    order = sorted(range(len(names)), key=lambda axis: {"y": 1, "x": 2}.get(roles[axis] or "", 0))
    is_band = [name in ("c", "s") and roles.count("c") == 1 for name in names]
    return Arrangement(
        tuple((axis,) for axis in order), tuple("band" if is_band[axis] else names[axis] for axis in order)
    )


def for_ome(names: Names) -> tuple[Arrangement, list[str]]:
    """Time, channel and space, with a note on each guess."""
    groups = {role: [axis for axis, name in enumerate(names) if role_of(name) == role] for role in "tczyx"}
    unknown = [axis for axis, name in enumerate(names) if role_of(name) is None]
    free = [role for role in "ztc" if not groups[role]]
    if len(unknown) > len(free) or len(groups["t"]) > 1:
        raise RequestError(f"the axes {', '.join(names)} do not fit OME-Zarr's t, c, z, y and x; use --layout array")
    notes = []
    for axis, role in zip(reversed(unknown), free, strict=False):
        groups[role].append(axis)
        notes.append(f"the axis {names[axis]} becomes {role} in the output; --axes overrules this")
    groups["c"].sort(key=lambda axis: names[axis] == "s")
    present = {role: tuple(axes) for role, axes in groups.items() if axes}
    return Arrangement(tuple(present.values()), tuple(present)), notes


def for_tiff(arrangement: Arrangement, samples: int | None) -> Arrangement:
    """The planes, then y and x, and last the input's axis `samples`."""
    rest = [
        (tuple(axis for axis in group if axis != samples), name)
        for group, name in zip(arrangement.groups, arrangement.names, strict=True)
        if group != (samples,)
    ]
    groups, names = zip(*sorted(rest, key=lambda each: {"y": 1, "x": 2}.get(role_of(each[1]) or "", 0)), strict=True)
    return (
        Arrangement(groups, names) if samples is None else Arrangement((*groups, (samples,)), (*names, "s"), (samples,))
    )
