"""Kills runs that write to a bucket behind a slow and unreliable proxy, and starts pairs of runs at once.

It starts MinIO, which must be on the path. Each result is fetched by another client, and compared with SciPy's.
"""

import argparse
import itertools
import json
import logging
import random
import subprocess
import threading
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile
import zarr
from scipy import ndimage

import tilepipe
from benchmarks.buckets import S3Bucket, own_bucket
from benchmarks.commands import tilepipe_command
from benchmarks.proxy import Request

# By the output's name.
KINDS: dict[str, dict[str, Any]] = {
    "array.zarr": {},
    "replaced.ome.zarr": {"overwrite": True, "pyramid": True},
    "cog.tif": {"layout": "geo", "chunk": 64},
    "v2.zarr": {"layout": "geo"},
    "replaced.tif": {"overwrite": True, "chunk": 64},
}
TILE = 128


class Kill(NamedTuple):
    output: str
    write: int  # at which it was killed
    writes: int  # of an undisturbed run
    state: str
    tiles_kept: int


def prepare(bucket: S3Bucket, folder: Path, side: int) -> tuple[str, Any]:
    pixels = np.random.default_rng(0).integers(1, 4096, (side, side + 37), np.uint16)
    tifffile.imwrite(folder / "in.tif", pixels, tile=(64, 64), compression="zstd")
    return bucket.upload(folder / "in.tif"), pixels


def pixels_at(bucket: S3Bucket, key: str, folder: Path) -> Any:
    """None if nothing opens there."""
    if not (path := bucket.download(key, folder)).exists():
        return None
    if path.is_file():
        return tifffile.imread(path)
    try:
        with warnings.catch_warnings(action="ignore"):
            node = zarr.open(path, mode="r")
    except (FileNotFoundError, ValueError):
        return None
    return (node if isinstance(node, zarr.Array) else node["0" if "0" in node else "data"])[...]


def run_kills(
    bucket: S3Bucket, folder: Path, kills: int, seed: int, *, delay: float, failing: float, side: int = 900
) -> Iterator[Kill]:
    (source, pixels), draw, proxy = prepare(bucket, folder, side), random.Random(seed), bucket.proxy
    old, expected, lengths = ndimage.median_filter(pixels, 3), ndimage.median_filter(pixels, 5), dict[str, int]()

    def process(key: str, size: int) -> dict[str, Any]:
        options = {"tile": TILE, "backend": "cpu", **KINDS[Path(key).name]}
        return tilepipe.process(source, f"{bucket.url}/{key}", {"filter": "median", "size": (size,)}, **options)

    def begin(key: str) -> None:
        proxy.delay = proxy.failing = 0
        if "overwrite" in KINDS[Path(key).name]:
            process(key, 3)
        proxy.requests.clear()

    for number, name in zip(range(kills), itertools.cycle(KINDS)):
        if name not in lengths:
            begin(f"undisturbed/{name}")
            process(f"undisturbed/{name}", 5)
            lengths[name] = sum(map(_is_write, proxy.requests))
        begin(key := f"{number}/{name}")
        proxy.delay, proxy.failing = delay, failing
        # Half fall among the last writes, with which the output is put in place and the rest removed.
        moment = draw.randint(1, lengths[name]) if draw.random() < 0.5 else lengths[name] + draw.randint(-8, 3)
        _kill(bucket, _command(source, f"{bucket.url}/{key}", **KINDS[name]), moment)
        found = pixels_at(bucket, key, folder)
        state = "does not open" if found is None else "old result" if np.array_equal(found, old) else "finished"
        assert state != "finished" or np.array_equal(found, expected), f"{key} opens, but is not whole"
        report = process(key, 5)
        assert np.array_equal(pixels_at(bucket, key, folder), expected), f"{key} has other pixels"
        names = ([each.partition("/")[2] for each in bucket.names(f"{top}/")] for top in (number, "undisturbed"))
        assert next(names) == [each for each in next(names) if each.partition("/")[0] == name], f"{key} has other files"
        proxy.delay = proxy.failing = 0
        assert tilepipe.verify(f"{bucket.url}/{key}", samples=0)["status"] == "intact"
        yield Kill(name, moment, lengths[name], state, report["tiles_kept"])


def run_races(bucket: S3Bucket, folder: Path, races: int, *, delay: float, failing: float) -> Iterator[list[int]]:
    """The two ask for the lease together, as the proxy holds the first back. They are of different jobs."""
    source, pixels = prepare(bucket, folder, 300)
    for number, name in zip(range(races), itertools.cycle(["out.zarr", "out.tif"])):
        key, gate, arrivals = f"race {number}/{name}", threading.Barrier(2), itertools.count()

        def watch(request: Request, gate: threading.Barrier = gate, arrivals: Iterator[int] = arrivals) -> None:
            if request.method == "PUT" and request.path.endswith("-lease") and next(arrivals) < 2:
                gate.wait(120)

        bucket.proxy.watch, bucket.proxy.delay, bucket.proxy.failing = watch, delay, failing
        commands = (_command(source, f"{bucket.url}/{key}", size=size) for size in (3, 5))
        statuses = [each.wait() for each in [subprocess.Popen(each, stderr=subprocess.DEVNULL) for each in commands]]
        assert sorted(statuses) == [0, 75], f"the runs of {key} exit with {statuses}"
        expected = ndimage.median_filter(pixels, (3, 5)[statuses.index(0)])
        assert np.array_equal(pixels_at(bucket, key, folder), expected), f"{key} is not the winner's result"
        assert not bucket.names(f"race {number}/."), f"something is left beside {key}"
        yield statuses


def _command(source: str, output: str, **options: Any) -> list[str]:
    options = {"size": 5, "tile": TILE, "backend": "cpu", **options}
    flags = [f"--{key}" if value is True else f"--{key}={value}" for key, value in options.items()]
    return tilepipe_command("median", source, output, "-q", *flags)


def _is_write(request: Request) -> bool:
    """Their number, unlike that of reads and renewals, is much the same in every run."""
    return request.method != "GET" and not request.path.endswith("-lease")


def _kill(bucket: S3Bucket, command: list[str], moment: int) -> None:
    """That request still reaches the server, as do the others that are under way."""
    count = itertools.count(1)
    bucket.proxy.watch = lambda request: process.kill() if _is_write(request) and next(count) == moment else None
    with subprocess.Popen(command) as process:
        assert process.wait() in (0, -9), "the run failed by itself"
    bucket.proxy.watch = lambda request: None
    time.sleep(0.2 + bucket.proxy.delay)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--races", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--delay", type=float, default=0.05, help="of each request, in seconds")
    parser.add_argument("--failing", type=float, default=0.05, help="the share of requests that fail")


def run(arguments: argparse.Namespace) -> None:
    logging.getLogger("tilepipe").setLevel(logging.ERROR)
    network = {"delay": arguments.delay, "failing": arguments.failing}
    with own_bucket() as (bucket, folder):
        for kill in run_kills(bucket, folder, arguments.kills, arguments.seed, **network):
            print(json.dumps(kill._asdict()), flush=True)
        print(f"all {arguments.kills} reruns have the files and the pixels of undisturbed runs", flush=True)
        winners = Counter(each.index(0) for each in run_races(bucket, folder, arguments.races, **network))
        print(f"in all {arguments.races} races one run finished and one exited with 75; the first won {winners[0]}")
        print(f"faults: {dict(bucket.proxy.faults)}")
