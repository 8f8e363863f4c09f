"""What steps need to know of a job's images: their axes, types, channels and pixel sizes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray

from tilepipe.errors import RequestError, suggestion
from tilepipe.geometry.axes import WindowAxes
from tilepipe.geometry.axis_names import Names, axis_named, role_of
from tilepipe.geometry.regions import Shape
from tilepipe.geometry.units import METERS, SECONDS, unit_name
from tilepipe.graph.ops import Pixels
from tilepipe.ops.program import Pins
from tilepipe.values import Extent

# How far east a column leads and a row does, and then how far north: numbers, or one for each row.
Ground = tuple[float | NDArray[Any], ...]


class NeedsImageError(Exception):
    """A step that is checked before any image is open has come to what only an image can tell."""


class Image(NamedTuple):
    """Along the scene's axes. `scalings` has a scale and an offset for each channel, or one pair for all."""

    shape: Shape
    pixels: Pixels
    lacks: Shape = ()
    scalings: tuple[tuple[float, float], ...] = ()
    channels: tuple[str | None, ...] = ()


def _no_ground() -> Ground:
    raise RequestError("the size of a cell is unknown; give it with --spacing, as in --spacing y=30m,x=30m")


@dataclass(frozen=True)
class Scene:
    names: Names
    images: Mapping[str, Image]
    holes: str = "keep"
    # By axis: a pixel's size with its unit; and as users' functions are given it.
    lengths: Mapping[int, tuple[float, str | None]] = field(default_factory=dict)
    spacing: Mapping[int, float | None] = field(default_factory=dict)
    ground: Callable[[], Ground] = _no_ground
    is_stand_in: bool = False
    pinned: Pins = ()

    @property
    def plane(self) -> WindowAxes:
        """The last two axes stand in for y and x where an array has none."""
        roles, count = list(map(role_of, self.names)), len(self.names)
        has_both = "y" in roles and "x" in roles
        return WindowAxes(count, (None, *(map(roles.index, "yx") if has_both else (count - 2, count - 1))))

    def require_images(self) -> None:
        if self.is_stand_in:
            raise NeedsImageError

    def axis(self, option: str, name: str | int) -> int:
        if isinstance(name, int) and -len(self.names) <= name < len(self.names):
            return name % len(self.names)
        if isinstance(name, str) and (axis := axis_named(name, self.names)) is not None:
            return axis
        self.require_images()
        raise RequestError(
            f"{option} names the axis {name!r}, but the image has {', '.join(self.names)}; "
            f"{suggestion(name, self.names)}name its axes with --axes"
        )

    def in_pixels(self, option: str, extent: Extent, axis: int) -> float:
        if extent.unit is None:
            return extent.number
        unit, name = unit_name(extent.unit), self.names[axis]
        if unit is not None and unit not in METERS and unit not in SECONDS:
            raise RequestError(f"{option} {extent} has an unknown unit; use one such as nm, um, mm, m, ms, s or min")
        if unit is None:
            return extent.number
        self.require_images()
        step, its_unit = self.lengths.get(axis, (0, None))
        if its_unit not in METERS and its_unit not in SECONDS:
            raise RequestError(
                f"{option} {extent} needs one spacing along {name}, with its unit, and the image has none; "
                f"give it with --spacing {name}=1{extent.unit}, or give the {option} in pixels"
            )
        sizes = METERS if unit in METERS else SECONDS
        if its_unit not in sizes:
            raise RequestError(f"{option} {extent} does not suit the axis {name}, whose steps are in {its_unit}s")
        # Without the noise of the last places, which would decide a tie.
        return float(f"{extent.number * sizes[unit] / (abs(step) * sizes[its_unit]):.12g}")
