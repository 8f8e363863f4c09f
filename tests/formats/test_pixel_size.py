import numpy as np
import pyproj
import pytest
import rasterio
import xarray
from hypothesis import given
from hypothesis import strategies as st

from tilepipe.formats.inputs import open_source
from tilepipe.formats.metadata import Georeference, Metadata, Spacing
from tilepipe.formats.pixel_size import pixel_sizes


def on_map(crs, transform, shape=(100, 100), names="yx", version="WKT2_2019"):
    wkt = crs and rasterio.CRS.from_user_input(crs).to_wkt(version=version)
    return pixel_sizes(Metadata(georeference=Georeference(wkt, transform=transform)), shape, names)


def test_a_rotated_pixel_has_the_lengths_of_its_sides():
    assert on_map("EPSG:32633", (8, 15, 0, 6, -20, 0)) == (None, 25, 10)


@given(
    st.sampled_from(["EPSG:4326", "EPSG:9707", "EPSG:4807", "IAU_2015:49900"]),
    st.sampled_from(["WKT2_2019", "WKT1_GDAL"]),
    st.floats(-85, 85),
    st.integers(1, 4000),
)
def test_angles_become_metres_that_hold_in_every_row_or_are_unknown(crs, version, top, rows):
    sizes = on_map(crs, (0.002, 0, 10, 0, -0.001, top), (rows, 50), version=version)[1:]
    geod, degrees = pyproj.CRS(crs).get_geod(), 0.9 if crs == "EPSG:4807" else 1
    latitudes = degrees * np.linspace(top, top - 0.001 * rows, 9)
    true = np.array(
        [[geod.inv(0, at, 0, at + 0.001 * degrees)[2], geod.inv(0, at, 0.002 * degrees, at)[2]] for at in latitudes]
    )
    if sizes == (None, None):
        assert true[:, 1].max() > 1.015 * true[:, 1].min()
    else:
        np.testing.assert_allclose(np.broadcast_to(sizes, true.shape), true, 0.0101)


def test_a_grid_without_a_crs():
    arc_seconds = 1 / 3600, 0, 7, 0, -1 / 3600, 0
    assert on_map(None, (2, 0, 0, 0, -3, 0)) == (None, 3, 2)
    assert on_map(None, arc_seconds) == (None, None, None)
    assert on_map(None, arc_seconds, names=("lat", "lon"))[1:] == pytest.approx((30.715, 30.922), 1e-4)


@pytest.mark.parametrize(("units", "sizes"), [("degrees_north", (27643.6, 27829.9)), ("m", (0.25, 0.25))])
def test_coordinates_may_say_that_they_are_degrees(units, sizes, tmp_path):
    coordinates = {"y": ("y", [-0.25, 0, 0.25], {"units": units}), "x": [0, 0.25]}
    xarray.DataArray(np.ones((3, 2)), coordinates, ("y", "x"), "h").to_zarr(tmp_path / "in.zarr", consolidated=False)
    source = open_source(tmp_path / "in.zarr")
    assert pixel_sizes(source.metadata, source.shape, "yx")[1:] == pytest.approx(sizes)


@pytest.mark.parametrize(
    ("names", "first", "depth"),
    [
        ("zyx", Spacing(-300, "nanometer"), 0.3),
        (("plane", "y", "x"), Spacing(2, "micrometer"), 2),
        ("zyx", Spacing(2), None),
        ("tyx", Spacing(2, "second"), None),
    ],
)
def test_a_stack_has_the_unit_of_x(names, first, depth):
    spacings = {0: first, 1: Spacing(0.001, "millimeter"), 2: Spacing(0.5, "micrometer")}
    assert pixel_sizes(Metadata(spacings=spacings), (3, 4, 5), names) == (depth, 1, 0.5)
