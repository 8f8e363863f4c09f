"""Every public sample, from file to file in its own layout, against readers that share no code with tilepipe's."""

import functools

import numpy as np
import pytest
import tifffile
import zarr

import tilepipe
from tests import oracle
from tests.formats.gdal_oracle import as_bands, assert_same_place, missing_in_gdal, read_in_pieces
from tests.formats.readers import assert_valid_ome, gdal_open, main_array
from tests.helpers import median, sample
from tilepipe.formats.inputs import open_source
from tilepipe.geometry.regions import Region

PLAIN = [
    *("bench_micro_speckles_u16_be", "bigtiff_be_rgb", "bilevel_strips", "caspian_f64_planar_deflate", "gray_12bit"),
    *("gray_f16_pred3", "gray_i16_zstd", "gray_i8_tile_larger_than_image", "gray_u16_be_deflate", "gray_u8_packbits"),
    *("miniswhite_1bit", "palette_4bit", "palette_u8_lzw", "rgb_f32_lzw_pred3"),
    *("rgb_u8_tiled_planar_lzw_pred2", "ycbcr_subsampled_lzw"),
]
GEOREFERENCED = [
    *("bench_dem_lidar_f32_lzw", "cog_f32_nodata0_contains_nan", "cog_u8_gcps"),
    *("cog_i16_2band_scale_offset", "dem_gospatial_f32_nodata", "geo_f32_nodata_near_fltmin"),
    *("geo_rotated_transform", "geo_u16_planar_all_nodata"),
]

WITH_ALPHA = ["cog_bigtiff_rgba_zstd", "geo_naip_webp"]
# Of each store, the array and the options that pick it.
STORES = [
    *((name, "", {}) for name in ("v2_blosc_rgb_u8", "v2_blosc_forder", "v2_zstd", "v3_zstd")),
    ("v3_sharded_in_group", "group/array", {}),
    ("v2_xarray_tyx", "dataset", {}),
    ("omezarr05_tczyx.ome", "0", {}),
    ("omezarr05_tczyx.ome", "1", {"level": 1}),
    ("omezarr05_bf2raw_layout.ome", "1/0", {"series": 1}),
]
MAPS = [*GEOREFERENCED, *WITH_ALPHA, "cog_jpeg_ycbcr_overviews_masks"]
# GDAL turns the YCbCr of one into RGB, which `test_plain_tiffs` checks.
PICTURES = [
    *(name for name in PLAIN if name != "ycbcr_subsampled_lzw"),
    *("jpeg_ycbcr_strips", "imagej_hyperstack_cyx_u16", "ome_tzyx_i8.ome", "stack_rgb_tiled_3pages"),
    "multipage_mixed_types",
]


def test_every_sample_is_read_here():
    tiffs = [*MAPS, *PICTURES, *PLAIN, "cog_sparse_webp_20480px"]
    known = {*(f"{name}.tif" for name in tiffs), *(f"{name}.zarr" for name, _, _ in STORES), "SOURCES.tsv"}
    assert {path.name for path in sample("SOURCES.tsv").parent.iterdir()} == known


@pytest.mark.parametrize("name", MAPS)
def test_maps_are_read_as_gdal_reads_them(name):
    path = sample(f"{name}.tif")
    with gdal_open(path) as finest:
        levels, has_transform = 1 + len(finest.overviews(1)), not finest.transform.is_identity
    for level in range(levels):
        source = open_source(path, level=level)
        pixels, is_missing = (as_bands(source, array) for array in read_in_pieces(source))
        with gdal_open(path, **{"overview_level": level - 1} if level else {}) as image:
            # GDAL's wheels upsample the colours of a JPEG in another way.
            expected = tifffile.imread(path, level=level).transpose(2, 0, 1) if "jpeg" in name else image.read()
            np.testing.assert_array_equal(pixels, expected)
            np.testing.assert_array_equal(is_missing, missing_in_gdal(image))
            assert_same_place(source, image, has_transform=has_transform)
        assert len(source.levels) == levels


@pytest.mark.parametrize("name", PICTURES)
def test_pictures_are_read_as_tifffile_reads_them(name):
    with tifffile.TiffFile(path := sample(f"{name}.tif")) as file:
        for number, series in enumerate(file.series):
            source = open_source(path, series=number)
            pixels, is_missing = read_in_pieces(source)
            oracle.assert_same_bits(pixels, series.asarray())
            assert source.axis_names == tuple(axis.lower() if axis in "TCZYXS" else None for axis in series.axes)
            assert (is_missing.any(), source.metadata.georeference) == (False, None)


@pytest.mark.parametrize(("name", "inner", "options"), STORES)
def test_stores_are_read_as_their_writers_read_them(name, inner, options):
    import xarray

    path = sample(f"{name}.zarr")
    source, array = open_source(path, **options), zarr.open_array(path / inner, mode="r")
    pixels, is_missing = read_in_pieces(source)
    oracle.assert_same_bits(pixels, array[...])
    if "xarray" in name:
        data = xarray.open_zarr(path, chunks=None)[inner]
        np.testing.assert_array_equal(is_missing, data.isnull())
        assert source.axis_names == data.dims
        a, _, c, _, e, f = source.metadata.georeference.transform
        np.testing.assert_allclose(c + a * (np.arange(data.x.size) + 0.5), data.x, atol=1e-9)
        np.testing.assert_allclose(f + e * (np.arange(data.y.size) + 0.5), data.y, atol=1e-9)
        return
    assert (is_missing.any(), source.metadata.georeference) == (False, None)
    assert source.axis_names == (getattr(array.metadata, "dimension_names", None) or (None,) * array.ndim)
    if "ome" in name:
        multiscale = zarr.open_group((path / inner).parent, mode="r").attrs["ome"]["multiscales"][0]
        scale = multiscale["datasets"][options.get("level", 0)]["coordinateTransformations"][0]["scale"]
        spacings = source.metadata.spacings
        assert [spacings[axis].step if axis in spacings else 1 for axis in range(array.ndim)] == scale


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.zarr"


@pytest.fixture
def run(out):
    def filtered(name, **options):
        path = sample(name)
        side = max(tilepipe.open(path, **options).shape)
        tilepipe.process(path, out, median(3), backend="cpu", tile=max(3, side // 5 - 1), overwrite=True, **options)
        return main_array(out)

    return filtered


def gdal_page(name, page=1):
    with gdal_open(f"GTIFF_DIR:{page}:{sample(name)}") as image:
        return image.read()


def planes_filtered(image, **options):
    return oracle.rank_filter(image, (1,) * (image.ndim - 2) + (3, 3), **options)


def bands_first(array):
    pixels = array[...]
    return np.moveaxis(pixels, -1, -3) if array.metadata.dimension_names[-1] in "sc" else pixels


@pytest.mark.parametrize("name", PLAIN)
def test_plain_tiffs(run, name):
    expected = planes_filtered(gdal_page(f"{name}.tif"))
    np.testing.assert_array_equal(bands_first(run(f"{name}.tif")).reshape(expected.shape), expected)


@pytest.mark.parametrize("name", GEOREFERENCED)
def test_geotiffs(run, out, name):
    import rioxarray  # noqa: F401  # adds `rio`
    import xarray
    from rasterio.transform import from_gcps

    run(f"{name}.tif")
    with gdal_open(sample(f"{name}.tif")) as given, gdal_open(out) as written:
        oracle.assert_same_bits(written.read(), planes_filtered(given.read(), nodata=given.nodata))
        nodata = None if given.nodata is None else np.dtype(given.dtypes[0]).type(given.nodata)
        assert written.nodata == nodata
        if given.crs and given.transform.is_rectilinear:
            assert written.crs == given.crs
            np.testing.assert_allclose(written.transform, given.transform, 1e-9)
        assert written.descriptions == given.descriptions
        if given.gcps[0] or not given.transform.is_rectilinear:
            assert written.gcps[1] == (given.crs or given.gcps[1])
            fitted = from_gcps(given.gcps[0]) if given.gcps[0] else given.transform
            np.testing.assert_allclose(from_gcps(written.gcps[0]), fitted, 1e-9)
        data = xarray.open_zarr(out, decode_coords="all", mask_and_scale=False)["data"]
        assert (data.rio.crs, data.rio.nodata) == (given.crs or given.gcps[1], nodata)
        if given.gcps[0]:
            assert [(p.row, p.col, p.x, p.y) for p in data.rio.get_gcps()] == [
                (p.row, p.col, p.x, p.y) for p in given.gcps[0]
            ]
        else:
            np.testing.assert_allclose(data.rio.transform(), given.transform, 1e-9)


@pytest.mark.parametrize("name", WITH_ALPHA)
def test_geotiffs_with_alpha(run, name):
    with gdal_open(sample(f"{name}.tif")) as given:
        pixels, is_missing = given.read(), missing_in_gdal(given)
    expected = planes_filtered(np.where(is_missing, -1, pixels.astype("i2")), nodata=-1)
    np.testing.assert_array_equal(run(f"{name}.tif")[...][~is_missing], expected[~is_missing])


def pillow_bands(name):
    """GDAL's wheels have a JPEG library that upsamples colours in another way."""
    from PIL import Image

    with Image.open(sample(name)) as image:
        return np.moveaxis(np.asarray(image.convert("RGB")), -1, 0)


def test_jpeg_strips(run):
    name = "jpeg_ycbcr_strips.tif"
    oracle.assert_same_bits(bands_first(run(name)), planes_filtered(pillow_bands(name)))


@pytest.mark.slow
def test_a_cog_with_a_mask(run, out):
    name = "cog_jpeg_ycbcr_overviews_masks.tif"
    array = run(name)
    with gdal_open(sample(name)) as given:
        mask, pixels = given.read_masks(), pillow_bands(name).astype("i2")
    with gdal_open(out) as written:
        np.testing.assert_array_equal(written.read_masks(), mask)
    expected = planes_filtered(np.where(mask, pixels, -1), nodata=-1)
    np.testing.assert_array_equal(array[...][mask > 0], expected[mask > 0])


@pytest.mark.parametrize(("name", "pages"), [("imagej_hyperstack_cyx_u16.tif", 3), ("ome_tzyx_i8.ome.tif", 35)])
def test_microscopy_tiffs(run, out, name, pages):
    result = run(name)[...]
    assert_valid_ome(out)
    planes = np.concatenate([gdal_page(name, page + 1) for page in range(pages)])
    oracle.assert_same_bits(result.reshape(planes.shape), planes_filtered(planes))


def test_tiffs_of_several_pages(run):
    name = "stack_rgb_tiled_3pages.tif"
    oracle.assert_same_bits(bands_first(run(name)), planes_filtered(np.stack([gdal_page(name, n) for n in (1, 2, 3)])))
    name = "multipage_mixed_types.tif"
    with pytest.raises(tilepipe.RequestError, match=r"5 images.*--series"):
        run(name)
    for series in range(5):
        expected = planes_filtered(gdal_page(name, series + 1))
        np.testing.assert_array_equal(bands_first(run(name, series=series)).reshape(expected.shape), expected)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "inner", "options"), STORES)
def test_zarr_stores(run, name, inner, options):
    pixels = zarr.open_array(sample(f"{name}.zarr") / inner, mode="r")[...]
    filtered = functools.partial(oracle.rank_filter, size=(3, 3, 1)) if "rgb" in name else planes_filtered
    oracle.assert_same_bits(run(f"{name}.zarr", **options)[...], filtered(pixels))


def test_tiles_that_a_sparse_cog_lacks_are_missing():
    path = sample("cog_sparse_webp_20480px.tif")
    source, corner = open_source(path), Region((20000, 0, 0), (20480, 600, 4))
    assert source.read_mask(corner, source.read(corner)).all()
    with gdal_open(path) as given:
        assert not given.read_masks(1, window=((20000, 20480), (0, 600))).any()
