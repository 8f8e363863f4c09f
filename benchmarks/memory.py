"""Measures the peak resident memory of all of a job's processes, on images of two sizes, under --memory-limit 2GB.

Other options go to `tilepipe median`. Pages that the processes share are counted for each of them.
"""

import argparse
import contextlib
import sys
import time
from pathlib import Path

import psutil

from benchmarks.commands import temporary_folder, tilepipe_command
from benchmarks.images import write_large_tiff
from benchmarks.report import print_head, print_row

LIMIT = 2 * 10**9
# The smaller image of each kind, the axis along which it grows tenfold, its storage and the window.
IMAGES = {
    "2-D": ((16384, 24576), 0, "zstd", "7"),
    "wide strips": ((3072, 262144), 0, "strips", "7"),
    "3-D": ((96, 2048, 2048), 0, "zstd", "3,3,3"),
}


def watch(command: list[str]) -> tuple[int, float]:
    started, process, peak = time.perf_counter(), psutil.Popen(command), 0
    while process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children(recursive=True))))
        time.sleep(0.03)
    if process.returncode:
        sys.exit(f"{command} failed")
    return peak, time.perf_counter() - started


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("micrograph", type=Path)
    parser.add_argument("--images", default=",".join(IMAGES))
    parser.add_argument("--shrink", type=int, default=1, choices=[1, 2, 4], help="divide the sides by this")
    parser.set_defaults(flags=[])


def run(arguments: argparse.Namespace) -> None:
    print_head("image", "peak, GB", "ten times the image", "growth", "time, s", "ten times the image")
    for name in arguments.images.split(","):
        (shape, axis, kind, size), results = IMAGES[name], []
        for factor in 1, 10:
            with temporary_folder() as folder:
                source, out = folder / "in.tif", folder / "out.zarr"
                grown = [side // arguments.shrink * (factor if own == axis else 1) for own, side in enumerate(shape)]
                write_large_tiff(source, arguments.micrograph, tuple(grown), kind=kind)
                options = "--size", size, "--workers", 1, "--memory-limit", LIMIT, "-q", *arguments.flags
                results.append(watch(tilepipe_command("median", source, out, *options)))
        (small, short), (large, long) = results
        print_row(name, small / 1e9, large / 1e9, f"{large / small - 1:.0%}", short, long)
