"""Jobs of several images: a plate's fields or a file's series, and the labels that follow an image."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tilepipe.checkpoint.collection import member_records
from tilepipe.checkpoint.record import finished_record
from tilepipe.errors import RequestError
from tilepipe.formats.collections import LABELS, Collection, labels_of
from tilepipe.formats.layouts.ome import ome_group
from tilepipe.formats.layouts.stored_array import group_documents
from tilepipe.formats.sinks.container import Container, Image, container_for
from tilepipe.formats.sinks.sink import check_output_path, writing
from tilepipe.formats.tiff.kept_file import keeping_open
from tilepipe.ops.recipes import Recipe
from tilepipe.options import SERIES, ClusterOptions, JobOptions, options_of
from tilepipe.pipeline.outputs import Claims, Pair
from tilepipe.planner.job import Job, make_job
from tilepipe.runtime.reports import Report
from tilepipe.storage.atomic_files import write_json
from tilepipe.storage.paths import ZARR_METADATA, local_path

# Gives a report for each pair. Once all have been tried, it raises the first error.
RunAll = Callable[[Sequence[Pair], Recipe], list[Report]]

_COPY = {"filter": "median", "size": 1}


@keeping_open()
def run_collection(
    pair: Pair,
    collection: Collection,
    recipe: Recipe,
    options: JobOptions,
    run_all: RunAll,
    report: Report,
    claims: Claims,
) -> None:
    input, output = local_path(pair.input), local_path(pair.output)
    check_output_path(output, input)
    report.update(input=str(input), output=str(output))
    if SERIES in str(output):
        pairs = [
            Pair(pair.input, Path(str(output).replace(SERIES, each.name)), replace(options, **each.picks), each.name)
            for each in collection.members
        ]
        claims.add(pairs)
        return _sum_up(run_all(pairs, recipe), report)
    if options.layout not in ("auto", "ome"):
        raise RequestError(f"only --layout ome holds several images; put {SERIES} into the output's name for one each")
    container = container_for(output)(output, input, collection, options.overwrite, options.update)
    # Whatever an earlier run of this job has built is kept, also under --overwrite.
    own = replace(options, layout="ome", overwrite=False, update=True)
    pairs = [
        Pair(pair.input, container.place_of(each), replace(own, **each.picks), each.name) for each in collection.members
    ]
    jobs = _jobs(container, pairs, recipe, member_records(output))
    if is_done := container.is_done(images := list(map(_image_of, jobs))):
        report["status"] = "up to date"
        for member, job in zip(collection.members, jobs, strict=True):
            in_place = replace(job.output, path=output / member.path)
            carry_labels(replace(job, output=in_place, options=options), run_all, report)
    elif output.exists():
        images = list(map(_image_of, _jobs(container, pairs, recipe, {})))
    if options.dry_run:
        _sum_up(run_all(pairs, recipe), report)
        report["status"] = "up to date" if is_done else "planned"
        report["plan"] = f"{len(pairs):,} images into {output}; the first:\n{report['plan']}"
    elif not is_done or container.has_leftovers(images):
        with container.claim(images) as is_needed:
            if is_needed:
                _sum_up(run_all(pairs, recipe), report)
                container.finish(images)
            report["status"] = "finished" if is_needed else "up to date"
    return None


def label_pairs(job: Job) -> list[Pair]:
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
        Pair(job.source.path, job.output.path / LABELS / name, replace(options, array=arrays[name]), f"{LABELS}/{name}")
        for name in record[LABELS]
        if name in arrays
    ]


def carry_labels(job: Job, run_all: RunAll, report: Report) -> None:
    """Viewers find them once the group lists them, which comes last."""
    if not (pairs := label_pairs(job)):
        return
    if any(each["status"] == "finished" for each in run_all(pairs, Recipe(_COPY))):
        report["status"] = "finished"
    folder, version = job.output.path / LABELS, job.output.work["storage"]["zarr_format"]
    names = [str(pair.output.relative_to(folder)) for pair in pairs]
    groups: dict[str, dict[str, Any]] = {str(each): {} for name in names for each in Path(name).parents[:-1]}
    with writing(job.output.path):
        for group, attributes in (groups | {"": {LABELS: names}}).items():
            if not any(os.path.exists(folder / group / name) for name in ZARR_METADATA):  # noqa: PTH110
                for name, document in reversed(group_documents(group, version, ome_group(attributes, version)).items()):
                    write_json(folder / name, document)


def _jobs(container: Container, pairs: Sequence[Pair], recipe: Recipe, records: dict[str, Any]) -> list[Job]:
    jobs, parts = [], set[Path]()
    for member, pair in zip(container.collection.members, pairs, strict=True):
        assert pair.options is not None
        record = records.get(member.path)
        jobs.append(make_job(pair.input, pair.output, recipe, pair.options, [record] if record else []))
        parts.update(jobs[-1].source.parts)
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
    for key in "backend", "decode", "encode", "plan":
        report[key] = next(filter(None, (each[key] for each in images)), None)
    report.update(notes=list(dict.fromkeys(note for each in images for note in each["notes"])), images=images)
