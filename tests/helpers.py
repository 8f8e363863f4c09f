"""Test images, and running the product as a user does."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import tifffile
import zarr

from tilepipe.graph.ops import Filter, Pixels
from tilepipe.graph.recipes import Recipe
from tilepipe.graph.scene import Image, Scene
from tilepipe.ops.missing import MissingPolicy

ROOT = Path(__file__).parent.parent
TYPES = ["bool", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"]


def sample(name):
    """A public sample file, from the folder that TILEPIPE_SAMPLES names (see docs/development.md)."""
    path = Path(os.environ.get("TILEPIPE_SAMPLES", ROOT.parent / "shared" / "samples")) / name
    if not path.exists():
        pytest.skip(f"the sample {name} is not here")
    return path


def noise(shape, dtype="u2", seed=0):
    """Random over the type's whole range, without NaN."""
    dtype = np.dtype(dtype)
    random = np.random.default_rng(seed)
    if dtype.kind == "b":
        return random.random(shape) < 0.5
    image = random.integers(0, 256, (*np.atleast_1d(shape), dtype.itemsize), np.uint8).view(dtype)[..., 0]
    if dtype.kind == "f":
        image[np.isnan(image)] = 1
    return image


def awkward_values(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        info = np.finfo(dtype)
        tiny = info.smallest_subnormal
        return np.array([0.0, -0.0, np.inf, -np.inf, tiny, -tiny, 2 * tiny, 3 * tiny, info.max, info.min, 1], dtype)
    info = np.iinfo(dtype)
    beyond_doubles = [2**62 + 12345, 2**62 + 12346, 2**62 + 12344] if dtype.itemsize == 8 else []
    return np.array([info.min, info.min + 1, info.max, info.max - 1, 0, 1, 2, *beyond_doubles], dtype)


def read_zarr(path):
    return zarr.open_array(path, mode="r")[...]


def workers_in(trace):
    """How many processes wrote tiles. The client has a row too, on which it finishes the output."""
    return len({each["pid"] for each in json.loads(trace.read_text())["traceEvents"] if each["name"] == "write"})


def command(*arguments):
    return [sys.executable, "-m", "tilepipe", *map(str, arguments)]


def run_cli(*arguments, **options):
    return subprocess.run(command(*arguments), capture_output=True, text=True, timeout=300, **options)


def median(size, **more):
    return {"filter": "median", "size": size, **more}


class InterruptionError(Exception):
    pass


def stop_after(share):
    """A `progress` callback that ends a run, once it has done some pixels and this share of all."""

    def progress(done, total):
        if done and done >= share * total:
            raise InterruptionError

    return progress


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


def write_settled(path, image, **options):
    """A TIFF that seems to have been written an hour ago."""
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, image, **options)
    os.utime(path, (time.time() - 3600,) * 2)


def steps_of(specs, dtype, nodata=None, spacing=None):
    """The window steps that a recipe, or its steps, become for an image of z, y and x."""
    recipe = specs if isinstance(specs, Recipe) else Recipe(specs)
    image = Image((9, 40, 40), Pixels(np.dtype(dtype), MissingPolicy(nodata)))
    graph = recipe.build(Scene(tuple("zyx"), {"input": image}, spacing=dict(enumerate(spacing or (1.0,) * 3)))).graph
    return [op.step for op in graph.of_kind(Filter).values()]
