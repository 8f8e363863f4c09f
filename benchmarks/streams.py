"""Times a median from pinned host memory to pinned host memory on one stream and on several, beside bare copies.

python scripts/benchmark_streams.py
"""

import statistics
import time
from collections.abc import Callable

import cupy
import cupyx
import dask
import numpy as np

import tilepipe

SHAPE, SIZE = (32768, 32768), 7


def seconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(6):
        started = time.perf_counter()
        call()
        cupy.cuda.Device().synchronize()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def main() -> None:
    on_device = cupy.random.default_rng(0).integers(0, 4096, SHAPE, dtype="u2")
    source, result = cupyx.empty_pinned(SHAPE, "u2"), cupyx.empty_pinned(SHAPE, "u2")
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
    print("| | Gpixel/s | of the copy rate |\n| --- | ---: | ---: |")
    print(f"| Both copies at once, no filter | {source.size / copying / 1e9:.1f} | 100% |")
    cases = [(streams, "Pinned", source, result) for streams in (1, 2, 4, 8)]
    for streams, kind, one, other in [*cases, (8, "Ordinary NumPy arrays", np.array(source), np.array(result))]:
        other.fill(0)
        with dask.config.set(num_workers=streams):
            taken = seconds(lambda: tilepipe.median_filter(one, SIZE, output=other, backend="cuda"))  # noqa: B023
        assert cupy.array_equal(cupy.asarray(other), expected)
        print(
            f"| {kind}, streams: {streams} | {source.size / taken / 1e9:.1f} | {copying / taken:.0%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
