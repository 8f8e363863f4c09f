"""Times the whole job, file to file: the floor, tilepipe, and the usual Dask script.

python scripts/benchmark_files.py MICROGRAPH.tif --backend cuda

The floor is tilepipe's own reading and writing on plain threads, with no filter, scheduler, checksum or journal.
"""

import argparse
import itertools
import json
import math
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from bench_images import write_large_tiff

from tilepipe.ops.recipes import Recipe
from tilepipe.planner.job import JobOptions, make_job
from tilepipe.planner.plan import make_plan
from tilepipe.planner.resources import local_resources
from tilepipe.runtime.allocator import keep_freed_memory

_BOTH = ["--size 3", "--size 3 --batch 1", "--size 3 --workers 1"]
CASES = {"zstd": [*_BOTH, "--size 51"], "raw": _BOTH}
USUAL_SIDE = 16384


def floor_seconds(source: Path, out: Path, backend: str, codec: str | None) -> float:
    job = make_job(source, out, Recipe({"filter": "median", "size": 3}), JobOptions(codec=codec))
    plan = make_plan(job, local_resources(backend, None, None, None))
    array, times = plan.layout.levels[0], []
    keep_freed_memory(math.prod(array.cell) * array.dtype.itemsize)
    for _ in range(2):
        out.mkdir()
        started = time.perf_counter()
        with ThreadPoolExecutor(plan.schedule.threads) as pool:
            list(pool.map(lambda tile: array.write(out, tile, job.source.read(tile)), array.cells))
        times.append(time.perf_counter() - started)
        shutil.rmtree(out)
    return min(times)


def run_tilepipe(source: Path, out: Path, flags: list[str], trace: Path) -> dict[str, Any]:
    report = out.with_suffix(".json")
    command = [sys.executable, "-m", "tilepipe", "median", source, out, "-q", "--report", report, "--trace", trace]
    started = time.time()
    subprocess.run([*command, *flags], check=True)
    total, timeline = time.time() - started, json.loads(trace.read_text())
    first = timeline["otherData"]["origin"] + min(each["ts"] for each in timeline["traceEvents"] if "ts" in each) / 1e6
    return {**json.loads(report.read_text()), "total": total, "first_tile": first - started}


def usual_script(source: str, out: str) -> None:
    """As the libraries' own examples have it. Prints the seconds that the computation took."""
    import cupy
    import dask.array
    import numpy as np
    import tifffile
    import zarr
    from cucim.skimage.filters import median
    from dask_cuda import LocalCUDACluster
    from distributed import Client

    def read(block_info: Any) -> Any:
        # An open TIFF cannot be sent to a worker.
        with tifffile.imread(source, aszarr=True) as store:
            return zarr.open(store, mode="r")[tuple(slice(*span) for span in block_info[None]["array-location"])]

    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with LocalCUDACluster(**loopback) as cluster, Client(cluster):
        image = dask.array.map_blocks(read, chunks=((4096,) * (USUAL_SIDE // 4096),) * 2, meta=np.empty((0, 0), "u2"))
        result = image.map_overlap(
            lambda block: median(cupy.asarray(block), footprint=(3, 3), mode="nearest").get(),
            depth=1,
            boundary="reflect",
            meta=np.empty((0, 0), "u2"),
        )
        result.blocks[0, 0].compute()  # compiles the kernel
        started = time.perf_counter()
        result.to_zarr(out)
        print(time.perf_counter() - started)


def row(*cells: object) -> None:
    print("|", " | ".join(f"{each:.3g}" if isinstance(each, float) else str(each) for each in cells), "|", flush=True)


def measure(kind: str, folder: Path, arguments: argparse.Namespace) -> None:
    source, out, gigapixels = folder / "in.tif", folder / "out.zarr", arguments.side**2 / 1e9
    codec = "none" if kind == "raw" else None
    common = ["--backend", arguments.backend, *(["--codec", codec] if codec else [])]
    write_large_tiff(source, arguments.micrograph, (arguments.side,) * 2, kind=kind)
    os.sync()
    floor = floor_seconds(source, out, arguments.backend, codec)
    row(kind, "floor", gigapixels / floor, "", "100%", "", "", "")
    cases = getattr(arguments, kind) or CASES[kind]
    results: list[list[dict[str, Any]]] = [[] for _ in cases]
    # In turns, so that a slow minute does not fall on one case.
    for turn, (number, flags) in itertools.product(range(arguments.repeats), enumerate(cases)):
        trace = (arguments.traces or folder) / f"trace-{kind}-{number}.json"
        results[number].append(run_tilepipe(source, out, [*shlex.split(flags), *common], trace))
        if arguments.verify and turn == number == 0:
            subprocess.run([sys.executable, "-m", "tilepipe", "verify", out, "-q", "--samples", "200"], check=True)
        shutil.rmtree(out)
    for flags, runs in zip(cases, results, strict=True):
        runs.sort(key=lambda run: run["steady_seconds"])
        result = runs[len(runs) // 2]
        steady, lane_seconds = result["steady_seconds"], sum(result["stages"].values())
        shares = ", ".join(f"{name} {each / lane_seconds:.0%}" for name, each in result["stages"].items() if each)
        row(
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("micrograph", type=Path, help="A 2-D uint16 TIFF, which is tiled up with fresh noise")
    parser.add_argument("--backend", default="cuda")
    parser.add_argument("--side", type=int, default=65536)
    parser.add_argument("--disk", help="A folder for the zstd files; by default a temporary one")
    parser.add_argument("--ram", default="/dev/shm", help="A RAM-backed folder for the uncompressed files")
    parser.add_argument("--zstd", action="append", metavar="FLAGS", help="In place of the usual cases; may repeat")
    parser.add_argument("--raw", action="append", metavar="FLAGS", help="Likewise")
    parser.add_argument("--repeats", type=int, default=3, help="Runs of each case, of which the middle one counts")
    parser.add_argument("--parts", default="zstd,raw,usual")
    parser.add_argument("--traces", type=Path, help="A folder in which to keep the timelines")
    parser.add_argument("--verify", action="store_true", help="Check the first output from each input")
    arguments = parser.parse_args()
    row("input", "run", "steady Gpixel/s", "range", "of the floor", "first tile, s", "command, s", "the lanes' time")
    row("---", "---", "---:", "---:", "---:", "---:", "---:", "---")
    for part in arguments.parts.split(","):
        with tempfile.TemporaryDirectory(dir=arguments.ram if part == "raw" else arguments.disk) as name:
            if part != "usual":
                warm_up(Path(name), arguments)
                measure(part, Path(name), arguments)
            elif arguments.backend == "cuda":
                write_large_tiff(Path(name, "in.tif"), arguments.micrograph, (USUAL_SIDE,) * 2)
                call = "import sys, benchmark_files; benchmark_files.usual_script(*sys.argv[1:])"
                command, started = [sys.executable, "-c", call, f"{name}/in.tif", f"{name}/out.zarr"], time.time()
                seconds = float(subprocess.check_output(command, cwd=Path(__file__).parent).split()[-1])
                row("zstd", "the usual script", USUAL_SIDE**2 / 1e9 / seconds, "", "", "", time.time() - started, "")


if __name__ == "__main__":
    main()
