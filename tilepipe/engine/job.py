"""What a job computes and how it is stored, which is its identity. Where and how fast is the plan's matter."""

import hashlib
import json
import math
from dataclasses import dataclass
from functools import partial
from typing import Any

from tilepipe.engine.tiling import Tiler
from tilepipe.errors import InputError, first_line
from tilepipe.filters.chain import Step, halo_of, pixels_after
from tilepipe.filters.missing import MissingPolicy
from tilepipe.filters.recipes import Recipe, to_stored
from tilepipe.geometry.axis_names import Names, name_axes, role_of, window_axes
from tilepipe.geometry.windows import whole_numbers
from tilepipe.io.layouts import carrying
from tilepipe.io.layouts.choosing import LayoutChoice, StorageOptions, choose_layout
from tilepipe.io.masks import with_missing_marked
from tilepipe.io.metadata import Metadata
from tilepipe.io.opening import PathLike, local_path, open_source
from tilepipe.io.output import FORMAT_VERSION, Output, check_output_path
from tilepipe.io.retrying import retried
from tilepipe.io.source import Source
from tilepipe.version import __version__

# Those that a job's identity follows from.
_DECIDING_OPTIONS = ("nodata", "holes", "axes", "series", "level", "array", *StorageOptions._fields)


@dataclass(frozen=True)
class JobOptions:
    """As the user gave them."""

    nodata: Any = "auto"
    holes: Any = "keep"
    axes: Any = None
    series: Any = None
    level: Any = 0
    array: Any = None
    layout: Any = "auto"
    zarr_format: Any = None
    codec: Any = None
    chunk: Any = None
    pyramid: Any = None
    tile: Any = None
    batch: Any = None
    overwrite: bool = False
    update: bool = False


@dataclass(frozen=True)
class Job:
    source: Source
    output: Output
    steps: tuple[Step, ...]
    missing: MissingPolicy
    axis_names: Names  # the input's
    choice: LayoutChoice
    tiler: Tiler
    metadata: Metadata  # the result's
    options: JobOptions
    recipe: dict[str, Any]  # as JSON
    notes: tuple[str, ...]

    @property
    def pixels(self) -> int:
        return math.prod(self.source.shape)

    def has_input_changed(self) -> bool:
        return _fingerprint(self.source) != str(self.output.record["input"]["fingerprint"])


def make_job(input: PathLike, output: PathLike, recipe: Recipe, options: JobOptions) -> Job:
    """Reads the input's header, and writes nothing."""
    source = retried(partial(open_source, input, series=options.series, level=options.level, array=options.array))
    destination = local_path(output)
    for part in source.parts:
        check_output_path(destination, part)
    source, missing = with_missing_marked(source, options.nodata, options.holes)
    steps = recipe.steps(source.dtype, missing)
    names, guesses = name_axes(source.shape, source.axis_names, options.axes)
    asked = {"tile": options.tile, "chunk": options.chunk}
    sizes = [whole_numbers(name, sides) for name, sides in asked.items() if sides is not None]
    spatial, z_guess = window_axes(names, any(step.window.shape[0] > 1 for step in steps) or 3 in map(len, sizes))
    metadata, contradicted = carrying.named(source.metadata, source.shape, source.axis_names, names)
    storage = StorageOptions(*(getattr(options, name) for name in StorageOptions._fields))
    choice = choose_layout(storage, metadata.domain, source.shape, names)
    records = [step.to_json() for step in steps]
    metadata, outdated = carrying.of_result(metadata, records, source.axis_names, choice.arrangement)

    # Viewers fetch one channel at one time.
    apart = tuple(axis for axis, name in enumerate(names) if role_of(name) in ("t", "c") and choice.name != "array")
    halo = spatial.spread(halo_of(steps), 0)
    tiler = Tiler(source.shape, source.grain, halo, spatial, options.chunk, choice.arrangement.inner_axes, apart)
    dtype, marked = pixels_after(steps, source.dtype, missing)
    identity = {
        "steps": records,
        "missing": missing.to_json(),
        "axes": list(names),
        "dtype": marked.true_type(dtype).name,
        "layout": choice.name,
        "storage": {
            "axes": choice.arrangement.groups,
            "zarr_format": choice.zarr_format,
            "codec": str(choice.codec),
            "levels": choice.level_count,
            **({} if options.chunk is None else {"chunk": choice.arrangement.shape(tiler.chunk(source.shape))}),
        },
    }
    target = Output(destination, _record(source, identity), options.overwrite, options.update)
    stored = {"steps": recipe.stored, "options": {key: to_stored(getattr(options, key)) for key in _DECIDING_OPTIONS}}
    notes = *source.notes, *guesses, *z_guess, *choice.notes, *contradicted, *outdated
    return Job(source, target, steps, missing, names, choice, tiler, metadata, options, stored, notes)


def _record(source: Source, identity: dict[str, Any]) -> dict[str, Any]:
    """The output's `tilepipe` attribute."""
    fingerprint = _fingerprint(source)
    return {
        "format": FORMAT_VERSION,
        "version": __version__,
        "job": hashlib.sha256(json.dumps([fingerprint, source.choice, identity], sort_keys=True).encode()).hexdigest(),
        "input": {"path": str(source.path), **source.choice, "fingerprint": fingerprint},
        **identity,
    }


def _fingerprint(source: Source) -> str:
    try:
        return retried(source.fingerprint)
    except OSError as error:
        raise InputError(f"cannot read {error.filename or source.path}: {first_line(error)}") from error
