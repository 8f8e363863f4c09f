"""Times the window filters other than ranks on float32, beside what a user would write by hand, and writes a page."""

import argparse
import runpy
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import dask
import numpy as np
from bench_images import tile_up
from bench_report import table
from bench_timing import Timer
from tifffile import imread

import tilepipe

ROOT = Path(__file__).parents[1]
SIZES = [(3, 3), (4, 7), (7, 7), (15, 15), (31, 31), (51, 51), (101, 101)]
# Past this side, the filters that visit every pixel of a window take too long.
MOST_LOOPED = 31

stability = runpy.run_path(str(ROOT / "pipelines" / "stability.py"))["stability"]
bilateral = runpy.run_path(str(ROOT / "pipelines" / "robust.py"))["bilateral"]


def darker(window: Any) -> Any:
    return np.float32(np.count_nonzero(window < window.flat[window.size // 2]))


def roughness(window: Any) -> Any:
    return np.abs(window - window.mean()).mean()


# What one thread of the plain kernel does for each of those.
BY_HAND = {
    darker: "float middle = AT(H * W / 2 / W, H * W / 2 % W); int n = 0; EACH n += AT(dy, dx) < middle; result = n;",
    roughness: "float mean = 0; EACH mean += AT(dy, dx); mean /= H * W; EACH result += fabsf(AT(dy, dx) - mean);"
    " result /= H * W;",
}
PLAIN_KERNEL = """
#define AT(dy, dx) image[size_t(y + (dy)) * side + x + (dx)]
#define EACH for (int dy = 0; dy < H; dy++) for (int dx = 0; dx < W; dx++)
extern "C" __global__ void plain(const float* __restrict__ image, float* __restrict__ out, int side) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x >= side || y >= side) return;
  float result = 0;
  if (x + W <= side && y + H <= side) { BODY }
  out[size_t(y) * side + x] = result;
}
"""


def two_loops(image: Any, size: tuple[int, int]) -> Any:
    result = np.zeros(image.shape)
    for y in range(image.shape[0] - size[0] + 1):
        for x in range(image.shape[1] - size[1] + 1):
            result[y, x] = stability(image[y : y + size[0], x : x + size[1]], np)
    return result


def by_hand(cupy: Any, body: str, image: Any, size: tuple[int, int]) -> Callable[[], Any]:
    kernel = cupy.RawKernel(f"constexpr int H = {size[0]}, W = {size[1]};{PLAIN_KERNEL.replace('BODY', body)}", "plain")
    side = len(image)

    def call() -> Any:
        out = cupy.empty_like(image)
        kernel((-(-side // 32), -(-side // 8)), (32, 8), (image, out, np.int32(side)))
        return out

    return call


def measure(timer: Timer, image: Any, size: tuple[int, int]) -> Iterator[tuple[str, float]]:
    """Each row's name and pixels a second."""
    ours = partial(tilepipe.window_filter, size=size, anchor="corner", mode="interior", backend=timer.backend)

    def rate(call: Callable[[], Any], pixels: int = image.size) -> float:
        call()
        return pixels / timer.typical_seconds(call)

    yield "`stability`, traced", rate(partial(ours, image, stability))
    if timer.backend == "cpu":
        corner = image[: 127 + size[0], : 127 + size[1]]
        np.testing.assert_array_equal(ours(corner, stability), two_loops(corner, size))
        yield "`stability`, in two Python loops", rate(partial(two_loops, corner, size), 128**2)
    for name in "stability", "min", "max", "mean", "std":
        yield f"`{name}`, built in", rate(partial(ours, image, name))
    if max(size) > MOST_LOOPED:
        return
    for function, body in BY_HAND.items():
        yield f"`{function.__name__}`, traced", rate(partial(ours, image, function))
        if timer.backend == "cuda":
            plain = by_hand(timer.xp, body, image, size)
            assert timer.xp.allclose(ours(image, function), plain(), rtol=1e-2, atol=1e-2)
            yield f"`{function.__name__}`, a plain kernel", rate(plain)
    part = image[: len(image) // 4]
    yield "`bilateral`, traced", rate(partial(ours, part, bilateral, contrast=1.0), part.size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("elevation", help="a 2-D float32 TIFF")
    parser.add_argument("--backend", choices=["cuda", "cpu"], required=True)
    parser.add_argument("--out", type=Path, default=ROOT / "docs", help="the page's folder")
    arguments = parser.parse_args()
    timer = Timer(arguments.backend)
    side, title, unit, scale = {
        "cuda": (16384, "a GPU", "Gpixel/s", 1e9),
        "cpu": (4096, "one CPU core", "Mpixel/s", 1e6),
    }[timer.backend]
    image = tile_up(imread(arguments.elevation), "float32", (side, side), timer.xp.random.default_rng(0), timer.xp)
    with dask.config.set(num_workers=1):
        cells = {
            (row, f"{size[0]} x {size[1]}"): rate / scale for size in SIZES for row, rate in measure(timer, image, size)
        }
    lines = [
        f"# Window filters' speed on {title}",
        "",
        "Written by `scripts/benchmark_windows.py`; [Performance](performance.md) has the method.",
        "",
        f"- Hardware: {timer.hardware()}",
        f"- Image: {side} x {side}, float32",
        "",
        *table(unit, cells),
    ]
    page = arguments.out / f"benchmark-windows-{timer.backend}.md"
    page.write_text("\n".join(lines) + "\n", encoding="utf-8")
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
