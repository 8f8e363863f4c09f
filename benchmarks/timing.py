"""How the benchmarks time a call, and name the machine."""

import importlib
import math
import platform
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np


class Timer:
    def __init__(self, backend: str) -> None:
        self.backend = backend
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
        described = Path("/proc/cpuinfo").read_text().splitlines() if sys.platform == "linux" else []
        fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in described)}
        return f"{fields.get('model name', platform.processor())}, family {fields.get('cpu family', '?')}"
