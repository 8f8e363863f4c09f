"""Where things lie in an output."""

from typing import Any

# Inside the folder of the array that it belongs to, where no other reader takes it for an image.
MASK_FOLDER = "mask"
DRAFT_FOLDER = "draft"

# By their paths in the store.
Documents = dict[str, dict[str, Any]]


def joined(*parts: str) -> str:
    return "/".join(filter(None, parts))


def level_path(layout: str, level: int) -> str:
    return {"array": "", "ome": str(level), "geo": f"{level}/data" if level else "data"}[layout]
