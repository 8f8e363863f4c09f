"""File to file, on both back ends."""

import functools

import numpy as np
import pytest
import tifffile
import zarr
from hypothesis import given
from hypothesis import strategies as st

from tests import oracle
from tests.helpers import median, noise, sample
from tests.strategies import chains


@functools.lru_cache
def sample_median(name, size):
    return oracle.rank_filter(tifffile.imread(sample(name)), size)


@pytest.mark.slow
@pytest.mark.parametrize("size", [3, 4, 15, 51])
@pytest.mark.parametrize("name", ["bench_micro_speckles_u16_be.tif", "bench_dem_lidar_f32_lzw.tif"])
def test_real_images_with_any_tile(filtered, name, size):
    for tile in 64, 100, None:
        oracle.assert_same_bits(filtered(sample(name), median(size), tile=tile), sample_median(name, size))


@pytest.mark.parametrize("mode", oracle.MODES)
@pytest.mark.parametrize("size", [4, 15])
def test_every_mode_with_a_last_tile_thinner_than_the_halo(filtered, write_tiff, mode, size):
    image = noise((100, 103))
    result = filtered(write_tiff(image), median(size, mode=mode, cval=77), tile=32)
    oracle.assert_same_bits(result, oracle.rank_filter(image, size, mode=mode, cval=77))


@pytest.mark.slow
def test_five_rows_past_a_multiple_of_the_tile(filtered, write_tiff):
    image = noise((2053, 600))
    oracle.assert_same_bits(filtered(write_tiff(image), median(15), tile=512), oracle.rank_filter(image, 15))


@pytest.mark.parametrize("mode", oracle.MODES)
def test_a_window_longer_than_the_axis_and_the_tile(filtered, write_tiff, mode):
    image = noise((5, 40))
    result = filtered(write_tiff(image), median(31, mode=mode), tile=(3, 16))
    oracle.assert_same_bits(result, oracle.rank_filter(image, 31, mode=mode))


@pytest.mark.parametrize("dtype", ["u2", "f4"])
def test_big_endian_input(filtered, write_tiff, dtype):
    image = noise((70, 90), dtype)
    oracle.assert_same_bits(
        filtered(write_tiff(image, byteorder=">"), median(3), tile=32), oracle.rank_filter(image, 3)
    )


@pytest.mark.parametrize("planar", [False, True])
def test_colours_do_not_mix(filtered, write_tiff, planar):
    image = noise((3, 70, 90) if planar else (70, 90, 3), "u1")
    path = write_tiff(image, photometric="rgb", planarconfig="separate" if planar else "contig")
    oracle.assert_same_bits(
        filtered(path, median(3), tile=32), oracle.rank_filter(image, (1, 3, 3) if planar else (3, 3, 1))
    )


@pytest.mark.parametrize(
    ("size", "tile"), [((3, 5), 16), ((3, 3, 3), (4, 16, 16)), ((5, 3, 3), None), ((3, 5), (2, 9, 9))]
)
def test_a_hyperstack_is_never_filtered_across_time_or_channels(filtered, write_tiff, size, tile):
    image = noise((2, 9, 2, 20, 30))
    path = write_tiff(image, imagej=True, metadata={"axes": "TZCYX"})
    depth, height, width = (1, *size)[-3:]
    oracle.assert_same_bits(
        filtered(path, median(size), tile=tile), oracle.rank_filter(image, (1, depth, 1, height, width))
    )


@pytest.mark.parametrize("version", [2, 3])
def test_zarr_input_and_the_axes_option(filtered, tmp_path, version):
    image = noise((40, 50, 3))
    zarr.create_array(tmp_path / "in.zarr", data=image, chunks=(16, 16, 2), zarr_format=version)
    for axes, size in (None, (3, 5, 1)), ("zyx", (1, 3, 5)), ("xyc", (5, 3, 1)):
        result = filtered(tmp_path / "in.zarr", median((3, 5)), axes=axes, tile=24)
        oracle.assert_same_bits(result, oracle.rank_filter(image, size))


def test_declared_nodata_is_left_out_and_declared_again(filtered, write_tiff, tmp_path):
    image = noise((70, 90), "i2")
    image[20:40, 25:60] = -9999
    path = write_tiff(image, extratags=[(42113, "s", 0, "-9999", True)])
    oracle.assert_same_bits(filtered(path, median(3), nodata="none"), oracle.rank_filter(image, 3))
    once = filtered(path, median(3), tile=32, holes="fill")
    oracle.assert_same_bits(once, oracle.rank_filter(image, 3, nodata=-9999, holes="fill"))
    first = (tmp_path / "out.zarr").rename(tmp_path / "first.zarr")
    oracle.assert_same_bits(filtered(first, median(3)), oracle.rank_filter(once, 3, nodata=-9999))


def test_a_footprint_from_a_file(filtered, write_tiff, tmp_path):
    image, footprint = noise((40, 50)), noise((4, 5), "?")
    np.save(tmp_path / "shape.npy", footprint)
    result = filtered(write_tiff(image), {"filter": "rank", "rank": 2, "footprint": tmp_path / "shape.npy"}, tile=16)
    oracle.assert_same_bits(result, oracle.rank_filter(image, footprint=footprint, rank=2))


@given(
    shape=st.tuples(st.integers(1, 59), st.integers(1, 59)),
    steps=chains([(3, 3), (4, 4), (3, 5), (19, 22)], cval=st.integers(0, 65535)),
    tile=st.tuples(st.integers(6, 39), st.integers(6, 39)),
    batch=st.integers(1, 4),
)
def test_a_chain_in_any_tiles_equals_its_steps_on_the_whole_image(filtered, write_tiff, shape, steps, tile, batch):
    expected = noise(shape)
    result = filtered(write_tiff(expected), [median(**step) for step in steps], tile=tile, batch=batch)
    for step in steps:
        expected = oracle.rank_filter(expected, **step)
    oracle.assert_same_bits(result, expected)
