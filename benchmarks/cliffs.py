"""Times the cases beside the fast paths: missing pixels, disks, many classes and wide boxes, each beside its peer."""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import dask
import numpy as np

import tilepipe
from benchmarks.images import make_image
from benchmarks.report import UNITS, print_head, print_row
from benchmarks.timing import Timer, in_turns
from tilepipe.geometry.windows import disk

Filter = Callable[[Any], Any]
# Peers take a corner of the image, since some would take minutes.
_PEER_SIDES = {"cpu": 1024, "cuda": 4096}
_REPEATS = 5


class Case(NamedTuple):
    name: str
    image: Any
    ours: Filter
    peer: str = ""
    theirs: Filter | None = None
    their_image: Any = None


def entropy(values: Any) -> Any:
    counts = np.unique(values, return_counts=True)[1]
    shares = counts / counts.sum()
    return -np.sum(shares * np.log2(shares))


def _rank(backend: str, name: str, footprint: Any, image: Any) -> Any:
    return getattr(import_module(f"{'cucim.' * (backend == 'cuda')}skimage.filters.rank"), name)(image, footprint)


def _minimum(backend: str, footprint: Any, image: Any) -> Any:
    if backend == "cuda":
        return import_module("cupyx.scipy.ndimage").minimum_filter(image, footprint=footprint)
    diplib = import_module("diplib")
    diplib.SetNumberOfThreads(1)
    return diplib.Erosion(diplib.Image(image, None), diplib.SE(len(footprint), "elliptic"))


def cases(timer: Timer, micrograph: Path, elevation: Path) -> Iterator[Case]:
    xp, backend, shape = timer.xp, timer.backend, (timer.side, timer.side)
    random, corner = xp.random.default_rng(0), (slice(_PEER_SIDES[backend]),) * 2
    counts, heights = (
        make_image("real", dtype, shape, path, xp) for dtype, path in (("uint16", micrograph), ("float32", elevation))
    )

    def ours(name: str | Filter, size: int, footprint: str = "box") -> Filter:
        return partial(tilepipe.window_filter, function=name, size=size, footprint=footprint, backend=backend)

    voids = xp.where(random.random(shape, dtype="f4") < 0.05, np.float32("nan"), heights)
    yield Case(
        "median, float32, 3 x 3, 5% missing", voids, ours("median", 3), "none missing", ours("median", 3), heights
    )
    yield Case("median, uint16, disk of 31", counts, ours("median", 31, "disk"), "its box", ours("median", 31), counts)
    yield Case("median, uint16, box of 31", counts, ours("median", 31))
    yield Case("median, float32, box of 15", heights, ours("median", 15))
    classes = random.integers(0, 256, shape, dtype="u1")
    peer = "cuCIM" if backend == "cuda" else "scikit-image"
    theirs = partial(_rank, backend, "majority", xp.ones((15, 15), bool))
    yield Case("majority, 15 x 15, 256 classes", classes, ours("majority", 15), peer, theirs, classes[corner].copy())
    grey, theirs = (
        make_image("real", "uint8", shape, micrograph, xp),
        partial(_rank, backend, "entropy", xp.asarray(disk((15, 15)))),
    )
    for name, image in ("the micrograph", grey), ("256 classes", classes):
        yield Case(
            f"entropy by `np.unique`, disk of 15, {name}",
            image,
            ours(entropy, 15, "disk"),
            peer,
            theirs,
            image[corner].copy(),
        )
    peer, theirs = "CuPy" if backend == "cuda" else "DIPlib", partial(_minimum, backend, xp.asarray(disk((51, 51))))
    yield Case("min, float32, disk of 51", heights, ours("min", 51, "disk"), peer, theirs, heights[corner].copy())
    yield Case("mean, float32, box of 511", heights, ours("mean", 511))


def _rate(timer: Timer, function: Filter, image: Any) -> float:
    """On a CPU by the process's own time, which other work on the machine disturbs less."""
    if timer.backend == "cuda":
        return float(image.size / timer.seconds(partial(function, image)))
    started = time.process_time()
    function(image)
    return float(image.size / (time.process_time() - started))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("micrograph", type=Path, help="a 2-D uint16 TIFF")
    parser.add_argument("elevation", type=Path, help="a 2-D float32 TIFF")
    parser.add_argument("--backend", choices=UNITS, required=True)
    parser.add_argument("--side", type=int, help="of the images; 16384 on a GPU and 4096 on a CPU by default")


def run(arguments: argparse.Namespace) -> None:
    timer, (unit, scale) = Timer(arguments.backend, arguments.side), UNITS[arguments.backend]
    print(f"{timer.hardware()}. {unit} on {timer.side} x {timer.side}: the best of {_REPEATS}.\n")
    print_head("case", "tilepipe", "beside", "its rate", "ours over its")
    with dask.config.set(num_workers=1):
        for case in cases(timer, arguments.micrograph, arguments.elevation):
            runs, peer = [partial(_rate, timer, case.ours, case.image)], case.peer or "-"
            if case.theirs is not None:
                try:
                    case.theirs(case.their_image)
                    runs.append(partial(_rate, timer, case.theirs, case.their_image))
                except ImportError:
                    peer += ", not installed"
            ours, *theirs = (max(rates) / scale for rates in in_turns(runs, _REPEATS))
            figures = (f"{theirs[0]:.3g}", ours / theirs[0]) if theirs else ("-", "-")
            print_row(case.name, f"{ours:,.1f}", peer, *figures)
