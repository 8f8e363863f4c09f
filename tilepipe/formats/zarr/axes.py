"""The roles of an array's axes, by their names, by GeoZarr, or by the CF attributes of their coordinates."""

import re

from tilepipe.formats.zarr.geozarr import first_of, inherited
from tilepipe.formats.zarr.nodes import Node
from tilepipe.geometry.axis_names import AxisName, cf_role, role_of


def axis_names(array: Node) -> tuple[str | None, ...]:
    """A dimension that is x or y under another name is given that one. Others keep theirs, with their role."""
    stored = list(array.dimension_names)
    spatial = first_of(inherited(array), "spatial:dimensions")
    spatial = [str(name) for name in spatial[-2:]] if isinstance(spatial, list) else []
    if not any(stored) and len(stored) >= 2 and set(map(role_of, spatial)) == {"y", "x"}:
        stored[-2:] = spatial
    roles = [role_of(name) if name else None for name in stored]
    told = [_cf_role(array.sibling(name)) for name in stored]
    for axis, role in enumerate(told):
        # Beside a latitude, "height" is no y.
        if role == "z" and roles[axis] == "y" and "y" in (*roles[:axis], *roles[axis + 1 :], *told):
            roles[axis] = None
    by_geozarr = [dict(zip(spatial, "yx", strict=False)).get(name or "") for name in stored]
    for wanted, stated in ("yxt", told), ("yx", by_geozarr), ("z", told):
        for axis, role in enumerate(stated):
            if role is None or role not in wanted or roles[axis] or (role in roles and role != "t"):
                continue
            # In a vertical section, z is all that there is for y.
            if role == "z" and roles.count(None) <= len({"y", "x"} - set(roles)):
                continue
            roles[axis], stored[axis] = role, role if role in "yx" else AxisName.playing(str(stored[axis]), role)
    return tuple(stored)


def _cf_role(coordinate: Node | None) -> str | None:
    if coordinate is None:
        return None
    attributes = coordinate.attributes
    if role := cf_role(attributes):
        return role
    types = [attributes.get("dtype"), coordinate.document.get("dtype"), coordinate.document.get("data_type")]
    if re.search(r"datetime64|timedelta64|[Mm]8\[", str(types)):
        return "t"
    return "z" if str(attributes.get("positive")).lower() in ("up", "down") else None
