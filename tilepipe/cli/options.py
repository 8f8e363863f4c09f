"""Options that several commands share. The library checks their values."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])


def whole_numbers(text: str) -> tuple[int, ...]:
    try:
        return tuple(int(part) for part in text.split(","))
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a whole number, or several with commas between.") from None


def options(*decorators: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def apply(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def _set_debug(context: click.Context, parameter: click.Parameter, is_on: bool) -> None:
    if is_on:
        logging.getLogger("tilepipe").setLevel(logging.DEBUG)


debug_option = click.option(
    "--debug", is_flag=True, expose_value=False, callback=_set_debug, help="Show tracebacks and the workers' logs."
)
quiet_option = click.option("--quiet", "-q", is_flag=True, help="Print errors only.")
backend_option = click.option(
    "--backend", default="auto", metavar="auto|cuda|cpu", help="auto takes CUDA where it works; cuda never falls back."
)
image_options = options(
    click.option("--axes", metavar="LETTERS", help="Name the input's axes, as in zyx or yxc."),
    click.option("--series", type=int, metavar="N", help="Pick an image of a TIFF that holds several."),
    click.option("--level", type=int, default=0, metavar="N", help="Pick a pyramid level; 0 is the finest."),
    click.option("--array", metavar="NAME", help="Pick an image of a Zarr group."),
)
missing_options = options(
    click.option("--nodata", default="auto", metavar="auto|none|VALUE", help="Left out of windows, as NaN always is."),
    click.option("--holes", default="keep", metavar="keep|fill", help="Whether missing pixels stay missing (default)."),
)
storage_options = options(
    click.option(
        "--layout",
        default="auto",
        metavar="auto|array|ome|geo",
        help="A bare array, OME-Zarr, or a georeferenced group.",
    ),
    click.option("--zarr-format", type=int, metavar="2|3", help="2 makes OME-Zarr 0.4.  [default: 3; for geo, 2]"),
    click.option("--codec", metavar="NAME[:LEVEL]", help="blosc-zstd (default), blosc-lz4, zstd, gzip or none."),
    click.option(
        "--chunk", type=whole_numbers, metavar="N|Y,X|Z,Y,X", help="The output's chunks.  [default: about 512]"
    ),
    click.option(
        "--pyramid/--no-pyramid", default=None, help="Add halved levels.  [default: for OME-Zarr past 2048 pixels]"
    ),
)
cluster_options = options(
    backend_option,
    click.option("--devices", type=whole_numbers, metavar="N,N", help="Which of the visible GPUs.  [default: all]"),
    click.option("--workers", type=int, metavar="N", help="Worker processes in all; several may share a GPU."),
    click.option("--streams", type=int, metavar="N", help="Threads, each with its CUDA stream, for each GPU."),
    click.option("--memory-limit", metavar="SIZE", help="Host memory for each machine, as in 4GB.  [default: 60%]"),
    click.option("--scheduler", metavar="ADDRESS|FILE", help="Use a Dask cluster that is already running."),
)
placement_options = options(
    cluster_options,
    click.option(
        "--tile", type=whole_numbers, metavar="N|Y,X|Z,Y,X", help="What one task filters.  [default: planned]"
    ),
    click.option(
        "--batch", type=int, metavar="N", help="Tiles along each side of one map_overlap.  [default: planned]"
    ),
)
report_option = click.option("--report", metavar="FILE.json", help="Write what happened as JSON, also on failure.")
writing_options = options(
    click.option("--overwrite", is_flag=True, help="Compute again, and replace any Zarr store that is there."),
    click.option("--update", is_flag=True, help="Replace this input's output if it or the steps have changed."),
    click.option("--dry-run", is_flag=True, help="Print the plan and write nothing."),
    report_option,
    click.option("--trace", metavar="FILE.json", help="Write a timeline of each lane's work, for Perfetto."),
    quiet_option,
    debug_option,
)
