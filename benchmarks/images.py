"""The images that the benchmarks filter."""

import itertools
import math
from functools import partial
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import tifffile

KINDS = ("real", "random", "flat")
# Standard deviations, in each type's units; about the noise that the real images have themselves.
_NOISE = {"uint8": 2.0, "uint16": 8.0, "float32": 0.05}


def make_image(kind: str, dtype: str, shape: tuple[int, ...], path: Path, xp: Any = np) -> Any:
    """`real` is tiled up with fresh noise; `random` spans the type; `flat` is constant but for 1% of small specks."""
    random = xp.random.default_rng(0)
    if kind == "real":
        return tile_up(load_content(path, dtype), dtype, shape, random, xp)
    if kind == "flat":
        return (100 + (random.random(shape, dtype="f4") < 0.01)).astype(dtype)
    bits = random.integers(0, 2**32, shape, dtype="u4")
    if dtype != "float32":
        return bits.astype(dtype)
    values = bits.view("f4")
    values[~xp.isfinite(values)] = 0
    return values


def load_content(path: Path | None, dtype: str) -> Any:
    """Without a file, soft spots on a dark ground."""
    wave = np.sin(np.linspace(0, 9 * np.pi, 1024, dtype="f4")) ** 4
    content = 200 + 1800 * np.outer(wave, wave) if path is None else tifffile.imread(path).astype("f4")
    return content * (255 / content.max()) if dtype == "uint8" else content


def tile_up(content: Any, dtype: str, shape: tuple[int, ...], random: Any, xp: Any = np, top: int = 0) -> Any:
    """Rows from `top` of `content` mirrored without end. Each layer of a volume has the same content."""
    rows, columns = _mirrored(top, shape[-2], len(content)), _mirrored(0, shape[-1], content.shape[1])
    image = random.standard_normal(shape, dtype="f4") * _NOISE[dtype]
    image += xp.asarray(content)[xp.asarray(rows)][:, xp.asarray(columns)]
    return image if dtype == "float32" else image.clip(0, np.iinfo(dtype).max).astype(dtype)


def _mirrored(start: int, count: int, length: int) -> Any:
    positions = np.arange(start, start + count) % (2 * length)
    return np.minimum(positions, 2 * length - 1 - positions)


def write_large_tiff(
    path: Path, micrograph: Path | None, shape: tuple[int, ...], *, kind: str = "zstd", period: int = 4096
) -> None:
    """uint16, as `zstd`, `deflate`, `lzw` or `raw` tiles, or zstd `strips`. A few blocks are repeated."""
    content, (height, width) = load_content(micrograph, "uint16"), shape[-2:]
    block = (16, width) if kind == "strips" else (512, 512)
    rows, columns = (8, 1) if kind == "strips" else (period // 512,) * 2
    patch = tile_up(content, "uint16", (rows * block[0], columns * block[1]), np.random.default_rng(0))
    blocks = [[each.tobytes() for each in np.hsplit(band, columns)] for band in np.vsplit(patch, rows)]
    compression = {"raw": None, "strips": "zstd"}.get(kind, kind)
    encode = {None: bytes, "zstd": partial(imagecodecs.zstd_encode, level=1), "deflate": imagecodecs.zlib_encode}
    blocks = [list(map(encode.get(compression, imagecodecs.lzw_encode), band)) for band in blocks]
    places = itertools.product(range(math.prod(shape[:-2])), range(height // block[0]), range(width // block[1]))
    assert not height % block[0] and not width % block[1], f"{shape} is not made of whole blocks of {block}"
    tifffile.imwrite(
        path,
        (blocks[(y + layer) % rows][x % columns] for layer, y, x in places),
        shape=shape,
        dtype="u2",
        bigtiff=True,
        compression=compression,
        metadata={"axes": "ZYX"[-len(shape) :]},
        **({"rowsperstrip": block[0]} if kind == "strips" else {"tile": block}),
    )
