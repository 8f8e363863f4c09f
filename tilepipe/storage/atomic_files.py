"""Small files that are either whole or not there, also after a power cut."""

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tilepipe.geometry.pixels import json_number
from tilepipe.storage.retries import retried


def read_json(path: Path) -> dict[str, Any]:
    """Empty for a file that is absent or holds no JSON object."""
    try:
        content = json.loads(retried(path.read_bytes))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def write_json(path: Path, content: Mapping[str, Any], indent: int | None = 2) -> None:
    text, part = json.dumps(without_nan(content), indent=indent, allow_nan=False), path.with_name(f"{path.name}.part")

    def write() -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with part.open("wb") as file:
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
        part.replace(path)
        sync(path.parent)

    retried(write)


def without_nan(content: Any) -> Any:
    """An input's attributes may hold the NaN that Python's JSON allows and no other does."""
    if isinstance(content, Mapping):
        return {key: without_nan(value) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return list(map(without_nan, content))
    return json_number(content) if isinstance(content, float) else content


def sync_tree(top: Path) -> None:
    for path in top, *top.rglob("*"):
        sync(path)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        # Some network file systems cannot sync a folder.
        with contextlib.suppress(OSError):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
