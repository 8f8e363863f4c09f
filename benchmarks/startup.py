"""Times whole commands whose start-up matters, each beside its yardstick.

Every run is a new process with a warm kernel cache. A command and its yardstick take turns, and the median counts.
"""

import argparse
import json
import statistics
import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tifffile
import zarr

from benchmarks import batch
from benchmarks.commands import add_folder_arguments, command_seconds, temporary_folder, tilepipe_command
from benchmarks.images import load_content, tile_up, write_large_tiff
from benchmarks.peers import PEERS
from benchmarks.report import print_head, print_row
from benchmarks.timing import gpu_name, in_turns, processor_name

MOST_OUTSIDE_STEADY = 2.5
MOST_BATCH_RATIO = 1.25


class Result(NamedTuple):
    job: str
    seconds: list[float]
    yardstick: str
    its_seconds: list[float]
    most_ratio: float = 1.0


def small(
    side: int, dtype: str, size: int, peer_name: str, folder: Path, backend: str, arguments: argparse.Namespace
) -> Result:
    side, peer = max(64, side // arguments.shrink), PEERS[peer_name]
    source, ours, theirs = folder / "in.tif", folder / "ours.zarr", folder / f"theirs{peer.script_suffix}"
    image = tile_up(load_content(arguments.micrograph, dtype), dtype, (side, side), np.random.default_rng(0))
    tifffile.imwrite(source, image)
    command = tilepipe_command("median", source, ours, "--size", size, "--mode", "nearest", "--backend", backend, "-q")
    runs = [partial(command_seconds, command, ours)]
    if is_installed := find_spec(peer.module) is not None:
        runs.append(partial(command_seconds, peer.command(source, theirs, size), theirs))
    in_turns(runs, 1)
    if is_installed:
        expected = tifffile.imread(theirs) if theirs.is_file() else zarr.open_array(theirs, mode="r")[...]
        if not np.array_equal(zarr.open_array(ours, mode="r")[...], expected):
            sys.exit(f"{peer_name} and tilepipe disagree")
    seconds, *others = in_turns(runs, arguments.repeats)
    job = f"{side} x {side} {dtype}, side {size}"
    return Result(job, seconds, *((f"{peer_name} script", *others) if is_installed else (f"no {peer_name} here", [])))


def large(folder: Path, backend: str, arguments: argparse.Namespace) -> Result:
    side = max(1, 128 // arguments.shrink) * 512
    source, out, report = folder / "in.tif", folder / "out.zarr", folder / "report.json"
    command = tilepipe_command("median", source, out, "--size", 3, "--backend", backend, "-q", "--report", report)
    # A small image warms the caches as well as the large one would, if it starts a cluster.
    write_large_tiff(source, arguments.micrograph, (1024, 1024))
    command_seconds([*command, "--workers", "1"])
    write_large_tiff(source, arguments.micrograph, (side, side))
    totals, outside = [], []
    for _ in range(arguments.repeats):
        totals.append(command_seconds(command, out))
        outside.append(totals[-1] - json.loads(report.read_text())["steady_seconds"])
    job = f"{side} x {side} uint16, side 3: outside the steady phase, of {statistics.median(totals):.2f} s in all"
    return Result(job, outside, "a fixed time", [MOST_OUTSIDE_STEADY])


def many(folder: Path, backend: str, arguments: argparse.Namespace) -> Result:
    rows, columns = (max(1, count // arguments.shrink) for count in batch.GRID)
    one_file, all_files = batch.prepare(folder, arguments.micrograph, rows, columns, backend, 3)
    runs = [partial(command_seconds, command, folder / "out") for command in (all_files, one_file)]
    seconds, its_seconds = in_turns(runs, arguments.repeats)
    job = f"{rows * columns} files of {batch.SIDE} x {batch.SIDE} uint16, side 3"
    return Result(job, seconds, "one file of those pixels", its_seconds, MOST_BATCH_RATIO)


# With the back end of each; None for the best that there is.
CASES: dict[str, tuple[Callable[[Path, str, argparse.Namespace], Result], str | None]] = {
    "small-gpu": (partial(small, 5120, "uint8", 51, "OpenCV"), "cuda"),
    "small-cpu": (partial(small, 1024, "uint16", 5, "SciPy"), "cpu"),
    "large": (large, "cuda"),
    "batch": (many, None),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("micrograph", type=Path, nargs="?", help="a 2-D uint16 TIFF to tile up; by default drawn spots")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--backend", choices=["cuda", "cpu"], help="for every case, in place of its own")
    parser.add_argument("--shrink", type=int, default=1, help="divide the sides by this, for a quick trial")
    add_folder_arguments(parser, on_disk="the batch", in_ram="the other cases")


def run(arguments: argparse.Namespace) -> None:
    gpu = gpu_name()
    print(f"{processor_name()}; {gpu or 'no GPU'}. Seconds: the median of {arguments.repeats}, and the range.\n")
    print_head("case", "back end", "job", "tilepipe", "yardstick", "its time", "ratio", "target", labels=3)
    for name in arguments.cases:
        measure, backend = CASES[name]
        backend = arguments.backend or backend or ("cuda" if gpu else "cpu")
        if backend == "cuda" and not gpu:
            print_row(name, backend, "left out: it needs a GPU", *[""] * 5)
            continue
        with temporary_folder(arguments.disk if name == "batch" else arguments.ram) as folder:
            job, seconds, yardstick, its_seconds, most = measure(folder, backend, arguments)
        comparison = ["", "", ""]
        if its_seconds:
            ratio = statistics.median(seconds) / statistics.median(its_seconds)
            comparison = [_spread(its_seconds), f"{ratio:.2f}", f"{most:g}: {'met' if ratio <= most else 'missed'}"]
        print_row(name, backend, job, _spread(seconds), yardstick, *comparison)


def _spread(seconds: list[float]) -> str:
    return f"{statistics.median(seconds):.2f}" + f" ({min(seconds):.2f} to {max(seconds):.2f})" * (len(seconds) > 1)
