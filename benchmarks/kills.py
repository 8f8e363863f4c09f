"""Kills runs with SIGKILL at seeded random moments, and checks what they leave and what the next run makes of it."""

import argparse
import hashlib
import itertools
import json
import logging
import os
import random
import shutil
import signal
import subprocess
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import tifffile
import zarr

import tilepipe
from benchmarks.commands import temporary_folder, tilepipe_command
from tilepipe.graph.recipes import Recipe
from tilepipe.options import JobOptions
from tilepipe.planner.job import make_job
from tilepipe.planner.plan import make_plan
from tilepipe.planner.resources import local_resources

# As the command line spells it, so that the manifests are alike too.
STEP = {"filter": "median", "size": (5,)}
TILE = 128
KINDS: dict[str, dict[str, Any]] = {
    "array": {},
    "ome, pyramid": {"layout": "ome", "chunk": TILE // 4},  # two levels with each tile, and the rest after them
    "geo, v2": {"layout": "geo"},
    "overwrite": {"overwrite": True},
    "workers": {"workers": 1},
}


class Trial(NamedTuple):
    kind: str
    state: str
    stored: int  # tiles that had files at the kill
    kept: int
    in_flight: int  # the most that the plan allows


def run_trials(
    folder: Path, kills: int, seed: int, backend: str, finishers: Sequence[str], side: int = 2100
) -> Iterator[Trial]:
    source, old = folder / "in.tif", folder / "old.zarr"
    pixels = np.random.default_rng(seed).integers(1, 4096, (side, side + 77), np.uint16)
    tifffile.imwrite(source, pixels, tile=(TILE, TILE), compression="zstd")
    tilepipe.process(source, old, {"filter": "median", "size": 3}, backend="cpu")
    draw, undisturbed = random.Random(seed), {}
    for _, kind, finisher in zip(range(kills), itertools.cycle(KINDS), itertools.cycle(finishers)):
        out, options = folder / "results" / "out.zarr", {"tile": TILE, **KINDS[kind]}
        command = _command(source, out, backend=backend, **options)
        if backend == "cuda":
            command = ["env", f"TILEPIPE_CODECS={draw.choice(['device', 'device', 'host'])}", *command]
        shutil.rmtree(out.parent, ignore_errors=True)
        if kind not in undisturbed:
            tiles = tilepipe.process(source, out, STEP, **options | {"backend": "cpu", "workers": None})["tiles"]
            undisturbed[kind] = tiles, _contents(out)
            shutil.rmtree(out.parent)
        tiles, expected = undisturbed[kind]
        if kind == "overwrite":
            shutil.copytree(old, out)
        _kill(command, out, tiles, draw)
        state, stored = _state(out, expected, _contents(old)), _stored_tiles(out.parent)
        # Another tile size, which a resumed run must leave aside.
        own = {"tile": 2 * TILE if _recorded(out.parent) > 1 else TILE, "workers": None, "backend": finisher}
        report = tilepipe.process(source, out, STEP, **options | own)
        assert _contents(out) == expected, f"{kind}: the rerun's files differ from an undisturbed run's"
        assert list(out.parent.iterdir()) == [out], f"{kind}: something is left beside the output"
        job = make_job(source, out, Recipe(STEP), JobOptions(tile=TILE))
        in_flight = make_plan(
            [job], local_resources(JobOptions(backend=backend, workers=options.get("workers")))
        ).schedule.tiles_in_flight
        if state != "finished":
            assert report["tiles_kept"] + report["tiles_computed"] == (report["tiles"] or 0)
            assert report["tiles"] is None or stored - report["tiles_kept"] <= in_flight, f"{kind}: work was redone"
        yield Trial(kind, state, stored, report["tiles_kept"], in_flight)


def _command(source: Path, out: Path, **options: Any) -> list[str]:
    flags = [f"--{key}" if value is True else f"--{key}={value}" for key, value in options.items()]
    return tilepipe_command("median", source, out, "--size=5", "-q", *flags)


def _kill(command: list[str], out: Path, tiles: int, draw: random.Random) -> None:
    """Placed by progress, so that a machine's speed does not matter. Some kills precede all tiles, and some follow."""
    recorded, pause = min(tiles, round(tiles * draw.uniform(-0.1, 1.2))), draw.expovariate(1 / 0.02)
    process = psutil.Popen(command, stderr=subprocess.DEVNULL)
    while process.poll() is None and not (any(out.parent.glob("*-lock")) and _recorded(out.parent) >= recorded):
        time.sleep(0.002)
    time.sleep(pause)
    children = process.children(recursive=True) if process.poll() is None else []
    if process.poll() is None:
        os.kill(process.pid, signal.SIGKILL)
    assert process.wait() in (0, -signal.SIGKILL), "the run failed by itself"
    deadline = time.monotonic() + 20
    while alive := [each for each in children if _is_alive(each)]:
        assert time.monotonic() < deadline, f"{alive} outlived their run"
        time.sleep(0.05)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _contents(store: Path) -> dict[str, str]:
    """Of chunks, just the pixels count: the host's encoder and the device's give other bytes."""
    files = {path: path.name.isdecimal() or path.read_bytes() for path in store.rglob("*") if path.is_file()}
    for path in [
        path for path in files if path.name in ("zarr.json", ".zarray") and "shape" in json.loads(files[path])
    ]:
        files[path.with_name("pixels")] = zarr.open_array(path.parent, mode="r")[...].tobytes()
    return {str(path.relative_to(store)): hashlib.sha256(bytes(each)).hexdigest() for path, each in files.items()}


def _state(out: Path, expected: dict[str, str], old: dict[str, str]) -> str:
    """Whatever opens must be whole."""
    try:
        with warnings.catch_warnings(action="ignore"):
            zarr.open(out, mode="r")
    except (FileNotFoundError, ValueError):
        return "does not open"
    found = _contents(out)
    assert found == old or expected.items() <= found.items(), f"{out} opens, but is not whole"
    return "old result" if found == old else "finished"


def _stored_tiles(parent: Path) -> int:
    """Of the finest level, where each tile is one file."""
    runs = list(parent.glob("*/tilepipe-run-*"))
    files = [path for run in runs for pattern in ("c/*/*", "0/c/*/*", "data/*/*") for path in run.glob(pattern)]
    return sum(path.name.isdecimal() for path in files)


def _recorded(parent: Path) -> int:
    try:
        return sum(path.read_bytes().count(b"\n0 ") for path in parent.glob("*/tilepipe-run-*/tilepipe-journal.txt"))
    except FileNotFoundError:
        return 0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--finish-on", default="cpu", help="the back ends of the reruns, taken in turn")


def run(arguments: argparse.Namespace) -> None:
    logging.getLogger("tilepipe").setLevel(logging.ERROR)
    with temporary_folder() as folder:
        finishers = arguments.finish_on.split(",")
        for trial in run_trials(folder, arguments.kills, arguments.seed, arguments.backend, finishers):
            print(json.dumps(trial._asdict()), flush=True)
    print(f"all {arguments.kills} reruns have the files and the pixels of undisturbed runs")
