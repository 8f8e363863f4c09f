"""Tiles a micrograph up into a huge TIFF, runs `tilepipe median` on it, and checks windows along every seam."""

import argparse
import itertools
import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
import zarr
from bench_images import load_content, tile_up

STORED_TILE = 512
PATCH = 8  # pixels checked on each side of a seam


def write_tiff(path: Path, content: Any, side: int) -> None:
    def band(top: int) -> Any:
        return tile_up(content, "uint16", (STORED_TILE, side), np.random.default_rng(top), top=top)

    def tiles() -> Iterator[Any]:
        tops = range(0, side, STORED_TILE)
        with ThreadPoolExecutor() as pool:
            for first in range(0, len(tops), 16):
                for rows in pool.map(band, tops[first : first + 16]):
                    yield from (rows[:, left : left + STORED_TILE] for left in tops)

    options: dict[str, Any] = {"tile": (STORED_TILE,) * 2, "compression": "zstd", "compressionargs": {"level": 1}}
    tifffile.imwrite(path, tiles(), shape=(side, side), dtype="u2", bigtiff=True, maxworkers=16, **options)


def check_seams(tiff: Path, output: Path, size: int) -> int:
    """Reads with tifffile and zarr-python, and sorts with NumPy. Returns the number of pixels compared."""
    source, result = zarr.open_array(tifffile.imread(tiff, aszarr=True), mode="r"), zarr.open_array(output, mode="r")
    assert result.shards is not None
    side = source.shape[0]
    lines = [[*range(0, side, step), side] for step in result.shards]
    crossings = list(itertools.product(*lines))
    random = np.random.default_rng(0)
    along = [point for y, x in crossings for point in ((y, random.integers(side)), (random.integers(side), x))]

    def check(point: tuple[int, int]) -> int:
        spans = [slice(max(0, centre - PATCH), min(side, centre + PATCH)) for centre in point]
        reflected = np.pad(np.arange(side), size // 2, "symmetric")
        rows, columns = (reflected[span.start : span.stop + size - 1] for span in spans)
        windows = np.lib.stride_tricks.sliding_window_view(np.asarray(source.oindex[rows, columns]), (size, size))
        expected = np.sort(windows.reshape(*windows.shape[:2], -1))[..., size**2 // 2]
        if not np.array_equal(result[spans[0], spans[1]], expected):
            sys.exit(f"wrong pixels around {point}")
        return int(expected.size)

    with ThreadPoolExecutor(8) as pool:
        return sum(pool.map(check, crossings + along))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to `tilepipe median`.")
    parser.add_argument("micrograph", help="a 2-D uint16 TIFF")
    parser.add_argument("--gigapixels", type=float, default=2.1)
    parser.add_argument("--size", type=int, default=31)
    arguments, others = parser.parse_known_args()
    side = math.ceil(math.sqrt(arguments.gigapixels * 1e9))
    with tempfile.TemporaryDirectory() as folder:
        tiff, output = Path(folder, "large.tif"), Path(folder, "large.zarr")
        write_tiff(tiff, load_content(arguments, "uint16"), side)
        command = [sys.executable, "-m", "tilepipe", "median", str(tiff), str(output), "--size", str(arguments.size)]
        subprocess.run([*command, *others, "--dry-run"], check=True)
        started = time.perf_counter()
        subprocess.run([*command, *others], check=True)
        seconds = time.perf_counter() - started
        print(f"{side} x {side} in {seconds:.1f} s, start-up included: {side**2 / seconds / 1e9:.2f} Gpixel/s")
        print(f"{check_seams(tiff, output, arguments.size):,} pixels along the seams and edges are exact")


if __name__ == "__main__":
    main()
