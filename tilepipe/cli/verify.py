"""`tilepipe verify`."""

from typing import Any

import click

from tilepipe.cli.options import cluster_options, debug_option, quiet_option, report_option
from tilepipe.cli.reports import report_kept
from tilepipe.runtime.reports import verification_report

_MOST_LISTED = 10


@click.command()
@click.argument("output")
@click.option("--repair", is_flag=True, help="Compute again what is damaged.")
@click.option("--samples", type=int, metavar="N", help="Windows to recompute; 0 for checksums alone.  [default: 200]")
@click.option("--input", metavar="PATH", help="Where the input is now, if it has moved.")
@click.option("--function", "functions", multiple=True, metavar="FILE", help="A step's .py or .cu file, to be run.")
@cluster_options
@report_option
@quiet_option
@debug_option
def verify(output: str, report: str | None, quiet: bool, **arguments: Any) -> int:
    """Check that an output is whole, and that sampled windows equal a recomputation from its input."""
    with report_kept(report, verification_report(output)) as file:
        from tilepipe.cli.progress import reporting
        from tilepipe.verification.verifier import verify as verify_output

        with reporting(quiet) as progress:
            file.report = result = verify_output(output, progress=file.watching(progress), **arguments)
    is_bad = result["status"] in ("damaged", "unfinished")
    if is_bad or not quiet:
        lines = [*(f"repaired: {each}" for each in result["repaired"]), *result["problems"]]
        more = [f"and {len(lines) - _MOST_LISTED:,} more; --report lists all"] * (len(lines) > _MOST_LISTED)
        for line in *lines[:_MOST_LISTED], *more, result["summary"]:
            click.echo("".join(each if each.isprintable() else ascii(each)[1:-1] for each in line), err=is_bad)
    return int(is_bad)
