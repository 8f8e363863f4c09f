"""`tilepipe demo`."""

import click

from tilepipe.cli.flags import debug_flag, flags, quiet_flag
from tilepipe.cli.progress import reporting, summary
from tilepipe.options import ClusterOptions


@click.command()
@click.argument("folder", default="tilepipe-demo")
@flags(ClusterOptions, "backend")
@quiet_flag
@debug_flag
def demo(folder: str, backend: str | None, quiet: bool) -> None:
    """Make a noisy image, filter it, check it and draw it.

    Writes noisy.tif, filtered.zarr and before-after.png into FOLDER (default: tilepipe-demo).
    """
    from tilepipe.demo import SIZE, run_demo
    from tilepipe.storage.paths import local_path

    with reporting(quiet) as progress:
        result = run_demo(local_path(folder), backend or "auto", progress)
    if not quiet:
        click.echo(summary(result.report), err=True)
        click.echo(f"All {result.report['pixels']:,} pixels equal NumPy's {SIZE} x {SIZE} median of the whole image.")
        click.echo(f"Before and after: {result.picture}")
