"""Launches one kernel from tilepipe and from a C++ program that nvcc builds, to show what Python costs."""

import argparse
import subprocess
import time
from pathlib import Path
from typing import Any

import numpy as np

import tilepipe
from benchmarks.commands import temporary_folder
from benchmarks.report import print_head, print_row
from tilepipe.arrays.request import Arguments, make_request
from tilepipe.backends.cuda.compiler import kernel_sources
from tilepipe.backends.cuda.device import Device, current_device
from tilepipe.backends.cuda.stencil_variants import stencil_variant
from tilepipe.backends.programs.lowering import stages_of
from tilepipe.backends.programs.stages import Stencil

SIZE = 15
# The image's side, and the launches in one timing.
CASES = {"short": (64, 500), "long": (8192, 20)}


def darker(window: Any) -> Any:
    return np.float32(np.count_nonzero(window < window[SIZE // 2, SIZE // 2]))


def build_host(folder: Path, device: Device) -> int:
    """Leaves the program in `folder`, and returns the bytes of shared memory that its kernel needs."""
    step: Any = make_request((64, 64), np.dtype("f4"), Arguments(darker, size=SIZE)).step
    kernel = stages_of(step.program, "cuda").last
    assert isinstance(kernel, Stencil)
    variant = stencil_variant(kernel, device)
    for name, text in {**kernel_sources(), **variant.generated}.items():
        (folder / name).write_text(text, encoding="utf-8")
    options = [f"-arch=sm_{device.architecture}", "-std=c++17", "--fmad=false", "-w", f"-I{folder}"]
    subprocess.run(["nvcc", *options, Path(__file__).with_name("launch_host.cu"), "-o", folder / "host"], check=True)
    return variant.shared_bytes


def from_python(side: int, launches: int, has_output: bool = False) -> tuple[float, float]:
    """The seconds for each call: between events on the stream, and on the host."""
    import cupy

    image, timings = cupy.zeros((side, side), "f4"), []
    start, stop, output = cupy.cuda.Event(), cupy.cuda.Event(), cupy.empty_like(image) if has_output else None
    for _ in range(6):  # the first compiles
        start.record()
        started = time.perf_counter()
        for _ in range(launches):
            tilepipe.window_filter(image, darker, SIZE, output=output)
        on_host = time.perf_counter() - started
        stop.record()
        stop.synchronize()
        timings.append((cupy.cuda.get_elapsed_time(start, stop) / 1e3 / launches, on_host / launches))
    return min(timings)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))


def run(arguments: argparse.Namespace) -> None:
    device = current_device()
    print(f"On {device.name}, in microseconds a launch:\n")
    print_head("kernel", "from C++", "from tilepipe", "ratio", "tilepipe's host time", "with `output=`")
    with temporary_folder() as folder:
        shared = build_host(folder, device)
        for name in arguments.cases:
            side, launches = CASES[name]
            command = [f"{folder}/host", *map(str, (side, SIZE // 2, shared, launches))]
            native = float(subprocess.check_output(command))
            ours, on_host = from_python(side, launches)
            times = [f"{each * 1e6:.1f}" for each in (native, ours, on_host, from_python(side, launches, True)[1])]
            print_row(name, *times[:2], f"{ours / native:.3f}", *times[2:])
