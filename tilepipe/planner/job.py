"""What a job computes and how it is stored, which is its identity. Where and how fast is the plan's matter."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tilepipe.checkpoint.manifest import read_manifest
from tilepipe.checkpoint.record import Record, describes, finished_record, is_whole, job_hash
from tilepipe.errors import RequestError
from tilepipe.formats import result_metadata
from tilepipe.formats.collections import labels_of
from tilepipe.formats.file_patterns import check_outputs_are_no_members
from tilepipe.formats.identity import InputIdentity
from tilepipe.formats.inputs import open_image
from tilepipe.formats.masks import with_mask_filled
from tilepipe.formats.metadata import Metadata
from tilepipe.formats.out_nodata import OutNodata, make_out_nodata
from tilepipe.formats.pixel_size import pixel_sizes
from tilepipe.formats.region_metadata import cropped, with_pixel_origins
from tilepipe.formats.sinks.choice import sink_for
from tilepipe.formats.sinks.sink import Sink, check_output_path
from tilepipe.formats.sinks.tiff.sink import TiffSink
from tilepipe.formats.source import Source
from tilepipe.formats.unscaling import unscaled
from tilepipe.geometry.axis_names import Names, name_axes, role_of, window_axes
from tilepipe.geometry.pixels import json_number
from tilepipe.geometry.regions import Region
from tilepipe.graph.recipes import Recipe, to_stored
from tilepipe.ops.missing import MissingPolicy
from tilepipe.ops.passes import Step, halo_of, pixels_after
from tilepipe.ops.program import ProgramFilter
from tilepipe.options import JobOptions, options_of
from tilepipe.planner.layout_choice import LayoutChoice, choose_layout, needs_fill
from tilepipe.planner.region_choice import choose_region
from tilepipe.planner.resources import Load
from tilepipe.planner.tiler import Tiler
from tilepipe.storage.paths import local_path
from tilepipe.storage.retries import retried
from tilepipe.values import PathLike, as_number, whole_numbers

_STORAGE_DEFAULTS = ("layout", "zarr_format", "codec", "pyramid")


@dataclass(frozen=True)
class Job:
    source: Source
    region: Region  # of the input, whose result is wanted
    output: Sink
    steps: tuple[Step, ...]
    missing: MissingPolicy
    out_nodata: OutNodata | None
    axis_names: Names  # the input's
    choice: LayoutChoice
    tiler: Tiler
    metadata: Metadata  # the result's
    options: JobOptions
    recipe: dict[str, Any]  # as JSON
    notes: tuple[str, ...]

    @property
    def pixels(self) -> int:
        return self.region.size

    @property
    def result(self) -> tuple[np.dtype[Any], MissingPolicy]:
        """The type in which the layout is given the result, and how its missing pixels are marked."""
        return _result(self.steps, self.source, self.missing, self.out_nodata)

    def load(self, images: float) -> Load:
        """Of so many images like this one."""
        values = sum(step.window.count for step in self.steps if isinstance(step, ProgramFilter))
        return Load(self.pixels, values, images)


class _Resolved(NamedTuple):
    """What an earlier run made of the options that were left to it. None is for today's default."""

    axes: Names | None = None
    layout: str | None = None
    zarr_format: int | None = None
    codec: str | None = None
    pyramid: bool | None = None
    levels: int | None = None
    seeks_fill: bool | None = None

    @classmethod
    def of(cls, record: Record) -> "_Resolved":
        storage = record["storage"]
        version, codec, levels = storage["zarr_format"], storage["codec"], storage["levels"]
        return cls(tuple(record["axes"]), record["layout"], version, codec, levels > 1, levels, "fill" in storage)


def make_job(
    input: PathLike, output: PathLike, recipe: Recipe, options: JobOptions, records: list[dict[str, Any]] | None = None
) -> Job:
    """Reads the input's header, and writes nothing. A job that the output holds keeps its hash and its defaults.

    `records` stand for the output's own, where that is one image among several.
    """
    identity, path = open_input(input, options), local_path(output)
    check_outputs_are_no_members([identity.source.path], [path])
    for part in identity.source.parts:
        check_output_path(path, part)
    if records is None:
        records = sink_for(path).records_at(path, overwrite=options.overwrite)
    is_named_ome = path.name.lower().endswith((".ome.zarr", ".ome.tif", ".ome.tiff")) and all(
        each.get("layout") == "ome" for each in records
    )
    build = partial(_job, identity, path, recipe, options, is_named_ome)
    job = build(_Resolved())
    for record in records:
        # What is finished and overwritten is made as it would be today.
        is_kept = not options.overwrite or record != finished_record(path)
        variants = itertools.chain([job], _variants(build, record, path, options) if is_kept else ())
        same = identity.is_same(record["input"]) and next((each for each in variants if _is_of(record, each)), None)
        if same:
            return _with_hash(same, record["job"])
    if any(record["job"] == job.output.job for record in records):
        # Of an input that has the same fingerprint.
        return _with_hash(job, job_hash(job.output.job, identity.to_json(), {}))
    return job


def recorded_job(identity: InputIdentity, path: Path, recipe: Recipe, options: JobOptions, record: Record) -> Job:
    """The job of a finished output, with all as its record has it."""
    if not identity.is_read_alike(record["input"]):
        missing = record["missing"]
        source = replace(identity.source, has_mask=identity.source.has_mask and "mask" in missing, unread_missing=None)
        identity = InputIdentity(
            replace(source, nodata=None if missing["nodata"] is None else as_number("nodata", missing["nodata"]))
        )
    if record.get("format") == 1 and identity.source.has_near_nodata:  # which took only the value itself
        identity = InputIdentity(replace(identity.source, has_near_nodata=False))
    job = _job(identity, path, recipe, options, False, _Resolved.of(record))
    if not _is_of(record, job):
        raise RequestError("the steps are not those that made it; a function, or what it reads, has changed since")
    return _with_hash(job, record["job"])


def open_input(input: PathLike, options: JobOptions) -> InputIdentity:
    source = retried(partial(open_image, input, options))
    return InputIdentity(source, is_picked=(options.series, options.level, options.array) != (None, 0, None))


def _result(
    steps: tuple[Step, ...], source: Source, missing: MissingPolicy, out_nodata: OutNodata | None
) -> tuple[np.dtype[Any], MissingPolicy]:
    if out_nodata is None:
        return pixels_after(steps, source.dtype, missing)
    return out_nodata.dtype, MissingPolicy(out_nodata.value, missing.holes)


def _is_of(record: Record, job: Job) -> bool:
    return describes(record, job.output.work)


def _with_hash(job: Job, job_hash: str) -> Job:
    return replace(job, output=replace(job.output, job=job_hash))


def _variants(build: Callable[[_Resolved], Job], record: Record, path: Path, options: JobOptions) -> Iterator[Job]:
    """The job under the defaults that an earlier run had, for the options that neither run was given."""
    then = record.get("options")
    if "tiles" not in record and (manifest := read_manifest(path, record)) is not None:
        then = manifest.content.get("recipe", {}).get("options")
    given = {
        key: None
        for key in ("axes", *_STORAGE_DEFAULTS)
        if any(each not in (None, "auto") for each in (getattr(options, key), (then or {}).get(key)))
    }
    # A marker of format 1 has only a hash to tell which they were.
    tried = itertools.product(["array", "ome", "geo"], [2, 3], ["blosc-zstd"], [False, True], [None], [False])
    for resolved in [_Resolved.of(record)] if is_whole(record) else (_Resolved(None, *each) for each in tried):
        with contextlib.suppress(RequestError):
            yield build(resolved._replace(**given, levels=None if "pyramid" in given else resolved.levels))


def _job(
    identity: InputIdentity, path: Path, recipe: Recipe, options: JobOptions, is_named_ome: bool, resolved: _Resolved
) -> Job:
    source, missing = with_mask_filled(identity.source, options.nodata, options.holes)
    names, guesses = (resolved.axes, ()) if resolved.axes else name_axes(source.shape, source.axis_names, options.axes)
    if len(names) != len(source.shape):
        raise RequestError(f"{source.path} has {len(source.shape)} axes, not {len(names)}")
    metadata, contradicted = result_metadata.named(source.metadata, source.shape, source.axis_names, names)
    region, clipped = choose_region(options, source.shape, names, metadata.georeference)
    declared, is_unscaled = missing, options.unscale and bool(metadata.scalings)
    if options.unscale:
        source, missing, metadata = unscaled(source, missing, metadata, names)
    spacing = pixel_sizes(metadata, source.shape, names)
    steps = recipe.steps(source.dtype, missing, spacing, is_marked=options.out_nodata is not None)
    sizes = [whole_numbers("tile", sides) for sides in (options.tile, options.chunk) if sides is not None]
    spatial, z_guess = window_axes(names, any(step.window.shape[0] > 1 for step in steps) or 3 in map(len, sizes))
    if source.gap and spatial.spread(halo_of(steps), 0)[0] and not (options.axes or resolved.axes):
        raise RequestError(
            f"in {source.path} {source.gap}, so a window would join planes that are no neighbours; "
            "add the missing ones, or name the axes with --axes to take the files as they are"
        )
    taken = {key: value for key, value in resolved._asdict().items() if value is not None}
    storage = replace(options, **{key: taken[key] for key in taken.keys() & _STORAGE_DEFAULTS})
    sink, metadata = sink_for(path), cropped(metadata, region, source.shape, source.axis_names, names)
    choice = choose_layout(storage, metadata, region.shape, names, is_named_ome=is_named_ome, is_tiff=sink is TiffSink)
    if choice.name == "ome":
        metadata = with_pixel_origins(metadata, region, names)
    records = [step.to_json() for step in steps]
    metadata, outdated = result_metadata.of_result(metadata, records, source.axis_names, choice.arrangement)
    out_nodata = None
    if options.out_nodata is not None:
        out_nodata = make_out_nodata(options.out_nodata, steps, (source.dtype, missing), source.shape, spatial, names)
    dtype, result_missing = _result(steps, source, missing, out_nodata)
    seeks_fill = taken.get(
        "seeks_fill", needs_fill(choice, choice.arrangement.shape(region.shape), metadata, dtype, result_missing)
    )
    choice = replace(choice, level_count=taken.get("levels", choice.level_count), seeks_fill=seeks_fill)

    # Viewers fetch one channel at one time.
    apart = tuple(axis for axis, name in enumerate(names) if role_of(name) in ("t", "c") and choice.name != "array")
    halo = spatial.spread(halo_of(steps), 0)
    spanned = choice.arrangement.inner_axes
    tiler = Tiler(source.shape, region, source.chunk_shape, halo, spatial, options.chunk, spanned, apart)
    if choice.tiff_tile:
        tiler = replace(tiler, asked_chunk=choice.tiff_tile, samples=choice.arrangement.samples)
    work: dict[str, Any] = {
        "steps": records,
        "missing": declared.to_json(),
        "axes": list(names),
        "dtype": result_missing.true_type(dtype).name,
        "layout": choice.name,
        "storage": {
            "axes": choice.arrangement.groups,
            "zarr_format": choice.zarr_format,
            "codec": str(choice.codec),
            "levels": choice.level_count,
            **({} if options.chunk is None else {"chunk": choice.arrangement.shape(tiler.chunk(region.shape))}),
            **({"fill": "unused value"} if seeks_fill else {}),
        },
    }
    if region.shape != source.shape:
        work["region"] = [[span.start, span.stop] for span in region.slices]
    if is_unscaled:
        work["unscale"] = True
    if out_nodata is not None:
        work["out_nodata"] = json_number(out_nodata.value)
    given = {key: to_stored(getattr(options, key)) for key, each in options_of(options).items() if each.is_recorded}
    new_hash = job_hash(identity.fingerprint, source.choice, work)
    output = sink(path, new_hash, identity, work, given, options.overwrite, options.update)
    output, unlabelled = _with_labels(output, source, choice, options.axes is None and tiler.shape == source.shape)
    notes = *source.notes, *unlabelled, *guesses, *z_guess, *choice.notes, *contradicted, *clipped, *outdated
    stored = {"steps": recipe.stored, "options": given}
    return Job(
        source, region, output, steps, missing, out_nodata, names, choice, tiler, metadata, options, stored, notes
    )


def _with_labels(output: Sink, source: Source, choice: LayoutChoice, is_on_grid: bool) -> tuple[Sink, list[str]]:
    if not (names := tuple(labels_of(source))):
        return output, []
    if is_on_grid and source.shape == source.levels[0] and choice.name == "ome" and not choice.tiff_tile:
        return replace(output, labels=names), []
    return output, ["the input's labels are carried only into an OME-Zarr of the same grid"]
