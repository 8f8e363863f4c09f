"""`tilepipe verify`."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import click

from tilepipe.api import verify as verify_output
from tilepipe.cli.flags import debug_flag, flags, given, quiet_flag, report_flag
from tilepipe.cli.progress import reporting
from tilepipe.cli.reports import report_kept
from tilepipe.errors import RequestError, TilepipeError, message_of, redacted
from tilepipe.options import Progress, VerifyOptions
from tilepipe.runtime.reports import Report, verification_report

_MOST_LISTED = 10
_BAD = "failed", "damaged", "unfinished"


@click.command()
@click.argument("outputs", nargs=-1, required=True, metavar="OUTPUT...")
@click.option("--function", "functions", multiple=True, metavar="FILE", help="A step's .py or .cu file, to be run.")
@flags(VerifyOptions)
@report_flag
@quiet_flag
@debug_flag
def verify(outputs: Sequence[str], report: str | None, quiet: bool, **arguments: Any) -> int:
    """Check that outputs are whole, and that sampled windows equal a recomputation from their inputs.

    A pipeline file stands for all of its outputs.
    """
    with report_kept(report, verification_report(", ".join(outputs))) as file, reporting(quiet) as progress:
        progress = file.watching(progress)
        if len(outputs) == 1 and not _is_pipeline(outputs[0]):
            results = [verify_output(outputs[0], progress=progress, **given(arguments))]
            file.report = results[0]
        else:
            results = _verify_all(outputs, progress, given(arguments))
            file.report = _summed_up(file.report, results)
    for result in results:
        _show(result, quiet)
    return int(file.report["status"] in _BAD)


def _is_pipeline(name: str) -> bool:
    return name.lower().endswith((".yaml", ".yml"))


def _verify_all(names: Sequence[str], progress: Progress | None, options: dict[str, Any]) -> list[Report]:
    """No output's error reaches the others."""
    from tilepipe.pipeline.runner import outputs_of

    if options.get("input") is not None:
        raise RequestError("--input is the place of one output's input; verify that output alone")
    own, work, results = options.pop("functions", ()), list[tuple[str, list[str]]](), []
    for name in names:
        paths, named = outputs_of(name, options.get("anonymous")) if _is_pipeline(name) else ([name], [])
        work += [(path, named) for path in paths]
    for number, (path, functions) in enumerate(work):
        share = progress and partial(_tell_share, progress, number, len(work))
        try:
            results.append(verify_output(path, progress=share, functions=[*own, *functions], **options))
        except TilepipeError as error:
            told = {"status": "failed", "error": message_of(error), "summary": f"{redacted(path)}: {message_of(error)}"}
            results.append(verification_report(path) | told)
    return results


def _tell_share(progress: Progress, number: int, count: int, done: int, total: int) -> None:
    """The other outputs are taken to be like this one."""
    progress(number * total + done, count * total)


def _summed_up(blank: Report, results: list[Report]) -> Report:
    counts = Counter(each["status"] for each in results)
    status = next((each for each in (*_BAD, "repaired", "intact") if counts[each]), "verified")
    sums = {key: sum(each[key] for each in results) for key in ("tiles", "windows", "windows_undecided", "seconds")}
    summary = ", ".join(f"{count:,} {word}" for word, count in counts.items())
    return blank | sums | {"status": status, "summary": summary, "outputs": results}


def _show(result: Report, quiet: bool) -> None:
    if (is_bad := result["status"] in _BAD) or not quiet:
        lines = [*(f"repaired: {each}" for each in result["repaired"]), *result["problems"]]
        more = [f"and {len(lines) - _MOST_LISTED:,} more; --report lists all"] * (len(lines) > _MOST_LISTED)
        for line in *lines[:_MOST_LISTED], *more, result["summary"]:
            click.echo("".join(each if each.isprintable() else ascii(each)[1:-1] for each in line), err=is_bad)
