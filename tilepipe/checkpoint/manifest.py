"""What a finished output should hold, and how to compute it again."""

import os
from collections.abc import Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from tilepipe.checkpoint.folders import DRAFT_FOLDER, Documents, joined, level_path
from tilepipe.checkpoint.record import Record, refuse_newer
from tilepipe.checkpoint.tiff_tag import read_tag
from tilepipe.geometry.regions import Grid, Shape
from tilepipe.storage.atomic_files import read_json
from tilepipe.storage.urls import Location

# It lies in the folder of the finest level, since zarr-python warns of any stray file in a group.
MANIFEST = "tilepipe-manifest.json"
FORMAT_VERSION = 1


class Manifest(NamedTuple):
    path: Location
    content: dict[str, Any]
    grids: list[Grid]
    series: int | None = None  # in a TIFF of several images

    def chunk_of(self, level: int) -> Shape:
        """As the outline of the level's metadata has it. In a shard, it is the inner one."""
        if "chunk" in self.content["levels"][level]:  # of a TIFF
            return tuple(self.content["levels"][level]["chunk"])
        files, array = self.content["files"], self.content["levels"][level]["arrays"][0]
        if (described := files.get(joined(array, "zarr.json"))) is None:
            return tuple(files[joined(array, ".zarray")]["chunks"])
        first = described["codecs"][0]
        return tuple(
            (first if first["name"] == "sharding_indexed" else described["chunk_grid"])["configuration"]["chunk_shape"]
        )


def read_manifest(output: Location, record: Record, series: int | None = None) -> Manifest | None:
    """None if it is gone or damaged."""
    try:
        path = output if output.is_file() else output / level_path(record["layout"], 0) / MANIFEST
        if path != output:
            content = read_json(path)
        else:
            content = deepcopy((read_tag(path) if series is None else read_tag(path)["images"][series])["manifest"])
        refuse_newer(content, output, FORMAT_VERSION)
        grids = [Grid(tuple(level["shape"]), tuple(level["cell"])) for level in content["levels"]]
        names = [*content["files"], *(name for level in content["levels"] for name in level["arrays"])]
        is_whole = (
            content["job"] == record["job"]
            and len(grids) == record["storage"]["levels"]
            and [len(level["checksums"]) for level in content["levels"]] == list(map(len, grids))
            and not any(Path(name).is_absolute() or ".." in Path(name).parts for name in names)
        )
        manifest = Manifest(path, content, grids, series)
        return manifest if is_whole and all(map(manifest.chunk_of, range(1, len(grids)))) else None
    except (LookupError, TypeError, AttributeError, ZeroDivisionError):
        return None


def manifest_document(
    record: Record, levels: Sequence[Mapping[str, Any]], documents: Documents, folder: Path, recipe: Mapping[str, Any]
) -> Documents:
    """`folder` holds the pixels and the coordinates."""
    arrays = [level["arrays"][0] for level in levels]
    files = {name: outline_of(name, each) for name, each in documents.items()}
    files |= _geo_files(arrays, folder) if record["layout"] == "geo" else {}
    return {joined(arrays[0], MANIFEST): manifest_content(record, levels, dict(sorted(files.items())), recipe)}


def manifest_content(
    record: Record, levels: Sequence[Mapping[str, Any]], files: Mapping[str, Any], recipe: Mapping[str, Any]
) -> dict[str, Any]:
    return {"format": FORMAT_VERSION, "job": record["job"], "recipe": recipe, "files": files, "levels": levels}


def file_checksum(path: Location) -> str:
    return xxhash.xxh3_64_hexdigest(path.read_bytes())


def outline_of(name: str, document: Mapping[str, Any]) -> dict[str, Any]:
    """What must stay of a file of metadata. People may edit attributes, so of those it is just the names."""
    if name.endswith(".zattrs"):
        return dict.fromkeys(document)
    return {key: dict.fromkeys(each) if key in ("attributes", "metadata") else each for key, each in document.items()}


def has_outline(found: Any, outline: Any) -> bool:
    """Null stands for anything, and keys may have been added."""
    if isinstance(outline, dict):
        return isinstance(found, dict) and all(
            key in found and has_outline(found[key], outline[key]) for key in outline
        )
    if isinstance(outline, list):
        return isinstance(found, list) and len(found) == len(outline) and all(map(has_outline, found, outline))
    return outline is None or bool(found == outline)


def _described(path: Path) -> Any:
    if path.name.endswith(".aux.xml"):
        return None  # GDAL adds its statistics
    return outline_of(path.name, read_json(path)) if path.name.startswith((".z", "zarr.json")) else file_checksum(path)


def _geo_files(arrays: Sequence[str], folder: Path) -> dict[str, Any]:
    images, paths = {folder / name for name in (DRAFT_FOLDER, *arrays)}, list[Path]()
    for parent, folders, names in os.walk(folder):
        is_image = Path(parent) in images
        if is_image:
            folders.clear()
        if Path(parent) != folder:
            paths += [Path(parent, name) for name in names if not is_image or name.endswith(".aux.xml")]
    return {str(path.relative_to(folder)): _described(path) for path in paths}
