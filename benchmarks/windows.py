"""Times the window filters other than ranks on float32, beside what a user would write by hand, and writes a page."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import dask
import numpy as np

import tilepipe
from benchmarks.images import make_image
from benchmarks.report import UNITS, table, write_page
from benchmarks.timing import Timer, add_timer_arguments

SIZES = [(3, 3), (4, 7), (7, 7), (15, 15), (31, 31), (51, 51), (101, 101)]
# Past this side, the filters that visit every pixel of a window take too long.
MOST_LOOPED = 31


# Not those in pipelines/, which may change: figures stay comparable only while the functions stay the same.
def stability(window: Any, xp: Any) -> Any:
    height, width = window.shape
    is_top = xp.array(window == xp.max(window), dtype=float)
    return xp.sum(is_top) / (height * width)


def bilateral(window: Any, contrast: float) -> Any:
    """A mean that favours pixels near the middle one, in place and in value (Tomasi and Manduchi 1998)."""
    height, width = window.shape
    y, x = np.ogrid[-(height // 2) : (height + 1) // 2, -(width // 2) : (width + 1) // 2]
    nearness = np.exp(-8 * ((y / height) ** 2 + (x / width) ** 2)).astype(window.dtype)
    weights = nearness * np.exp(-0.5 * ((window - window[height // 2, width // 2]) / contrast) ** 2)
    return np.nansum(weights * window) / np.nansum(weights)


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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("elevation", type=Path, help="a 2-D float32 TIFF")
    add_timer_arguments(parser)
    parser.add_argument("--sizes", nargs="+", type=int, help="only these square boxes")


def run(arguments: argparse.Namespace) -> None:
    timer, (unit, scale) = Timer(arguments.backend, arguments.side), UNITS[arguments.backend]
    image = make_image("real", "float32", (timer.side, timer.side), arguments.elevation, timer.xp)
    sizes = [(side, side) for side in arguments.sizes] if arguments.sizes else SIZES
    with dask.config.set(num_workers=1):
        cells = {
            (row, f"{size[0]} x {size[1]}"): rate / scale for size in sizes for row, rate in measure(timer, image, size)
        }
    method = [f"Hardware: {timer.hardware()}", f"Image: {timer.side} x {timer.side}, float32"]
    page = arguments.out / f"benchmark-windows-{timer.backend}.md"
    print(write_page(page, "windows", "Window filters' speed", timer.backend, method, table(unit, cells)).read_text())
