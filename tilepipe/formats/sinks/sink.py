"""What all kinds of output have in common."""

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from tilepipe.checkpoint import run_folder
from tilepipe.checkpoint.journal import Journal, TileRecord
from tilepipe.checkpoint.record import FORMAT_VERSION, Record, refuse_newer
from tilepipe.checkpoint.run_folder import Progress, TileGrid
from tilepipe.errors import OutputBusyError, RequestError, StoreError, TilepipeError
from tilepipe.formats.identity import InputIdentity
from tilepipe.formats.layouts.layout import Layout
from tilepipe.formats.metadata import Metadata
from tilepipe.storage.failures import failing_as
from tilepipe.storage.lease import check_lease, hold_lease
from tilepipe.storage.locks import hold_lock
from tilepipe.storage.paths import beside, is_inside
from tilepipe.storage.snapshots import snapshot
from tilepipe.storage.urls import Location
from tilepipe.version import __version__


class Result(NamedTuple):
    """All that is said of the stored tiles."""

    layout: Layout
    metadata: Metadata
    record: dict[str, Any]
    levels: Sequence[Mapping[str, Any]]  # as the manifest has them
    recipe: Mapping[str, Any]
    tiles: Mapping[int, Mapping[int, TileRecord]] = {}  # by level and number


@dataclass(frozen=True)
class Sink(ABC):
    """Nothing at `path` opens as an image until it is whole, and what was there stays until then.

    `overwrite` replaces any output of this kind. `update` replaces only what tilepipe has made of the same image.
    """

    is_tiff: ClassVar[bool] = False

    path: Location
    job: str
    input: InputIdentity
    work: Mapping[str, Any]
    options: Mapping[str, Any]  # as they were given, in JSON
    overwrite: bool = False
    update: bool = False
    others: Mapping[str, InputIdentity] = field(default_factory=dict)  # the images beside the input
    labels: tuple[str, ...] = ()  # the input's label images, which follow the result

    @classmethod
    @snapshot()
    def records_at(cls, path: Location, *, overwrite: bool) -> list[dict[str, Any]]:
        """Of the jobs that a run might find done or go on with, the most wanted first. A checkpoint has `tiles`."""
        with examining(path):
            finished, begun = cls._records(path)
        records = list(filter(None, [*begun, finished] if overwrite else [finished, *begun]))
        for record in records:
            refuse_newer(record, path)
        return [record for record in records if isinstance(record.get("input"), dict) and "job" in record]

    @property
    def record(self) -> dict[str, Any]:
        """The first call reads the input, for its digest."""
        made = {"format": FORMAT_VERSION, "version": __version__, "job": self.job}
        more = {"images": {name: each.to_json() for name, each in self.others.items()}, "labels": self.labels}
        return {**made, "input": self.input.to_json(), **self.work} | {key: each for key, each in more.items() if each}

    @property
    def inputs(self) -> list[InputIdentity]:
        return [self.input, *self.others.values()]

    def other_difference(self, made_by: Record) -> str | None:
        """In words, if an image beside the input is not the one that a record names."""
        recorded = made_by.get("images")
        for name, identity in self.others.items():
            its = recorded.get(name) if isinstance(recorded, dict) else None
            if isinstance(its, dict) and not identity.is_same(its):
                return f"another {name}: {identity.source.path} is not the image that was read then"
        return None

    @abstractmethod
    def is_done(self, *, asks_lock: bool = False) -> bool:
        """Whether this job's result is there already. Refuses what may not be written over. Changes nothing."""

    @abstractmethod
    def has_leftovers(self) -> bool:
        """Whether a run died after its result was whole, or a repair did."""

    @abstractmethod
    def finish(self, journal: Journal, result: Result) -> None:
        """Once the journal's folder has every tile of every level."""

    def recover(self) -> bool:
        """Does what a run with leftovers had left to do. Gives whether that ended this very job."""
        with held(self.path), writing(self.path), snapshot(is_fresh=True):
            return self._recover()

    def drop_dead_lock(self) -> None:
        """A run may die between finishing and letting go."""
        if is_locked(self.path):
            with contextlib.suppress(TilepipeError), held(self.path):
                pass

    def progress(self) -> Progress | None:
        """Of an earlier run of this job, if that has stored any tile."""
        earlier = None
        with examining(self.path), contextlib.suppress(FileNotFoundError):
            earlier = run_folder.progress_in(self._building, self.job)
        return earlier if earlier is not None and earlier.tiles_done else None

    @contextlib.contextmanager
    def claim(self, grid: TileGrid, tiles: int) -> Iterator[Journal | None]:
        """Holds the output, and gives the journal of its tiles; or None, if the job turns out to be done."""
        with held(self.path):
            with writing(self.path), snapshot(is_fresh=True):
                journal = None if self._recover() or self.is_done() else self._begin(grid, tiles)
            if journal is None:
                yield None
                return
            journal.guard = partial(check_lease, self.path)
            try:
                yield journal
            except BaseException as error:
                try:
                    journal.guard()
                except OutputBusyError as cause:
                    raise cause if isinstance(error, Exception) else error from None
                except StoreError:
                    raise error from None
                # With nothing stored there is nothing to keep, and a corrected command should not need --overwrite.
                if not any(journal.levels.values()):
                    run_folder.discard(journal.folder.parent)
                with contextlib.suppress(StoreError):
                    journal.flush()
                raise

    @staticmethod
    @abstractmethod
    def _records(path: Location) -> tuple[dict[str, Any] | None, list[dict[str, Any]]]:
        """Of what is finished, and of what has been begun."""

    @property
    @abstractmethod
    def _building(self) -> Location:
        """The folder of the checkpoint."""

    @abstractmethod
    def _recover(self) -> bool: ...

    @abstractmethod
    def _journal(self, record: Record, grid: TileGrid, tiles: int) -> Journal:
        """Takes over what earlier runs built, and removes what no run can go on with."""

    def _begin(self, grid: TileGrid, tiles: int) -> Journal:
        earlier = self.progress()
        if earlier is not None and earlier.grid != grid:
            raise OutputBusyError(f"another run began {self.path} while this one was planning; run it again")
        return self._journal({**self.record, "options": self.options}, grid, tiles)

    def _check_unfinished(self, checkpoint: Record, asks_lock: bool) -> None:
        # A checkpoint that names no job is damaged, and its tiles are of no use to anyone.
        if checkpoint.get("job", self.job) != self.job and not self._may_replace(checkpoint):
            # If that job is running, waiting is the better advice.
            with held(self.path) if asks_lock and is_locked(self.path) else contextlib.nullcontext():
                raise self._refusal("is the unfinished output of another job, with", checkpoint)

    def is_result(self, made_by: Record | None, kind: str) -> bool:
        """For an output that is there. Otherwise it may be replaced, unless it has additions."""
        refuse_newer(made_by or {}, self.path)
        if not self.overwrite and made_by is not None and made_by.get("job") == self.job:
            # Format 1 carried no labels.
            has_other_labels = made_by.get("format") != 1 and tuple(made_by.get("labels", ())) != self.labels
            return not (self.update and has_other_labels)
        if not self.overwrite and made_by is None:
            raise RequestError(f"{self.path} already holds {kind}; add --overwrite to replace it")
        if not self._may_replace(made_by or {}):
            raise self._refusal("already holds the result of", made_by or {})
        return False

    def _may_replace(self, made_by: Record) -> bool:
        return self.overwrite or (self.update and self._is_of_this_image(made_by))

    def _is_of_this_image(self, made_by: Record) -> bool:
        return isinstance(made_by.get("input"), dict) and self.input.succeeds(made_by["input"])

    def _refusal(self, state: str, made_by: Record) -> RequestError:
        difference = isinstance(made_by.get("input"), dict) and self.input.difference(made_by["input"])
        difference = difference or self.other_difference(made_by)
        flags = "--overwrite or --update" if self._is_of_this_image(made_by) else "--overwrite"
        return RequestError(
            f"{self.path} {state} {difference or 'other steps or storage options'}; add {flags} to replace it"
        )


def check_output_path(output: Location, source: Location) -> None:
    if output == source:
        raise RequestError(f"the output {output} is the input itself; choose another path")
    if is_inside(output, source):
        raise RequestError(f"the output {output} lies inside the input {source}; choose a path outside it")
    if is_inside(source, output):
        raise RequestError(f"the input {source} lies inside the output {output}; choose another output path")


def nearest_folder(path: Path) -> Path:
    """The closest of the output's parents that exists; it must be a folder in which we may write."""
    parent = next(parent for parent in path.parents if os.path.exists(parent))  # noqa: PTH110  # never raises
    if not parent.is_dir():
        raise RequestError(f"cannot create {path}: {parent} is a file, not a folder")
    return parent


@contextlib.contextmanager
def held(path: Location) -> Iterator[None]:
    """Keeps other runs away from the output."""
    with contextlib.ExitStack() as stack:
        with writing(path):
            has_lock = False
            if isinstance(path, Path):
                path.parent.mkdir(parents=True, exist_ok=True)
                has_lock = stack.enter_context(hold_lock(beside(path, "lock"), path, beside(path, "lease")))
            stack.enter_context(hold_lease(beside(path, "lease"), path, has_lock=has_lock))
        yield


def is_locked(path: Location) -> bool:
    """Or was, by a run that died."""
    return beside(path, "lock").exists() if isinstance(path, Path) else beside(path, "lease").is_file()


def examining(path: Location) -> contextlib.AbstractContextManager[None]:
    return failing_as(RequestError, f"cannot use {path} as the output")


def writing(path: Location) -> contextlib.AbstractContextManager[None]:
    return failing_as(RequestError, f"cannot write {path} or beside it")
