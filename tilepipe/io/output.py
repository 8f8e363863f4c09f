"""The life of an output folder: unfinished, finished, replaced.

An unfinished output holds a marker and no Zarr metadata, so nothing opens it as an image. The metadata is written last,
and its `tilepipe` attribute is what says "finished". A replacement is built beside the old result and then swapped in.

Each run writes its tiles into a folder of its own, and moves them into place at the end. The workers of a cluster can
outlive a run that was stopped or killed, and what they still write must not land among another run's tiles.
"""

import contextlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilepipe.errors import RequestError, RunError, first_line
from tilepipe.geometry.pixels import json_number
from tilepipe.io.layouts.layout import MASK_FOLDER
from tilepipe.io.locking import hold_lock
from tilepipe.io.opening import ZARR_METADATA, is_zarr

# Of the marker and of the `tilepipe` attribute.
FORMAT_VERSION = 1
_MARKER = "tilepipe-unfinished.json"
_RUN_PREFIX = "tilepipe-run-"
# Metadata, chunks and their folders, what file managers and GDAL leave, and our own files.
_STORE_ENTRY = re.compile(
    r"(zarr\.json|\.z(array|group|attrs|metadata))(\.part|\.aux\.xml)?|METADATA\.ome\.xml|[c\d][\d.]*|\.DS_Store"
    rf"|{_MARKER}|{_RUN_PREFIX}\w+"
)


def finished_record(path: Path) -> dict[str, Any] | None:
    """What made the output at `path`, if tilepipe finished one there."""
    attributes = _read_json(path / "zarr.json").get("attributes") or _read_json(path / ".zattrs")
    record = attributes.get("tilepipe") if isinstance(attributes, dict) else None
    return record if isinstance(record, dict) else None


def is_unfinished(path: Path) -> bool:
    return (path / _MARKER).is_file() and finished_record(path) is None


def check_output_path(output: Path, source: Path) -> None:
    if output == source:
        raise RequestError(f"the output {output} is the input itself; choose another path")
    if output.is_relative_to(source):
        raise RequestError(f"the output {output} lies inside the input {source}; choose a path outside it")
    if source.is_relative_to(output):
        raise RequestError(f"the input {source} lies inside the output {output}; choose another output path")
    if output.suffix.lower() in (".tif", ".tiff"):
        raise RequestError(f"the output is a Zarr store, not a TIFF; name it {output.with_suffix('.zarr').name}")


def nearest_folder(path: Path) -> Path:
    """The closest of the output's parents that exists; it must be a folder in which we may write."""
    parent = next(parent for parent in path.parents if os.path.exists(parent))  # noqa: PTH110  # never raises
    if not parent.is_dir():
        raise RequestError(f"cannot create {path}: {parent} is a file, not a folder")
    return parent


@dataclass(frozen=True)
class Output:
    path: Path
    job: str
    overwrite: bool

    def holds_result(self) -> bool:
        return not self.overwrite and (finished_record(self.path) or {}).get("job") == self.job

    def has_leftovers(self) -> bool:
        """Whether a run died while swapping a replacement in."""
        return self._beside("old").exists()

    def is_done(self) -> bool:
        """Whether this job's result is there already. Refuses what may not be written over. Changes nothing."""
        path = self.path
        try:
            if not path.exists() or (path.is_dir() and all(map(_is_litter, path.iterdir()))):
                return False
            if not is_unfinished(path) and not is_zarr(path):
                raise RequestError(f"{path} exists and is no Zarr store, so it is never replaced; choose another path")
            stranger = None if is_unfinished(path) or not self.overwrite else _foreign_entry(path)
            if stranger is not None:
                raise RequestError(f"{path} is not replaced, since {stranger} is no part of a Zarr store; move that")
        except OSError as error:
            raise RequestError(f"cannot use {path} as the output: {first_line(error)}") from error
        if self.overwrite:
            return False
        if is_unfinished(path):
            # A marker that names no job was cut off before any tile was written.
            if _read_json(path / _MARKER).get("job", self.job) == self.job:
                return False
            raise RequestError(f"{path} is the unfinished output of another job; add --overwrite to replace it")
        if self.holds_result():
            return True
        what = "a Zarr store" if finished_record(path) is None else "the result of another input or other steps"
        raise RequestError(f"{path} already holds {what}; add --overwrite to replace it")

    @contextlib.contextmanager
    def claim(self) -> Iterator[Path | None]:
        """Hold the output, and give the folder for the tiles; or None, if the job turns out to be done."""
        with contextlib.ExitStack() as stack:
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(hold_lock(self._beside("lock"), self.path))
                self._complete_swap()
                folder = None if self.is_done() else self._begin()
            except OSError as error:
                raise RequestError(f"cannot write {self.path} or beside it: {first_line(error)}") from error
            try:
                yield folder
            except BaseException:
                # With no tile stored there is nothing to keep, and a corrected command should not need --overwrite.
                with contextlib.suppress(OSError):
                    if folder is not None and not any(folder.iterdir()):
                        folder.rmdir()
                        (folder.parent / _MARKER).unlink()
                        folder.parent.rmdir()
                raise

    def finish(self, tiles: Path, describe: Callable[[Path], Mapping[str, Mapping[str, Any]]]) -> None:
        """`describe` may add small arrays to the folder of the tiles, and gives all other metadata by path."""
        folder = tiles.parent
        try:
            documents = describe(tiles)
            for name in (name for name in documents if "/" in name):
                _write_json(tiles / name, documents[name])
            entries = list(tiles.iterdir())
            placed = [entry.name for entry in entries]
            _write_json(folder / _MARKER, {"format": FORMAT_VERSION, "job": self.job, "placed": placed})
            for entry in entries:
                entry.rename(folder / entry.name)
            tiles.rmdir()
            _sync(folder)
            for stray in ZARR_METADATA:
                (folder / stray).unlink(missing_ok=True)  # a careless look during the run leaves an empty group
            # In v2 the attributes are a file of their own, and come last.
            for name in sorted((name for name in documents if "/" not in name), key=lambda name: name == ".zattrs"):
                _write_json(folder / name, documents[name])
            (folder / _MARKER).unlink()
            if folder != self.path:
                self.path.rename(self._beside("old"))
                self._complete_swap()
            _sync(self.path.parent)
        except OSError as error:
            raise RunError(f"cannot finish {self.path}: {first_line(error)}") from error

    def _beside(self, purpose: str) -> Path:
        return self.path.with_name(f".{self.path.name}.tilepipe-{purpose}")

    def _complete_swap(self) -> None:
        new, old = self._beside("new"), self._beside("old")
        if old.exists() and not self.path.exists():
            (old if finished_record(new) is None else new).rename(self.path)
        if old.exists():
            shutil.rmtree(old)

    def _begin(self) -> Path:
        if self._beside("new").exists():
            shutil.rmtree(self._beside("new"))
        folder = self._beside("new") if is_zarr(self.path) and not is_unfinished(self.path) else self.path
        folder.mkdir(exist_ok=True)
        # What a run had moved into place when it died, and what a careless look has left.
        placed = {*_read_json(folder / _MARKER).get("placed", ()), *ZARR_METADATA, ".zattrs", ".zmetadata"}
        for entry in sorted(folder.iterdir(), key=Path.is_dir):
            if _is_run_folder(entry):
                shutil.rmtree(entry, ignore_errors=True)  # a late write may get in the way, and can do no harm
            elif entry.name in placed and entry.is_dir():
                shutil.rmtree(entry)
            elif entry.name in placed:
                entry.unlink()
        _write_json(folder / _MARKER, {"format": FORMAT_VERSION, "job": self.job})
        tiles = folder / f"{_RUN_PREFIX}{uuid.uuid4().hex}"
        tiles.mkdir()
        return tiles


def _is_run_folder(path: Path) -> bool:
    return path.name.startswith(_RUN_PREFIX) and path.is_dir()


def _is_litter(path: Path) -> bool:
    return _is_run_folder(path) or path.name == f"{_MARKER}.part"


def _foreign_entry(store: Path) -> Path | None:
    """Opening any folder with zarr-python makes it a group, so metadata alone does not show that it is only a store."""
    is_group = (store / ".zgroup").is_file() or _read_json(store / "zarr.json").get("node_type") == "group"
    for entry in store.iterdir():
        if is_group and entry.is_dir() and not entry.is_symlink():
            stranger = _foreign_entry(entry) if is_zarr(entry) or entry.name == "OME" else entry
            if stranger is not None:
                return stranger
        elif not _STORE_ENTRY.fullmatch(entry.name) and not (entry.name == MASK_FOLDER and is_zarr(entry)):
            return entry
        elif entry.is_dir() and not _is_run_folder(entry):
            # A folder of the user's may have a name like that of a folder of chunks.
            strangers = (
                path for path in entry.rglob("*") if not _STORE_ENTRY.fullmatch(path.name.removesuffix(".__lock"))
            )
            if (stranger := next(strangers, None)) is not None:
                return stranger
    return None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Atomically and durably."""
    path.parent.mkdir(parents=True, exist_ok=True)
    part = path.with_name(f"{path.name}.part")
    with part.open("w", encoding="ascii") as file:
        json.dump(without_nan(content), file, indent=2, allow_nan=False)
        file.flush()
        os.fsync(file.fileno())
    part.replace(path)
    _sync(path.parent)


def without_nan(content: Any) -> Any:
    """An input's attributes may hold the NaN that Python's JSON allows and no other does."""
    if isinstance(content, Mapping):
        return {key: without_nan(value) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return list(map(without_nan, content))
    return json_number(content) if isinstance(content, float) else content


def sync_tree(top: Path) -> None:
    for path in top, *top.rglob("*"):
        _sync(path)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        # Some network file systems cannot sync a folder.
        with contextlib.suppress(OSError):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
