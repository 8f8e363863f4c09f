"""`tilepipe median` and `tilepipe filter`."""

from typing import Any

import click

from tilepipe.api import process
from tilepipe.cli.flags import Command, debug_flag, flags, given, quiet_flag, report_flag
from tilepipe.cli.progress import reporting, summary
from tilepipe.cli.reports import report_kept
from tilepipe.errors import RequestError
from tilepipe.options import JobOptions, StepOptions, options_of
from tilepipe.runtime.reports import job_report
from tilepipe.values import integers


def _job_parameters(command: Command) -> Command:
    paths = click.argument("input"), click.argument("output")
    for decorate in reversed([*paths, flags(StepOptions), flags(JobOptions), report_flag, quiet_flag, debug_flag]):
        command = decorate(command)
    return command


class _ListsFilters(click.Command):
    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        from tilepipe.ops.catalogue import BUILT_IN

        with formatter.section("Built-in filters"):
            formatter.write_dl([(f"{name} {each.usage()}", each.help) for name, each in BUILT_IN.items()])


@click.command()
@_job_parameters
def median(**arguments: Any) -> None:
    """Median-filter an image into a Zarr store or a TIFF."""
    _run("median", **given(arguments))


@click.command("filter", cls=_ListsFilters)
@click.argument("name")
@click.option("--percentile", metavar="P", help="For the percentile filter: 0 to 100.")
@click.option("--rank", metavar="R", help="For the rank filter: 0 is the least value, -1 the greatest.")
@click.option("--arg", multiple=True, metavar="NAME=VALUE", help="A parameter: a number, a list, text or FILE.npy.")
@_job_parameters
def filter_command(**arguments: Any) -> None:
    """Apply the filter NAME to an image.

    NAME is a built-in filter, or your own function of a window, as file.py:function or file.cu:function.
    """
    _run(**given(arguments))


def _run(name: str, input: str, output: str, quiet: bool, report: str | None = None, **options: Any) -> None:
    is_dry = options.get("dry_run", False)
    with report_kept(report, job_report(input, output), options.get("trace"), is_dry) as file:
        keys = {key: options.pop(key) for key in (*options_of(StepOptions), "percentile", "rank") if key in options}
        with reporting(quiet) as progress:
            step = _step(name, options.pop("arg", ()), keys)
            file.report = result = process(input, output, step, progress=file.watching(progress), **options)
    if is_dry:
        click.echo(result["plan"])
    if not quiet and result["status"] != "planned":
        click.echo(summary(result), err=True)


def _step(name: str, arg: tuple[str, ...], keys: dict[str, Any]) -> dict[str, Any]:
    if "cval" in keys:
        from tilepipe.geometry.edges import parse_mode, uses_cval

        if not uses_cval(parse_mode(keys.get("mode", "reflect"))):
            raise RequestError("--cval needs --mode constant or interior")
    step = {"filter": name, **keys, **{key: integers(key, keys[key]) for key in keys.keys() & {"size", "origin"}}}
    if arg:
        from tilepipe.ops.arguments import parse_arguments

        step["args"] = parse_arguments(arg)
    return step
