"""`tilepipe median`, `tilepipe filter` and `tilepipe calc`."""

from typing import Any

import click

from tilepipe.api import process
from tilepipe.cli.flags import Command, debug_flag, flags, given, quiet_flag, report_flag
from tilepipe.cli.progress import reporting, summary
from tilepipe.cli.reports import report_kept
from tilepipe.errors import RequestError
from tilepipe.options import JobOptions, StepOptions, options_of
from tilepipe.runtime.reports import job_report
from tilepipe.values import asks_for_cval, extents


def _job_parameters(command: Command) -> Command:
    paths = click.argument("input"), click.argument("output")
    for decorate in reversed([*paths, flags(StepOptions), flags(JobOptions), report_flag, quiet_flag, debug_flag]):
        command = decorate(command)
    return command


class _ListsFilters(click.Command):
    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        from tilepipe.graph.catalogue import FILTERS

        with formatter.section("Built-in filters"):
            formatter.write_dl([(f"{name} {each.usage()}", each.help) for name, each in FILTERS.items()])


@click.command()
@_job_parameters
def median(**arguments: Any) -> None:
    """Median-filter an image into a Zarr store or a TIFF."""
    _run({"filter": "median"}, **given(arguments))


@click.command("filter", cls=_ListsFilters)
@click.argument("name")
@click.option("--percentile", metavar="P", help="For the percentile filter: 0 to 100.")
@click.option("--rank", metavar="R", help="For the rank filter: 0 is the least value, -1 the greatest.")
@click.option("--arg", multiple=True, metavar="NAME=VALUE", help="A parameter: a number, a list, text or FILE.npy.")
@_job_parameters
def filter_command(name: str, **arguments: Any) -> None:
    """Apply the filter NAME to an image.

    NAME is a built-in filter, or your own function of a window, as file.py:function or file.cu:function.
    """
    _run({"filter": name}, **given(arguments))


@click.command()
@click.argument("expression")
@click.argument("input")
@click.argument("output")
@flags(StepOptions, "dtype", "channels")
@flags(JobOptions)
@report_flag
@quiet_flag
@debug_flag
def calc(expression: str, **arguments: Any) -> None:
    """Compute an expression of images, filters and NumPy's functions, in one pass.

    \b
    tilepipe calc "input - median(input, size='25um')" cells.ome.tif even.ome.tif
    tilepipe calc "input / flat" raw.tif out.zarr --with flat=flat.tif
    tilepipe calc "max(input, along='z')" stack.ome.tif projection.ome.tif
    """
    _run({"calc": expression}, **given(arguments))


def _run(step: dict[str, Any], input: str, output: str, quiet: bool, report: str | None = None, **options: Any) -> None:
    is_dry = options.get("dry_run", False)
    with report_kept(report, job_report(input, output), options.get("trace"), is_dry) as file:
        step |= {key: options.pop(key) for key in (*options_of(StepOptions), "percentile", "rank") if key in options}
        with reporting(quiet) as progress:
            step = _checked(step, options.pop("arg", ()))
            file.report = result = process(input, output, step, progress=file.watching(progress), **options)
    if is_dry:
        click.echo(result["plan"])
    if not quiet and result["status"] != "planned":
        click.echo(summary(result), err=True)


def _checked(step: dict[str, Any], arg: tuple[str, ...]) -> dict[str, Any]:
    if "cval" in step and not asks_for_cval(step.get("mode", "")):
        raise RequestError("--cval needs --mode constant or interior")
    step |= {key: extents(key, step[key]) for key in step.keys() & {"size", "origin"}}
    if arg:
        from tilepipe.ops.arguments import parse_arguments

        step["args"] = parse_arguments(arg)
    return step
