"""Times functions that are not traced, on one core, beside SciPy's `generic_filter` with the same function."""

import argparse
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import dask
import numpy as np
from scipy import ndimage, stats

from benchmarks.report import print_head, print_row
from benchmarks.timing import processor_name
from tilepipe import generic_filter


def second_commonest(values: Any) -> Any:
    return Counter(values.tolist()).most_common(2)[-1][0]


def trimmed_mean(values: Any) -> Any:
    return stats.trim_mean(values, 0.2)


def steps_to_one(values: Any) -> Any:
    total, steps = int(values.sum()) + 1, 0
    while total > 1:
        total, steps = total // 2, steps + 1
    return steps


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seconds", type=float, default=1, help="for each of SciPy's calls")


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


def _seconds(function: Callable[..., Any], *arguments: Any, **options: Any) -> float:
    times = []
    for _ in range(3):
        started = time.process_time()
        function(*arguments, **options)
        times.append(time.process_time() - started)
    return min(times)
