"""Times the whole command with the device's codecs, beside the host's and beside `cp`."""

import argparse
import json
import shlex
import shutil
import statistics
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.commands import add_folder_arguments, command_seconds, temporary_folder, tilepipe_command
from benchmarks.images import write_large_tiff
from benchmarks.report import print_head, print_row
from benchmarks.timing import gpu_name, in_turns

HOST, FOUR_CORES = "env TILEPIPE_CODECS=host", "taskset -c 0-3"
# By name: the input, what comes before the command, and its flags. With a layout, the output is a TIFF.
CASES = {
    "zstd": ("zstd", "", ""),
    "host": ("zstd", HOST, ""),
    "device": ("zstd", "env TILEPIPE_CODECS=device", ""),
    "4-cores": ("zstd", FOUR_CORES, ""),
    "4-cores-host": ("zstd", f"{FOUR_CORES} {HOST}", ""),
    "pyramid": ("zstd", "", "--pyramid"),
    "to-cog": ("zstd", "", "--layout geo"),
    "to-ome-tiff": ("zstd", "", "--layout ome"),
    "to-deflate-cog": ("zstd", "", "--layout geo --codec deflate"),
    "batch-1": ("zstd", "", "--batch 1"),
    "side-51": ("zstd", "", "--size 51"),
    "16-GB": ("zstd", f"env CUPY_GPU_MEMORY_LIMIT={16 * 10**9}", ""),
    "6-GB": ("zstd", f"env CUPY_GPU_MEMORY_LIMIT={6 * 10**9}", ""),
    **{
        f"{kind}{suffix}": (kind, before, "")
        for kind in ("deflate", "lzw", "zarr")
        for suffix, before in (("", ""), ("-4-cores", FOUR_CORES), ("-host", HOST))
    },
}


def make_input(kind: str, folder: Path, micrograph: Path, side: int) -> Path:
    """A Zarr is the host's median of the zstd input."""
    path = folder / ("in.zarr" if kind == "zarr" else "in.tif")
    write_large_tiff(folder / "in.tif", micrograph, (side, side), kind="zstd" if kind == "zarr" else kind)
    if kind == "zarr":
        command_seconds([*HOST.split(), *tilepipe_command("median", folder / "in.tif", path, "--size", 3, "-q")], path)
        (folder / "in.tif").unlink()
    return path


def measure(source: Path, before: str, flags: str, verifies: bool) -> dict[str, Any]:
    out, report = source.with_name("out.tif" if "--layout" in flags else "out.zarr"), source.with_name("report.json")
    command = tilepipe_command("median", source, out, "--size", 3, "-q", "--report", report, *shlex.split(flags))
    total = command_seconds([*before.split(), *command], out)
    if verifies:
        command_seconds(tilepipe_command("verify", out, "-q", "--samples", 200))
    size = sum(path.stat().st_size for path in [out, *out.rglob("*")])
    (shutil.rmtree if out.is_dir() else Path.unlink)(out)
    return {**json.loads(report.read_text()), "total": total, "bytes": size}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("micrograph", type=Path, help="a 2-D uint16 TIFF, which is tiled up with fresh noise")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--side", type=int, default=65536)
    parser.add_argument("--repeats", type=int, default=3, help="runs of each case, of which the middle one counts")
    parser.add_argument("--verify", action="store_true", help="check each input's first output")
    parser.add_argument("--on-disk", action="store_true")
    add_folder_arguments(parser, on_disk="the files, with --on-disk", in_ram="the files")


def run(arguments: argparse.Namespace) -> None:
    print(f"{gpu_name()}. The middle of {arguments.repeats} runs.\n")
    print_head("case", "codecs", "steady Gpixel/s", "range", "command, s", "output, GB", "the threads' time", labels=2)
    for kind in dict.fromkeys(CASES[name][0] for name in arguments.cases):
        names = [name for name in arguments.cases if CASES[name][0] == kind]
        with temporary_folder(arguments.disk if arguments.on_disk else arguments.ram) as folder:
            small = make_input(kind, folder, arguments.micrograph, 1024)
            for flags in {CASES[name][2] for name in names}:
                measure(small, "env TILEPIPE_CODECS=device", flags, False)  # fills the kernel cache
            source = make_input(kind, folder, arguments.micrograph, arguments.side)
            if kind == "zstd":
                copy = partial(command_seconds, ["cp", str(source), str(folder / "copy")], folder / "copy")
                print_row("cp", "", "", "", statistics.median(in_turns([copy], arguments.repeats)[0]), "", "")
                (folder / "copy").unlink()
            if arguments.verify:
                measure(source, *CASES[names[0]][1:], True)
            calls = [partial(measure, source, *CASES[name][1:], False) for name in names]
            for name, runs in zip(names, in_turns(calls, arguments.repeats), strict=True):
                _print_case(name, sorted(runs, key=lambda each: each["steady_seconds"]))


def _print_case(name: str, runs: list[dict[str, Any]]) -> None:
    middle, rates = runs[len(runs) // 2], [each["pixels"] / 1e9 / each["steady_seconds"] for each in runs]
    stages, total = middle["stages"], statistics.median(each["total"] for each in runs)
    shares = ", ".join(f"{stage} {each / sum(stages.values()):.0%}" for stage, each in stages.items() if each)
    places, spread = f"{middle['decode']}, {middle['encode']}", f"{rates[-1]:.2f} to {rates[0]:.2f}"
    print_row(name, places, rates[len(runs) // 2], spread, total, middle["bytes"] / 1e9, shares)
