"""`tilepipe median` and `tilepipe filter`."""

from typing import Any

import click

from tilepipe.cli.options import backend_option, debug_option, image_options, options, quiet_option, whole_numbers

_STEP_KEYS = ("size", "footprint", "origin", "anchor", "mode", "cval", "even", "percentile", "rank", "dtype")

_job_options = options(
    click.argument("input"),
    click.argument("output"),
    click.option("--size", type=whole_numbers, metavar="K|Y,X|Z,Y,X", help="The window's sides, 1 to 1025."),
    click.option("--footprint", metavar="box|disk|FILE.npy", help="The window's shape.  [default: box]"),
    click.option("--origin", type=whole_numbers, metavar="N|Y,X|Z,Y,X", help="Shift the window, as in SciPy."),
    click.option("--anchor", metavar="center|corner", help="corner puts a result at its window's first pixel."),
    click.option(
        "--mode",
        metavar="MODE",
        help="Beyond the edge: reflect (default), mirror, nearest, wrap, constant or interior.",
    ),
    click.option("--cval", metavar="VALUE", help="The value for constant and interior.  [default: 0]"),
    click.option("--nodata", default="auto", metavar="auto|none|VALUE", help="Left out of windows, as NaN always is."),
    click.option("--holes", default="keep", metavar="keep|fill", help="Whether missing pixels stay missing (default)."),
    click.option("--even", metavar="upper|mean", help="The median of an even count.  [default: upper]"),
    click.option("--dtype", metavar="TYPE", help="The output's type, as in uint16; results round and saturate."),
    image_options,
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
    backend_option,
    click.option(
        "--tile", type=whole_numbers, metavar="N|Y,X|Z,Y,X", help="What one task filters.  [default: planned]"
    ),
    click.option(
        "--batch", type=int, metavar="N", help="Tiles along each side of one map_overlap.  [default: planned]"
    ),
    click.option("--workers", type=int, metavar="N", help="Worker processes: any number on CPUs, or one a GPU."),
    click.option("--streams", type=int, metavar="N", help="Threads, each with its CUDA stream, for each GPU."),
    click.option("--memory-limit", metavar="SIZE", help="Host memory for each machine, as in 4GB.  [default: 60%]"),
    click.option("--scheduler", metavar="ADDRESS", help="Use a Dask cluster that is already running."),
    click.option("--overwrite", is_flag=True, help="Replace a Zarr store or an unfinished output."),
    click.option("--dry-run", is_flag=True, help="Print the plan and write nothing."),
    quiet_option,
    debug_option,
)


@click.command()
@_job_options
def median(**arguments: Any) -> None:
    """Median-filter a TIFF or Zarr image into a Zarr store."""
    _run("median", **arguments)


@click.command("filter")
@click.argument("name")
@click.option("--percentile", metavar="P", help="For the percentile filter: 0 to 100.")
@click.option("--rank", metavar="R", help="For the rank filter: 0 is the least value, -1 the greatest.")
@click.option("--arg", multiple=True, metavar="NAME=VALUE", help="A parameter: a number, a list, text or FILE.npy.")
@_job_options
def filter_command(**arguments: Any) -> None:
    """Apply the filter NAME to a TIFF or Zarr image.

    \b
    NAME is your own function of a window, as file.py:function or file.cu:function, or one of
      median, percentile, rank, min, max, range, sum, mean, std, stability, majority,
      despike (--arg threshold=T), gaussian (--arg sigma=S), convolve (--arg weights=FILE.npy)
    """
    _run(**arguments)


def _run(name: str, input: str, output: str, quiet: bool, arg: tuple[str, ...] = (), **arguments: Any) -> None:
    from tilepipe.cli.progress import reporting, summary
    from tilepipe.filters.arguments import parse_arguments
    from tilepipe.filters.catalogue import BUILT_IN, SIZED_BY_PARAMETER
    from tilepipe.jobs import process

    given = {key: arguments.pop(key, None) for key in _STEP_KEYS}
    if (
        given["size"] is None
        and given["footprint"] in (None, "box", "disk")
        and name in BUILT_IN
        and name not in SIZED_BY_PARAMETER
    ):
        raise click.UsageError("The window needs a size, as in --size 15.", click.get_current_context())
    if given["cval"] is not None and given["mode"] not in ("constant", "grid-constant", "interior"):
        raise click.UsageError("--cval needs --mode constant or interior.", click.get_current_context())
    step = {"filter": name, "args": parse_arguments(arg)}
    step.update({key: value for key, value in given.items() if value is not None})
    with reporting(quiet) as progress:
        report = process(input, output, step, progress=progress, **arguments)
    if arguments["dry_run"]:
        click.echo(report["plan"])
    if not quiet and report["status"] != "planned":
        click.echo(summary(report), err=True)
