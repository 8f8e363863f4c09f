"""The folder in which an output is built, and how it becomes a Zarr store. A TIFF is joined from its tiles instead.

    tilepipe-unfinished.json    the checkpoint: the record, the options as they were given, and the grid
    tilepipe-run-*/             the journal and the tiles, but no metadata, so nothing opens as an image

The workers of a cluster can outlive a run that was stopped or killed. The next run therefore gives the run folder a new
name, and what they still write goes astray. At the end the tiles move up, and the root's metadata is written last.
"""

import contextlib
import json
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from tilepipe.checkpoint.folders import DRAFT_FOLDER, Documents
from tilepipe.checkpoint.journal import JOURNAL, Journal
from tilepipe.checkpoint.manifest import MANIFEST
from tilepipe.checkpoint.record import finished_record, refuse_newer
from tilepipe.checkpoint.store_entries import RUN_PREFIX, is_run_folder
from tilepipe.errors import StoreError
from tilepipe.geometry.regions import Shape
from tilepipe.storage.atomic_files import read_json, remove_tree, sync, write_json
from tilepipe.storage.paths import beside, is_named_tiff
from tilepipe.storage.urls import ZARR_METADATA, AnyLocation, Location, Url

CHECKPOINT = "tilepipe-unfinished.json"
_ROOT_FILES = (*ZARR_METADATA, ".zattrs", ".zmetadata", MANIFEST)


class TileGrid(NamedTuple):
    """Along the input's axes."""

    tile: Shape
    chunk: Shape
    # Along the output's: the tile and the chunk of each level of the pyramid that is written with the finest.
    lower: tuple[tuple[Shape, Shape], ...] = ()


class Progress(NamedTuple):
    grid: TileGrid
    tiles: int
    tiles_done: int


def is_unfinished(path: Location) -> bool:
    if isinstance(path, Url) and path.bucket.is_web:
        return False  # which has no checkpoint to show, and no metadata either
    folders = {building_folder(path), *([path] if isinstance(path, Url) else [])}
    return any((each / CHECKPOINT).is_file() for each in folders) and finished_record(path) is None


def building_folder(path: Location) -> Location:
    """Of a new output. A TIFF, or an output of several images, appears only when it is whole."""
    is_remote = isinstance(path, Url)
    if not path.name or (path.exists() and not (is_remote and (path / CHECKPOINT).is_file())):
        return path
    if (images := beside(path, "images")).exists():
        return images
    return beside(path, "new") if is_remote or is_named_tiff(path) else path


def read_checkpoint(folder: Location) -> dict[str, Any]:
    checkpoint = read_json(folder / CHECKPOINT)
    refuse_newer(checkpoint, folder)
    return checkpoint


def progress_in(folder: Location, job: str | None = None) -> Progress | None:
    """None if there is nothing to resume, or nothing of `job`."""
    checkpoint = read_checkpoint(folder)
    if (grid := grid_in(checkpoint)) is None or job not in (None, checkpoint["job"]):
        return None
    run = run_in_bucket(folder, checkpoint["job"], grid) if isinstance(folder, Url) else _resumable_run(folder)
    done = 0 if run is None else len(Journal(run, checkpoint["job"]).levels[0])
    return Progress(grid, checkpoint["tiles"], done)


def begin(folder: Path, record: Mapping[str, Any], grid: TileGrid, tiles: int) -> Journal:
    """Takes over what an earlier run of the same job left on this grid, and removes all else that a run left."""
    folder.mkdir(exist_ok=True)
    checkpoint, run = read_checkpoint(folder), new_run_folder(folder)
    is_same = checkpoint.get("job") == record["job"] and grid_in(checkpoint) == grid
    earlier = _resumable_run(folder) if is_same else None
    if earlier is not None:
        earlier.rename(run)
    # The files go first, so that no metadata outlives its tiles.
    for entry in sorted(folder.iterdir(), key=Path.is_dir):
        if entry.name.removesuffix(".part") in _ROOT_FILES:
            entry.unlink()
        elif is_run_folder(entry) and entry != run:
            remove_run(entry)
        elif entry.name in checkpoint.get("placed", ()):
            _remove(entry if earlier is None else run / entry.name)
            if earlier is not None:
                entry.rename(run / entry.name)
    write_json(folder / CHECKPOINT, {**record, **grid._asdict(), "tiles": tiles}, indent=None)
    run.mkdir(exist_ok=True)
    return Journal(run, record["job"], len(grid.lower))


def finish(run: Path, documents: Documents) -> None:
    folder = run.parent
    for name in (name for name in documents if "/" in name):
        write_json(run / name, documents[name])
    entries = [entry for entry in run.iterdir() if entry.name not in (JOURNAL, DRAFT_FOLDER)]
    placed = [entry.name for entry in entries]
    write_json(folder / CHECKPOINT, {**read_checkpoint(folder), "placed": placed}, indent=None)
    for stray in _ROOT_FILES:
        (folder / stray).unlink(missing_ok=True)  # a careless look during the run leaves an empty group
    for entry in entries:
        entry.rename(folder / entry.name)
    sync(folder)
    for name in sorted((name for name in documents if "/" not in name), key=ZARR_METADATA.__contains__):
        write_json(folder / name, documents[name])
    tidy(folder)


def has_leftovers(folder: Location) -> bool:
    """Of the building, or of a repair."""
    return (folder / CHECKPOINT).is_file() or has_runs(folder)


def has_runs(folder: Location) -> bool:
    return any(map(is_run_folder, folder.iterdir()))


def tidy(folder: Location) -> None:
    """Removes the traces of the building."""
    for run in [each for each in folder.iterdir() if is_run_folder(each)]:
        remove_run(run)
    for name in f"{CHECKPOINT}.part", CHECKPOINT:
        (folder / name).unlink(missing_ok=True)


def discard(folder: Location) -> None:
    """For a folder in which nothing has been moved into place."""
    with contextlib.suppress(OSError, StoreError):
        tidy(folder)
        if isinstance(folder, Path):
            folder.rmdir()


def run_in_bucket(folder: Url, job: str, grid: TileGrid) -> Url:
    """A bucket cannot rename it, so only runs that write the same tiles share it."""
    return folder / f"{RUN_PREFIX}{xxhash.xxh3_128_hexdigest(json.dumps([job, grid]).encode())}"


def new_run_folder(folder: AnyLocation) -> AnyLocation:
    return folder / f"{RUN_PREFIX}{uuid.uuid4().hex}"


def remove_run(run: Location) -> None:
    (run / JOURNAL).unlink(missing_ok=True)
    remove_tree(run, ignore_errors=True)  # a late write may get in the way, and can do no harm


def _resumable_run(folder: Path) -> Path | None:
    return next((run for run in folder.iterdir() if is_run_folder(run) and (run / JOURNAL).is_file()), None)


def grid_in(checkpoint: Mapping[str, Any]) -> TileGrid | None:
    if not checkpoint.keys() >= {"job", "tile", "chunk", "tiles"}:
        return None
    lower = tuple((tuple(tile), tuple(chunk)) for tile, chunk in checkpoint.get("lower", ()))
    return TileGrid(tuple(checkpoint["tile"]), tuple(checkpoint["chunk"]), lower)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
