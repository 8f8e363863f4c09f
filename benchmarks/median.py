"""Times tilepipe's median beside other tools', checks that the results agree, and writes a page and a chart."""

import argparse
import importlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import dask
import numpy as np

import tilepipe
from benchmarks.images import KINDS, make_image
from benchmarks.peers import PEERS, Peer
from benchmarks.report import OURS, Measurement, write_report
from benchmarks.timing import Timer, add_timer_arguments


class Case(NamedTuple):
    dtype: str
    size: tuple[int, ...]
    label: int | str
    options: tuple[tuple[str, Any], ...] = ()
    missing_share: float = 0
    side: int | None = None


OTHER_WINDOWS = [
    Case("uint8", (51, 51), "51 x 51 on 5120 x 5120 pixels", side=5120),
    Case("uint16", (3, 3, 3), "3 x 3 x 3"),
    Case("uint16", (7, 7, 7), "7 x 7 x 7"),
    Case("uint16", (31, 31, 31), "31 x 31 x 31"),
    Case("uint16", (3, 3), "3 x 3, nodata that no pixel has", (("nodata", 65535), ("even", "mean"))),
    Case("uint16", (31, 31), "31 x 31, nodata that no pixel has", (("nodata", 65535), ("even", "mean"))),
    Case("float32", (15, 15), "15 x 15, 5% missing", missing_share=0.05),
]


class Bench(Timer):
    def __init__(self, arguments: argparse.Namespace) -> None:
        super().__init__(arguments.backend, arguments.side)
        self.arguments = arguments
        self.peers = {name: peer for name, peer in PEERS.items() if peer.backend == self.backend and _imports(peer)}
        self.slowest_first_use = 0.0
        self._images: dict[tuple[str, str, int], Any] = {}

    def measure(self, case: Case) -> Iterator[Measurement]:
        ours = partial(
            tilepipe.median_filter, size=case.size, mode="nearest", backend=self.backend, **dict(case.options)
        )
        small = self._corner(self._image("real", case), 64)
        self.slowest_first_use = max(self.slowest_first_use, self.seconds(partial(ours, small)))
        for kind in KINDS:
            image = self._image(kind, case)
            yield Measurement(
                OURS, case.dtype, kind, case.label, image.size / self.typical_seconds(partial(ours, image))
            )
        for name, peer in self.peers.items():
            if not (case.options or case.missing_share or case.side) and peer.offers(case.dtype, case.size):
                yield Measurement(name, case.dtype, "real", case.label, self._peer_rate(peer, case, ours))

    def method(self) -> list[str]:
        versions = [f"{name} {sys.modules[peer.module].__version__}" for name, peer in self.peers.items()]
        return [
            f"Hardware: {self.hardware()}",
            f"Versions: {', '.join([f'tilepipe {tilepipe.__version__}', *versions])}",
            f"Images: {self.side} x {self.side}; volumes: {' x '.join(map(str, self._shape(3)))}",
            f"Slowest first use of a window, with an empty kernel cache: {self.slowest_first_use:.1f} s",
        ]

    def _peer_rate(self, peer: Peer, case: Case, ours: Callable[[Any], Any]) -> float:
        """On the largest corner of the image that the peer can do in reasonable time."""
        whole, side = self._image("real", case), max(128, 2 * max(case.size))
        peer.median(self._corner(whole, max(case.size) + 1), case.size)  # compiles
        while True:
            image = self._corner(whole, side)
            if image.size == whole.size or self.seconds(partial(peer.median, image, case.size)) > self.patience:
                break
            side *= 2
        if not bool((peer.median(image, case.size) == ours(image)).all()):
            sys.exit(f"{peer.module} and tilepipe disagree on {case}")
        return float(image.size / self.typical_seconds(partial(peer.median, image, case.size)))

    def _shape(self, ndim: int) -> tuple[int, ...]:
        return (self.side, self.side) if ndim == 2 else (256, self.side // 16, self.side // 16)

    def _image(self, kind: str, case: Case) -> Any:
        path = self.arguments.elevation if case.dtype == "float32" else self.arguments.micrograph
        key = kind, case.dtype, len(case.size)
        if key not in self._images:
            self._images[key] = make_image(kind, case.dtype, self._shape(len(case.size)), path, self.xp)
        image = self._images[key]
        if case.side:
            image = make_image(kind, case.dtype, (case.side, case.side), path, self.xp)
        if "nodata" in dict(case.options):
            image = image.clip(0, dict(case.options)["nodata"] - 1)
        if case.missing_share:
            image = image.copy()
            image[self.xp.random.default_rng(1).random(image.shape, dtype="f4") < case.missing_share] = np.nan
        return image

    def _corner(self, image: Any, side: int) -> Any:
        return self.xp.ascontiguousarray(image[(slice(side if image.ndim == 2 else side // 4),) * image.ndim])


def _imports(peer: Peer) -> bool:
    try:
        importlib.import_module(peer.module)
    except ImportError as error:
        print(f"leaving out {peer.module}: {error}", file=sys.stderr)
        return False
    return True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("micrograph", type=Path, help="a 2-D uint16 TIFF, the real content for uint8 and uint16")
    parser.add_argument("elevation", type=Path, help="a 2-D float32 TIFF, the real content for float32")
    add_timer_arguments(parser)
    parser.add_argument("--types", nargs="+", default=["uint8", "uint16", "float32"])
    parser.add_argument("--sizes", nargs="+", type=int, help="only these square boxes")


def run(arguments: argparse.Namespace) -> None:
    sizes = arguments.sizes or [3, 5, 7, 11, 15, 31, 51, 101, 161, 255, 511, 1025]
    cases = [Case(dtype, (side, side), side) for dtype in arguments.types for side in sizes]
    cases += [case for case in OTHER_WINDOWS if case.dtype in arguments.types and not arguments.sizes]

    results = []
    with tempfile.TemporaryDirectory() as cache, dask.config.set(num_workers=1):
        os.environ["TILEPIPE_CACHE_DIR"] = cache
        bench = Bench(arguments)
        for case in cases:
            measured = list(bench.measure(case))
            results += measured
            print(case.dtype, case.label, *(f"{m.tool}/{m.data}={m.rate:.3g}" for m in measured), flush=True)
    print(write_report(arguments.out, arguments.backend, bench.method(), results))
