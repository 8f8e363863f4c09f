"""Opens the arrays and groups of a store, and finds those beside one another."""

import json
from pathlib import Path
from typing import Any

import zarr

from tilepipe.io.opening import is_zarr

_PLAIN_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}


def open_node(folder: Path) -> Any:
    if (mended := mended_metadata(folder)) is not None:
        return zarr.Array.from_dict(zarr.storage.StorePath(zarr.storage.LocalStore(folder, read_only=True)), mended)
    return zarr.open(folder, mode="r")


def mended_metadata(folder: Path) -> dict[str, Any] | None:
    """GDAL writes a null fill value for no nodata, and up to 3.10 no codecs for plain bytes. v3 allows neither."""
    stored = _v3_metadata(folder)
    if stored.get("node_type") != "array" or (stored.get("fill_value") is not None and stored.get("codecs")):
        return None
    fill, codecs = stored.get("fill_value"), stored.get("codecs") or [_PLAIN_BYTES]
    if fill is None:
        fill = False if stored["data_type"] == "bool" else 0
    return {**stored, "codecs": codecs, "fill_value": fill}


def stated_fill_value(folder: Path, array: Any) -> Any:
    return None if _v3_metadata(folder).get("fill_value", 0) is None else array.fill_value


def _v3_metadata(folder: Path) -> Any:
    return json.loads(path.read_bytes()) if (path := folder / "zarr.json").is_file() else {}


def children_of(folder: Path) -> dict[str, Any]:
    return {child.name: open_node(child) for child in sorted(folder.iterdir()) if child.is_dir() and is_zarr(child)}


def sibling(folder: Path, name: str | None) -> Any:
    """The array of that name in the same group, if there is one."""
    if (
        not name
        or "/" in name
        or name.startswith(".")
        or not (is_zarr(folder.parent) and is_zarr(folder.parent / name))
    ):
        return None
    node = open_node(folder.parent / name)
    return node if isinstance(node, zarr.Array) else None


def group_attributes(folder: Path) -> dict[str, Any]:
    """Those of the group that holds `folder`."""
    return open_node(folder.parent).attrs.asdict() if is_zarr(folder.parent) else {}  # type: ignore[no-any-return]


def dimension_names(array: Any) -> tuple[str | None, ...]:
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    if not isinstance(names, list | tuple) or len(names) != array.ndim:
        return (None,) * array.ndim  # type: ignore[no-any-return]
    return tuple(name if isinstance(name, str) else None for name in names)
