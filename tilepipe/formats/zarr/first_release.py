"""What the first release wrote, and the arrays whose axes or georeference it read otherwise."""

from typing import Any

from tilepipe.formats import crs
from tilepipe.formats.metadata import Georeference, Metadata
from tilepipe.formats.zarr.conventions import mapping_name
from tilepipe.formats.zarr.georeference import geotransform, needs_conversion
from tilepipe.formats.zarr.geozarr import at_corners, transform_in
from tilepipe.formats.zarr.nodes import Node, is_node, open_node
from tilepipe.geometry.axis_names import AxisName, role_of


def first_release_steps(array: Node) -> list[Any]:
    """Those that made it, if it is an output of the first release, which kept some attributes that they outdate."""
    for node in array, *map(open_node, filter(is_node, array.folder.parents[:2])):
        if isinstance(record := node.attributes.get("tilepipe"), dict):
            steps = record.get("steps") if record.get("format") == 1 else None
            return steps if isinstance(steps, list) else []
    return []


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


def has_new_georeference(array: Node, georeference: Georeference | None, metadata: Metadata) -> bool:
    """It knew a few keys of the grid mapping, the array and its group, and took the first of those wherever it was."""
    if any(map(needs_conversion, metadata.coordinates)):
        return True
    if georeference is None:
        return False
    known = {**(group.attributes if (group := array.group) else {}), **array.attributes}
    mapping = array.sibling(mapping_name(array))
    if mapping and mapping.folder.name != known.get("grid_mapping", "spatial_ref"):
        return True
    described = mapping.attributes if mapping else {}
    if not _has_known_crs(georeference, known, described) or (georeference.control_points and "gcps" not in described):
        return True
    axes = {role_of(each.name) for each in metadata.coordinates if each.dimensions == (each.name,)}
    if axes >= {"y", "x"}:
        return False
    if "GeoTransform" in described:
        return georeference.transform != geotransform(described)
    stated = transform_in(known) if known.get("spatial:transform") else None
    return georeference.transform != (stated and at_corners(stated, known.get("spatial:registration")))


def _has_known_crs(georeference: Georeference, known: dict[str, Any], mapping: dict[str, Any]) -> bool:
    if known.get("proj:code") not in (None, georeference.code):
        return False
    gdals = known["_CRS"].get("wkt") if isinstance(known.get("_CRS"), dict) else None
    if wkt := mapping.get("crs_wkt") or mapping.get("spatial_ref") or known.get("proj:wkt2") or gdals:
        return bool(wkt == georeference.wkt)
    given = known.get("proj:code") or known.get("proj:projjson") or known.get("crs")
    return georeference.wkt is None or (bool(given) and crs.is_same(georeference.wkt, given))
