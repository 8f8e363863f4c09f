"""Times functions that are not traced beside SciPy's `generic_filter`: on one core, and as a command on all."""

import argparse
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import dask
import numpy as np
import tifffile
from scipy import ndimage, stats

from benchmarks.commands import command_seconds, temporary_folder, tilepipe_command
from benchmarks.report import print_head, print_row
from benchmarks.timing import processor_name
from tilepipe import generic_filter
from tilepipe.planner.machine import machine_cores


def second_commonest(values: Any) -> Any:
    return Counter(values.ravel().tolist()).most_common(2)[-1][0]


def trimmed_mean(values: Any) -> Any:
    return stats.trim_mean(values, 0.2)


def steps_to_one(values: Any) -> Any:
    total, steps = int(values.sum()) + 1, 0
    while total > 1:
        total, steps = total // 2, steps + 1
    return steps


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seconds", type=float, default=1, help="for each of SciPy's calls on one core")
    parser.add_argument("--command-seconds", type=float, default=30, help="for SciPy's share of the command's image")


def run(arguments: argparse.Namespace) -> None:
    print(f"{processor_name()}. Microseconds for a window of 5 x 5: the least of three.\n")
    print_head("function", "tilepipe", "generic_filter", "its over ours")
    for function in second_commonest, trimmed_mean, steps_to_one:
        rows = 1
        for _ in range(2):
            image = np.random.default_rng(0).integers(0, 8, (rows, 256)).astype(float)
            theirs = _seconds(ndimage.generic_filter, image, function, size=5)
            rows = max(1, int(rows * arguments.seconds / theirs))
        with dask.config.set(num_workers=1):
            ours = _seconds(generic_filter, image, function, size=5)
        print_row(function.__name__, 1e6 * ours / image.size, 1e6 * theirs / image.size, theirs / ours)
        if function is second_commonest:
            windows = arguments.command_seconds * image.size / theirs
    _on_all_cores(second_commonest, int(windows))


def _on_all_cores(function: Callable[[Any], Any], windows_a_core: int) -> None:
    """SciPy runs on every core too, since cores that share a processor slow each other."""
    cores = machine_cores()
    image = np.random.default_rng(0).integers(0, 8, (cores * max(1, windows_a_core // 2048), 2048)).astype(float)
    with ProcessPoolExecutor(cores) as pool:
        theirs = max(pool.map(partial(_strip_seconds, function), np.split(image, cores)))
    with temporary_folder() as folder:
        tifffile.imwrite(folder / "in.tif", image)
        paths = f"{__file__}:{function.__name__}", folder / "in.tif", folder / "out.zarr"
        ours = command_seconds(tilepipe_command("filter", *paths, "--size", 5, "--backend", "cpu", "-q"))
    print(f"\nThe whole command for {function.__name__} on {cores} cores: {ours:.1f} s. ", end="")
    print(f"generic_filter alone, on a strip for each core: {theirs:.1f} s. Its over ours: {theirs / ours:.2f}")


def _strip_seconds(function: Callable[[Any], Any], strip: Any) -> float:
    started = time.perf_counter()
    ndimage.generic_filter(strip, function, size=5)
    return time.perf_counter() - started


def _seconds(function: Callable[..., Any], *arguments: Any, **options: Any) -> float:
    times = []
    for _ in range(3):
        started = time.process_time()
        function(*arguments, **options)
        times.append(time.process_time() - started)
    return min(times)
