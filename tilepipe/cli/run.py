"""`tilepipe run`."""

from typing import Any

import click

from tilepipe.cli.flags import debug_flag, flags, given, quiet_flag, report_flag
from tilepipe.cli.progress import reporting
from tilepipe.cli.reports import report_kept
from tilepipe.options import PipelineOptions
from tilepipe.runtime.reports import batch_report, outputs_in

_EXIT_STATUSES = {"failed": 1, "busy": 75}
_WORDS = {"finished": "written", "busy": "held by another run", "deferred": "left for the next run"}


@click.command()
@click.argument("pipeline")
@click.option("--input", "inputs", multiple=True, metavar="PATH|PATTERN", help="In place of the file's; may repeat.")
@click.option(
    "--output", multiple=True, metavar="[NAME=]TEMPLATE", help="In place of the file's, as in 'clean/{stem}.zarr'."
)
@flags(PipelineOptions)
@report_flag
@quiet_flag
@debug_flag
def run(pipeline: str, report: str | None, quiet: bool, **arguments: Any) -> int:
    """Run the steps of a pipeline file on each of its inputs. Options override the file's settings.

    Finished outputs are skipped and unfinished ones resumed, so it is always right to run it again.
    """
    with report_kept(report, batch_report(pipeline), arguments["trace"], arguments["dry_run"]) as file:
        from tilepipe.pipeline.runner import run_pipeline

        with reporting(quiet) as progress:
            file.report = result = run_pipeline(pipeline, progress=file.watching(progress), **given(arguments))
    if arguments["dry_run"]:
        for each in result["files"]:
            click.echo(f"{each['status']:<10} {each['input']} -> {outputs_in(each)}")
        for plan in [each["plan"] for each in result["files"] if each["status"] == "planned"][:1]:
            click.echo(f"\n{plan}")
    status = _EXIT_STATUSES.get(result["status"], 0)
    if status or not quiet:
        counts = ", ".join(f"{count:,} {_WORDS.get(word, word)}" for word, count in result["counts"].items())
        click.echo(f"{'tilepipe: ' * bool(status)}{counts or 'nothing to do'}, in {result['seconds']:.1f} s", err=True)
    return status
