"""Filters a COG and a sharded Zarr from bucket to bucket, through a proxy that delays each request, and with no delay.

It starts MinIO, which must be on the path. Options that it does not know go to `tilepipe median`.
"""

import argparse
import statistics
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
import rasterio
import tifffile
import zarr

from benchmarks.buckets import S3Bucket, own_bucket
from benchmarks.commands import command_seconds, tilepipe_command
from benchmarks.images import load_content, tile_up


class Traffic(NamedTuple):
    requests: int
    fetched: float  # of the input, as a multiple of the bytes that its finest level has there


def write_inputs(folder: Path, side: int, chunk: int = 512) -> list[Path]:
    """The COG has no overviews, which a job would not read, and which would flatter the ratio of bytes."""
    pixels = tile_up(load_content(None, "uint16"), "uint16", (side, side), np.random.default_rng(0))
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 5e5, 0, -10, 4e6)}
    options = {"compress": "zstd", "level": 1, "blocksize": chunk, "overviews": "none"}
    with rasterio.open(folder / "cog.tif", "w", "COG", side, side, 1, dtype="uint16", **place, **options) as image:
        image.write(pixels, 1)
    zarr.create_array(folder / "sharded.zarr", data=pixels, chunks=(chunk, chunk), shards=(4 * chunk, 4 * chunk))
    return [folder / "cog.tif", folder / "sharded.zarr"]


def traffic_of(bucket: S3Bucket, source: Path) -> Traffic:
    """Since the last call."""
    requests, bucket.proxy.requests = bucket.proxy.requests, []
    size = sum(path.stat().st_size for path in (source, *source.rglob("*")) if path.is_file())
    fetched = sum(each.fetched for each in requests if each.path.startswith(f"/{bucket.name}/{source.name}"))
    return Traffic(len(requests), fetched / size)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--side", type=int, default=16384)
    parser.add_argument("--size", default="15")
    parser.add_argument("--delay", type=float, default=0.05, help="in seconds")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--outputs", default="out.zarr,out.tif")
    parser.add_argument("--files", type=int, default=2000, help="of a pipeline, which is then run again")
    parser.set_defaults(flags=[])


def run(arguments: argparse.Namespace) -> None:
    with own_bucket() as (bucket, folder):
        print("| input | output | no delay, s | delayed, s | ratio | bytes fetched | requests |\n" + "| --- " * 7 + "|")
        for source in (sources := write_inputs(folder, arguments.side)):
            url = bucket.upload(source)
            for name in arguments.outputs.split(","):
                seconds: dict[float, list[float]] = {0: [], arguments.delay: []}
                flags = "--size", arguments.size, "-q", *arguments.flags
                command_seconds(
                    tilepipe_command("median", url, folder / "warm.zarr", "--region=0:999,0:999", *flags),
                    folder / "warm.zarr",
                )
                for bucket.proxy.delay in list(seconds) * arguments.repeats:
                    bucket.proxy.requests.clear()
                    command = tilepipe_command("median", url, f"{bucket.url}/results/{name}", *flags)
                    seconds[bucket.proxy.delay].append(command_seconds(command))
                    for key in bucket.names("results/"):
                        bucket.delete(key)
                bucket.proxy.delay, traffic = 0, traffic_of(bucket, source)
                direct, delayed = map(statistics.median, seconds.values())
                cells = f"{direct:.1f} | {delayed:.1f} | {delayed / direct:.2f} | {traffic.fetched:.2f}"
                print(f"| {source.name} | {name} | {cells} | {traffic.requests:,} |", flush=True)
        subprocess.run(tilepipe_command("info", f"{bucket.url}/{sources[0].name}"), check=True, capture_output=True)
        print(f"info of the COG: {traffic_of(bucket, sources[0]).requests} requests", flush=True)
        if arguments.files:
            _rerun(bucket, folder, arguments.files, arguments.delay)


def _rerun(bucket: S3Bucket, folder: Path, files: int, delay: float) -> None:
    tifffile.imwrite(small := folder / "small.tif", np.arange(2**12, dtype="u2").reshape(64, 64))
    for number in range(files):
        bucket.upload(small, f"raw/{number}.tif")
    lines = (
        f"inputs: {bucket.url}/raw/*.tif",
        f"output: {bucket.url}/clean/{{stem}}.zarr",
        "steps: [{filter: median, size: 3}]",
    )
    (pipeline := folder / "pipeline.yaml").write_text("\n".join(["version: 1", *lines]))
    for name, bucket.proxy.delay in ("run", 0), ("delayed rerun", delay):
        bucket.proxy.requests.clear()
        seconds = command_seconds(tilepipe_command("run", pipeline, "-q"))
        print(f"{name} of {files:,} small files: {len(bucket.proxy.requests):,} requests, {seconds:.1f} s", flush=True)
