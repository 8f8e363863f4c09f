"""Which files belong in a Zarr store. A folder that holds any other is never replaced."""

import re
from pathlib import Path

from tilepipe.io.durable import read_json
from tilepipe.io.layouts.layout import MASK_FOLDER
from tilepipe.io.opening import is_zarr

RUN_PREFIX = "tilepipe-run-"
# Metadata, chunks and their folders, what file managers and GDAL leave, and our own files.
_STORE_ENTRY = re.compile(
    r"(zarr\.json|\.z(array|group|attrs|metadata)|tilepipe-(unfinished|manifest)\.json)(\.part|\.aux\.xml)?"
    rf"|METADATA\.ome\.xml|[c\d][\d.]*|\.DS_Store|{RUN_PREFIX}\w+"
)


def is_run_folder(path: Path) -> bool:
    return path.name.startswith(RUN_PREFIX) and path.is_dir()


def foreign_entry(store: Path) -> Path | None:
    """Opening any folder with zarr-python makes it a group, so metadata alone does not show that it is only a store."""
    is_group = (store / ".zgroup").is_file() or read_json(store / "zarr.json").get("node_type") == "group"
    for entry in store.iterdir():
        if is_run_folder(entry):
            continue
        if is_group and entry.is_dir() and not entry.is_symlink():
            stranger = foreign_entry(entry) if is_zarr(entry) or entry.name == "OME" else entry
            if stranger is not None:
                return stranger
        elif not _STORE_ENTRY.fullmatch(entry.name) and not (entry.name == MASK_FOLDER and is_zarr(entry)):
            return entry
        elif entry.is_dir():
            # A folder of the user's may have a name like that of a folder of chunks.
            strangers = (
                path for path in entry.rglob("*") if not _STORE_ENTRY.fullmatch(path.name.removesuffix(".__lock"))
            )
            if (stranger := next(strangers, None)) is not None:
                return stranger
    return None
