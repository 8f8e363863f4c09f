"""The size of a DataArray's pixels, by its coordinates."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tilepipe.errors import RequestError
from tilepipe.formats.crs import is_same
from tilepipe.formats.metadata import Georeference, Metadata, Spacing
from tilepipe.formats.pixel_size import axis_lengths, ground_sizes, ground_steps, in_one_unit, is_geographic
from tilepipe.geometry.axis_names import AxisName, Names, cf_role, role_of
from tilepipe.geometry.units import unit_name
from tilepipe.graph.scene import Ground
from tilepipe.ops.formula import PixelSizes

# Of a step: how far a coordinate may lie from an even line.
_TOLERANCE = 1e-3


def spacing_of(array: Any, dimensions: Sequence[Hashable]) -> PixelSizes:
    """In one unit, which for degrees on a map is metres. None along a dimension that is not evenly spaced."""
    lines = {name: _line(array, name) for name in array.dims}
    steps = {name: line and (line.step, line.unit) for name, line in lines.items()}
    on_map = {role: name for name in array.dims if (role := _role(array, name)) in ("y", "x")}
    mapping = _grid_mapping(array)
    georeference = Georeference(mapping.get("crs_wkt") or mapping.get("spatial_ref"), grid_mapping=mapping)
    if is_geographic(georeference) or any(_is_in_degrees(array, name) for name in on_map.values()):
        # A dimension with no unit may be one of the angles, under a name that does not tell.
        steps = {name: step if step and step[1] else None for name, step in steps.items()}
        steps |= dict.fromkeys(on_map.values())
        if (y := lines.get(on_map.get("y"))) and (x := lines.get(on_map.get("x"))):
            transform = x.step, 0, x.origin - x.step / 2, 0, y.step, y.origin - y.step / 2
            georeference = Georeference(georeference.wkt if is_geographic(georeference) else None, transform=transform)
            sizes = ground_sizes(georeference, array.sizes[on_map["y"]], array.sizes[on_map["x"]], says_degrees=True)
            steps |= {on_map[role]: (size, "meter") for role, size in zip("yx", sizes, strict=True) if size}
    elif mapping:
        for name in on_map.values():
            # Heights are not given in kilometres, and a satellite's angles are no lengths.
            if (step := steps[name]) and step[1] in ("kilometer", "rad", "radian", "radians"):
                steps[name] = (1000 * step[0], "meter") if step[1] == "kilometer" else None
    # The last decides the unit, and that should be x whatever the order.
    order = sorted(dimensions, key=lambda name: (name == on_map.get("x"), name == on_map.get("y")))
    found = dict(zip(order, in_one_unit([steps[name] for name in order]), strict=True))
    return tuple(found[name] for name in dimensions)


def placement_of(
    array: Any, dimensions: Sequence[Hashable]
) -> tuple[Names, dict[int, tuple[float, str | None]], Callable[[], Ground]]:
    """The axes' names, lengths and ground, as a `Scene` has them. It may have fewer than these `dimensions`."""
    roles = [_role(array, name) if name in array.dims else role_of(str(name)) for name in dimensions]
    if "y" not in roles or "x" not in roles:
        roles = [*(None if role in ("y", "x") else role for role in roles[:-2]), "y", "x"]
    names = tuple(
        AxisName.playing(str(name), role) if role else str(name) for name, role in zip(dimensions, roles, strict=True)
    )
    lines = {axis: line for axis, name in enumerate(dimensions) if (line := _line(array, name) or _dates(array, name))}
    (y, x), mapping, georeference = map(roles.index, "yx"), _grid_mapping(array), None
    if any(_is_in_degrees(array, dimensions[axis]) for axis in (y, x)):
        mapping = {"grid_mapping_name": "latitude_longitude", **mapping}
    if mapping and y in lines and x in lines:
        (a, _, c), (e, _, f) = lines[x], lines[y]
        wkt, factor = mapping.get("crs_wkt") or mapping.get("spatial_ref"), 1000 if lines[x].unit == "kilometer" else 1
        transform = a * factor, 0, (c - a / 2) * factor, 0, e * factor, (f - e / 2) * factor
        georeference = Georeference(wkt, transform=transform, grid_mapping=mapping)
    image = (
        Metadata(spacings=lines, georeference=georeference),
        tuple(array.sizes.get(name, 1) for name in dimensions),
        names,
    )
    return names, axis_lengths(*image), partial(ground_steps, *image)


def check_one_crs(arrays: Sequence[Any]) -> None:
    mappings = map(_grid_mapping, arrays)
    wkts = [wkt for each in mappings if (wkt := each.get("crs_wkt") or each.get("spatial_ref"))]
    for other in (each for each in wkts if each != wkts[0] and not is_same(each, wkts[0])):
        one, two = (each.partition('"')[2].partition('"')[0] or each for each in (wkts[0], other))
        raise RequestError(f"one DataArray has the CRS {one}, but another has {two}; reproject it first")


def _dates(array: Any, name: Hashable) -> Spacing | None:
    if name not in array.coords or (coordinate := array.coords[name]).dims != (name,):
        return None
    if coordinate.dtype.kind not in "mM":
        return None
    steps = np.unique(np.diff(coordinate.to_numpy()) / np.timedelta64(1, "s"))
    return Spacing(float(steps[0]), "second") if len(steps) == 1 and abs(steps[0]) > 0 else None


def _line(array: Any, name: Hashable) -> Spacing | None:
    if name not in array.coords or (coordinate := array.coords[name]).dims != (name,):
        return None
    if coordinate.dtype.kind not in "iuf" or coordinate.size < 2 or coordinate.chunks is not None:
        return None
    stored = coordinate.to_numpy()
    values = stored.astype(float)
    step = float(values[-1] - values[0]) / (len(values) - 1)
    rounding = 2 * float(np.spacing(np.abs(stored).max())) if stored.dtype.kind == "f" else 0
    slack = _TOLERANCE * abs(step) + rounding
    if not step or not np.abs(values[0] + step * np.arange(len(values)) - values).max() <= slack:
        return None
    # Without the noise of the last places, so that the parts of one array share a kernel.
    step = float(f"{step:.9g}")
    return Spacing(step, unit_name(coordinate.attrs.get("units")), float(values[0]))


def _attributes(array: Any, name: Hashable) -> Mapping[str, Any]:
    return dict(array.coords[name].attrs) if name in array.coords else {}


def _role(array: Any, name: Hashable) -> str | None:
    stated = cf_role(_attributes(array, name))
    return stated if stated in ("y", "x") else role_of(str(name))


def _is_in_degrees(array: Any, name: Hashable) -> bool:
    attributes = _attributes(array, name)
    if units := attributes.get("units"):
        return str(units).lower().startswith("deg")
    return str(attributes.get("standard_name", name)).lower().removeprefix("grid_").startswith(("lat", "lon"))


def _grid_mapping(array: Any) -> Mapping[str, Any]:
    """CF's extended form, "name: x y", starts with the name too."""
    name = array.encoding.get("grid_mapping") or array.attrs.get("grid_mapping") or "spatial_ref"
    return _attributes(array, str(name).partition(":")[0])
