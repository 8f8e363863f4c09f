"""Times `tilepipe run` on many small files against one file of the same pixels, and a second run of the batch.

python scripts/benchmark_batch.py IMAGE.tif --backend cpu
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import tifffile

SIDE, TILE = 2048, 512
STORAGE = {"tile": (TILE, TILE), "compression": "zstd", "metadata": None}


def write_inputs(folder: Path, image: Path, rows: int, columns: int) -> None:
    pixels = tifffile.imread(image).astype(np.uint16)
    pixels = np.pad(pixels, [(0, max(0, SIDE - length)) for length in pixels.shape], "symmetric")[:SIDE, :SIDE]
    (folder / "many").mkdir()
    tifffile.imwrite(folder / "many" / "0.tif", pixels, **STORAGE)
    with ThreadPoolExecutor() as pool:
        names = (folder / "many" / f"{number}.tif" for number in range(1, rows * columns))
        list(pool.map(lambda name: shutil.copy(folder / "many" / "0.tif", name), names))
    corners = ((y % SIDE, x % SIDE) for y in range(0, rows * SIDE, TILE) for x in range(0, columns * SIDE, TILE))
    tiles = (pixels[y : y + TILE, x : x + TILE] for y, x in corners)
    shape = rows * SIDE, columns * SIDE
    tifffile.imwrite(folder / "one.tif", tiles, shape=shape, dtype=pixels.dtype, bigtiff=True, **STORAGE)
    os.sync()


def timed(*arguments: object) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "tilepipe", "run", "-q", *map(str, arguments)], check=True)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("image", type=Path, help="A 2-D image, whose pixels are repeated")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--size", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", help="Where to put the files; by default a temporary folder")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
        folder = Path(name)
        write_inputs(folder, arguments.image, 10, 20)
        pipeline = folder / "median.yaml"
        pipeline.write_text(f"version: 1\noutput: out/{{stem}}.zarr\nsteps: {{filter: median, size: {arguments.size}}}")
        run = pipeline, "--backend", arguments.backend, "--settle", 0, "--input"
        timed(*run, folder / "many" / "0.tif")  # compiles the kernel
        seconds: dict[str, list[float]] = {"one file": [], "200 files": [], "200 files again": []}
        for _ in range(arguments.repeats):
            shutil.rmtree(folder / "out")
            seconds["one file"].append(timed(*run, folder / "one.tif"))
            seconds["200 files"].append(timed(*run, folder / "many" / "*.tif"))
            before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
            seconds["200 files again"].append(timed(*run, folder / "many" / "*.tif"))
            assert before == {path: path.stat().st_mtime_ns for path in folder.rglob("*")}, "the second run wrote"
    for label, each in seconds.items():
        print(f"{label:<16} {statistics.median(each):5.1f} s   ({', '.join(f'{one:.1f}' for one in each)})")
    print(f"ratio {statistics.median(seconds['200 files']) / statistics.median(seconds['one file']):.2f}")


if __name__ == "__main__":
    main()
