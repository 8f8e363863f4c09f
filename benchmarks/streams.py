"""Times a median from pinned host memory to pinned host memory on one stream and on several, beside bare copies."""

import argparse
import statistics
from collections.abc import Callable

import dask
import numpy as np

import tilepipe
from benchmarks.report import print_head, print_row
from benchmarks.timing import Timer

SIZE = 7


def seconds(call: Callable[[], object]) -> float:
    timer = Timer("cuda")
    call()
    return statistics.median(timer.seconds(call) for _ in range(5))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--side", type=int, default=32768)


def run(arguments: argparse.Namespace) -> None:
    import cupy
    import cupyx

    shape = arguments.side, arguments.side
    on_device = cupy.random.default_rng(0).integers(0, 4096, shape, dtype="u2")
    source, result = cupyx.empty_pinned(shape, "u2"), cupyx.empty_pinned(shape, "u2")
    on_device.get(out=source)
    expected, up, down = (
        tilepipe.median_filter(on_device, SIZE),
        *(cupy.cuda.Stream(non_blocking=True) for _ in range(2)),
    )
    cupy.cuda.Device().synchronize()

    def copy_both_ways() -> None:
        on_device.data.copy_from_host_async(source.ctypes.data, source.nbytes, up)
        expected.data.copy_to_host_async(result.ctypes.data, result.nbytes, down)

    copying = seconds(copy_both_ways)
    print_head("", "Gpixel/s", "of the copy rate")
    print_row("Both copies at once, no filter", source.size / copying / 1e9, "100%")
    cases = [(streams, "Pinned", source, result) for streams in (1, 2, 4, 8)]
    for streams, kind, one, other in [*cases, (8, "Ordinary NumPy arrays", np.array(source), np.array(result))]:
        other.fill(0)
        with dask.config.set(num_workers=streams):
            taken = seconds(lambda: tilepipe.median_filter(one, SIZE, output=other, backend="cuda"))  # noqa: B023
        assert cupy.array_equal(cupy.asarray(other), expected)
        print_row(f"{kind}, streams: {streams}", source.size / taken / 1e9, f"{copying / taken:.0%}")
