"""Draws a stretch of the timeline that `--trace` wrote."""

import argparse
import json
from pathlib import Path

COLOURS = {
    "read": "#b8cde0",
    "copy": "#8c8c8c",
    "upload": "#e69f00",
    "kernel": "#d01c1c",
    "download": "#7b3294",
    "write": "#b5dcb0",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("trace", type=Path)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--start", type=float, default=0, help="in seconds from the first tile's start")
    parser.add_argument("--seconds", type=float, default=1)


def run(arguments: argparse.Namespace) -> None:
    from matplotlib.figure import Figure

    spans = [each for each in json.loads(arguments.trace.read_text())["traceEvents"] if each["ph"] == "X"]
    threads, first = sorted({(each["pid"], each["tid"]) for each in spans}), min(each["ts"] for each in spans)
    figure = Figure((10, 1.3 + 0.2 * len(threads)), layout="constrained")
    axes = figure.subplots()
    for stage, colour in COLOURS.items():
        own = [each for each in spans if each["name"] == stage]
        rows = [threads.index((each["pid"], each["tid"])) + 1 for each in own]
        starts = [(each["ts"] - first) / 1e3 for each in own]
        axes.barh(rows, [each["dur"] / 1e3 for each in own], 0.75, starts, color=colour, label=stage)
    axes.set(xlim=(1e3 * arguments.start, 1e3 * (arguments.start + arguments.seconds)), xlabel="milliseconds")
    axes.set(ylim=(len(threads) + 0.6, 0.4), yticks=range(1, len(threads) + 1), ylabel="thread")
    figure.legend(loc="outside upper center", ncols=len(COLOURS), frameon=False)
    figure.savefig(arguments.picture, dpi=110)
