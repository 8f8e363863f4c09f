"""From the names of an image's axes to those that a window moves along."""

import math
import re
from collections.abc import Mapping, Sequence

from tilepipe.errors import RequestError
from tilepipe.geometry.axes import WindowAxes
from tilepipe.geometry.regions import Shape, format_shape

_SPELLINGS = {
    "x": ("x", "lon", "longitude", "col", "column", "easting", "width"),
    "y": ("y", "lat", "latitude", "row", "northing", "height"),
    "z": ("z", "depth"),
    "t": ("t", "time"),
    "c": ("c", "channel", "channels", "band", "bands", "s", "sample", "samples"),
}
_ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings}
_CF_STANDARD_NAMES = {
    "x": r"projection_x_(angular_)?coordinate|(grid_)?longitude",
    "y": r"projection_y_(angular_)?coordinate|(grid_)?latitude",
    "z": r"altitude|height|depth|air_pressure|model_level_number|(atmosphere|ocean)_\w+_coordinate\w*",
    "t": r"time|forecast_reference_time|forecast_period",
}
_CF_UNITS = {"x": r"degrees?_?(east|e)", "y": r"degrees?_?(north|n)", "t": r"\w+ +since .+"}

Names = tuple[str, ...]


class AxisName(str):
    """One that does not spell its role, such as a time axis called "epoch"."""

    role: str

    @classmethod
    def playing(cls, name: str, role: str) -> "AxisName":
        named = cls(name)
        named.role = role
        return named


def name_axes(shape: Shape, stated: Sequence[str | None], override: str | None) -> tuple[Names, tuple[str, ...]]:
    """A name for every axis, among them one y and one x; and a note on each guess that this took."""
    if len(shape) < 2:
        raise RequestError(f"an array of shape ({format_shape(shape)}) is no image; it needs a y and an x axis")
    if override is not None:
        return _parse_override(override, shape), ()
    names = [name or f"dim_{axis}" for axis, name in enumerate(stated)]
    unknown = [axis for axis, name in enumerate(names) if role_of(name) is None]
    lacking = [role for role in "yx" if role not in map(role_of, names)]
    notes = []
    if lacking and len(unknown) > len(lacking) and unknown[-1] == len(shape) - 1 and shape[-1] in (1, 3, 4):
        names[unknown.pop()] = "s" if "c" in names else "c"
        notes.append(f"taking the last axis, of length {shape[-1]}, for colour; --axes overrules this")
    if len(unknown) < len(lacking) or any(list(map(role_of, names)).count(role) > 1 for role in "zyx"):
        raise RequestError(f"cannot tell y and x among the axes {', '.join(names)}; name them, as in --axes cyx")
    for role, axis in zip(reversed(lacking), reversed(unknown), strict=False):
        names[axis] = role
    if lacking and (len(shape) > 2 or any(stated)):
        notes.append(f"taking the axes of {format_shape(shape)} to be {', '.join(names)}; --axes overrules this")
    return tuple(names), tuple(notes)


def window_axes(names: Names, needs_z: bool) -> tuple[WindowAxes, tuple[str, ...]]:
    """Without `needs_z`, a z axis counts planes like any other."""
    roles = list(map(role_of, names))
    z, notes = None, []
    if needs_z and "z" in roles:
        z = roles.index("z")
    elif needs_z and roles.count(None) == 1:
        z = roles.index(None)
        notes.append(f"taking the axis {names[z]} for z; --axes overrules this")
    elif needs_z:
        raise RequestError(
            f"a window of three sides needs a z axis, but the axes are {', '.join(names)}; "
            "give one or two sizes, or name z with --axes"
        )
    return WindowAxes(len(names), (z, roles.index("y"), roles.index("x"))), tuple(notes)


def role_of(name: str) -> str | None:
    return name.role if isinstance(name, AxisName) else _ROLES.get(name.lower())


def axis_named(name: str, names: Names) -> int | None:
    """By its own name, or else by its role. A lone axis with no role is z, as it is for a window."""
    if name in names:
        return names.index(name)
    roles, role = list(map(role_of, names)), role_of(name)
    if role is None:
        return None
    role = None if role == "z" and role not in roles else role
    return roles.index(role) if roles.count(role) == 1 else None


def channel_count(shape: Shape, names: Names) -> int:
    return math.prod(length for length, name in zip(shape, names, strict=True) if role_of(name) == "c")


def channel_axes(names: Sequence[str | None]) -> Shape:
    """In the order in which channels are counted: a channel's samples come together."""
    axes = (axis for axis, name in enumerate(names) if name and role_of(name) == "c")
    return tuple(sorted(axes, key=lambda axis: names[axis] == "s"))


def cf_role(attributes: Mapping[str, object]) -> str | None:
    """What CF's `axis`, `standard_name` or `units` say of a coordinate."""
    if (axis := str(attributes.get("axis")).lower()) in ("x", "y", "z", "t"):
        return axis
    for key, patterns in ("standard_name", _CF_STANDARD_NAMES), ("units", _CF_UNITS):
        for role, pattern in patterns.items():
            if re.fullmatch(pattern, str(attributes.get(key)).strip(), re.IGNORECASE):
                return role
    return None


def _parse_override(text: str, shape: Shape) -> Names:
    names = tuple(text.lower().replace(",", ""))
    if len(names) != len(shape) or len(set(names)) < len(names) or not set("yx") <= set(names) <= set("tczyxs"):
        raise RequestError(
            f"axes {text!r} do not suit an image of {format_shape(shape)}; "
            f"give {len(shape)} different letters of t, c, z, y, x and s, with y and x among them"
        )
    return names
