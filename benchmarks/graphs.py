"""Times expressions, terrain, the rolling ball and the time axis as whole commands, each beside its peers.

A peer is a script that reads a TIFF, calls the library and writes a Zarr store; for terrain it is `gdaldem`.
"""

import argparse
import shutil
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import tifffile

from benchmarks.commands import add_folder_arguments, command_seconds, temporary_folder, tilepipe_command
from benchmarks.images import load_content, tile_up, write_large_tiff
from benchmarks.memory import watch
from benchmarks.report import print_head, print_row
from benchmarks.timing import in_turns, processor_name

# Commands by their names, ours first. They write into a folder `out`.
Commands = dict[str, Sequence[str]]

_SCRIPT = """
import sys, tifffile, zarr, {module}
image = {upload}(tifffile.imread(sys.argv[1]))
zarr.save_array(sys.argv[2], {module}.{call}{download})
"""
_PEERS = {
    "rolling-ball": {
        "scikit-image": ("skimage.restoration", "rolling_ball(image, radius=50)"),
        "cuCIM": ("cucim.skimage.restoration", "rolling_ball(image, radius=50)"),
    },
    "time": {
        "SciPy": ("scipy.ndimage", "median_filter(image, (301, 1, 1))"),
        "Bottleneck": ("bottleneck", "move_median(image.astype('f4'), 301, 1, axis=0).astype('u2')"),
        "CuPy": ("cupyx.scipy.ndimage", "median_filter(image, (301, 1, 1))"),
    },
    "tophat": {
        "SciPy": ("scipy.ndimage", "white_tophat(image, 51)"),
        "CuPy": ("cupyx.scipy.ndimage", "white_tophat(image, 51)"),
    },
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("micrograph", type=Path, nargs="?", help="a 2-D uint16 TIFF to tile up; by default drawn spots")
    parser.add_argument("elevation", type=Path, nargs="?", help="a 2-D float32 TIFF of heights, likewise")
    parser.add_argument("--cases", nargs="+", choices=[*_CASES, "memory"], default=[*_CASES, "memory"])
    parser.add_argument("--backend", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--skip", nargs="+", default=[], metavar="PEER", help="SciPy takes ten minutes along time")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--frames", type=int, nargs="+", default=[20_000, 200_000], help="of 256 x 256, for memory")
    add_folder_arguments(parser, on_disk="the files")


def run(arguments: argparse.Namespace) -> None:
    print(f"{processor_name()}, {arguments.backend}. Seconds: the median of {arguments.repeats}.\n")
    print_head("case", "tilepipe", "peer", "its seconds", "its over ours")
    for case in (each for each in arguments.cases if each in _CASES):
        with temporary_folder(arguments.disk) as folder:
            commands = _CASES[case](folder / "in.tif", folder / "out", arguments)
            runs = [partial(_seconds, each, folder / "out") for each in commands.values()]
            runs[0]()  # fills the kernel cache
            ours, *theirs = map(statistics.median, in_turns(runs, arguments.repeats))
            for name, seconds in zip(list(commands)[1:], theirs, strict=True):
                print_row(case, ours, name, seconds, seconds / ours)
    if "memory" in arguments.cases:
        print_head("frames", "peak GB of their median under --memory-limit 2GB", "seconds")
        for frames in arguments.frames:
            with temporary_folder(arguments.disk) as folder:
                _write_recording(source := folder / "in.tif", arguments.micrograph, frames, 256)
                words = "calc", "median(input, along='t')", source, folder / "out.zarr", "--memory-limit", "2GB"
                print_row(frames, *np.divide(watch(_ours(arguments, *words)), (1e9, 1)))


def _seconds(command: Sequence[str], out: Path) -> float:
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir()
    return command_seconds(command)


def _ours(arguments: argparse.Namespace, *words: object) -> list[str]:
    return tilepipe_command(*words, "--backend", arguments.backend, "-q")


def _scripts(case: str, source: Path, out: Path, arguments: argparse.Namespace) -> Iterator[tuple[str, list[str]]]:
    for name, (module, call) in _PEERS[case].items():
        is_cuda = name in ("CuPy", "cuCIM")
        if (
            is_cuda == (arguments.backend == "cuda")
            and name not in arguments.skip
            and find_spec(module.partition(".")[0])
        ):
            moves = {"upload": "__import__('cupy').asarray" * is_cuda, "download": ".get()" * is_cuda}
            text = _SCRIPT.format(module=module, call=call, **moves)
            yield name, [sys.executable, "-c", text, str(source), str(out / "theirs.zarr")]


def _subtracted(source: Path, out: Path, arguments: argparse.Namespace) -> Commands:
    write_large_tiff(source, arguments.micrograph, (65536 if arguments.backend == "cuda" else 16384,) * 2)
    return {
        "": _ours(arguments, "calc", "input - median(input, size=51)", source, out / "a.zarr"),
        "the median alone": _ours(arguments, "median", source, out / "a.zarr", "--size", 51),
    }


def _hillshade(source: Path, out: Path, arguments: argparse.Namespace) -> Commands:
    import rasterio
    from rasterio.windows import Window

    content, random, side = load_content(arguments.elevation, "float32"), np.random.default_rng(0), 16384
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(1, 0, 5e5, 0, -1, 4e6), "nodata": -9999}
    storage = {"tiled": True, "blockxsize": 512, "blockysize": 512, "compress": "zstd", "zstd_level": 1}
    with rasterio.open(source, "w", "GTiff", side, side, 1, dtype="float32", **place, **storage) as image:
        for top in range(0, side, 512):
            image.write(tile_up(content, "float32", (512, side), random, top=top), 1, Window(0, top, side, 512))
    if not shutil.which("gdaldem"):
        sys.exit("this needs gdaldem on the path")
    theirs = ["gdaldem", "hillshade", "-q", "-compute_edges", "-of", "COG", str(source), str(out / "theirs.tif")]
    alike = ["COMPRESS=ZSTD", "LEVEL=1", "PREDICTOR=YES", "NUM_THREADS=ALL_CPUS", "RESAMPLING=AVERAGE"]
    return {
        "": _ours(arguments, "filter", "hillshade", source, out / "a.tif"),
        "gdaldem": theirs,
        "gdaldem with our codec, on all cores": [*theirs, *(word for each in alike for word in ("-co", each))],
    }


def _rolling_ball(source: Path, out: Path, arguments: argparse.Namespace) -> Commands:
    write_large_tiff(source, arguments.micrograph, (2048, 2048))
    ours = _ours(arguments, "filter", "rolling_ball", source, out / "a.zarr", "--arg", "radius=50")
    return {"": ours, **dict(_scripts("rolling-ball", source, out, arguments))}


def _tophat(source: Path, out: Path, arguments: argparse.Namespace) -> Commands:
    write_large_tiff(source, arguments.micrograph, (8192, 8192))
    ours = _ours(arguments, "filter", "tophat", source, out / "a.zarr", "--size", 51)
    return {"": ours, **dict(_scripts("tophat", source, out, arguments))}


def _along_time(source: Path, out: Path, arguments: argparse.Namespace) -> Commands:
    _write_recording(source, arguments.micrograph, 1500, 256)
    ours = _ours(arguments, "median", source, out / "a.zarr", "--size", "t=301")
    return {"": ours, **dict(_scripts("time", source, out, arguments))}


def _write_recording(path: Path, micrograph: Path | None, frames: int, side: int) -> None:
    """A zstd page for each frame, drawn from 997 with their own noise."""
    some = tile_up(load_content(micrograph, "uint16"), "uint16", (997, side, side), np.random.default_rng(0))
    pages = [imagecodecs.zstd_encode(each, level=1) for each in some]
    told: dict[str, Any] = {"compression": "zstd", "rowsperstrip": side, "metadata": {"axes": "TYX"}, "bigtiff": True}
    tifffile.imwrite(
        path, (pages[each % 997] for each in range(frames)), shape=(frames, side, side), dtype="u2", **told
    )


_CASES: dict[str, Callable[[Path, Path, argparse.Namespace], Commands]] = {
    "subtracted": _subtracted,
    "hillshade": _hillshade,
    "rolling-ball": _rolling_ball,
    "tophat": _tophat,
    "time": _along_time,
}
