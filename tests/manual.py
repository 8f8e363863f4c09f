"""The manual's snippets, and a folder with the files that they name."""

import re
import shlex
import shutil
from typing import NamedTuple

import numpy as np
import tifffile
import zarr

import tilepipe
from tests.formats.gdal_files import write_tile
from tests.formats.readers import write_geotiff
from tests.helpers import ROOT, median, noise, write_settled
from tests.sinks.plates import write_plate

PAGES = sorted(str(path.relative_to(ROOT)) for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
EXAMPLES = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("pipelines/*.*"))
IMAGE = noise((60, 70))
HEIGHTS = (noise((60, 70), "u1") // 8).astype("f4")
# For pages that begin with an output.
OUTPUTS = {
    "slide.zarr": ("slide.tif", median(31)),
    "out.zarr": ("in.tif", median(3)),
    "dem.zarr": ("dem.tif", median(3)),
    "ridges.zarr": ("dem.tif", {"filter": "pipelines/terrain.py:position", "size": 51}),
}


class Block(NamedTuple):
    language: str
    text: str

    @property
    def lines(self):
        return [line.strip() for line in self.text.replace("\\\n", " ").splitlines()]

    @property
    def commands(self):
        split = (shlex.split(line, comments=True) for line in self.lines if self.language == "sh")
        return [words for words in split if words]


def blocks_of(name):
    """A page's fenced blocks, or the commands in an example's header."""
    text = (ROOT / name).read_text()
    if name in EXAMPLES:
        return [
            Block("sh", line) for line in re.findall(r"(?m)^(?:#|//|Usage:)? *((?:tilepipe|python) [a-z].* .*)", text)
        ]
    fences = re.findall(r"(?ms)^( *)```(\S*)\n(.*?)^ *```", text)
    return [Block(language, re.sub(f"(?m)^{indent}", "", body)) for indent, language, body in fences]


def first_table_of(name):
    """Its rows by the heads of the columns, with links reduced to their text."""
    text = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", re.search(r"(?m)(^\|.*\n)+", (ROOT / name).read_text())[0])
    heads, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines())
    return [dict(zip(heads, row, strict=True)) for row in rows]


def furnish(folder):
    shutil.copytree(ROOT / "pipelines", folder / "pipelines")
    shutil.copy(ROOT / "pipelines" / "nightly.yaml", folder)
    for name in "slide.tif", "in.tif", "scans/a.tif", *(f"planes/z{z}_c1.tif" for z in range(4)):
        write_settled(folder / name, IMAGE)
    for name in "raw/a.tif", "stacks/a.ome.tif":
        write_settled(folder / name, noise((5, 20, 30)), metadata={"axes": "ZYX"})
    for name in "dem.tif", "heights.tif":
        write_geotiff(folder / name, HEIGHTS[None], nodata=-9999)
    with tifffile.TiffWriter(folder / "positions.ome.tif") as writer:
        for image in IMAGE, IMAGE[::-1]:
            writer.write(image)
    sizes = {"PhysicalSizeY": 5, "PhysicalSizeX": 5}
    write_settled(folder / "cells.ome.tif", np.stack([IMAGE, IMAGE[::-1]]), metadata={"axes": "CYX", **sizes})
    write_settled(folder / "recording.ome.tif", noise((40, 8, 40)), metadata={"axes": "TYX"})
    write_settled(folder / "flat.tif", IMAGE.T.reshape(IMAGE.shape) | 1)
    write_geotiff(folder / "scene.tif", noise((8, 20, 30)))
    (folder / "scenes").mkdir()
    for day in range(4):
        write_geotiff(folder / f"scenes/2026060{day + 1}_bands.tif", noise((2, 20, 30), seed=day))
    zarr.create_array(folder / "classes.zarr", data=noise((4, 20, 30), "u1") % 8, dimension_names=list("tyx"))
    write_plate(folder / "plate.ome.zarr")
    for place in range(2):
        write_tile(folder / f"tiles/{place}.tif", IMAGE, 0, 70 * place)
        write_settled(folder / f"plate/A01_z{place}_wDAPI.tif", IMAGE)
    # Large enough for any region that a page shows, and nearly all of it absent.
    shape, names = (2, 50, 3000, 3000), list("czyx")
    stack = zarr.create_array(folder / "stack.zarr", shape=shape, dtype=np.uint16, dimension_names=names)
    stack[1, 40, 2000:2060, 500:570] = IMAGE


def make_output(name):
    source, step = OUTPUTS[name]
    tilepipe.process(source, name, step, backend="cpu")
