import ctypes

import numpy as np
import pytest
from scipy import ndimage

import tilepipe
from tests.formats.readers import gdal_open, write_geotiff
from tests.graph import plain
from tests.helpers import noise, read_zarr
from tilepipe import RequestError

IMAGE = noise((30, 40))
HILLS = ndimage.gaussian_filter(noise((40, 50)).astype("f4"), 2) / 100
HILLS[20:26, 30:36] = 300


@pytest.mark.parametrize("name", ["opening", "closing", "tophat", "blackhat"])
@pytest.mark.parametrize("window", [{"size": (4, 5)}, {"footprint": np.tri(3, 4), "origin": (1, 0), "mode": "wrap"}])
def test_morphology_is_scipys(name, window, calculated, store):
    theirs = {"tophat": "white_tophat", "blackhat": "black_tophat"}.get(name, f"grey_{name}")
    calculated({"filter": name, **window}, store(IMAGE), tile=16)
    np.testing.assert_array_equal(read_zarr(calculated.path), getattr(ndimage, theirs)(IMAGE, **window), strict=True)


def test_a_tophat_is_exact_in_64_bits_and_beside_a_nodata_value_of_0(calculated, store):
    wide = noise((9, 12), "u8")
    calculated({"filter": "tophat", "size": 3}, store(wide))
    opened = np.lib.stride_tricks.sliding_window_view
    lowest = opened(np.pad(wide, 1, "symmetric"), (3, 3)).min((2, 3))
    np.testing.assert_array_equal(
        read_zarr(calculated.path), wide - opened(np.pad(lowest, 1, "symmetric"), (3, 3)).max((2, 3))
    )
    image = IMAGE // 8192
    floats = np.where(image, image, np.nan)
    expected = floats - plain.windowed("max", plain.windowed("min", floats, (3, 3)), (3, 3))
    np.testing.assert_array_equal(calculated({"filter": "tophat", "size": 3}, store(image, nodata=0)), expected)


@pytest.mark.parametrize("sigmas", [{"low_sigma": 1}, {"low_sigma": 0.7, "high_sigma": (2, 1)}])
def test_dog_is_scikit_images(sigmas, calculated, store):
    expected = pytest.importorskip("skimage.filters").difference_of_gaussians(IMAGE.astype(float), **sigmas)
    np.testing.assert_allclose(
        calculated({"filter": "dog", **sigmas}, store(IMAGE), tile=16), expected, atol=2e-7 * 65535
    )


@pytest.mark.parametrize(("dtype", "radius"), [("u2", 5), ("i2", 3.5), ("f4", 5)])
def test_rolling_ball_is_scikit_images(dtype, radius, calculated, store):
    image = (IMAGE // 4096).astype(dtype) - (8 if dtype == "i2" else 0)
    expected = pytest.importorskip("skimage.restoration").rolling_ball(image, radius=radius)
    calculated({"filter": "rolling_ball", "radius": radius}, store(image), tile=16)
    np.testing.assert_allclose(read_zarr(calculated.path), expected, 1e-6, 1e-6, strict=True)


@pytest.mark.parametrize("dtype", ["f4", "i2"])
def test_fill_weighs_by_inverse_squares_and_counts_what_is_left(dtype, calculated, store):
    image, floats = plain.holed((300, 40), dtype, share=0.001)
    image[:9, :9], floats[:9, :9] = -1, np.nan
    squares = ((np.indices((7, 7)) - 3) ** 2).sum(0)
    weights = np.where((squares > 0) & (squares <= 9), 1 / np.maximum(squares, 1), 0)
    total, cover = (
        ndimage.convolve(each, weights, mode="constant") for each in (np.nan_to_num(floats), 1.0 * (image >= 0))
    )
    with np.errstate(invalid="ignore"):
        expected = np.where(image >= 0, image, total / cover)
    found = calculated({"filter": "fill", "radius": 3}, store(image, nodata=-1))
    np.testing.assert_allclose(found, expected, 1e-6, 0.5 * (dtype == "i2"))
    assert (calculated.source.dtype, calculated.report["missing"]) == (dtype, np.isnan(expected).sum())


def test_majority_may_keep_a_pixels_own_value(calculated, store):
    image = IMAGE // 16384

    def vote(window):
        counts = np.bincount(window.astype(int))
        return window[4] if counts[int(window[4])] == counts.max() else counts.argmax()

    found = calculated({"filter": "majority", "size": 3, "ties": "own"}, store(image))
    np.testing.assert_array_equal(found, ndimage.generic_filter(image, vote, 3))


def gdaldem(name, source):
    """GDAL's own algorithm, from the library that rasterio has loaded."""
    gdal, path = ctypes.CDLL(pytest.importorskip("rasterio._base").__file__), source.with_name("gdal.tif")
    for function in gdal.GDALOpen, gdal.GDALDEMProcessing, gdal.GDALDEMProcessingOptionsNew:
        function.restype = ctypes.c_void_p
    options = gdal.GDALDEMProcessingOptionsNew((ctypes.c_char_p * 2)(b"-compute_edges"), None)
    given = ctypes.c_void_p(gdal.GDALOpen(bytes(source), 0))
    made = gdal.GDALDEMProcessing(bytes(path), given, name.encode(), None, ctypes.c_void_p(options), None)
    for each in ctypes.c_void_p(made), given:
        gdal.GDALClose(each)
    return read_masked(path)


def read_masked(path):
    with gdal_open(path) as result:
        return result.read(1, masked=True).astype(float).filled(np.nan), result.dtypes[0]


def terrain(name, heights, folder, placement, transform, **profile):
    transform = pytest.importorskip("rasterio").Affine(*transform)
    source = write_geotiff(folder / "dem.tif", heights[None], transform=transform, **profile)
    tilepipe.process(source, folder / "out.tif", {"filter": name}, tile=16, chunk=16, overwrite=True, **placement)
    assert tilepipe.verify(folder / "out.tif", samples=40, backend="cpu")["status"] == "verified"
    return source, *read_masked(folder / "out.tif")


@pytest.mark.parametrize("name", ["slope", "aspect", "hillshade", "tpi", "tri"])
@pytest.mark.parametrize("dtype", ["f4", "i2"])
def test_terrain_is_gdals(name, dtype, tmp_path, placement):
    heights = np.where(noise(HILLS.shape, "u1") < 12, -9999, HILLS).astype(dtype)
    source, found, kind = terrain(name, heights, tmp_path, placement, (5, 0, 5e5, 0, -5, 4e6), nodata=-9999)
    expected, its_kind = gdaldem(name, source)
    assert kind == its_kind
    np.testing.assert_array_equal(np.isnan(found), np.isnan(expected))
    gaps = np.nan_to_num(abs(found - expected))
    assert np.minimum(gaps, 360 - gaps).max() <= {"hillshade": 1, "aspect": 0.05}.get(name, 1e-3)
    assert name != "hillshade" or np.count_nonzero(gaps) < gaps.size / 100


@pytest.mark.parametrize("transform", [(2, 0, 5e5, 0, 7, 4e6), (3, 4, 5e5, 2, -1.5, 4e6)], ids=["south up", "rotated"])
def test_a_plane_faces_the_same_way_on_any_grid(transform, tmp_path, placement):
    (a, b, _, d, e, _), (rows, columns) = transform, np.indices((20, 20))
    heights = 0.3 * (a * columns + b * rows) - 0.4 * (d * columns + e * rows)
    for name, expected in ("slope", np.degrees(np.arctan(0.5))), ("aspect", 360 - np.degrees(np.arctan(0.75))):
        found = terrain(name, heights.astype("f4"), tmp_path, placement, transform)[1]
        np.testing.assert_allclose(found[1:-1], expected, 1e-5)


def test_cells_in_degrees_have_each_rows_own_size(tmp_path, placement):
    geod, latitudes = pytest.importorskip("pyproj").Geod(ellps="WGS84"), 80 - 2 * (np.arange(30) + 0.5)
    heights = np.tile(100 * np.arange(20, dtype="f4"), (30, 1))
    found = terrain("slope", heights, tmp_path, placement, (0.01, 0, 5, 0, -2, 80), crs="EPSG:4326")[1]
    widths = geod.inv(0 * latitudes, latitudes, 0 * latitudes + 0.01, latitudes)[2]
    np.testing.assert_allclose(found[:, 5], np.degrees(np.arctan(100 / widths)), 1e-5)


def test_terrain_needs_a_cell_size_and_tpi_takes_any_window(calculated, store):
    with pytest.raises(RequestError, match="--spacing"):
        calculated({"filter": "slope"}, store(HILLS))
    found = calculated({"filter": "slope"}, store(np.tile(np.arange(9, dtype="f4"), (9, 1))), spacing="1m")
    np.testing.assert_allclose(found[1:-1], 45, 1e-6)
    others = np.ones((7, 7))
    others[3, 3] = 0
    expected = HILLS - ndimage.convolve(HILLS.astype(float), others / 48)
    np.testing.assert_allclose(calculated({"filter": "tpi", "size": 7}, store(HILLS), tile=16), expected, 1e-6, 1e-9)


@pytest.mark.parametrize("dtype", [None, "float32"])
def test_fill_under_a_mask_and_into_floats(dtype, calculated, tmp_path):
    image, present = (
        np.array([[0, 10, 0], [3, 0, 5], [0, 0, 0]], "u1"),
        np.array([[0, 1, 1], [1, 0, 1], [1, 1, 1]], bool),
    )
    source = write_geotiff(tmp_path / "in.tif", image[None], mask=present)
    expected = image.astype(float)
    expected[0, 0], expected[1, 1] = 13 / 2, 18 / 4
    found = calculated({"filter": "fill", "radius": 1, "dtype": dtype}, source)
    np.testing.assert_array_equal(found, expected if dtype else np.rint(expected))


@pytest.mark.parametrize("shape", [(1, 9), (9, 1)])
def test_the_slope_of_a_single_row_or_column(shape, calculated, store):
    found = calculated("slope(input)", store(np.arange(0, 90, 10, "f4").reshape(shape)), spacing="10m")
    np.testing.assert_allclose(found.ravel()[1:-1], 45, 1e-6)
