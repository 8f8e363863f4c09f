"""Compares what tilepipe makes of a TIFF with what GDAL does."""

from pathlib import Path

import numpy as np

from tests.formats.readers import gdal_open
from tilepipe.formats.inputs import open_source
from tilepipe.geometry.pixels import as_pixel
from tilepipe.geometry.regions import Grid, Region


def write_sidecar(path, *bands, rest=""):
    """`bands` is the XML inside each band's element."""
    listed = "".join(f'<PAMRasterBand band="{n}">{band}</PAMRasterBand>' for n, band in enumerate(bands, 1) if band)
    Path(f"{path}.aux.xml").write_text(f"<PAMDataset>{rest}{listed}</PAMDataset>")


def nodata_element(value):
    return "" if value is None else f"<NoDataValue>{value}</NoDataValue>"


def read_in_pieces(source, side=None):
    """The pixels, and which of them are missing. With `side`, in small pieces of one band each."""
    whole = Region.whole(source.shape)
    cell = source.shape if side is None else tuple(side if name in ("y", "x") else 1 for name in source.axis_names)
    pixels, is_missing, grid = (
        np.empty(source.shape, source.dtype),
        np.zeros(source.shape, bool),
        Grid(source.shape, cell),
    )
    for region in map(grid.region, grid.touched_by(whole)):
        pixels[region.slices] = piece = source.read(region)
        if source.has_mask or source.has_near_nodata:
            is_missing[region.slices] = source.read_mask(region, piece)
    if source.nodata is not None and (nodata := as_pixel(source.nodata, source.dtype)) is not None:
        is_missing |= pixels == nodata
    return pixels, is_missing | np.isnan(pixels)


def as_bands(source, array):
    assert [name for name in source.axis_names if name != "s"] == ["y", "x"]
    return np.moveaxis(array, source.axis_names.index("s"), 0) if array.ndim == 3 else array[np.newaxis]


def missing_in_gdal(image):
    """GDAL's masks, NaN, and the alpha band itself wherever it hides the others."""
    is_missing = (image.read_masks() == 0) | np.isnan(image.read())
    if "alpha" in [flag.name for flag in image.mask_flag_enums[0]]:
        is_missing[-1] = is_missing[0]
    return is_missing


def assert_same_place(source, image, *, has_transform):
    place = source.metadata.georeference
    points, crs = image.gcps[0], image.crs or image.gcps[1]
    assert (place is not None) == bool(crs or has_transform or image.rpcs)
    if place is None:
        return
    assert (crs == place.wkt) if crs else place.wkt is None
    assert (place.transform is not None) == has_transform
    if has_transform:
        np.testing.assert_allclose(place.transform, image.transform[:6], 1e-12)
    np.testing.assert_allclose([each[:4] for each in place.control_points], [(p.row, p.col, p.x, p.y) for p in points])


def assert_read_like_gdal(path, level=0, side=7):
    source = open_source(path, level=level)
    with gdal_open(path) as finest, gdal_open(path, **{"overview_level": level - 1} if level else {}) as image:
        for each in {None, side}:
            pixels, is_missing = (as_bands(source, array) for array in read_in_pieces(source, each))
            np.testing.assert_array_equal(pixels, image.read())
            np.testing.assert_array_equal(is_missing, missing_in_gdal(image))
        assert_same_place(source, image, has_transform=not finest.transform.is_identity)
    assert source.unread_missing is None
    return source
