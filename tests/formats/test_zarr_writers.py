"""A seeded family of stores that xarray and GDAL write, each compared with what its writer reads."""

import numpy as np
import pyproj
import pytest
import rasterio.shutil
import rioxarray  # noqa: F401  # adds `rio`
import xarray

from tests.formats.readers import gdal_open, write_geotiff
from tests.formats.stores import axes_of, missing_of, pixels_of, zip_up
from tilepipe.formats.inputs import open_source
from tilepipe.geometry.axis_names import name_axes, role_of

pytestmark = pytest.mark.filterwarnings("ignore")
PLACES = [
    (32633, (30, 0, 600_000, 0, -30, 5_000_000)),
    (4326, (0.25, 0, -10, 0, 0.125, 40)),
    (2263, (3, 0, 9e5, 0, -3, 2e5)),
]


def chooser(seed):
    random = np.random.default_rng(seed)
    return random, lambda *options: options[random.integers(len(options))]


def assert_placed(source, crs, transform):
    place = source.metadata.georeference
    assert pyproj.CRS(place.wkt).equals(crs.to_wkt(), ignore_axis_order=True)
    np.testing.assert_allclose(place.transform, transform[:6], 1e-9)


@pytest.mark.parametrize("seed", range(32))
def test_stores_of_xarray(tmp_path, seed):
    random, pick = chooser(seed)
    (code, transform), (y, x) = pick(*PLACES), pick(("y", "x"), ("lat", "lon"), ("row_m", "col_m"))
    other = pick({}, {"band": [1, 2]}, {"seen": np.array(["2020", "2021", "2023"], "M8[ns]")})
    coords = other | dict(zip((y, x), axes_of(random.integers(5, 20, 2), transform).values(), strict=True))
    values = random.integers(0, 120, [len(each) for each in coords.values()]).astype(float)
    encoding = pick(
        {"dtype": "f4"},
        {"dtype": "f4", "_FillValue": -999.9},
        {"dtype": "f8", "missing_value": 1e20, "_FillValue": None},
        {"dtype": "u1", "_FillValue": 0},
        {"dtype": "i2", "_FillValue": -1, "scale_factor": 0.5, "add_offset": -3.0},
        {"dtype": "i1", "_FillValue": -1, "_Unsigned": "true", "scale_factor": 0.5},
        {"dtype": "u2"},
    )
    if encoding != {"dtype": "u2"}:
        values[random.random(values.shape) < 0.2] = np.nan
    array = xarray.DataArray(values, coords, tuple(coords), "image").rio.set_spatial_dims(x, y, inplace=True)
    array = array.rio.write_crs(code, inplace=True).rio.write_coordinate_system(inplace=True).rio.write_transform()
    array = array.isel({x: pick(slice(None), slice(1, None, 2)), y: pick(slice(None), slice(None, None, -1))})
    array = array.transpose(*random.permutation(array.dims).tolist())
    array.encoding |= {**encoding, "chunks": tuple(random.integers(1, 9, array.ndim).tolist())}
    array.to_zarr(path := tmp_path / "in.zarr", zarr_format=2 + seed % 2, consolidated=pick(True, False))

    theirs = xarray.open_zarr(path, decode_coords="all", chunks=None)["image"]
    source = open_source(pick(path, path, zip_up(path, tmp_path / "in.zip")))
    (scale, offset), *_ = *source.metadata.scalings, (1, 0)
    np.testing.assert_array_equal(np.where(missing_of(source), np.nan, pixels_of(source) * scale + offset), theirs)
    roles = {theirs.rio.y_dim: "y", theirs.rio.x_dim: "x", "band": "c", "seen": "t"}
    assert list(map(role_of, name_axes(source.shape, source.axis_names, None)[0])) == list(map(roles.get, theirs.dims))
    assert_placed(source, theirs.rio.crs, theirs.rio.transform(recalc=True))


@pytest.mark.parametrize("seed", range(32))
def test_stores_of_gdal(tmp_path, seed):
    random, pick = chooser(seed)
    (code, transform), count, dtype = pick(*PLACES), pick(1, 1, 2, 3), pick("u1", "i2", "u4", "f4", "f8")
    image = random.integers(0, 9, (count, *random.integers(5, 20, 2))).astype(dtype)
    place = {"crs": f"EPSG:{code}", "transform": rasterio.Affine(*transform), "interleave": pick("band", "pixel")}
    # It cannot store the nodata value of several bands.
    tiff = write_geotiff(tmp_path / "in.tif", image, nodata=pick(None, 0, 7) if count == 1 else None, **place)
    options = {
        "FORMAT": f"ZARR_V{2 + seed % 2}",
        "DIM_SEPARATOR": pick(".", "/"),
        "CHUNK_MEMORY_LAYOUT": pick("C", "F"),
    }
    options |= {"COMPRESS": pick("NONE", "GZIP"), **({"BLOCKSIZE": pick("4,4", "32,3")} if count == 1 else {})}
    rasterio.shutil.copy(tiff, tmp_path / "in.zarr", driver="Zarr", **options)

    source = open_source(tmp_path / "in.zarr")
    roles = list(map(role_of, name_axes(source.shape, source.axis_names, None)[0]))
    order = [roles.index(role) for role in "cyx" if role in roles]
    with gdal_open(tmp_path / "in.zarr") as theirs, gdal_open(tiff) as given:
        np.testing.assert_array_equal(pixels_of(source).transpose(order), theirs.read().squeeze())
        np.testing.assert_array_equal(missing_of(source).transpose(order), theirs.read_masks().squeeze() == 0)
        # Of several bands, it does not find the CRS again that it wrote.
        assert_placed(source, theirs.crs or given.crs, theirs.transform)
