"""Carries out a plan: from taking hold of the output, through whatever cells it still lacks, to its metadata."""

import contextlib
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterator
from functools import partial
from pathlib import Path

from tilepipe.engine.dispatch import as_graphs, dispatch
from tilepipe.engine.executors import Executor, Graph
from tilepipe.engine.graph import tile_graphs
from tilepipe.engine.job import Job
from tilepipe.engine.plan import Plan
from tilepipe.engine.resuming import take_stock
from tilepipe.engine.spot_check import Sample, compare, steps_to_check, take_samples
from tilepipe.engine.tasks import TileResult
from tilepipe.engine.workers import Workers
from tilepipe.errors import InputChangedError, InputError, RunError, TilepipeError, first_line
from tilepipe.geometry.regions import Region
from tilepipe.io.journal import Journal
from tilepipe.io.layouts.cells import CellRecord, Level
from tilepipe.io.layouts.describing import describe_output
from tilepipe.io.manifest import manifest_document
from tilepipe.io.retrying import retried


class Watcher(ABC):
    """Is told how a run goes."""

    @abstractmethod
    def started(self, plan: Plan) -> None:
        """The output is held."""

    @abstractmethod
    def note(self, message: str) -> None: ...

    @abstractmethod
    def counted(self, kept: int, computed: int) -> None:
        """The tiles of earlier runs, and of this one so far."""

    @abstractmethod
    def timed(self, result: TileResult) -> None: ...

    @abstractmethod
    def advanced(self, done: int, total: int) -> None:
        """In pixels. The first call tells what earlier runs have done."""


def run_job(job: Job, plan: Plan, workers: Workers, watcher: Watcher, *, checks_kernels: bool = True) -> bool:
    """False if another run has done the job in the meantime."""
    with job.output.claim(plan.grid, len(plan.schedule.tiles)) as journal:
        if journal is None:
            return False
        workers.check_sight(plan.source.path, journal.folder)
        watcher.started(plan)
        try:
            with _input_watched(job, journal), workers.executor() as executor:
                _write_cells(plan, journal, executor, watcher, checks_kernels)
            _finish(job, plan, journal)
        except OSError as error:
            raise RunError(f"cannot write {plan.output}: {first_line(error)}; run again to resume") from error
    return True


def check_kernels(plan: Plan, executor: Executor) -> None:
    """Raises if a traced function's kernel, run on a worker, gives other results than the function does here."""
    if steps := steps_to_check(plan.steps):
        source, samples = plan.source, list[Sample]()
        task = partial(take_samples, source.read, source.shape, plan.axes, steps, plan.missing, plan.resources.backend)
        dispatch(executor, as_graphs("take-samples", [partial(retried, task)]), 1, source.path, samples.extend)
        compare(samples, steps)


@contextlib.contextmanager
def _input_watched(job: Job, journal: Journal) -> Iterator[None]:
    def check() -> None:
        if job.has_input_changed():
            journal.forget()  # there is no telling which version a tile has seen
            raise InputChangedError(f"{job.source.path} changed while it was read; run again once it is whole")

    try:
        yield
    except TilepipeError:
        try:
            check()
        except InputChangedError:
            raise
        except InputError:
            pass  # it may come back as it was
        raise
    check()


def _write_cells(plan: Plan, journal: Journal, executor: Executor, watcher: Watcher, checks_kernels: bool) -> None:
    folder, layout, tiles = journal.folder, plan.layout, plan.layout.level(0).cells
    if damaged := take_stock(plan, journal, executor):
        watcher.note(f"redoing {damaged:,} stored tiles or pieces of the pyramid that are damaged")
    kept = set(journal.levels[0])
    watcher.counted(len(kept), 0)
    done = sum(tiles.numbered(number).size for number in kept)
    if kept:
        watcher.note(f"resuming, with {len(kept):,} of {len(tiles):,} tiles done")

    def keep(result: TileResult) -> None:
        journal.add(result.record)
        watcher.counted(len(kept), len(journal.levels[0]) - len(kept))

    def tell(result: TileResult) -> None:
        nonlocal done
        done += tiles.numbered(result.record.number).size
        watcher.timed(result)
        watcher.advanced(done, plan.pixels)

    def fill(level: Level, name: str, task: Callable[[Region], CellRecord], at_once: int) -> None:
        graphs = _cell_graphs(level, name, task, set(journal.levels[level.number]))
        dispatch(executor, graphs, at_once, plan.source.path, journal.add)

    if len(kept) < len(tiles):
        if checks_kernels:
            check_kernels(plan, executor)
        if (staging := plan.staging) is not None:
            fill(staging.level, "stage", partial(staging.copy, plan.source, folder), staging.at_once)
    watcher.advanced(done, plan.pixels)
    graphs = tile_graphs(plan, folder, lambda number: number not in kept)
    dispatch(executor, graphs, plan.schedule.tiles_in_flight, plan.source.path, keep, tell)
    if plan.staging is not None:
        _remove_staged(folder / plan.staging.array.path)
    if len(layout.levels) > 1:
        watcher.note(f"building the pyramid, down to level {len(layout.levels) - 1}")
    for level in range(1, len(layout.levels)):
        task = partial(layout.write_lower_cell, folder, folder, level)
        fill(layout.level(level), "downsample", task, plan.schedule.threads)


def _cell_graphs(
    level: Level, name: str, task: Callable[[Region], CellRecord], done: Container[int]
) -> Iterator[Graph]:
    return as_graphs(name, (partial(task, cell) for number, cell in enumerate(level.cells) if number not in done))


def _remove_staged(folder: Path) -> None:
    if folder.exists():
        shutil.rmtree(folder)


def _finish(job: Job, plan: Plan, journal: Journal) -> None:
    layout, folder = plan.layout, journal.folder
    checksums = [
        [journal.levels[level][number].checksum for number in range(len(array.cells))]
        for level, array in enumerate(layout.levels)
    ]
    documents = describe_output(layout, job.metadata, dict(job.output.record), folder, folder)
    recipe = {**job.recipe, **plan.grid._asdict()}
    job.output.finish(
        journal, documents | manifest_document(job.output.record["job"], layout, checksums, documents, folder, recipe)
    )
