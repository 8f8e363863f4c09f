"""What may be done with an output path, and the replacing of what is there.

The `tilepipe` attribute in the root's metadata is what says "finished". A replacement is built beside the old result,
and then swapped in.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilepipe.checkpoint import run_folder
from tilepipe.checkpoint.folders import Documents
from tilepipe.checkpoint.journal import Journal
from tilepipe.checkpoint.record import FORMAT_VERSION, finished_record, refuse_newer
from tilepipe.checkpoint.run_folder import CHECKPOINT, Progress, TileGrid, is_unfinished
from tilepipe.checkpoint.store_entries import first_addition, is_run_folder
from tilepipe.errors import OutputBusyError, RequestError, TilepipeError
from tilepipe.formats.identity import InputIdentity
from tilepipe.storage.atomic_files import sync
from tilepipe.storage.failures import failing_as
from tilepipe.storage.locks import hold_lock
from tilepipe.storage.paths import is_zarr
from tilepipe.version import __version__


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


@contextlib.contextmanager
def held(path: Path) -> Iterator[None]:
    """Keeps other runs away from the output."""
    with contextlib.ExitStack() as stack:
        with _writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(hold_lock(_beside(path, "lock"), path))
        yield


def records_at(path: Path, *, overwrite: bool) -> list[dict[str, Any]]:
    """Of the jobs that a run might find done or go on with, the most wanted first. A checkpoint has `tiles`."""
    with _examining(path):
        new, finished = _beside(path, "new"), finished_record(path) or finished_record(_beside(path, "old"))
        begun = [finished_record(new) or run_folder.read_checkpoint(new)]
        begun += [run_folder.read_checkpoint(path)] if is_unfinished(path) else []
    records = list(filter(None, [*begun, finished] if overwrite else [finished, *begun]))
    for record in records:
        refuse_newer(record, path)
    return [record for record in records if isinstance(record.get("input"), dict) and "job" in record]


@dataclass(frozen=True)
class Output:
    """`overwrite` replaces any store. `update` replaces only what tilepipe has made of the same image."""

    path: Path
    job: str
    input: InputIdentity
    work: Mapping[str, Any]
    options: Mapping[str, Any]  # as they were given, in JSON
    overwrite: bool = False
    update: bool = False

    @property
    def record(self) -> dict[str, Any]:
        """The first call reads the input, for its digest."""
        made = {"format": FORMAT_VERSION, "version": __version__, "job": self.job}
        return {**made, "input": self.input.to_json(), **self.work}

    def is_done(self, *, asks_lock: bool = False) -> bool:
        """Whether this job's result is there already. Refuses what may not be written over. Changes nothing."""
        path = self.path
        with _examining(path):
            if not path.exists() or (path.is_dir() and all(map(_is_leftover, path.iterdir()))):
                return False
            if is_unfinished(path):
                checkpoint = run_folder.read_checkpoint(path)
                # A checkpoint that names no job is damaged, and its tiles are of no use to anyone.
                if checkpoint.get("job", self.job) == self.job or self._may_replace(checkpoint):
                    return False
                # If that job is running, waiting is the better advice.
                with held(path) if asks_lock and _beside(path, "lock").exists() else contextlib.nullcontext():
                    raise self._refusal("is the unfinished output of another job, with", checkpoint)
            if not is_zarr(path):
                raise RequestError(f"{path} exists and is no Zarr store, so it is never replaced; choose another path")
            made_by = finished_record(path)
            refuse_newer(made_by or {}, path)
            if not self.overwrite and made_by is not None and made_by.get("job") == self.job:
                return True
            if not self.overwrite and made_by is None:
                raise RequestError(f"{path} already holds a Zarr store; add --overwrite to replace it")
            if not self._may_replace(made_by or {}):
                raise self._refusal("already holds the result of", made_by or {})
            self._refuse_additions()
            return False

    def has_leftovers(self) -> bool:
        """Whether a run died after its result was whole, or a repair did."""
        with _examining(self.path):
            is_untidy = finished_record(self.path) is not None and run_folder.has_leftovers(self.path)
            return is_untidy or self._old.exists() or self._trash.exists() or self._has_replacement()

    def recover(self) -> bool:
        """Does what such a run had left to do. Gives whether that ended this very job."""
        with held(self.path), _writing(self.path):
            return self._recover()

    def drop_dead_lock(self) -> None:
        """A run may die between finishing and letting go."""
        if _beside(self.path, "lock").exists():
            with contextlib.suppress(TilepipeError), held(self.path):
                pass

    def progress(self) -> Progress | None:
        """Of an earlier run of this job, if that has stored any tile."""
        earlier = None
        with _examining(self.path), contextlib.suppress(FileNotFoundError):
            earlier = run_folder.progress_in(self._building, self.job)
        return earlier if earlier is not None and earlier.tiles_done else None

    @contextlib.contextmanager
    def claim(self, grid: TileGrid, tiles: int) -> Iterator[Journal | None]:
        """Holds the output, and gives the journal of its tiles; or None, if the job turns out to be done."""
        with held(self.path):
            with _writing(self.path):
                journal = None if self._recover() or self.is_done() else self._begin(grid, tiles)
            try:
                yield journal
            except BaseException:
                # With nothing stored there is nothing to keep, and a corrected command should not need --overwrite.
                if journal is not None and not any(journal.levels.values()):
                    run_folder.discard(journal.folder.parent)
                raise

    def finish(self, journal: Journal, documents: Documents) -> None:
        """`documents` is all the metadata, by path."""
        run_folder.finish(journal.folder, documents)
        if journal.folder.parent != self.path:
            self._swap()
        sync(self.path.parent)

    @property
    def _new(self) -> Path:
        return _beside(self.path, "new")

    @property
    def _old(self) -> Path:
        return _beside(self.path, "old")

    @property
    def _trash(self) -> Path:
        return _beside(self.path, "trash")

    @property
    def _building(self) -> Path:
        return self._new if is_zarr(self.path) and not is_unfinished(self.path) else self.path

    def _has_replacement(self) -> bool:
        return (self.overwrite or self.update) and (finished_record(self._new) or {}).get("job") == self.job

    def _recover(self) -> bool:
        if not self.has_leftovers():
            return False
        if self._trash.exists():
            shutil.rmtree(self._trash)
        if self._old.exists() and not self.path.exists():
            (self._old if finished_record(self._new) is None else self._new).rename(self.path)
        if self._old.exists():
            self._delete(self._old)
        if self._has_replacement() and self._building == self._new and not self.is_done():
            self._swap()
        if (made_by := finished_record(self.path)) is not None:
            run_folder.tidy(self.path)
        return made_by is not None and made_by.get("job") == self.job

    def _swap(self) -> None:
        self._refuse_additions()  # again, since the building may have taken hours
        self.path.rename(self._old)
        self._new.rename(self.path)
        sync(self.path.parent)
        self._delete(self._old)

    def _delete(self, store: Path) -> None:
        """Under another name, so that half of it is never taken for a whole result."""
        shutil.rmtree(store.rename(self._trash))

    def _refuse_additions(self) -> None:
        if (addition := first_addition(self.path, finished_record(self.path))) is not None:
            raise RequestError(f"{self.path} is not replaced, since {addition}; move that away, or the whole store")

    def _begin(self, grid: TileGrid, tiles: int) -> Journal:
        earlier = self.progress()
        if earlier is not None and earlier.grid != grid:
            raise OutputBusyError(f"another run began {self.path} while this one was planning; run it again")
        if self._new.exists() and (self._building != self._new or not is_unfinished(self._new)):
            self._delete(self._new)
        return run_folder.begin(self._building, {**self.record, "options": self.options}, grid, tiles)

    def _may_replace(self, made_by: Mapping[str, Any]) -> bool:
        return self.overwrite or (self.update and self._is_of_this_image(made_by))

    def _is_of_this_image(self, made_by: Mapping[str, Any]) -> bool:
        return isinstance(made_by.get("input"), dict) and self.input.succeeds(made_by["input"])

    def _refusal(self, state: str, made_by: Mapping[str, Any]) -> RequestError:
        difference = isinstance(made_by.get("input"), dict) and self.input.difference(made_by["input"])
        flags = "--overwrite or --update" if self._is_of_this_image(made_by) else "--overwrite"
        return RequestError(
            f"{self.path} {state} {difference or 'other steps or storage options'}; add {flags} to replace it"
        )


def _examining(path: Path) -> contextlib.AbstractContextManager[None]:
    return failing_as(RequestError, f"cannot use {path} as the output")


def _writing(path: Path) -> contextlib.AbstractContextManager[None]:
    return failing_as(RequestError, f"cannot write {path} or beside it")


def _beside(path: Path, purpose: str) -> Path:
    return path.with_name(f".{path.name}.tilepipe-{purpose}")


def _is_leftover(path: Path) -> bool:
    return is_run_folder(path) or path.name == f"{CHECKPOINT}.part"
