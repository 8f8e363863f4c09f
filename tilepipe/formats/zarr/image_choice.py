"""Finds the image of a Zarr store that the user means."""

from tilepipe.errors import InputError, RequestError
from tilepipe.formats.zarr.archive import archive_of, folders_in, is_folder
from tilepipe.formats.zarr.conventions import helper_names
from tilepipe.formats.zarr.geozarr import layout_of
from tilepipe.formats.zarr.nodes import Node, is_node, open_node
from tilepipe.formats.zarr.ome import ome_attributes, pyramids_of
from tilepipe.geometry.regions import format_list
from tilepipe.storage.paths import relative
from tilepipe.storage.urls import Location

# Some writers leave out the metadata of the groups above an array.
_DEEPEST_IMPLICIT_GROUP = 2


def store_root(path: Location) -> Location:
    """A zip file may hold the store's folder, or what is in it."""
    if path.is_file() and not archive_of(path):
        raise InputError(f"{path} is a zip file that is damaged or cut short; copy it again")
    while archive_of(path) and not is_node(path) and len(inner := _visible_folders(path)) == 1:
        path = inner[0]
    return path


def choose_levels(path: Location, series: int | None, name: str | None) -> list[Location]:
    """The folders of the image's arrays, from the finest."""
    if series is not None:
        if name is not None or not is_node(path) or "bioformats2raw.layout" not in ome_attributes(open_node(path)):
            raise RequestError(f"--series picks an image of a TIFF file, but {path} is a Zarr store; use --array")
        name = str(series)
    folder = path if name is None else path / name.strip("/")
    if ".." in folder.parts or "\0" in str(folder) or not is_folder(folder):
        raise RequestError(f"{path} holds no array {name!r}; leave out --array to take or list its images")
    images = _images_under(folder, _DEEPEST_IMPLICIT_GROUP)
    if not images and not is_node(folder):
        if archive := archive_of(folder):
            raise InputError(
                f"{archive.path} is a zip file with no Zarr store in it; unpack it, and give the TIFF file"
            )
        raise InputError(f"{folder} is a folder with no TIFF file in it, and no Zarr store; check the path")
    if not images:
        raise InputError(f"{path} is a Zarr group with no image in it")
    if len(images) > 1:
        listed = format_list(sorted(str(relative(image, path)) for image in images), 8)
        raise RequestError(f"{path} holds {len(images)} images; pick one with --array ({listed})")
    return next(iter(images.values()))


def image_names(root: Location) -> list[str]:
    """As `--array` takes them, with the numbered ones in their order."""
    names = ("/".join(relative(image, root).parts) for image in _images_under(root, _DEEPEST_IMPLICIT_GROUP))
    return sorted(names, key=lambda name: (len(name) * name.isdecimal(), name))


def ome_image_of(array: Location) -> tuple[Node, int] | None:
    """The OME-Zarr image of which `array` is a level, and which."""
    for image in map(open_node, filter(is_node, array.parents[:2])):
        if levels := _ome_levels(image):
            return (image, levels.index(array)) if array in levels else None
    return None


def _visible_folders(folder: Location) -> list[Location]:
    return [child for child in folders_in(folder) if not child.name.startswith((".", "__MACOSX"))]


def _ome_levels(node: Node) -> list[Location]:
    return [node.folder / dataset["path"] for pyramid in pyramids_of(node)[:1] for dataset in pyramid["datasets"]]


def _images_under(folder: Location, depth: int) -> dict[Location, list[Location]]:
    if is_node(folder):
        return _images(open_node(folder))
    children = _visible_folders(folder) if depth else []
    return {name: levels for child in children for name, levels in _images_under(child, depth - 1).items()}


def _images(node: Node) -> dict[Location, list[Location]]:
    folder = node.folder
    if node.is_array:
        return {folder: [folder]}
    if levels := _ome_levels(node):
        return {folder: levels}
    if levels := list(layout_of(node)):
        if not is_node(levels[0]) or (first := open_node(levels[0])).is_array:
            return {folder: levels}
        # Each level is a group, with an array for each variable.
        names = [image.name for image in _images(first)]
        return {levels[0] / name: [level / name for level in levels if is_node(level / name)] for name in names}
    children = node.children()
    arrays = {name: child for name, child in children.items() if child.is_array}
    helpers = {name for array in arrays.values() for name in helper_names(array)}
    found = {
        array.folder: [array.folder] for name, array in arrays.items() if len(array.shape) >= 2 and name not in helpers
    }
    for name in children.keys() - arrays.keys():
        found.update(_images(children[name]))
    return found
