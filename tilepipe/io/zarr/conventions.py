"""What the conventions of xarray and CF say of an array's values and axes."""

import base64
import math
import struct
from pathlib import Path
from typing import Any

import numpy as np

from tilepipe.geometry.axis_names import role_of
from tilepipe.geometry.pixels import Number, as_number, as_pixel, native_type
from tilepipe.io.metadata import OWN_ATTRIBUTE, Channel, Coordinate, Metadata, make_scalings
from tilepipe.io.zarr.nodes import dimension_names, group_attributes, sibling, stated_fill_value

_NODATA_KEYS = ("nodata", "missing_value", "_FillValue")
# They are written anew, or describe the old pixels.
_NOT_COPIED = {
    *_NODATA_KEYS,
    *("_ARRAY_DIMENSIONS", "_CRS", "coordinates", "grid_mapping", "zarr_conventions", "tilepipe", OWN_ATTRIBUTE),
    *("scale_factor", "add_offset", "scales", "offsets", "actual_range", "COLOR_INTERPRETATION", "_Unsigned"),
    *("multiscales", "ome", "omero", "bioformats2raw.layout", "plate", "well"),
}


def pixel_type(array: Any) -> np.dtype[Any]:
    """netCDF's older formats have no unsigned types, and mark such values with an attribute."""
    dtype, is_unsigned = native_type(array.dtype), str(array.attrs.get("_Unsigned")).lower()
    if dtype.kind in "iu" and is_unsigned in ("true", "false"):
        return np.dtype(f"{'u' if is_unsigned == 'true' else 'i'}{dtype.itemsize}")
    return dtype


def axis_names(folder: Path, array: Any) -> tuple[str | None, ...]:
    """A dimension that only its coordinate's `axis` tells to be x or y is given that name."""

    def name_of(name: str | None) -> str | None:
        coordinate = None if name is None or role_of(name) else sibling(folder, name)
        return name if coordinate is None else {"X": "x", "Y": "y"}.get(str(coordinate.attrs.get("axis")), name)

    return tuple(map(name_of, dimension_names(array)))


def helper_names(array: Any) -> list[str]:
    """The arrays beside it that it names as its coordinates or their bounds."""
    return [name for key in ("coordinates", "bounds") for name in str(array.attrs.get(key, "")).split()]


def declared_nodata(folder: Path, array: Any, is_ome: bool) -> tuple[Number | None, str | None]:
    """The declared value, or what is wrong with it.

    Zarr's own fill value stands for unwritten chunks. Only xarray in v2, and GDAL, make it mean "missing". OME-Zarr
    borrows xarray's attribute for axis names, but its zeros are real.
    """
    attributes = array.attrs.asdict()
    declared = [attributes[key] for key in _NODATA_KEYS if attributes.get(key) is not None]
    if array.metadata.zarr_format == 2:
        means_fill = "_ARRAY_DIMENSIONS" in attributes and not is_ome and attributes.get("nodata") is None
    else:
        means_fill = "_CRS" in attributes and not declared and OWN_ATTRIBUTE not in attributes
    if means_fill and (fill := stated_fill_value(folder, array)) is not None:
        declared.append(fill)
    try:
        numbers = [
            _number(each, array) for value in declared for each in (value if isinstance(value, list) else [value])
        ]
    except (ValueError, struct.error):
        return None, f"the nodata value {declared[0]!r}"
    # NaN is missing in any case.
    distinct = {as_pixel(number, pixel_type(array)): number for number in numbers if not math.isnan(number)}
    if len(distinct) > 1:
        return None, f"more than one nodata value, {list(distinct.values())}"
    return next(iter([*distinct.values(), *numbers]), None), None


def _number(value: Any, array: Any) -> Number:
    if isinstance(value, str) and value.endswith("="):
        (value,) = struct.unpack("<d", base64.b64decode(value))  # how xarray writes a float in v3
    number, stored = as_number("nodata", value), native_type(array.dtype)
    pixel = None if pixel_type(array) == stored else as_pixel(number, stored)
    return number if pixel is None else int(pixel.view(pixel_type(array)))


def attribute_metadata(folder: Path, array: Any) -> Metadata:
    attributes = array.attrs.asdict()
    scales = np.ravel(attributes.get("scales", attributes.get("scale_factor", 1)))
    offsets = np.ravel(attributes.get("offsets", attributes.get("add_offset", 0)))
    # rioxarray lists the bands' names there.
    names = attributes.pop("long_name") if isinstance(attributes.get("long_name"), list) else ()
    return Metadata(
        channels=tuple(Channel(name or None) for name in names),
        scalings=make_scalings(*(each.tolist() for each in np.broadcast_arrays(scales, offsets))),
        attributes=_copied(attributes),
        group_attributes=_copied(group_attributes(folder)),
    )


def _copied(attributes: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in attributes.items()
        if key not in _NOT_COPIED and not key.startswith(("proj:", "spatial:"))
    }


def coordinates_of(folder: Path, array: Any) -> tuple[Coordinate, ...]:
    stored = dimension_names(array)
    lengths = dict(zip(stored, array.shape, strict=True))
    names = dict(zip(stored, map(str, axis_names(folder, array)), strict=True))
    found = []
    for name in dict.fromkeys([*filter(None, stored), *helper_names(array)]):
        other = sibling(folder, name)
        if other is None or name in (folder.name, mapping_name(array)):
            continue
        dimensions = dimension_names(other)
        if all(each and lengths.get(each) == length for each, length in zip(dimensions, other.shape, strict=True)):
            found.append(
                Coordinate(names.get(name, name), tuple(names[each] for each in dimensions), folder.parent / name)
            )
    return tuple(found)


def mapping_name(array: Any) -> str:
    return str(array.attrs.get("grid_mapping", "spatial_ref"))
