"""What a job really holds, against what it was allowed."""

import imagecodecs
import numpy as np
import pytest
import tifffile
import zarr

from benchmarks.memory import watch
from tests import oracle
from tests.helpers import command, noise

LIMIT, SIDE, SHAPE = 500 * 10**6, 256, (11520, 11520)


@pytest.mark.slow
def test_an_image_twice_as_large_as_the_memory_limit(tmp_path):
    # With `wrap`, a repeated patch filters to the filtered patch, repeated. Its runs keep the files small.
    patch = (noise((3 * SIDE, 5 * SIDE // 16), "u1") + 1.0).repeat(16, axis=1)
    tiles = patch.reshape(3, SIDE, 5, SIDE).swapaxes(1, 2)
    encoded = {index: imagecodecs.zstd_encode(tiles[index].tobytes()) for index in np.ndindex(3, 5)}
    stored = (encoded[y % 3, x % 5] for y, x in np.ndindex(*np.floor_divide(SHAPE, SIDE)))
    tifffile.imwrite(tmp_path / "in.tif", stored, shape=SHAPE, dtype="f8", tile=(SIDE, SIDE), compression="zstd")

    options = "--size", 3, "--mode", "wrap", "--backend", "cpu", "--codec", "lz4", "--memory-limit", LIMIT
    peak, _ = watch(command("median", tmp_path / "in.tif", tmp_path / "out.zarr", *options))
    result = zarr.open_array(tmp_path / "out.zarr", mode="r")
    assert LIMIT / 10 < peak < LIMIT < result.nbytes / 2
    expected = np.tile(oracle.rank_filter(patch, 3, mode="wrap"), (1, SHAPE[1] // patch.shape[1]))
    for top in range(0, SHAPE[0], len(patch)):
        assert np.array_equal(result[top : top + len(patch)], expected), top
