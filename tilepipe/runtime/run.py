"""Carries out a plan: from taking hold of the output, through whatever tiles it still lacks, to its metadata."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from functools import partial

from tilepipe.checkpoint.journal import Journal, TileRecord
from tilepipe.errors import (
    InputChangedError,
    InputError,
    OutputBusyError,
    RunError,
    StalledError,
    StoreError,
    TilepipeError,
    first_line,
)
from tilepipe.formats.layouts.fill import Fill, with_fill
from tilepipe.formats.layouts.layout import Layout
from tilepipe.formats.layouts.levels import Level
from tilepipe.formats.layouts.rechunked_copy import RECHUNKED_FOLDER, Rechunking
from tilepipe.formats.sinks.sink import Result
from tilepipe.geometry.edges import Reader
from tilepipe.geometry.regions import Region
from tilepipe.graph.graph import Graph
from tilepipe.graph.ops import Function
from tilepipe.planner.job import Job
from tilepipe.planner.plan import Plan, Target
from tilepipe.runtime.attempt import Attempt
from tilepipe.runtime.counts import Counts
from tilepipe.runtime.dispatch import dispatch
from tilepipe.runtime.fill_search import find_fill
from tilepipe.runtime.graph import outputs_wanting, tile_graphs
from tilepipe.runtime.phases import Phases
from tilepipe.runtime.recovery import keep_whole_tiles
from tilepipe.runtime.reduction import Records, run_reduction
from tilepipe.runtime.seam_check import check_seams
from tilepipe.runtime.tasks import TileResult, Work
from tilepipe.runtime.workers import Workers
from tilepipe.storage.atomic_files import remove_tree
from tilepipe.storage.paths import is_url

_LONG_JOIN_PIXELS = 2**28

# By level and number.
ByLevel = Mapping[int, Mapping[int, TileRecord]]


def run_jobs(jobs: Sequence[Job], plan: Plan, workers: Workers, attempt: Attempt) -> None:
    """No output is finished until all have their tiles."""
    with contextlib.ExitStack() as claims:
        held = [
            claims.enter_context(job.output.claim(each.grid, len(each.layout.tiles)))
            for job, each in zip(jobs, plan.targets, strict=True)
        ]
        if not (journals := list(filter(None, held))):
            attempt.report["status"] = "up to date"  # another run has done the job in the meantime
            return
        if len(journals) < len(jobs):
            raise OutputBusyError("another run finished some of the outputs while this one was planning; run it again")
        for job, journal in zip(jobs, journals, strict=True):
            for source in job.sources.values():
                workers.check_sight(source.path, journal.folder)
        attempt.started(plan)
        try:
            with _inputs_watched(jobs, journals), workers.executor(plan.resources) as executor:
                phases = Phases(plan, executor, attempt)
                _write_tiles(jobs, journals, phases)
                levels = [_write_levels(*each, phases) for each in zip(plan.targets, journals, strict=True)]
            for job, target, journal, its in zip(jobs, plan.targets, journals, levels, strict=True):
                if (job.output.is_tiff or is_url(target.path)) and job.pixels > _LONG_JOIN_PIXELS:
                    attempt.note("joining the tiles" if job.output.is_tiff else "copying the tiles into place")
                phases.run_here("finish", partial(_finish, job, target, journal, *its))
        except OSError as error:
            paths = " or ".join(str(each.path) for each in plan.targets)
            raise RunError(f"cannot write {paths}: {first_line(error)}; run again to resume") from error
        finally:
            attempt.report.update(attempt.sums.summary(plan.schedule.threads))
    attempt.report["status"] = "finished"


def prepare_tiles(work: Work, phases: Phases, journals: Sequence[Journal], tell: Callable[[int], None]) -> None:
    """Stores what the tiles read and any `journals` lack. `tell` is given the pixels that are reduced."""
    plan = work.plan

    def keep(records: Records) -> None:
        for owner, record in records if journals else ():
            journals[owner].add(record)

    def keep_copied(owner: int, record: TileRecord) -> None:
        keep([(owner, record)])

    def done_of(staged: Rechunking) -> set[int]:
        return set(journals[staged.owner].levels[staged.number]) if journals else set()

    for number, planned in enumerate(plan.reductions):
        done = set.intersection(*map(done_of, planned.stores.values()))
        tell(sum(planned.under(planned.tiles.numbered(each)).size * planned.rounds for each in done))
        tiles = [tile for each, tile in enumerate(planned.tiles) if each not in done]
        run_reduction(work, number, tiles, phases, keep, tell)
    for key, copy in plan.copies.items():
        tasks = _level_tasks(copy.level, partial(copy.copy, plan.sources[key], work.folders[copy.owner]), done_of(copy))
        phases.run("rechunk", tasks, partial(keep_copied, copy.owner), copy.at_once)


def readers_of(jobs: Sequence[Job]) -> dict[str, Reader]:
    return {name: source.read for job in jobs for name, source in job.sources.items()}


@contextlib.contextmanager
def _inputs_watched(jobs: Sequence[Job], journals: Sequence[Journal]) -> Iterator[None]:
    def check() -> None:
        for identity in dict.fromkeys(each for job in jobs for each in job.output.inputs):
            if identity.has_changed():
                for journal in journals:
                    journal.forget()  # there is no telling which version a tile has seen
                raise InputChangedError(f"{identity.source.path} changed while it was read; run again once it is whole")

    try:
        yield
    except (StalledError, StoreError):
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


def _write_tiles(jobs: Sequence[Job], journals: Sequence[Journal], phases: Phases) -> None:
    plan, executor, attempt, tiles = phases.plan, phases.executor, phases.attempt, phases.plan.schedule.tiles
    work = Work(plan, [journal.folder for journal in journals])
    if damaged := sum(keep_whole_tiles(each, plan.levels_of(number), phases) for number, each in enumerate(journals)):
        attempt.note(f"redoing {damaged:,} stored tiles that are damaged")
    stored = [set(journal.levels[0]) for journal in journals]

    def is_wanted(output: int, number: int) -> bool:
        return number not in stored[output]

    indices = itertools.product(*map(range, tiles.counts)) if any(stored) else ()
    kept = [tiles.region(index).size for index in indices if not outputs_wanting(plan, index, is_wanted)]
    attempt.report["tiles_kept"] += len(kept)
    if kept:
        attempt.note(f"resuming, with {len(kept):,} of {len(tiles):,} tiles done")
    reduced = sum(each.pixels for each in plan.reductions) * (len(kept) < len(tiles))
    done, counts = sum(kept), Counts(plan)

    def advance(pixels: int, most: int = reduced + plan.pixels) -> None:
        nonlocal done
        attempt.advanced(done := min(done + pixels, most), reduced + plan.pixels)

    def keep(result: TileResult) -> None:
        for output, record in result.written.records.items():
            journals[output].add(record)
        counts.add(result.written)
        attempt.report["tiles_computed"] += 1

    def tell(result: TileResult) -> None:
        attempt.timed(result)
        advance(tiles.numbered(result.number).size)

    advance(0)
    if len(kept) < len(tiles):
        if (graph := Graph.joined(job.graph for job in jobs)).of_kind(Function):
            seams = partial(check_seams, graph, readers_of(jobs), plan.region, tiles.tile_shape, plan.resources.backend)
            phases.run("check-seams", [seams], lambda _: None)
        # A majority may take more rounds than were planned.
        prepare_tiles(work, phases, journals, partial(advance, most=sum(kept) + reduced))
        done = sum(kept) + reduced
    graphs = tile_graphs(work, is_wanted if any(stored) else None)
    dispatch(executor, graphs, plan.schedule.tiles_in_flight, plan.source.path, keep, tell)
    counts.tell(attempt, is_whole=not kept)
    for folder in work.folders if plan.copies or plan.reductions else ():
        if (folder / RECHUNKED_FOLDER).exists():
            remove_tree(folder / RECHUNKED_FOLDER)


def _write_levels(target: Target, journal: Journal, phases: Phases) -> tuple[Layout, ByLevel, Fill | None]:
    """All that is made of stored tiles. What follows from a draft is not journalled: it rests on the fill value."""
    attempt, folder, layout, records, fill = phases.attempt, journal.folder, target.layout, journal.levels, None

    def keep(record: TileRecord) -> None:
        if fill is None:
            journal.add(record)
        else:
            records[record.level][record.number] = record

    def write(level: int, name: str, task: Callable[[Region], TileRecord]) -> None:
        phases.run(name, _level_tasks(layout.level(level), task, set(records[level])), keep)

    if (draft := target.draft) is not None:
        fill = find_fill(draft, layout.levels[0].zarr_format, folder, phases)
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


def _finish(job: Job, target: Target, journal: Journal, layout: Layout, records: ByLevel, fill: Fill | None) -> None:
    record = job.output.record | ({} if fill is None else {"fill": fill._asdict()})
    levels = [layout.level(number).manifest_entry(records[number]) for number in range(len(layout.levels))]
    recipe = {**job.recipe, "tile": target.grid.tile, "chunk": target.grid.chunk}
    journal.guard()
    job.output.finish(journal, Result(layout, job.metadata, record, levels, recipe, records))
