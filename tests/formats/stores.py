"""Small Zarr stores, and what tilepipe makes of them."""

import json
import warnings
import zipfile

import numpy as np

from tilepipe.formats.inputs import open_source
from tilepipe.formats.masks import with_mask_filled
from tilepipe.geometry.pixels import missing_among
from tilepipe.geometry.regions import Region

UTM, CORNER = "EPSG:32633", (30.0, 0.0, 600_000.0, 0.0, -30.0, 5_000_000.0)


def pixels_of(source):
    return source.read(Region.whole(source.shape))


def missing_of(source):
    """As the filters see it."""
    marked, policy = with_mask_filled(source, "auto", "keep")
    return missing_among(pixels_of(marked), policy.nodata)


def axes_of(shape, transform=CORNER):
    a, _, c, _, e, f = transform
    return {"y": f + e * (np.arange(shape[-2]) + 0.5), "x": c + a * (np.arange(shape[-1]) + 0.5)}


def write_dataset(path, values, dims=("y", "x"), attrs=None, coords=None, *, others=None, group=None, **options):
    """By xarray, with one image. Gives its source."""
    import xarray

    coords = axes_of(values.shape) if coords is None else coords
    dataset = xarray.Dataset({"image": (dims, values, attrs or {}), **(others or {})}, coords, group)
    with warnings.catch_warnings(action="ignore"):
        dataset.to_zarr(path, mode="w", **{"zarr_format": 2, **options})
    return open_source(path)


def edit_json(path, **changes):
    """None removes a key."""
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: each for key, each in content.items() if changes.get(key, 0) is not None}))


def zip_up(store, path, top="", compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as file:
        for each in sorted(store.rglob("*")):
            file.write(each, f"{top}{each.relative_to(store)}")
    return path


def epsg_of(source):
    import pyproj

    return pyproj.CRS(source.metadata.georeference.wkt).to_epsg()
