"""A first run that needs no data: make a noisy image, filter it, check the result and draw it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile
import zarr
from numpy.typing import NDArray

from tilepipe.api import process
from tilepipe.errors import RequestError, RunError, first_line
from tilepipe.inspection.preview import draw_preview

SIZE = 15
_SHAPE = (1500, 2000)
_TILE = 512
# At full resolution, and with a seam between tiles each way.
_PICTURE_REGION = "0:600,0:800"


class DemoResult(NamedTuple):
    report: dict[str, Any]
    picture: Path


def run_demo(folder: Path, backend: str, progress: Callable[[int, int], None] | None = None) -> DemoResult:
    noisy, filtered, picture = folder / "noisy.tif", folder / "filtered.zarr", folder / "before-after.png"
    image = _noisy_cells()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(noisy, image, tile=(256, 256), compression="zstd")
    except OSError as error:
        raise RequestError(f"cannot write to {folder}: {first_line(error)}; name another folder") from error
    step = {"filter": "median", "size": SIZE}
    report = process(noisy, filtered, step, backend=backend, tile=_TILE, overwrite=True, progress=progress)
    result = np.asarray(zarr.open_array(filtered, mode="r")[...])
    wrong = np.count_nonzero(result != _reference_median(image))
    if wrong:
        raise RunError(f"{wrong:,} pixels of {filtered} differ from NumPy's median; please report this")
    draw_preview(filtered, picture, region=_PICTURE_REGION)
    return DemoResult(report, picture)


def _noisy_cells() -> NDArray[np.uint16]:
    """Bright discs on a sloping background, under read noise and hot and dead pixels."""
    random = np.random.default_rng(0)
    y, x = np.ogrid[: _SHAPE[0], : _SHAPE[1]]
    image = 6000.0 + 4 * x + 2 * y
    for _ in range(160):
        row, column, radius = random.integers(_SHAPE[0]), random.integers(_SHAPE[1]), random.integers(20, 65)
        rows, columns = slice(max(0, row - radius), row + radius), slice(max(0, column - radius), column + radius)
        inside = (y[rows] - row) ** 2 + (x[:, columns] - column) ** 2 < radius**2
        image[rows, columns][inside] = random.uniform(22000, 48000)
    image += random.normal(0, 5000, _SHAPE)
    broken = random.random(_SHAPE) < 0.3
    image[broken] = random.choice([0, 65535], np.count_nonzero(broken))
    return np.asarray(image.clip(0, 65535), np.uint16)


def _reference_median(image: NDArray[Any]) -> NDArray[Any]:
    """Plain NumPy on the whole image, sharing no code with the filter."""
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(image, SIZE // 2, "symmetric"), (SIZE, SIZE))
    middle = SIZE**2 // 2
    return np.stack([np.partition(row.reshape(len(row), -1), middle)[:, middle].copy() for row in windows])
