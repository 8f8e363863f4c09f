"""Tells the arrays whose axes or place the first release took otherwise, so that its outputs of them are outdated."""

from typing import Any

from tilepipe.formats import crs
from tilepipe.formats.metadata import Georeference, Metadata
from tilepipe.formats.zarr.conventions import mapping_name
from tilepipe.formats.zarr.georeference import needs_conversion
from tilepipe.formats.zarr.geozarr import at_corners, transform_in
from tilepipe.formats.zarr.nodes import Node
from tilepipe.geometry.axis_names import AxisName, role_of


def has_new_axes(array: Node, names: tuple[str | None, ...]) -> bool:
    """It knew only their names, and a coordinate's `axis` of X or Y."""
    has_guesses = not all(name and role_of(name) for name in names)
    for stored, name in zip(array.dimension_names, names, strict=True):
        if isinstance(name, AxisName) and (name.role == "t" or has_guesses):
            return True
        if stored != name and not (
            (coordinate := array.sibling(stored)) and coordinate.attributes.get("axis") == str(name).upper()
        ):
            return True
    return False


def has_new_place(array: Node, place: Georeference | None, metadata: Metadata) -> bool:
    """It knew a few keys of the grid mapping, the array and its group, and took the first of those wherever it was."""
    if any(map(needs_conversion, metadata.coordinates)):
        return True
    if place is None:
        return False
    known = {**(group.attributes if (group := array.group) else {}), **array.attributes}
    if (mapping := array.sibling(mapping_name(array))) and mapping.folder.name != known.get(
        "grid_mapping", "spatial_ref"
    ):
        return True
    described = mapping.attributes if mapping else {}
    if not _has_known_crs(place, known, described) or (place.control_points and "gcps" not in described):
        return True
    axes = {role_of(each.name) for each in metadata.coordinates if each.dimensions == (each.name,)}
    if "GeoTransform" in described or axes >= {"y", "x"}:
        return False
    stated = transform_in(known) if known.get("spatial:transform") else None
    return place.transform != (stated and at_corners(stated, known.get("spatial:registration")))


def _has_known_crs(place: Georeference, known: dict[str, Any], mapping: dict[str, Any]) -> bool:
    if known.get("proj:code") not in (None, place.code):
        return False
    gdals = known["_CRS"].get("wkt") if isinstance(known.get("_CRS"), dict) else None
    if wkt := mapping.get("crs_wkt") or mapping.get("spatial_ref") or known.get("proj:wkt2") or gdals:
        return bool(wkt == place.wkt)
    given = known.get("proj:code") or known.get("proj:projjson") or known.get("crs")
    return place.wkt is None or (bool(given) and crs.is_same(place.wkt, given))
