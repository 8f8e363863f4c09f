"""Measures the peak resident memory of all of a job's processes, on images of two sizes, under --memory-limit 2GB.

python scripts/check_memory.py MICROGRAPH.tif --backend cpu

Other options go to `tilepipe median`. Pages that the processes share are counted for each of them.
"""

import argparse
import contextlib
import shutil
import sys
import tempfile
import time
from pathlib import Path

import psutil
from bench_images import write_large_tiff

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("micrograph", type=Path)
    parser.add_argument("--images", default=",".join(IMAGES))
    arguments, others = parser.parse_known_args()
    print(
        "| image | peak, GB | ten times the image | growth | time, s | ten times the image |\n| --- |" + " ---: |" * 5
    )
    for name in arguments.images.split(","):
        (shape, axis, kind, size), results = IMAGES[name], []
        for factor in 1, 10:
            with tempfile.TemporaryDirectory() as folder:
                source, out = Path(folder, "in.tif"), Path(folder, "out.zarr")
                grown = tuple(side * (factor if own == axis else 1) for own, side in enumerate(shape))
                write_large_tiff(source, arguments.micrograph, grown, kind=kind)
                options = ["--size", size, "--workers", "1", "--memory-limit", str(LIMIT), "-q", *others]
                results.append(watch([sys.executable, "-m", "tilepipe", "median", str(source), str(out), *options]))
                shutil.rmtree(out)
        (small, short), (large, long) = results
        cells = f"{small / 1e9:.2f} | {large / 1e9:.2f} | {large / small - 1:.0%} | {short:.1f} | {long:.1f}"
        print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
