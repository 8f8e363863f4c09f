"""The axes of a Zarr array, and its place on the map."""

import numpy as np
import pyproj
import pytest
import rasterio.shutil
import zarr

from tests import oracle
from tests.formats.readers import gdal_open, write_geotiff, xarray_data
from tests.formats.stores import CORNER, UTM, axes_of, epsg_of, write_dataset
from tests.helpers import noise
from tilepipe import RequestError
from tilepipe.formats.inputs import open_source
from tilepipe.geometry.axis_names import name_axes, role_of, window_axes

IMAGE, WKT = noise((12, 16)), pyproj.CRS(UTM).to_wkt()
OTHER = pyproj.CRS(4326).to_wkt()


def mapping(**attributes):
    return (), 0, attributes


@pytest.mark.parametrize(
    ("own", "group", "others", "reading"),
    [
        ({"proj:code": UTM}, {}, {}, 1),
        ({}, {"crs": UTM}, {}, 1),
        ({"proj:wkt2": WKT}, {"proj:wkt2": OTHER}, {}, 1),
        (
            {"proj:code": UTM},
            {},
            {
                "spatial_ref": mapping(crs_wkt=WKT),
            },
            1,
        ),
        ({"proj:code": UTM}, {"proj:wkt2": OTHER}, {}, 2),
        ({"proj:wkt2": WKT}, {"proj:code": "EPSG:4326"}, {}, 2),
        ({"proj:projjson": pyproj.CRS(UTM).to_json_dict()}, {"proj:code": "EPSG:4326"}, {}, 2),
        ({"proj:epsg": 32633}, {}, {}, 2),
        ({"proj:code": UTM}, {}, {"spatial_ref": mapping(crs_wkt=OTHER)}, 2),
        ({"grid_mapping": "m", "proj:code": "EPSG:4326"}, {}, {"m": mapping(crs_wkt=WKT)}, 2),
        ({"grid_mapping": "g: lat lon m: x y"}, {}, {"g": mapping(crs_wkt=OTHER), "m": mapping(crs_wkt=WKT)}, 2),
        ({"grid_mapping": "m"}, {}, {"m": mapping(**{**pyproj.CRS(UTM).to_cf(), "crs_wkt": ""})}, 2),
    ],
    ids=lambda each: str(each)[:20],
)
def test_the_nearest_crs_counts(tmp_path, own, group, others, reading):
    source = write_dataset(tmp_path / "in.zarr", IMAGE, attrs=own, group=group, others=others)
    assert (epsg_of(source), source.reading) == (32633, reading)
    assert source.metadata.georeference.code in (None, UTM)
    assert source.metadata.georeference.transform == CORNER


def test_words_are_not_taken_for_a_crs(tmp_path):
    source = write_dataset(tmp_path / "in.zarr", IMAGE, attrs={"crs": "foo"})
    assert source.metadata.georeference.wkt is None and "CRS cannot be read" in source.notes[0]


@pytest.mark.parametrize("inner", ["", "/band"])
@pytest.mark.parametrize("told_by", ["transform", "scale", "shape"])
def test_each_level_has_its_own_transform(tmp_path, told_by, inner):
    transforms = [(30 * n, 0, 600_000, 0, -30 * m, 5_000_000) for m, n in ((1, 1), (2, 2), (6, 4))]
    layout = [{"asset": name} for name in "abc"]
    for level in 1, 2:
        scale = {"derived_from": "abc"[level - 1], "transform": {"scale": [level + 1, 2]}}
        layout[level] |= {"transform": {"spatial:transform": transforms[level]}, "scale": scale, "shape": {}}[told_by]
    place = {"multiscales": {"layout": layout}, "proj:code": UTM, "spatial:transform": CORNER}
    group = zarr.create_group(tmp_path / "in.zarr", attributes=place)
    for name, shape in zip("abc", [(12, 16), (6, 8), (2, 4)], strict=True):
        group.create_array(name + inner, shape=shape, dtype="u1", dimension_names=("y", "x"))
    for level, name in enumerate("abc"):
        for source in (
            open_source(tmp_path / "in.zarr", level=level),
            open_source(tmp_path / "in.zarr" / (name + inner)),
        ):
            assert (source.metadata.georeference.transform, epsg_of(source)) == (transforms[level], 32633)
            assert source.reading == 1 + bool(level or inner)


@pytest.mark.parametrize(
    ("names", "attributes"),
    [
        (("E", "N"), {"spatial:dimensions": ["N", "E"], "spatial:transform": CORNER}),
        (None, {"spatial:dimensions": ["x", "y"], "spatial:transform": CORNER}),
        (("x", "y"), {"proj:transform": [*CORNER, 0, 0, 1]}),
    ],
)
def test_x_stored_first(tmp_path, filter_to, names, attributes):
    zarr.create_array(tmp_path / "in.zarr", data=IMAGE.T, dimension_names=names, attributes=attributes)
    assert open_source(tmp_path / "in.zarr").reading == 2
    with gdal_open(filter_to(tmp_path / "in.zarr")) as written:
        oracle.assert_same_bits(written.read(1), oracle.rank_filter(IMAGE, (3, 3)))
        assert written.transform[:6] == pytest.approx(CORNER)


SATELLITE = {"grid_mapping_name": "geostationary", "perspective_point_height": 35786023.0, "sweep_angle_axis": "x"}
CONIC = {
    "grid_mapping_name": "lambert_conformal_conic",
    "standard_parallel": 25.0,
    "longitude_of_central_meridian": 9.0,
}


@pytest.mark.parametrize(
    ("described", "units", "factor"),
    [
        ({"crs_wkt": WKT}, "km", 1000),
        ({"crs_wkt": pyproj.CRS(2263).to_wkt()}, "metres", 3937 / 1200),
        (SATELLITE, "rad", 35786023),
        ({**CONIC, "latitude_of_projection_origin": 25.0, "false_easting": 400.0}, "kilometers", 1000),
    ],
    ids=["km", "feet", "satellite", "false easting"],
)
def test_coordinates_in_another_unit_than_the_crs(tmp_path, filter_to, described, units, factor):
    coords = {name: (name, each / factor, {"units": units}) for name, each in axes_of(IMAGE.shape).items()}
    others = {"crs": mapping(**described)}
    assert (
        write_dataset(tmp_path / "in.zarr", IMAGE, attrs={"grid_mapping": "crs"}, coords=coords, others=others).reading
        == 2
    )
    out = filter_to(tmp_path / "in.zarr", pyramid=True)
    for path, side in (out, 30), (out / "1", 60):
        with gdal_open(path) as written:
            assert written.transform[:6] == pytest.approx((side, 0, 600_000, 0, -side, 5_000_000))
            assert "false_easting" not in described or written.crs.to_dict()["x_0"] == 400_000
    again = open_source(out)
    assert (again.metadata.georeference.transform, again.reading) == (pytest.approx(CORNER), 1)


def test_packed_coordinates(tmp_path, filter_to):
    packed = {"dtype": "int16", "scale_factor": 15.0, "add_offset": 600_000.0}
    write_dataset(tmp_path / "in.zarr", IMAGE, encoding={"x": packed})
    with gdal_open(out := filter_to(tmp_path / "in.zarr")) as written:
        assert written.transform[:6] == pytest.approx(CORNER)
    np.testing.assert_array_equal(xarray_data(out).x, axes_of(IMAGE.shape)["x"])


@pytest.mark.parametrize(
    ("described", "roles", "reading"),
    [
        ({"a": {"standard_name": "longitude"}, "b": {"standard_name": "grid_latitude"}, "e": {}}, ["x", "y", None], 2),
        ({"a": {"units": "degrees_east"}, "b": {"units": "degree_N"}, "e": {"positive": "up"}}, ["x", "y", "z"], 2),
        ({"a": {}, "b": {}, "e": {"units": "days since 1990-1-1"}}, ["y", "x", "t"], 2),
        ({"a": {}, "b": {}, "e": {"axis": "Z"}}, ["y", "x", "z"], 2),
        ({"a": {"axis": "X"}, "b": {"axis": "Y"}, "e": {"axis": "Z"}}, ["x", "y", "z"], 1),
        ({"lat": {}, "lon": {}, "height": {"positive": "up"}}, ["y", "x", "z"], 1),
        ({"time": {"axis": "T"}, "level": {"axis": "Z"}, "x": {}}, ["t", "y", "x"], 1),
    ],
    ids=str,
)
def test_axes_by_the_attributes_of_their_coordinates(tmp_path, described, roles, reading):
    coords = {name: (name, np.arange(5), each) for name, each in described.items()}
    source = write_dataset(tmp_path / "in.zarr", noise((5, 5, 5)), tuple(described), coords=coords)
    names, _ = name_axes(source.shape, source.axis_names, None)
    assert (list(map(role_of, names)), source.reading) == (roles, reading)


def test_a_time_axis_keeps_its_name_and_is_never_z(tmp_path, filter_to):
    cube, dates = noise((12, 16, 3)), np.array(["2020-01", "2020-02", "2020-03"], "M8[ns]")
    source = write_dataset(tmp_path / "in.zarr", cube, ("y", "x", "seen"), coords={**axes_of((12, 16)), "seen": dates})
    with pytest.raises(RequestError, match="needs a z axis"):
        window_axes(name_axes(source.shape, source.axis_names, None)[0], needs_z=True)
    data = xarray_data(filter_to(tmp_path / "in.zarr"))
    np.testing.assert_array_equal(data.seen, dates)
    oracle.assert_same_bits(data.values, oracle.rank_filter(np.moveaxis(cube, 2, 0), (1, 3, 3)))


def test_gdals_sidecar(tmp_path):
    from rasterio.control import GroundControlPoint

    path = tmp_path / "in.zarr"
    rasterio.shutil.copy(write_geotiff(tmp_path / "in.tif", IMAGE[None], crs=None, transform=None), path, driver="Zarr")
    before = open_source(path).sidecar_content()
    with gdal_open(path) as image:
        image.stats()
    assert open_source(path).sidecar_content() == before
    with gdal_open(path, "r+") as image:
        image.descriptions, image.gcps = ["slope"], ([GroundControlPoint(1, 2, 30, 40)], rasterio.CRS.from_string(UTM))
    source = open_source(path)
    assert source.metadata.georeference.control_points == ((1, 2, 30, 40, 0),)
    assert (source.metadata.channels[0].name, epsg_of(source), source.reading) == ("slope", 32633, 2)
    assert source.sidecar_content() != before


@pytest.mark.parametrize("order", ["yx", "xy"])
@pytest.mark.parametrize(("rows", "step"), [(slice(None), 1), (slice(3, None, 2), 2), ([3, 4, 11], None)])
def test_a_rotated_raster_that_was_cut_is_placed_by_its_coordinates(tmp_path, rows, step, order):
    import rioxarray

    turned = rasterio.Affine(*CORNER) * rasterio.Affine.rotation(20)
    with rioxarray.open_rasterio(write_geotiff(tmp_path / "in.tif", IMAGE[None], transform=turned)) as whole:
        cut = whole[0, rows].rename("image").transpose(*order)
        cut.to_zarr(tmp_path / "in.zarr", zarr_format=2)
    source = open_source(tmp_path / "in.zarr")
    expected = {1: turned[:6], 2: (turned * rasterio.Affine(1, 0, 0, 0, 2, 2.5))[:6]}.get(step)
    assert source.metadata.georeference.transform == pytest.approx(expected, abs=1e-6)
    assert source.reading == 1 + (step != 1)
