"""`tilepipe verify`."""

from typing import Any

import click

from tilepipe.api import verify as verify_output
from tilepipe.cli.flags import debug_flag, flags, given, quiet_flag, report_flag
from tilepipe.cli.progress import reporting
from tilepipe.cli.reports import report_kept
from tilepipe.options import VerifyOptions
from tilepipe.runtime.reports import verification_report

_MOST_LISTED = 10


@click.command()
@click.argument("output")
@click.option("--function", "functions", multiple=True, metavar="FILE", help="A step's .py or .cu file, to be run.")
@flags(VerifyOptions)
@report_flag
@quiet_flag
@debug_flag
def verify(output: str, report: str | None, quiet: bool, **arguments: Any) -> int:
    """Check that an output is whole, and that sampled windows equal a recomputation from its input."""
    with report_kept(report, verification_report(output)) as file, reporting(quiet) as progress:
        file.report = result = verify_output(output, progress=file.watching(progress), **given(arguments))
    is_bad = result["status"] in ("damaged", "unfinished")
    if is_bad or not quiet:
        lines = [*(f"repaired: {each}" for each in result["repaired"]), *result["problems"]]
        more = [f"and {len(lines) - _MOST_LISTED:,} more; --report lists all"] * (len(lines) > _MOST_LISTED)
        for line in *lines[:_MOST_LISTED], *more, result["summary"]:
            click.echo("".join(each if each.isprintable() else ascii(each)[1:-1] for each in line), err=is_bad)
    return int(is_bad)
