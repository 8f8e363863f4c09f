"""Other people's readers and writers."""

import warnings

import numpy as np
import pytest
import zarr


def gdal_open(path, *arguments, **options):
    rasterio = pytest.importorskip("rasterio")

    with warnings.catch_warnings(action="ignore"):
        return rasterio.open(path, *arguments, **options)


def write_geotiff(path, pixels, *, mask=None, described=None, **profile):
    """`pixels` have the axes (band, y, x). `described` are attributes of rasterio's dataset, such as `scales`."""
    rasterio = pytest.importorskip("rasterio")

    count, height, width = pixels.shape
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(0.3, 0, 500000.1, 0, -0.7, 4000000.9)}
    with gdal_open(path, "w", "GTiff", width, height, count, dtype=pixels.dtype, **place | profile) as image:
        image.write(pixels)
        if mask is not None:
            image.write_mask(mask)
        for name, value in (described or {}).items():
            setattr(image, name, value)
    return path


def main_array(path):
    """The finest level of an output in any layout."""
    inner = next((name for name in ("data", "0") if any((path / name).glob("*zarr*"))), "")
    return zarr.open_array(path / inner, mode="r")


def assert_valid_ome(path):
    """Returns the image as ngff-zarr reads it, and the description of its channels."""
    ngff_zarr = pytest.importorskip("ngff_zarr")
    from ome_zarr_models import v04, v05

    group = zarr.open_group(path, mode="r")
    is_v3 = group.metadata.zarr_format == 3
    (v05 if is_v3 else v04).Image.from_zarr(group)
    levels = ngff_zarr.from_ngff_zarr(path).images
    np.testing.assert_array_equal(levels[0].data.compute(scheduler="threads"), group["0"][...])
    return levels, (group.attrs["ome"] if is_v3 else group.attrs)["omero"]["channels"]


def xarray_data(path, **options):
    import rioxarray  # noqa: F401  # adds `rio`
    import xarray

    return xarray.open_zarr(path, decode_coords="all", consolidated=False, chunks=None, **options)["data"]
