"""Times the whole job, file to file: the floor, tilepipe, and the usual Dask script.

The floor is tilepipe's own reading and writing on plain threads, with no filter, scheduler, checksum or journal.
"""

import argparse
import json
import math
import os
import shlex
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.commands import add_folder_arguments, command_seconds, temporary_folder, tilepipe_command
from benchmarks.images import write_large_tiff
from benchmarks.peers import PEERS
from benchmarks.report import print_head, print_row
from benchmarks.timing import in_turns
from tilepipe.graph.recipes import Recipe
from tilepipe.options import JobOptions
from tilepipe.planner.job import make_job
from tilepipe.planner.plan import make_plan
from tilepipe.planner.resources import local_resources
from tilepipe.runtime.allocator import keep_freed_memory

_BOTH = ["--size 3", "--size 3 --batch 1", "--size 3 --workers 1"]
CASES = {"zstd": [*_BOTH, "--size 51"], "raw": _BOTH}
USUAL_SIDE = 16384


def floor_seconds(source: Path, out: Path, backend: str, codec: str | None) -> float:
    job = make_job(source, out, Recipe({"filter": "median", "size": 3}), JobOptions(codec=codec))
    plan = make_plan([job], local_resources(JobOptions(backend=backend), job.load(1)))
    array, level, times = plan.targets[0].layout.levels[0], plan.targets[0].layout.level(0), []
    keep_freed_memory(math.prod(array.tile_shape) * array.dtype.itemsize)
    for _ in range(2):
        out.mkdir()
        started = time.perf_counter()
        with ThreadPoolExecutor(plan.schedule.threads) as pool:
            list(pool.map(lambda tile: level.write(out, tile, [job.source.read(tile)]), array.tiles))
        times.append(time.perf_counter() - started)
        shutil.rmtree(out)
    return min(times)


def run_tilepipe(source: Path, out: Path, flags: list[str], trace: Path, verify: bool) -> dict[str, Any]:
    report = out.with_suffix(".json")
    command = tilepipe_command("median", source, out, "-q", "--report", report, "--trace", trace, *flags)
    started = time.time()
    total, timeline = command_seconds(command), json.loads(trace.read_text())
    if verify:
        command_seconds(tilepipe_command("verify", out, "-q", "--samples", 200))
    shutil.rmtree(out)
    first = timeline["otherData"]["origin"] + min(each["ts"] for each in timeline["traceEvents"] if "ts" in each) / 1e6
    return {**json.loads(report.read_text()), "total": total, "first_tile": first - started}


def measure(kind: str, folder: Path, arguments: argparse.Namespace) -> None:
    source, out, gigapixels = folder / "in.tif", folder / "out.zarr", arguments.side**2 / 1e9
    codec = "none" if kind == "raw" else None
    common = ["--backend", arguments.backend, *(["--codec", codec] if codec else [])]
    write_large_tiff(source, arguments.micrograph, (arguments.side,) * 2, kind=kind)
    os.sync()
    floor = floor_seconds(source, out, arguments.backend, codec)
    print_row(kind, "floor", gigapixels / floor, "", "100%", "", "", "")
    cases = getattr(arguments, kind) or CASES[kind]
    calls = []
    for number, flags in enumerate(cases):
        trace = (arguments.traces or folder) / f"trace-{kind}-{number}.json"
        verify = arguments.verify and number == 0
        calls.append(partial(run_tilepipe, source, out, [*shlex.split(flags), *common], trace, verify))
    results = in_turns(calls, arguments.repeats)
    for flags, runs in zip(cases, results, strict=True):
        runs.sort(key=lambda run: run["steady_seconds"])
        result = runs[len(runs) // 2]
        steady, thread_seconds = result["steady_seconds"], sum(result["stages"].values())
        shares = ", ".join(f"{name} {each / thread_seconds:.0%}" for name, each in result["stages"].items() if each)
        print_row(
            kind,
            f"`{flags}`",
            gigapixels / steady,
            " to ".join(f"{gigapixels / run['steady_seconds']:.2f}" for run in (runs[-1], runs[0])),
            f"{floor / steady:.0%}",
            result["first_tile"],
            result["total"],
            shares,
        )


def warm_up(folder: Path, arguments: argparse.Namespace) -> None:
    """Fills the kernel cache."""
    import tilepipe

    write_large_tiff(folder / "small.tif", arguments.micrograph, (512, 512))
    for size in 3, 51:
        tilepipe.median_filter(tilepipe.open(folder / "small.tif").compute(), size, backend=arguments.backend)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("micrograph", type=Path, help="a 2-D uint16 TIFF, which is tiled up with fresh noise")
    parser.add_argument("--backend", default="cuda")
    parser.add_argument("--side", type=int, default=65536)
    add_folder_arguments(parser, on_disk="the zstd files", in_ram="the uncompressed files")
    parser.add_argument("--zstd", action="append", metavar="FLAGS", help="in place of the usual cases; may repeat")
    parser.add_argument("--raw", action="append", metavar="FLAGS", help="likewise")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each case, of which the middle one counts")
    parser.add_argument("--parts", default="zstd,raw,usual")
    parser.add_argument("--traces", type=Path, help="a folder in which to keep the timelines")
    parser.add_argument("--verify", action="store_true", help="check the first case's outputs")


def run(arguments: argparse.Namespace) -> None:
    figures = "steady Gpixel/s", "range", "of the floor", "first tile, s", "command, s", "the threads' time"
    print_head("input", "run", *figures, labels=2)
    for part in arguments.parts.split(","):
        with temporary_folder(arguments.ram if part == "raw" else arguments.disk) as folder:
            if part != "usual":
                warm_up(folder, arguments)
                measure(part, folder, arguments)
            elif arguments.backend == "cuda":
                write_large_tiff(folder / "in.tif", arguments.micrograph, (USUAL_SIDE,) * 2)
                command, started = PEERS["cuCIM"].command(folder / "in.tif", folder / "out.zarr", 3), time.time()
                seconds = float(subprocess.check_output(command).split()[-1])
                print_row(
                    "zstd", "the usual script", USUAL_SIDE**2 / 1e9 / seconds, "", "", "", time.time() - started, ""
                )
