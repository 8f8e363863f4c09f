"""What an output of several images says of itself. Each image has a record and a manifest of its own."""

from typing import Any

from tilepipe.checkpoint.record import finished_record, refuse_newer, root_attributes
from tilepipe.checkpoint.tiff_tag import read_tag
from tilepipe.storage.urls import Location

ATTRIBUTE, FORMAT_VERSION = "tilepipe_collection", 1


def finished_collection(path: Location) -> dict[str, Any] | None:
    """It has the `input`'s path, and in `images` the path of each in a Zarr store."""
    found = root_attributes(path).get(ATTRIBUTE)
    if not isinstance(found, dict):
        return None
    refuse_newer(found, path, FORMAT_VERSION)
    names = found.get("images")
    is_whole = isinstance(names, list) and all(isinstance(each, str) and _is_inner(each) for each in names)
    return found if is_whole and isinstance(found.get("input"), dict) else None


def member_records(path: Location) -> dict[str, dict[str, Any] | None]:
    """By the images' paths; None for one that is lost."""
    names = (finished_collection(path) or {}).get("images", [])
    if path.is_file():
        records = [each.get("tilepipe") for each in read_tag(path).get("images", ())]
        return dict.fromkeys(names) | dict(zip(names, records, strict=False))
    return {name: finished_record(path / name) for name in names}


def _is_inner(name: str) -> bool:
    return not any(part in ("", ".", "..") for part in name.split("/"))
