"""What a job computes and how it is stored, which is its identity. Where and how fast is the plan's matter."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from tilepipe.checkpoint.manifest import read_manifest
from tilepipe.checkpoint.record import Record, describes, finished_record, is_whole, job_hash
from tilepipe.errors import InputError, RequestError
from tilepipe.formats.collections import labels_of
from tilepipe.formats.file_patterns import check_outputs_are_no_members
from tilepipe.formats.identity import InputIdentity
from tilepipe.formats.inputs import open_image
from tilepipe.formats.metadata import GEOSPATIAL, Metadata
from tilepipe.formats.out_nodata import OutNodata, make_out_nodata
from tilepipe.formats.sinks.choice import sink_for
from tilepipe.formats.sinks.sink import Sink, check_output_path
from tilepipe.formats.source import Source
from tilepipe.geometry.axes import WindowAxes
from tilepipe.geometry.axis_names import Names, axis_named, role_of, window_axes
from tilepipe.geometry.pixels import json_number
from tilepipe.geometry.regions import Region, Shape
from tilepipe.graph.graph import INPUT, Graph
from tilepipe.graph.ops import Filter, Op, Pixels, Reduction
from tilepipe.graph.recipes import Recipe, to_stored
from tilepipe.ops.missing import MissingPolicy
from tilepipe.ops.program import Pin, Pins, ProgramFilter
from tilepipe.options import ImageOptions, JobOptions, options_of
from tilepipe.planner.images import gather_images
from tilepipe.planner.layout_choice import LayoutChoice, needs_fill
from tilepipe.planner.resources import Load
from tilepipe.planner.result_view import ResultView
from tilepipe.planner.tiler import Tiler
from tilepipe.storage.paths import is_inside, is_url, locate, locate_output
from tilepipe.storage.retries import retried
from tilepipe.storage.snapshots import snapshot
from tilepipe.storage.urls import Location, Url
from tilepipe.values import PathLike, as_number, whole_numbers

# By the names of their steps; a lone one of the last step has none.
Outputs = Mapping[str | None, PathLike | Url]

_STORAGE_DEFAULTS = ("layout", "zarr_format", "codec", "pyramid")


@dataclass(frozen=True)
class Job:
    """For one output. Its regions and tiles are along all of the scene's axes, whichever the output keeps."""

    sources: Mapping[str, Source]
    input_pixels: Pixels
    graph: Graph
    key: str  # of the result
    region: Region  # of it that is wanted
    output: Sink
    out_nodata: OutNodata | None
    axis_names: Names
    choice: LayoutChoice
    tiler: Tiler
    metadata: Metadata  # the result's
    options: JobOptions
    recipe: dict[str, Any]  # as JSON
    notes: tuple[str, ...]
    name: str | None = None  # among several outputs

    @property
    def source(self) -> Source:
        return self.sources[INPUT]

    @property
    def pixels(self) -> int:
        return self.region.size

    @property
    def result(self) -> Pixels:
        """As the layout is given it."""
        return _result(self.graph.ops[self.key], self.out_nodata)

    def load(self, images: float) -> Load:
        """Of so many images like this one."""
        steps = (op.step for op in self.graph.of_kind(Filter).values())
        pixels = max(need.size for need in self.graph.needs({self.key: self.region}).values())
        values = sum(step.window.count for step in steps if isinstance(step, ProgramFilter))
        calls, pixels = self.graph.calls, pixels if self.graph.of_kind(Reduction) else self.pixels
        cpu_only = next((f"{each.function.name} is not traced" for each in calls), "")
        seconds = sum(each.seconds for each in calls if not each.is_compiled) * all(each.can_travel for each in calls)
        is_remote = any(map(is_url, (self.output.path, *(each.path for each in self.sources.values()))))
        return Load(pixels, values, images, cpu_only, seconds * pixels, is_remote)


class Inputs(NamedTuple):
    input: InputIdentity
    others: Mapping[str, InputIdentity]


class _Resolved(NamedTuple):
    """What an earlier run made of the options that were left to it. None is for today's default."""

    axes: Names | None = None
    layout: str | None = None
    zarr_format: int | None = None
    codec: str | None = None
    pyramid: bool | None = None
    levels: int | None = None
    seeks_fill: bool | None = None
    pinned: Pins | None = None

    @classmethod
    def of(cls, record: Record) -> "_Resolved":
        storage = record["storage"]
        version, codec, levels = storage["zarr_format"], storage["codec"], storage["levels"]
        axes, reason = tuple(record["axes"]), "the output was begun so"
        pinned = tuple((step["trace"], Pin(step["tier"], reason)) for step in record["steps"] if "tier" in step)
        return cls(axes, record["layout"], version, codec, levels > 1, levels, "fill" in storage, pinned)


@snapshot()
def make_jobs(input: PathLike | Url, outputs: Outputs, recipe: Recipe, options: JobOptions) -> list[Job]:
    """A job for each output, from images that are opened once."""
    parts = {name: recipe.part(name, options.with_ or ()) for name in outputs}
    inputs = open_inputs(input, options, [image for part in parts.values() for image in part.images])
    paths = list(map(locate_output, outputs.values()))
    for one, other in itertools.permutations(paths, 2):
        if is_inside(one, other):
            raise RequestError(f"the outputs {one} and {other} would be in each other's way; give each its own path")
    for path, each in itertools.product(paths, (inputs.input, *inputs.others.values())):
        _check_apart(path, each.source)
    # Also those that these outputs do not need.
    for path, image in itertools.product(paths, (options.with_ or {}).values()):
        check_output_path(path, locate(image))
    return [
        replace(_settled(inputs, path, parts[name], options, None), name=name)
        for name, path in zip(outputs, paths, strict=True)
    ]


@snapshot()
def make_job(
    input: PathLike | Url,
    output: PathLike | Url,
    recipe: Recipe,
    options: JobOptions,
    records: list[dict[str, Any]] | None = None,
) -> Job:
    """Reads the inputs' headers, and writes nothing. A job that the output holds keeps its hash and its defaults.

    `records` stand for the output's own, where that is one image among several.
    """
    part, path = recipe.part(None, options.with_ or ()), locate_output(output)
    inputs = open_inputs(input, options, part.images)
    for each in inputs.input, *inputs.others.values():
        _check_apart(path, each.source)
    return _settled(inputs, path, part, options, records)


@snapshot()
def recorded_job(inputs: Inputs, path: Location, recipe: Recipe, options: JobOptions, record: Record) -> Job:
    """The job of a finished output, with all as its record has it."""
    identity = inputs.input
    if not identity.is_read_alike(record["input"]):
        missing = record["missing"]
        source = replace(identity.source, has_mask=identity.source.has_mask and "mask" in missing, unread_missing=None)
        identity = InputIdentity(
            replace(source, nodata=None if missing["nodata"] is None else as_number("nodata", missing["nodata"]))
        )
    if record.get("format") == 1 and identity.source.has_near_nodata:  # which took only the value itself
        identity = InputIdentity(replace(identity.source, has_near_nodata=False))
    job = _job(inputs._replace(input=identity), path, recipe, options, False, _Resolved.of(record))
    if (difference := job.output.other_difference(record)) is not None:
        raise InputError(f"there is {difference}")
    if not _is_of(record, job):
        raise RequestError("the steps are not those that made it; a function, or what it reads, has changed since")
    return _with_hash(job, record["job"])


@snapshot()
def open_inputs(input: PathLike | Url, options: JobOptions, images: Iterable[str]) -> Inputs:
    """`images` are those of the options' that are needed."""
    source = retried(partial(open_image, input, options))
    identity = InputIdentity(source, is_picked=(options.series, options.level, options.array) != (None, 0, None))
    return Inputs(identity, open_others(options, images))


def open_others(options: JobOptions, images: Iterable[str]) -> dict[str, InputIdentity]:
    paths = {name: (options.with_ or {})[name] for name in images}
    return {name: InputIdentity(retried(partial(open_image, path, ImageOptions()))) for name, path in paths.items()}


def _check_apart(output: Location, source: Source) -> None:
    check_outputs_are_no_members([source.path], [output])
    for part in source.parts:
        check_output_path(output, part)


def _settled(
    inputs: Inputs, path: Location, recipe: Recipe, options: JobOptions, records: list[dict[str, Any]] | None
) -> Job:
    identity, inputs = inputs.input, inputs._replace(others={name: inputs.others[name] for name in recipe.images})
    if records is None:
        records = sink_for(path).records_at(path, overwrite=options.overwrite)
    is_named_ome = path.name.lower().endswith((".ome.zarr", ".ome.tif", ".ome.tiff")) and all(
        each.get("layout") == "ome" for each in records
    )
    build = partial(_job, inputs, path, recipe, options, is_named_ome)
    job = build(_Resolved())
    for record in records:
        # What is finished and overwritten is made as it would be today.
        is_kept = not options.overwrite or record != finished_record(path)
        variants = itertools.chain([job], _variants(build, record, path, options) if is_kept else ())
        is_alike = identity.is_same(record["input"]) and job.output.other_difference(record) is None
        if same := is_alike and next((each for each in variants if _is_of(record, each)), None):
            return _with_hash(same, record["job"])
    if any(record["job"] == job.output.job for record in records):
        # Of inputs that have the same fingerprints.
        others = {name: each.to_json() for name, each in inputs.others.items()}
        return _with_hash(job, job_hash(job.output.job, identity.to_json(), others))
    return job


def _result(last: Op, out_nodata: OutNodata | None) -> Pixels:
    return last.pixels if out_nodata is None else Pixels(out_nodata.dtype, MissingPolicy(out_nodata.value))


def _is_of(record: Record, job: Job) -> bool:
    return describes(record, job.output.work)


def _with_hash(job: Job, job_hash: str) -> Job:
    return replace(job, output=replace(job.output, job=job_hash))


def _variants(build: Callable[[_Resolved], Job], record: Record, path: Location, options: JobOptions) -> Iterator[Job]:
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
    inputs: Inputs, path: Location, recipe: Recipe, options: JobOptions, is_named_ome: bool, resolved: _Resolved
) -> Job:
    (identity, others), sink = inputs, sink_for(path)
    images = gather_images(
        identity.source, {name: each.source for name, each in others.items()}, options, resolved.axes
    )
    source, names = images.sources[INPUT], images.scene.names
    taken = {key: value for key, value in resolved._asdict().items() if value is not None}
    storage = replace(options, **{key: taken[key] for key in taken.keys() & _STORAGE_DEFAULTS})
    is_geo = storage.layout == "geo" or (
        storage.layout == "auto" and images.metadata.domain == GEOSPATIAL and not is_named_ome
    )
    scene = replace(images.scene, pinned=tuple(recipe.pinned.items()) if resolved.pinned is None else resolved.pinned)
    graph, result, built = recipe.build(
        scene, is_marked=options.out_nodata is not None, holds_mask=is_geo or not sink.is_tiff
    )
    halo = tuple(map(max, zip(*graph.halos.values(), strict=True)))
    if source.gap and halo[len(names) - len(identity.source.shape)] and not (options.axes or resolved.axes):
        raise RequestError(
            f"in {source.path} {source.gap}, so a window would join planes that are no neighbours; "
            "add the missing ones, or name the axes with --axes to take the files as they are"
        )
    records, view = graph.steps(), ResultView.of(images, result, options)
    region, is_tiff = view.region, sink.is_tiff
    choice = view.layout(storage, is_named_ome=is_named_ome, is_tiff=is_tiff)
    metadata, outdated = view.described(graph, choice)
    out_nodata = (
        None if options.out_nodata is None else make_out_nodata(options.out_nodata, graph.ops[result.key], names)
    )
    pixels = _result(graph.ops[result.key], out_nodata)
    seeks_fill = taken.get("seeks_fill", needs_fill(choice, choice.arrangement.shape(region.shape), metadata, *pixels))
    choice = replace(choice, level_count=taken.get("levels", choice.level_count), seeks_fill=seeks_fill)

    # Viewers fetch one channel at one time.
    apart = tuple(axis for axis, name in enumerate(names) if role_of(name) in ("t", "c") and choice.name != "array")
    (spatial, z_guess), spanned = _tiled_axes(names, halo, options), choice.arrangement.inner_axes
    tiler = Tiler(result.shape, region, source.chunk_shape, halo, spatial, options.chunk, spanned, apart)
    if choice.tiff_tile:
        tiler = replace(tiler, asked_chunk=choice.tiff_tile, samples=choice.arrangement.samples)
    work: dict[str, Any] = {
        "steps": records,
        **images.work,
        "dtype": pixels.true_type.name,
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
    if region.shape != result.shape:
        work["region"] = [[span.start, span.stop] for span in region.slices]
    if out_nodata is not None:
        work["out_nodata"] = json_number(out_nodata.value)
    given = {key: to_stored(getattr(options, key)) for key, each in options_of(options).items() if each.is_recorded}
    given["with_"] = to_stored({name: str(each.source.path) for name, each in others.items()} or None)
    fingerprints = [identity.fingerprint, *(each.fingerprint for each in others.values())]
    new_hash = job_hash(fingerprints if others else identity.fingerprint, source.choice, work)
    output = sink(path, new_hash, identity, work, given, options.overwrite, options.update, others)
    is_on_grid = options.axes is None and region.shape == identity.source.shape and not result.lacks
    output, unlabelled = _with_labels(output, identity.source, choice, is_on_grid)
    notes = *images.notes, *unlabelled, *built, *z_guess, *choice.notes, *view.notes, *outdated
    stored = {"steps": recipe.stored, "options": given}
    told = output, out_nodata, names, choice, tiler, metadata, options, stored, tuple(dict.fromkeys(notes))
    return Job(images.sources, images.scene.images[INPUT].pixels, graph, result.key, region, *told)


def _tiled_axes(names: Names, halo: Shape, options: JobOptions) -> tuple[WindowAxes, tuple[str, ...]]:
    """Those that the sides of --tile and --chunk go along. Without a z, a window's other axis takes its place."""
    flat, z = window_axes(names, False)[0], axis_named("z", names)
    deep = [axis for axis, reach in enumerate(halo) if reach and axis not in flat.zyx]
    if deep and (z is None or z in deep or 3 not in _counts_of_sides(options)):
        return WindowAxes(len(names), (z if z in deep else deep[0], *flat.zyx[1:])), ()
    return window_axes(names, 3 in _counts_of_sides(options))


def _counts_of_sides(options: JobOptions) -> list[int]:
    return [len(whole_numbers("tile", sides)) for sides in (options.tile, options.chunk) if sides is not None]


def _with_labels(output: Sink, source: Source, choice: LayoutChoice, is_on_grid: bool) -> tuple[Sink, list[str]]:
    if not (names := tuple(labels_of(source))):
        return output, []
    if is_on_grid and source.shape == source.levels[0] and choice.name == "ome" and not choice.tiff_tile:
        return replace(output, labels=names), []
    return output, ["the input's labels are carried only into an OME-Zarr of the same grid"]
