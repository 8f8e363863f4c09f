"""What belongs in a Zarr store, and in an output of ours. One that holds anything else is never replaced."""

import contextlib
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any
from xml.etree import ElementTree

from tilepipe.checkpoint import collection
from tilepipe.checkpoint.folders import MASK_FOLDER, joined, level_path
from tilepipe.checkpoint.manifest import MANIFEST, read_manifest
from tilepipe.checkpoint.record import Record, is_whole, root_attributes
from tilepipe.geometry.regions import ceil_div
from tilepipe.storage.atomic_files import read_json
from tilepipe.storage.paths import is_zarr, scan
from tilepipe.storage.urls import ZARR_METADATA, Location

RUN_PREFIX = "tilepipe-run-"
# Metadata, and what file managers and GDAL leave on looking at a store.
_METADATA = re.compile(
    r"(zarr\.json|\.z(array|group|attrs|metadata)|tilepipe-(unfinished|manifest)\.json)(\.part|\.aux\.xml)?"
    r"|pam\.aux\.xml|\.DS_Store|\._.*|Thumbs\.db"
)
# A write that was killed leaves a chunk's name with one of these.
_TEMPORARY = re.compile(r"(\.[0-9a-f]{16,32})?\.(__lock|partial)$")
_OF_GROUPS = {"ome", "plate", "well", "labels", "bioformats2raw.layout", collection.ATTRIBUTE}
_CLASSES = ("CategoryNames", "GDALRasterAttributeTable")

Outlines = Mapping[str, Any]


def is_run_folder(path: Location) -> bool:
    return path.name.startswith(RUN_PREFIX) and path.is_dir()


def could_belong(key: str) -> bool:
    """To some store or other, by its name alone."""
    name = _TEMPORARY.sub("", key.rpartition("/")[2])
    is_hidden = re.search(r"(^|/)(\.[^/]+\.tilepipe-|tilepipe-run-)", key)
    return bool(is_hidden or _METADATA.fullmatch(name) or re.fullmatch(r"(c|\d+)(\.\d+)*|METADATA\.ome\.xml", name))


def first_addition_around(store: Location, images: Collection[str]) -> str | None:
    """To the groups that hold these images, which are not looked into."""
    groups = {"/".join(name.split("/")[:depth]) for name in images for depth in range(name.count("/") + 1)}
    for group in sorted(groups):
        for entry in _entries(store / group) if (store / group).is_dir() else ():
            name = joined(group, entry.name)
            if not (name in groups or name in images or name == "OME" or _is_spare(entry)):
                return f"{entry} was added to it"
        for key in root_attributes(store / group).keys() - _OF_GROUPS:
            return f"the attribute {key!r} was added in {store / group}"
    return None


def first_addition(store: Location, record: Record | None, skipped: Collection[Location] = ()) -> str | None:
    """In words. Without a record or a manifest the store is another program's, and any array or group belongs."""
    if record is not None and is_whole(record):
        manifest = read_manifest(store, record)
        outlines = manifest.content["files"] if manifest else {}
    else:
        # xarray drops the root's attributes when it appends an array.
        listed = (read_json(store / folder / MANIFEST).get("files") for folder in ("", "0", "data"))
        record, outlines = None, next((each for each in listed if isinstance(each, dict)), {})
    described = (name.rpartition("/") for name in outlines)
    ours = {node for node, _, file in described if file in ZARR_METADATA}
    nodes = ours or (_nodes_by_record(store, record) if record else None)
    return next(_additions(store, "", nodes, outlines, skipped), None) or next(_added_attributes(store, outlines), None)


def _entries(folder: Location) -> list[Location]:
    return [folder / name for name in sorted(each.name for each in scan(folder))]


def _is_spare(entry: Location) -> bool:
    return bool(_METADATA.fullmatch(entry.name) or re.fullmatch(r"\..+\.tilepipe-[a-z]+", entry.name))


def _additions(
    store: Location, node: str, nodes: set[str] | None, outlines: Outlines, skipped: Collection[Location]
) -> Iterator[str]:
    """Opening any folder with zarr-python makes it a group, so metadata alone does not show that it is only a store."""
    counts = _chunk_counts(store, node, outlines)
    for entry in _entries(store / node):
        name = joined(node, entry.name)
        if entry in skipped or is_run_folder(entry) or (_METADATA.fullmatch(entry.name) and not entry.is_dir()):
            continue
        is_folder = entry.is_dir() and not entry.is_symlink()
        if is_folder and (name in nodes if nodes is not None else is_zarr(entry) or name == "OME"):
            yield from _additions(store, name, nodes, outlines, skipped)
        elif is_folder and is_zarr(entry):
            yield f"{entry} was added to it"
        elif counts is not None:
            yield from (f"{path} is no part of a Zarr store" for path in _not_chunks(entry, entry.name, counts))
        elif nodes is not None or name != "OME/METADATA.ome.xml":
            yield f"{entry} is no part of a Zarr store"


def _not_chunks(path: Location, key: str, counts: tuple[int, ...]) -> Iterator[Location]:
    parts = re.split(r"[./]", _TEMPORARY.sub("", key))
    indices = parts[1:] if parts[0] == "c" else parts
    counts = counts or (1,) * len(indices[:1])  # a scalar is at 0 in v2
    is_inside = len(indices) <= len(counts) and all(
        re.fullmatch("0|[1-9][0-9]*", index) and int(index) < count
        for index, count in zip(indices, counts, strict=False)
    )
    if path.is_dir() and not path.is_symlink() and (is_inside or any(path.iterdir())):
        for entry in path.iterdir():
            yield from _not_chunks(entry, f"{key}/{entry.name}", counts)
    elif not (is_inside and len(indices) == len(counts)) and not _METADATA.fullmatch(path.name):
        yield path


def _chunk_counts(store: Location, node: str, outlines: Outlines) -> tuple[int, ...] | None:
    """Along each axis; None for a group."""
    for name in joined(node, "zarr.json"), joined(node, ".zarray"):
        described = outlines.get(name) or read_json(store / name)
        try:
            chunk = (
                described["chunks"]
                if "chunks" in described
                else described["chunk_grid"]["configuration"]["chunk_shape"]
            )
            return tuple(map(ceil_div, described["shape"], chunk))
        except (KeyError, TypeError, ZeroDivisionError):
            continue
    return None


def _nodes_by_record(store: Location, record: Record) -> set[str]:
    """For an output that has lost its manifest."""
    nodes = set()
    for level in range(record["storage"]["levels"]):
        array = level_path(record["layout"], level)
        group = array.rpartition("/")[0]
        nodes |= {group, array, joined(array, MASK_FOLDER)}
        if record["layout"] == "geo":
            described = read_json(store / array / "zarr.json")
            attributes = described.get("attributes") or read_json(store / array / ".zattrs")
            axes = described.get("dimension_names") or attributes.get("_ARRAY_DIMENSIONS") or ()
            nodes |= {joined(group, name) for name in (*axes, *str(attributes.get("coordinates", "")).split())}
    return nodes


def _added_attributes(store: Location, outlines: Outlines) -> Iterator[str]:
    for name, outline in outlines.items():
        if isinstance(outline, dict) and name.endswith((".zattrs", "zarr.json")):
            found = read_json(store / name)
            if name.endswith("zarr.json"):
                found, outline = found.get("attributes") or {}, outline.get("attributes") or {}
            added = [key for key in found if key not in outline]
            if "ome" in outline and isinstance(found.get("ome"), dict):
                ours = ["version", "multiscales", "omero"] + ["image-label"] * ("labels" in _image(store / "0"))
                added += [key for key in found["ome"] if key not in ours]
            yield from (f"the attribute {key!r} was added in {store / name}" for key in added)
        if name.endswith((".zarray", "zarr.json")) and (sidecar := store / f"{name}.aux.xml").is_file():
            yield from (f"{text!r} was added in {sidecar}" for text in _added_by_gdal(sidecar))


def _added_by_gdal(sidecar: Location) -> Iterator[str]:
    """The descriptions, items, classes and colour maps that are not ours. Statistics are no addition."""
    image = _image(sidecar.parent)
    names = ["".join(filter(str.isprintable, each.get("name") or "")).strip() for each in image.get("channels", ())]
    with contextlib.suppress(ElementTree.ParseError):
        for node in ElementTree.fromstring(sidecar.read_bytes()).iter():
            if node.tag == "Description" and (text := (node.text or "").strip()) and text not in names:
                yield text
            elif node.tag == "Metadata" and not node.get("domain"):
                yield from (key for item in node if not (key := item.get("key", "")).startswith("STATISTICS_"))
            elif node.tag in _CLASSES or (node.tag == "ColorTable" and "palette" not in image):
                yield node.tag


def _image(folder: Location) -> Mapping[str, Any]:
    """What tilepipe said of the array there."""
    attributes = read_json(folder / "zarr.json").get("attributes") or read_json(folder / ".zattrs")
    return found if isinstance(found := attributes.get("tilepipe_image"), dict) else {}
