"""Every option, declared once. Its flag, its Python keyword, its pipeline key and its check all follow from here.

A check takes the value as Python has it or as it was typed. Nothing slow may be imported: `--help` reads this.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial, wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

from tilepipe import values
from tilepipe.compression import parse_codec
from tilepipe.errors import RequestError, require_choice
from tilepipe.values import PathLike, Sides, Spans

Check = Callable[[str, Any], Any]
Progress = Callable[[int, int], None]  # is told the pixels done, and the pixels in all
_Keywords = ParamSpec("_Keywords")
_Request = TypeVar("_Request")
_Result = TypeVar("_Result")

ALL_SERIES, SERIES = "all", "{series}"
_SIDES = "N|Y,X|Z,Y,X"


class Option(NamedTuple):
    default: Any
    check: Check
    metavar: str | None  # None for a switch
    help: str
    section: str | None  # of a pipeline file: "" for the top level, and None if it has no key there
    is_recorded: bool  # an output keeps it, since the result depends on it


def option(
    default: Any, check: Check | None, metavar: str | None, help: str, section: str | None = "", recorded: bool = False
) -> Any:
    """With no `check`, the choices are those that `metavar` lists."""
    check = check or partial(require_choice, choices=str(metavar).split("|"))
    return field(default=default, metadata={Option: Option(default, check, metavar, help, section, recorded)})


def spelling(name: str) -> str:
    """Of an option's flag and key. Python alone needs the underscore after `with`."""
    return name.rstrip("_")


def options_of(group: Any) -> dict[str, Option]:
    return {each.name: each.metadata[Option] for each in fields(group) if Option in each.metadata}


def _as_given(name: str, value: Any) -> Any:
    return value


def _series(name: str, value: object) -> int | str:
    return ALL_SERIES if str(value).strip().lower() == ALL_SERIES else values.index(name, value)


def _codec(name: str, value: object) -> str:
    return str(parse_codec(value))


def _zarr_format(name: str, value: object) -> int:
    return int(require_choice("Zarr format", str(value), ("2", "3")))


_recorded = partial(option, recorded=True)
_storage = partial(option, section="storage", recorded=True)
_cluster = partial(option, section="cluster")
_flag_only = partial(option, section=None)


@dataclass(frozen=True, kw_only=True)
class _Checked:
    def __post_init__(self) -> None:
        for name, declared in options_of(self).items():
            if (value := getattr(self, name)) is not declared.default:
                object.__setattr__(self, name, declared.check(name, value))


@dataclass(frozen=True, kw_only=True)
class StepOptions(_Checked):
    """The keys of a step. The filter checks them further, once it knows the image's type."""

    size: Any = option(None, values.extents, "K|Y,X|Z,Y,X|AXIS=K,...", "The window's sides, as in 15, t=301 or 25um.")
    footprint: Any = option("box", _as_given, "box|disk|FILE.npy", "The window's shape.")
    inner: Any = option(None, values.extents, "K|Y,X|Z,Y,X|AXIS=K,...", "Leave this much out of its middle: a ring.")
    along: Any = option(None, values.words, "AXIS,...", "Reduce these whole axes, in place of a window.")
    channels: Any = option(None, values.words, "N|NAME,...", "Filter only these, and pass the others through.")
    origin: Any = option(0, values.extents, _SIDES, "Shift the window, as in SciPy.")
    anchor: str = option("center", values.text, "center|corner", "corner puts a result at its window's first pixel.")
    mode: str | Mapping[str, str] = option(
        "reflect",
        values.mode,
        "MODE",
        "Beyond the edge: reflect, mirror, nearest, wrap, constant or interior; or by axis, as in x=wrap,y=nearest.",
    )
    cval: Any = option(0, _as_given, "VALUE", "The value for constant and interior.")
    even: str = option("upper", values.text, "upper|mean", "The median of an even count.")
    dtype: Any = option(None, _as_given, "TYPE", "The output's type, as in uint16; results round and saturate.")


@dataclass(frozen=True, kw_only=True)
class AccessOptions(_Checked):
    anonymous: bool = option(False, values.switch, None, "Read buckets with unsigned requests, as public ones allow.")


@dataclass(frozen=True, kw_only=True)
class ImageOptions(AccessOptions):
    axes: str | None = _recorded(None, values.text, "LETTERS", "Name the input's axes, as in zyx or yxc.")
    series: int | str | None = _recorded(None, _series, "N|all", "Pick an image of a TIFF that holds several, or all.")
    level: int = _recorded(0, values.index, "N", "Pick a pyramid level; 0 is the finest.")
    array: str | None = _recorded(None, values.text, "NAME", "Pick an image of a Zarr group, netCDF or HDF5.")
    mosaic: bool = _recorded(False, values.switch, None, "Take a folder or pattern of map tiles as one image.")


@dataclass(frozen=True, kw_only=True)
class ClusterOptions(_Checked):
    backend: str = _cluster("auto", None, "auto|cuda|cpu", "auto takes CUDA where it works; cuda never falls back.")
    devices: Sides | None = _cluster(None, values.integers, "N,N", "Which of the visible GPUs.  [default: all]")
    workers: int | None = _cluster(None, values.count, "N", "Worker processes in all; several may share a GPU.")
    streams: int | None = _cluster(None, values.count, "N", "Threads, each with its CUDA stream, for each GPU.")
    memory_limit: int | str | None = _cluster(
        None, values.byte_count, "SIZE", "Host memory for each machine, as in 4GB.  [default: 60%]"
    )
    scheduler: Any = _cluster(None, _as_given, "ADDRESS|FILE", "Use a Dask cluster that is already running.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.scheduler is not None and (self.workers, self.streams, self.devices) != (None, None, None):
            raise RequestError(
                "--devices, --workers and --streams shape a local cluster; leave them out with --scheduler"
            )
        if self.devices is not None and self.backend == "cpu":
            raise RequestError("--devices chooses GPUs; leave it out with --backend cpu")


@dataclass(frozen=True, kw_only=True)
class JobOptions(ClusterOptions, ImageOptions):
    region: Spans | None = _recorded(
        None, values.region, "Y0:Y1,X0:X1|AXIS=A:B,...", "Only this part of the result, as in z=0:10,t=5:6."
    )
    bbox: str | Sequence[float] | None = _recorded(
        None, values.bbox, "WEST,SOUTH,EAST,NORTH", "Only the pixels that touch this box, in the input's CRS."
    )
    nodata: float | str | None = _recorded(
        "auto", values.nodata, "auto|none|VALUE", "Left out of windows, as NaN always is."
    )
    holes: str = _recorded("keep", None, "keep|fill|only", "Missing pixels stay, are filled too, or alone change.")
    with_: Mapping[str, PathLike] | None = _recorded(None, values.named_paths, "NAME=PATH", "One more image.")
    spacing: Any = _recorded(None, values.spacing, "AXIS=STEP,...", "The input's pixel size, as in y=0.65um,x=0.65um.")
    out_nodata: float | None = _recorded(None, values.as_number, "VALUE", "The output's value for missing pixels.")
    unscale: bool = _recorded(False, values.switch, None, "Apply the input's scale and offset first, giving floats.")
    layout: str = _storage("auto", None, "auto|array|ome|geo", "Plain; OME-Zarr or OME-TIFF; GeoZarr or a COG.")
    zarr_format: int | None = _storage(None, _zarr_format, "2|3", "2 makes OME-Zarr 0.4.  [default: 3; for geo, 2]")
    codec: str | None = _storage(
        None,
        _codec,
        "NAME[:LEVEL]",
        "Zarr: blosc-zstd (default), blosc-lz4, zstd, gzip, none. TIFF: zstd (default), deflate, lzw, none.",
    )
    chunk: Sides | None = _storage(None, values.sides, _SIDES, "The output's chunks.  [default: about 512]")
    pyramid: bool | None = _storage(
        None, values.switch, None, "Add halved levels.  [default: for OME past 2048 pixels, and a COG past 512]"
    )
    tile: Sides | None = _cluster(None, values.sides, _SIDES, "What one task filters.  [default: planned]")
    batch: int | None = _cluster(
        None, values.count, "N", "Tiles along each side of one map_overlap.  [default: planned]"
    )
    overwrite: bool = _flag_only(False, values.switch, None, "Compute again, and replace any Zarr or TIFF there.")
    update: bool = option(
        False, values.switch, None, "Replace this input's output if it or the steps have changed.", "storage"
    )
    dry_run: bool = _flag_only(False, values.switch, None, "Print the plan and write nothing.")
    trace: PathLike | None = _flag_only(
        None, _as_given, "FILE.json", "Write a timeline of each thread's work, for Perfetto."
    )


@dataclass(frozen=True, kw_only=True)
class PipelineOptions(JobOptions):
    settle: float = option(2, values.seconds, "SECONDS", "How long an input must have rested.")
    allow_empty: bool = option(False, values.switch, None, "Succeed if nothing matches the inputs.")


@dataclass(frozen=True, kw_only=True)
class VerifyOptions(ClusterOptions, AccessOptions):
    repair: bool = _flag_only(False, values.switch, None, "Compute again what is damaged.")
    samples: int | None = _flag_only(
        None, values.index, "N", "Windows to recompute; 0 for checksums alone.  [default: 200]"
    )
    input: PathLike | None = _flag_only(None, _as_given, "PATH", "Where the input is now, if it has moved.")
    with_: Mapping[str, PathLike] | None = _flag_only(None, values.named_paths, "NAME=PATH", "Likewise another image.")


def takes_fields_of(
    request: Callable[_Keywords, _Request],
) -> Callable[[Callable[[_Request], _Result]], Callable[_Keywords, _Result]]:
    """Turns a function of one request into one of the request's fields, for `help` and type checkers too."""

    def decorate(function: Callable[[_Request], _Result]) -> Callable[_Keywords, _Result]:
        @wraps(function)
        def call(*arguments: _Keywords.args, **keywords: _Keywords.kwargs) -> _Result:
            return function(request(*arguments, **keywords))

        result = inspect.signature(function).return_annotation
        vars(call)["__signature__"] = inspect.signature(request).replace(return_annotation=result)
        return call

    return decorate
