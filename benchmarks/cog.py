"""Times a median into a COG on the CPU, beside `gdal_translate -of COG` alone with the same codec on all cores."""

import argparse
import shutil
import statistics
import sys
from functools import partial
from pathlib import Path

from benchmarks.commands import add_folder_arguments, command_seconds, temporary_folder, tilepipe_command
from benchmarks.images import write_large_tiff
from benchmarks.report import print_head, print_row
from benchmarks.timing import in_turns, processor_name
from tilepipe.geometry.silence import silenced

# GDAL's options for the same tiles and levels.
CODECS = {"zstd": ["LEVEL=1"], "deflate": ["LEVEL=1"], "lzw": []}
_ALIKE = ["PREDICTOR=YES", "NUM_THREADS=ALL_CPUS", "RESAMPLING=AVERAGE", "BIGTIFF=IF_SAFER"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("micrograph", type=Path, nargs="?", help="a 2-D uint16 TIFF to tile up; by default drawn spots")
    parser.add_argument("--codecs", nargs="+", choices=CODECS, default=list(CODECS))
    parser.add_argument("--side", type=int, default=16384)
    parser.add_argument("--repeats", type=int, default=3)
    add_folder_arguments(parser, on_disk="the files")


def run(arguments: argparse.Namespace) -> None:
    import rasterio

    if not shutil.which("gdal_translate"):
        sys.exit("this needs gdal_translate on the path")
    print(f"{processor_name()}. Seconds: the median of {arguments.repeats}.\n")
    print_head("codec", "tilepipe", "gdal_translate", "ratio", "our MB", "its MB")
    with temporary_folder(arguments.disk) as folder:
        source, ours, theirs = (folder / name for name in ("in.tif", "ours.tif", "theirs.tif"))
        write_large_tiff(source, arguments.micrograph, (arguments.side,) * 2)
        with silenced(), rasterio.open(source, "r+") as image:  # that it has no georeference yet
            image.crs, image.transform = "EPSG:32633", rasterio.Affine(1, 0, 5e5, 0, -1, 4e6)
        for codec in arguments.codecs:
            options = [word for each in (f"COMPRESS={codec}", *CODECS[codec], *_ALIKE) for word in ("-co", each)]
            median = tilepipe_command("median", source, ours, "--size", 3, "--backend", "cpu", "--codec", codec, "-q")
            translate = ["gdal_translate", "-q", "-of", "COG", *options, str(source), str(theirs)]
            runs = [partial(command_seconds, median, ours), partial(command_seconds, translate, theirs)]
            runs[0]()  # fills the kernel cache
            seconds = list(map(statistics.median, in_turns(runs, arguments.repeats)))
            print_row(codec, *seconds, seconds[0] / seconds[1], *(each.stat().st_size / 1e6 for each in (ours, theirs)))
