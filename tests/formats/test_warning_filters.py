"""Reading silences libraries for a moment, and must leave the program's own filters of warnings as they were."""

import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import rasterio
import zarr

from tilepipe.formats.inputs import open_source


@pytest.mark.filterwarnings("always")
def test_inputs_that_are_opened_together_leave_warnings_on(tmp_path, request):
    image, paths = np.ones((4, 4), np.uint8), [tmp_path / "in.tif", tmp_path / "in.zarr"]
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine.scale(30, -30)}
    with rasterio.open(paths[0], "w", "GTiff", 4, 4, 1, dtype="uint8", **place) as file:
        file.write(image, 1)
    zarr.create_array(paths[1], data=image, attributes={"proj:code": "EPSG:32633"})
    for path in paths:
        open_source(path)  # libraries add filters as they load
    request.addfinalizer(partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(1e-5)
    before = list(warnings.filters)
    with ThreadPoolExecutor(8) as pool:
        for _ in range(10):
            list(pool.map(open_source, paths * 4))
            assert warnings.filters == before
