"""A Zarr store as an output.

The `tilepipe` attribute in the root's metadata is what says "finished". A replacement is built beside the old result,
and then swapped in.
"""

import shutil
from pathlib import Path
from typing import Any

from tilepipe.checkpoint import run_folder
from tilepipe.checkpoint.collection import finished_collection
from tilepipe.checkpoint.journal import Journal
from tilepipe.checkpoint.manifest import manifest_document
from tilepipe.checkpoint.record import Record, finished_record
from tilepipe.checkpoint.run_folder import CHECKPOINT, TileGrid, is_unfinished
from tilepipe.checkpoint.store_entries import is_run_folder
from tilepipe.errors import RequestError
from tilepipe.formats.layouts.documents import describe_output
from tilepipe.formats.sinks.additions import refuse_additions
from tilepipe.formats.sinks.sink import Result, Sink, examining
from tilepipe.storage.atomic_files import sync
from tilepipe.storage.paths import beside, is_zarr
from tilepipe.storage.urls import Location, Url


class ZarrSink(Sink):
    def is_done(self, *, asks_lock: bool = False) -> bool:
        path = self.path
        with examining(path):
            if isinstance(path, Url) and not path.exists():
                self._check_unfinished(run_folder.read_checkpoint(self._building), asks_lock)
                return False
            if isinstance(path, Path) and (
                not path.exists() or (path.is_dir() and all(map(_is_leftover, path.iterdir())))
            ):
                return False
            if is_unfinished(path):
                self._check_unfinished(run_folder.read_checkpoint(path), asks_lock)
                return False
            if not is_zarr(path):
                raise RequestError(f"{path} exists and is no Zarr store, so it is never replaced; choose another path")
            if self.is_result(finished_record(path), "several images" if finished_collection(path) else "a Zarr store"):
                return True
            refuse_additions(path)
            return False


class DiskZarrSink(ZarrSink):
    path: Path

    def has_leftovers(self) -> bool:
        with examining(self.path):
            is_untidy = finished_record(self.path) is not None and run_folder.has_leftovers(self.path)
            return (
                is_untidy
                or any(beside(self.path, each).exists() for each in ("old", "trash"))
                or self._has_replacement()
            )

    def finish(self, journal: Journal, result: Result) -> None:
        folder, record = journal.folder, result.record
        assert isinstance(folder, Path)
        documents = describe_output(result.layout, result.metadata, record, folder, folder)
        run_folder.finish(
            folder, documents | manifest_document(record, result.levels, documents, folder, result.recipe)
        )
        if folder.parent != self.path:
            swap_in(self._new, self.path)
        sync(self.path.parent)

    @staticmethod
    def _records(path: Location) -> tuple[dict[str, Any] | None, list[dict[str, Any]]]:
        new, finished = beside(path, "new"), finished_record(path) or finished_record(beside(path, "old"))
        begun = [finished_record(new) or run_folder.read_checkpoint(new)]
        return finished, begun + ([run_folder.read_checkpoint(path)] if is_unfinished(path) else [])

    @property
    def _new(self) -> Path:
        return beside(self.path, "new")

    @property
    def _building(self) -> Path:
        return self._new if is_zarr(self.path) and not is_unfinished(self.path) else self.path

    def _has_replacement(self) -> bool:
        return (self.overwrite or self.update) and (finished_record(self._new) or {}).get("job") == self.job

    def _recover(self) -> bool:
        if not self.has_leftovers():
            return False
        end_swap(self.path)
        if self._has_replacement() and self._building == self._new and not self.is_done():
            swap_in(self._new, self.path)
        if (made_by := finished_record(self.path)) is not None:
            run_folder.tidy(self.path)
        return made_by is not None and made_by.get("job") == self.job

    def _journal(self, record: Record, grid: TileGrid, tiles: int) -> Journal:
        if self._new.exists() and (self._building != self._new or not is_unfinished(self._new)):
            _delete(self._new, self.path)
        return run_folder.begin(self._building, record, grid, tiles)


def swap_in(new: Path, path: Path) -> None:
    refuse_additions(path)  # again, since the building may have taken hours
    path.rename(beside(path, "old"))
    new.rename(path)
    sync(path.parent)
    _delete(beside(path, "old"), path)


def end_swap(path: Path) -> None:
    """After a run that died in one. Unless the new store is in place or is an image's, the old one comes back."""
    old, new, trash = (beside(path, purpose) for purpose in ("old", "new", "trash"))
    if trash.exists():
        shutil.rmtree(trash)
    if old.exists() and not path.exists():
        (old if finished_record(new) is None else new).rename(path)
    if old.exists():
        _delete(old, path)


def _delete(store: Path, path: Path) -> None:
    """Under another name, so that half of it is never taken for a whole result."""
    shutil.rmtree(store.rename(beside(path, "trash")))


def _is_leftover(path: Location) -> bool:
    return is_run_folder(path) or path.name == f"{CHECKPOINT}.part"
