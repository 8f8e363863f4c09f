"""Computes the damaged parts of a finished output again. Each is built aside, and then takes its file's place."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tilepipe.checkpoint import run_folder, tiff_tag
from tilepipe.checkpoint.folders import Documents
from tilepipe.checkpoint.journal import TileRecord
from tilepipe.checkpoint.manifest import Manifest, file_checksum
from tilepipe.errors import InputChangedError, RequestError, RunError, first_line
from tilepipe.formats.layouts.documents import describe_output
from tilepipe.formats.layouts.fill import Fill, with_fill
from tilepipe.formats.layouts.layout import Layout
from tilepipe.formats.layouts.levels import Level
from tilepipe.formats.sinks.sink import Result, Sink
from tilepipe.formats.sinks.tiff.sink import TiffSink, repair_folder
from tilepipe.geometry.regions import Region
from tilepipe.planner.job import Job
from tilepipe.planner.plan import Plan, make_plan
from tilepipe.runtime.attempt import Attempt
from tilepipe.runtime.dispatch import as_graphs, dispatch
from tilepipe.runtime.executors import Graph
from tilepipe.runtime.graph import tile_graphs
from tilepipe.runtime.phases import Phases
from tilepipe.runtime.run import prepare_tiles
from tilepipe.runtime.tasks import Work
from tilepipe.runtime.workers import Workers
from tilepipe.storage.atomic_files import make_folder, move, read_json, remove_tree, sync, write_json
from tilepipe.storage.lease import check_lease
from tilepipe.storage.paths import relative
from tilepipe.storage.snapshots import snapshot
from tilepipe.storage.urls import Location, Url
from tilepipe.verification.stored import Damage, Stored, open_level, read_parts

READ_OTHERWISE = "another version of tilepipe made it, which read its input otherwise; --update makes it anew"


@snapshot(is_fresh=True, seconds=0)  # since the workers write meanwhile
def repair(job: Job, record: dict[str, Any], manifest: Manifest, damage: Damage, workers: Workers) -> None:
    """The caller holds the output. The manifest changes last, so that a repair that is cut short can be repeated."""
    output, recipe = job.output.path, manifest.content["recipe"]
    grid, tiles = run_folder.TileGrid(tuple(recipe["tile"]), tuple(recipe["chunk"])), len(manifest.grids[0])
    intact = tiles - sum(not level for level, _ in damage.tiles)
    plan = make_plan([job], workers.choices(job, 1 - intact / tiles), [run_folder.Progress(grid, tiles, intact)])
    # Each level is repaired on its own, from the one above, and on the grid that it was written on.
    lower = [(each.tile_shape, manifest.chunk_of(level)) for level, each in enumerate(manifest.grids) if level]
    layout = plan.targets[0].layout.on_grids(lower)
    if (fill := Fill.of(record)) is not None:
        layout = with_fill(layout, fill)
    plan = replace(plan, copies={}, targets=(replace(plan.targets[0], layout=layout),))
    workers.watchdog.expect(plan.most_tile_seconds)
    if isinstance(job.output, TiffSink):
        _repair_tiff(job.output, job, plan, record, manifest, damage, workers)
        return
    with _scratch(output) as scratch:
        # A level that could not be read may be damaged too, and must not be what a lower one is made from.
        if not damage.unread_levels:
            _repair_tiles(plan, job.output, record, manifest, damage.tiles, output, scratch, workers)
        if damage.files:
            # OME-Zarr's root takes its display range from the pixels, so it waits until those have been repaired.
            root_waits = bool(damage.unread_levels) and plan.targets[0].layout.name == "ome"
            describe = partial(
                describe_output, plan.targets[0].layout, job.metadata, record, scratch if root_waits else output
            )
            documents = describe(scratch) if isinstance(scratch, Path) else _described_in_bucket(describe, scratch)
            for name in (name for name in damage.files if "/" in name or not root_waits):
                expected = manifest.content["files"][name]
                if isinstance(expected, dict) and (name in documents or (scratch / name).is_file()):
                    made = documents[name] if name in documents else read_json(scratch / name)
                    write_json(scratch / name, _restored(output / name, made))
                    _move([name], scratch, output)
                elif (scratch / name).is_file():
                    manifest.content["files"][name] = expected and file_checksum(scratch / name)
                    _move([name], scratch, output)
        name = str(relative(manifest.path, output))
        write_json(scratch / name, manifest.content)
        _move([name], scratch, output)


def _described_in_bucket(describe: Callable[[Path], Documents], scratch: Url) -> Documents:
    """They are all in `scratch` then."""
    from tilepipe.formats.sinks.bucket import upload_described

    upload_described(describe, scratch)
    return {}


def _repair_tiff(
    sink: TiffSink, job: Job, plan: Plan, record: dict[str, Any], manifest: Manifest, damage: Damage, workers: Workers
) -> None:
    """Its sound tiles go back into shards, which are repaired and joined again."""
    if tiff_tag.is_edited(sink.path):
        raise RequestError(f"{sink.path} is not repaired, since that would undo what another program has added to it")
    if manifest.series is not None and (damage.files or damage.unread_levels):
        raise RequestError(f"of {sink.path} only tiles can be repaired; run its command again with --overwrite")
    make_folder(folder := repair_folder(sink.path))
    wanted, copies = set(damage.tiles), list[Callable[[], TileRecord]]()
    try:
        with _scratch(folder) as scratch:
            make_folder(shards := folder / "shards")
            for level, tiles in enumerate(manifest.grids):
                if level in damage.unread_levels:
                    wanted |= {(level, number) for number in range(len(tiles))}
                    continue
                copy = partial(
                    _copy_tile, open_level(sink.path, manifest, level), plan.targets[0].layout.level(level), shards
                )
                copies += [partial(copy, tile) for number, tile in enumerate(tiles) if (level, number) not in wanted]
            with workers.executor(plan.resources) as executor:
                dispatch(executor, as_graphs("copy", copies), plan.schedule.threads, sink.path, lambda record: None)
            _repair_tiles(plan, sink, record, manifest, wanted, shards, scratch, workers)
            content = manifest.content
            check_lease(sink.path)
            sink.rewrite(
                Result(plan.targets[0].layout, job.metadata, record, content["levels"], content["recipe"]),
                shards,
                manifest.series,
            )
    finally:
        remove_tree(folder, ignore_errors=True)


def _copy_tile(stored: Sequence[Stored], level: Level, folder: Location, tile: Region) -> TileRecord:
    return level.write(folder, tile, read_parts(stored, tile))


def _repair_tiles(
    plan: Plan,
    sink: Sink,
    record: dict[str, Any],
    manifest: Manifest,
    damaged: Collection[tuple[int, int]],
    store: Location,
    scratch: Location,
    workers: Workers,
) -> None:
    """In `store`, and in the manifest's checksums."""
    changed: set[int] = set()
    for level in range(len(plan.targets[0].layout.levels)):
        wanted = {number for its_level, number in damaged if its_level == level}
        wanted |= _made_from(plan.targets[0].layout, level, changed)
        records = _compute(plan, store, scratch, level, wanted, workers) if wanted else []
        for changed_input in (each for each in sink.inputs if wanted and not level and each.has_changed()):
            raise InputChangedError(f"{changed_input.source.path} changed while it was read, so nothing is repaired")
        checksums, stored = manifest.content["levels"][level]["checksums"], plan.targets[0].layout.level(level)
        changed = {each.number for each in records if each.checksum != checksums[each.number]}
        if changed and not sink.input.is_read_alike(record["input"]):
            raise RequestError(f"{sink.path} cannot be repaired: {READ_OTHERWISE}")
        for each in records:
            check_lease(sink.path)
            _move(stored.keys(stored.tiles.numbered(each.number)), scratch, store)
            checksums[each.number] = each.checksum


@contextlib.contextmanager
def _scratch(output: Location) -> Iterator[Location]:
    try:
        with snapshot(is_fresh=True):
            run_folder.tidy(output)
        make_folder(folder := run_folder.new_run_folder(output))
        try:
            yield folder
        finally:
            run_folder.remove_run(folder)
    except OSError as error:
        raise RunError(f"cannot repair {output}: {first_line(error)}") from error


def _compute(
    plan: Plan, store: Location, scratch: Location, level: int, wanted: Collection[int], workers: Workers
) -> list[TileRecord]:
    def run(graphs: Iterable[Graph], at_once: int) -> list[Any]:
        results: list[Any] = []
        with workers.executor(plan.resources) as executor:
            dispatch(executor, graphs, at_once, plan.source.path, results.append)
        return results

    def for_each_tile(name: str, task: Callable[[Region], TileRecord]) -> list[TileRecord]:
        regions = map(plan.targets[0].layout.levels[level].tiles.numbered, sorted(wanted))
        return run(as_graphs(name, (partial(task, tile) for tile in regions)), plan.schedule.threads)

    if level:
        return for_each_tile("downsample", partial(plan.targets[0].layout.write_lower_tile, store, scratch, level))
    work = Work(plan, [scratch])
    if plan.reductions:
        with workers.executor(plan.resources) as executor:
            prepare_tiles(work, Phases(plan, executor, Attempt(plan.source.path, store)), (), lambda pixels: None)
    tiles = run(tile_graphs(work, lambda _, number: number in wanted), plan.schedule.tiles_in_flight)
    if (draft := plan.targets[0].draft) is not None:
        return for_each_tile("copy", partial(draft.copy, plan.targets[0].layout, scratch))
    return [each.written.records[0] for each in tiles]


def _made_from(layout: Layout, level: int, above: Iterable[int]) -> set[int]:
    """A sum may round otherwise on another back end, and then the levels below it are out of date."""
    tiles, numbers = layout.levels[level].tiles, set[int]()
    for region in (layout.levels[level - 1].tiles.numbered(number) for number in above):
        halved = [axis in layout.arrangement.yx for axis in range(len(region.start))]
        start = tuple(each >> halves for each, halves in zip(region.start, halved, strict=True))
        stop = tuple((each + halves) >> halves for each, halves in zip(region.stop, halved, strict=True))
        numbers.update(map(tiles.number, tiles.touched_by(Region(start, stop))))
    return numbers


def _restored(path: Location, document: dict[str, Any]) -> dict[str, Any]:
    """Any attributes that can still be read stay as they are."""
    found = read_json(path)
    if path.name == ".zattrs":
        document = document | found
    elif isinstance(found.get("attributes"), dict):
        document = document | {"attributes": {**document.get("attributes", {}), **found["attributes"]}}
    return document


def _move(keys: Iterable[str], scratch: Location, output: Location) -> None:
    for key in keys:
        if (scratch / key).exists():
            make_folder((output / key).parent)
            move(scratch / key, output / key)
            sync((output / key).parent)
        else:
            (output / key).unlink(missing_ok=True)
