"""`tilepipe info`."""

import json
from typing import Any

import click

from tilepipe.cli.options import debug_option, image_options


@click.command()
@click.argument("path")
@image_options
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@debug_option
def info(path: str, axes: str | None, as_json: bool, **choice: Any) -> None:
    """Describe an image, or the state of an output."""
    from tilepipe.inspection.info import describe, rows_of
    from tilepipe.storage.paths import local_path

    described = describe(local_path(path), axes, choice)
    if as_json:
        click.echo(json.dumps(described, indent=2))
        return
    for label, text in rows_of(described):
        # A file's own text must not drive the terminal.
        click.echo(f"{label:<8} {''.join(each if each.isprintable() else ascii(each)[1:-1] for each in text)}")
