"""`tilepipe info`."""

import math
from typing import Any

import click

from tilepipe.cli.options import debug_option, image_options


@click.command()
@click.argument("path")
@image_options
@debug_option
def info(path: str, axes: str | None, **choice: Any) -> None:
    """Describe an image, or the state of an output."""
    for label, text in _describe(path, axes, choice):
        click.echo(f"{label:<8} {text}")


def _describe(path: str, axes: str | None, choice: dict[str, Any]) -> list[tuple[str, str]]:
    from tilepipe.geometry.axis_names import name_axes
    from tilepipe.geometry.regions import format_bytes, format_shape
    from tilepipe.io.opening import local_path, open_source
    from tilepipe.io.output import finished_record, is_unfinished

    location = local_path(path)
    if is_unfinished(location):
        return [("path", str(location)), ("state", "unfinished: its job is still running, or must be run again")]
    source = open_source(location, **choice)
    names, guesses = name_axes(source.shape, source.axis_names, axes)
    rows = [
        ("path", str(location)),
        ("shape", format_shape(source.shape)),
        ("axes", ", ".join(names)),
        ("dtype", str(source.dtype)),
        ("size", f"{format_bytes(math.prod(source.shape) * source.dtype.itemsize)} uncompressed"),
        ("storage", source.storage + (f", with {source.unread_missing}" if source.unread_missing else "")),
        ("nodata", "none" if source.nodata is None else str(source.nodata)),
    ]
    record = finished_record(location)
    if record is not None:
        rows += [("state", f"finished by tilepipe {record['version']}"), ("input", record["input"]["path"])]
        rows += [("step", ", ".join(f"{key} {value}" for key, value in step.items())) for step in record["steps"]]
    return rows + [("note", guess) for guess in guesses]
