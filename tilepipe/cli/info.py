"""`tilepipe info`."""

import json
from typing import Any

import click

from tilepipe.cli.flags import debug_flag, flags, given
from tilepipe.options import ImageOptions


@click.command()
@click.argument("path")
@flags(ImageOptions)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@debug_flag
def info(path: str, as_json: bool, **image: Any) -> None:
    """Describe an image, or the state of an output."""
    from tilepipe.inspection.info import describe, rows_of
    from tilepipe.storage.paths import anonymously, locate

    options = ImageOptions(**given(image))
    with anonymously(options.anonymous):
        described = describe(locate(path), options)
    if as_json:
        click.echo(json.dumps(described, indent=2))
        return
    for label, text in rows_of(described):
        # A file's own text must not drive the terminal.
        click.echo(f"{label:<8} {''.join(each if each.isprintable() else ascii(each)[1:-1] for each in text)}")
