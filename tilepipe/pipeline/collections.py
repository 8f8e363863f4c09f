"""Jobs of several images: a plate's fields or a file's series, and the labels that follow an image."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tilepipe.checkpoint.collection import member_records
from tilepipe.checkpoint.record import finished_record
from tilepipe.errors import RequestError, TilepipeError
from tilepipe.formats.collections import LABELS, Collection, labels_of
from tilepipe.formats.layouts.ome import ome_group
from tilepipe.formats.layouts.stored_array import group_documents
from tilepipe.formats.sinks.container import Container, Image, container_for
from tilepipe.formats.sinks.sink import check_output_path, writing
from tilepipe.formats.tiff.kept_file import keeping_open
from tilepipe.graph.recipes import Recipe
from tilepipe.options import SERIES, ClusterOptions, JobOptions, options_of
from tilepipe.pipeline.outputs import Claims, Task
from tilepipe.planner.job import Job, make_job
from tilepipe.runtime.preparation import with_fit_kernels
from tilepipe.runtime.reports import Report, job_report
from tilepipe.storage.atomic_files import write_json
from tilepipe.storage.paths import is_there, locate, locate_output, relative
from tilepipe.storage.snapshots import snapshot
from tilepipe.storage.urls import ZARR_METADATA, Location, Url

# Gives a report for each task. Once all have been tried, it raises the first error.
RunAll = Callable[[Sequence[Task], Recipe], list[Report]]

_COPY = {"filter": "median", "size": 1}


def run_collections(
    task: Task,
    collection: Collection,
    recipe: Recipe,
    options: JobOptions,
    run_all: RunAll,
    report: Report,
    claims: Claims,
) -> None:
    """Each output holds all the images, so they are made one after another."""
    reports = [job_report(task.input, path) for path in task.paths]
    for (name, path), its in zip(task.outputs, reports if reports[1:] else [report], strict=True):
        part = recipe.part(name, options.with_ or ())
        _run_collection(Task.of(task.input, path), collection, part, options, run_all, its, claims)
    if reports[1:]:
        _sum_up(reports, report)
        report["images"] = [image for each in reports for image in each["images"] or ()]
    if task.outputs[0][0] is not None:
        report["outputs"] = {name: str(path) for name, path in task.outputs}


@keeping_open()
def _run_collection(
    task: Task,
    collection: Collection,
    recipe: Recipe,
    options: JobOptions,
    run_all: RunAll,
    report: Report,
    claims: Claims,
) -> None:
    input, output = locate(task.input), locate_output(task.output)
    check_output_path(output, input)
    report.update(input=str(input), output=str(output))
    if SERIES in str(output):
        tasks = [
            Task.of(task.input, _with_series(output, each.name), replace(options, **each.picks), each.name)
            for each in collection.members
        ]
        claims.add(tasks)
        first = tasks[0]
        with contextlib.suppress(TilepipeError):  # which its own run will report
            with_fit_kernels(recipe, lambda: [make_job(first.input, first.output, recipe, first.options or options)])
        return _sum_up(run_all(tasks, recipe), report)
    if options.layout not in ("auto", "ome"):
        raise RequestError(f"only --layout ome holds several images; put {SERIES} into the output's name for one each")
    container = container_for(output)(output, input, collection, options.overwrite, options.update)
    # Whatever an earlier run of this job has built is kept, also under --overwrite.
    own = replace(options, layout="ome", overwrite=False, update=True)
    tasks = [
        Task.of(task.input, container.place_of(each), replace(own, **each.picks), each.name)
        for each in collection.members
    ]
    jobs = with_fit_kernels(recipe, partial(_jobs, container, tasks, recipe, member_records(output)))
    if is_done := container.is_done(images := list(map(_image_of, jobs))):
        report["status"] = "up to date"
        for member, job in zip(collection.members, jobs, strict=True):
            in_place = replace(job.output, path=output / member.path)
            carry_labels(replace(job, output=in_place, options=options), run_all, report)
    elif output.exists():
        images = list(map(_image_of, _jobs(container, tasks, recipe, {})))
    if options.dry_run:
        _sum_up(run_all(tasks, recipe), report)
        report["status"] = "up to date" if is_done else "planned"
        report["plan"] = f"{len(tasks):,} images into {output}; the first:\n{report['plan']}"
    elif not is_done or container.has_leftovers(images):
        with container.claim(images) as is_needed:
            if is_needed:
                _sum_up(run_all(tasks, recipe), report)
                container.finish(images)
            report["status"] = "finished" if is_needed else "up to date"
    return None


def _with_series(output: Location, name: str) -> Location:
    if isinstance(output, Url):
        return Url(output.bucket) / output.key.replace(SERIES, name)
    return Path(str(output).replace(SERIES, name))


@snapshot(is_fresh=True)
def label_tasks(job: Job) -> list[Task]:
    """For a finished output: the labels that its record promises. They are copied by a window of one pixel."""
    record = finished_record(job.output.path) if job.output.labels and not job.options.dry_run else None
    if record is None or not record.get(LABELS):
        return []
    arrays, storage = labels_of(job.source), record["storage"]
    options = JobOptions(
        **{key: getattr(job.options, key) for key in options_of(ClusterOptions)},
        **{key: storage[key] for key in ("zarr_format", "codec")},
        layout="ome",
        pyramid=storage["levels"] > 1,
        nodata="none",
        update=job.options.update,
    )
    return [
        Task.of(
            job.source.path, job.output.path / LABELS / name, replace(options, array=arrays[name]), f"{LABELS}/{name}"
        )
        for name in record[LABELS]
        if name in arrays
    ]


def carry_labels(job: Job, run_all: RunAll, report: Report) -> None:
    """Viewers find them once the group lists them, which comes last."""
    if not (tasks := label_tasks(job)):
        return
    if any(each["status"] == "finished" for each in run_all(tasks, Recipe(_COPY))):
        report["status"] = "finished"
    folder, version = job.output.path / LABELS, job.output.work["storage"]["zarr_format"]
    names = [str(relative(task.output, folder)) for task in tasks]
    groups: dict[str, dict[str, Any]] = {str(each): {} for name in names for each in Path(name).parents[:-1]}
    with writing(job.output.path), snapshot(is_fresh=True):
        for group, attributes in (groups | {"": {LABELS: names}}).items():
            if not any(is_there(folder / group / name) for name in ZARR_METADATA):
                for name, document in reversed(group_documents(group, version, ome_group(attributes, version)).items()):
                    write_json(folder / name, document)


def _jobs(container: Container, tasks: Sequence[Task], recipe: Recipe, records: dict[str, Any]) -> list[Job]:
    jobs, parts = [], set[Location]()
    for member, task in zip(container.collection.members, tasks, strict=True):
        assert task.options is not None
        record = records.get(member.path)
        jobs.append(make_job(task.input, task.output, recipe, task.options, [record] if record else []))
        parts.update(part for source in jobs[-1].sources.values() for part in source.parts)
    for part in parts:
        check_output_path(container.path, part)
    return jobs


def _image_of(job: Job) -> Image:
    return Image(job.output, job.choice.arrangement.names, job.choice.arrangement.shape(job.region.shape), job.metadata)


def _sum_up(images: list[Report], report: Report) -> None:
    statuses = {each["status"] for each in images}
    report["status"] = next((each for each in ("planned", "finished") if each in statuses), "up to date")
    for key in "pixels", "tiles", "tiles_kept", "tiles_computed":
        report[key] = sum(each[key] or 0 for each in images)
    for key in "saturated", "missing":
        report[key] = sum(counts) if (counts := [each[key] for each in images if each[key] is not None]) else None
    for key in "backend", "decode", "encode", "plan":
        report[key] = next(filter(None, (each[key] for each in images)), None)
    report.update(notes=list(dict.fromkeys(note for each in images for note in each["notes"])), images=images)
