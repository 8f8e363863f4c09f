"""Carries out a plan: from taking hold of the output, through whatever tiles it still lacks, to its metadata."""

import contextlib
import shutil
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from functools import partial

from tilepipe.checkpoint.journal import RECHUNKED_LEVEL, Journal, TileRecord
from tilepipe.errors import InputChangedError, InputError, RunError, StalledError, TilepipeError, first_line
from tilepipe.formats.layouts.fill import Fill, with_fill
from tilepipe.formats.layouts.layout import Layout
from tilepipe.formats.layouts.levels import Level
from tilepipe.formats.sinks.sink import Result
from tilepipe.geometry.regions import Region
from tilepipe.planner.job import Job
from tilepipe.planner.plan import Plan
from tilepipe.runtime.attempt import Attempt
from tilepipe.runtime.dispatch import as_graphs, dispatch
from tilepipe.runtime.executors import Executor
from tilepipe.runtime.fill_search import find_fill
from tilepipe.runtime.graph import tile_graphs
from tilepipe.runtime.phases import Phases
from tilepipe.runtime.recovery import keep_whole_tiles
from tilepipe.runtime.spot_check import Sample, compare, steps_to_check, take_samples
from tilepipe.runtime.tasks import TileResult
from tilepipe.runtime.workers import Workers
from tilepipe.storage.retries import retried

_LONG_JOIN_PIXELS = 2**28

# By level and number.
Records = Mapping[int, Mapping[int, TileRecord]]


def run_job(job: Job, plan: Plan, workers: Workers, attempt: Attempt, *, checks_kernels: bool = True) -> None:
    with job.output.claim(plan.grid, len(plan.schedule.tiles)) as journal:
        if journal is None:
            attempt.report["status"] = "up to date"  # another run has done the job in the meantime
            return
        workers.check_sight(plan.source.path, journal.folder)
        attempt.started(plan)
        try:
            with _input_watched(job, journal), workers.executor(plan.resources) as executor:
                phases = Phases(plan, executor, attempt)
                _write_tiles(journal, phases, checks_kernels)
                layout, records, fill = _write_levels(journal, phases)
            if layout.levels[0].is_tiff and plan.pixels > _LONG_JOIN_PIXELS:
                attempt.note("joining the tiles")
            phases.run_here("finish", partial(_finish, job, plan, journal, layout, records, fill))
        except OSError as error:
            raise RunError(f"cannot write {plan.output}: {first_line(error)}; run again to resume") from error
        finally:
            attempt.report.update(attempt.sums.summary(plan.schedule.threads))
    attempt.report["status"] = "finished"


def check_kernels(plan: Plan, executor: Executor) -> None:
    """Raises if a traced function's kernel, run on a worker, gives other results than the function does here."""
    if steps := steps_to_check(plan.steps):
        source, samples = plan.source, list[Sample]()
        image = source.read, source.shape, plan.region, plan.axes
        task = partial(take_samples, *image, steps, plan.missing, plan.resources.backend)
        dispatch(executor, as_graphs("take-samples", [partial(retried, task)]), 1, source.path, samples.extend)
        compare(samples, steps)


@contextlib.contextmanager
def _input_watched(job: Job, journal: Journal) -> Iterator[None]:
    def check() -> None:
        if job.output.input.has_changed():
            journal.forget()  # there is no telling which version a tile has seen
            raise InputChangedError(f"{job.source.path} changed while it was read; run again once it is whole")

    try:
        yield
    except StalledError:
        raise  # a look at the input may never end either
    except TilepipeError:
        try:
            check()
        except InputChangedError:
            raise
        except InputError:
            pass  # it may come back as it was
        raise
    check()


def _write_tiles(journal: Journal, phases: Phases, checks_kernels: bool) -> None:
    plan, executor, attempt = phases.plan, phases.executor, phases.attempt
    folder, tiles = journal.folder, plan.layout.level(0).tiles
    if damaged := keep_whole_tiles(journal, phases):
        attempt.note(f"redoing {damaged:,} stored tiles that are damaged")
    kept = set(journal.levels[0])
    attempt.report["tiles_kept"] = len(kept)
    done = sum(tiles.numbered(number).size for number in kept)
    if kept:
        attempt.note(f"resuming, with {len(kept):,} of {len(tiles):,} tiles done")

    def keep(result: TileResult) -> None:
        journal.add(result.record)
        attempt.report["tiles_computed"] += 1

    def tell(result: TileResult) -> None:
        nonlocal done
        done += tiles.numbered(result.record.number).size
        attempt.timed(result)
        attempt.advanced(done, plan.pixels)

    if len(kept) < len(tiles) and checks_kernels:
        check_kernels(plan, executor)
    attempt.advanced(done, plan.pixels)
    if len(kept) < len(tiles) and (rechunking := plan.rechunking) is not None:
        task, rechunked = partial(rechunking.copy, plan.source, folder), set(journal.levels[RECHUNKED_LEVEL])
        phases.run("rechunk", _level_tasks(rechunking.level, task, rechunked), journal.add, rechunking.at_once)
    graphs = tile_graphs(plan, folder, lambda number: number not in kept)
    dispatch(executor, graphs, plan.schedule.tiles_in_flight, plan.source.path, keep, tell)
    if plan.rechunking is not None and (copy := folder / plan.rechunking.array.path).exists():
        shutil.rmtree(copy)


def _write_levels(journal: Journal, phases: Phases) -> tuple[Layout, Records, Fill | None]:
    """All that is made of stored tiles. What follows from a draft is not journalled: it rests on the fill value."""
    plan, attempt = phases.plan, phases.attempt
    folder, layout, records, fill = journal.folder, plan.layout, journal.levels, None

    def keep(record: TileRecord) -> None:
        if fill is None:
            journal.add(record)
        else:
            records[record.level][record.number] = record

    def write(level: int, name: str, task: Callable[[Region], TileRecord]) -> None:
        phases.run(name, _level_tasks(layout.level(level), task, set(records[level])), keep)

    if (draft := plan.draft) is not None:
        fill = find_fill(draft, folder, phases)
        layout, records = with_fill(layout, fill), defaultdict(dict)
        if fill.dtype != draft.true_type.name:
            attempt.note(f"the result has every value of {draft.true_type}, so it is stored as {fill.dtype}")
        if fill.is_nodata:
            attempt.note(f"storing the holes as the nodata value {fill.value}")
        write(0, "copy-draft", partial(draft.copy, layout, folder))
    if len(layout.levels) > 1 + layout.levels_at_hand:
        attempt.note(f"building the pyramid, down to level {len(layout.levels) - 1}")
    # A level at hand lacks only the tiles whose files or lines were damaged.
    for level in range(1, len(layout.levels)):
        write(level, "downsample", partial(layout.write_lower_tile, folder, folder, level))
    return layout, records, fill


def _level_tasks(
    level: Level, task: Callable[[Region], TileRecord], done: Container[int]
) -> Iterator[Callable[[], TileRecord]]:
    return (partial(task, tile) for number, tile in enumerate(level.tiles) if number not in done)


def _finish(job: Job, plan: Plan, journal: Journal, layout: Layout, records: Records, fill: Fill | None) -> None:
    record = job.output.record | ({} if fill is None else {"fill": fill._asdict()})
    levels = [layout.level(number).manifest_entry(records[number]) for number in range(len(layout.levels))]
    recipe = {**job.recipe, "tile": plan.grid.tile, "chunk": plan.grid.chunk}
    job.output.finish(journal, Result(layout, job.metadata, record, levels, recipe))
