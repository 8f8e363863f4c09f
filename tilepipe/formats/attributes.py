"""Which of the attributes that other programs wrote are outdated by a filter."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from tilepipe.formats.metadata import CLASS_ATTRIBUTES, RANGE_ATTRIBUTES

Attributes = Mapping[str, Any]

# They measure the old pixels, or tell how those were stored.
_ALWAYS = re.compile(
    r"_?stat(s|istics)(_.*)?|histogram|(actual|data)_(range|min|max)|min(imum)?|max(imum)?|mean|median|std(_?dev)?"
    r"|(.*[_:])?(checksum|md5(sum)?|sha(1|256|512)(sum)?|crc32c?)"
    r"|_unsigned|nbits|pixeltype|_quantize.*|least_significant_digit|_chunksizes",
    re.IGNORECASE,
)
_SCALING = ("scale_factor", "add_offset")
_NAMING_CLASSES = (*CLASS_ATTRIBUTES, "LAYER_TYPE", "RepresentationType")
_SHOWING_INTENSITIES = ("unpacked_valid_range", "colorBarMinimum", "colorBarMaximum", "display_min", "display_max")
_NAMING_INTENSITIES = ("standard_name", "long_name")
_TIME = re.compile(r"\s*(\w+) +since .+")


class Kept(NamedTuple):
    """What a result has in common with its input."""

    range: bool  # it has only the input's values, in their type
    classes: bool
    intensities: bool
    units: bool
    is_difference: bool  # so that times become spans of time
    types: set[str]  # of those steps that name theirs


def array_attributes(attributes: Attributes, kept: Kept) -> dict[str, Any]:
    bands = attributes.get("band_metadata")
    bands = bands if isinstance(bands, list) and all(isinstance(band, dict) for band in bands) else []
    current = _current(attributes, kept)
    # GDAL lists the attributes of a netCDF variable as "name#key".
    for prefix in sorted({f"{band.get('NETCDF_VARNAME')}#" for band in bands}):
        of_variable = {key.removeprefix(prefix): current.pop(key) for key in list(current) if key.startswith(prefix)}
        current |= {prefix + key: value for key, value in _current(of_variable, kept).items()}
    # GDAL does not act on its items of these names, which are text. Readers of Zarr would, so they are set aside.
    items = {key: current.pop(key) for key in _SCALING if isinstance(current.get(key), str)}
    if isinstance(current.get("gdal_metadata"), dict):
        items |= _current(current.pop("gdal_metadata"), kept)
    nested = {"band_metadata": [_current(band, kept) for band in bands], "gdal_metadata": items}
    return current | {key: value for key, value in nested.items() if value}


def group_attributes(attributes: Attributes, kept: Kept) -> dict[str, Any]:
    """Its names and units may be of the whole dataset."""
    named = {key: attributes[key] for key in (*_NAMING_INTENSITIES, "units", "calendar") if key in attributes}
    return _current(attributes, kept) | named


def label_description(labels: Attributes) -> dict[str, Any]:
    """OME's `image-label`, without what was measured of each object, such as its area."""
    described = dict(labels)
    if isinstance(objects := labels.get("properties"), list):
        described["properties"] = [
            {key: value for key, value in each.items() if key == "label-value" or isinstance(value, str)}
            for each in objects
            if isinstance(each, dict)
        ]
    return described


def _current(attributes: Attributes, kept: Kept) -> dict[str, Any]:
    outdated, changed = set[str](), {}
    outdated.update(() if kept.range else RANGE_ATTRIBUTES, () if kept.classes else _NAMING_CLASSES)
    outdated.update(() if kept.intensities else (*_SCALING, *_SHOWING_INTENSITIES, *_NAMING_INTENSITIES))
    has_units = kept.units
    if not kept.intensities and (time := _TIME.fullmatch(str(attributes.get("units")))):
        # A sum of dates is none.
        has_units, changed = has_units and kept.is_difference, {"units": time[1]}
        outdated.add("calendar")
    outdated.update(() if has_units else ("units", "calendar"))
    # xarray turns the values into the type that this names.
    hint = str(attributes.get("dtype"))
    is_same_type = kept.classes and kept.types <= {"int8" if hint == "bool" else hint}
    if not (has_units if hint.startswith("timedelta") else is_same_type):
        outdated.add("dtype")
    current = {**attributes, **changed}
    return {key: value for key, value in current.items() if key not in outdated and not _ALWAYS.fullmatch(key)}
