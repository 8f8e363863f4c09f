"""The arrays and groups of a store, as their files of metadata describe them, and those beside one another."""

import json
from dataclasses import dataclass
from typing import Any

from tilepipe.formats.zarr.archive import folders_in, has_file, read_file
from tilepipe.geometry.regions import Shape
from tilepipe.storage.urls import ZARR_METADATA, Location


@dataclass(frozen=True)
class Node:
    folder: Location
    document: dict[str, Any]  # zarr.json, .zarray or .zgroup
    attributes: dict[str, Any]

    @property
    def is_array(self) -> bool:
        return "shape" in self.document or self.document.get("node_type") == "array"

    @property
    def zarr_format(self) -> int:
        return int(self.document["zarr_format"])

    @property
    def shape(self) -> Shape:
        return tuple(self.document["shape"])

    @property
    def dimension_names(self) -> tuple[str | None, ...]:
        names = self.document.get("dimension_names") or self.attributes.get("_ARRAY_DIMENSIONS")
        if not isinstance(names, list) or len(names) != len(self.shape):
            return (None,) * len(self.shape)
        return tuple(name if isinstance(name, str) else None for name in names)

    @property
    def group(self) -> "Node | None":
        """The one that holds it."""
        return open_node(self.folder.parent) if is_node(self.folder.parent) else None

    def sibling(self, name: str | None) -> "Node | None":
        """The array of that name in the same group, if there is one."""
        if not name or "/" in name or "\0" in name or name.startswith("."):
            return None
        if not (is_node(self.folder.parent) and is_node(self.folder.parent / name)):
            return None
        node = open_node(self.folder.parent / name)
        return node if node.is_array else None

    def children(self) -> dict[str, "Node"]:
        return {child.name: open_node(child) for child in folders_in(self.folder) if is_node(child)}


def is_node(folder: Location) -> bool:
    return any(has_file(folder, name) for name in ZARR_METADATA)


def open_node(folder: Location) -> Node:
    for name in ZARR_METADATA:
        if (text := read_file(folder, name)) is not None:
            document = json.loads(text)
            attributes = (
                document.get("attributes") if name == "zarr.json" else json.loads(read_file(folder, ".zattrs") or "{}")
            )
            return Node(folder, document, dict(attributes or {}))
    raise ValueError(f"{folder} is no Zarr array or group")
