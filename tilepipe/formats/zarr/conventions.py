"""What the conventions of xarray and CF say of an array's values, and of the arrays that belong to it."""

import re
from typing import Any

import numpy as np

from tilepipe.formats.metadata import IMAGE_ATTRIBUTE, Channel, Coordinate, Metadata, make_scalings
from tilepipe.formats.zarr.nodes import Node
from tilepipe.geometry.pixels import native_type

NODATA_KEYS = ("nodata", "missing_value", "_FillValue")
# They are written anew.
_NOT_COPIED = {
    *NODATA_KEYS,
    *("_ARRAY_DIMENSIONS", "_CRS", "coordinates", "grid_mapping", "zarr_conventions", "tilepipe", IMAGE_ATTRIBUTE),
    *("scale_factor", "add_offset", "scales", "offsets", "COLOR_INTERPRETATION", "_Unsigned"),
    *("multiscales", "ome", "omero", "bioformats2raw.layout", "plate", "well", "image-label"),
}


def pixel_type(node: Node, stored: np.dtype[Any]) -> np.dtype[Any]:
    """netCDF's older formats have no unsigned types, and mark such values with an attribute."""
    dtype, is_unsigned = native_type(stored, str(node.folder)), str(node.attributes.get("_Unsigned")).lower()
    if dtype.kind in "iu" and is_unsigned in ("true", "false"):
        return np.dtype(f"{'u' if is_unsigned == 'true' else 'i'}{dtype.itemsize}")
    return dtype


def helper_names(array: Node) -> list[str]:
    """The arrays beside it that it names as its coordinates or their bounds."""
    return [name for key in ("coordinates", "bounds") for name in str(array.attributes.get(key, "")).split()]


def attribute_metadata(array: Node) -> Metadata:
    attributes, group = dict(array.attributes), array.group
    scales = np.ravel(attributes.get("scales", attributes.get("scale_factor", 1)))
    offsets = np.ravel(attributes.get("offsets", attributes.get("add_offset", 0)))
    # rioxarray lists the bands' names there.
    names = attributes.pop("long_name") if isinstance(attributes.get("long_name"), list) else ()
    return Metadata(
        channels=tuple(Channel(name or None) for name in names),
        scalings=make_scalings(*(each.tolist() for each in np.broadcast_arrays(scales, offsets))),
        attributes=_copied(attributes),
        group_attributes=_copied(group.attributes if group else {}),
    )


def _copied(attributes: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in attributes.items()
        if key not in _NOT_COPIED and not key.startswith(("proj:", "spatial:"))
    }


def coordinates_of(array: Node, axis_names: tuple[str | None, ...]) -> tuple[Coordinate, ...]:
    stored = array.dimension_names
    lengths = dict(zip(stored, array.shape, strict=True))
    names = {stored_name: name or "" for stored_name, name in zip(stored, axis_names, strict=True)}
    found = []
    for name in dict.fromkeys([*filter(None, stored), *helper_names(array)]):
        other = array.sibling(name)
        if other is None or name in (array.folder.name, mapping_name(array)):
            continue
        dimensions = other.dimension_names
        if all(each and lengths.get(each) == length for each, length in zip(dimensions, other.shape, strict=True)):
            along = tuple(names[each] for each in dimensions)
            found.append(Coordinate(names.get(name, name), along, other.folder, other.attributes))
    return tuple(found)


def mapping_name(array: Node) -> str:
    """Of several, as in "utm: x y wgs84: lat lon", the one for the array's own dimensions."""
    text = str(array.attributes.get("grid_mapping", "spatial_ref"))
    listed: list[tuple[str, str]] = re.findall(r"([^\s:]+)\s*:((?:\s*[^\s:]+(?=\s|$)(?!\s*:))*)", text)
    fitting = [name for name, coordinates in listed if set(coordinates.split()) & set(array.dimension_names)]
    return next(iter([*fitting, *(name for name, _ in listed)]), text)
