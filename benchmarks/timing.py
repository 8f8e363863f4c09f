"""How the benchmarks time a call, and name the machine."""

import argparse
import importlib
import math
import platform
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

_SIDES = {"cuda": 16384, "cpu": 4096}


def add_timer_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", choices=_SIDES, required=True)
    parser.add_argument("--side", type=int, help="of the images; 16384 on a GPU and 4096 on a CPU by default")
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs", help="the page's folder")


class Timer:
    def __init__(self, backend: str, side: int | None = None) -> None:
        self.backend, self.side = backend, side or _SIDES[backend]
        self.xp: Any = importlib.import_module("cupy") if backend == "cuda" else np
        self.patience = 0.05 if backend == "cuda" else 0.5  # seconds for which to repeat a call

    def seconds(self, call: Callable[[], Any], repeats: int = 1) -> float:
        """By the wall clock, so that the time in Python counts too."""
        wait = self.xp.cuda.Device().synchronize if self.backend == "cuda" else lambda: None
        wait()
        started = time.perf_counter()
        for _ in range(repeats):
            call()
        wait()
        return (time.perf_counter() - started) / repeats

    def typical_seconds(self, call: Callable[[], Any]) -> float:
        once = self.seconds(call)
        if once > 2 * self.patience:
            return min(once, self.seconds(call))
        repeats = math.ceil(self.patience / 5 / self.seconds(call))
        return statistics.median(self.seconds(call, repeats) for _ in range(5))

    def hardware(self) -> str:
        if self.backend == "cuda":
            return str(self.xp.cuda.runtime.getDeviceProperties(0)["name"].decode())
        return processor_name()


def in_turns(runs: Sequence[Callable[[], T]], repeats: int) -> list[list[T]]:
    """What each run gave. They take turns, so that a slow minute does not fall on one of them."""
    turns = [[run() for run in runs] for _ in range(repeats)]
    return [list(results) for results in zip(*turns, strict=True)]


def processor_name() -> str:
    described = Path("/proc/cpuinfo").read_text().splitlines() if sys.platform == "linux" else []
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in described)}
    return f"{fields.get('model name', platform.processor())}, family {fields.get('cpu family', '?')}"


def gpu_name() -> str | None:
    """Asked of another process: one that held the GPU open would shorten the start of those that it times."""
    if not shutil.which("nvidia-smi"):
        return None
    said = subprocess.run(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], capture_output=True, text=True)
    return None if said.returncode else said.stdout.partition("\n")[0] or None
