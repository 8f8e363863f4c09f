"""Finds the image of a Zarr store that the user means."""

from pathlib import Path
from typing import Any

import zarr

from tilepipe.errors import InputError, RequestError
from tilepipe.io.opening import is_zarr
from tilepipe.io.zarr.conventions import helper_names
from tilepipe.io.zarr.nodes import children_of, open_node
from tilepipe.io.zarr.ome import ome_attributes, pyramids_of

# Some writers leave out the metadata of the groups above an array.
_DEEPEST_IMPLICIT_GROUP = 2


def choose_levels(path: Path, series: int | None, name: str | None) -> list[Path]:
    """The folders of the image's arrays, from the finest."""
    if series is not None:
        if name is not None or not is_zarr(path) or "bioformats2raw.layout" not in ome_attributes(open_node(path)):
            raise RequestError(f"--series picks an image of a TIFF file, but {path} is a Zarr store; use --array")
        name = str(series)
    folder = path if name is None else path / name.strip("/")
    if ".." in folder.parts or not folder.is_dir():
        raise RequestError(f"{path} holds no array {name!r}; leave out --array to take or list its images")
    images = _images_under(folder, _DEEPEST_IMPLICIT_GROUP)
    if not images and not is_zarr(folder):
        raise InputError(f"{folder} is a folder with no TIFF file in it, and no Zarr store; check the path")
    if not images:
        raise InputError(f"{path} is a Zarr group with no image in it")
    if len(images) > 1:
        names = sorted(str(image.relative_to(path)) for image in images)
        listed = ", ".join(names[:8] + ["..."] * (len(names) > 8))
        raise RequestError(f"{path} holds {len(images)} images; pick one with --array ({listed})")
    return next(iter(images.values()))


def ome_image_of(array: Path) -> tuple[Path, int] | None:
    """The OME-Zarr image of which `array` is a level, and which."""
    for folder in array.parents[:2]:
        if is_zarr(folder) and (pyramids := pyramids_of(open_node(folder))):
            levels = [folder / dataset["path"] for dataset in pyramids[0]["datasets"]]
            return (folder, levels.index(array)) if array in levels else None
    return None


def _images_under(folder: Path, depth: int) -> dict[Path, list[Path]]:
    if is_zarr(folder):
        return _images(folder, open_node(folder))
    children = (
        [child for child in folder.iterdir() if child.is_dir() and not child.name.startswith(".")] if depth else []
    )
    return {name: levels for child in children for name, levels in _images_under(child, depth - 1).items()}


def _images(folder: Path, node: Any) -> dict[Path, list[Path]]:
    if isinstance(node, zarr.Array):
        return {folder: [folder]}
    if pyramids := pyramids_of(node):
        return {folder: [folder / dataset["path"] for dataset in pyramids[0]["datasets"]]}
    children = children_of(folder)
    arrays = {name: child for name, child in children.items() if isinstance(child, zarr.Array)}
    helpers = {name for array in arrays.values() for name in helper_names(array)}
    found = {
        folder / name: [folder / name] for name, array in arrays.items() if array.ndim >= 2 and name not in helpers
    }
    if levels := _geo_levels(folder, node):
        if not is_zarr(levels[0]) or isinstance(first := open_node(levels[0]), zarr.Array):
            return {folder: levels}
        # Each level is a group, with an array for each variable.
        names = [image.name for image in _images(levels[0], first)]
        return {levels[0] / name: [level / name for level in levels if is_zarr(level / name)] for name in names}
    for name in children.keys() - arrays.keys():
        found.update(_images(folder / name, children[name]))
    return found


def _geo_levels(folder: Path, group: Any) -> list[Path]:
    pyramid = group.attrs.get("multiscales")
    assets = [level.get("asset") for level in pyramid.get("layout", ())] if isinstance(pyramid, dict) else []
    return [folder / asset for asset in assets if isinstance(asset, str) and Path(asset).parts and ".." not in asset]
