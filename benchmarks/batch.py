"""Times `tilepipe run` on many small files against one file of the same pixels, and a second run of the batch."""

import argparse
import os
import shutil
import statistics
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.commands import add_folder_arguments, command_seconds, temporary_folder, tilepipe_command
from benchmarks.images import write_large_tiff
from benchmarks.timing import in_turns

SIDE = 2048
GRID = (10, 20)


def prepare(
    folder: Path, micrograph: Path | None, rows: int, columns: int, backend: str, size: int
) -> tuple[list[str], list[str]]:
    """Writes the inputs and warms the caches. Gives the commands for one file and for many, which write to `out`."""
    first, pipeline = folder / "many" / "0.tif", folder / "median.yaml"
    first.parent.mkdir()
    write_large_tiff(first, micrograph, (SIDE, SIDE), period=SIDE)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda number: shutil.copy(first, first.with_stem(str(number))), range(1, rows * columns)))
    write_large_tiff(folder / "one.tif", micrograph, (rows * SIDE, columns * SIDE), period=SIDE)
    pipeline.write_text(f"version: 1\noutput: out/{{stem}}.zarr\nsteps: {{filter: median, size: {size}}}")
    command = partial(tilepipe_command, "run", "-q", pipeline, "--backend", backend, "--settle", 0, "--input")
    command_seconds(command(first))
    os.sync()
    return command(folder / "one.tif"), command(first.with_stem("*"))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("micrograph", type=Path, help="a 2-D uint16 TIFF, which is tiled up with fresh noise")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--size", type=int, default=3)
    parser.add_argument("--grid", type=int, nargs=2, default=GRID, help="the small files down and across the large")
    parser.add_argument("--repeats", type=int, default=3)
    add_folder_arguments(parser, on_disk="the files")


def run(arguments: argparse.Namespace) -> None:
    rows, columns = arguments.grid
    with temporary_folder(arguments.disk) as folder:
        commands = prepare(folder, arguments.micrograph, rows, columns, arguments.backend, arguments.size)

        def again() -> float:
            before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
            seconds = command_seconds(commands[1])
            assert before == {path: path.stat().st_mtime_ns for path in folder.rglob("*")}, "the second run wrote"
            return seconds

        runs = [*(partial(command_seconds, command, folder / "out") for command in commands), again]
        times = in_turns(runs, arguments.repeats)
    for label, each in zip(["one file", f"{rows * columns} files", "the same again"], times, strict=True):
        print(f"{label:<16} {statistics.median(each):5.1f} s   ({', '.join(f'{one:.1f}' for one in each)})")
    print(f"ratio {statistics.median(times[1]) / statistics.median(times[0]):.2f}")
