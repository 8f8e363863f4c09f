"""How the benchmarks run and time whole commands."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path


def tilepipe_command(*arguments: object) -> list[str]:
    return [sys.executable, "-m", "tilepipe", *map(str, arguments)]


def command_seconds(command: Sequence[str], output: Path | None = None) -> float:
    """By the wall clock, after an `output` of an earlier run has been removed."""
    if output is not None and output.exists():
        (shutil.rmtree if output.is_dir() else os.remove)(output)
    # An installed package has its bytecode, so a checkout must be allowed to keep its own.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    started = time.perf_counter()
    subprocess.run(command, check=True, env=environment)
    return time.perf_counter() - started


def add_folder_arguments(parser: argparse.ArgumentParser, on_disk: str, in_ram: str | None = None) -> None:
    parser.add_argument("--disk", help=f"a folder for {on_disk}; by default the temporary one")
    if in_ram:
        default = "/dev/shm" if Path("/dev/shm").is_dir() else None
        parser.add_argument("--ram", default=default, help=f"a RAM-backed folder for {in_ram}; by default /dev/shm")


@contextmanager
def temporary_folder(parent: str | None = None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=parent) as name:
        yield Path(name)
