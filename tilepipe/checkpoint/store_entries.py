"""What belongs in a Zarr store, and in an output of ours. One that holds anything else is never replaced."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tilepipe.checkpoint.folders import MASK_FOLDER, joined, level_path
from tilepipe.checkpoint.manifest import read_manifest
from tilepipe.checkpoint.record import Record, is_whole
from tilepipe.geometry.regions import ceil_div
from tilepipe.storage.atomic_files import read_json
from tilepipe.storage.paths import ZARR_METADATA, is_zarr

RUN_PREFIX = "tilepipe-run-"
# Metadata, and what file managers and GDAL leave on looking at a store.
_METADATA = re.compile(
    r"(zarr\.json|\.z(array|group|attrs|metadata)|tilepipe-(unfinished|manifest)\.json)(\.part|\.aux\.xml)?"
    r"|pam\.aux\.xml|\.DS_Store|\._.*|Thumbs\.db"
)
# A write that was killed leaves a chunk's name with one of these.
_TEMPORARY = re.compile(r"(\.[0-9a-f]{16,32})?\.(__lock|partial)$")

Outlines = Mapping[str, Any]


def is_run_folder(path: Path) -> bool:
    return path.name.startswith(RUN_PREFIX) and path.is_dir()


def first_addition(store: Path, record: Record | None) -> str | None:
    """In words. `record` is None for a store that tilepipe did not write, to which any array or group belongs."""
    nodes, outlines = None, dict[str, Any]()
    if record is not None and is_whole(record):
        manifest = read_manifest(store, record)
        outlines = manifest.content["files"] if manifest else {}
        described = (name.rpartition("/") for name in outlines)
        nodes = {node for node, _, file in described if file in ZARR_METADATA} or _nodes_by_record(store, record)
    return next(_additions(store, "", nodes, outlines), None) or next(_added_attributes(store, outlines), None)


def _additions(store: Path, node: str, nodes: set[str] | None, outlines: Outlines) -> Iterator[str]:
    """Opening any folder with zarr-python makes it a group, so metadata alone does not show that it is only a store."""
    counts = _chunk_counts(store, node, outlines)
    for entry in sorted((store / node).iterdir()):
        name = joined(node, entry.name)
        if is_run_folder(entry) or (_METADATA.fullmatch(entry.name) and not entry.is_dir()):
            continue
        is_folder = entry.is_dir() and not entry.is_symlink()
        if is_folder and (name in nodes if nodes is not None else is_zarr(entry) or name == "OME"):
            yield from _additions(store, name, nodes, outlines)
        elif is_folder and is_zarr(entry):
            yield f"{entry} was added to it"
        elif counts is not None:
            yield from (f"{path} is no part of a Zarr store" for path in _not_chunks(entry, entry.name, counts))
        elif nodes is not None or name != "OME/METADATA.ome.xml":
            yield f"{entry} is no part of a Zarr store"


def _not_chunks(path: Path, key: str, counts: tuple[int, ...]) -> Iterator[Path]:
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


def _chunk_counts(store: Path, node: str, outlines: Outlines) -> tuple[int, ...] | None:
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


def _nodes_by_record(store: Path, record: Record) -> set[str]:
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


def _added_attributes(store: Path, outlines: Outlines) -> Iterator[str]:
    for name, outline in outlines.items():
        if isinstance(outline, dict) and name.endswith((".zattrs", "zarr.json")):
            found = read_json(store / name)
            if name.endswith("zarr.json"):
                found, outline = found.get("attributes") or {}, outline.get("attributes") or {}
            yield from (f"the attribute {key!r} was added in {store / name}" for key in found if key not in outline)
