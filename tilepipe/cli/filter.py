"""`tilepipe median` and `tilepipe filter`."""

from typing import Any

import click

from tilepipe.cli.options import (
    image_options,
    missing_options,
    options,
    placement_options,
    storage_options,
    whole_numbers,
    writing_options,
)
from tilepipe.cli.reports import report_kept
from tilepipe.errors import RequestError
from tilepipe.runtime.head_start import preload_workers
from tilepipe.runtime.reports import job_report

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
    click.option("--even", metavar="upper|mean", help="The median of an even count.  [default: upper]"),
    click.option("--dtype", metavar="TYPE", help="The output's type, as in uint16; results round and saturate."),
    missing_options,
    image_options,
    storage_options,
    placement_options,
    writing_options,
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


def _run(name: str, input: str, output: str, report: str | None, quiet: bool, **arguments: Any) -> None:
    with report_kept(report, job_report(input, output), arguments["trace"], arguments["dry_run"]) as file:
        if not arguments["dry_run"]:
            preload_workers(arguments["backend"], arguments["workers"], arguments["scheduler"])
        from tilepipe.api import process
        from tilepipe.cli.progress import reporting, summary

        with reporting(quiet) as progress:
            step = _step(name, arguments.pop("arg", ()), {key: arguments.pop(key, None) for key in _STEP_KEYS})
            file.report = result = process(input, output, step, progress=file.watching(progress), **arguments)
    if arguments["dry_run"]:
        click.echo(result["plan"])
    if not quiet and result["status"] != "planned":
        click.echo(summary(result), err=True)


def _step(name: str, arg: tuple[str, ...], given: dict[str, Any]) -> dict[str, Any]:
    from tilepipe.ops.arguments import parse_arguments
    from tilepipe.ops.catalogue import BUILT_IN, SIZED_BY_PARAMETER

    is_sized = given["size"] is not None or given["footprint"] not in (None, "box", "disk")
    if not is_sized and name in BUILT_IN and name not in SIZED_BY_PARAMETER:
        raise RequestError("the window needs a size, as in --size 15")
    if given["cval"] is not None and given["mode"] not in ("constant", "grid-constant", "interior"):
        raise RequestError("--cval needs --mode constant or interior")
    return {
        "filter": name,
        "args": parse_arguments(arg),
        **{key: each for key, each in given.items() if each is not None},
    }
