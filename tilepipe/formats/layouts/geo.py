"""A georeferenced group, in the conventions of GDAL, of xarray and CF, and of GeoZarr at once.

GDAL opens a store as an image only if it finds one array of two or more axes. So each lower level is a whole group of
its own, which the consolidated metadata of the root does not list.
"""

import itertools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tilepipe.checkpoint.folders import Documents, joined
from tilepipe.formats.layouts.coordinates import MAPPING, missing_in_v3, write_coordinates
from tilepipe.formats.layouts.gdal_sidecar import band_count, write_sidecar
from tilepipe.formats.layouts.layout import Layout
from tilepipe.formats.layouts.stored_array import group_documents
from tilepipe.formats.metadata import COLOR_ROLES, Georeference, Metadata

_COLOR_ROLES = {**COLOR_ROLES, "palette": ("Palette",)}
# By the start of their keys. The schemas name them without the colon. The first rioxarray to read them goes by the name
# with it, so both are listed.
_CONVENTIONS = {
    "proj:": "f17cb550-5864-4468-aeb7-f3180cfb622f",
    "spatial:": "689b58e2-cf7b-45e0-9fff-9cfc0883d6b4",
    "multiscales": "d35379db-88df-4056-af3a-620245f8e347",
}


def level_documents(
    layout: Layout, level: int, metadata: Metadata, attributes: dict[str, Any], root: dict[str, Any], folder: Path
) -> Documents:
    """`attributes` are the array's so far, and `root` the group's."""
    array, georeference = layout.levels[level], metadata.georeference or Georeference()
    path = array.path.rpartition("/")[0]
    helpers = write_coordinates(layout, level, metadata, folder / path)
    write_sidecar(array, metadata, folder)
    conventions = _geozarr(georeference, array.axis_names[-2:])
    attributes = {**attributes, **conventions, **_listed(conventions)}
    if any(georeference):
        attributes["grid_mapping"] = MAPPING
    if others := [name for name in helpers if name not in array.axis_names]:
        attributes["coordinates"] = " ".join(others)
    if georeference.wkt and georeference.transform:
        attributes["_CRS"] = {"wkt": georeference.wkt}
    if any(channel.name for channel in metadata.channels):
        names = [channel.name or "" for channel in metadata.channels]
        attributes["long_name"] = names if len(names) > 1 else names[0]
    if (roles := _COLOR_ROLES.get(metadata.colors or "")) and len(roles) <= band_count(array):
        listed = [*roles, *["Undefined"] * (band_count(array) - len(roles))]
        attributes["COLOR_INTERPRETATION"] = listed[0] if len(array.shape) == 2 else listed
    if array.zarr_format == 3:
        attributes.update(missing_in_v3(layout.nodata))
    group = {
        **conventions,
        **({"multiscales": _multiscales(layout, georeference)} if not level and len(layout.levels) > 1 else {}),
    }
    documents = array.documents(attributes) | group_documents(
        path, array.zarr_format, {**group, **_listed(group), **root}
    )
    if array.zarr_format == 2:
        stored = {name.removeprefix(f"{path}/"): content for name, content in documents.items()}
        for name in (f"{helper}/{file}" for helper in helpers for file in (".zarray", ".zattrs")):
            stored[name] = json.loads((folder / path / name).read_bytes())
        documents[joined(path, ".zmetadata")] = {"zarr_consolidated_format": 1, "metadata": stored}
    return documents


def _geozarr(georeference: Georeference, dimensions: tuple[str, ...]) -> dict[str, Any]:
    if georeference.transform is None:
        return {}
    code, wkt = georeference.code, georeference.wkt
    crs = {"proj:code": code} if code else {"proj:wkt2": wkt} if wkt else {}
    return {**crs, "spatial:dimensions": dimensions, "spatial:transform": georeference.transform}


def _listed(attributes: Mapping[str, Any]) -> dict[str, Any]:
    used = [
        {"name": name, "uuid": uuid}
        for start, uuid in _CONVENTIONS.items()
        if any(key.startswith(start) for key in attributes)
        for name in dict.fromkeys([start.removesuffix(":"), start])
    ]
    return {"zarr_conventions": used} if used else {}


def _multiscales(layout: Layout, georeference: Georeference) -> dict[str, Any]:
    paths, halving = [array.path for array in layout.levels], {"scale": [2.0, 2.0], "translation": [0.0, 0.0]}
    lower = [{"asset": path, "derived_from": above, "transform": halving} for above, path in itertools.pairwise(paths)]
    levels: list[dict[str, Any]] = [{"asset": paths[0]}, *lower]
    for level, array in enumerate(layout.levels if georeference.transform else ()):
        transform = georeference.coarser(2**level, 2**level).transform
        levels[level] |= {"spatial:shape": array.shape[-2:], "spatial:transform": transform}
    return {"layout": levels, "resampling_method": "mode" if layout.is_categorical else "average"}
