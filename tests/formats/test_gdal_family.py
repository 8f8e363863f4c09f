"""A seeded family of files that GDAL writes, each read as GDAL reads it."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from hypothesis import given, settings
from hypothesis import strategies as st
from rasterio.control import GroundControlPoint

from tests.formats.gdal_oracle import assert_read_like_gdal, nodata_element, write_sidecar
from tests.formats.readers import gdal_open, write_geotiff

PLACES = {
    "north up": {},
    "rotated": {"transform": rasterio.Affine(3, 1, 100, 2, -3, 200)},
    "degrees": {"crs": "EPSG:4326", "transform": rasterio.Affine(0.1, 0, -10, 0, 0.1, 40)},
    "points": {
        "transform": None,
        "gcps": [GroundControlPoint(row, column, 5.0 * column, 90.0 - row) for row, column in ((0, 0), (9, 1), (2, 8))],
    },
    "none": {"crs": None, "transform": None},
}
values = st.integers(0, 2)


@pytest.mark.filterwarnings("ignore::rasterio.errors.NodataShadowWarning")
@settings(max_examples=6 * settings().max_examples)
@given(
    dtype=st.sampled_from(["u1", "u2", "i1", "i2", "u4", "i4", "i8", "u8", "f4", "f8"]) | st.just("u1"),
    shape=st.tuples(st.integers(1, 5), st.integers(17, 40), st.integers(17, 40)),
    interleave=st.sampled_from(["pixel", "band"]),
    storage=st.sampled_from(["strips", "tiles", "sparse", "cog"]),
    compress=st.sampled_from(["none", "deflate", "lzw"]),
    place=st.sampled_from(list(PLACES)),
    is_point=st.booleans(),
    nodata=st.none() | values,
    mask=st.sampled_from([None, None, "inside", "beside"]),
    has_alpha=st.booleans(),
    color=st.none() | st.none() | st.lists(values, min_size=5, max_size=5),
    beside=st.none() | st.lists(st.none() | values, min_size=5, max_size=5),
    factors=st.sampled_from([(), (2,), (2, 4), (3,), (7,)]),
)
def test_pixels_holes_axes_and_place(
    dtype, shape, interleave, storage, compress, place, is_point, nodata, mask, has_alpha, color, beside, factors
):
    random, count = np.random.default_rng(0), shape[0]
    pixels = random.integers(0, 3, shape).astype(dtype)
    pixels[:, :16, :16] = nodata or 0
    profile = {"interleave": interleave, "compress": compress, "nodata": nodata, **PLACES[place]}
    profile |= {"photometric": "rgb" if count > 2 else "minisblack", **({"alpha": "yes"} if has_alpha else {})}
    if storage != "strips":
        profile |= {"tiled": True, "blockxsize": 16, "blockysize": 16, "sparse_ok": storage == "sparse"}
    with tempfile.TemporaryDirectory() as folder, rasterio.Env(GDAL_TIFF_INTERNAL_MASK=mask != "beside"):
        path = write_geotiff(Path(folder, "in.tif"), pixels, mask=mask and random.random(shape[1:]) < 0.7, **profile)
        with gdal_open(path, "r+") as image:
            image.update_tags(**{"AREA_OR_POINT": "Point"} if is_point and place != "none" else {})
            image.update_tags(**{"NODATA_VALUES": " ".join(map(str, color[:count]))} if color else {})
            image.build_overviews(factors)
        if storage == "cog":
            rasterio.shutil.copy(path, path := Path(folder, "cog.tif"), driver="COG", compress=compress)
        if beside:
            write_sidecar(path, *map(nodata_element, [beside[0]] * count if storage == "sparse" else beside[:count]))
        source = assert_read_like_gdal(path, side=16)
        with gdal_open(path) as image:
            assert len(source.levels) == 1 + len(image.overviews(1))
        # At its overviews, GDAL forgets a sidecar's nodata where the file has one too.
        for level in () if beside else range(1, len(source.levels)):
            assert_read_like_gdal(path, level, side=None)
