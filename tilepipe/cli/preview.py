"""`tilepipe preview`."""

from typing import Any

import click

from tilepipe.cli.flags import debug_flag, flags, given, quiet_flag
from tilepipe.cli.progress import reporting
from tilepipe.options import ImageOptions


@click.command()
@click.argument("path")
@click.argument("picture")
@click.option("--region", metavar="Y0:Y1,X0:X1", help="The rows and columns to show.  [default: all]")
@click.option("--plane", multiple=True, metavar="AXIS=N", help="As in z=10,c=0.  [default: the middle z, the first t]")
@click.option("--size", type=int, default=1024, metavar="N", help="The longest side of a panel.  [default: 1024]")
@click.option("--no-input", is_flag=True, help="Show an output alone, not beside its input.")
@flags(ImageOptions)
@quiet_flag
@debug_flag
def preview(
    path: str,
    picture: str,
    region: str | None,
    plane: tuple[str, ...],
    size: int,
    no_input: bool,
    quiet: bool,
    **image: Any,
) -> None:
    """Draw an image as a PNG, or an output beside its input."""
    from tilepipe.inspection.preview import draw_preview
    from tilepipe.storage.paths import anonymously, local_path, locate

    target, options = local_path(picture), ImageOptions(**given(image))
    with reporting(quiet), anonymously(options.anonymous):
        shown = draw_preview(
            locate(path),
            target,
            region=region,
            planes=plane,
            size=size,
            with_input=not no_input,
            options=options,
        )
    if not quiet:
        click.echo(f"wrote {target}" + f": {shown}" * bool(shown), err=True)
